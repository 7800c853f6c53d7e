//! All that is known about one ID, and what that means for its queue pair.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr};

use rfx_transport::Time;
use rfx_transport::cm::{Route, Terms};
use rfx_wire::cm::{PortSpace, Req};
use rfx_wire::{Psn, Qpn, Service};

use super::ports::{Binding, PortName};
use super::{Channel, Event, Key, QKEY, wrong_state};
use crate::port::gid_of;
use crate::{Access, Address, Attributes, Error, Mtu, Port, State, sys};

/// The way to a peer. With its next hop known, sending never has to wait.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Hop {
    pub address: Address,
    pub mac: [u8; 6],
    /// Datagrams go from UDP port 4791, so that a stateful firewall takes them for answers.
    pub from_roce_port: bool,
}

/// Sharing and `v6_only` count from the next bind or listen.
#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    /// The traffic class, and the service level that goes with it.
    pub marks: Option<(u8, u8)>,
    pub reuse_address: bool,
    pub v6_only: bool,
    pub ack_timeout: Option<u8>,
}

/// How far an ID has come.
#[derive(Debug, Clone, Copy)]
pub struct Info {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    /// Known once it is bound to an address of the port, or its peer is resolved.
    pub local_gid: Option<Ipv6Addr>,
    pub address: Option<Address>,
    /// The path MTU and the ACK timeout, once there is a route.
    pub path: Option<(Mtu, u8)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Idle,
    Bound,
    Listening,
    Resolving,
    Resolved,
    Routed,
    /// It has an exchange with this communication ID, which it began.
    Active(u32),
    Passive(u32),
}

#[derive(Debug)]
pub(crate) struct Record {
    pub channel: Channel,
    pub space: PortSpace,
    pub transport: Service,
    pub options: Options,
    pub stage: Stage,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub route: Option<Route<Hop>>,
    /// The REQ that it sent or got.
    pub req: Option<Box<Req>>,
    pub terms: Option<Terms>,
    /// Its queue pair, once that has been named, and the first PSN that it expects.
    pub qpn: Qpn,
    pub psn: Psn,
    /// It keeps its listener's port claimed.
    pub pins_port: bool,
    /// An event that happens then, unless it is called off.
    pub alarm: Option<(Time, Event)>,
    /// A listener's requests that the program has not adopted.
    pub waiting: BTreeSet<Key>,
}

impl Record {
    pub fn new(channel: Channel, space: PortSpace, transport: Service) -> Self {
        Self {
            channel,
            space,
            transport,
            options: Options::default(),
            stage: Stage::Idle,
            local: None,
            peer: None,
            route: None,
            req: None,
            terms: None,
            qpn: Qpn::default(),
            psn: Psn::new(sys::random()),
            pins_port: false,
            alarm: None,
            waiting: BTreeSet::new(),
        }
    }

    pub fn expect(&self, stages: &[Stage]) -> Result<(), Error> {
        if stages.contains(&self.stage) { Ok(()) } else { Err(wrong_state()) }
    }

    pub fn exchange(&self) -> Result<u32, Error> {
        match self.stage {
            Stage::Active(id) | Stage::Passive(id) => Ok(id),
            _ => Err(wrong_state()),
        }
    }

    pub fn port(&self) -> Option<PortName> {
        self.local.map(|local| (self.space, local.port()))
    }

    pub fn binding(&self, key: Key, at: SocketAddr, listening: bool) -> Binding {
        let Options { v6_only, reuse_address: reuse, .. } = self.options;
        Binding { key, address: at.ip(), v6_only, reuse, listening }
    }

    pub fn address(&self) -> Option<Address> {
        Some(self.marked_route()?.via.address)
    }

    /// Its route, with the traffic class that the program has set.
    pub fn marked_route(&self) -> Option<Route<Hop>> {
        let mut route = self.route?;
        if let Some(marks) = self.options.marks {
            (route.via.address.traffic_class, route.via.address.service_level) = marks;
        }
        Some(route)
    }

    pub fn ack_timeout(&self) -> u8 {
        /// 537 ms, as Linux asks for.
        const USUAL: u8 = 17;
        self.options.ack_timeout.or(self.terms.map(|terms| terms.timeout)).unwrap_or(USUAL)
    }

    pub fn info(&self, port: &Port) -> Info {
        let routed = matches!(self.stage, Stage::Routed | Stage::Active(_) | Stage::Passive(_));
        let mtu = self.terms.map_or(port.active_mtu, |terms| terms.mtu);
        let path = routed.then(|| (mtu, self.ack_timeout()));
        let source = self.route.map(|route| route.local).or(self.local.map(|local| local.ip()));
        let local_gid = source.filter(|&ip| port.index_of(ip).is_some()).map(gid_of);
        Info { local: self.local, peer: self.peer, local_gid, address: self.address(), path }
    }

    /// What takes its queue pair to `state`.
    pub fn attributes(&self, state: State) -> Result<Attributes, Error> {
        let mut set = Attributes { state: Some(state), ..Attributes::default() };
        if state == State::Init || self.transport == Service::Ud {
            (set.pkey_index, set.port) = (Some(0), Some(1));
            set.qkey = (self.transport == Service::Ud).then_some(QKEY);
            set.access = (self.transport != Service::Ud).then(|| self.access());
            return Ok(set);
        }
        let terms = self.terms.ok_or_else(wrong_state)?;
        // XRC runs one way, from the side that connects.
        let active = matches!(self.stage, Stage::Active(_));
        let requests = self.transport == Service::Rc || self.transport == Service::Xrc && active;
        let responds = self.transport == Service::Rc || self.transport == Service::Xrc && !active;
        match state {
            State::Rtr => {
                (set.address, set.path_mtu) = (self.address(), Some(terms.mtu));
                (set.dest_qpn, set.rq_psn) = (Some(terms.dest_qp.get()), Some(terms.rq_psn.get()));
                set.max_dest_rd_atomic = responds.then_some(terms.max_dest_rd_atomic);
                // The longest, as in Linux: programs that allow few RNR retries rely on it.
                set.min_rnr_timer = responds.then_some(0);
            }
            State::Rts => {
                set.sq_psn = Some(terms.sq_psn.get());
                set.timeout = (requests || responds).then(|| self.ack_timeout());
                set.retry_cnt = requests.then_some(terms.retry_cnt);
                set.rnr_retry = requests.then_some(terms.rnr_retry);
                set.max_rd_atomic = requests.then_some(terms.max_rd_atomic);
            }
            _ => return Err(Error::invalid(format!("no attributes lead to {state:?}"))),
        }
        Ok(set)
    }

    fn access(&self) -> Access {
        match self.terms {
            None => Access::empty(),
            Some(terms) if terms.max_dest_rd_atomic == 0 => Access::REMOTE_WRITE,
            Some(_) => {
                Access::REMOTE_WRITE
                    | Access::REMOTE_READ
                    | Access::REMOTE_ATOMIC
                    | Access::REMOTE_FLUSH
            }
        }
    }
}
