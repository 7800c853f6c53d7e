//! An open device, and the life of its threads.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rfx_link::{Capture, Changes, Interface, Link, Links, MAX_FRAME, MemoryLink, Slot, XdpUse};

use crate::config::Mandate;
use crate::engine::{Engine, Lanes, background};
use crate::network::Monitor;
use crate::stat::Server;
use crate::{
    CompletionQueue, Config, Counters, Error, Features, LinkChoice, LinkInUse, Port, PortEvent,
    ProtectionDomain, sys,
};

/// A software RNIC on one Ethernet interface.
///
/// Clones share the device. It closes when they and all that was made from them are dropped.
///
/// Up to 128 devices, in any processes, can share an interface. A forked child can drop what it
/// inherits and open its own; other use is refused with [`Error::Inherited`], or panics.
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
        let xdp = match config.link {
            LinkChoice::Auto => XdpUse::Preferred,
            LinkChoice::Xdp => XdpUse::Required,
            LinkChoice::Packet => XdpUse::Never,
        };
        let limit = config.capture_limit.unwrap_or(Capture::DEFAULT_LIMIT);
        let capture = config.capture.as_ref().map(|path| Capture::open(path, limit));
        let capture = capture.transpose().map_err(Error::link)?;
        let mut links = Links::open(&interface, xdp).map_err(Error::link)?;
        if let Some(capture) = &capture {
            capture.tap(&mut links);
        }
        let port = Port::new(&interface, links.max_frame)?;
        let (slot, monitor) = (links.slot.clone(), Monitor::new(changes, &interface));
        let mut engine = Engine::new(config, port, Lanes::ethernet(links), slot)?;
        engine.mandate = mandate;
        Self::start_with(engine, capture, Some(monitor))
    }

    /// Two devices that are joined in memory, for tests. They need no interface or privilege.
    pub fn pair() -> Result<(Self, Self), Error> {
        let (left, right) = engine_pair(|link| Box::new(link))?;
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
            let thread = sys::spawn_without_signals("rfx-network", move || monitor.run(&engine));
            running.threads.push(thread.map_err(Error::system("start the network thread"))?);
        }
        Ok(Self(Arc::new(running)))
    }

    /// A device whose background thread the caller plays. Its ACKs may wait for replies.
    #[cfg(test)]
    pub(crate) fn without_thread(engine: Engine) -> Self {
        engine.owed_acks.let_wait(true);
        Self(Arc::new(Running {
            engine: Arc::new(engine),
            threads: Vec::new(),
            capture: None,
            server: None,
        }))
    }

    /// The device's port, as it is now.
    pub fn port(&self) -> Port {
        Port::clone(&self.engine().port())
    }

    /// Has `handler` called with each event of the port, on any thread, in place of any other.
    ///
    /// It also gets the port as it is now. It runs outside the device's locks, but should not
    /// block. It must not own the device or anything made from it, which would keep it open for ever.
    pub fn on_event(&self, handler: impl Fn(&Port, PortEvent) + Send + Sync + 'static) {
        self.engine().network.set_handler(Arc::new(handler));
    }

    /// The link that carries the device's frames to other hosts, and why that one.
    pub fn link(&self) -> &LinkInUse {
        &self.engine().lanes.in_use
    }

    /// What the device has sent, received and dropped so far.
    pub fn counters(&self) -> Counters {
        self.engine().counters()
    }

    /// Why [`Config::capture`] gets no more frames, if it has stopped: one line with the remedy.
    pub fn capture_stopped(&self) -> Option<&str> {
        self.0.capture.as_ref()?.stopped()
    }

    /// The time on the clock that stamps completions.
    pub fn clock(&self) -> Duration {
        Duration::from_nanos(self.engine().now().0)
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
        self.engine().owed_acks.let_wait(allowed);
    }

    /// Sends every ACK that is still owed, and waits for flight records that are being written.
    pub fn flush(&self) {
        if !self.engine().is_inherited() {
            self.engine().flush_all();
        }
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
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
        if self.engine.is_inherited() {
            // The threads are not in this process. Their share of the engine is never given up.
            return std::mem::forget((threads, self.server.take()));
        }
        if let Some(server) = self.server.take() {
            server.stop();
        }
        self.engine.flush_all();
        self.engine.network.close();
        self.engine.agenda.stop();
        // The last handle can be dropped by a waker, on one of these threads.
        for thread in threads.into_iter().filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

pub(crate) fn engine_pair(
    wrap: fn(MemoryLink) -> Box<dyn Link>,
) -> Result<(Engine, Engine), Error> {
    // A hello's timer would stand in for the wake-ups that the loom tests look for.
    let extensions = if cfg!(loom) { Features::empty() } else { Features::default() };
    engine_pair_with([&Config { extensions, ..Config::default() }; 2], wrap)
}

pub(crate) fn engine_pair_with(
    configs: [&Config; 2],
    wrap: impl Fn(MemoryLink) -> Box<dyn Link>,
) -> Result<(Engine, Engine), Error> {
    let engine = |host: u8, link: MemoryLink| {
        let interface = Interface {
            name: "memory".into(),
            mac: [2, 0, 0, 0, 0, host],
            mtu: 9000,
            up: true,
            addresses: vec![Ipv4Addr::new(192, 0, 2, host).into()],
            ..Interface::default()
        };
        let port = Port::new(&interface, MAX_FRAME)?;
        let (lanes, slot) = (Lanes::memory(wrap(link).into())?, Arc::new(Slot::alone()));
        Engine::new(configs[usize::from(host) - 1], port, lanes, slot)
    };
    let (left, right) = MemoryLink::pair().map_err(Error::link)?;
    Ok((engine(1, left)?, engine(2, right)?))
}
