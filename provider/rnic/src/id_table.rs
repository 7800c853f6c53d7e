//! A map for ids that the device picks at random, whose lookup is one index and one comparison.
//!
//! An id's low bits are its slot, and an id whose slot is taken is simply not given out. Doubling
//! the table keeps ids apart that were apart before.

#[derive(Debug)]
pub(crate) struct IdTable<T> {
    /// Their number is a power of two, and more than half are empty.
    slots: Box<[Option<(u32, T)>]>,
    len: usize,
}

impl<T> Default for IdTable<T> {
    fn default() -> Self {
        Self { slots: Box::new([None]), len: 0 }
    }
}

impl<T> IdTable<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn slot(&self, id: u32) -> usize {
        id as usize & (self.slots.len() - 1)
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        let (known, value) = self.slots.get(self.slot(id))?.as_ref()?;
        (*known == id).then_some(value)
    }

    /// Whether `id` can be inserted. At least half of all ids can.
    pub fn has_room_for(&self, id: u32) -> bool {
        self.slots[self.slot(id)].is_none()
    }

    /// The table must [have room](Self::has_room_for) for `id`.
    pub fn insert(&mut self, id: u32, value: T) {
        assert!(self.has_room_for(id));
        self.slots[self.slot(id)] = Some((id, value));
        self.len += 1;
        if 2 * self.len >= self.slots.len() {
            let empty = (0..(2 * self.len + 1).next_power_of_two()).map(|_| None).collect();
            for (id, value) in std::mem::replace(&mut self.slots, empty).into_iter().flatten() {
                self.slots[self.slot(id)] = Some((id, value));
            }
        }
    }

    pub fn remove(&mut self, id: u32) -> Option<T> {
        let (_, value) = self.slots[self.slot(id)].take_if(|(known, _)| *known == id)?;
        self.len -= 1;
        Some(value)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_and_has_room_for_most_ids() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut table, mut map, mut refused) = (IdTable::default(), BTreeMap::new(), 0);
        for value in 0..20_000 {
            let id = rng.u32(..1 << 14);
            assert_eq!(table.get(id), map.get(&id));
            if rng.bool() {
                assert_eq!(table.remove(id), map.remove(&id));
            } else if table.has_room_for(id) {
                table.insert(id, value);
                assert_eq!(map.insert(id, value), None);
            } else {
                refused += 1;
            }
            assert_eq!(table.len(), map.len());
        }
        assert!((1..5000).contains(&refused), "{refused}");
    }
}
