//! An `Arc` that points straight at its value.
//!
//! To reach the value in an `Arc<dyn Trait>`, each use works out its offset from the alignment in
//! the vtable. A poll would do that for every link.

use std::ops::Deref;
use std::sync::Arc;

pub struct Shared<T: ?Sized> {
    value: *const T,
    owner: Arc<T>,
}

// SAFETY: it gives nothing that its `Arc` does not.
unsafe impl<T: ?Sized + Send + Sync> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: ?Sized + Send + Sync> Sync for Shared<T> {}

impl<T: ?Sized> Shared<T> {
    pub fn new(owner: Arc<T>) -> Self {
        Self { value: Arc::as_ptr(&owner), owner }
    }

    pub fn to_arc(&self) -> Arc<T> {
        self.owner.clone()
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self::new(self.to_arc())
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `owner` keeps the value alive, and in its place.
        unsafe { &*self.value }
    }
}
