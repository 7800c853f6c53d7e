//! Queue pairs and their events.

mod attributes;
pub mod create;

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use rfx_link::sync::Mutex;
use rfx_rnic::{Attributes, CongestionSettings, Event, QueuePair, State};

use crate::abi::driver::verbs_qp;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, status, warn};
use crate::events::{EventSource, await_acks};
use crate::held::Held;
use crate::objects::{InUse, Object};
use crate::post::builder::Drafts;
use crate::xrc::RemoteTarget;

pub type Qp = Object<verbs_qp, QpState>;

pub struct QpState {
    pub pair: Arc<Pair>,
    /// The queue pair that the handle is for, if that is another process's.
    remote: Option<RemoteTarget>,
    /// What it was created with.
    pub shape: ibv_qp_init_attr,
    pub drafts: Held<Drafts>,
    events: Arc<EventSource>,
    _in_use: InUse,
}

impl QpState {
    /// The queue pair, for a call that cannot be made on another process's.
    pub fn own_pair(&self) -> Result<&Pair> {
        ensure(self.remote.is_none(), EOPNOTSUPP).map(|()| &*self.pair)
    }
}

/// A handle that gets a queue pair's events.
pub trait Listener: Send + Sync {
    fn raise(&self, event_type: u32);
}

impl Listener for EventSource {
    fn raise(&self, event_type: u32) {
        Self::raise(self, event_type);
    }
}

/// A queue pair, and the handles that get its events. Only XRC's receiving end can have several.
pub struct Pair {
    pair: QueuePair,
    handles: Arc<Mutex<Vec<Weak<dyn Listener>>>>,
}

impl Pair {
    pub fn new(pair: QueuePair) -> Arc<Self> {
        let this = Self { pair, handles: Arc::default() };
        let (handles, qp_num) = (this.handles.clone(), this.qpn());
        this.on_event(move |event| {
            explain(qp_num, event);
            handles
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|to| to.raise(event_type(event)));
        });
        Arc::new(this)
    }

    /// `first` runs before the handle gets any event.
    pub fn report_to(&self, handle: Weak<dyn Listener>, first: impl FnOnce()) {
        let mut handles = self.handles.lock();
        handles.retain(|handle| handle.strong_count() > 0);
        handles.push(handle);
        first();
    }

    /// An errno alone would leave the user guessing among a dozen attributes, hence `explain`.
    pub fn modify_from_c(
        &self,
        attr: &ibv_qp_attr,
        mask: u32,
        explain: impl FnOnce(&str),
    ) -> Result<()> {
        let changes = attributes::from_c(attr, mask & !IBV_QP_RATE_LIMIT)?;
        let limit = (mask & IBV_QP_RATE_LIMIT != 0).then_some(attr.rate_limit);
        let too_low = 1..CongestionSettings::MIN_RATE_LIMIT_KBPS;
        ensure(limit.is_none_or(|kbps| !too_low.contains(&kbps)), EINVAL)?;
        let changed = self.modify(&changes);
        let changed = changed.and_then(|()| limit.map_or(Ok(()), |kbps| self.set_rate_limit(kbps)));
        Ok(changed.inspect_err(|error| explain(&error.to_string()))?)
    }

    pub fn query_to_c(&self) -> ibv_qp_attr {
        ibv_qp_attr {
            rate_limit: self.congestion_settings().rate_limit_kbps,
            sq_draining: self.is_draining().into(),
            ..attributes::to_c(&self.query())
        }
    }
}

impl Deref for Pair {
    type Target = QueuePair;

    #[inline]
    fn deref(&self) -> &QueuePair {
        &self.pair
    }
}

fn explain(qp_num: u32, event: Event) {
    let cause = match event {
        Event::DigestMismatch => Some(
            "a message's bytes changed between the two memories; unless a program wrote to a \
             buffer that was in use, suspect the memory or the NIC of either host",
        ),
        Event::DigestMissing => Some(
            "it requires digests and its peer does not use them; run the peer on rfx with \
             RFX_DIGEST=on",
        ),
        Event::ShadowExhausted => Some(
            "a WRITE to a staged region did not fit in shadow memory; split it, or raise \
             shadow_limit with rfxdv_modify_commit",
        ),
        Event::InternalError => Some("rfx met a bug of its own; `rfx triage` has the record"),
        _ => None,
    };
    if let Some(cause) = cause {
        warn(format_args!("QP {qp_num:#08x} failed because {cause}"));
    }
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
}

fn event_type(event: Event) -> u32 {
    match event {
        Event::Established => IBV_EVENT_COMM_EST,
        Event::Drained => IBV_EVENT_SQ_DRAINED,
        Event::LastReceiveTaken => IBV_EVENT_QP_LAST_WQE_REACHED,
        Event::InvalidRequest | Event::CommitRequired => IBV_EVENT_QP_REQ_ERR,
        Event::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
        _ => IBV_EVENT_QP_FATAL,
    }
}

pub unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the queue pair is ours, and is not touched once removed.
    status(|| unsafe {
        Qp::destroy(qp, |context| {
            ensure(!Qp::at(qp).pair.is_attached(), EBUSY)?;
            let read = Qp::at(qp).events.retire();
            let acknowledged = &raw const (*qp).events_completed;
            await_acks(&raw mut (*qp).mutex, &raw mut (*qp).cond, acknowledged, read);
            // A reset drops unpolled completions, as hardware does here: their `wr_id`s may point
            // at what the program frees next. Other handles may share an XRC target.
            if (*qp).qp_type != IBV_QPT_XRC_RECV {
                let mut reset = Attributes::default();
                reset.state = Some(State::Reset);
                let _ = Qp::at(qp).pair.modify(&reset);
            }
            context.qps.remove(qp);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> c_int {
    // SAFETY: the queue pair is ours, and the attributes are readable.
    let (number, qp, attr) = unsafe { ((*qp).qp_num, Qp::at(qp), &*attr) };
    let explain = |why: &str| warn(format_args!("cannot modify QP {number:#08x}: {why}"));
    status(|| match &qp.remote {
        Some(remote) => qp.refuse_if_inherited().and_then(|()| remote.modify(attr, mask, explain)),
        None => qp.pair.modify_from_c(attr, mask, explain),
    })
}

pub unsafe extern "C" fn modify_qp_rate_limit(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_rate_limit_attr,
) -> c_int {
    // SAFETY: the queue pair is ours, and the attributes are readable.
    let (qp, attr) = unsafe { (Qp::at(qp), &*attr) };
    status(|| {
        ensure(attr.comp_mask == 0, EINVAL)?;
        Ok(qp.own_pair()?.change_congestion_settings(|settings| {
            (settings.rate_limit_kbps, settings.max_burst_bytes) =
                (attr.rate_limit, attr.max_burst_sz);
        })?)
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
        let now = match &qp.remote {
            Some(remote) => qp.refuse_if_inherited().map(|()| remote.query())?,
            None => qp.pair.query_to_c(),
        };
        let now = ibv_qp_attr { cap: qp.shape.cap, ..now };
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
