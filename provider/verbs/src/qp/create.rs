//! Creating a queue pair, or another handle for one.

use std::sync::Arc;

use rfx_rnic::{QpOptions, QpType};

use super::{Pair, QpState};
use crate::abi::driver::verbs_qp;
use crate::abi::verbs::*;
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, ensure, pointer};
use crate::context::Context;
use crate::cq::Cq;
use crate::domain::Pd;
use crate::events::EventSource;
use crate::held::Held;
use crate::objects::InUse;
use crate::post::builder::{self, Drafts};
use crate::srq::Srq;
use crate::xrc::{Opening, RemoteTarget, Xrcd};

/// What is asked for. Its pointers are null or lead to live objects.
#[derive(Default)]
struct Request {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    xrcd: *mut ibv_xrcd,
    shape: ibv_qp_init_attr,
    /// The `ibv_wr_*` calls that the program will use, if it is to have them.
    operations: Option<u64>,
    /// The XRC queue pair to open, in place of making one.
    existing: Option<u32>,
}

/// Other devices give room for inline data unasked, and programs such as rdma_xclient rely on it.
fn rounded_up(shape: &mut ibv_qp_init_attr) -> ibv_qp_init_attr {
    shape.cap.max_inline_data = shape.cap.max_inline_data.max(64);
    *shape
}

pub unsafe extern "C" fn create_qp(pd: *mut ibv_pd, shape: *mut ibv_qp_init_attr) -> *mut verbs_qp {
    // SAFETY: the domain is ours, and the attributes are writable.
    pointer(|| unsafe {
        Request { context: (*pd).context, pd, shape: rounded_up(&mut *shape), ..Default::default() }
            .fulfil()
    })
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut verbs_qp {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the context is ours. The attributes start as the plain ones do, and have the members
    // that their mask names; an older program's end there.
    pointer(|| unsafe {
        let has = |bits| (*attr).comp_mask & bits != 0;
        ensure(!has(!KNOWN), EOPNOTSUPP)?;
        ensure(!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || (*attr).create_flags == 0, EOPNOTSUPP)?;
        let request = Request {
            context,
            pd: if has(IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { std::ptr::null_mut() },
            xrcd: if has(IBV_QP_INIT_ATTR_XRCD) { (*attr).xrcd } else { std::ptr::null_mut() },
            shape: rounded_up(&mut *attr.cast()),
            operations: has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*attr).send_ops_flags),
            existing: None,
        };
        request.fulfil()
    })
}

pub unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut verbs_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the attributes are readable.
    let ibv_qp_open_attr { comp_mask, qp_num, xrcd, qp_context, qp_type } = unsafe { *attr };
    pointer(|| {
        ensure(
            comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == NEEDED && qp_type == IBV_QPT_XRC_RECV,
            EINVAL,
        )?;
        let mut shape = ibv_qp_init_attr { qp_type, ..Default::default() };
        if comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0 {
            shape.qp_context = qp_context;
        }
        // SAFETY: the context is ours, and a domain is live if there is one.
        unsafe {
            Request { context, xrcd, shape, existing: Some(qp_num), ..Default::default() }.fulfil()
        }
    })
}

impl Request {
    /// # Safety
    ///
    /// The context is ours, and the other pointers are null or live.
    unsafe fn fulfil(mut self) -> Result<*mut verbs_qp> {
        // SAFETY: the caller's promise.
        let library = unsafe { Context::of(self.context) }.library;
        let offered = builder::operations(self.shape.qp_type, library);
        ensure(self.operations.is_none_or(|wanted| wanted & !offered == 0), EOPNOTSUPP)?;
        self.trim();
        let Self { context, pd, shape, .. } = self;
        // SAFETY: the caller's promise.
        let Context { qps, events, .. } = unsafe { Context::of(context) };
        qps.insert(|qp| {
            let events = EventSource::new(events.clone(), qp);
            // SAFETY: the caller's promise.
            let (pair, remote, _in_use) = unsafe {
                match shape.qp_type {
                    IBV_QPT_XRC_RECV => self.target(&events)?,
                    _ => self.pair(qp).map(|(pair, in_use)| (pair, None, in_use))?,
                }
            };
            let (qp_num, state) = match &remote {
                Some(remote) => (remote.qpn, remote.query().qp_state),
                None => (pair.qpn(), pair.state() as u32),
            };
            let plain = ibv_qp {
                context,
                qp_context: shape.qp_context,
                pd,
                send_cq: shape.send_cq,
                recv_cq: shape.recv_cq,
                srq: shape.srq,
                qp_num,
                state,
                qp_type: shape.qp_type,
                mutex: libc::PTHREAD_MUTEX_INITIALIZER,
                cond: libc::PTHREAD_COND_INITIALIZER,
                ..Default::default()
            };
            let (public, drafts) = match self.operations {
                Some(_) => (builder::extend(plain, library)?, shape.cap.max_send_wr),
                None => (verbs_qp::plain(plain), 0),
            };
            let drafts = Held::new(Drafts::with_capacity(drafts));
            pair.report_to(Arc::<EventSource>::downgrade(&events), || {});
            Ok((public, QpState { pair, remote, shape, drafts, events, _in_use }))
        })
    }

