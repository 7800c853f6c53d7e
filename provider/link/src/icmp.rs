//! What ICMP tells of a path's MTU: routers' errors, and the answers to pings of a given size.
//!
//! The kernel has no socket for our frames, so it would discard an error about one.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use rfx_xdp_prog::ROCE_PORT;
use rustix::net::{RecvFlags, recvfrom};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::fork::Private;
use crate::{Interface, sys};

// These are indexed by IP version, IPv4 first. The first three are each a type and a code.
const ECHO: [u16; 2] = [0x0800, 0x8000];
const ECHO_REPLY: [u16; 2] = [0x0000, 0x8100];
const TOO_BIG: [u16; 2] = [0x0304, 0x0200];
const IP_HEADER_LEN: [usize; 2] = [20, 40];
const ICMP_HEADER_LEN: usize = 8;
const UDP: u8 = 17;
/// How many messages one call reads from each socket.
const BATCH: usize = 64;

/// What ICMP has told. Anyone on the path can forge it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IcmpMessage {
    /// `router` dropped a RoCEv2 frame that was longer than `mtu` allows.
    TooBig { router: IpAddr, source: IpAddr, destination: IpAddr, mtu: u32 },
    /// `peer` answered the ping of this length.
    Echo { peer: IpAddr, len: u16 },
}

/// A raw socket for each IP version, where the host has it. Needs `CAP_NET_RAW`.
#[derive(Debug)]
pub struct Icmp {
    sockets: [Option<Private<Socket>>; 2],
    id: u16,
}

impl Icmp {
    pub fn open(interface: &Interface) -> Self {
        let id = getrandom::u32().unwrap_or(0) as u16;
        Self { sockets: [0, 1].map(|v6| Private::open(|| open(interface, v6, id)).ok()), id }
    }

    /// They poll readable while messages wait.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().flatten().map(AsFd::as_fd)
    }

    /// Sends an echo request that may not be fragmented, in an IP packet of `len` bytes. It can be lost.
    pub fn ping(&self, peer: IpAddr, len: u16) {
        let v6 = usize::from(peer.is_ipv6());
        let Some(socket) = &self.sockets[v6] else { return };
        // The padding is zero, and adds nothing. The kernel fills in the checksum of ICMPv6.
        let sum = u32::from(ECHO[v6]) + u32::from(self.id) + u32::from(len);
        let checksum = !((sum % 0xffff) as u16);
        let header = [ECHO[v6], checksum, self.id, len].map(u16::to_be_bytes);
        let mut message = header.as_flattened().to_vec();
        message.resize(usize::from(len).saturating_sub(IP_HEADER_LEN[v6]).max(ICMP_HEADER_LEN), 0);
        let _ = socket.send_to(&message, &SocketAddr::new(peer, 0).into());
    }

    pub fn take(&self) -> Vec<IcmpMessage> {
        let mut messages = Vec::new();
        for socket in self.sockets.iter().flatten() {
            for _ in 0..BATCH {
                let mut buffer = [MaybeUninit::uninit(); 160];
                let received = recvfrom(socket, &mut buffer, RecvFlags::empty());
                let Ok(((bytes, _), _, Some(from))) = received else { break };
                let from = SocketAddr::try_from(from).ok();
                messages.extend(from.and_then(|from| parse(from.ip(), bytes, self.id)));
            }
        }
        messages
    }
}

fn open(interface: &Interface, v6: usize, id: u16) -> io::Result<Socket> {
    let (domain, protocol) =
        [(Domain::IPV4, Protocol::ICMPV4), (Domain::IPV6, Protocol::ICMPV6)][v6];
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
    let step = |code: u32, k: u16, yes, no| SockFilter::new(code as u16, yes, no, k.into());
    // Only an IPv4 socket sees the IP header, which the first step measures.
    let skip_header = [BPF_LDX | BPF_B | BPF_MSH, BPF_LDX | BPF_IMM][v6];
    socket.attach_filter(&[
        step(skip_header, 0, 0, 0),
        step(BPF_LD | BPF_H | BPF_IND, 0, 0, 0),
        step(BPF_JMP | BPF_JEQ, TOO_BIG[v6], 3, 0),
        step(BPF_JMP | BPF_JEQ, ECHO_REPLY[v6], 0, 3),
        step(BPF_LD | BPF_H | BPF_IND, 4, 0, 0),
        step(BPF_JMP | BPF_JEQ, id, 0, 1),
        step(BPF_RET, u16::MAX, 0, 0),
        step(BPF_RET, 0, 0, 0),
    ])?;
    socket.bind_device(Some(interface.name.as_bytes()))?;
    // Never fragment, and ignore what the kernel believes of the path.
    let (level, name) =
        [(libc::SOL_IP, libc::IP_MTU_DISCOVER), (libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER)][v6];
    sys::set_option(socket.as_fd(), level, name, libc::IP_PMTUDISC_PROBE)?;
    Ok(socket)
}

fn parse(from: IpAddr, bytes: &[u8], id: u16) -> Option<IcmpMessage> {
    let v6 = usize::from(from.is_ipv6());
    let message = if from.is_ipv6() { bytes } else { after_ipv4_header(bytes)? };
    let (header, quoted) = message.split_first_chunk::<ICMP_HEADER_LEN>()?;
    let [kind, _, high, low] = std::array::from_fn(|i| u16::from_be_bytes(header.as_chunks().0[i]));
    if kind == ECHO_REPLY[v6] && high == id {
        return Some(IcmpMessage::Echo { peer: from, len: low });
    }
    let (protocol, source, destination, udp, mtu) = if from.is_ipv6() {
        let address = |at| Some(Ipv6Addr::from(*quoted.get(at..)?.first_chunk::<16>()?).into());
        let mtu = u32::from(high) << 16 | u32::from(low);
        (*quoted.get(6)?, address(8)?, address(24)?, quoted.get(40..)?, mtu)
    } else {
        let address = |at| Some(Ipv4Addr::from(*quoted.get(at..)?.first_chunk::<4>()?).into());
        (*quoted.get(9)?, address(12)?, address(16)?, after_ipv4_header(quoted)?, low.into())
    };
    let is_roce = protocol == UDP && udp.get(2..4)? == ROCE_PORT.to_be_bytes();
    (kind == TOO_BIG[v6] && is_roce).then_some(IcmpMessage::TooBig {
        router: from,
        source,
        destination,
        mtu,
    })
}

fn after_ipv4_header(datagram: &[u8]) -> Option<&[u8]> {
    datagram.get(usize::from(datagram.first()? & 0xf) * 4..)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_counts_only_if_it_quotes_enough_of_a_roce_frame() {
        let ip = [0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, UDP, 0, 0, 192, 0, 2, 1, 198, 51, 100, 2];
        let whole = [&ip[..], &[3, 4, 0, 0, 0, 0, 2, 88], &ip, &[0xc0, 0, 0x12, 0xb7]].concat();
        let [router, source, destination] =
            [[192, 0, 2, 3], [192, 0, 2, 1], [198, 51, 100, 2]].map(IpAddr::from);
        let expected = IcmpMessage::TooBig { router, source, destination, mtu: 600 };
        for len in 0..=whole.len() {
            assert_eq!(parse(router, &whole[..len], 0), (len == whole.len()).then_some(expected));
        }
        assert_eq!(parse(router, &[&whole[..whole.len() - 1], &[0]].concat(), 0), None);
    }
}
