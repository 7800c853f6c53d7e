//! Connecting two queue pairs with settings that suit most programs.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::limits::MAX_RD_ATOMIC;
use crate::port::gid_of;
use crate::{Access, Address, Attributes, Error, Mtu, QueuePair, State};

/// What a peer must know in order to connect. Send it by any means: it prints as one word, and
/// parses back.
///
/// ```
/// # use rfx_rnic::*;
/// let endpoint: Endpoint = "192.0.2.1/00002a/000007/1024".parse()?;
/// assert_eq!((endpoint.qpn, endpoint.mtu), (42, Mtu::B1024));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The port's address. An IPv4 address is mapped.
    pub gid: Ipv6Addr,
    /// The queue pair's number.
    pub qpn: u32,
    /// The PSN of its first request.
    pub psn: u32,
    /// The largest path MTU that it can use.
    pub mtu: Mtu,
}

impl Endpoint {
    /// Describes a queue pair of any RoCEv2 device.
    pub fn new(gid: Ipv6Addr, qpn: u32, psn: u32, mtu: Mtu) -> Self {
        Self { gid, qpn, psn, mtu }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gid, qpn, psn, mtu } = self;
        write!(f, "{}/{qpn:06x}/{psn:06x}/{}", gid.to_canonical(), mtu.bytes())
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    /// Fields after the fourth are ignored: later releases may add some.
    fn from_str(text: &str) -> Result<Self, Error> {
        let mut fields = text.trim().split('/');
        let mut parse = || {
            let gid = gid_of(fields.next()?.parse().ok()?);
            let mut u24 = || u32::from_str_radix(fields.next()?, 16).ok().filter(|n| n >> 24 == 0);
            let (qpn, psn) = (u24()?, u24()?);
            let bytes: u32 = fields.next()?.parse().ok()?;
            Some(Self { gid, qpn, psn, mtu: Mtu::ALL.into_iter().find(|m| m.bytes() == bytes)? })
        };
        parse().ok_or_else(|| Error::invalid(format!("{text:?} is not ADDRESS/QPN/PSN/MTU")))
    }
}

impl QueuePair {
    /// This queue pair, for the peer's [`connect`](Self::connect). A reset makes it out of date.
    pub fn endpoint(&self) -> Endpoint {
        let port = self.device.port();
        Endpoint::new(port.preferred_gid(), self.qpn(), self.first_psn(), port.active_mtu)
    }

    /// Takes the queue pair from reset or init to ready to send.
    ///
    /// It accepts every remote operation that a region allows, gives up on a silent peer after
    /// about two seconds, and waits for ever for the peer to post a receive. For other settings,
    /// use [`modify`](Self::modify).
    pub fn connect(&self, peer: &Endpoint) -> Result<(), Error> {
        let port = self.device.port();
        // Not the route's choice: the peer accepts only the address in our endpoint.
        let source = port.gid_towards(peer.gid).ok_or_else(|| {
            let (interface, peer) = (&port.interface, peer.gid.to_canonical());
            Error::invalid(format!("{interface:?} has no address that can reach {peer}"))
        })?;
        if self.state() == State::Reset {
            self.init()?;
        }
        self.modify(
            &Attributes {
                state: Some(State::Rtr),
                address: Some(Address::new(peer.gid, source)),
                path_mtu: Some(peer.mtu.min(port.active_mtu)),
                dest_qpn: Some(peer.qpn),
                rq_psn: Some(peer.psn),
                max_dest_rd_atomic: Some(MAX_RD_ATOMIC),
                min_rnr_timer: Some(12),
                ..Attributes::default()
            }
            .suited_to(self.kind()),
        )?;
        self.modify(
            &Attributes {
                state: Some(State::Rts),
                sq_psn: Some(self.first_psn()),
                // As many as any common responder takes.
                max_rd_atomic: Some(16),
                timeout: Some(16),
                retry_cnt: Some(7),
                rnr_retry: Some(7),
                ..Attributes::default()
            }
            .suited_to(self.kind()),
        )
    }

    /// Takes a UD queue pair from reset to ready to send. It receives datagrams that carry `qkey`.
    pub fn activate(&self, qkey: u32) -> Result<(), Error> {
        let to = |state| Attributes { state: Some(state), ..Attributes::default() };
        let (pkey_index, port, qkey) = (Some(0), Some(1), Some(qkey));
        self.modify(&Attributes { pkey_index, port, qkey, ..to(State::Init) })?;
        self.modify(&to(State::Rtr))?;
        self.modify(&Attributes { sq_psn: Some(self.first_psn()), ..to(State::Rts) })
    }

    /// Takes the queue pair from reset to init, so that receives can be posted before it connects.
    pub fn init(&self) -> Result<(), Error> {
        self.modify(&Attributes {
            state: Some(State::Init),
            access: Some(Access::all() - Access::LOCAL_WRITE - Access::BIND),
            pkey_index: Some(0),
            port: Some(1),
            ..Attributes::default()
        })
    }
}
