//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::{ProtectionDomain, SharedReceiveQueue};

use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, ensure, pointer, status};
use crate::context::Context;
use crate::events::{EventSource, await_acks};
use crate::memory::Pd;
use crate::objects::Object;

pub type Srq = Object<ibv_srq, SrqState>;

pub struct SrqState {
    /// Each queue pair that uses the queue holds a clone, so the count tells whether it is busy.
    pub queue: Arc<SharedReceiveQueue>,
    pub max_sge: u32,
    events: Arc<EventSource>,
    _in_use: Arc<ProtectionDomain>,
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the domain is ours, and the attributes are readable.
    let (context, domain, attr) = unsafe { (Context::of((*pd).context), Pd::at(pd), (*init).attr) };
    pointer(|| {
        let queue = domain.shared_receive_queue(attr.max_wr, attr.max_sge)?.into();
        context.srqs.insert(|srq| {
            let events = EventSource::new(context.events.clone(), srq);
            let state =
                SrqState { queue, max_sge: attr.max_sge, events, _in_use: Arc::clone(domain) };
            Ok((ibv_srq::default(), state))
        })
    })
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the queue is ours, and is not touched once removed.
    status(|| unsafe {
        let (context, state) = (Context::of((*srq).context), Srq::at(srq));
        context.destroy(|| {
            ensure(Arc::strong_count(&state.queue) == 1, EBUSY)?;
            let read = state.events.retire();
            let acknowledged = &raw const (*srq).events_completed;
            await_acks(&raw mut (*srq).mutex, &raw mut (*srq).cond, acknowledged, read);
            context.srqs.remove(srq);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: u32,
) -> c_int {
    // SAFETY: the queue is ours, and the attributes are readable.
    let (srq, attr) = unsafe { (Srq::at(srq), *attr) };
    status(|| {
        ensure(mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0, EINVAL)?;
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(attr.srq_limit);
        if mask & IBV_SRQ_MAX_WR != 0 {
            // Checked first, so that a refusal changes nothing.
            ensure(limit.unwrap_or_else(|| srq.queue.limit()) <= attr.max_wr, EINVAL)?;
            srq.queue.resize(attr.max_wr)?;
        }
        if let Some(limit) = limit {
            srq.queue.arm_limit(limit, &srq.events.waker(IBV_EVENT_SRQ_LIMIT_REACHED))?;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the queue is ours.
    let SrqState { queue, max_sge, .. } = unsafe { &**Srq::at(srq) };
    status(|| {
        let now =
            ibv_srq_attr { max_wr: queue.capacity(), max_sge: *max_sge, srq_limit: queue.limit() };
        // SAFETY: the attributes are writable.
        unsafe { attr.write(now) };
        Ok(())
    })
}
