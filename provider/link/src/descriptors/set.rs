//! A set of descriptor numbers that a signal handler can read.

use std::iter;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WORDS: usize = 256;
const PAGE: u32 = WORDS as u32 * u64::BITS;

/// A chain of bitmaps, each for the next [`PAGE`] numbers. It never shrinks.
pub struct Set {
    words: [AtomicU64; WORDS],
    next: OnceLock<Box<Set>>,
}

impl Set {
    pub const fn new() -> Self {
        Self { words: [const { AtomicU64::new(0) }; _], next: OnceLock::new() }
    }

    pub fn insert(&self, number: u32) {
        let page = (0..number / PAGE)
            .fold(self, |page, _| page.next.get_or_init(|| Box::new(Self::new())));
        page.word(number).fetch_or(bit(number), Relaxed);
    }

    pub fn remove(&self, number: u32) {
        if let Some(page) = self.page_of(number) {
            page.word(number).fetch_and(!bit(number), Relaxed);
        }
    }

    pub fn contains(&self, number: u32) -> bool {
        self.page_of(number).is_some_and(|page| page.word(number).load(Relaxed) & bit(number) != 0)
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let words = self.pages().flat_map(|page| &page.words).map(|word| word.load(Relaxed));
        words.zip(0..).filter(|&(word, _)| word != 0).flat_map(|(word, index)| {
            let first = index * u64::BITS;
            (first..first + u64::BITS).filter(move |&number| word & bit(number) != 0)
        })
    }

    fn pages(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |page| page.next.get().map(Box::as_ref))
    }

    fn page_of(&self, number: u32) -> Option<&Self> {
        self.pages().nth((number / PAGE) as usize)
    }

    fn word(&self, number: u32) -> &AtomicU64 {
        &self.words[(number % PAGE / u64::BITS) as usize]
    }
}

fn bit(number: u32) -> u64 {
    1 << (number % u64::BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_numbers_of_any_size_in_order() {
        let (set, numbers) = (Set::new(), [0, 63, 64, PAGE - 1, PAGE, 1 << 20]);
        numbers.iter().rev().for_each(|&number| set.insert(number));
        assert!(set.iter().eq(numbers));
        set.remove(PAGE);
        set.remove(u32::MAX);
        assert_eq!(numbers.map(|n| set.contains(n)), [true, true, true, true, false, true]);
        assert!(!set.contains(u32::MAX));
    }
}
