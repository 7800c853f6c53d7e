//! A libibverbs that the program has loaded. We do not link it: one binary serves every release.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

use super::imports::Image;
use super::release::{LAYOUTS, Layout};
use crate::abi::driver::{verbs_context, verbs_device_ops, verbs_qp};
use crate::abi::verbs::{ibv_device, ibv_qp_ex};

/// The private functions that a provider needs.
pub struct Library {
    pub layout: &'static Layout,
    pub register_driver: unsafe extern "C" fn(*const verbs_device_ops),
    pub alloc_context:
        unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut verbs_context,
    pub set_ops: unsafe extern "C" fn(*mut verbs_context, *const *const ()),
    pub uninit_context: unsafe extern "C" fn(*mut verbs_context),
    /// How many builders its `ibv_qp_ex` has after `wr_abort`, if that could be found out.
    pub later_builders: Option<usize>,
}

/// Keeps a library loaded for good.
pub struct Handle(NonNull<c_void>);

impl Handle {
    /// Any library that the program has loaded.
    pub fn named(name: &CStr) -> Option<Self> {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: the name is a C string, and nothing is loaded.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), flags) }).map(Self)
    }

    /// The library's functions, or the line that says why it cannot be served.
    pub fn resolve(&self) -> Result<Library, String> {
        let mut marked = LAYOUTS.iter().filter(|l| l.marker.is_none_or(|m| self.exports(m)));
        marked.find_map(|layout| self.resolve_as(layout)).ok_or_else(|| {
            let abi = (1..1000).find(|&abi| self.exports(&register_driver(abi)));
            let abi = abi.map_or("unknown".to_owned(), |abi| format!("IBVERBS_PRIVATE_{abi}"));
            let (oldest, newest) = (LAYOUTS[LAYOUTS.len() - 1].release, LAYOUTS[0].release);
            format!(
                "this release of libibverbs (private ABI {abi}) is not supported; \
                 use rdma-core {oldest} to {newest}, or a newer rfx"
            )
        })
    }

    pub fn image(&self) -> Option<Image> {
        let mut map: *const usize = std::ptr::null();
        // SAFETY: a `link_map` starts with the object's address, and this handle is never closed.
        unsafe {
            let failed =
                libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            (failed == 0).then(|| Image::at(*map))?
        }
    }

    fn resolve_as(&self, layout: &'static Layout) -> Option<Library> {
        // SAFETY: these are the signatures under every private ABI in `LAYOUTS`.
        unsafe {
            Some(Library {
                layout,
                register_driver: self.symbol(&register_driver(layout.abi))?,
                alloc_context: self.symbol(c"_verbs_init_and_alloc_context")?,
                set_ops: self.symbol(c"verbs_set_ops")?,
                uninit_context: self.symbol(c"verbs_uninit_context")?,
                later_builders: self.later_builders(),
            })
        }
    }

    /// No symbol tells the releases apart, so this finds where `ibv_qp_to_qp_ex` looks for its flag.
    fn later_builders(&self) -> Option<usize> {
        type ToExtended = unsafe extern "C" fn(&verbs_qp) -> *const ibv_qp_ex;
        // SAFETY: that is its signature.
        let to_extended = unsafe { self.symbol::<ToExtended>(c"ibv_qp_to_qp_ex") }?;
        (0..verbs_qp::TAIL).find(|&count| {
            // SAFETY: it reads only the flags, for which the tail has ample room.
            !unsafe { to_extended(&verbs_qp::extended(ibv_qp_ex::default(), &[], count)) }.is_null()
        })
    }

    fn exports(&self, name: &CStr) -> bool {
        // SAFETY: any address will do as an integer.
        unsafe { self.symbol::<usize>(name) }.is_some()
    }

    /// # Safety
    ///
    /// The symbol's address is a valid `T`.
    unsafe fn symbol<T>(&self, name: &CStr) -> Option<T> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe { lookup(self.0.as_ptr(), name) }
    }
}

/// # Safety
///
/// `dlsym` accepts `handle`, and the symbol's address is a valid `T`.
unsafe fn lookup<T>(handle: *mut c_void, name: &CStr) -> Option<T> {
    const { assert!(size_of::<T>() == size_of::<usize>()) };
    // SAFETY: the caller vouches for both.
    unsafe {
        NonNull::new(libc::dlsym(handle, name.as_ptr())).map(|a| std::mem::transmute_copy(&a))
    }
}

fn register_driver(abi: u32) -> CString {
    CString::new(format!("verbs_register_driver_{abi}")).expect("it has no NUL")
}
