//! The receiver's half: which bytes of a range have been placed.

use super::PAGE;

/// The smallest path MTU. A counter for each chunk would be smaller, but duplicates would fool it.
const GRAIN: u32 = 256;
const GRAINS_IN_PAGE: u32 = PAGE / GRAIN;

/// One bit for each `GRAIN` of the range, set once a single packet has covered all of it.
#[derive(Debug)]
pub struct Coverage {
    len: u32,
    chunk_size: u32,
    /// The grains past the range's end count as placed.
    pages: Vec<u16>,
    grains_missing: u32,
}

impl Coverage {
    pub fn new(len: u32, chunk_size: u32) -> Result<Self, &'static str> {
        super::count(len, chunk_size)?;
        let grains = len.div_ceil(GRAIN);
        let mut pages = vec![0; (grains / GRAINS_IN_PAGE) as usize];
        if let used @ 1.. = grains % GRAINS_IN_PAGE {
            pages.push(u16::MAX << used);
        }
        Ok(Self { len, chunk_size, pages, grains_missing: grains })
    }

    /// Notes `len` placed bytes at `offset`, and says whether any grain is new.
    pub fn mark(&mut self, offset: u64, len: u32) -> bool {
        let end = offset.saturating_add(len.into());
        if len == 0 || end > self.len.into() {
            return false;
        }
        let (start, end) = (offset as u32, end as u32);
        let end = if end == self.len { end.div_ceil(GRAIN) } else { end / GRAIN };
        let before = self.grains_missing;
        for grain in start.div_ceil(GRAIN)..end {
            let page = &mut self.pages[(grain / GRAINS_IN_PAGE) as usize];
            let bit = 1 << (grain % GRAINS_IN_PAGE);
            self.grains_missing -= u32::from(*page & bit == 0);
            *page |= bit;
        }
        self.grains_missing < before
    }

    pub fn is_complete(&self) -> bool {
        self.grains_missing == 0
    }

    /// For each chunk, whether all of it has been placed.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = bool> {
        let chunks = self.pages.chunks((self.chunk_size / PAGE) as usize);
        chunks.map(|pages| pages.iter().all(|&page| page == u16::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever is marked, a chunk that counts has every byte. If packets start on grains and end
    /// on one or with the range, a chunk that has every byte counts.
    #[test]
    fn it_agrees_with_a_flag_for_each_byte() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (len, chunk_size) = (random.u32(1..20_000), random.u32(1..3) * PAGE);
            let step = if random.bool() { GRAIN } else { 1 };
            let mut coverage = Coverage::new(len, chunk_size).unwrap();
            let mut placed = vec![false; len as usize];
            for _ in 0..random.u32(..80) {
                let offset = random.u32(..len) / step * step;
                let size = (random.u32(..5000) / step * step).min(len - offset);
                coverage.mark(offset.into(), size);
                placed[offset as usize..][..size as usize].fill(true);
            }
            let model = placed.chunks(chunk_size as usize).map(|bytes| !bytes.contains(&false));
            assert_eq!(coverage.chunks().len(), model.len());
            for (counts, whole) in coverage.chunks().zip(model) {
                assert!(counts == whole || whole && step == 1, "seed {seed}");
            }
            assert_eq!(
                coverage.is_complete(),
                coverage.chunks().all(|counts| counts),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn what_is_empty_or_outside_the_range_is_not_news() {
        let mut coverage = Coverage::new(100, PAGE).unwrap();
        for (offset, len) in [(100, 0), (0, 0), (0, 101), (u64::MAX, 2), (1, 99)] {
            assert!(!coverage.mark(offset, len));
        }
        assert!(coverage.mark(0, 100) && !coverage.mark(0, 100) && coverage.is_complete());
    }
}
