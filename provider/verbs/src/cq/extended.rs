//! Polling an extended queue: one completion at a time, read member by member.

use std::ffi::c_int;

use rfx_rnic::{Cqe, Sink};

use super::{Cq, work_completion};
use crate::abi::verbs::*;
use crate::boundary::{EINVAL, ENOENT, data_path_status, ensure};
use crate::races::entry;

/// What a queue can be asked to report.
pub const FIELDS: u64 = IBV_WC_STANDARD_FLAGS
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// The completion that the program is looking at.
#[derive(Default)]
pub struct Cursor {
    wc: ibv_wc,
    timestamp: u64,
}

macro_rules! readers {
    ($($name:ident -> $type:ty = |$cursor:ident| $value:expr;)*) => {
        $(unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the queue is ours, and the program reads only while it is polling.
            unsafe { Cq::at(cq).cursor.with(|$cursor| $value) }
        })*

        pub fn extend(plain: ibv_cq) -> ibv_cq_ex {
            ibv_cq_ex {
                _plain: plain,
                start_poll: entry!(
                    start_poll,
                    (cq: *mut ibv_cq_ex, attr: *const ibv_poll_cq_attr) -> c_int,
                    poll, |&error| error == 0
                ),
                next_poll: entry!(next_poll, (cq: *mut ibv_cq_ex) -> c_int, poll, |&error| error == 0),
                end_poll: end_poll as _,
                read_completion_wallclock_ns: read_completion_wallclock_ns as _,
                $($name: $name as _,)*
                ..Default::default()
            }
        }
    };
}

readers! {
    read_opcode -> u32 = |at| at.wc.opcode;
    read_vendor_err -> u32 = |at| at.wc.vendor_err;
    read_byte_len -> u32 = |at| at.wc.byte_len;
    read_imm_data -> u32 = |at| at.wc.imm_data;
    read_qp_num -> u32 = |at| at.wc.qp_num;
    read_src_qp -> u32 = |at| at.wc.src_qp;
    read_wc_flags -> u32 = |at| at.wc.wc_flags;
    read_slid -> u32 = |at| at.wc.slid.into();
    read_sl -> u8 = |at| at.wc.sl;
    read_dlid_path_bits -> u8 = |at| at.wc.dlid_path_bits;
    read_completion_ts -> u64 = |at| at.timestamp;
}

unsafe extern "C" fn read_completion_wallclock_ns(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the queue is ours, and the program reads only while it is polling.
    unsafe { Cq::at(cq).queue.wall_clock(read_completion_ts(cq)).as_nanos() as u64 }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *const ibv_poll_cq_attr) -> c_int {
    // SAFETY: the queue is ours, and the attributes are null or readable. The program ends only a
    // poll that started with success.
    unsafe {
        let refusal = data_path_status(|| {
            ensure(attr.as_ref().is_none_or(|attr| attr.comp_mask == 0), EINVAL)
        });
        if refusal != 0 {
            return refusal;
        }
        Cq::at(cq).cursor.acquire();
        let outcome = next_poll(cq);
        if outcome != 0 {
            end_poll(cq);
        }
        outcome
    }
}

/// It takes no completion ahead of the program: in polled mode, that would commit the message.
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the queue is ours.
    let state = unsafe { Cq::at(cq) };
    let mut sink = Sink::new(1, |cqe: &Cqe| {
        let wc = work_completion(cqe);
        // SAFETY: this thread started the poll, so it has the lock for the cursor and these members.
        unsafe {
            ((*cq).status, (*cq).wr_id) = (wc.status, wc.wr_id);
            state.cursor.with(|at| *at = Cursor { wc, timestamp: state.queue.timestamp(cqe) });
        }
    });
    let outcome = data_path_status(|| {
        state.queue.poll_into(&mut sink)?;
        ensure(sink.room() == 0, ENOENT)
    });
    // Even after a panic, what has left the queue must reach the program.
    if sink.room() == 0 { 0 } else { outcome }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the queue is ours, and this thread started the poll.
    unsafe { Cq::at(cq).cursor.release() };
}
