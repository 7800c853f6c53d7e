//! A sender's thread: it connects, by one route after another, and keeps the deadlines.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use rfx_wire::session::{Label, Welcome};

use super::link::{Link, Shared};
use crate::message::lead::Source;
use crate::port::gid_of;
use crate::{Access, Connection, Device, Error, QpOptions, sys, wait};

/// How often it takes verdicts that no task is polling for, and looks at the port.
const TICK: Duration = Duration::from_millis(25);
/// How long one route is tried: in the first round, and in later ones.
const ATTEMPT: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
/// The pause after a round doubles from the first to the second.
const PAUSE: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// 67 ms, so that a silent route is given up after half a second. A new connection loses nothing.
const ACK_TIMEOUT: u8 = 14;

/// The index of a device, and an address of the receiver.
type Route = (usize, SocketAddr);

pub(super) struct Reconnector {
    shared: Arc<Shared>,
    devices: Vec<Device>,
    addresses: Vec<SocketAddr>,
    /// Those that the receiver last told of.
    learnt: Vec<SocketAddr>,
    last_route: Option<Route>,
}

impl Reconnector {
    pub fn new(shared: Arc<Shared>, devices: &[Device], addresses: &[SocketAddr]) -> Self {
        Self {
            shared,
            devices: devices.into(),
            addresses: addresses.into(),
            learnt: Vec::new(),
            last_route: None,
        }
    }

    pub fn run(mut self) {
        while let Some((route, link)) = self.connect() {
            self.last_route = Some(route);
            if self.watch(route, &link).and_then(|()| self.retire(&link)).is_none() {
                return;
            }
        }
    }

