//! How a path's packets are made into frames.

use rfx_link::{MAX_DATAGRAM, MAX_SEGMENTS};
use rfx_transport::Path;
use rfx_wire::{Envelope, ICRC_LEN, Mtu, Template};

use crate::network::AddressVector;
use crate::port::{ETHERNET_HEADER, frame_len};
use crate::worker::transmit::{TURN, TURN_BYTES};

/// The UDP source ports of RoCEv2 have these bits set.
const SOURCE_PORTS: u16 = 0xc000;
/// A turn that is this long is bulk. Up to about here, AF_XDP's frames cost less than a UDP datagram.
const BULK: usize = 8 << 10;
/// An offloaded turn has several datagrams, so that they share a poll and a system call.
const DATAGRAMS: usize = 3;

/// What follows from a route's address and its path, worked out once.
#[derive(Clone)]
pub(in crate::worker) struct Framing {
    template: Template,
    /// The path's reroutes, and whether it was ECN-capable, when the template was written.
    marks: (u16, bool),
    /// The longest frame that both ends take, and how many of those make a turn.
    pub max_len: usize,
    pub turn: usize,
    pub priority: u8,
    is_offloaded: bool,
}

impl Framing {
    #[cold]
    pub fn new(av: &AddressVector, path: &Path, is_offloaded: bool) -> Self {
        let tag = av.envelope.ip_offset() - ETHERNET_HEADER;
        let max_len = usize::from(av.max_frame).min(path.peer_max_frame() + tag);
        let max_len = max_len.max(frame_len(Mtu::B256));
        let source_port = match av.envelope.source_port {
            _ if is_offloaded => path.peer_offload_port(),
            port if av.sends_from_roce_port() => port,
            port => port.wrapping_add(path.reroutes()) | SOURCE_PORTS,
        };
        let datagram = MAX_SEGMENTS.min(MAX_DATAGRAM / (max_len - av.envelope.packet_offset()));
        let turn = if is_offloaded {
            DATAGRAMS * datagram
        } else if av.sends_from_roce_port() {
            datagram
        } else {
            TURN.min(TURN_BYTES / max_len)
        };
        let envelope = Envelope { source_port, ..av.envelope }.ecn_capable(path.is_ecn_capable());
        Self {
            template: Template::new(&envelope),
            marks: (path.reroutes(), path.is_ecn_capable()),
            max_len,
            turn,
            priority: av.priority(),
            is_offloaded,
        }
    }

    /// How many frames make a turn bulk.
    pub fn bulk(&self) -> usize {
        BULK.div_ceil(self.max_len).min(self.turn)
    }

    /// The room for a packet in `frame`.
    #[inline]
    pub fn packet<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        &mut frame[self.template.packet_offset()..self.max_len - ICRC_LEN]
    }

    /// Makes a frame of the packet that `path` has just written, and returns its length.
    #[inline(always)]
    pub fn seal(&mut self, av: &AddressVector, path: &Path, frame: &mut [u8], len: usize) -> usize {
        if self.marks != (path.reroutes(), path.is_ecn_capable()) {
            *self = Self::new(av, path, self.is_offloaded);
        }
        self.template.seal(frame, len)
    }
}
