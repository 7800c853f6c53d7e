//! Finds the MAC address that frames for a destination go to.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::interface::embedded_mac;
use crate::netlink::{Netlink, Route};
use crate::{Error, Interface, Private};

/// As long as the kernel itself tries: three solicitations, a second apart.
const PATIENCE: Duration = Duration::from_secs(3);
const SOLICIT_EVERY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
const DISCARD_PORT: u16 = 9;

/// How far a search for a neighbour goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Reads the kernel's neighbour table, and no more.
    Look,
    /// Also has the kernel start to resolve or to confirm the neighbour.
    Ask,
    /// Also waits for the answer, for up to three seconds.
    Wait,
}

/// The first step towards a destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FirstHop {
    /// A gateway, or the destination itself.
    pub neighbour: IpAddr,
    pub mac: Option<[u8; 6]>,
    /// The route's own MTU, if it has one.
    pub mtu: Option<u32>,
}

impl Interface {
    /// The destination MAC for packets from `source` to `destination`. It waits for a neighbour.
    pub fn next_hop(&self, source: IpAddr, destination: IpAddr) -> Result<[u8; 6], Error> {
        let hop = self.first_hop(source, destination, Effort::Wait)?;
        Ok(hop.mac.expect("a wait ends with a MAC or an error"))
    }

    /// The first hop from `source` to `destination`, by the kernel's routes and neighbours. IPv4
    /// addresses may be mapped. Needs no privilege.
    pub fn first_hop(
        &self,
        source: IpAddr,
        destination: IpAddr,
        effort: Effort,
    ) -> Result<FirstHop, Error> {
        let (source, destination) = (source.to_canonical(), destination.to_canonical());
        let no_route =
            || Error::NoRoute { interface: self.name.clone(), from: source, destination };
        if source.is_ipv4() != destination.is_ipv4() || destination.is_unspecified() {
            return Err(no_route());
        }
        let direct = |mac| FirstHop { neighbour: destination, mac: Some(mac), mtu: None };
        if self.gid_addresses().any(|own| own == destination) {
            return Ok(direct(self.mac));
        }
        if destination.is_multicast() {
            return Ok(direct(multicast_mac(destination)));
        }

        let failed = Error::system("read the kernel's routes and neighbours");
        let netlink = Netlink::open().map_err(failed)?;
        let route = self.route(&netlink, source, destination).map_err(failed)?;
        let Route { gateway, mtu, .. } = route.ok_or_else(no_route)?;
        let neighbour = gateway.unwrap_or(destination);
        if self.is_layer_3 {
            return Ok(FirstHop { neighbour, mac: Some(self.mac), mtu });
        }
        match self.resolve(&netlink, neighbour, effort).map_err(failed)? {
            None if effort == Effort::Wait => {
                Err(Error::NoAnswer { interface: self.name.clone(), neighbour })
            }
            mac => Ok(FirstHop { neighbour, mac, mtu }),
        }
    }

    /// The address from which the kernel would send to `destination` on this interface.
    pub fn source_towards(&self, destination: IpAddr) -> Option<IpAddr> {
        Netlink::open().ok()?.route(self.index, None, destination.to_canonical()).ok()??.source
    }

    fn route(
        &self,
        netlink: &Netlink,
        source: IpAddr,
        destination: IpAddr,
    ) -> io::Result<Option<Route>> {
        if matches!(destination, IpAddr::V6(address) if address.is_unicast_link_local()) {
            return Ok(Some(Route::default()));
        }
        let mut route = netlink.route(self.index, Some(source), destination)?;
        if route.is_none() && destination.is_ipv6() {
            // Given a source, IPv6 takes the interface as a mere hint.
            route = netlink.route(self.index, None, destination)?;
        }
        Ok(route)
    }

    fn resolve(
        &self,
        netlink: &Netlink,
        address: IpAddr,
        effort: Effort,
    ) -> io::Result<Option<[u8; 6]>> {
        if let Some(known) = netlink.neighbour(self.index, address)? {
            // Our frames bypass the kernel, which would otherwise never check the entry again.
            if known.stale && effort != Effort::Look {
                self.solicit(netlink, address);
            }
            return Ok(Some(known.mac));
        }
        // A peer's GID 0 comes from its MAC. Its kernel may have picked another link-local address
        // or none, and then ignores solicitations for this one.
        if let IpAddr::V6(address) = address
            && let Some(mac) = embedded_mac(address)
        {
            return Ok(Some(mac));
        }

        if effort == Effort::Look {
            return Ok(None);
        }
        self.solicit(netlink, address);

        let start = Instant::now();
        let mut next_solicitation = SOLICIT_EVERY;
        let mut pause = FIRST_PAUSE;
        while effort == Effort::Wait && start.elapsed() < PATIENCE {
            if start.elapsed() >= next_solicitation {
                self.solicit(netlink, address);
                next_solicitation += SOLICIT_EVERY;
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
            if let Some(known) = netlink.neighbour(self.index, address)? {
                return Ok(Some(known.mac));
            }
        }
        Ok(None)
    }

    /// Makes the kernel resolve `address`. A datagram takes no privilege, but a firewall may stop
    /// it. If both ways fail, the neighbour is reported as silent.
    fn solicit(&self, netlink: &Netlink, address: IpAddr) {
        let _ = self.send_discard(address).or_else(|_| netlink.use_neighbour(self.index, address));
    }

    fn send_discard(&self, address: IpAddr) -> io::Result<()> {
        let target = SocketAddr::new(address, DISCARD_PORT);
        let domain = Domain::for_address(target);
        let socket = Private::open(|| Socket::new(domain, Type::DGRAM.nonblocking(), None))?;
        socket.bind_device(Some(self.name.as_bytes()))?;
        socket.send_to(&[], &target.into()).map(drop)
    }
}

/// RFC 1112, section 6.4, and RFC 2464, section 7.
fn multicast_mac(group: IpAddr) -> [u8; 6] {
    match group {
        IpAddr::V4(group) => {
            let [_, b, c, d] = group.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
