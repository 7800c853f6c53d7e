//! What every thread uses on every call, laid out so that no two write to one cache line.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sync::RwLock;

/// More threads than this share shards.
const SHARDS: usize = if cfg!(loom) { 1 } else { 8 };

/// A `T` for each thread.
#[derive(Debug)]
pub(crate) struct Sharded<T>(Box<[Apart<T>; SHARDS]>);

#[derive(Debug)]
#[repr(align(128))]
struct Apart<T>(T);

impl<T> Sharded<T> {
    pub fn new(mut make: impl FnMut() -> T) -> Self {
        Self(Box::new(std::array::from_fn(|_| Apart(make()))))
    }

    #[inline]
    #[cfg_attr(loom, allow(clippy::modulo_one))]
    pub fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: Cell<Option<usize>> = const { Cell::new(None) });
        let number = NUMBER.get().unwrap_or_else(|| {
            let number = THREADS.fetch_add(1, Relaxed);
            NUMBER.set(Some(number));
            number
        });
        &self.0[number % SHARDS].0
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|shard| &shard.0)
    }
}

/// A read-write lock whose readers each take a lock of their own. A writer takes them all, and
/// with them every reference to the value.
#[derive(Debug)]
pub(crate) struct ReadMostly<T>(Sharded<RwLock<Option<Arc<T>>>>);

impl<T: Default> Default for ReadMostly<T> {
    fn default() -> Self {
        let value = Arc::new(T::default());
        Self(Sharded::new(|| RwLock::new(Some(value.clone()))))
    }
}

impl<T> ReadMostly<T> {
    #[inline]
    pub fn read(&self) -> impl Deref<Target = T> {
        Reading(self.0.own().read())
    }

    pub fn write(&self) -> impl DerefMut<Target = T> {
        let mut guards: Vec<_> = self.0.all().map(RwLock::write).collect();
        guards[1..].iter_mut().for_each(|guard| **guard = None);
        Writing(guards)
    }
}

struct Reading<G>(G);

impl<T, G: Deref<Target = Option<Arc<T>>>> Deref for Reading<G> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().expect("a writer fills each shard before it unlocks")
    }
}

/// Only the first shard has the value.
struct Writing<T, G: DerefMut<Target = Option<Arc<T>>>>(Vec<G>);

impl<T, G: DerefMut<Target = Option<Arc<T>>>> Deref for Writing<T, G> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0[0].as_deref().expect("the first shard is never emptied")
    }
}

impl<T, G: DerefMut<Target = Option<Arc<T>>>> DerefMut for Writing<T, G> {
    fn deref_mut(&mut self) -> &mut T {
        self.0[0].as_mut().and_then(Arc::get_mut).expect("the other shards are empty")
    }
}

impl<T, G: DerefMut<Target = Option<Arc<T>>>> Drop for Writing<T, G> {
    fn drop(&mut self) {
        let value = self.0[0].clone();
        self.0[1..].iter_mut().for_each(|guard| **guard = value.clone());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_thread_sees_each_write_whole() {
        let pair = ReadMostly::<[u32; 2]>::default();
        std::thread::scope(|scope| {
            for _ in 0..2 * SHARDS {
                scope.spawn(|| {
                    for _ in 0..100 {
                        pair.write().iter_mut().for_each(|half| *half += 1);
                        let [left, right] = *pair.read();
                        assert_eq!(left, right);
                    }
                });
            }
        });
        assert_eq!(*pair.read(), [200 * SHARDS as u32; 2]);
    }
}
