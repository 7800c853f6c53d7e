//! Finds the definition of a function that this library hides: the C library's, or that of the next
//! preloaded library.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The next definition of the function `$name`, which must have the type `$type`, as a [`Next`].
///
/// It is looked up when this library is loaded, because `dlsym` is not safe in a signal handler.
macro_rules! next {
    ($name:tt $(@ $version:ident)? as $type:ty) => {{
        static NEXT: $crate::interpose::Next<$type> = $crate::interpose::Next::new($name)$(.preferring($version))?;
        extern "C" fn find() {
            NEXT.find();
        }
        #[used]
        // SAFETY: the section holds functions of this type.
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = find;
        &NEXT
    }};
}
pub(crate) use next;

/// Stands for a function that the C library is too old to have.
const ABSENT: *mut c_void = std::ptr::without_provenance_mut(1);

/// Not a `OnceLock`, which a signal handler or a forked child could wait on for ever.
pub struct Next<F> {
    name: &'static CStr,
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
    function: std::marker::PhantomData<F>,
}

impl<F: Copy> Next<F> {
    pub const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            version: None,
            address: AtomicPtr::new(null_mut()),
            function: std::marker::PhantomData,
        }
    }

    /// Takes this version of the symbol, where there is one.
    pub const fn preferring(self, version: &'static CStr) -> Self {
        Self { version: Some(version), ..self }
    }

    /// The function, unless there is none.
    #[inline]
    pub fn get(&self) -> Option<F> {
        if self.address.load(Relaxed).is_null() {
            // Another library's constructor is running ahead of ours.
            self.find();
        }
        self.found()
    }

    /// The function, if it has been looked up already.
    #[inline]
    pub fn found(&self) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let address = self.address.load(Relaxed);
        // SAFETY: `next!` was given the type of the function at that address.
        (address > ABSENT).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    #[cold]
    pub fn find(&self) {
        let name = self.name.as_ptr();
        // SAFETY: the names are C strings, nothing is loaded, and errno is this thread's.
        let address = unsafe {
            let errno = *libc::__errno_location();
            let mut address = self.version.map_or(null_mut(), |version| {
                libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr())
            });
            if address.is_null() {
                address = libc::dlsym(libc::RTLD_NEXT, name);
            }
            if address.is_null() {
                // The C library may come before this one in the search order.
                let c = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                address = if c.is_null() { c } else { libc::dlsym(c, name) };
                // The program must not find our failure.
                libc::dlerror();
            }
            *libc::__errno_location() = errno;
            address
        };
        self.address.store(address.max(ABSENT), Relaxed);
    }
}

/// The result of a call that has no next definition.
pub fn missing<T: From<i8>>() -> T {
    crate::boundary::Errno(libc::ENOSYS).set();
    T::from(-1)
}
