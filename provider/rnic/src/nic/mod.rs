//! What all of a device's workers share. The data path only reads it.

mod activity;
mod thread;
mod wall_clock;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_link::{Control, Origin, Slot};
use rfx_transport::{Floor, Offer, Time};
use rfx_wire::{KeepAlive, Qpn};

pub(crate) use self::activity::Activity;
pub(crate) use self::thread::{BackgroundThread, Sleep};
use crate::config::{Config, Mandate};
use crate::counters::{CommitTimes, Counters, Stat, Stats};
use crate::error::Error;
use crate::network::{LinkKind, LinkSet, Network};
use crate::port::Port;
use crate::recorder::Recorder;
use crate::sys;

pub(crate) const MAX_WORKERS: usize = rfx_link::MAX_TX_QUEUES;
/// A program may pin the thread that opens the device, and run others elsewhere.
const MIN_WORKERS: usize = 2;

#[derive(Debug)]
pub(crate) struct Nic {
    pub config: Config,
    pub floor: Floor,
    pub network: Network,
    /// Our share of the interface. It follows the links, so that it is the last to be given up.
    pub slot: Arc<Slot>,
    pub thread: BackgroundThread,
    pub activity: Activity,
    pub stats: Stats,
    pub commit_times: CommitTimes,
    pub recorder: Arc<Recorder>,
    /// The program has promised to flush the device before it ends.
    acks_may_wait: AtomicBool,
    /// The monotonic clock, when the device was opened.
    epoch: u64,
    origin: Origin,
}

impl Nic {
    pub fn new(
        config: &Config,
        mandate: Mandate,
        port: Port,
        links: LinkSet,
        slot: Arc<Slot>,
    ) -> Result<Self, Error> {
        let kind = links.in_use.kind;
        let driver = (kind != LinkKind::Memory).then(|| port.ethernet.driver()).flatten();
        let allowed_peers = [config.allowed_peers.clone(), mandate.allowed_peers];
        let no_eventfd = Error::system("create an eventfd");
        let recorder = Recorder::new(&config.records, &port.interface, kind, driver);
        let mut network = Network::new(port, links, allowed_peers).map_err(&no_eventfd)?;
        if !config.extensions.is_empty() {
            network.open_presence_socket();
        }
        Ok(Self {
            recorder,
            config: config.clone(),
            floor: mandate.floor,
            network,
            slot,
            thread: BackgroundThread::new().map_err(&no_eventfd)?,
            activity: Activity::default(),
            stats: Stats::new(sys::cores().clamp(MIN_WORKERS, MAX_WORKERS)),
            commit_times: CommitTimes::default(),
            acks_may_wait: AtomicBool::new(false),
            epoch: sys::monotonic_nanos(),
            origin: Origin::here(),
        })
    }

    #[inline]
    pub fn now(&self) -> Time {
        // Loom replays each execution, so it cannot have a clock.
        if cfg!(loom) { Time(0) } else { Time(sys::monotonic_nanos() - self.epoch) }
    }

    /// The time since the Unix epoch at a time of [`Self::now`].
    pub fn wall_clock(&self, at: Time) -> std::time::Duration {
        wall_clock::at(self.epoch + at.0)
    }

    /// Whether this is a forked child's copy. Dropping anything made from it must do nothing.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    pub fn refuse_if_inherited(&self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// The port as it is now.
    pub fn port(&self) -> Arc<Port> {
        self.network.port()
    }

    #[inline]
    pub fn links(&self) -> &LinkSet {
        &self.network.links
    }

    /// Whether an ACK may wait for the program's reply.
    #[inline]
    pub fn acks_may_wait(&self) -> bool {
        self.acks_may_wait.load(Relaxed)
    }

    pub fn let_acks_wait(&self, allowed: bool) {
        self.acks_may_wait.store(allowed, Relaxed);
    }

    /// What a new queue pair tells its peers.
    pub fn offer(&self, qpn: Qpn) -> Offer {
        let max_frame = self.links().wire.link.max_frame() as u32;
        let (epoch, presence_port) = (sys::random(), self.network.presence_port());
        Offer { qpn, features: self.config.extensions, max_frame, epoch, presence_port }
    }

    /// The Q_Key of its REQs and REPs, which tells an rfx peer that it answers keep-alives.
    pub fn cm_qkey(&self) -> u32 {
        self.network.presence.as_ref().map_or(0, |socket| KeepAlive::announce(socket.port))
    }

    pub fn counters(&self) -> Counters {
        let controls = || self.links().all().map(|counted| counted.link.control());
        self.stats.snapshot(&[
            (Stat::NoRoom, controls().map(Control::dropped).sum()),
            (Stat::Unsent, controls().map(Control::unsent).sum()),
            (Stat::FirewallRefused, self.links().firewall.as_ref().map_or(0, |it| it.refused())),
            (Stat::RecordLost, self.recorder.lost()),
        ])
    }

    pub fn frames_sent(&self) -> u64 {
        [Stat::XdpTx, Stat::PacketTx, Stat::UdpTx, Stat::LocalTx]
            .map(|it| self.stats.get(it))
            .iter()
            .sum()
    }
}
