//! An open device, and the life of its threads.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rfx_link::{Capture, Changes, Interface, Link, MAX_FRAME, MemoryLink, Slot};
use rfx_transport::cm::Manager;

use super::links::open_links;
use crate::config::Mandate;
use crate::control::Monitor;
use crate::control::cm::{CmEnv, Hop};
use crate::counters::Stat;
use crate::engine::{Engine, background};
use crate::network::LinkSet;
use crate::nic::Nic;
use crate::stat::Server;
use crate::worker::Workers;
use crate::{
    CompletionQueue, Config, Counters, Error, LinkInUse, Port, PortEvent, ProtectionDomain, sys,
};

/// A software RNIC on one network interface.
///
/// Clones share the device. It closes when they and all that was made from them are dropped.
///
/// Up to 128 devices, in any processes, can share an interface. A forked child can drop what it
/// inherits and open its own; other use is refused with [`Error::Inherited`], or panics.
///
/// ```
/// # use rfx_rnic::*;
/// // Joined in memory. `Device::open(&Config::default())` gives one on a real interface.
/// let (here, there) = Device::pair()?;
/// assert_ne!(here.port().gids, there.port().gids);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Device(Arc<Running>);

#[derive(Debug)]
struct Running {
    engine: Arc<Engine>,
    threads: Vec<JoinHandle<()>>,
    capture: Option<Arc<Capture>>,
    server: Option<Server>,
}

impl Device {
    /// Opens a device in the calling thread's network namespace, and starts taking the
    /// interface's RoCE frames. Connect its queue pairs from that same namespace.
    ///
    /// Whatever `config` says, the device keeps to `RFX_REQUIRE_COMMIT`, `RFX_DIGEST=required` and
    /// `RFX_ALLOW`, which are how `rfx run` passes on what the operator demands.
    pub fn open(config: &Config) -> Result<Self, Error> {
        let mandate = Mandate::from_env()?;
        rfx_usermem::guard_descriptors_with(rfx_link::descriptors::briefly_without_locks);
        let changes = Changes::subscribe().map_err(Error::link)?;
        let interface = Interface::find(config.interface.as_deref()).map_err(Error::link)?;
        let limit = config.capture_limit.unwrap_or(Capture::DEFAULT_LIMIT);
        let capture = config.capture.as_ref().map(|path| Capture::open(path, limit));
        let capture = capture.transpose().map_err(Error::link)?;
        let (links, slot, max_frame) =
            open_links(&interface, config.link, capture.as_ref()).map_err(Error::link)?;
        // AF_XDP may have waited for the link to come back.
        let up = interface.now().map_err(Error::link)?.is_some_and(|it| it.up);
        let interface = Interface { up, ..interface };
        let port = Port::new(&interface, max_frame)?;
        let monitor = Monitor::new(changes, &interface);
        let nic = Nic::new(config, mandate, port, links, slot)?;
        Self::start_with(Engine::new(nic), capture, Some(monitor))
    }

    /// Two devices that are joined in memory, for tests. They need no interface or privilege.
    pub fn pair() -> Result<(Self, Self), Error> {
        let (left, right) = engine_pair(|_| {})?;
        Ok((Self::start(left)?, Self::start(right)?))
    }

    pub(crate) fn start(engine: Engine) -> Result<Self, Error> {
        Self::start_with(engine, None, None)
    }

    fn start_with(
        engine: Engine,
        capture: Option<Arc<Capture>>,
        monitor: Option<Monitor>,
    ) -> Result<Self, Error> {
        let engine = Arc::new(engine);
        let shared = engine.clone();
        let run = move || background::run(&shared);
        let thread = sys::spawn_without_signals("rfx", run)
            .map_err(Error::system("start the background thread"))?;
        let mut running =
            Running { engine: engine.clone(), threads: vec![thread], capture, server: None };
        if let Some(monitor) = monitor {
            // A device that cannot be watched still works.
            running.server = Server::start(engine.clone()).ok();
            if engine.nic().stats.are_reported() {
                let shared = engine.clone();
                let count = move || shared.workers.keep_counting_traffic();
                let thread = sys::spawn_without_signals("rfx-tally", count);
                running.threads.push(thread.map_err(Error::system("start the tally thread"))?);
            }
            let nic = engine.workers.nic.clone();
            if nic.network.presence.is_some() {
                let thread = sys::spawn_without_signals("rfx-presence", move || {
                    let is_closing = || nic.network.closing.load(Relaxed);
                    nic.network.presence.iter().for_each(|socket| socket.run(is_closing));
                });
                running.threads.push(thread.map_err(Error::system("start the presence thread"))?);
            }
            let thread = sys::spawn_without_signals("rfx-network", move || {
                monitor.run(&engine.workers, &engine.qp1)
            });
            running.threads.push(thread.map_err(Error::system("start the network thread"))?);
        }
        Ok(Self(Arc::new(running)))
    }

