//! The memory that undecided messages lie in, which no later message may overwrite.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

/// The bytes of one message, by addresses that are the same under every key.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Claim(SmallVec<[Range<u64>; 1]>);

impl FromIterator<Range<u64>> for Claim {
    /// The ranges may be empty, and may overlap each other.
    #[inline]
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let mut all = SmallVec::<[Range<u64>; 1]>::new();
        ranges.into_iter().filter(|range| !range.is_empty()).for_each(|range| all.push(range));
        if all.len() > 1 {
            all.sort_unstable_by_key(|range| range.start);
            all.dedup_by(|later, earlier| {
                let touches = later.start <= earlier.end;
                if touches {
                    earlier.end = earlier.end.max(later.end);
                }
                touches
            });
        }
        Self(all)
    }
}

impl Claim {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|a| other.0.iter().any(|b| a.start < b.end && b.start < a.end))
    }
}

/// Claims that do not overlap: those of one queue pair, or of all that share a receive queue.
#[derive(Debug, Default)]
pub struct Claims {
    /// Where each range starts and ends.
    ranges: BTreeMap<u64, u64>,
}

impl Claims {
    #[inline]
    pub fn is_free(&self, claim: &Claim) -> bool {
        claim.0.iter().all(|range| {
            let before_end = self.ranges.range(..range.end).next_back();
            before_end.is_none_or(|(_, &end)| end <= range.start)
        })
    }

    /// Gives up `held`, which came from here or is empty, and puts `wanted` in its place. If
    /// another claim has part of that, nothing changes and `wanted` comes back.
    #[inline]
    pub fn exchange(&mut self, held: &mut Claim, wanted: Claim) -> Result<(), Claim> {
        for range in &held.0 {
            self.ranges.remove(&range.start);
        }
        let result = if self.is_free(&wanted) {
            *held = wanted;
            Ok(())
        } else {
            Err(wanted)
        };
        for range in &held.0 {
            self.ranges.insert(range.start, range.end);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_agree_with_a_map_of_every_byte() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut claims, mut owners) = (Claims::default(), [None; 64]);
        let mut held: [Claim; 4] = Default::default();
        for _ in 0..10_000 {
            let owner = rng.usize(..held.len());
            let ranges: Vec<_> = (0..rng.usize(..4))
                .map(|_| (rng.u64(..56), rng.u64(..8)))
                .map(|(start, len)| start..start + len)
                .collect();
            let bytes = || ranges.iter().cloned().flatten().map(|byte| byte as usize);
            let is_free = bytes().all(|byte| owners[byte].is_none_or(|other| other == owner));
            let wanted: Claim = ranges.iter().cloned().collect();
            let others = held.iter().enumerate().filter(|&(other, _)| other != owner);
            assert_eq!(others.clone().any(|(_, other)| other.overlaps(&wanted)), !is_free);

            assert_eq!(claims.exchange(&mut held[owner], wanted).is_ok(), is_free);
            if is_free {
                owners = owners.map(|old| old.filter(|&old| old != owner));
                bytes().for_each(|byte| owners[byte] = Some(owner));
            }
        }
    }
}
