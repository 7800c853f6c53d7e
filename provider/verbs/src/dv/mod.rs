//! The exported `rfxdv_*` functions.
//!
//! A process can hold two copies of librfx, of different releases: one preloaded, and one that the
//! program loads by path. So an export only finds the copy that made the object, through the table
//! in its context, and that copy does the work.

mod calls;
mod congestion;
mod reflection;
pub mod staging;
pub mod transfer;

use std::ffi::{c_int, c_void};

use crate::abi::rfxdv::*;
use crate::abi::verbs::{ibv_context, ibv_cq, ibv_device, ibv_mr, ibv_qp, ibv_send_wr, ibv_sge};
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
    create_transfer: unsafe extern "C" fn(*mut ibv_qp, *const ibv_sge, u32) -> *mut rfxdv_transfer,
    wait_transfer: unsafe extern "C" fn(*mut rfxdv_transfer, u32, *mut u8, usize) -> c_int,
    destroy_transfer: unsafe extern "C" fn(*mut rfxdv_transfer) -> c_int,
    post_chunks:
        unsafe extern "C" fn(*mut ibv_qp, *const ibv_send_wr, u32, *const u8, usize) -> c_int,
    stage_mr: unsafe extern "C" fn(*mut ibv_mr) -> c_int,
    read_mr: unsafe extern "C" fn(*mut ibv_mr, usize, *mut c_void, usize) -> c_int,
    write_mr: unsafe extern "C" fn(*mut ibv_mr, usize, *const c_void, usize) -> c_int,
    open_guard: unsafe extern "C" fn(*mut ibv_mr, usize, usize) -> *mut rfxdv_guard,
    read_guard: unsafe extern "C" fn(*mut rfxdv_guard, usize, *mut c_void, usize) -> c_int,
    close_guard: unsafe extern "C" fn(*mut rfxdv_guard) -> c_int,
    set_digest_mode: unsafe extern "C" fn(*mut ibv_qp, u32) -> c_int,
    query_digest: unsafe extern "C" fn(*mut ibv_qp, *mut u32) -> c_int,
    set_reflection: unsafe extern "C" fn(*mut ibv_qp, u32) -> c_int,
    query_reflection: unsafe extern "C" fn(*mut ibv_qp, *mut rfxdv_reflection) -> c_int,
    poll_stage_times: unsafe extern "C" fn(*mut ibv_qp, c_int, *mut rfxdv_stage_times) -> c_int,
    modify_congestion: unsafe extern "C" fn(*mut ibv_qp, *const rfxdv_congestion_attr) -> c_int,
    query_congestion: unsafe extern "C" fn(*mut ibv_qp, *mut rfxdv_congestion_attr) -> c_int,
    /// From version 2 on.
    commit_one: unsafe extern "C" fn(*mut ibv_qp, u64) -> c_int,
}

pub static TABLE: Table = Table {
    version: 2,
    modify_commit: calls::modify_commit,
    query_commit: calls::query_commit,
    poll_arrivals: calls::poll_arrivals,
    commit: calls::commit,
    reject: calls::reject,
    read_counters: calls::read_counters,
    create_transfer: transfer::create,
    wait_transfer: transfer::wait,
    destroy_transfer: transfer::destroy,
    post_chunks: transfer::post_chunks,
    stage_mr: staging::stage_mr,
    read_mr: staging::read_mr,
    write_mr: staging::write_mr,
    open_guard: staging::open_guard,
    read_guard: staging::read_guard,
    close_guard: staging::close_guard,
    set_digest_mode: staging::set_digest_mode,
    query_digest: staging::query_digest,
    set_reflection: reflection::set,
    query_reflection: reflection::query,
    poll_stage_times: reflection::poll_stage_times,
    modify_congestion: congestion::modify,
    query_congestion: congestion::query,
    commit_one: calls::commit_one,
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
unsafe extern "C" fn rfxdv_commit_one(qp: *mut ibv_qp, seq: u64) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        match table_of(qp) {
            Ok(table) if table.version >= 2 => (table.commit_one)(qp, seq),
            Ok(_) => EOPNOTSUPP.0,
            Err(errno) => errno.0,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_reject(qp: *mut ibv_qp, seq: u64, reason: u32) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.reject)(qp, seq, reason)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_set_reflection(qp: *mut ibv_qp, flags: u32) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.set_reflection)(qp, flags)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_query_reflection(qp: *mut ibv_qp, into: *mut rfxdv_reflection) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.query_reflection)(qp, into)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_poll_stage_times(
    qp: *mut ibv_qp,
    max: c_int,
    into: *mut rfxdv_stage_times,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(qp).map_or_else(|errno| -errno.0, |table| (table.poll_stage_times)(qp, max, into))
    }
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

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_create_transfer(
    qp: *mut ibv_qp,
    range: *const ibv_sge,
    chunk_size: u32,
) -> *mut rfxdv_transfer {
    // SAFETY: the header's contract.
    unsafe {
        table_of(qp)
            .map_or(std::ptr::null_mut(), |table| (table.create_transfer)(qp, range, chunk_size))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_wait_transfer(
    transfer: *mut rfxdv_transfer,
    quiet_us: u32,
    bitmap: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(transfer).map_or_else(
            |errno| -errno.0,
            |table| (table.wait_transfer)(transfer, quiet_us, bitmap, size),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_destroy_transfer(transfer: *mut rfxdv_transfer) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(transfer).map_or_else(|errno| errno.0, |table| (table.destroy_transfer)(transfer))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_post_chunks(
    qp: *mut ibv_qp,
    request: *const ibv_send_wr,
    chunk_size: u32,
    arrived: *const u8,
    size: usize,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(qp).map_or_else(
            |errno| errno.0,
            |table| (table.post_chunks)(qp, request, chunk_size, arrived, size),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_stage_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(mr).map_or_else(|errno| errno.0, |table| (table.stage_mr)(mr)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_read_mr(
    mr: *mut ibv_mr,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(mr).map_or_else(|errno| errno.0, |table| (table.read_mr)(mr, offset, into, len))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_write_mr(
    mr: *mut ibv_mr,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(mr).map_or_else(|errno| errno.0, |table| (table.write_mr)(mr, offset, from, len))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_open_guard(
    mr: *mut ibv_mr,
    offset: usize,
    len: usize,
) -> *mut rfxdv_guard {
    // SAFETY: the header's contract.
    unsafe {
        table_of(mr).map_or(std::ptr::null_mut(), |table| (table.open_guard)(mr, offset, len))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_read_guard(
    guard: *mut rfxdv_guard,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(guard)
            .map_or_else(|errno| errno.0, |table| (table.read_guard)(guard, offset, into, len))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_close_guard(guard: *mut rfxdv_guard) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(guard).map_or_else(|errno| errno.0, |table| (table.close_guard)(guard)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_set_digest_mode(qp: *mut ibv_qp, mode: u32) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.set_digest_mode)(qp, mode)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_query_digest(qp: *mut ibv_qp, state: *mut u32) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.query_digest)(qp, state)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_modify_congestion(
    qp: *mut ibv_qp,
    attr: *const rfxdv_congestion_attr,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        table_of(qp).map_or_else(|errno| errno.0, |table| (table.modify_congestion)(qp, attr))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rfxdv_query_congestion(
    qp: *mut ibv_qp,
    attr: *mut rfxdv_congestion_attr,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe { table_of(qp).map_or_else(|errno| errno.0, |table| (table.query_congestion)(qp, attr)) }
}
