//! An open device, and the life of its background thread.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rfx_link::{Interface, Link, Links, MAX_FRAME, MemoryLink, Slot, XdpUse};

use crate::engine::{Engine, Lanes, Network, background};
use crate::{
    CompletionQueue, Config, Counters, Error, LinkChoice, LinkInUse, Port, ProtectionDomain, sys,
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
    thread: Option<JoinHandle<()>>,
}

impl Device {
    /// Opens a device in the calling thread's network namespace, and starts taking the
    /// interface's RoCEv2 frames. Connect its queue pairs from that same namespace.
    pub fn open(config: &Config) -> Result<Self, Error> {
        let interface = Interface::find(config.interface.as_deref()).map_err(Error::link)?;
        let xdp = match config.link {
            LinkChoice::Auto => XdpUse::Preferred,
            LinkChoice::Xdp => XdpUse::Required,
            LinkChoice::Packet => XdpUse::Never,
        };
        let links = Links::open(&interface, xdp).map_err(Error::link)?;
        let port = Port::new(&interface, links.max_frame)?;
        let (slot, network) = (links.slot.clone(), Network::Ethernet(interface));
        Self::start(Engine::new(config, port, network, Lanes::ethernet(links), slot)?)
    }

    /// Two devices that are joined in memory, for tests. They need no interface or privilege.
    pub fn pair() -> Result<(Self, Self), Error> {
        let (left, right) = engine_pair(|link| Box::new(link))?;
        Ok((Self::start(left)?, Self::start(right)?))
    }

    fn start(engine: Engine) -> Result<Self, Error> {
        let engine = Arc::new(engine);
        let shared = engine.clone();
        let thread = sys::spawn_without_signals("rfx", move || background::run(&shared))
            .map_err(Error::system("start the background thread"))?;
        Ok(Self(Arc::new(Running { engine, thread: Some(thread) })))
    }

    /// A device whose background thread the caller plays.
    #[cfg(test)]
    pub(crate) fn without_thread(engine: Engine) -> Self {
        Self(Arc::new(Running { engine: Arc::new(engine), thread: None }))
    }

    /// The device's port, as it was when the device was opened.
    pub fn port(&self) -> &Port {
        &self.engine().port
    }

    /// The link that carries the device's frames to other hosts, and why that one.
    pub fn link(&self) -> &LinkInUse {
        &self.engine().lanes.in_use
    }

    /// What the device has sent, received and dropped so far.
    pub fn counters(&self) -> Counters {
        self.engine().counters()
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

    /// Sends every ACK that is still owed. Call it before an exit that runs no destructors.
    ///
    /// In a fast exchange of SENDs and replies, an ACK that carries no verdict can wait up to a
    /// millisecond for the reply to go first. A commit's ACK never waits.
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
        let Some(thread) = self.thread.take() else { return };
        if self.engine.is_inherited() {
            // The thread is not in this process. Its share of the engine is never given up.
            return std::mem::forget(thread);
        }
        self.engine.flush_all();
        self.engine.agenda.stop();
        // The last handle can be dropped by a waker, on the background thread itself.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

pub(crate) fn engine_pair(
    wrap: fn(MemoryLink) -> Box<dyn Link>,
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
        Engine::new(&Config::default(), port, Network::Memory, lanes, slot)
    };
    let (left, right) = MemoryLink::pair().map_err(Error::link)?;
    Ok((engine(1, left)?, engine(2, right)?))
}
