//! Which UDP port a connection's frames come from.
//!
//! RoCE takes one from 49152 up, so that switches can spread connections over their routes. Each end
//! sends to port 4791, so a stateful firewall does not see the frames of one as answers to the other's.
//! It does if both send *from* 4791 too. So a queue pair moves there once its peer has, or when it
//! has never heard from its peer.

use rfx_wire::{FrameView, UDP_PORT};

use super::{AddressVector, LinkKind};

/// After so many timers, a peer's silence is more likely a firewall than a slow start.
const PATIENCE: u8 = 3;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SourcePort {
    /// The one that its flow label gives.
    own: u16,
    /// How many more timers may run out before it moves. It is 0 once the peer has been heard.
    patience: u8,
    /// The peer has been heard from port 4791. That is for good, or two ends could swap without end.
    peer_has_moved: bool,
    /// Its frames say that this device's UDP socket takes them as the segments of one datagram.
    pub invites_segments: bool,
}

impl SourcePort {
    pub fn new(own: u16) -> Self {
        Self { own, patience: PATIENCE, peer_has_moved: false, invites_segments: false }
    }
}

impl AddressVector {
    /// On the UDP link, where every frame leaves from there, this means that they may be segmented.
    #[inline]
    pub fn sends_from_roce_port(&self) -> bool {
        self.envelope.source_port == UDP_PORT
    }

    /// Takes note of a frame from the peer. `link` is the device's own.
    #[inline]
    pub fn hear(&mut self, link: LinkKind, frame: &FrameView) {
        self.port.peer_has_moved |= frame.source_port() == UDP_PORT;
        self.port.patience = 0;
        // A virtual interface passes a segmented datagram on in one piece. A UDP socket at the other
        // end has it cut up, but a packet socket or generic XDP would lose it.
        let moves = if link == LinkKind::Udp {
            self.port.invites_segments = self.port.peer_has_moved;
            frame.invites_segments() || self.sends_from_roce_port()
        } else {
            self.port.peer_has_moved
        };
        self.envelope.source_port = if moves { UDP_PORT } else { self.port.own };
    }

    /// One of its queue pair's timers has run out.
    pub fn on_timer(&mut self, link: LinkKind) {
        if self.port.patience == 1 && link != LinkKind::Udp && !self.is_loopback {
            self.envelope.source_port = UDP_PORT;
        }
        self.port.patience = self.port.patience.saturating_sub(1);
    }
}
