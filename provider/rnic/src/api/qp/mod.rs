//! Queue pairs, as the program sees them.

mod batch;
mod buffers;
mod congestion;
mod connect;
mod datagram;
mod digest;
mod events;
mod hold;
mod options;
mod reflection;
mod transfer;

use std::sync::Arc;

use rfx_link::Admission;
use rfx_transport::{PostError, QueuePair as Transport, ReceiveRequest, Time};
use rfx_wire::Qpn;

pub use self::batch::{SendBatch, SendQueue};
pub use self::buffers::{BufferQueue, NotPosted, Returned};
pub use self::connect::Endpoint;
pub use self::datagram::AddressHandle;
pub use self::options::QpOptions;
pub use self::transfer::{Chunks, Transfer};
use crate::sync::Mutex;
use crate::worker::{QpEnv, QpGuard, QpRef, QpSetup, QpState, XrcQueues};
use crate::{Attributes, Device, Error, Event, Features, ProtectionDomain, QpType, Slice, State};

const EXISTS: &str = "a queue pair stays in its worker until its handle is dropped";

/// One end of a connection, or a socket for datagrams.
///
/// Dropping it sends the ACKs that are owed, commits nothing, and completes no more work. Only if
/// it has buffers of a [`BufferQueue`](crate::BufferQueue) is its work flushed first, so that they come back.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let cq = device.completion_queue(16)?;
/// let qp = domain.queue_pair(&QpOptions::new(&cq, &cq))?;
/// qp.init()?; // it can take receives now, and sends once it is connected
/// assert_eq!(qp.state(), State::Init);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct QueuePair {
    device: Device,
    pub(crate) qp: QpRef,
    qpn: Qpn,
    kind: QpType,
    /// Set while its peer is on this host. Its lock is taken last.
    admission: Mutex<Option<Admission>>,
    /// Each buffer that is lent to its work holds a clone.
    loans: Arc<()>,
}

