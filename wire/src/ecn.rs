//! Explicit congestion notification: the marks in the IP header, and the packet that reports them.

use crate::{Bth, Envelope, FrameView, Opcode, Packet, Psn, Qpn};

const ECN_BITS: u8 = 0b11;
const ECT_0: u8 = 0b10;

impl Envelope {
    /// If `capable`, with ECT(0) in place of whatever the ECN bits were.
    #[inline]
    pub fn ecn_capable(mut self, capable: bool) -> Self {
        if capable {
            self.traffic_class = self.traffic_class & !ECN_BITS | ECT_0;
        }
        self
    }

    /// Whether a switch has marked the frame "congestion experienced".
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.traffic_class & ECN_BITS == ECN_BITS
    }
}

impl FrameView<'_> {
    /// As [`Envelope::is_marked`].
    #[inline]
    pub fn is_marked(&self) -> bool {
        self.traffic_class() & ECN_BITS == ECN_BITS
    }
}

impl Packet<'static> {
    /// The congestion notification for the queue pair whose frames were marked.
    pub fn cnp(dest_qp: Qpn) -> Self {
        let bth = Bth { mig_req: false, becn: true, ..Bth::new(Opcode::CNP, dest_qp, Psn::new(0)) };
        Self { headers: bth.into(), payload: &[0; 16] }
    }
}

impl Bth {
    /// Sets AckReq in a packet that is already written.
    #[inline]
    pub fn request_ack(packet: &mut [u8]) {
        packet[8] |= 0x80;
    }
}
