//! The program's memory that a command lies in and points to.

use std::ffi::c_void;
use std::{ptr, slice};

use crate::abi::rdma_cm::rdma_ucm_cmd_hdr as Header;
use crate::boundary::{EINVAL, Errno, Result, ensure};

/// Older releases send shorter commands and expect shorter responses. Only the end is missing.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: *const u8,
    len: usize,
}

impl Message {
    /// # Safety
    ///
    /// Whenever the result is used, `len` bytes are readable and are a command whose pointers are
    /// good. It is read only as the C structure of that command, and given only those pointers.
    pub unsafe fn new(bytes: *const c_void, len: usize) -> Self {
        Self { bytes: bytes.cast(), len }
    }

    pub fn header(self) -> Result<Header> {
        ensure(self.len >= size_of::<Header>(), EINVAL)?;
        Ok(self.read(0))
    }

    pub fn body<T: Default + Copy>(self) -> T {
        self.member(0)
    }

    /// What lies at `offset` in the body.
    pub fn member<T: Default + Copy>(self, offset: usize) -> T {
        self.read(size_of::<Header>() + offset)
    }

    pub fn to_vec(self) -> Vec<u8> {
        // SAFETY: `len` bytes are readable, and librdmacm clears a command before it fills it in.
        unsafe { slice::from_raw_parts(self.bytes, self.len) }.to_vec()
    }

    fn read<T: Default + Copy>(self, offset: usize) -> T {
        let (mut value, len) = (T::default(), self.len.saturating_sub(offset).min(size_of::<T>()));
        // SAFETY: both sides hold `len` bytes, and any bytes make a valid command structure.
        unsafe {
            ptr::copy_nonoverlapping(self.bytes.wrapping_add(offset), (&raw mut value).cast(), len)
        };
        value
    }

    pub fn respond<T: Copy>(self, address: u64, response: T) -> Result<()> {
        ensure(address != 0, Errno(libc::EFAULT))?;
        let len = size_of::<T>().min(self.header()?.out.into());
        // SAFETY: the command says that `out` bytes there await the response.
        unsafe { ptr::copy_nonoverlapping((&raw const response).cast(), address as *mut u8, len) };
        Ok(())
    }

    /// The value of an option, which must be `N` bytes long.
    pub fn option<const N: usize>(self, address: u64, len: u32) -> Result<[u8; N]> {
        ensure(len as usize == N, EINVAL)?;
        ensure(address != 0, Errno(libc::EFAULT))?;
        // SAFETY: the command says that `len` bytes there are the value.
        Ok(unsafe { ptr::read(address as *const [u8; N]) })
    }
}
