//! How a path's packets are made into frames.

use rfx_transport::Path;
use rfx_wire::{Envelope, ICRC_LEN, Mtu, Template};

use crate::network::AddressVector;
use crate::port::{ETHERNET_HEADER, frame_len};
use crate::worker::transmit::{TURN, TURN_BYTES};

/// The UDP source ports of RoCEv2 have these bits set.
const SOURCE_PORTS: u16 = 0xc000;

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
}

impl Framing {
    #[cold]
    pub fn new(av: &AddressVector, path: &Path) -> Self {
        let tag = av.envelope.ip_offset() - ETHERNET_HEADER;
        let max_len = usize::from(av.max_frame).min(path.peer_max_frame() + tag);
        let max_len = max_len.max(frame_len(Mtu::B256));
        let source_port = av.envelope.source_port.wrapping_add(path.reroutes()) | SOURCE_PORTS;
        let envelope = Envelope { source_port, ..av.envelope }.ecn_capable(path.is_ecn_capable());
        Self {
            template: Template::new(&envelope),
            marks: (path.reroutes(), path.is_ecn_capable()),
            max_len,
            turn: TURN.min(TURN_BYTES / max_len),
            priority: av.priority(),
        }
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
            *self = Self::new(av, path);
        }
        self.template.seal(frame, len)
    }
}