    /// Clears what this type of queue pair does not have, where a program may have left anything.
    fn trim(&mut self) {
        let ibv_qp_init_attr { qp_context, qp_type, .. } = self.shape;
        let shape = &mut self.shape;
        match qp_type {
            // Its `pd` is unused, but librdmacm reads that back.
            IBV_QPT_XRC_RECV => {
                *shape = ibv_qp_init_attr { qp_context, qp_type, ..Default::default() };
            }
            IBV_QPT_XRC_SEND => (shape.recv_cq, shape.srq) = Default::default(),
            _ => {}
        }
        if qp_type == IBV_QPT_XRC_SEND || !shape.srq.is_null() {
            (shape.cap.max_recv_wr, shape.cap.max_recv_sge) = (0, 0);
        }
    }

    /// # Safety
    ///
    /// As for [`Self::fulfil`].
    unsafe fn target(
        &self,
        events: &Arc<EventSource>,
    ) -> Result<(Arc<Pair>, Option<RemoteTarget>, InUse)> {
        // SAFETY: the caller's promise.
        let xrcd: &Arc<Opening> = unsafe { Xrcd::within(self.context, self.xrcd) }?;
        let (pair, remote) = match self.existing {
            Some(qpn) => xrcd.open_target(qpn, events)?,
            None => (xrcd.create_target()?, None),
        };
        Ok((pair, remote, vec![xrcd.clone()]))
    }

    /// # Safety
    ///
    /// As for [`Self::fulfil`].
    unsafe fn pair(&self, qp: *mut verbs_qp) -> Result<(Arc<Pair>, InUse)> {
        let Self { context, pd, shape, .. } = *self;
        let kind = match shape.qp_type {
            IBV_QPT_RC => QpType::Rc,
            IBV_QPT_UC => QpType::Uc,
            IBV_QPT_UD => QpType::Ud,
            IBV_QPT_XRC_SEND => QpType::XrcSend,
            _ => return Err(EOPNOTSUPP),
        };
        let recv_cq = if kind == QpType::XrcSend { shape.send_cq } else { shape.recv_cq };
        // SAFETY: the caller's promise.
        let (domain, sends, receives, srq) = unsafe {
            (
                &Pd::within(context, pd)?.domain,
                &Cq::within(context, shape.send_cq)?.queue,
                &Cq::within(context, recv_cq)?.queue,
                (!shape.srq.is_null()).then(|| Srq::within(context, shape.srq)).transpose()?,
            )
        };
        let mut in_use: InUse = vec![domain.clone(), sends.clone(), receives.clone()];
        let mut options = QpOptions::new(sends, receives);
        if let Some(srq) = srq {
            in_use.push(srq.queue.clone());
            options.srq = Some((*srq.queue).clone());
        }
        options.kind = kind;
        options.max_sends = shape.cap.max_send_wr;
        options.max_receives = shape.cap.max_recv_wr;
        options.max_send_slices = shape.cap.max_send_sge;
        options.max_receive_slices = shape.cap.max_recv_sge;
        options.max_inline = shape.cap.max_inline_data;
        options.context = qp.expose_provenance() as u64;
        Ok((Pair::new(domain.queue_pair(&options)?), in_use))
    }
}
