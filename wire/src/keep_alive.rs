//! The datagram by which two rfx devices check that an rdma_cm connection still has both ends.

use crate::header::{get, put};
use crate::vendor::{self, Method};
use crate::{Packet, Qpn};

/// It differs from a hello's in one bit, so that the kernel steers both alike.
const ATTRIBUTE: u16 = 0x0012;
/// The upper half of the Q_Key in a REQ or a REP from a device that answers keep-alives. The field
/// means nothing to the transports that RoCE has.
const MARK: u32 = 0x7266_0000;

/// A management datagram to QP1, about one connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeepAlive {
    pub kind: KeepAliveKind,
    /// The sender's and the receiver's communication ID.
    pub from: u32,
    pub to: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeepAliveKind {
    Ask,
    Connected,
    /// The sender has no such connection, or knows that it is over.
    NotConnected,
}

impl KeepAlive {
    /// The Q_Key by which a REQ or a REP names its sender's presence port.
    pub fn announce(presence_port: u16) -> u32 {
        MARK | u32::from(presence_port)
    }

    /// That port, if the sender of `qkey` answers keep-alives.
    pub fn announced_in(qkey: u32) -> Option<u16> {
        (qkey & 0xffff_0000 == MARK).then_some(qkey as u16)
    }

    /// A number in the receiver's share of the queue pair numbers.
    pub fn addressee(&self) -> Qpn {
        Qpn::new(self.to)
    }

    pub fn answer(&self, kind: KeepAliveKind) -> Self {
        Self { kind, from: self.to, to: self.from }
    }

    pub fn from_packet(packet: &Packet) -> Option<Self> {
        let (method, bytes) = vendor::parse(packet, ATTRIBUTE)?;
        let kind = match method {
            Method::Get => KeepAliveKind::Ask,
            Method::Response if bytes[48] & 1 != 0 => KeepAliveKind::Connected,
            Method::Response => KeepAliveKind::NotConnected,
            // A kernel's RDMA device beside the peer says nothing about the peer.
            Method::Unsupported => return None,
        };
        Some(Self { kind, from: get(bytes, 40), to: get(bytes, 44) })
    }

    /// Writes a packet for QP1 at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let method = if self.kind == KeepAliveKind::Ask { Method::Get } else { Method::Response };
        let (len, bytes) = vendor::emit(method, ATTRIBUTE, vendor::LEN, buffer);
        put(bytes, 40, self.from);
        put(bytes, 44, self.to);
        bytes[48] = u8::from(self.kind == KeepAliveKind::Connected);
        len
    }
}
