//! The memory that undecided messages lie in, which no later message may overwrite.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

/// The bytes of one message, by addresses that are the same under every key.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Claim {
    ranges: SmallVec<[Range<u64>; 1]>,
    /// The message lies in a shadow, and only its commit writes here. So it keeps out messages that
    /// would lie here, but no others like it.
    is_staged: bool,
}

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
        Self { ranges: all, is_staged: false }
    }
}

impl Claim {
    #[inline]
    pub fn staged(self, is_staged: bool) -> Self {
        Self { is_staged, ..self }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        let overlaps = |a| other.ranges.iter().any(|b| overlap(a, b));
        !(self.is_staged && other.is_staged) && self.ranges.iter().any(overlaps)
    }
}

#[inline]
fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Claims that do not conflict: those of one queue pair, or of all that share a receive queue.
#[derive(Debug, Default)]
pub struct Claims {
    /// One more range like those in `placed`. A program that commits each message at once needs no
    /// second, and so never pays for the tree.
    lone: Option<Range<u64>>,
    /// Where each range starts and ends. None overlaps another.
    placed: BTreeMap<u64, u64>,
    /// How often each range is claimed by a staged message.
    staged: BTreeMap<(u64, u64), u32>,
    /// None of those is longer, which bounds the search among them.
    longest_staged: u64,
}

impl Claims {
    #[inline]
    pub fn is_free(&self, claim: &Claim) -> bool {
        claim
            .ranges
            .iter()
            .all(|range| !self.has_placed(range) && (claim.is_staged || !self.has_staged(range)))
    }

    #[inline]
    fn has_placed(&self, range: &Range<u64>) -> bool {
        let before_end = || self.placed.range(..range.end).next_back();
        self.lone.as_ref().is_some_and(|lone| overlap(lone, range))
            || !self.placed.is_empty() && before_end().is_some_and(|(_, &end)| range.start < end)
    }

    #[inline]
    fn has_staged(&self, range: &Range<u64>) -> bool {
        let near = (range.start.saturating_sub(self.longest_staged), 0)..(range.end, 0);
        !self.staged.is_empty() && self.staged.range(near).any(|(&(_, end), _)| range.start < end)
    }

    /// Gives up `held`, which came from here or is empty, and puts `wanted` in its place. If
    /// that conflicts with another claim, nothing changes and `wanted` comes back.
    #[inline]
    pub fn exchange(&mut self, held: &mut Claim, wanted: Claim) -> Result<(), Claim> {
        self.remove(held);
        let result = if self.is_free(&wanted) {
            *held = wanted;
            Ok(())
        } else {
            Err(wanted)
        };
        self.insert(held);
        result
    }

    /// Gives up `held`, which came from here or is empty.
    #[inline]
    pub fn release(&mut self, held: &mut Claim) {
        self.remove(held);
        held.ranges.clear();
    }

    #[inline]
    fn insert(&mut self, claim: &Claim) {
        for &Range { start, end } in &claim.ranges {
            if claim.is_staged {
                let longest = if self.staged.is_empty() { 0 } else { self.longest_staged };
                self.longest_staged = longest.max(end - start);
                *self.staged.entry((start, end)).or_default() += 1;
            } else if self.lone.is_none() {
                self.lone = Some(start..end);
            } else {
                self.placed.insert(start, end);
            }
        }
    }

    #[inline]
    fn remove(&mut self, claim: &Claim) {
        for &Range { start, end } in &claim.ranges {
            if !claim.is_staged {
                if self.lone.take_if(|lone| lone.start == start).is_none() {
                    self.placed.remove(&start);
                }
            } else if let Some(count @ 2..) = self.staged.remove(&(start, end)) {
                self.staged.insert((start, end), count - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_agree_with_a_map_of_every_byte() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut claims = Claims::default();
        // Each owner's claim, its bytes as a bit mask, and whether it is staged.
        let mut held: [(Claim, u64, bool); 4] = Default::default();
        for _ in 0..10_000 {
            let (owner, is_staged) = (rng.usize(..held.len()), rng.bool());
            let ranges: Vec<_> = (0..rng.usize(..4))
                .map(|_| (rng.u64(..56), rng.u64(..8)))
                .map(|(start, len)| start..start + len)
                .collect();
            let bytes = ranges.iter().cloned().flatten().fold(0, |mask, byte| mask | 1 << byte);
            let wanted = ranges.into_iter().collect::<Claim>().staged(is_staged);
            let mut is_free = true;
            for (_, (other, mask, staged)) in held.iter().enumerate().filter(|it| it.0 != owner) {
                let conflicts = mask & bytes != 0 && !(is_staged && *staged);
                assert_eq!(other.conflicts_with(&wanted), conflicts);
                is_free &= !conflicts;
            }

            assert_eq!(claims.exchange(&mut held[owner].0, wanted).is_ok(), is_free);
            if is_free {
                (held[owner].1, held[owner].2) = (bytes, is_staged);
            }
        }
    }
}
