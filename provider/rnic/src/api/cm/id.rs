//! An ID: rdma_cm's counterpart of a socket. Here it gets its addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rfx_transport::cm::{Manager, Route};

use super::CmEnv;
use super::{Channel, Event, Info, Key, Options, PortSpace, Service, refusal, wrong_state};
use super::{Hop, Record, Stage};
use crate::port::gid_of;
use crate::{Address, Attributes, Device, Error, Port, State, sys};

/// The longest backlog, and the one for 0, as in Linux.
const MAX_BACKLOG: u32 = 1024;

/// Dropping it rejects or disconnects, and withdraws its events.
#[derive(Debug)]
pub struct Id {
    pub(super) device: Device,
    pub(super) key: Key,
}

impl Id {
    pub fn new(device: &Device, channel: &Channel, space: PortSpace, transport: Service) -> Self {
        let record = Record::new(channel.clone(), space, transport);
        let key = device.with_cm(|_, env| env.ids.add(record));
        Self { device: device.clone(), key }
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Manager<Hop>, &mut CmEnv) -> T) -> T {
        self.device.with_cm(work)
    }

    pub(super) fn with_record<T>(&self, work: impl FnOnce(&mut Record) -> T) -> T {
        self.with(|_, env| work(env.record(self.key)))
    }

    pub fn info(&self) -> Info {
        self.with_record(|record| record.info(&self.device.nic().port()))
    }

    pub fn change_options<T>(&self, change: impl FnOnce(&mut Options) -> T) -> T {
        self.with_record(|record| change(&mut record.options))
    }

    /// Marks its packets. On a VLAN that also chooses their priority.
    pub fn set_traffic_class(&self, traffic_class: u8) {
        let service_level = self.device.nic().port().service_level(traffic_class);
        self.change_options(|options| options.marks = Some((traffic_class, service_level)));
    }

    /// What takes its queue pair to `state`.
    pub fn attributes(&self, state: State) -> Result<Attributes, Error> {
        self.with_record(|record| record.attributes(state))
    }

    /// Sends its events to `channel`, those that are waiting too.
    pub fn migrate(&self, channel: &Channel) {
        self.with(|_, env| {
            let old = std::mem::replace(&mut env.record(self.key).channel, channel.clone());
            for notice in old.withdraw(|notice| notice.key == self.key) {
                env.tell(self.key, notice.event);
            }
        });
    }

    /// Takes an address of the port, a loopback address or a wildcard. Port 0 is any that is free.
    pub fn bind(&self, at: SocketAddr) -> Result<(), Error> {
        self.with(|_, env| env.bind(self.key, at))
    }

    pub fn listen(&self, backlog: u32) -> Result<(), Error> {
        self.with(|manager, env| {
            env.nic.links().wire.link.control().listen();
            if env.record(self.key).stage == Stage::Idle {
                env.bind(self.key, (Ipv4Addr::UNSPECIFIED, 0).into())?;
            }
            let record = env.record(self.key);
            record.expect(&[Stage::Bound])?;
            let local = record.local.ok_or_else(wrong_state)?;
            let (port, binding) =
                ((record.space, local.port()), record.binding(self.key, local, true));
            env.ids.ports.bind(&env.nic.slot, port, binding)?;
            env.record(self.key).stage = Stage::Listening;
            manager.listen(
                self.key,
                if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) },
            );
            Ok(())
        })
    }

    /// Takes a request out of this listener's backlog. Its events wait until it is migrated.
    pub fn adopt(&self, key: Key) -> Option<Self> {
        self.with(|manager, env| {
            env.record(self.key).waiting.take(&key)?;
            manager.take(env.record(key).exchange().ok()?);
            Some(Self { device: self.device.clone(), key })
        })
    }

    /// Finds the way to `peer`, from `source` unless it is bound already. An event follows.
    pub fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        mut peer: SocketAddr,
        timeout: Duration,
    ) -> Result<(), Error> {
        let (wildcard, loopback): (IpAddr, IpAddr) = match peer.ip().to_canonical() {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        peer.set_ip(if peer.ip().is_unspecified() { loopback } else { peer.ip().to_canonical() });
        let port = self.device.nic().port();
        let best = port.routed_gid_towards(gid_for(&port, peer.ip()));
        self.with(|_, env| {
            if env.record(self.key).stage == Stage::Idle {
                env.bind(self.key, source.unwrap_or((wildcard, 0).into()))?;
            }
            let record = env.record(self.key);
            record.expect(&[Stage::Bound])?;
            let local = record.local.ok_or_else(wrong_state)?.ip();
            if local.is_ipv4() != peer.is_ipv4() && !local.is_unspecified() {
                return Err(Error::invalid(format!("{local} cannot reach {}", peer.ip())));
            }
            (record.stage, record.peer) = (Stage::Resolving, Some(peer));
            match route_towards(&port, local, peer.ip(), best) {
                Ok(route) => self.find_next_hop(env, route, timeout),
                Err(error) => env.resolved(self.key, peer, Err(error)),
            }
            Ok(())
        })
    }

    /// The kernel can take seconds over a neighbour, so a thread of its own waits for that.
    fn find_next_hop(&self, env: &mut CmEnv, mut route: Route<Hop>, timeout: Duration) {
        let (key, peer) = (self.key, env.record(self.key).peer.expect("it is resolving"));
        let at_hand = route.peer.is_multicast() || env.nic.port().index_of(route.peer).is_some();
        let allowed = env.nic.network.refuse_unless_allowed(route.peer);
        if allowed.is_err() || at_hand || !env.nic.network.is_on_ethernet() {
            return env.resolved(key, peer, allowed.map(|()| route));
        }
        let port = env.nic.port();
        let message = format!("timed out finding the way to {}", route.peer);
        env.set_alarm(key, timeout, Event::AddressError { errno: libc::ETIMEDOUT, message });

        let engine = self.device.weak_engine();
        let spawned = sys::spawn_without_signals("rfx-resolve", move || {
            let found =
                port.ethernet.next_hop(route.local, route.peer).map_err(Error::link).map(|mac| {
                    route.via.mac = mac;
                    route
                });
            if let Some(engine) = engine.upgrade() {
                engine.qp1.with(&engine.workers, |_, env| env.resolved(key, peer, found));
            }
        });
        if let Err(error) = spawned {
            env.resolved(key, peer, Err(Error::system("start a thread")(error)));
        }
    }

    /// On Ethernet there is nothing left to find. An event follows.
    pub fn resolve_route(&self) -> Result<(), Error> {
        self.with(|_, env| {
            env.record(self.key).expect(&[Stage::Resolved])?;
            env.record(self.key).stage = Stage::Routed;
            env.tell(self.key, Event::RouteResolved);
            Ok(())
        })
    }

    /// Gives the address of a group, in an event with `tag`. Attaching a queue pair subscribes.
    pub fn join(&self, group: IpAddr, tag: u32) -> Result<(), Error> {
        let group = group.to_canonical();
        if !group.is_multicast() {
            return Err(Error::invalid(format!("{group} is not a multicast address")));
        }
        let port = self.device.nic().port();
        let best = port.routed_gid_towards(gid_of(group));
        self.with(|_, env| {
            let record = env.record(self.key);
            record.expect(&[Stage::Bound, Stage::Resolved])?;
            let local = record.local.filter(|_| record.transport == Service::Ud);
            let route = route_towards(&port, local.ok_or_else(wrong_state)?.ip(), group, best)?;
            let (traffic_class, service_level) = record.options.marks.unwrap_or_default();
            let address = Address { traffic_class, service_level, ..route.via.address };
            env.tell(self.key, Event::Joined { tag, address });
            Ok(())
        })
    }

    /// Withdraws the event of a join, if it still waits.
    pub fn leave(&self, left: u32) {
        self.with_record(|record| {
            record.channel.withdraw(|notice| {
                notice.key == self.key
                    && matches!(notice.event, Event::Joined { tag, .. } if tag == left)
            })
        });
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.device.nic().is_inherited() {
            self.with(|manager, env| env.remove(manager, self.key));
        }
    }
}

