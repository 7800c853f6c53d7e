//! The exported `rfxdv_*` functions.
//!
//! A process can hold two copies of librfx, of different releases: one preloaded, and one that the
//! program loads by path. So an export only finds the copy that made the object, through the table
//! in its context, and that copy does the work.

mod calls;

use std::ffi::c_int;

use crate::abi::rfxdv::*;
use crate::abi::verbs::{ibv_context, ibv_cq, ibv_device, ibv_qp};
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, ensure, guard};
use crate::context::Layout;
use crate::driver;

/// Append only, and check `version` before using a later member.
#[repr(C)]
pub struct Table {
    version: u64,
    modify_commit: unsafe extern "C" fn(*mut ibv_qp, *const rfxdv_commit_attr) -> c_int,
    query_commit: unsafe extern "C" fn(*mut ibv_qp, *mut rfxdv_commit_attr) -> c_int,
    poll_arrivals: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut rfxdv_arrival) -> c_int,
    commit: unsafe extern "C" fn(*mut ibv_qp, u64) -> c_int,
    reject: unsafe extern "C" fn(*mut ibv_qp, u64, u32) -> c_int,
    read_counters: unsafe extern "C" fn(*mut ibv_context, c_int, *mut rfxdv_counter) -> c_int,
}

pub static TABLE: Table = Table {
    version: 1,
    modify_commit: calls::modify_commit,
    query_commit: calls::query_commit,
    poll_arrivals: calls::poll_arrivals,
    commit: calls::commit,
    reject: calls::reject,
    read_counters: calls::read_counters,
};

/// # Safety
///
/// `context` is null or live, and may be any vendor's.
unsafe fn table(context: *mut ibv_context) -> Result<&'static Table> {
    // SAFETY: the caller's promise, and a context of ours has our layout.
    guard(|| unsafe {
        ensure(!context.is_null(), EINVAL)?;
        ensure(rfxdv_is_supported((*context).device), EOPNOTSUPP)?;
        Ok((*context.cast::<Layout>()).calls)
    })
}

/// # Safety
///
/// `object` is null, or a live CQ or QP of any vendor. Both start with their context.
unsafe fn table_of<T>(object: *mut T) -> Result<&'static Table> {
    // SAFETY: the caller's promise.
    unsafe { table(object.cast::<*mut ibv_context>().as_ref().copied().unwrap_or_default()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: the device is null or live.
    unsafe { device.as_ref() }.is_some_and(|device| driver::is_ours(&device.dev_name))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_set_commit_mode(qp: *mut ibv_qp, mode: u32) -> c_int {
    let attr = rfxdv_commit_attr { comp_mask: RFXDV_COMMIT_ATTR_MODE, mode, ..Default::default() };
    // SAFETY: the header's contract.
    unsafe { rfxdv_modify_commit(qp, &attr) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_modify_commit(qp: *mut ibv_qp, attr: *const rfxdv_commit_attr) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.modify_commit)(qp, attr)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_query_commit(qp: *mut ibv_qp, attr: *mut rfxdv_commit_attr) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.query_commit)(qp, attr)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_poll_arrivals(
    cq: *mut ibv_cq,
    max: c_int,
    into: *mut rfxdv_arrival,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(cq).map_or_else(|errno| -errno.0, |table| (table.poll_arrivals)(cq, max, into))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_commit(qp: *mut ibv_qp, seq: u64) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.commit)(qp, seq)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_reject(qp: *mut ibv_qp, seq: u64, reason: u32) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.reject)(qp, seq, reason)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_read_counters(
    context: *mut ibv_context,
    max: c_int,
    into: *mut rfxdv_counter,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table(context)
            .map_or_else(|errno| -errno.0, |table| (table.read_counters)(context, max, into))
    }
}
