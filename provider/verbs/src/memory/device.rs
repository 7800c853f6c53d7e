//! Device memory: here, memory of the library's that the program reaches only by copying.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Request;
use crate::abi::driver::verbs_mr;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, Errno, Result, ensure, pointer, status};
use crate::context::Context;
use crate::domain::Pd;
use crate::objects::Object;

/// The most bytes in one allocation.
pub const MAX_LEN: usize = 1 << 20;

/// Each region in it holds a clone, so the count tells whether it is busy.
pub type Dm = Object<ibv_dm, Arc<DeviceMemory>>;

pub struct DeviceMemory {
    /// Aligned for a peer's atomics, and writable through a shared reference.
    words: Box<[AtomicU64]>,
    len: usize,
}

impl DeviceMemory {
    /// The address of `len` bytes at `offset`, if they lie inside.
    fn at(&self, offset: u64, len: usize) -> Result<*mut u8> {
        ensure(offset.saturating_add(len as u64) <= self.len as u64, Errno(libc::EFAULT))?;
        Ok(self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset as usize))
    }

    /// As [`Self::at`], for a copy. Hardware copies whole 32-bit words, and programs test for that.
    fn words_at(&self, offset: u64, len: usize) -> Result<*mut u8> {
        ensure(offset.is_multiple_of(4) && len.is_multiple_of(4), EINVAL)?;
        self.at(offset, len)
    }
}

pub unsafe extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    // SAFETY: the context is ours, and the attributes are readable.
    let (objects, attr) = unsafe { (&Context::of(context).dms, *attr) };
    pointer(|| {
        ensure((1..=MAX_LEN).contains(&attr.length), EINVAL)?;
        // It is addressed from 0, which has any alignment.
        ensure(attr.comp_mask == 0 && attr.log_align_req <= MAX_LEN.ilog2(), EINVAL)?;
        let words = (0..attr.length.div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        let public = ibv_dm {
            context,
            memcpy_to_dm: memcpy_to_dm as _,
            memcpy_from_dm: memcpy_from_dm as _,
            ..Default::default()
        };
        objects.insert(|_| Ok((public, DeviceMemory { words, len: attr.length }.into())))
    })
}

pub unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the memory is ours, and is not touched once removed.
    status(|| unsafe {
        Dm::destroy(dm, |context| {
            ensure(Arc::strong_count(Dm::at(dm)) == 1, EBUSY)?;
            context.dms.remove(dm);
            Ok(())
        })
    })
}

unsafe extern "C" fn memcpy_to_dm(
    dm: *mut ibv_dm,
    offset: u64,
    from: *const u8,
    len: usize,
) -> c_int {
    // SAFETY: the memory is ours, the range is inside it, and `from` has `len` bytes.
    status(|| unsafe { Dm::at(dm).words_at(offset, len).map(|to| to.copy_from(from, len)) })
}

unsafe extern "C" fn memcpy_from_dm(
    to: *mut u8,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
) -> c_int {
    // SAFETY: the memory is ours, the range is inside it, and `to` has room for `len` bytes.
    status(|| unsafe { Dm::at(dm).words_at(offset, len).map(|from| from.copy_to(to, len)) })
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
    flags: u32,
) -> *mut verbs_mr {
    // SAFETY: the domain is ours, the memory is live, and the request keeps it alive.
    pointer(|| unsafe {
        let memory: &Arc<_> = Dm::within((*pd).context, dm)?;
        ensure(
            flags & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) == IBV_ACCESS_ZERO_BASED,
            EINVAL,
        )?;
        let (domain, start) = (Pd::at(pd).domain.clone(), memory.at(offset, len).or(Err(EINVAL))?);
        Request { domain, start, len, iova: 0, flags, memory: Some(memory.clone()) }.fulfil(pd)
    })
}
