//! A queue for the data path.
//!
//! It is a `VecDeque` whose capacity is a power of two, and whose items are written and dropped
//! where they lie. That takes half as many instructions for each step.

use std::hint::cold_path;
use std::mem;
use std::ops::Index;

#[derive(Debug)]
pub(crate) struct Ring<T> {
    /// A vacant one is `None`, or holds an item that needs no dropping.
    slots: Box<[Option<T>]>,
    /// The slot of the oldest item.
    first: usize,
    len: usize,
}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self { slots: Box::default(), first: 0, len: 0 }
    }
}

impl<T> Ring<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> usize {
        (self.first + index) & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        if index >= self.len {
            return None;
        }
        Some(self.slots[self.slot(index)].as_ref().expect("it is in use"))
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        if index < self.len { self.slots.get_mut(self.slot(index))?.as_mut() } else { None }
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        if self.is_empty() {
            cold_path();
            return None;
        }
        Some(self.slots[self.first].as_ref().expect("it is in use"))
    }

    #[inline(always)]
    pub fn back(&self) -> Option<&T> {
        self.slots.get(self.slot(self.len.checked_sub(1)?))?.as_ref()
    }

    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.get_mut(self.len.checked_sub(1)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    /// The index of the first item that `is_before` is false for. It must be so for all after that.
    pub fn partition_point(&self, mut is_before: impl FnMut(&T) -> bool) -> usize {
        let (wrapped, head) = self.slots.split_at(self.first);
        let head = &head[..self.len.min(head.len())];
        let mut count = |slots: &[Option<T>]| {
            slots.partition_point(|it| it.as_ref().is_some_and(&mut is_before))
        };
        let index = count(head);
        if index < head.len() { index } else { index + count(&wrapped[..self.len - index]) }
    }

    #[inline(always)]
    pub fn push_back(&mut self, item: T) {
        self.push_with(|| item);
    }

    /// As [`Self::push_back`], for an item that is too large to move about.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) {
        // If it had to be dropped in a panic, all that it holds would be copied to the stack first.
        let make = mem::ManuallyDrop::new(make);
        if self.len == self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.slot(self.len)];
        // The slot is vacant, so there is nothing to drop.
        mem::forget(slot.replace(mem::ManuallyDrop::into_inner(make)()));
        self.len += 1;
    }

    /// It starts with one slot, since many queues never hold a second item.
    #[cold]
    fn grow(&mut self) {
        let mut slots = Vec::from(mem::take(&mut self.slots));
        let capacity = (2 * slots.len()).max(1);
        slots.rotate_left(mem::take(&mut self.first));
        slots.reserve_exact(capacity - slots.len());
        slots.resize_with(capacity, || None);
        self.slots = slots.into();
    }

    #[inline(always)]
    pub fn pop_front_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let item = self
            .slots
            .get_mut(self.first)
            .filter(|_| self.len > 0)?
            .take_if(|item| is_wanted(item))?;
        (self.first, self.len) = (self.slot(1), self.len - 1);
        Some(item)
    }

    /// Shows the oldest item to `look`, and drops it if that returns `Some`.
    #[inline(always)]
    pub fn consume_front<R>(&mut self, look: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        let next = self.slot(1);
        let Some(slot @ Some(_)) = self.slots.get_mut(self.first).filter(|_| self.len > 0) else {
            cold_path();
            return None;
        };
        let result = look(slot.as_ref()?)?;
        (self.first, self.len) = (next, self.len - 1);
        *slot = None;
        Some(result)
    }

    #[inline(always)]
    pub fn discard_front(&mut self) {
        self.consume_front(|_| Some(()));
    }

    pub fn pop_back(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        self.slots[(self.first + self.len) % self.slots.len()].take()
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(item) = self.pop_front_if(|_| true).filter(&mut is_kept) {
                self.push_back(item);
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

impl<T: Copy> Ring<T> {
    /// Empties it in one step, and keeps its memory.
    #[inline(always)]
    pub fn forget_all(&mut self) {
        self.len = 0;
    }
}

impl<T> Index<usize> for Ring<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        self.get(index).expect("the index lies within the ring")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn it_does_what_a_deque_does_and_leaks_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ring, mut deque, counted) = (Ring::default(), VecDeque::new(), Rc::new(()));
        for number in 0..20_000_u32 {
            match random.u8(..100) {
                0 => {
                    ring.retain(|(it, _)| it % 3 != 0);
                    deque.retain(|it| it % 3 != 0);
                }
                1..25 => {
                    let popped = ring.pop_front_if(|(it, _)| it % 7 != number % 7).map(|it| it.0);
                    assert_eq!(popped, deque.pop_front_if(|it| *it % 7 != number % 7));
                }
                25..50 => assert_eq!(ring.consume_front(|it| Some(it.0)), deque.pop_front()),
                _ => {
                    ring.push_back((number, counted.clone()));
                    deque.push_back(number);
                }
            }
            assert!(ring.iter().map(|it| &it.0).eq(&deque));
            assert_eq!(ring.back_mut().map(|it| it.0), deque.back().copied());
            let bound = number.saturating_sub(random.u32(..40));
            let before = ring.partition_point(|it| it.0 < bound);
            assert_eq!(before, deque.partition_point(|&it| it < bound));
            assert_eq!(Rc::strong_count(&counted), 1 + ring.len());
        }
    }
}
