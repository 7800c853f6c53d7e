//! Staged regions and digests, on objects that this copy of the library made.

use std::ffi::{c_int, c_void};
use std::slice;

use rfx_rnic::{DigestMode, DigestState, ReadGuard};

use crate::abi::rfxdv::*;
use crate::abi::verbs::{ibv_mr, ibv_qp};
use crate::boundary::{EINVAL, Result, ensure, pointer, status};
use crate::context::Context;
use crate::memory::Mr;
use crate::objects::Object;
use crate::qp::Qp;

pub type Guard = Object<rfxdv_guard, ReadGuard>;

/// What a slice of `len` bytes can be made from.
fn start_of(bytes: *const c_void, len: usize) -> Result<*mut u8> {
    ensure((len == 0 || !bytes.is_null()) && isize::try_from(len).is_ok(), EINVAL)?;
    Ok(if len == 0 { std::ptr::dangling_mut() } else { bytes.cast_mut().cast() })
}

/// Runs `work` on a region, if it is staged.
///
/// # Safety
///
/// The region is ours.
unsafe fn with_staged<T>(
    mr: *mut ibv_mr,
    work: impl FnOnce(&rfx_rnic::MemoryRegion) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller's promise.
    let mr = unsafe { Mr::at(mr) };
    mr.refuse_if_inherited()?;
    let region = &mr.lock().region;
    ensure(region.is_staged(), EINVAL)?;
    work(region)
}

pub unsafe extern "C" fn stage_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the region is ours.
    status(|| Ok(unsafe { Mr::at(mr) }.lock().region.stage()?))
}

pub unsafe extern "C" fn read_mr(
    mr: *mut ibv_mr,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the region is ours, and the buffer has room for `len` bytes outside it.
    status(|| unsafe {
        let into = slice::from_raw_parts_mut(start_of(into, len)?, len);
        with_staged(mr, |region| Ok(region.read(offset, into)?))
    })
}

pub unsafe extern "C" fn write_mr(
    mr: *mut ibv_mr,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the region is ours, and the buffer has `len` bytes outside it.
    status(|| unsafe {
        let from = slice::from_raw_parts(start_of(from, len)?, len);
        with_staged(mr, |region| Ok(region.write(offset, from)?))
    })
}

pub unsafe extern "C" fn open_guard(
    mr: *mut ibv_mr,
    offset: usize,
    len: usize,
) -> *mut rfxdv_guard {
    // SAFETY: the region is ours, and so is its context.
    pointer(|| unsafe {
        let range = offset..offset.saturating_add(len);
        let guard = with_staged(mr, |region| Ok(region.guard(range)?))?;
        let public = rfxdv_guard { context: (*mr).context };
        Context::of(public.context).guards.insert(|_| Ok((public, guard)))
    })
}

pub unsafe extern "C" fn read_guard(
    guard: *mut rfxdv_guard,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the guard is ours, and the buffer has room for `len` bytes outside its region.
    status(|| unsafe {
        Ok(Guard::at(guard).read(offset, slice::from_raw_parts_mut(start_of(into, len)?, len))?)
    })
}

pub unsafe extern "C" fn close_guard(guard: *mut rfxdv_guard) -> c_int {
    // SAFETY: the guard is ours, and the program gives it up.
    status(|| unsafe {
        Guard::destroy(guard, |context| {
            context.guards.remove(guard);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn set_digest_mode(qp: *mut ibv_qp, mode: u32) -> c_int {
    status(|| {
        let mode = match mode {
            RFXDV_DIGEST_OFF => DigestMode::Off,
            RFXDV_DIGEST_ON => DigestMode::On,
            RFXDV_DIGEST_REQUIRED => DigestMode::Required,
            _ => return Err(EINVAL),
        };
        // SAFETY: the queue pair is ours.
        Ok(unsafe { Qp::at(qp) }.pair.set_digest_mode(mode)?)
    })
}

pub unsafe extern "C" fn query_digest(qp: *mut ibv_qp, state: *mut u32) -> c_int {
    status(|| {
        ensure(!state.is_null(), EINVAL)?;
        // SAFETY: the queue pair is ours.
        let code = match unsafe { Qp::at(qp) }.pair.digest_state() {
            DigestState::Pending => RFXDV_DIGEST_STATE_PENDING,
            DigestState::ReadBack => RFXDV_DIGEST_STATE_READ_BACK,
            DigestState::EndToEnd => RFXDV_DIGEST_STATE_END_TO_END,
            _ => RFXDV_DIGEST_STATE_OFF,
        };
        // SAFETY: the state is writable.
        unsafe { state.write(code) };
        Ok(())
    })
}
