//! Packets in and out of a queue pair, and its timers.

use rfx_wire::{Features, Opcode, Packet, Service, delivery};

use super::{QueuePair, State};
use crate::time::sooner;
use crate::{Event, GRH_LEN, Host, Time};

/// What a queue pair has to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pending {
    Nothing,
    /// Only an ACK that carries no verdict. It may wait a moment for a reply to go ahead of it.
    Ack,
    Packets,
}

impl QueuePair {
    /// Takes a packet whose ICRC and source address have been checked.
    pub fn receive(&mut self, now: Time, host: &mut impl Host, packet: &Packet) {
        match packet.headers.bth.opcode {
            _ if !self.connected => {}
            _ if !self.admits_pkey(now, host, packet) => {}
            Opcode::CNP => self.on_cnp(now, host),
            opcode if delivery::is_frame(opcode) => self.receive_frame(now, host, packet),
            opcode if opcode.service() == Some(Service::Ud) => self.receive_hello(now, packet),
            _ => {
                self.carrier.iter_mut().for_each(|carrier| carrier.delivery.on_bare_packet(now));
                self.receive_packet(now, host, packet);
            }
        }
    }

    /// Takes a request or a response, which came bare or in the delivery layer's stream.
    pub(super) fn receive_packet(&mut self, now: Time, host: &mut impl Host, packet: &Packet) {
        let opcode = packet.headers.bth.opcode;
        if opcode.service() != Some(self.service) || self.service == Service::Ud {
            return self.receive_reflection(now, host, packet);
        }
        if !packet.headers.bth.marks.is_empty() && !self.offered().contains(Features::REFLECTION) {
            return;
        }
        if self.refuses_digest(opcode) {
            return;
        }
        if self.state == State::Rtr && !std::mem::replace(&mut self.established, true) {
            host.raise(Event::Established);
        }
        match opcode.operation().filter(|operation| operation.is_response()) {
            _ if self.service == Service::Uc && self.state == State::Error => {}
            _ if self.service == Service::Uc => {
                self.respond(now, host, |responder, cx| responder.on_unreliable(cx, packet))
            }
            // The peer may have reset since, and its hello been lost.
            Some(_) if self.distrusts(&packet.headers.bth) => self.renegotiate(now),
            Some(op) => {
                self.request(now, host, |requester, cx| requester.on_response(cx, op, packet))
            }
            None => {
                let expected = self.responder.expected();
                self.respond(now, host, |responder, cx| responder.on_request(cx, packet));
                if packet.headers.bth.psn.since(expected.psn()) < 0 {
                    self.on_duplicate(now, opcode);
                }
            }
        }
    }

    /// Takes a UD packet, whose receive is to start with `grh`.
    pub fn receive_datagram(
        &mut self,
        now: Time,
        host: &mut impl Host,
        packet: &Packet,
        grh: &[u8; GRH_LEN],
    ) {
        let listening = self.service == Service::Ud && self.connected && self.state != State::Error;
        if listening && packet.headers.bth.opcode.service() == Some(Service::Ud) {
            self.respond(now, host, |responder, cx| responder.on_datagram(cx, packet, grh));
        }
    }

    #[inline]
    pub fn pending(&self) -> Pending {
        match &self.carrier {
            _ if self.negotiation.is_due() => Pending::Packets,
            Some(carrier) => self.pending_frames(carrier),
            None if self.is_held_by_pacer() && !self.responder.answer_is_next() => Pending::Nothing,
            None => self.pending_packets(),
        }
    }

    #[inline]
    pub(super) fn pending_packets(&self) -> Pending {
        let has_request = || {
            self.requester.can_transmit(&self.params, &self.negotiation) && !self.awaits_digests()
        };
        if self.requester.has_unsent()
            && self.is_sending()
            && (self.requester.owes_probe() || has_request())
        {
            Pending::Packets
        } else {
            self.responder.pending()
        }
    }

    /// Whether the peer has yet to be told how a message ended.
    pub fn owes_answer(&self) -> bool {
        self.responder.owes_answer()
            || self.carrier.as_ref().is_some_and(|carrier| carrier.delivery.owes_answer())
    }

    /// Writes the next packet, from its BTH through its pad, and returns its length.
    ///
    /// `buffer` must hold the path MTU and [`rfx_wire::Headers::MAX_LEN`], or for RC
    /// [`rfx_wire::Headers::MAX_RC_LEN`].
    pub fn transmit(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if self.negotiation.is_due() {
            return self.transmit_hello(now, buffer);
        }
        let len = if self.congestion.is_paced() {
            self.transmit_paced(now, host, buffer)
        } else if self.is_carried(host) {
            self.transmit_frame(now, host, buffer)
        } else {
            self.transmit_packet(now, host, buffer)
        };
        len.inspect(|_| self.tag(buffer))
    }

    pub(super) fn transmit_packet(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        // A reply goes ahead of an ACK, so each burst starts with the requester.
        let responders_turn = std::mem::take(&mut self.responders_turn);
        if !responders_turn && let Some(len) = self.transmit_request(now, host, buffer) {
            self.responders_turn = self.responder.pending() != Pending::Nothing;
            return Some(len);
        }
        match self.transmit_response(now, host, buffer) {
            None if responders_turn => self.transmit_request(now, host, buffer),
            len => len,
        }
    }

    #[inline]
    fn transmit_request(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if !self.requester.has_unsent() {
            return None;
        }
        self.request(now, host, |requester, cx| requester.transmit(cx, buffer))
    }

    #[inline]
    pub(super) fn transmit_response(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if self.responder.pending() == Pending::Nothing {
            return None;
        }
        self.respond(now, host, |responder, cx| responder.transmit(cx, buffer))
    }

    /// As [`Self::transmit_packet`], but only an ACK or a NAK.
    pub(super) fn transmit_answer(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if self.responder.answer_is_next() {
            self.transmit_response(now, host, buffer)
        } else {
            None
        }
    }

    /// When [`Self::on_timeout`] is next needed.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let halves = sooner(self.requester.deadline(), self.responder.deadline());
        let carrier = self.carrier.as_ref().and_then(|carrier| carrier.delivery.deadline());
        let rest = sooner(self.negotiation.deadline(), self.congestion.closed_until());
        sooner(sooner(halves, carrier), rest)
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host) {
        self.negotiation.on_timeout(now);
        self.advance_pacer(now);
        self.on_carrier_timeout(now, host);
        let sending = self.requester.outstanding() > 0;
        self.respond(now, host, |responder, cx| responder.on_timeout(cx, sending));
        self.request(now, host, |requester, cx| requester.on_timeout(cx));
    }
}
