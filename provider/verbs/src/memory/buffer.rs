//! Buffers that the device allocates for the program to register, from rdma-core 64 on.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use crate::abi::verbs::ibv_pd;
use crate::boundary::{EINVAL, Errno, ensure, guard, pointer};

/// libibverbs reads it, and the program only holds it.
#[repr(C)]
#[allow(non_camel_case_types)]
pub struct ibv_buf {
    addr: *mut c_void,
    size: usize,
    pd: *mut ibv_pd,
    dmabuf_fd: c_int,
}

/// Any memory suits the device, so these are plain pages.
pub unsafe extern "C" fn alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    handle: *mut *mut ibv_buf,
) -> *mut c_void {
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and the handle is writable.
    pointer(|| unsafe {
        ensure(size > 0, EINVAL)?;
        let addr = libc::mmap(null_mut(), size, protection, flags, -1, 0);
        ensure(addr != libc::MAP_FAILED, Errno::last())?;
        handle.write(Box::into_raw(Box::new(ibv_buf { addr, size, pd, dmabuf_fd: -1 })));
        Ok(addr)
    })
}

pub unsafe extern "C" fn free_buf(handle: *mut ibv_buf) {
    // SAFETY: `alloc_buf` made the handle and its mapping, and the program gives both up.
    let _ = guard(|| unsafe {
        let buffer = Box::from_raw(handle);
        Ok(libc::munmap(buffer.addr, buffer.size))
    });
}
