//! The exported `rfxdv_*` functions.
//!
//! The soname gives a program that links with `-lrfx` the preloaded library. But one that loads
//! another file by its path, as Python's ctypes does, holds a second copy, perhaps of another
//! release. So an export only finds the copy that made the object, through the table in its
//! context, and that copy does the work.

mod calls;
mod congestion;
mod reflection;
pub mod staging;
pub mod transfer;

use std::ffi::{c_int, c_void};

use rfx_usermem::checkers::sanitizers::checks_threads;

use crate::abi::rfxdv::*;
use crate::abi::verbs::{ibv_context, ibv_cq, ibv_device, ibv_mr, ibv_qp, ibv_send_wr, ibv_sge};
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, count, ensure, pointer, status};
use crate::context::Layout;
use crate::{driver, races};

/// Makes the exports, and the table through which they call. Each row has the version of the table
/// that added it, the export, the function that does the work, and how the export reports failure.
macro_rules! exports {
    ($(
        $version:literal: $name:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*)
            -> $result:ty = $module:ident::$work:ident or $report:ident;
    )*) => {
        #[repr(C)]
        pub struct Table {
            version: u64,
            $($name: unsafe extern "C" fn($kind $(, $type)*) -> $result,)*
        }

        pub static TABLE: Table = Table { version: VERSION, $($name: $module::$work,)* };

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($object: $kind $(, $argument: $type)*) -> $result {
                // SAFETY: the header's contract, and a table of that version has this member.
                unsafe {
                    match table($object.context(), $version) {
                        Ok(table) if checks_threads() => {
                            races::call(|| ((*table).$name)($object $(, $argument)*))
                        }
                        Ok(table) => ((*table).$name)($object $(, $argument)*),
                        Err(errno) => $report(|| Err(errno)),
                    }
                }
            }
        )*
    };
}

const VERSION: u64 = 3;

// Other releases rely on this order. Append only, with a new version.
exports! {
    1: rfxdv_modify_commit(qp: *mut ibv_qp, attr: *const rfxdv_commit_attr) -> c_int
        = calls::modify_commit or status;
    1: rfxdv_query_commit(qp: *mut ibv_qp, attr: *mut rfxdv_commit_attr) -> c_int
        = calls::query_commit or status;
    1: rfxdv_poll_arrivals(cq: *mut ibv_cq, max: c_int, into: *mut rfxdv_arrival) -> c_int
        = calls::poll_arrivals or count;
    1: rfxdv_commit(qp: *mut ibv_qp, seq: u64) -> c_int = calls::commit or status;
    1: rfxdv_reject(qp: *mut ibv_qp, seq: u64, reason: u32) -> c_int = calls::reject or status;
    1: rfxdv_read_counters(context: *mut ibv_context, max: c_int, into: *mut rfxdv_counter) -> c_int
        = calls::read_counters or count;
    1: rfxdv_create_transfer(
        qp: *mut ibv_qp, range: *const ibv_sge, chunk_size: u32
    ) -> *mut rfxdv_transfer = transfer::create or pointer;
    1: rfxdv_wait_transfer(
        transfer: *mut rfxdv_transfer, quiet_us: u32, bitmap: *mut u8, size: usize
    ) -> c_int = transfer::wait or count;
    1: rfxdv_destroy_transfer(transfer: *mut rfxdv_transfer) -> c_int = transfer::destroy or status;
    1: rfxdv_post_chunks(
        qp: *mut ibv_qp, request: *const ibv_send_wr, chunk_size: u32,
        arrived: *const u8, size: usize
    ) -> c_int = transfer::post_chunks or status;
    1: rfxdv_stage_mr(mr: *mut ibv_mr) -> c_int = staging::stage_mr or status;
    1: rfxdv_read_mr(mr: *mut ibv_mr, offset: usize, into: *mut c_void, len: usize) -> c_int
        = staging::read_mr or status;
    1: rfxdv_write_mr(mr: *mut ibv_mr, offset: usize, from: *const c_void, len: usize) -> c_int
        = staging::write_mr or status;
    1: rfxdv_open_guard(mr: *mut ibv_mr, offset: usize, len: usize) -> *mut rfxdv_guard
        = staging::open_guard or pointer;
    1: rfxdv_read_guard(
        guard: *mut rfxdv_guard, offset: usize, into: *mut c_void, len: usize
    ) -> c_int = staging::read_guard or status;
    1: rfxdv_close_guard(guard: *mut rfxdv_guard) -> c_int = staging::close_guard or status;
    1: rfxdv_set_digest_mode(qp: *mut ibv_qp, mode: u32) -> c_int
        = staging::set_digest_mode or status;
    1: rfxdv_query_digest(qp: *mut ibv_qp, state: *mut u32) -> c_int
        = staging::query_digest or status;
    1: rfxdv_set_reflection(qp: *mut ibv_qp, flags: u32) -> c_int = reflection::set or status;
    1: rfxdv_query_reflection(qp: *mut ibv_qp, into: *mut rfxdv_reflection) -> c_int
        = reflection::query or status;
    1: rfxdv_poll_stage_times(qp: *mut ibv_qp, max: c_int, into: *mut rfxdv_stage_times) -> c_int
        = reflection::poll_stage_times or count;
    1: rfxdv_modify_congestion(qp: *mut ibv_qp, attr: *const rfxdv_congestion_attr) -> c_int
        = congestion::modify or status;
    1: rfxdv_query_congestion(qp: *mut ibv_qp, attr: *mut rfxdv_congestion_attr) -> c_int
        = congestion::query or status;
    2: rfxdv_commit_one(qp: *mut ibv_qp, seq: u64) -> c_int = calls::commit_one or status;
    3: rfxdv_commit_reply(qp: *mut ibv_qp, seq: u64, reply: *const c_void, len: usize) -> c_int
        = reflection::commit_reply or status;
    3: rfxdv_poll_replies(qp: *mut ibv_qp, max: c_int, into: *mut rfxdv_reply) -> c_int
        = reflection::poll_replies or count;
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

/// The table of the copy that made `context`, if it has at least this `version`. It is no
/// reference, since an older table is shorter than ours.
///
/// # Safety
///
/// `context` is null or live, and may be any vendor's.
unsafe fn table(context: *mut ibv_context, version: u64) -> Result<*const Table> {
    ensure(!context.is_null(), EINVAL)?;
    // SAFETY: the caller's promise, and a context of ours has our layout.
    unsafe {
        ensure(rfxdv_is_supported((*context).device), EOPNOTSUPP)?;
        let table = (*context.cast::<Layout>()).calls;
        ensure((*table).version >= version, EOPNOTSUPP)?;
        Ok(table)
    }
}

/// The first argument of an export.
trait Handle {
    /// # Safety
    ///
    /// The handle is null or live, and may be any vendor's.
    unsafe fn context(self) -> *mut ibv_context;
}

impl Handle for *mut ibv_context {
    unsafe fn context(self) -> *mut ibv_context {
        self
    }
}

macro_rules! has_a_context {
    ($($object:ty),*) => {$(
        impl Handle for *mut $object {
            unsafe fn context(self) -> *mut ibv_context {
                // SAFETY: the caller's promise.
                if self.is_null() { std::ptr::null_mut() } else { unsafe { (*self).context } }
            }
        }
    )*};
}
has_a_context!(ibv_cq, ibv_mr, ibv_qp, rfxdv_guard, rfxdv_transfer);
