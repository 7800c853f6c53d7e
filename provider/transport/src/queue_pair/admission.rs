//! Telling this connection's packets from those of any other between the same two hosts.
//!
//! RoCE names only a packet's destination. So each end gives its peer a *tag* by hello, which the
//! peer puts in the P_Key of every packet that travels bare, and in the header of each chunk of
//! its stream.

use rfx_wire::{Bth, Opcode, PacketView, Report, Service};

use super::QueuePair;
use crate::negotiation::Tags;
use crate::responder::psns;
use crate::{Counter, Host, Time};

/// Whether `opcode` is that of a packet which has a connection's tag, once the sender knows it.
#[inline]
fn is_tagged(opcode: Opcode) -> bool {
    opcode != Opcode::CNP && opcode.service() != Some(Service::Ud)
}

impl QueuePair {
    /// Gives a packet that has just been written the peer's tag.
    #[inline]
    pub(super) fn tag(&self, packet: &mut [u8]) {
        if let Some(tag) = self.negotiation.tags.peers
            && is_tagged(Opcode::of_packet(packet))
        {
            Bth::set_pkey(packet, tag);
        }
    }

    /// Whether `packet` may be this connection's.
    #[inline]
    pub(super) fn admits_pkey(
        &mut self,
        now: Time,
        host: &mut impl Host,
        packet: &PacketView,
    ) -> bool {
        let bth = &packet.bth();
        let admitted = if is_tagged(bth.opcode) && !self.offered().is_empty() {
            bth.pkey == self.negotiation.tags.ours || self.admits_without_our_tag(packet)
        } else {
            bth.in_default_partition()
        };
        if !admitted {
            host.count(Counter::BadPkey);
            // It may be the peer's after all, if that has missed a hello.
            if self.negotiation.epochs().is_some() {
                self.renegotiate(now);
            }
        }
        admitted
    }

    /// A stock peer never has our tag, and an rfx peer starts to send before it does.
    #[inline]
    fn admits_without_our_tag(&mut self, packet: &PacketView) -> bool {
        let bth = &packet.bth();
        match bth.opcode.operation() {
            Some(operation) if !operation.is_response() => {
                let expected = self.responder.expected();
                let first = expected.nearest(bth.psn);
                let request = first..first + psns(packet, self.params.mtu);
                bth.in_default_partition()
                    && self.negotiation.tags.admit_untagged(request, expected)
            }
            _ if !self.negotiation.tags.filters() => bth.in_default_partition(),
            // Its list could acknowledge more than the report's own PSN says.
            _ if Report::parse(&packet.packet())
                .is_some_and(|(_, mut listed)| listed.next().is_some()) =>
            {
                false
            }
            _ => bth.opcode != Opcode::PROBE && self.requester.is_late_answer(bth),
        }
    }

    /// Whether an answer may be about packets that the peer had from someone else, or never had.
    #[inline(always)]
    pub(super) fn distrusts(&self, packet: &PacketView) -> bool {
        let tags = &self.negotiation.tags;
        (self.requester.distrusts_peer() || tags.await_reset_peer())
            && !(tags.peer_has_reset && self.requester.is_late_answer(&packet.bth()))
    }

    /// Tells the requester what a hello has changed.
    pub(super) fn follow_negotiation(&mut self, before: Tags) {
        let after = self.negotiation.tags;
        let is_new_epoch = after.ours != before.ours;
        if is_new_epoch && after.peer_has_reset {
            self.requester.on_peer_reset();
            self.requester.expect_late_answers(before.ours);
        } else if after.filters() && !before.filters() {
            self.requester.expect_late_answers(Bth::DEFAULT_PKEY);
        }
        if is_new_epoch || !before.are_confirmed() {
            self.check_peers_start();
            if after.are_confirmed() && after.peer_has_reset {
                self.requester.start_over();
            }
        }
    }

    /// After a reset of one end alone, the peer can acknowledge PSNs that it never had from us.
    pub(super) fn check_peers_start(&mut self) {
        let tags = &self.negotiation.tags;
        if tags.peer_has_reset {
            self.requester.meet_reset_peer(tags.peers_start);
        } else if self.agreement().is_some() {
            self.requester.meet_peer(tags.peers_start, tags.sent_untagged);
        }
    }
}
