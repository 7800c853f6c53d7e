//! What the `rfxdv_*` functions do, on objects that this copy of the library made.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

use rfx_rnic::{Arrival, CommitMode, QueuePair};

use crate::abi::rfxdv::*;
use crate::abi::verbs::*;
use crate::boundary::{
    EINVAL, EOPNOTSUPP, Result, count, data_path_count, data_path_status, ensure, status,
};
use crate::context::Context;
use crate::cq::Cq;
use crate::qp::Qp;
use crate::query::c_text;

const MODES: [(u32, CommitMode); 3] = [
    (RFXDV_COMMIT_OFF, CommitMode::Off),
    (RFXDV_COMMIT_POLLED, CommitMode::Polled),
    (RFXDV_COMMIT_EXPLICIT, CommitMode::Explicit),
];

const ALWAYS_SET: u64 = RFXDV_COMMIT_ATTR_MODE
    | RFXDV_COMMIT_ATTR_HOLD_LIMIT
    | RFXDV_COMMIT_ATTR_KEEP_ALIVE
    | RFXDV_COMMIT_ATTR_WINDOW
    | RFXDV_COMMIT_ATTR_SHADOW_LIMIT;
const OPTIONAL: u64 = RFXDV_COMMIT_ATTR_PEER_RETRY_CNT | RFXDV_COMMIT_ATTR_PEER_RNR_RETRY;
const READ_ONLY: u64 = RFXDV_COMMIT_ATTR_PEER_WAIT | RFXDV_COMMIT_ATTR_UNDECIDED;

/// # Safety
///
/// `start` is null, or has room for `len` entries that nothing else uses meanwhile.
pub(super) unsafe fn output<'a, T>(start: *mut T, len: c_int) -> Result<&'a mut [MaybeUninit<T>]> {
    if len == 0 {
        return Ok(&mut []);
    }
    ensure(len > 0 && !start.is_null(), EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), len as usize) })
}

pub unsafe extern "C" fn modify_commit(qp: *mut ibv_qp, attr: *const rfxdv_commit_attr) -> c_int {
    // SAFETY: the queue pair is ours, and the attributes are null or readable.
    let (qp, attr) = unsafe { (Qp::at(qp), attr.as_ref()) };
    status(|| modify(&qp.pair, attr.ok_or(EINVAL)?))
}

fn modify(pair: &QueuePair, attr: &rfxdv_commit_attr) -> Result<()> {
    ensure(attr.comp_mask & !(ALWAYS_SET | OPTIONAL | READ_ONLY) == 0, EOPNOTSUPP)?;
    ensure(attr.comp_mask & READ_ONLY == 0, EINVAL)?;
    let has = |bit| attr.comp_mask & bit != 0;
    let mode = MODES.into_iter().find(|(code, _)| *code == attr.mode).map(|(_, mode)| mode);
    let mode = has(RFXDV_COMMIT_ATTR_MODE).then(|| mode.ok_or(EINVAL)).transpose()?;
    let shadow_limit = has(RFXDV_COMMIT_ATTR_SHADOW_LIMIT).then_some(attr.shadow_limit);
    let shadow_limit = shadow_limit.map(u32::try_from).transpose().or(Err(EINVAL))?;
    // What does not fit is out of range, and is refused as that.
    let retries = |count: u32| Some(count.try_into().unwrap_or(u8::MAX));

    Ok(pair.change_commit_settings(|settings| {
        settings.mode = mode.unwrap_or(settings.mode);
        settings.shadow_limit = shadow_limit.unwrap_or(settings.shadow_limit);
        if has(RFXDV_COMMIT_ATTR_HOLD_LIMIT) {
            settings.hold_limit = Duration::from_millis(attr.hold_limit_ms.into());
        }
        if has(RFXDV_COMMIT_ATTR_KEEP_ALIVE) {
            let interval = Duration::from_micros(attr.keep_alive_us.into());
            settings.keep_alive = (!interval.is_zero()).then_some(interval);
        }
        if has(RFXDV_COMMIT_ATTR_WINDOW) {
            settings.window = attr.window;
        }
        if has(RFXDV_COMMIT_ATTR_PEER_RETRY_CNT) {
            settings.peer_retry_cnt = retries(attr.peer_retry_cnt);
        }
        if has(RFXDV_COMMIT_ATTR_PEER_RNR_RETRY) {
            settings.peer_rnr_retry = retries(attr.peer_rnr_retry);
        }
    })?)
}