impl CmEnv<'_> {
    fn bind(&mut self, key: Key, mut at: SocketAddr) -> Result<(), Error> {
        let (port, ip) = (self.nic.port(), at.ip().to_canonical());
        port.refuse_if_removed()?;
        if !(ip.is_unspecified() || ip.is_loopback() || port.index_of(ip).is_some()) {
            let why = format!("{ip} is not an address of {:?}", port.interface);
            return Err(refusal(libc::EADDRNOTAVAIL, why));
        }
        at.set_ip(ip);
        let record = self.record(key);
        record.expect(&[Stage::Idle])?;
        let (name, binding) = ((record.space, at.port()), record.binding(key, at, false));
        at.set_port(self.ids.ports.bind(&self.nic.slot, name, binding)?);
        let record = self.record(key);
        (record.stage, record.local) = (Stage::Bound, Some(at));
        Ok(())
    }

    /// Ends a resolution, unless its ID is gone or has stopped waiting for it.
    fn resolved(&mut self, key: Key, peer: SocketAddr, found: Result<Route<Hop>, Error>) {
        let Some(record) = self.ids.records.get_mut(&key) else { return };
        if (record.stage, record.peer) != (Stage::Resolving, Some(peer)) {
            return;
        }
        let event = match found {
            Ok(route) => {
                if let Some(local) = record.local.as_mut().filter(|at| at.ip().is_unspecified()) {
                    local.set_ip(if peer.ip().is_loopback() { peer.ip() } else { route.local });
                }
                (record.stage, record.route) = (Stage::Resolved, Some(route));
                Event::AddressResolved
            }
            Err(error) => {
                record.stage = Stage::Bound;
                Event::AddressError { errno: error.errno(), message: error.to_string() }
            }
        };
        self.take_alarm(key);
        self.tell(key, event);
    }
}

/// No frame can carry a loopback address, so one of the port's own stands in for it.
fn gid_for(port: &Port, peer: IpAddr) -> Ipv6Addr {
    if peer.is_loopback() { port.preferred_gid() } else { gid_of(peer) }
}

/// Chooses the GIDs for two addresses: ours is `best`, unless `local` names one. The next hop is
/// still to be found.
fn route_towards(
    port: &Port,
    local: IpAddr,
    peer: IpAddr,
    best: Option<u8>,
) -> Result<Route<Hop>, Error> {
    let gid = gid_for(port, peer);
    let index = match port.index_of(local) {
        _ if peer.is_loopback() => best,
        Some(index) if local.is_ipv4() == peer.is_ipv4() => Some(index),
        _ if local.is_loopback() => port.index_of(peer),
        _ => best.or((peer.is_ipv6() && peer.is_multicast()).then_some(0)),
    };
    let Some(index) = index else {
        let why = format!("{:?} has no way from {local} to {peer}", port.interface);
        return Err(refusal(libc::ENETUNREACH, why));
    };
    let service_level = port.service_level(0);
    let via = Hop {
        from_roce_port: false,
        address: Address { hop_limit: 64, service_level, ..Address::new(gid, index) },
        mac: port.mac,
    };
    let local = port.gids[usize::from(index)].to_canonical();
    Ok(Route { local, peer: gid.to_canonical(), via })
}
