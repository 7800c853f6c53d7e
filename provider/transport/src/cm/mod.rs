//! The communication manager: connecting, disconnecting and finding datagram services over QP1.
//!
//! A [`Manager`] is handed datagrams, the time and a [`Host`]. After any call, the caller reads
//! [`Manager::deadline`] again. Each exchange with a peer goes by its local communication ID, from
//! the call or the event that starts it until the caller releases it.

mod exchange;
mod manager;
mod terms;
mod watch;

use std::net::{IpAddr, SocketAddr};

use rfx_wire::cm::{Datagram, Rej, Req, SidrRep};
use rfx_wire::{KeepAlive, Mtu, Psn, Qpn, Service};

pub use self::exchange::{CM_RETRIES, CM_TIMEOUT};
pub use self::manager::{MAX_LINGERING, Manager};
pub use self::terms::Terms;

/// The two ends of an exchange, and whatever else the host needs in order to send.
#[derive(Debug, Clone, Copy)]
pub struct Route<V> {
    pub local: IpAddr,
    pub peer: IpAddr,
    pub via: V,
}

/// What has happened to an exchange.
#[derive(Debug, Clone, Copy)]
pub enum Event<'a, V> {
    /// A REQ or SIDR REQ has started it. It holds a place in the backlog until it is taken.
    Requested {
        listener: u64,
        route: Route<V>,
        datagram: &'a Datagram,
    },
    /// A REP has arrived. Ready the queue pair, then confirm.
    Replied(&'a Datagram),
    /// The peer that we accepted is ready.
    Established,
    Rejected(&'a Rej),
    /// The peer refused the path MTU, so this exchange is released and `successor` asks for less.
    /// It has a new ID so that a repeated refusal cannot be taken for the answer to `req`.
    Retried {
        successor: u32,
        req: &'a Req,
    },
    /// The peer never answered.
    TimedOut,
    /// If the peer began this, it is answered by a disconnect of our own, or by a release.
    Disconnected,
    /// The connection's packets have left the network, so its queue pair can be used again.
    TimeWaitOver,
    Answered(&'a SidrRep),
}

/// Who a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressee {
    /// One that was given to [`Manager::listen`], and the transport that it serves.
    Listener(u64, Service),
    Nobody,
    /// Another manager that shares our address will answer, or this one when it is asked again.
    Elsewhere,
}

/// What a peer's kernel last told of the peer's process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    /// It has not answered, or not yet.
    Unknown,
    Running,
    /// The process exists, and has yet to show that it runs.
    Slow,
    Stopped,
    /// The process has ended, unless a firewall has answered in the kernel's stead.
    Absent,
}

/// What the manager needs of the device.
pub trait Host<V> {
    fn send(&mut self, route: &Route<V>, datagram: &Datagram);

    /// Sends a datagram that may have been lost, for which it may try another way.
    fn repeat(&mut self, route: &Route<V>, datagram: &Datagram) {
        self.send(route, datagram);
    }

    fn send_keep_alive(&mut self, route: &Route<V>, keep_alive: KeepAlive);

    /// What is known of the process that has this presence port and communication ID. A call may
    /// start an inquiry, whose result a later one gets.
    fn presence(&mut self, process: SocketAddr, id: u32) -> Presence;

    fn raise(&mut self, id: u32, event: Event<V>);

    /// A communication ID that a peer cannot guess. It is asked again if that one is 0 or taken.
    fn fresh_id(&mut self) -> u32;

    /// Whether no other manager could know `id`, so that this one should say that it is unknown.
    fn answers_for(&mut self, id: u32) -> bool;

    /// Who listens for a request with this service ID and private data.
    fn addressee(&mut self, route: &Route<V>, service: u64, private: &[u8]) -> Addressee;

    /// The largest path MTU that the port can carry.
    fn mtu(&self) -> Mtu;

    /// Whether queue pair `qpn`, which expected `first`, has received a request.
    fn has_received(&mut self, qpn: Qpn, first: Psn) -> bool;
}

/// The call does not suit the exchange's state, as when the peer has given up meanwhile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the connection is not in a state for that, or its peer has given up")]
pub struct WrongState;
