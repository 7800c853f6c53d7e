//! Queue pairs, as the program sees them.

mod attributes;
mod batch;
mod congestion;
mod connect;
mod conversation;
mod datagram;
mod digest;
mod events;
mod hold;
mod options;
mod reflection;
mod session;
mod surroundings;
mod transfer;
mod turns;

use std::sync::Arc;

use rfx_transport::ReceiveRequest;
use rfx_wire::Qpn;

pub use self::attributes::{Address, Attributes};
pub use self::batch::SendBatch;
pub use self::connect::Endpoint;
pub use self::datagram::AddressHandle;
pub use self::options::{QpOptions, QpType};
pub(crate) use self::session::{Locked, Qp, Session};
pub use self::transfer::{Chunks, Transfer};
pub(crate) use self::turns::TURN;
use crate::srq::XrcQueues;
use crate::sync::Mutex;
use crate::{Device, Error, Event, Features, ProtectionDomain, Slice, State};

/// One end of a connection, or a socket for datagrams.
///
/// Dropping it sends the ACKs that are owed, commits nothing, and completes no more work.
#[derive(Debug)]
pub struct QueuePair {
    device: Device,
    qp: Arc<Qp>,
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
        let mut transport =
            rfx_transport::QueuePair::with_service(options.kind.service(), options.capacity()?);
        transport.set_floor(device.engine().mandate.floor);
        let srq = options.shared_receives(domain)?;
        let qp = device.engine().add_qp(|qpn| Qp {
            qpn,
            context: options.context,
            kind: options.kind,
            domain: domain.id,
            xrc,
            send_cq: options.send_cq.shared().clone(),
            receive_cq: options.receive_cq.shared().clone(),
            locked: Mutex::new(Locked::new(transport, srq)),
        })?;
        let this = Self { device, qp };
        this.change_congestion_settings(|to| *to = this.device.engine().config.congestion)?;
        if options.kind == QpType::Rc {
            this.set_digest_mode(this.device.engine().config.digest)?;
            this.qp.locked.lock().transport.offer(this.device.engine().offer(this.qp.qpn));
            this.change_commit_settings(|settings| *settings = this.device.engine().config.commit)?;
        }
        Ok(this)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Its number.
    pub fn qpn(&self) -> u32 {
        self.qp.qpn.get()
    }

    /// Its type.
    pub fn kind(&self) -> QpType {
        self.qp.kind
    }

    /// Its state. A failure moves it to [`State::Error`] by itself.
    pub fn state(&self) -> State {
        self.qp.locked.lock().transport.state()
    }

    /// Whether it is in [`State::Sqd`] with sends that have started and not completed.
    pub fn is_draining(&self) -> bool {
        self.qp.locked.lock().transport.is_draining()
    }

    /// The extensions that both ends offer. `None` until the peer has answered, and for ever if
    /// it offers none.
    pub fn extensions(&self) -> Option<Features> {
        self.qp.locked.lock().transport.agreement().map(|agreement| agreement.features)
    }

    /// Why it failed, where no completion says so.
    pub fn failure(&self) -> Option<Event> {
        let failure = self.qp.locked.lock().events.failure;
        failure.inspect(|_| self.device.engine().recorder.settle())
    }

    /// The attributes that are set, with the present state and the next PSNs.
    pub fn query(&self) -> Attributes {
        let locked = self.qp.locked.lock();
        let (state, (sq_psn, rq_psn)) = (locked.transport.state(), locked.transport.psns());
        Attributes {
            state: Some(state),
            current_state: Some(state),
            sq_psn: locked.attributes.sq_psn.and(Some(sq_psn.get())),
            rq_psn: locked.attributes.rq_psn.and(Some(rq_psn.get())),
            ..locked.attributes
        }
    }

    /// Changes the state and attributes, all or none, by the rules of `ibv_modify_qp`.
    ///
    /// A reset also drops its completions that have not been polled.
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
        let engine = self.device.engine();
        engine.refuse_if_inherited()?;
        let port = engine.port();
        changes.check(self.kind(), self.state(), &port)?;
        let remote = Qpn::new(changes.dest_qpn.or_else(|| self.query().dest_qpn).unwrap_or(0));
        let path = changes.address.map(|address| match next_hop {
            Some(mac) => engine.resolve_via(&address, self.qp.qpn, remote, mac),
            None => engine.resolve(&address, self.qp.qpn, remote),
        });
        let path = path.transpose()?;

        if changes.state == Some(State::Reset) {
            self.hang_up();
        }
        self.with(|session| {
            // The state may have changed while the lock was not held.
            let state = changes.check(self.kind(), session.locked.transport.state(), &port)?;
            if state == State::Reset {
                session.forget();
            }
            let locked = &mut *session.locked;
            locked.attributes.merge(changes);
            locked.transport.params = locked.attributes.params(&port);
            if let Some(path) = path {
                engine.set_path(locked, path);
            }
            if changes.state == Some(State::Sqd) && locked.transport.state() != State::Sqd {
                locked.events.report_drained = changes.report_drained == Some(true);
            }
            session.step(|qp, _, host| qp.enter(host, state));
            session.transmit();
            Ok(())
        })
    }

    /// Posts a receive, which the next SEND or WRITE with immediate consumes.
    #[inline]
    pub fn post_receive(
        &self,
        id: u64,
        buffers: impl IntoIterator<Item = Slice>,
    ) -> Result<(), Error> {
        self.device.engine().refuse_if_inherited()?;
        let request = ReceiveRequest { id, buffers: Slice::list(buffers) };
        let mut locked = self.qp.locked.lock();
        if locked.sources.srq.is_some()
            || matches!(self.kind(), QpType::XrcSend | QpType::XrcReceive)
        {
            return Err(Error::invalid("the queue pair has no receive queue of its own"));
        }
        let awaited = locked.transport.queue_receive(request).map_err(Error::post)?;
        drop(locked);
        if awaited {
            self.qp.act(self.device.engine(), |qp, now, host| qp.use_receives(now, host));
        }
        Ok(())
    }

    /// Commits nothing more, and sends the answers that are owed.
    fn hang_up(&self) {
        self.qp.act_and_answer(self.device.engine(), |qp, _, host| qp.hang_up(host));
    }

    fn first_psn(&self) -> u32 {
        self.qp.locked.lock().first_psn.get()
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut Session) -> T) -> T {
        let engine = self.device.engine();
        let result = self.qp.with(engine, engine.now(), work);
        engine.flush();
        result
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.device.engine().is_inherited() {
            return;
        }
        self.hang_up();
        self.with(|session| session.disconnect());
        if self.kind() == QpType::Ud {
            self.device.engine().groups.detach(None, &self.qp);
        }
        self.device.engine().remove_qp(self.qp.qpn);
        self.qp.drop_handler();
    }
}
