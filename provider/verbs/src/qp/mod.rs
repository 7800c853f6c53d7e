//! Queue pairs and their events.

mod attributes;

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::{
    CompletionQueue, Event, ProtectionDomain, QpOptions, QpType, QueuePair, SharedReceiveQueue,
};

use crate::abi::driver::verbs_qp;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, ensure, pointer, status, warn};
use crate::context::Context;
use crate::cq::Cq;
use crate::events::{EventSource, await_acks};
use crate::memory::Pd;
use crate::objects::Object;
use crate::srq::Srq;

pub type Qp = Object<verbs_qp, QpState>;

pub struct QpState {
    pub pair: QueuePair,
    /// What it was created with.
    pub shape: ibv_qp_init_attr,
    events: Arc<EventSource>,
    _in_use: (Arc<ProtectionDomain>, [Arc<CompletionQueue>; 2], Option<Arc<SharedReceiveQueue>>),
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, shape: *mut ibv_qp_init_attr) -> *mut verbs_qp {
    // SAFETY: the domain is ours, and the attributes are readable.
    let (c_context, domain, mut shape) = unsafe { ((*pd).context, Pd::at(pd), *shape) };
    // SAFETY: so is the domain's context.
    let context = unsafe { Context::of(c_context) };
    // SAFETY: a queue is live if there is one, and is ours if its context is.
    let queue = |cq: *mut ibv_cq| unsafe {
        ensure(!cq.is_null() && (*cq).context == c_context, EINVAL)
            .map(|()| Cq::at(cq).queue.clone())
    };
    pointer(|| {
        let kind = match shape.qp_type {
            IBV_QPT_RC => QpType::Rc,
            IBV_QPT_UC => QpType::Uc,
            IBV_QPT_UD => QpType::Ud,
            _ => return Err(EOPNOTSUPP),
        };
        // SAFETY: a shared queue is live if there is one.
        let srq = (!shape.srq.is_null()).then(|| unsafe { Srq::at(shape.srq) }.queue.clone());
        if srq.is_some() {
            (shape.cap.max_recv_wr, shape.cap.max_recv_sge) = (0, 0);
        }
        let queues = [queue(shape.send_cq)?, queue(shape.recv_cq)?];
        context.qps.insert(|qp| {
            let mut options = QpOptions::new(&queues[0], &queues[1]);
            options.kind = kind;
            options.srq = srq.as_deref().cloned();
            options.max_sends = shape.cap.max_send_wr;
            options.max_receives = shape.cap.max_recv_wr;
            options.max_send_slices = shape.cap.max_send_sge;
            options.max_receive_slices = shape.cap.max_recv_sge;
            options.max_inline = shape.cap.max_inline_data;
            options.context = qp.expose_provenance() as u64;
            let pair = domain.queue_pair(&options)?;

            let events = EventSource::new(context.events.clone(), qp);
            let (source, qp_num) = (events.clone(), pair.qpn());
            pair.on_event(move |event| report(&source, qp_num, event));

            let mut public = verbs_qp::default();
            public.qp = ibv_qp {
                context: c_context,
                qp_context: shape.qp_context,
                pd,
                send_cq: shape.send_cq,
                recv_cq: shape.recv_cq,
                srq: shape.srq,
                qp_num,
                state: IBV_QPS_RESET,
                qp_type: shape.qp_type,
                mutex: libc::PTHREAD_MUTEX_INITIALIZER,
                cond: libc::PTHREAD_COND_INITIALIZER,
                ..Default::default()
            };
            Ok((
                public,
                QpState { pair, shape, events, _in_use: (Arc::clone(domain), queues, srq) },
            ))
        })
    })
}

fn report(source: &EventSource, qp_num: u32, event: Event) {
    if let Event::HoldExpired { seen, sending, .. } = event {
        let remedy = match (seen, sending) {
            (true, _) => "call rfxdv_commit or rfxdv_reject sooner",
            (false, true) => {
                "this program has a send outstanding too, and two programs that each await their \
                 own send before they poll for receives deadlock in polled mode: poll for both"
            }
            (false, false) => "poll for receives sooner",
        };
        warn(format_args!(
            "QP {qp_num:#08x} failed because a message was not committed within the hold limit; \
             {remedy}, or raise RFX_HOLD_LIMIT_MS"
        ));
    }
    source.raise(match event {
        Event::Established => IBV_EVENT_COMM_EST,
        Event::Drained => IBV_EVENT_SQ_DRAINED,
        Event::LastReceiveTaken => IBV_EVENT_QP_LAST_WQE_REACHED,
        Event::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
        Event::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
        _ => IBV_EVENT_QP_FATAL,
    });
}

pub unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the queue pair is ours, and is not touched once removed.
    status(|| unsafe {
        let context = Context::of((*qp).context);
        context.destroy(|| {
            ensure(!Qp::at(qp).pair.is_attached(), EBUSY)?;
            let read = Qp::at(qp).events.retire();
            let acknowledged = &raw const (*qp).events_completed;
            await_acks(&raw mut (*qp).mutex, &raw mut (*qp).cond, acknowledged, read);
            context.qps.remove(qp);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: the queue pair is ours, and the attributes are readable.
    let (qp, attr) = unsafe { (Qp::at(qp), &*attr) };
    status(|| {
        let changed = qp.pair.modify(&attributes::from_c(attr, mask)?);
        // An errno alone would leave the user guessing among a dozen attributes.
        let explain =
            |error: &_| warn(format_args!("cannot modify QP {:#08x}: {error}", qp.pair.qpn()));
        Ok(changed.inspect_err(explain)?)
    })
}

pub unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: u32,
    shape: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    status(|| {
        let now = ibv_qp_attr {
            cap: qp.shape.cap,
            sq_draining: qp.pair.is_draining().into(),
            ..attributes::to_c(&qp.pair.query())
        };
        // SAFETY: both are writable.
        unsafe {
            attr.write(now);
            shape.write(qp.shape);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn attach_mcast(qp: *mut ibv_qp, gid: *const [u8; 16], _lid: u16) -> c_int {
    // SAFETY: the queue pair is ours, and the GID is readable.
    status(|| Ok(unsafe { Qp::at(qp).pair.attach((*gid).into()) }?))
}

pub unsafe extern "C" fn detach_mcast(qp: *mut ibv_qp, gid: *const [u8; 16], _lid: u16) -> c_int {
    // SAFETY: the queue pair is ours, and the GID is readable.
    status(|| Ok(unsafe { Qp::at(qp).pair.detach((*gid).into()) }?))
}