impl QueuePair {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        options: &QpOptions,
        xrc: Option<XrcQueues>,
    ) -> Result<Self, Error> {
        let device = domain.device.clone();
        if !(options.send_cq.device().is(&device) && options.receive_cq.device().is(&device)) {
            return Err(Error::invalid("a completion queue belongs to another device"));
        }
        let mut transport = Transport::with_service(options.kind.service(), options.capacity()?);
        transport.set_floor(device.nic().floor);
        let (qp, qpn) = device.workers().add_qp(QpSetup {
            transport,
            kind: options.kind,
            domain: domain.id,
            context: options.context,
            send_cq: options.send_cq.shared().clone(),
            receive_cq: options.receive_cq.shared().clone(),
            srq: options.shared_receives(domain)?,
            xrc,
        })?;
        let (admission, loans) = Default::default();
        let this = Self { device, qp, qpn, kind: options.kind, admission, loans };
        this.change_congestion_settings(|to| *to = this.device.nic().config.congestion)?;
        if options.kind == QpType::Rc {
            this.set_digest_mode(this.device.nic().config.digest)?;
            let offer = this.device.nic().offer(qpn);
            this.inspect(|qp| qp.transport.offer(offer));
            this.change_commit_settings(|settings| *settings = this.device.nic().config.commit)?;
        }
        Ok(this)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Its number.
    pub fn qpn(&self) -> u32 {
        self.qpn.get()
    }

    /// Its type.
    pub fn kind(&self) -> QpType {
        self.kind
    }

    /// Its state. A failure moves it to [`State::Error`] by itself.
    pub fn state(&self) -> State {
        self.inspect(|qp| qp.transport.state())
    }

    /// Whether it is in [`State::Sqd`] with sends that have started and not completed.
    pub fn is_draining(&self) -> bool {
        self.inspect(|qp| qp.transport.is_draining())
    }

    /// The extensions that both ends offer. `None` until the peer has answered, and for ever if
    /// it offers none.
    pub fn extensions(&self) -> Option<Features> {
        self.inspect(|qp| qp.transport.agreement()).map(|agreement| agreement.features)
    }

    /// Why it failed, where no completion says so.
    pub fn failure(&self) -> Option<Event> {
        let failure = self.inspect(|qp| qp.data.events.failure);
        failure.inspect(|_| self.device.nic().recorder.settle())
    }

    /// The attributes that are set, with the present state and the next PSNs.
    pub fn query(&self) -> Attributes {
        let (set, state, (sq_psn, rq_psn)) =
            self.inspect(|qp| (qp.data.attributes, qp.transport.state(), qp.transport.psns()));
        Attributes {
            state: Some(state),
            current_state: Some(state),
            sq_psn: set.sq_psn.and(Some(sq_psn.get())),
            rq_psn: set.rq_psn.and(Some(rq_psn.get())),
            ..set
        }
    }

    /// Changes the state and attributes, all or none, by the rules of `ibv_modify_qp`.
    ///
    /// A reset also drops its completions that have not been polled. So it fails with [`Error::Busy`] until
    /// all buffers have come back to their [`BufferQueue`](crate::BufferQueue).
    ///
    /// Setting the address finds the next hop, which blocks for seconds if that does not answer.
    pub fn modify(&self, changes: &Attributes) -> Result<(), Error> {
        self.modify_via(changes, None)
    }

    /// As [`Self::modify`], but it never blocks if the MAC address of the next hop is given.
    pub(crate) fn modify_via(
        &self,
        changes: &Attributes,
        next_hop: Option<[u8; 6]>,
    ) -> Result<(), Error> {
        let nic = self.device.nic();
        nic.refuse_if_inherited()?;
        let port = nic.port();
        changes.check(self.kind, self.state(), &port)?;
        let remote = Qpn::new(changes.dest_qpn.or_else(|| self.query().dest_qpn).unwrap_or(0));
        let av = changes.address.map(|address| match next_hop {
            Some(mac) => nic.network.resolve_via(&address, self.qpn, remote, mac),
            None => nic.network.resolve(&address, self.qpn, remote),
        });
        let av = av.transpose()?;
        let is_here = av.is_some_and(|av| av.is_loopback) && (2..0xff_ffff).contains(&remote.get());
        let admission = if is_here { nic.network.admit(self.qpn, remote)? } else { None };

        if changes.state == Some(State::Reset) {
            self.refuse_reset_with_loans()?;
            self.hang_up();
        }
        self.with(|qp| {
            // The state and the port may have changed while the lock was not held.
            let port = nic.port();
            let state = changes.check(self.kind, qp.transport.state(), &port)?;
            if state == State::Reset {
                self.refuse_reset_with_loans()?;
                qp.forget();
            }
            let data = &mut *qp.env.qp;
            data.attributes.merge(changes);
            qp.transport.params = data.attributes.params(&port);
            data.peer_qpn = qp.transport.params.dest_qp;
            if changes.state == Some(State::Sqd) && qp.transport.state() != State::Sqd {
                data.events.report_drained = changes.report_drained == Some(true);
            }
            if let Some(av) = av {
                qp.set_address(av);
            }
            if av.is_some() || state == State::Reset {
                *self.admission.lock() = admission;
            }
            qp.step(|qp, _, env| qp.enter(env, state));
            qp.transmit();
            Ok(())
        })
    }

    /// Posts a receive, which the next SEND or WRITE with immediate consumes.
    #[inline(always)]
    pub fn post_receive(
        &self,
        id: u64,
        buffers: impl IntoIterator<Item = Slice>,
    ) -> Result<(), Error> {
        self.device.nic().refuse_if_inherited()?;
        let request = ReceiveRequest { id, buffers: Slice::list(buffers) };
        let mut worker = self.device.workers().lock(self.qp.worker);
        let qp = worker.qp(self.qp).expect(EXISTS);
        if qp.data.srq.is_some() || matches!(self.kind, QpType::XrcSend | QpType::XrcReceive) {
            let why = "the queue pair has no receive queue of its own";
            return Err(Error::post(PostError::Invalid(why)));
        }
        if qp.transport.queue_receive(request).map_err(Error::post)? {
            drop(worker);
            self.use_receives();
        }
        Ok(())
    }

    /// Has each SEND get a buffer from `inbox`, in place of a posted receive.
    pub(crate) fn receive_into(&self, inbox: std::sync::Arc<crate::worker::Inbox>) {
        self.inspect(|qp| qp.data.receive_into(inbox));
    }

    #[cold]
    #[inline(never)]
    fn use_receives(&self) {
        self.act(|qp, now, env| qp.use_receives(now, env));
    }

    /// Commits nothing more, and sends the answers that are owed.
    fn hang_up(&self) {
        self.device.workers().act_and_answer(self.qp, |qp, _, env| qp.hang_up(env));
    }

    fn first_psn(&self) -> u32 {
        self.inspect(|qp| qp.data.first_psn.get())
    }

    #[inline(always)]
    fn inspect<T>(&self, look: impl FnOnce(&mut QpState) -> T) -> T {
        self.device.workers().inspect(self.qp, look).expect(EXISTS)
    }

    fn act<T>(&self, step: impl FnOnce(&mut Transport, Time, &mut QpEnv) -> T) -> T {
        self.device.workers().act(self.qp, step).expect(EXISTS)
    }

    /// Runs `work`, and flushes what it has sent.
    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce(&mut QpGuard) -> T) -> T {
        let result = self.device.workers().with_qp(self.qp, work).expect(EXISTS);
        self.device.workers().flush(self.qp.worker);
        result
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.device.nic().is_inherited() {
            return;
        }
        if self.has_loans() {
            self.act(|qp, _, env| qp.enter(env, State::Error));
        }
        self.hang_up();
        self.with(|qp| qp.disconnect());
        // Before its number can pass to another.
        *self.admission.lock() = None;
        if self.kind == QpType::Ud {
            self.device.engine().groups.detach(None, self.qpn);
        }
        self.device.workers().remove_qp(self.qp);
    }
}