    /// A device whose background thread the caller plays. Its ACKs may wait for replies.
    #[cfg(test)]
    pub(crate) fn without_thread(engine: Engine) -> Self {
        engine.nic().let_acks_wait(true);
        Self(Arc::new(Running {
            engine: Arc::new(engine),
            threads: Vec::new(),
            capture: None,
            server: None,
        }))
    }

    /// The device's port, as it is now.
    pub fn port(&self) -> Port {
        Port::clone(&self.nic().port())
    }

    /// Has `handler` called with each event of the port, on any thread, in place of any other.
    ///
    /// It also gets the port as it is now. It runs outside the device's locks, but should not
    /// block. It must not own the device or anything made from it, which would keep it open for ever.
    pub fn on_event(&self, handler: impl Fn(&Port, PortEvent) + Send + Sync + 'static) {
        self.nic().network.set_handler(Arc::new(handler));
    }

    /// The link that carries the device's frames to other hosts, and why that one.
    pub fn link(&self) -> &LinkInUse {
        &self.nic().links().in_use
    }

    /// What the device has sent, received and dropped so far.
    pub fn counters(&self) -> Counters {
        if !self.nic().is_inherited() {
            self.workers().count_traffic();
        }
        self.nic().counters()
    }

    /// One of the counters. Unlike [`Self::counters`], this looks at no queue pair.
    #[doc(hidden)]
    pub fn bad_pkeys(&self) -> u64 {
        self.nic().stats.get(Stat::BadPkey)
    }

    /// Why [`Config::capture`] gets no more frames, if it has stopped: one line with the remedy.
    pub fn capture_stopped(&self) -> Option<&str> {
        self.0.capture.as_ref()?.stopped()
    }

    /// The time on the clock that stamps completions.
    pub fn clock(&self) -> Duration {
        Duration::from_nanos(self.nic().now().0)
    }

    /// Creates a protection domain.
    pub fn protection_domain(&self) -> ProtectionDomain {
        ProtectionDomain::new(self.clone())
    }

    /// Creates a queue with room for `capacity` completions. Arrivals take none of that room.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue, Error> {
        CompletionQueue::new(self.clone(), capacity)
    }

    /// Lets the ACK of a message wait for the program's reply, which in a fast exchange saves a
    /// frame each way. It waits a few milliseconds at most, and a commit's ACK never waits.
    ///
    /// The program must then drop the device or [`flush`](Self::flush) it before the process ends.
    /// Otherwise the sender of the last message can be told that it failed.
    pub fn defer_acks(&self, allowed: bool) {
        self.nic().let_acks_wait(allowed);
    }

    /// Sends every ACK that is still owed, and waits for flight records that are being written.
    pub fn flush(&self) {
        if !self.nic().is_inherited() {
            self.engine().flush();
        }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    #[inline]
    pub(crate) fn workers(&self) -> &Workers {
        &self.engine().workers
    }

    #[inline]
    pub(crate) fn nic(&self) -> &Nic {
        self.engine().nic()
    }

    pub(crate) fn with_cm<T>(&self, work: impl FnOnce(&mut Manager<Hop>, &mut CmEnv) -> T) -> T {
        self.engine().qp1.with(self.workers(), work)
    }

    /// For a thread that must not keep the device open.
    pub(crate) fn weak_engine(&self) -> Weak<Engine> {
        Arc::downgrade(&self.0.engine)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if threads.is_empty() {
            return;
        }
        if self.engine.nic().is_inherited() {
            // The threads are not in this process. Their share of the engine is never given up.
            return std::mem::forget((threads, self.server.take()));
        }
        if let Some(server) = self.server.take() {
            server.stop();
        }
        self.engine.flush();
        self.engine.qp1.hang_up(&self.engine.workers, &|| {});
        self.engine.nic().network.close();
        self.engine.nic().thread.stop();
        // The last handle can be dropped by a waker, on one of these threads.
        for thread in threads.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

pub(crate) fn engine_pair(wrap: fn(&mut Link)) -> Result<(Engine, Engine), Error> {
    engine_pair_with([&Config::default(); 2], wrap)
}

pub(crate) fn engine_pair_with(
    configs: [&Config; 2],
    wrap: impl Fn(&mut Link),
) -> Result<(Engine, Engine), Error> {
    let engine = |host: u8, mut link: Link| {
        wrap(&mut link);
        let (links, slot) = (LinkSet::memory(link, None)?, Arc::new(Slot::alone()));
        let config = configs[usize::from(host) - 1];
        Nic::new(config, Mandate::default(), memory_port(host)?, links, slot).map(Engine::new)
    };
    let (left, right) = MemoryLink::pair().map_err(Error::link)?;
    Ok((engine(1, left)?, engine(2, right)?))
}

/// The port of a device that is joined to another in memory.
pub(crate) fn memory_port(host: u8) -> Result<Port, Error> {
    let interface = Interface {
        name: "memory".into(),
        mac: [2, 0, 0, 0, 0, host],
        mtu: 9000,
        up: true,
        addresses: vec![Ipv4Addr::new(192, 0, 2, host).into()],
        ..Interface::default()
    };
    Port::new(&interface, MAX_FRAME)
}
