//! A queue pair that the CM connects, and whose events drive it without the program's help.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::{Channel, Event, Id, Offer, PortSpace, Service, refusal};
use crate::error::at_most;
use crate::sync::Mutex;
use crate::sys::contain;
use crate::wait::{NO_TIMEOUT, block_on, until};
use crate::{Attributes, Error, QpType, QueuePair, State};

/// As many READs and atomics as any common peer takes.
const DEPTH: u8 = 16;
/// The same as for [`QueuePair::connect`].
const ACK_TIMEOUT: u8 = 16;
const MIN_RNR_TIMER: u8 = 12;
const RETRIES: u8 = 7;

/// A [`QueuePair`] that was connected by address, and which it dereferences to.
///
/// When either side disconnects, the queue pair fails and its work is flushed. Dropping the
/// connection disconnects. The same happens when the peer is given up on: because a send has used up
/// its retries, or because an rfx peer's process or host is gone.
///
/// ```
/// # use rfx_rnic::*;
/// fn greet(qp: QueuePair, cq: &CompletionQueue) -> Result<Status, Error> {
///     let connection = Connection::open(qp, ([192, 0, 2, 2], 7471), b"", None)?;
///     connection.post(Work::send(b"hello"))?;
///     Ok(cq.next_blocking()?.status)
/// }
/// ```
#[derive(Debug)]
pub struct Connection(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    qp: QueuePair,
    id: Id,
    channel: Channel,
    private_data: OnceLock<Vec<u8>>,
    progress: Mutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    established: bool,
    closed: bool,
    /// Why it was never established, until someone asks.
    failure: Option<Error>,
    wakers: Vec<Waker>,
}

impl Connection {
    /// Connects `qp` to whoever listens at `peer`, sends along up to 56 bytes, and sleeps until
    /// that is answered. Without an answer it fails after `timeout`, or after about a minute.
    ///
    /// `qp` must be new or [initialised](QueuePair::init): post its receives and set its commit
    /// mode first. Its settings are those of [`QueuePair::connect`].
    pub fn open(
        qp: QueuePair,
        peer: impl Into<SocketAddr>,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        block_on(None, Self::open_async(qp, peer, private_data, timeout)).expect(NO_TIMEOUT)
    }

    /// As [`Self::open`], on any runtime. Dropping the future calls the request off.
    pub async fn open_async(
        qp: QueuePair,
        peer: impl Into<SocketAddr>,
        private_data: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Self, Error> {
        Self::open_with(qp, peer.into(), private_data, timeout, ACK_TIMEOUT).await
    }

    pub(crate) async fn open_with(
        qp: QueuePair,
        peer: SocketAddr,
        private_data: &[u8],
        timeout: Option<Duration>,
        ack_timeout: u8,
    ) -> Result<Self, Error> {
        qp.device().nic().refuse_if_inherited()?;
        at_most("the private data's length", private_data.len(), 56)?;
        let (start, channel) = (Instant::now(), Channel::default());
        let id = Id::new(qp.device(), &channel, PortSpace::Tcp, Service::Rc);
        prepare(&qp, &id)?;
        id.change_options(|options| options.ack_timeout = Some(ack_timeout));
        id.resolve_address(None, peer, timeout.unwrap_or(Duration::MAX))?;
        match channel.next().await.event {
            Event::AddressError { errno: libc::ETIMEDOUT, .. } => return Err(Error::TimedOut),
            Event::AddressError { errno, message } => return Err(refusal(errno, message)),
            _ => id.resolve_route()?,
        }
        let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        id.connect(&offer(&qp, DEPTH, DEPTH, private_data), left)?;
        let this = Self::start(qp, id, channel, OnceLock::new());
        this.established().await.map(|()| this)
    }

    pub(super) fn accept(
        id: Id,
        qp: QueuePair,
        theirs: Offer,
        private_data: &[u8],
    ) -> Result<Self, Error> {
        prepare(&qp, &id)?;
        make_ready(&qp, &id)?;
        let Attributes { max_dest_rd_atomic, max_rd_atomic, .. } = qp.query();
        let (responder, initiator) = (max_dest_rd_atomic.unwrap_or(0), max_rd_atomic.unwrap_or(0));
        id.accept(&offer(&qp, responder, initiator, private_data))?;
        let channel = Channel::default();
        id.migrate(&channel);
        Ok(Self::start(qp, id, channel, theirs.private_data.into()))
    }

    fn start(qp: QueuePair, id: Id, channel: Channel, private_data: OnceLock<Vec<u8>>) -> Self {
        let shared = Arc::new(Shared { qp, id, channel, private_data, progress: Mutex::default() });
        let giving_up = Waker::from(Arc::new(GivingUp(Arc::downgrade(&shared))));
        shared.qp.on_giving_up(giving_up);
        Arc::new(Driver(Arc::downgrade(&shared))).wake();
        Self(shared)
    }

    /// This side's address and port.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.id.info().local.expect("a connection is bound")
    }

