//! Queue pairs, as the program sees them.

mod attributes;
mod congestion;
mod connect;
mod conversation;
mod datagram;
mod digest;
mod options;
mod reflection;
mod session;
mod surroundings;
mod transfer;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use rfx_transport::{ReceiveRequest, Target};
use rfx_wire::Qpn;

pub use self::attributes::{Address, Attributes};
pub use self::connect::Endpoint;
pub use self::datagram::AddressHandle;
pub use self::options::{QpOptions, QpType};
pub(crate) use self::reflection::program_reason;
pub(crate) use self::session::{Locked, Qp, Session};
pub use self::transfer::{Chunks, Transfer};
pub(crate) use self::turns::TURN;
use crate::srq::XrcQueues;
use crate::sync::Mutex;
use crate::{
    CommitMode, CommitSettings, Device, Error, Event, Features, ProtectionDomain, Slice, State,
    Work,
};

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
        let transport =
            rfx_transport::QueuePair::with_service(options.kind.service(), options.capacity()?);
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

    /// Has `handler` called with each event, on any thread, until the queue pair is dropped.
    ///
    /// It runs under the queue pair's lock: it must neither block nor use the device.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + 'static) {
        let old = self.qp.locked.lock().events.handler.replace(Box::new(handler));
        // Only now, since it may own something of this queue pair's.
        drop(old);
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

    /// Posts one request.
    #[inline]
    pub fn post(&self, work: Work) -> Result<(), Error> {
        self.post_batch(|batch| batch.post(work))
    }

    /// Posts the requests that `fill` gives, and sends them together.
    ///
    /// `fill` runs under the queue pair's lock, so it must not use the device.
    #[inline]
    pub fn post_batch<T>(&self, fill: impl FnOnce(&mut SendBatch) -> T) -> T {
        if self.device.engine().is_inherited() {
            return fill(&mut SendBatch(None));
        }
        self.with(|session| {
            let result = fill(&mut SendBatch(Some(session)));
            let engine = self.device.engine();
            engine.activity.moved(engine.recorder.watch(|| session.transmit_posted()));
            result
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
        self.qp.act(self.device.engine(), |qp, _, _| qp.hang_up());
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

/// The held ACK.
impl QueuePair {
    /// Sets when received messages are committed. Set before RTR, no message escapes it.
    ///
    /// Fails with [`Error::Busy`] while a message is undecided.
    pub fn set_commit_mode(&self, mode: CommitMode) -> Result<(), Error> {
        self.change_commit_settings(|settings| settings.mode = mode)
    }

    /// How ACKs are held.
    pub fn commit_settings(&self) -> CommitSettings {
        self.qp.locked.lock().transport.commit_settings()
    }

    /// Changes how ACKs are held: all that `change` does, or nothing.
    ///
    /// `change` runs under the queue pair's lock, so it must not use the device.
    pub fn change_commit_settings(
        &self,
        change: impl FnOnce(&mut CommitSettings),
    ) -> Result<(), Error> {
        self.device.engine().refuse_if_inherited()?;
        self.qp.act(self.device.engine(), |qp, now, host| {
            let mut settings = qp.commit_settings();
            change(&mut settings);
            qp.set_commit_settings(now, host, settings).map_err(Error::settings)
        })
    }

    /// How many messages await a verdict.
    pub fn undecided(&self) -> usize {
        self.qp.locked.lock().transport.undecided()
    }

    /// How long the peer can be relied on to wait for a verdict, whichever device it is, if its
    /// timeout is the same as ours. rxe and rfx wait longer: up to the hold limit.
    pub fn peer_wait(&self) -> Duration {
        self.qp.locked.lock().transport.peer_wait()
    }

    /// Commits the polled arrival `seq` and all before it. See
    /// [`Arrival::into_seq`](crate::Arrival::into_seq).
    pub fn commit(&self, seq: u64) -> Result<(), Error> {
        self.qp.decide(self.device.engine(), |qp, now, host| qp.commit(now, host, seq))
    }

    /// Rejects arrival `seq`, which must be the oldest undecided one. See
    /// [`Arrival::reject`](crate::Arrival::reject).
    pub fn reject(&self, seq: u64, reason: u32) -> Result<(), Error> {
        let reason = program_reason(reason)?;
        self.qp.decide(self.device.engine(), |qp, now, host| qp.reject(now, host, seq, reason))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.device.engine().is_inherited() {
            return;
        }
        self.hang_up();
        let handler = self.with(|session| {
            session.disconnect();
            session.locked.events.handler.take()
        });
        if self.kind() == QpType::Ud {
            self.device.engine().groups.detach(None, &self.qp);
        }
        self.device.engine().remove_qp(self.qp.qpn);
        drop(handler);
    }
}

/// Takes the requests of [`QueuePair::post_batch`].
pub struct SendBatch<'a, 'b>(Option<&'a mut Session<'b>>);

impl<'b> SendBatch<'_, 'b> {
    /// Checks that all of `work` would be accepted, given suitable destinations. It adds none.
    #[inline]
    pub fn admits<'w>(&mut self, work: impl IntoIterator<Item = &'w Work>) -> Result<(), Error> {
        let requests = work.into_iter().map(|work| &work.0);
        self.session()?.locked.transport.admits(requests).map_err(Error::post)
    }

    /// Adds a request. If it is refused, those before it are still sent.
    #[inline]
    pub fn post(&mut self, work: Work) -> Result<(), Error> {
        self.post_to(work, Target::Peer)
    }

    /// Adds a SEND on a UD queue pair, for queue pair `qpn` at `address`. A `qkey` with its top
    /// bit set stands for this queue pair's own.
    pub fn post_datagram(
        &mut self,
        work: Work,
        address: &AddressHandle,
        qpn: u32,
        qkey: u32,
    ) -> Result<(), Error> {
        let (source, destination) = (self.session()?.qp.qpn, Qpn::new(qpn));
        self.post_to(work, Target::Datagram { source, destination, qkey })?;
        let Session { engine, locked, .. } = self.session()?;
        if locked.transport.state() != State::Error {
            let path = address.path(source, destination);
            engine.network.contacts.send(&path);
            locked.datagrams.push_back(path);
        }
        Ok(())
    }

    /// Adds a request on an XRC queue pair, for the peer's shared receive queue `srq`.
    pub fn post_xrc(&mut self, work: Work, srq: u32) -> Result<(), Error> {
        self.post_to(work, Target::Srq(srq & 0xff_ffff))
    }

    #[inline(always)]
    fn post_to(&mut self, work: Work, target: Target) -> Result<(), Error> {
        self.session()?
            .step(|qp, _, host| qp.post_send_to(host, work.0, target))
            .map_err(Error::post)
    }

    /// There is none in a forked child.
    #[inline]
    fn session(&mut self) -> Result<&mut Session<'b>, Error> {
        let Some(session) = &mut self.0 else { return Err(Error::Inherited) };
        Ok(session)
    }
}

impl std::fmt::Debug for SendBatch<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SendBatch").finish_non_exhaustive()
    }
}
