//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::SharedReceiveQueue;

use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, pointer, status};
use crate::context::Context;
use crate::cq::Cq;
use crate::domain::Pd;
use crate::events::{EventSource, await_acks};
use crate::objects::quota::{self, Share};
use crate::objects::{InUse, Object};
use crate::xrc::{Opening, Xrcd};

pub type Srq = Object<ibv_srq, SrqState>;

pub struct SrqState {
    /// Each queue pair that uses the queue holds a clone, so the count tells whether it is busy.
    pub queue: Arc<SharedReceiveQueue>,
    pub max_sge: u32,
    events: Arc<EventSource>,
    _in_use: InUse,
    _share: Share,
}

pub unsafe extern "C" fn create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the domain is ours, and the attributes are readable.
    pointer(|| unsafe { create(pd, *init, None) })
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    const XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: the context is ours. The attributes start as the plain ones do, and have the members
    // that their mask names; what those lead to is live.
    pointer(|| unsafe {
        let mask = (*init).comp_mask;
        ensure(mask & !(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | XRC) == 0, EOPNOTSUPP)?;
        ensure(mask & IBV_SRQ_INIT_ATTR_PD != 0, EINVAL)?;
        Pd::within(context, (*init).pd)?;
        let xrc = match (mask & IBV_SRQ_INIT_ATTR_TYPE != 0).then(|| (*init).srq_type) {
            None | Some(IBV_SRQT_BASIC) => None,
            Some(IBV_SRQT_XRC) if mask & XRC != XRC => return Err(EINVAL),
            Some(IBV_SRQT_XRC) => {
                Some((Xrcd::within(context, (*init).xrcd)?, Cq::within(context, (*init).cq)?))
            }
            Some(_) => return Err(EOPNOTSUPP),
        };
        create((*init).pd, *init.cast(), xrc)
    })
}

/// # Safety
///
/// The domain is ours.
unsafe fn create(
    pd: *mut ibv_pd,
    ibv_srq_init_attr { srq_context, attr }: ibv_srq_init_attr,
    xrc: Option<(&Xrcd, &Cq)>,
) -> Result<*mut ibv_srq> {
    // SAFETY: the caller's promise.
    let (context, domain) = unsafe { ((*pd).context, &Pd::at(pd).domain) };
    let ibv_srq_attr { max_wr, max_sge, .. } = attr;
    let (queue, _in_use): (_, InUse) = match xrc {
        None => (domain.shared_receive_queue(max_wr, max_sge)?, vec![domain.clone()]),
        Some((xrcd, cq)) => (
            domain.xrc_receive_queue(xrcd.domain(), &cq.queue, max_wr, max_sge)?,
            vec![domain.clone(), Arc::<Opening>::clone(xrcd), cq.queue.clone()],
        ),
    };
    let (mutex, cond) = (libc::PTHREAD_MUTEX_INITIALIZER, libc::PTHREAD_COND_INITIALIZER);
    let public = ibv_srq { context, srq_context, pd, mutex, cond, ..Default::default() };
    // SAFETY: the domain's context is ours too.
    let Context { srqs, events, device, .. } = unsafe { Context::of(context) };
    let _share = quota::SRQS.take(device.open()?)?;
    srqs.insert(|srq| {
        let events = EventSource::new(events.clone(), srq);
        Ok((public, SrqState { queue: queue.into(), max_sge, events, _in_use, _share }))
    })
}

pub unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: the queue is ours, and the number is writable.
    status(|| unsafe {
        Srq::at(srq).queue.number().map(|ours| number.write(ours)).ok_or(EOPNOTSUPP)
    })
}

pub unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the queue is ours, and is not touched once removed.
    status(|| unsafe {
        Srq::destroy(srq, |context| {
            let state = Srq::at(srq);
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