    /// The peer's address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.id.info().peer.expect("a connection has a peer")
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data.get().map_or(&[], Vec::as_slice)
    }

    /// Ends once the peer is ready to receive, or with the reason why it never will be.
    pub async fn established(&self) -> Result<(), Error> {
        self.until(|progress| match progress {
            Progress { established: true, .. } => Some(Ok(())),
            Progress { closed: false, .. } => None,
            Progress { failure, .. } => Some(Err(failure.take().unwrap_or_else(aborted))),
        })
        .await
    }

    /// Sleeps until it is [established](Self::established).
    pub fn established_blocking(&self) -> Result<(), Error> {
        self.wait_established(None)
    }

    /// Sleeps until it is [established](Self::established), or fails with [`Error::TimedOut`].
    pub fn wait_established(&self, timeout: Option<Duration>) -> Result<(), Error> {
        block_on(timeout, self.established()).unwrap_or(Err(Error::TimedOut))
    }

    /// Flushes the queue pair and tells the peer. It never blocks, and commits nothing.
    pub fn disconnect(&self) {
        if !self.device().nic().is_inherited() {
            self.0.hang_up();
        }
    }

    /// Whether the connection has ended on both sides, or the peer has been given up on.
    pub fn is_closed(&self) -> bool {
        self.0.progress.lock().closed
    }

    /// Ends once it [is closed](Self::is_closed).
    pub async fn closed(&self) {
        self.until(|progress| progress.closed.then_some(())).await;
    }

    /// Sleeps until it [is closed](Self::is_closed).
    pub fn closed_blocking(&self) {
        self.wait_closed(None);
    }

    /// Sleeps until it [is closed](Self::is_closed). Returns false if `timeout` passes first.
    pub fn wait_closed(&self, timeout: Option<Duration>) -> bool {
        block_on(timeout, self.closed()).is_some()
    }

    async fn until<T>(&self, reached: impl Fn(&mut Progress) -> Option<T>) -> T {
        let reach_or_arm = |waker: &Waker| {
            let progress = &mut *self.0.progress.lock();
            let found = reached(progress);
            if found.is_none() && !progress.wakers.iter().any(|armed| armed.will_wake(waker)) {
                progress.wakers.push(waker.clone());
            }
            found
        };
        let disarm = |waker: &Waker| self.0.progress.lock().wakers.retain(|w| !w.will_wake(waker));
        until(reach_or_arm, disarm).await
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.0.qp
    }
}

impl Drop for Connection {
    /// The driver may hold the last reference for a moment, and the program may exit first.
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl Shared {
    fn on_event(&self, event: Event) {
        let failure = match event {
            Event::Reply(offer) if !self.progress.lock().closed => {
                self.private_data.get_or_init(|| offer.private_data);
                make_ready(&self.qp, &self.id).and_then(|()| self.id.confirm()).err()
            }
            Event::Established => None,
            Event::Rejected { reason, private_data } => {
                Some(Error::Refused { reason, private_data })
            }
            Event::TimedOut => Some(Error::TimedOut),
            Event::Disconnected => Some(aborted()),
            Event::DeviceRemoved => Some(self.qp.device().nic().port().removal()),
            _ => return,
        };
        if failure.is_some() {
            self.hang_up();
        }
        let mut progress = self.progress.lock();
        if !progress.closed {
            progress.established |= failure.is_none();
            (progress.closed, progress.failure) = (failure.is_some(), failure);
        }
        let wakers = std::mem::take(&mut progress.wakers);
        drop(progress);
        wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
    }

    /// The queue pair goes first, so that the ACKs which it owes precede the DREQ.
    fn hang_up(&self) {
        // These fail only if the program has reset the queue pair, or there was no handshake.
        let _ = self.qp.modify(&Attributes { state: Some(State::Error), ..Attributes::default() });
        let _ = self.id.disconnect();
    }
}

/// Handles events on the thread that raised them. Only one runs at a time, since it is armed only
/// by the run that ends.
struct Driver(Weak<Shared>);

impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.0.upgrade() else { return };
        let waker = Waker::from(self);
        while let Some(notice) = shared.channel.take_or_arm(&waker) {
            shared.on_event(notice.event);
        }
    }
}

/// Closes the connection when a send has used up its retries.
struct GivingUp(Weak<Shared>);

impl Wake for GivingUp {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|shared| shared.on_event(Event::TimedOut));
    }
}

fn aborted() -> Error {
    refusal(libc::ECONNABORTED, "the connection ended before it was established")
}

fn offer(qp: &QueuePair, responder_resources: u8, initiator_depth: u8, private: &[u8]) -> Offer {
    Offer {
        qpn: qp.qpn(),
        responder_resources,
        initiator_depth,
        retry_count: RETRIES,
        rnr_retry: RETRIES,
        private_data: private.into(),
        ..Offer::default()
    }
}

fn prepare(qp: &QueuePair, id: &Id) -> Result<(), Error> {
    match qp.state() {
        _ if !qp.device().is(&id.device) => {
            Err(Error::invalid("the queue pair belongs to another device"))
        }
        _ if qp.kind() != QpType::Rc => Err(Error::invalid("a connection needs an RC queue pair")),
        State::Reset => qp.init(),
        State::Init => Ok(()),
        state => Err(Error::invalid(format!("a queue pair in {state:?} cannot be connected"))),
    }
}

fn make_ready(qp: &QueuePair, id: &Id) -> Result<(), Error> {
    let next_hop = id.with_record(|record| record.route.map(|route| route.via.mac));
    let receiving = Attributes { min_rnr_timer: Some(MIN_RNR_TIMER), ..id.attributes(State::Rtr)? };
    qp.modify_via(&receiving, next_hop)?;
    qp.modify(&id.attributes(State::Rts)?)
}
