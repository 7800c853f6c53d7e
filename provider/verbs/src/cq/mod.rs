//! Completion queues.

mod extended;

use std::ffi::c_int;
use std::sync::Arc;
use std::task::Waker;

use rfx_rnic::{Completion, CompletionQueue, Grh, Kind};

use crate::abi::verbs::*;
use crate::boundary::{
    EBUSY, EINVAL, EOPNOTSUPP, Result, data_path_count, ensure, pointer, status,
};
use crate::context::Context;
use crate::domain::Pd;
use crate::events::{self, EventSource, await_acks};
use crate::held::Held;
use crate::objects::{InUse, Object};

pub type Cq = Object<ibv_cq_ex, CqState>;

pub struct CqState {
    /// Each queue pair that uses the queue holds a clone, so the count tells whether it is busy.
    pub queue: Arc<CompletionQueue>,
    /// Events for the completion channel, if it has one, and the waker that raises them.
    notices: Option<(Arc<EventSource>, Waker)>,
    errors: Arc<EventSource>,
    cursor: Held<extended::Cursor>,
    _in_use: InUse,
}

pub unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    capacity: u32,
    channel: *mut ibv_comp_channel,
    vector: u32,
) -> *mut ibv_cq_ex {
    // SAFETY: the context is ours, and a channel is live if there is one.
    pointer(|| unsafe { create(context, capacity, channel, vector, Vec::new()) })
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the context is ours. The attributes have the members that their mask names, and what
    // those lead to is live.
    pointer(|| unsafe {
        let has = |bits| (*attr).comp_mask & bits != 0;
        ensure(!has(!(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD)), EINVAL)?;
        ensure((*attr).wc_flags & !extended::FIELDS == 0, EOPNOTSUPP)?;
        if has(IBV_CQ_INIT_ATTR_MASK_FLAGS) {
            ensure((*attr).flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0, EOPNOTSUPP)?;
        }
        let mut in_use = InUse::new();
        if has(IBV_CQ_INIT_ATTR_MASK_PD) {
            in_use.push(Pd::within(context, (*attr).parent_domain)?.domain.clone());
        }
        create(context, (*attr).cqe, (*attr).channel, (*attr).comp_vector, in_use)
    })
}

/// Every queue is an extended one, which starts as a plain one does.
///
/// # Safety
///
/// The context is ours, and the channel is null or live.
unsafe fn create(
    context: *mut ibv_context,
    capacity: u32,
    channel: *mut ibv_comp_channel,
    vector: u32,
    _in_use: InUse,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller's promise.
    let (context, fd) =
        unsafe { (Context::of(context), (!channel.is_null()).then(|| (*channel).fd)) };
    ensure(vector == 0, EINVAL)?;
    let channel = fd.map(events::channel).transpose()?;
    let queue = Arc::new(context.device.completion_queue(capacity)?);
    context.cqs.insert(|cq| {
        let errors = EventSource::new(context.events.clone(), cq);
        queue.on_overrun(errors.waker(IBV_EVENT_CQ_ERR));
        let notices = channel.map(|channel| {
            let source = EventSource::new(channel, cq);
            let waker = source.waker(0);
            (source, waker)
        });
        let public = extended::extend(ibv_cq { cqe: capacity.cast_signed(), ..Default::default() });
        let cursor = Held::new(extended::Cursor::default());
        Ok((public, CqState { queue, notices, errors, cursor, _in_use }))
    })
}

pub unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, capacity: c_int) -> c_int {
    // SAFETY: the queue is ours.
    status(|| unsafe {
        Cq::at(cq).queue.resize(capacity.cast_unsigned())?;
        (*cq).cqe = capacity;
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the queue is ours, and is not touched once removed.
    status(|| unsafe {
        let (context, state) = (Context::of((*cq).context), Cq::at(cq));
        context.destroy(|| {
            ensure(Arc::strong_count(&state.queue) == 1, EBUSY)?;
            let notices = state.notices.as_ref().map_or(0, |(source, _)| source.retire());
            let errors = state.errors.retire();
            let (mutex, cond) = (&raw mut (*cq).mutex, &raw mut (*cq).cond);
            await_acks(mutex, cond, &raw const (*cq).comp_events_completed, notices);
            await_acks(mutex, cond, &raw const (*cq).async_events_completed, errors);
            context.cqs.remove(cq);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the queue and its context are ours.
    let (context, cq) = unsafe { (Context::of((*cq).context), Cq::at(cq)) };
    status(|| {
        context.refuse_if_inherited()?;
        if let Some((_, waker)) = &cq.notices {
            cq.queue.arm(solicited_only != 0, waker);
        }
        Ok(())
    })
}

/// The program has read a completion event.
pub unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: the queue is ours, and lives until that event is acknowledged.
    if let Some((source, _)) = &unsafe { Cq::at(cq) }.notices {
        source.queue().refill();
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max: c_int, mut next: *mut ibv_wc) -> c_int {
    // SAFETY: the queue is ours.
    let cq = unsafe { Cq::at(cq) };
    data_path_count(|| {
        // SAFETY: the array has room for `max` entries, and `poll` gives no more.
        let store = |completion| unsafe {
            next.write(work_completion(completion));
            next = next.add(1);
        };
        Ok(cq.queue.poll(max.try_into().or(Err(EINVAL))?, store)?)
    })
}

#[inline]
fn work_completion(completion: Completion) -> ibv_wc {
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: match completion.kind {
            Kind::Write => IBV_WC_RDMA_WRITE,
            Kind::Read => IBV_WC_RDMA_READ,
            Kind::CompareSwap => IBV_WC_COMP_SWAP,
            Kind::FetchAdd => IBV_WC_FETCH_ADD,
            Kind::AtomicWrite => IBV_WC_ATOMIC_WRITE,
            Kind::Flush => IBV_WC_FLUSH,
            Kind::Bind => IBV_WC_BIND_MW,
            Kind::Invalidate => IBV_WC_LOCAL_INV,
            Kind::Receive => IBV_WC_RECV,
            Kind::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
            _ => IBV_WC_SEND,
        },
        vendor_err: completion.reason.map_or(0, rfx_rnic::Reason::code),
        byte_len: completion.len,
        imm_data: completion.immediate.map(u32::to_be).or(completion.invalidated).unwrap_or(0),
        wc_flags: completion.immediate.map_or(0, |_| IBV_WC_WITH_IMM)
            | completion.invalidated.map_or(0, |_| IBV_WC_WITH_INV)
            | completion.grh.map_or(0, |_| IBV_WC_GRH),
        // RoCE has no service level. ConnectX puts the header's type here, and UCX relies on that.
        sl: if completion.grh == Some(Grh::Ipv4) { 2 } else { 0 },
        qp_num: completion.qpn,
        src_qp: completion.peer_qpn,
        ..Default::default()
    }
}
