//! Datagrams that have arrived, made into frames where they lie.

use std::net::IpAddr;
use std::os::fd::AsFd;

use arrayvec::ArrayVec;
use rfx_wire::{Encloser, Envelope, ICRC_LEN, Ip};

use super::messages::{self, Incoming, Route};
use super::socket::UdpSocket;
use crate::MAX_JUMBO_FRAME;

/// How many messages one call takes. Each holds a datagram, or up to 64 KiB of merged ones.
const INBOXES: usize = 8;
/// Room for the first frame's headers. Those of each later one overwrite the end of the one before.
const HEADROOM: usize = 64;
const INBOX: usize = HEADROOM + (1 << 16);

const _: () = assert!(MAX_JUMBO_FRAME <= Encloser::MAX_PAYLOAD);

pub struct Inboxes {
    bytes: Box<[u8]>,
    /// The last call found something. After a lull it asks for one message only, since the kernel's
    /// look for a second would delay a lone one.
    is_streaming: bool,
}

/// One message from the socket.
pub struct Arrival<'a> {
    incoming: Incoming,
    inbox: &'a mut [u8],
    /// It came from an address of the interface itself.
    pub is_from_here: bool,
}

impl Default for Inboxes {
    fn default() -> Self {
        Self { bytes: vec![0; INBOXES * INBOX].into(), is_streaming: false }
    }
}

impl Inboxes {
    /// Hands over a batch of the messages that are for the socket's interface. Returns whether the
    /// socket had any.
    pub fn receive(&mut self, socket: &UdpSocket, mut take: impl FnMut(Arrival)) -> bool {
        let wanted = if self.is_streaming { INBOXES } else { 1 };
        let buffers = self.bytes.chunks_exact_mut(INBOX).map(|inbox| &mut inbox[HEADROOM..]);
        let mut messages = ArrayVec::new();
        messages::receive(socket.as_fd(), buffers.take(wanted), &mut messages);
        self.is_streaming = !messages.is_empty();
        if !self.is_streaming {
            return false;
        }
        let own = socket.addresses();
        for (&incoming, inbox) in messages.iter().zip(self.bytes.chunks_exact_mut(INBOX)) {
            let Route { local, remote, .. } = incoming.route;
            if local.is_multicast() || own.contains(&local) {
                take(Arrival { incoming, inbox, is_from_here: own.contains(&remote.ip()) });
            }
        }
        true
    }
}

impl Arrival<'_> {
    pub fn source_port(&self) -> u16 {
        self.incoming.route.remote.port()
    }

    pub fn payload(&self) -> &[u8] {
        &self.inbox[HEADROOM..][..self.incoming.len]
    }

    /// What its headers said, with an IPv4 ID of 0.
    pub fn envelope(&self) -> Option<Envelope> {
        let route = &self.incoming.route;
        let ip = match (route.remote.ip(), route.local) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                Ip::V4 { source, destination, id: 0, dont_fragment: true }
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                Ip::V6 { source, destination, flow_label: 0 }
            }
            _ => return None,
        };
        Some(Envelope {
            source_mac: [0; 6],
            destination_mac: [0; 6],
            vlan: None,
            ip,
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            source_port: route.remote.port(),
            udp_checksum: 0,
        })
    }

    /// Hands over each datagram behind room for `headers` bytes. One that is too short or too long
    /// for any frame is handed over as nothing, to be counted as malformed.
    pub fn each_datagram(self, headers: usize, mut take: impl FnMut(&mut [u8])) {
        let Incoming { len, segment, .. } = self.incoming;
        for start in (0..len.max(1)).step_by(segment.max(1)) {
            let len = segment.min(len - start);
            if (ICRC_LEN..=MAX_JUMBO_FRAME - headers).contains(&len) {
                take(&mut self.inbox[HEADROOM + start - headers..][..headers + len]);
            } else {
                take(&mut []);
            }
        }
    }
}
