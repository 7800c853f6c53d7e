//! A set of numbers that lie in few ranges.

use std::collections::VecDeque;
use std::ops::Range;

/// The ranges are in order, and neither overlap nor touch.
#[derive(Debug, Default)]
pub(super) struct RangeSet(VecDeque<Range<u64>>);

impl RangeSet {
    /// How many ranges there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn first(&self) -> Option<Range<u64>> {
        self.0.front().cloned()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Range<u64>> {
        self.0.iter()
    }

    pub fn insert(&mut self, mut new: Range<u64>) {
        let from = self.0.partition_point(|range| range.end < new.start);
        let to = self.0.partition_point(|range| range.start <= new.end);
        for merged in self.0.drain(from..to) {
            new = new.start.min(merged.start)..new.end.max(merged.end);
        }
        self.0.insert(from, new);
    }

    pub fn pop_first(&mut self) -> Option<Range<u64>> {
        self.0.pop_front()
    }

    pub fn pop_last(&mut self) -> Option<Range<u64>> {
        self.0.pop_back()
    }

    pub fn remove_below(&mut self, floor: u64) {
        while self.0.pop_front_if(|range| range.end <= floor).is_some() {}
        if let Some(first) = self.0.front_mut() {
            first.start = first.start.max(floor);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_holds_what_a_plain_set_would_in_the_fewest_ranges() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut plain) = (RangeSet::default(), BTreeSet::new());
        for floor in 0..3000 {
            let start = floor + random.u64(..300);
            let range = start..start + random.u64(1..4);
            plain.extend(range.clone());
            ranges.insert(range);
            plain.retain(|&number| number >= floor);
            ranges.remove_below(floor);
            assert!(ranges.iter().cloned().flatten().eq(plain.iter().copied()));
            assert!(ranges.iter().is_sorted_by(|a, b| a.end < b.start));
        }
    }
}