    /// Keeps the deadlines until `future` ends. Like all that waits here, it gives `None` if the
    /// sender is dropped first.
    fn drive<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let (mut future, waker) = (pin!(future), wait::unparker());
        let mut next_tick = Instant::now() + TICK;
        while !self.shared.bell.is_ending() {
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(value);
            }
            let now = Instant::now();
            let sleep = self.shared.with(|state| {
                state.expire(now);
                if now >= next_tick {
                    next_tick = now + TICK;
                    state.lead.on_tick().then(|| state.wake_all());
                }
                state.is_idle = !state.has_work();
                let until_deadline =
                    state.next_deadline.map(|at| at.saturating_duration_since(now));
                until_deadline.into_iter().chain((!state.is_idle).then_some(TICK)).min()
            });
            sleep.map_or_else(thread::park, thread::park_timeout);
        }
        None
    }

    fn until(&self, mut condition: impl FnMut() -> bool) -> Option<()> {
        self.drive(std::future::poll_fn(
            |_| if condition() { Poll::Ready(()) } else { Poll::Pending },
        ))
    }

    /// It lasts for longer if the sender has nothing to do.
    fn pause(&self, time: Duration) -> Option<()> {
        // Senders that have lost one receiver must not all call it together.
        let end = Instant::now() + time + time * (sys::random() % 256) / 512;
        self.until(|| end <= Instant::now())
    }

    /// Waits until the link is of no more use.
    fn watch(&self, (device, _): Route, link: &Link) -> Option<()> {
        let mut closed = pin!(link.connection.closed());
        self.drive(std::future::poll_fn(|cx| {
            let (is_present, has_work) = self.shared.with(|it| (it.link.is_some(), it.has_work()));
            // A queue pair would wait for its link to come back.
            let is_cut_off = self.devices.len() > 1 && !self.devices[device].nic().port().up;
            if !is_present || has_work && is_cut_off {
                return Poll::Ready(());
            }
            while has_work && self.shared.pump() && !self.shared.with(|it| it.lead.is_spinning()) {
                self.shared.with(|state| state.expire(Instant::now()));
            }
            closed.as_mut().poll(cx)
        }))
    }

    /// The verdicts that have come stand, even if the receiver is gone, so they are taken first.
    fn retire(&self, link: &Link) -> Option<()> {
        link.connection.disconnect();
        link.has_ended.store(true, SeqCst);
        self.until(|| {
            while self.shared.pump() {}
            self.shared.with(|state| state.link.is_none())
        })?;
        // A receiver that accepts and then fails must not be called without pause.
        self.pause(PAUSE[0])
    }

    fn connect(&mut self) -> Option<(Route, Arc<Link>)> {
        let (mut patience, mut pause) = (ATTEMPT[0], PAUSE[0]);
        loop {
            for route in self.routes() {
                self.until(|| self.shared.with(|state| state.has_work()))?;
                match self.drive(self.attempt(route, patience))? {
                    Ok((link, welcome)) => {
                        self.learn(route, &welcome);
                        self.shared.with(|state| {
                            state.on_connected(link.clone(), welcome);
                            // A leader that sleeps has armed the last link's queue.
                            state.wake_all();
                        });
                        return Some((route, link));
                    }
                    Err(error) => self.shared.with(|state| state.failure = Some(Arc::new(error))),
                }
            }
            self.pause(pause)?;
            (patience, pause) = (ATTEMPT[1], PAUSE[1].min(2 * pause));
        }
    }

    /// The likeliest come first: from a port that is up, within a subnet, and not the one that broke.
    fn routes(&self) -> Vec<Route> {
        let addresses = || self.addresses.iter().chain(&self.learnt).copied();
        let mut routes = Vec::from_iter(
            (0..self.devices.len()).flat_map(|it| addresses().map(move |to| (it, to))),
        );
        routes.sort_by_cached_key(|&route @ (device, to)| {
            let port = self.devices[device].nic().port();
            let nearness = port.addresses().map(|own| nearness(own.to_canonical(), to.ip())).max();
            (!port.up, Reverse(nearness), Some(route) == self.last_route)
        });
        routes
    }

    fn learn(&mut self, (_, reached): Route, welcome: &Welcome) {
        let told = welcome.addresses.iter().filter(|gid| !gid.is_unspecified());
        let told = told.map(|gid| SocketAddr::new(gid.to_canonical(), reached.port()));
        self.learnt = told.filter(|address| !self.addresses.contains(address)).collect();
    }

    async fn attempt(
        &self,
        (device, to): Route,
        patience: Duration,
    ) -> Result<(Arc<Link>, Welcome), Error> {
        let device = &self.devices[device];
        let (domain, cq) =
            (device.protection_domain(), device.completion_queue(Label::MAX_WINDOW)?);
        let (greeting, parcels) = self.shared.with(|it| (it.outbox.greeting(), it.parcels.clone()));
        let memory = domain.register_parcels(parcels, Access::empty())?;
        let options = QpOptions { max_sends: Label::MAX_WINDOW, ..QpOptions::new(&cq, &cq) };
        let qp = domain.queue_pair(&options)?;
        qp.change_commit_settings(|settings| {
            (settings.require_explicit, settings.lone_rejects, settings.replies) =
                (true, true, true);
        })?;
        let connection =
            Connection::open_with(qp, to, &greeting.encode(), Some(patience), ACK_TIMEOUT).await?;
        let stranger = || Error::invalid(format!("the program at {to} is no receiver of messages"));
        let welcome = Welcome::parse(connection.private_data()).ok_or_else(stranger)?;
        let (replies, has_ended) = Default::default();
        Ok((Arc::new(Link { connection, cq, memory, replies, has_ended }), welcome))
    }
}

/// How many leading bits two addresses share, up to the length of the usual subnet's prefix.
fn nearness(own: IpAddr, other: IpAddr) -> u32 {
    let common = (gid_of(own).to_bits() ^ gid_of(other).to_bits()).leading_zeros();
    if other.is_ipv4() { common.saturating_sub(96).min(24) } else { (common * 24 / 64).min(24) }
}
