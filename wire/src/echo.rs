//! The datagram by which `rfx ping` finds out whether RoCE gets to a host, and back.

use core::net::Ipv6Addr;

use crate::Packet;
use crate::header::{get, put};
use crate::vendor::{self, Method};

const ATTRIBUTE: u16 = 0x0011;

/// A management datagram to QP1, which asks to be sent back. It may be padded to any length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Echo {
    pub kind: EchoKind,
    pub transaction: u64,
    /// The asker's GID and that of the host which it asks, as the asker knows them.
    pub asker: Ipv6Addr,
    pub asked: Ipv6Addr,
    /// A UDP port of the asker's that is to get a copy of the reply, or 0.
    pub witness_port: u16,
    /// In a reply: the GIDs that the request came from and to, and the replier's path MTU in bytes.
    pub seen: [Ipv6Addr; 2],
    pub path_mtu: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EchoKind {
    Request,
    Reply,
    /// A request that Linux has sent back unchanged, as one that it has no agent for.
    Returned,
}

impl Echo {
    /// The length of the shortest one's payload, which is the only length that Linux takes.
    pub const LEN: usize = vendor::LEN;

    pub fn request(transaction: u64, asker: Ipv6Addr, asked: Ipv6Addr, witness_port: u16) -> Self {
        let seen = [Ipv6Addr::UNSPECIFIED; 2];
        Self { kind: EchoKind::Request, transaction, asker, asked, witness_port, seen, path_mtu: 0 }
    }

    pub fn from_packet(packet: &Packet) -> Option<Self> {
        let (method, bytes) = vendor::parse(packet, ATTRIBUTE)?;
        let gid = |at: usize| Ipv6Addr::from(bytes[at..].as_chunks::<16>().0[0]);
        Some(Self {
            kind: match method {
                Method::Get => EchoKind::Request,
                Method::Response => EchoKind::Reply,
                Method::Unsupported => EchoKind::Returned,
            },
            transaction: get(bytes, 8),
            asker: gid(40),
            asked: gid(56),
            seen: [gid(72), gid(88)],
            witness_port: get(bytes, 104),
            path_mtu: get(bytes, 106),
        })
    }

    /// Writes a packet with `payload_len` bytes at the start of `buffer`, and returns its length.
    pub fn emit(&self, payload_len: usize, buffer: &mut [u8]) -> usize {
        let method = match self.kind {
            EchoKind::Request => Method::Get,
            EchoKind::Reply => Method::Response,
            EchoKind::Returned => Method::Unsupported,
        };
        let (len, bytes) = vendor::emit(method, ATTRIBUTE, payload_len, buffer);
        put(bytes, 8, self.transaction);
        let gids = [self.asker, self.asked, self.seen[0], self.seen[1]].map(|gid| gid.octets());
        bytes[40..104].copy_from_slice(gids.as_flattened());
        put(bytes, 104, self.witness_port);
        put(bytes, 106, self.path_mtu);
        len
    }
}