pub unsafe extern "C" fn query_commit(qp: *mut ibv_qp, attr: *mut rfxdv_commit_attr) -> c_int {
    status(|| {
        // SAFETY: the queue pair is ours, and the attributes are null or writable.
        let (qp, attr) = unsafe { (Qp::at(qp), output(attr, 1)?) };
        attr[0].write(query(&qp.pair));
        Ok(())
    })
}

fn query(pair: &QueuePair) -> rfxdv_commit_attr {
    let settings = pair.commit_settings();
    let capped = |number: u128| number.try_into().unwrap_or(u32::MAX);
    let mode = MODES.into_iter().find(|(_, mode)| *mode == settings.mode);
    rfxdv_commit_attr {
        comp_mask: ALWAYS_SET
            | READ_ONLY
            | settings.peer_retry_cnt.map_or(0, |_| RFXDV_COMMIT_ATTR_PEER_RETRY_CNT)
            | settings.peer_rnr_retry.map_or(0, |_| RFXDV_COMMIT_ATTR_PEER_RNR_RETRY),
        mode: mode.expect("every mode has a code").0,
        hold_limit_ms: capped(settings.hold_limit.as_millis()),
        keep_alive_us: capped(settings.keep_alive.unwrap_or_default().as_micros()),
        window: settings.window,
        shadow_limit: settings.shadow_limit.into(),
        peer_retry_cnt: settings.peer_retry_cnt.unwrap_or(0).into(),
        peer_rnr_retry: settings.peer_rnr_retry.unwrap_or(0).into(),
        peer_wait_ms: capped(pair.peer_wait().as_millis()),
        undecided: pair.undecided() as u32,
        ..Default::default()
    }
}

pub unsafe extern "C" fn poll_arrivals(
    cq: *mut ibv_cq,
    max: c_int,
    into: *mut rfxdv_arrival,
) -> c_int {
    data_path_count(|| {
        // SAFETY: the queue is ours, and the array is null or has room for `max`.
        let (cq, slots) = unsafe { (Cq::at(cq), output(into, max)?) };
        cq.refuse_if_inherited()?;
        let mut taken = 0;
        while taken < slots.len()
            && let Some(arrival) = cq.queue.poll_numbered_arrival()
        {
            slots[taken].write(describe(&arrival));
            taken += 1;
        }
        Ok(taken)
    })
}

fn describe(arrival: &Arrival) -> rfxdv_arrival {
    rfxdv_arrival {
        qp: with_exposed_provenance_mut(arrival.context() as usize),
        data: arrival.as_ptr().unwrap_or_default().cast(),
        wr_id: arrival.receive_id().unwrap_or(0),
        opcode: match (arrival.written(), arrival.immediate()) {
            (Some(_), None) => IBV_WR_RDMA_WRITE,
            (Some(_), Some(_)) => IBV_WR_RDMA_WRITE_WITH_IMM,
            (None, None) => IBV_WR_SEND,
            (None, Some(_)) => IBV_WR_SEND_WITH_IMM,
        },
        length: arrival.len(),
        imm_data: arrival.immediate().unwrap_or(0).to_be(),
        seq: arrival.seq(),
        ..Default::default()
    }
}

pub unsafe extern "C" fn commit(qp: *mut ibv_qp, seq: u64) -> c_int {
    // SAFETY: the queue pair is ours.
    data_path_status(|| Ok(unsafe { Qp::at(qp) }.pair.commit(seq)?))
}

pub unsafe extern "C" fn commit_one(qp: *mut ibv_qp, seq: u64) -> c_int {
    // SAFETY: the queue pair is ours.
    data_path_status(|| Ok(unsafe { Qp::at(qp) }.pair.commit_one(seq)?))
}

pub unsafe extern "C" fn reject(qp: *mut ibv_qp, seq: u64, reason: u32) -> c_int {
    // SAFETY: the queue pair is ours.
    data_path_status(|| Ok(unsafe { Qp::at(qp) }.pair.reject(seq, reason)?))
}

pub unsafe extern "C" fn read_counters(
    context: *mut ibv_context,
    max: c_int,
    into: *mut rfxdv_counter,
) -> c_int {
    count(|| {
        // SAFETY: the context is ours, and the array is null or has room for `max`.
        let (context, slots) = unsafe { (Context::of(context), output(into, max)?) };
        let counters = context.device.open()?.counters();
        for (slot, (name, value)) in slots.iter_mut().zip(counters.iter()) {
            slot.write(rfxdv_counter { name: c_text(name), value });
        }
        Ok(counters.iter().count())
    })
}
