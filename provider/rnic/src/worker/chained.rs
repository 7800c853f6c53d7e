//! A queue whose entries are also chained by their owner, so that a queue pair can find its own
//! without passing over those of all the others.

use std::cell::Cell;
use std::cmp::Ordering;

/// The number of an owner's newest entry in one queue, or 0. It is a cell so that an entry can be
/// built from the rest of its owner while it is being pushed.
#[derive(Debug, Default)]
pub(crate) struct Chain(Cell<u64>);

#[derive(Debug)]
pub(super) struct ChainedQueue<T> {
    /// A ring, whose length is 0 or a power of two.
    slots: Box<[Slot<T>]>,
    /// The positions in use. They count up for ever, and the first is never empty.
    head: u64,
    tail: u64,
    /// How many of those are empty.
    removed: u64,
    /// The most entries that it takes.
    limit: usize,
    /// While fewer positions are in use, neither the ring is full nor the limit reached.
    roomy_below: u64,
}

#[derive(Debug, Clone, Copy)]
struct Slot<T> {
    entry: Option<T>,
    /// It rises from each slot to the next. Unlike the position, it outlasts the closing of gaps.
    number: u64,
    /// The number of its owner's entry before this one.
    previous: u64,
}

impl<T> Default for ChainedQueue<T> {
    fn default() -> Self {
        Self {
            slots: Box::default(),
            head: 0,
            tail: 0,
            removed: 0,
            limit: usize::MAX,
            roomy_below: 0,
        }
    }
}

