//! Asks the kernel about the calling thread's network namespace.
//!
//! `/sys/class/net` would show the namespace of whoever mounted it instead.

mod reply;

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    DecodeError, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, Parseable,
};
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteHeader, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

pub use self::reply::{Device, Neighbour, Route};
use self::reply::{parse_device, resolved_neighbour, unicast_route, usable_address};
use crate::Private;

#[derive(Debug)]
pub struct Netlink(Private<Socket>);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Private::open(|| Socket::new(NETLINK_ROUTE)).map(Self)
    }

    pub fn devices(&self) -> io::Result<Vec<Device>> {
        let mut request = LinkMessage::default();
        // Any mask also makes the kernel size its buffers for the largest device.
        request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        self.ask(Request::GetLink(request), NLM_F_DUMP, parse_device)
    }

    pub fn device(&self, index: u32) -> io::Result<Option<Device>> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        request.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        match self.ask(Request::GetLink(request), NLM_F_ACK, parse_device) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            found => Ok(found?.pop()),
        }
    }

    /// Every usable address with its interface's index, primary addresses first.
    pub fn addresses(&self) -> io::Result<Vec<(u32, IpAddr)>> {
        let request = Request::GetAddress(AddressMessage::default());
        let messages = self.ask(request, NLM_F_DUMP, AddressMessage::parse)?;
        Ok(messages.iter().filter_map(usable_address).collect())
    }

    /// The main table's best default route, IPv4 before IPv6.
    pub fn default_route(&self) -> io::Result<Option<Route>> {
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let best = self
                .ask(Request::GetRoute(request), NLM_F_DUMP, RouteMessage::parse)?
                .iter()
                .filter(|route| route.header.address_family == family)
                .filter(|route| route.header.table == RouteHeader::RT_TABLE_MAIN)
                .filter(|route| route.header.destination_prefix_length == 0)
                .filter_map(unicast_route)
                .min_by_key(|route| route.metric);
            if best.is_some() {
                return Ok(best);
            }
        }
        Ok(None)
    }

    /// The unicast route that leads out of `interface` to `destination`.
    pub fn route(
        &self,
        interface: u32,
        source: Option<IpAddr>,
        destination: IpAddr,
    ) -> io::Result<Option<Route>> {
        let bits = if destination.is_ipv4() { 32 } else { 128 };
        let mut request = RouteMessage::default();
        request.header.address_family = family(destination);
        request.header.destination_prefix_length = bits;
        request.attributes.push(RouteAttribute::Destination(destination.into()));
        request.attributes.push(RouteAttribute::Oif(interface));
        if let Some(source) = source {
            request.header.source_prefix_length = bits;
            request.attributes.push(RouteAttribute::Source(source.into()));
        }
        // Given an interface, IPv4 takes any unrouted destination to be on the link. Asking for
        // the matching table entry first exposes that.
        let mut entry = request.clone();
        entry.header.flags = RouteFlags::FibMatch;

        let get = |request| self.ask(Request::GetRoute(request), NLM_F_ACK, RouteMessage::parse);
        match get(entry).and_then(|_| get(request)) {
            Ok(routes) => {
                Ok(routes.iter().filter_map(unicast_route).find(|r| r.interface == interface))
            }
            // Prohibit and blackhole routes answer with the last two.
            Err(error) => match error.raw_os_error() {
                Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL) => {
                    Ok(None)
                }
                _ => Err(error),
            },
        }
    }

    /// The neighbour's entry, once it is resolved.
    pub fn neighbour(&self, interface: u32, address: IpAddr) -> io::Result<Option<Neighbour>> {
        let request = Request::GetNeighbour(neighbour_message(interface, address));
        match self.ask(request, NLM_F_ACK, NeighbourMessage::parse) {
            Ok(entries) => Ok(entries.iter().find_map(resolved_neighbour)),
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Has the kernel resolve a neighbour as if it had a packet for it. Needs `CAP_NET_ADMIN`.
    pub fn use_neighbour(&self, interface: u32, address: IpAddr) -> io::Result<()> {
        let mut request = neighbour_message(interface, address);
        request.header.flags = NeighbourFlags::Use;
        self.ask(Request::NewNeighbour(request), NLM_F_ACK | NLM_F_CREATE, |_| Ok(())).map(drop)
    }

    /// Sends a request and returns the replies that `parse` understands.
    fn ask<T>(
        &self,
        request: Request,
        flags: u16,
        parse: impl Fn(&[u8]) -> Result<T, DecodeError>,
    ) -> io::Result<Vec<T>> {
        /// A dump that raced with a change may have gaps. If changes keep coming, the last
        /// try is used anyway.
        const TRIES: usize = 5;

        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);

        let mut replies = Vec::new();
        for _ in 0..TRIES {
            replies.clear();
            self.0.send(&bytes, 0)?;
            if self.read_replies(|payload| replies.extend(parse(payload)))? {
                break;
            }
        }
        Ok(replies)
    }

    /// Reads up to the end of a dump or an acknowledgement. Returns whether the replies were
    /// consistent. The kernel has them ready, so this does not wait.
    fn read_replies(&self, mut reply: impl FnMut(&[u8])) -> io::Result<bool> {
        let mut consistent = true;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    return match message.payload().first_chunk().map(|&c| i32::from_ne_bytes(c)) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(consistent),
                    };
                }
                reply(message.payload());
                let len = (message.length() as usize).next_multiple_of(4);
                rest = rest.get(len..).unwrap_or_default();
            }
        }
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn neighbour_message(interface: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(address);
    message.header.ifindex = interface;
    message.attributes.push(NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    }));
    message
}
