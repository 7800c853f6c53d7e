//! Objects that C holds by pointer.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::ops::Deref;

use rfx_link::sync::Mutex;

use crate::boundary::Result;

/// The structure `C` that libibverbs reads and writes, and behind it our own state.
#[repr(C)]
pub struct Object<C, T> {
    c: UnsafeCell<C>,
    state: T,
}

impl<C, T> Object<C, T> {
    /// # Safety
    ///
    /// `pointer` came from [`Objects::insert`] for these types, and outlives the result.
    #[inline]
    pub unsafe fn at<'a, Head>(pointer: *mut Head) -> &'a Self {
        // SAFETY: the caller's promise. What C changes lies in the cell.
        unsafe { &*pointer.cast() }
    }
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

/// A context's objects of one kind. Those that the program leaves behind are dropped with it.
pub struct Objects<O>(Mutex<BTreeSet<*mut O>>);

impl<O> Default for Objects<O> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<C, T> Objects<Object<C, T>> {
    /// Adds what `build` makes. It is told the address that the object will have.
    pub fn insert(&self, build: impl FnOnce(*mut C) -> Result<(C, T)>) -> Result<*mut C> {
        let mut place = Box::<Object<C, T>>::new_uninit();
        let (c, state) = build(place.as_mut_ptr().cast())?;
        let object = Box::into_raw(Box::write(place, Object { c: c.into(), state }));
        self.0.lock().insert(object);
        Ok(object.cast())
    }

    /// # Safety
    ///
    /// Nothing uses the object again.
    pub unsafe fn remove<Head>(&self, pointer: *mut Head) {
        let object = pointer.cast();
        if self.0.lock().remove(&object) {
            // SAFETY: `insert` boxed it, and the caller gives it up.
            drop(unsafe { Box::from_raw(object) });
        }
    }
}

impl<O> Drop for Objects<O> {
    fn drop(&mut self) {
        for &object in self.0.get_mut().iter() {
            // SAFETY: `insert` boxed it, and it is of no use without its context.
            drop(unsafe { Box::from_raw(object) });
        }
    }
}
