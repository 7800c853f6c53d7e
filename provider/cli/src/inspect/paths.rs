//! Telling the frames of a path that the network lost, whose bytes will come again, from those that
//! only the capture missed.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use rfx_wire::delivery::Header;

const MAX_PATHS: usize = 4096;
const MAX_GAPS: usize = 64;

/// One direction of a path.
#[derive(Debug)]
struct Direction {
    /// One past the highest frame number seen, and the latest numbers that were not seen.
    next: u64,
    gaps: VecDeque<Range<u64>>,
    misses: u32,
}

#[derive(Debug, Default)]
pub struct Paths(HashMap<(u32, u32), Direction>);

impl Paths {
    /// Takes a frame. Returns how often its receiver has reported a frame that was never seen.
    pub fn take(&mut self, header: &Header) -> u32 {
        if let Some(back) = self.0.get_mut(&(header.to, header.from)).filter(|_| header.run > 0) {
            let ahead = header.largest.wrapping_sub(back.next as u32).cast_signed();
            let end = back.next.saturating_add_signed(i64::from(ahead) + 1);
            let (start, gaps) = (end.saturating_sub(header.run.into()), back.gaps.len());
            back.gaps.retain(|gap| gap.end <= start || end <= gap.start);
            back.misses = back.misses.wrapping_add((back.gaps.len() < gaps).into());
        }
        if self.0.len() > MAX_PATHS {
            self.0.clear();
        }
        let new = || Direction { next: header.number, gaps: VecDeque::new(), misses: 0 };
        let direction = self.0.entry((header.from, header.to)).or_insert_with(new);
        if header.number > direction.next {
            direction.gaps.truncate(MAX_GAPS - 1);
            direction.gaps.push_front(direction.next..header.number);
        } else {
            direction.gaps.retain(|gap| !gap.contains(&header.number));
        }
        direction.next = direction.next.max(header.number + 1);
        direction.misses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_frame_that_was_reported_and_never_seen_is_a_miss() {
        let mut paths = Paths::default();
        let data = |number| Header { from: 1, to: 2, number, ..Header::default() };
        let report = |largest, run| Header { from: 2, to: 1, largest, run, ..Header::default() };
        let misses = [
            [data(0), data(2), report(2, 1), data(3)],
            [data(5), data(4), report(5, 4), data(6)],
            [data(8), data(9), report(9, 8), data(10)],
        ];
        assert_eq!(misses.map(|frames| frames.map(|it| paths.take(&it))[3]), [0, 0, 1]);
    }
}