impl<T: Copy> ChainedQueue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.tail - self.head - self.removed) as usize
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Entries that are here stay, even if they are more than that.
    pub fn set_limit(&mut self, limit: usize) {
        (self.limit, self.roomy_below) = (limit, limit.min(self.slots.len()) as u64);
    }

    #[inline(always)]
    fn index(&self, position: u64) -> usize {
        position as usize & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn slot(&mut self, position: u64) -> &mut Slot<T> {
        &mut self.slots[self.index(position)]
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        if self.is_empty() {
            return None;
        }
        self.slots[self.index(self.head)].entry.as_ref()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail)
            .filter_map(|position| self.slots[self.index(position)].entry.as_ref())
    }

    /// A value that differs after any entry has come or gone.
    pub fn version(&self) -> (u64, usize) {
        (self.tail, self.len())
    }

    /// Whether an entry can be [appended](Self::append) as it is.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.tail - self.head < self.roomy_below
    }

    /// Returns false if the limit is reached.
    pub fn push(&mut self, chain: &Chain, entry: impl FnOnce() -> T) -> bool {
        self.make_room().then(|| self.append(chain, entry)).is_some()
    }

    /// There must be room. The result of `entry` is written straight into the ring.
    #[inline(always)]
    pub fn append(&mut self, chain: &Chain, entry: impl FnOnce() -> T) {
        let (position, number) = (self.tail, self.tail + 1);
        let slot = self.slot(position);
        slot.entry = Some(entry());
        (slot.number, slot.previous) = (number, chain.0.replace(number));
        self.tail = number;
    }

    /// Returns an entry that was popped. It is no longer in its owner's chain.
    pub fn push_front(&mut self, entry: T) {
        self.grow_if_full();
        self.head -= 1;
        *self.slot(self.head) = Slot { entry: Some(entry), number: 0, previous: 0 };
    }

    /// The queue must not be empty.
    #[inline(always)]
    pub fn discard_front(&mut self) {
        debug_assert!(self.head < self.tail);
        self.head += 1;
        if self.removed > 0 {
            self.tidy();
        }
    }

    /// Shows `edit` the entries of `chain`, newest first.
    pub fn edit(&mut self, chain: &Chain, mut edit: impl FnMut(&mut T)) {
        self.walk(chain.0.get(), |entry| entry.iter_mut().for_each(&mut edit));
    }

    /// Removes every entry of `chain`.
    pub fn remove(&mut self, chain: &Chain) {
        let mut removed = 0;
        self.walk(chain.0.take(), |entry| removed += u64::from(entry.take().is_some()));
        self.removed += removed;
        self.tidy();
    }

    fn walk(&mut self, mut number: u64, mut visit: impl FnMut(&mut Option<T>)) {
        while let Some(slot) = self.find(number) {
            visit(&mut slot.entry);
            number = slot.previous;
        }
    }

    fn find(&mut self, number: u64) -> Option<&mut Slot<T>> {
        let (mut low, mut high) = (self.head, self.tail);
        while number != 0 && low < high {
            let middle = low.midpoint(high);
            match self.slot(middle).number.cmp(&number) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Some(self.slot(middle)),
            }
        }
        None
    }

    /// Returns false if the limit is reached.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        let fits = self.len() < self.limit;
        if fits {
            self.grow_if_full();
        }
        fits
    }

    fn grow_if_full(&mut self) {
        if self.tail - self.head < self.slots.len() as u64 {
            return;
        }
        let empty = Slot { entry: None, number: 0, previous: 0 };
        let mut slots = vec![empty; (2 * self.slots.len()).max(4)].into_boxed_slice();
        for position in self.head..self.tail {
            slots[position as usize % slots.len()] = *self.slot(position);
        }
        self.slots = slots;
        self.set_limit(self.limit);
    }

    #[cold]
    #[inline(never)]
    fn tidy(&mut self) {
        while self.removed > 0 && self.slot(self.head).entry.is_none() {
            self.head += 1;
            self.removed -= 1;
        }
        // Waiting until half of the slots are empty keeps the cost of each removal constant.
        if self.removed as usize > self.len() {
            let positions = self.head..self.tail;
            (self.head, self.removed) = (self.tail, 0);
            for position in positions.rev() {
                let slot = *self.slot(position);
                if slot.entry.is_some() {
                    self.head -= 1;
                    *self.slot(self.head) = slot;
                }
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_queue_and_stays_small() {
        const LIMIT: usize = 50;
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, chains) = (ChainedQueue::default(), <[Chain; 5]>::default());
        let mut plain = VecDeque::new();
        queue.set_limit(LIMIT);
        for value in 0..20_000 {
            let owner = rng.usize(..chains.len());
            match rng.u8(..20) {
                0 => {
                    queue.remove(&chains[owner]);
                    plain.retain(|&(other, _)| other != owner);
                }
                1 => {
                    queue.edit(&chains[owner], |entry: &mut (usize, u32)| entry.1 += 1);
                    plain.iter_mut().filter(|it| it.0 == owner).for_each(|it| it.1 += 1);
                }
                2..6 if plain.pop_front().is_some() => queue.discard_front(),
                _ => {
                    let fits = queue.push(&chains[owner], || (owner, value));
                    assert_eq!(fits, plain.len() < LIMIT);
                    plain.extend(fits.then_some((owner, value)));
                }
            }
            assert_eq!((queue.len(), queue.front()), (plain.len(), plain.front()));
            let slots = (queue.head..queue.tail).map(|at| &queue.slots[queue.index(at)]);
            assert!(slots.clone().filter_map(|slot| slot.entry.as_ref()).eq(&plain));
            assert!(slots.count() <= 2 * plain.len());
        }
    }

    #[test]
    fn an_entry_goes_back_to_the_front_of_a_ring_that_has_filled_since() {
        let (mut queue, chain) = (ChainedQueue::default(), Chain::default());
        queue.push(&chain, || 0);
        queue.discard_front();
        (1..=4).for_each(|value| assert!(queue.push(&chain, || value)));
        queue.push_front(0);
        assert_eq!((queue.len(), queue.front()), (5, Some(&0)));
        queue.remove(&chain);
        assert_eq!((queue.len(), queue.front()), (1, Some(&0)));
    }
}
