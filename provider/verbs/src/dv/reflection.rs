//! The `rfxdv_*` functions of reflection.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use rfx_rnic::limits::MAX_REPLY;
use rfx_rnic::{CommitMode, CommitSettings, Reply, StageTimes};

use super::calls::output;
use crate::abi::rfxdv::*;
use crate::abi::verbs::ibv_qp;
use crate::boundary::{
    EINVAL, EOPNOTSUPP, count, data_path_count, data_path_status, ensure, status,
};
use crate::qp::Qp;

fn switches(settings: &mut CommitSettings) -> [(u32, &mut bool); 5] {
    [
        (RFXDV_REQUIRE_COMMIT, &mut settings.require_commit),
        (RFXDV_LONE_REJECTS, &mut settings.lone_rejects),
        (RFXDV_STAGE_TIMES, &mut settings.stage_times),
        (RFXDV_REQUIRE_EXPLICIT, &mut settings.require_explicit),
        (RFXDV_REPLIES, &mut settings.replies),
    ]
}

pub unsafe extern "C" fn set(qp: *mut ibv_qp, flags: u32) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    status(|| {
        let known: u32 = switches(&mut CommitSettings::default()).iter().map(|it| it.0).sum();
        ensure(flags & !known == 0, EOPNOTSUPP)?;
        Ok(qp.pair.change_commit_settings(|settings| {
            for (flag, switch) in switches(settings) {
                *switch = flags & flag != 0;
            }
        })?)
    })
}

pub unsafe extern "C" fn query(qp: *mut ibv_qp, into: *mut rfxdv_reflection) -> c_int {
    status(|| {
        // SAFETY: the queue pair is ours, and the structure is null or writable.
        let (qp, into) = unsafe { (Qp::at(qp), output(into, 1)?) };
        let flags =
            switches(&mut qp.pair.commit_settings()).map(|(flag, on)| if *on { flag } else { 0 });
        into[0].write(rfxdv_reflection {
            flags: flags.iter().sum(),
            guarantee: match qp.pair.peer_commit_mode() {
                Some(CommitMode::Off) => RFXDV_GUARANTEE_PLACED,
                Some(CommitMode::Polled) => RFXDV_GUARANTEE_POLLED,
                Some(CommitMode::Explicit) => RFXDV_GUARANTEE_COMMITTED,
                _ => RFXDV_GUARANTEE_UNKNOWN,
            },
            awaiting_verdict: qp.pair.awaiting_verdict() as u32,
            ..Default::default()
        });
        Ok(())
    })
}

pub unsafe extern "C" fn commit_reply(
    qp: *mut ibv_qp,
    seq: u64,
    reply: *const c_void,
    len: usize,
) -> c_int {
    data_path_status(|| {
        ensure(len <= MAX_REPLY && (len == 0 || !reply.is_null()), EINVAL)?;
        let reply: &[u8] = match len {
            0 => &[],
            // SAFETY: it is not null, so by the header's contract it has so many bytes.
            _ => unsafe { std::slice::from_raw_parts(reply.cast(), len) },
        };
        // SAFETY: the queue pair is ours.
        Ok(unsafe { Qp::at(qp) }.pair.commit_with(seq, reply)?)
    })
}

pub unsafe extern "C" fn poll_replies(
    qp: *mut ibv_qp,
    max: c_int,
    into: *mut rfxdv_reply,
) -> c_int {
    data_path_count(|| {
        // SAFETY: the queue pair is ours, and the array is null or has room for `max`.
        let (qp, slots) = unsafe { (Qp::at(qp), output(into, max)?) };
        let fill = |slot: &mut std::mem::MaybeUninit<_>| {
            let Reply { id, bytes } = qp.pair.take_reply()?;
            let mut data = [0; MAX_REPLY];
            data[..bytes.len()].copy_from_slice(&bytes);
            let length = bytes.len() as u32;
            slot.write(rfxdv_reply { wr_id: id, length, data, ..Default::default() });
            Some(())
        };
        Ok(slots.iter_mut().map_while(fill).count())
    })
}

pub unsafe extern "C" fn poll_stage_times(
    qp: *mut ibv_qp,
    max: c_int,
    into: *mut rfxdv_stage_times,
) -> c_int {
    count(|| {
        // SAFETY: the queue pair is ours, and the array is null or has room for `max`.
        let (qp, slots) = unsafe { (Qp::at(qp), output(into, max)?) };
        let fill = |slot: &mut std::mem::MaybeUninit<_>| {
            slot.write(describe(qp.pair.take_stage_times()?));
            Some(())
        };
        Ok(slots.iter_mut().map_while(fill).count())
    })
}

fn describe(times: StageTimes) -> rfxdv_stage_times {
    let nanos = |time: Option<Duration>| time.map_or(0, |time| time.as_nanos() as u64);
    rfxdv_stage_times {
        id: times.id,
        received: times.received.into(),
        posted_ns: nanos(times.posted),
        first_sent_ns: nanos(times.first_sent),
        placed_ns: nanos(times.placed),
        seen_ns: nanos(times.seen),
        decided_ns: nanos(times.decided),
        completed_ns: nanos(times.completed),
        ..Default::default()
    }
}
