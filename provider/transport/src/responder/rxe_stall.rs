//! Keeping the retransmit timer of an rxe requester alive in the middle of a message.
//!
//! rxe stops sending while its network driver holds more than 64 of its packets, and it can miss
//! the signal that the driver has let them go. In Linux 6.1 an ACK does not wake it from that. Its
//! retransmit timer does, but only while some packet is unacknowledged. So an ACK in the middle of
//! a message from rxe stops one packet short of the newest.

use rfx_wire::{Msn, PacketView};

use super::Responder;
use crate::seq::Seq;

/// Within a message, rxe asks for an ACK after this many packets that ask for none.
const RXE_UNASKED_RUN: u8 = 65;

/// Decides whether ACKs leave out the newest packet of an unfinished message.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct StallGuard {
    /// How many packets in a row have asked for no ACK.
    unasked: u8,
    leaves_out_newest: bool,
}

impl StallGuard {
    /// Takes note of a packet that was executed and did not end its message.
    #[inline(always)]
    pub fn on_packet(&mut self, packet: &PacketView) {
        let bth = packet.bth();
        // A requester may send nothing more until its request for an ACK is met in full. rxe does
        // not wait like that, and the spacing of its requests tells it apart.
        let may_be_waiting = bth.ack_req && self.unasked != RXE_UNASKED_RUN;
        // rxe clears MigReq. ConnectX and rfx set it, and have no need of this.
        self.leaves_out_newest = !bth.mig_req && !may_be_waiting;
        self.unasked = if bth.ack_req { 0 } else { self.unasked.saturating_add(1) };
    }
}

impl Responder {
    /// The packet and MSN for an ACK to name: the frontier, or the packet before it.
    ///
    /// The packet that is left out ends no message, so the MSN and the sender's completions are
    /// the same either way.
    #[inline(always)]
    pub(super) fn ack_target(&self) -> (Seq, Msn) {
        let (frontier, msn) = self.gate.frontier();
        let guarded = self.message.is_some_and(|message| message.stall_guard.leaves_out_newest);
        (
            if guarded && frontier + 1 == self.gate.next() {
                frontier.previous()
            } else {
                frontier
            },
            msn,
        )
    }
}
