//! Objects that C holds by pointer.

pub mod quota;

use std::any::Any;
use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use rfx_link::Origin;
use rfx_link::sync::Mutex;

use crate::abi::verbs::ibv_context;
use crate::boundary::{EINVAL, Result, ensure};
use crate::context::Context;

/// Shares in the objects that one was made from. They refuse to be destroyed while it has them.
pub type InUse = Vec<Arc<dyn Any>>;

/// The structure `C` that libibverbs reads and writes, and behind it our own state.
#[repr(C)]
pub struct Object<C, T> {
    c: UnsafeCell<C>,
    state: T,
    origin: Origin,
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

    /// As [`Self::at`], for a pointer that may be null, or another context's or vendor's.
    ///
    /// # Safety
    ///
    /// `context` is ours. `pointer` is null, or leads to a C object of this kind that starts with
    /// its context and outlives the result.
    pub unsafe fn within<'a, Head>(
        context: *mut ibv_context,
        pointer: *mut Head,
    ) -> Result<&'a Self> {
        // SAFETY: the caller's promise, and what a context of ours has made is ours.
        unsafe {
            ensure(pointer.cast::<*mut ibv_context>().as_ref() == Some(&context), EINVAL)?;
            Self::at(pointer).refuse_if_inherited().map(|()| Self::at(pointer))
        }
    }

    /// Whether this is a forked child's copy, which must be left as it is.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    pub fn refuse_if_inherited(&self) -> Result<()> {
        if self.is_inherited() { Err(rfx_rnic::Error::Inherited.into()) } else { Ok(()) }
    }

    /// Runs the body of a call that destroys the object. If that is inherited, the call succeeds
    /// without effect, because it is still the parent's.
    ///
    /// # Safety
    ///
    /// As for [`Self::at`], and the C object starts with its context.
    pub unsafe fn destroy<Head>(
        pointer: *mut Head,
        body: impl FnOnce(&Context) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if Self::at(pointer).is_inherited() {
                return Ok(());
            }
            body(Context::of(*pointer.cast()))
        }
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
        let object =
            Box::into_raw(Box::write(place, Object { c: c.into(), state, origin: Origin::here() }));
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
