//! A queue whose entries are also chained by their owner, so that a queue pair can find its own
//! without passing over those of all the others.

use std::collections::VecDeque;

/// The number of an owner's newest entry in one queue, or 0.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Chain(u64);

#[derive(Debug)]
pub(super) struct ChainedQueue<T> {
    /// In the order of their numbers. The first is never empty.
    slots: VecDeque<Slot<T>>,
    last_number: u64,
    /// How many slots are empty.
    removed: usize,
}

#[derive(Debug)]
struct Slot<T> {
    number: u64,
    /// Its owner's entry before this one.
    previous: Chain,
    entry: Option<T>,
}

impl<T> Default for ChainedQueue<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), last_number: 0, removed: 0 }
    }
}

impl<T> ChainedQueue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.removed
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.slots.front()?.entry.as_ref()
    }

    #[inline]
    pub fn push(&mut self, chain: &mut Chain, entry: T) {
        self.last_number += 1;
        let previous = std::mem::replace(chain, Chain(self.last_number));
        self.slots.push_back(Slot { number: self.last_number, previous, entry: Some(entry) });
    }

    /// Returns an entry that was popped. It is no longer in its owner's chain.
    pub fn push_front(&mut self, entry: T) {
        self.slots.push_front(Slot { number: 0, previous: Chain(0), entry: Some(entry) });
    }

    #[inline]
    pub fn discard_front(&mut self) {
        self.slots.pop_front();
        if self.removed > 0 {
            self.tidy();
        }
    }

    /// Shows `edit` the entries of `chain`, newest first.
    pub fn edit(&mut self, chain: Chain, mut edit: impl FnMut(&mut T)) {
        self.walk(chain, |entry| entry.iter_mut().for_each(&mut edit));
    }

    /// Removes every entry of `chain`.
    pub fn remove(&mut self, chain: &mut Chain) {
        let mut removed = 0;
        self.walk(std::mem::take(chain), |entry| removed += usize::from(entry.take().is_some()));
        self.removed += removed;
        self.tidy();
    }

    fn walk(&mut self, mut chain: Chain, mut visit: impl FnMut(&mut Option<T>)) {
        while chain.0 != 0
            && let Ok(index) = self.slots.binary_search_by_key(&chain.0, |slot| slot.number)
        {
            let slot = &mut self.slots[index];
            visit(&mut slot.entry);
            chain = slot.previous;
        }
    }

    #[cold]
    fn tidy(&mut self) {
        while self.slots.pop_front_if(|slot| slot.entry.is_none()).is_some() {
            self.removed -= 1;
        }
        // Waiting until half of the slots are empty keeps the cost of each removal constant.
        if self.removed > self.len() {
            self.slots.retain(|slot| slot.entry.is_some());
            self.removed = 0;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_queue_and_stays_small() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut chains) = (ChainedQueue::default(), [Chain::default(); 5]);
        let mut plain = VecDeque::new();
        for value in 0..20_000 {
            let owner = rng.usize(..chains.len());
            match rng.u8(..20) {
                0 => {
                    queue.remove(&mut chains[owner]);
                    plain.retain(|&(other, _)| other != owner);
                }
                1 => {
                    queue.edit(chains[owner], |entry: &mut (usize, u32)| entry.1 += 1);
                    plain.iter_mut().filter(|it| it.0 == owner).for_each(|it| it.1 += 1);
                }
                2..6 if plain.pop_front().is_some() => queue.discard_front(),
                _ => {
                    queue.push(&mut chains[owner], (owner, value));
                    plain.push_back((owner, value));
                }
            }
            assert_eq!((queue.len(), queue.front()), (plain.len(), plain.front()));
            assert!(queue.slots.iter().filter_map(|slot| slot.entry.as_ref()).eq(&plain));
            assert!(queue.slots.len() <= 2 * plain.len());
        }
    }
}
