//! Completion queues.

mod extended;

use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::offset_of;
use std::sync::Arc;
use std::task::Waker;

use rfx_rnic::{CompletionQueue, Cqe, Kind, Sink, Wc};

use crate::abi::verbs::*;
use crate::boundary::{
    EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, guard_data_path, pointer, status,
};
use crate::context::Context;
use crate::domain::Pd;
use crate::events::{self, EventSource, await_acks};
use crate::held::Held;
use crate::objects::quota::{self, Share};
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
    _share: Share,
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
    let device = context.device.open()?;
    let (_share, queue) = (quota::CQS.take(device)?, Arc::new(device.completion_queue(capacity)?));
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
        Ok((public, CqState { queue, notices, errors, cursor, _in_use, _share }))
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
        Cq::destroy(cq, |context| {
            let state = Cq::at(cq);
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
    // SAFETY: the queue is ours.
    let cq = unsafe { Cq::at(cq) };
    status(|| {
        cq.refuse_if_inherited()?;
        if let Some((_, waker)) = &cq.notices {
            cq.queue.arm_or_wake(solicited_only != 0, waker);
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
    let Ok(max) = usize::try_from(max) else {
        EINVAL.set();
        return -EINVAL.0;
    };
    // SAFETY: the array has room for `max` entries, and the sink takes no more.
    let mut sink = Sink::new(max, move |cqe: &Cqe| unsafe {
        next.write(work_completion(cqe));
        next = next.add(1);
    });
    let outcome = guard_data_path(
        #[inline(always)]
        || Ok(cq.queue.poll_into(&mut sink)?),
    );
    match outcome {
        Err(errno) if sink.room() == max => {
            cold_path();
            -errno.0
        }
        // Even after a panic, what has left the queue must reach the program.
        _ => (max - sink.room()) as c_int,
    }
}

#[inline(always)]
fn work_completion(cqe: &Cqe) -> ibv_wc {
    // SAFETY: both are integers in the same places, as is checked below.
    unsafe { std::mem::transmute(cqe.wc) }
}

/// Checks that the device writes a completion as C reads it.
const _: () = {
    macro_rules! same_places {
        ($($member:ident),*) => {
            $(assert!(offset_of!(Wc, $member) == offset_of!(ibv_wc, $member));)*
        };
    }
    same_places!(wr_id, status, opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags);
    same_places!(pkey_index, slid, sl, dlid_path_bits);
    assert!(Wc::GRH == IBV_WC_GRH);
    assert!(Wc::WITH_IMM == IBV_WC_WITH_IMM);
    assert!(Wc::WITH_INV == IBV_WC_WITH_INV);
    assert!(Kind::Send as u32 == IBV_WC_SEND);
    assert!(Kind::Write as u32 == IBV_WC_RDMA_WRITE);
    assert!(Kind::Read as u32 == IBV_WC_RDMA_READ);
    assert!(Kind::CompareSwap as u32 == IBV_WC_COMP_SWAP);
    assert!(Kind::FetchAdd as u32 == IBV_WC_FETCH_ADD);
    assert!(Kind::AtomicWrite as u32 == IBV_WC_ATOMIC_WRITE);
    assert!(Kind::Flush as u32 == IBV_WC_FLUSH);
    assert!(Kind::Bind as u32 == IBV_WC_BIND_MW);
    assert!(Kind::Invalidate as u32 == IBV_WC_LOCAL_INV);
    assert!(Kind::Receive as u32 == IBV_WC_RECV);
    assert!(Kind::ReceiveWrite as u32 == IBV_WC_RECV_RDMA_WITH_IMM);
};
