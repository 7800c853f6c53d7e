//! Packets in and out of a queue pair, and its timers.

use std::hint::cold_path;

use rfx_wire::{Aeth, Features, Opcode, PacketView, Service, Syndrome};

use super::{QueuePair, State};
use crate::requester::Extent;
use crate::time::sooner;
use crate::{Event, GRH_LEN, Host, Time};

/// What a queue pair has to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pending {
    Nothing,
    /// Only an ACK that carries no verdict. It may wait a moment for a reply to leave with it.
    Ack,
    Packets,
}

impl QueuePair {
    /// Takes a packet whose ICRC and source address have been checked.
    pub fn receive(&mut self, now: Time, host: &mut impl Host, packet: &PacketView) {
        match packet.opcode() {
            _ if !self.connected => {}
            _ if !self.admits_pkey(now, host, packet) => {}
            Opcode::CNP => self.on_cnp(now, host),
            _ if packet.service() == Some(Service::Ud) => self.receive_hello(now, &packet.packet()),
            _ => self.receive_packet(now, host, packet),
        }
    }

    /// Takes a request or a response, which came bare or in the peer's stream.
    #[inline(always)]
    pub(super) fn receive_packet(&mut self, now: Time, host: &mut impl Host, packet: &PacketView) {
        if packet.is_plain() {
            if !packet.is_response() {
                if self.responder.is_usual()
                    && packet.psn() == self.responder.expected().psn()
                    && !host.shares_claims()
                {
                    self.respond_as_usual(
                        now,
                        host,
                        #[inline(always)]
                        |responder, cx| responder.on_request(cx, packet),
                    );
                    return;
                }
            } else if self.requester.is_usual()
                && let Some(Aeth { syndrome: Syndrome::Ack { .. }, .. }) = packet.aeth()
            {
                return self.request_as_usual(
                    now,
                    host,
                    #[inline(always)]
                    |requester, cx| requester.on_answer(cx, packet.psn(), Syndrome::ACK, 0),
                );
            }
        }
        cold_path();
        self.receive_any(now, host, &packet.spill());
    }

    /// As [`Self::receive_packet`], whatever the packet and the state.
    #[inline(never)]
    fn receive_any(&mut self, now: Time, host: &mut impl Host, packet: &PacketView) {
        if packet.service() != Some(self.service) || self.service == Service::Ud {
            return self.receive_reflection(now, host, packet);
        }
        if !packet.marks.is_empty() && !self.offered().contains(Features::REFLECTION)
            || packet.opcode().has_digest() && !self.offered().contains(Features::DIGEST)
        {
            return;
        }
        if self.state == State::Rtr && !std::mem::replace(&mut self.established, true) {
            host.raise(Event::Established);
        }
        if self.service == Service::Uc {
            if self.state != State::Error {
                self.respond(now, host, |responder, cx| responder.on_unreliable(cx, packet));
            }
        } else if !packet.is_response() {
            if self.respond(now, host, |responder, cx| responder.on_request(cx, packet)) {
                self.on_duplicate(now, packet.opcode());
            }
        } else if self.distrusts(packet) {
            // The peer may have reset since, and its hello been lost.
            self.renegotiate(now);
        } else {
            self.request(now, host, |requester, cx| requester.on_response(cx, packet));
        }
        if packet.is_plain() {
            self.review();
        }
    }

    /// Takes a UD packet, whose receive is to start with `grh`.
    pub fn receive_datagram(
        &mut self,
        now: Time,
        host: &mut impl Host,
        packet: &PacketView,
        grh: &[u8; GRH_LEN],
    ) {
        let listening = self.service == Service::Ud && self.connected && self.state != State::Error;
        if listening && packet.service() == Some(Service::Ud) {
            self.respond(now, host, |responder, cx| responder.on_datagram(cx, packet, grh));
        }
    }

    /// What it has to send, be it bare or through its path.
    #[inline(always)]
    pub fn pending(&self) -> Pending {
        if !self.is_calm() {
            cold_path();
            self.pending_in_any_state()
        } else if self.requester.can_transmit_as_usual(&self.params, &self.negotiation) {
            Pending::Packets
        } else if self.responder.owes_ack() {
            Pending::Ack
        } else {
            Pending::Nothing
        }
    }

    /// Whether both halves are usual.
    #[inline(always)]
    pub(super) fn is_calm(&self) -> bool {
        debug_assert!(self.marks_hold());
        self.requester.is_usual() & self.responder.is_usual()
    }

    #[inline(never)]
    fn pending_in_any_state(&self) -> Pending {
        if self.negotiation.is_due() {
            Pending::Packets
        } else if self.is_held_by_pacer() {
            if self.responder.answer_is_next() {
                self.responder.pending()
            } else {
                Pending::Nothing
            }
        } else if self.has_request() {
            Pending::Packets
        } else {
            self.responder.pending()
        }
    }

    /// Whether the requester has a packet that may go, a probe included.
    #[inline(always)]
    pub(super) fn has_request(&self) -> bool {
        self.requester.owes_probe() && self.is_sending() || self.has_unsent_request()
    }

    #[inline(always)]
    pub(super) fn has_unsent_request(&self) -> bool {
        self.requester.can_transmit(&self.params, &self.negotiation)
            && self.is_sending()
            && !self.awaits_digests()
    }

    /// Whether the peer has yet to be told how a message ended. See also
    /// [`Path::owes_answer`](crate::Path::owes_answer).
    pub fn owes_answer(&self) -> bool {
        self.responder.owes_answer()
    }

    /// Whether its next packet tells the peer how a message ended.
    #[inline]
    pub fn answer_is_next(&self) -> bool {
        self.responder.answer_is_next()
    }

    /// Writes the next bare packet, from its BTH through its pad, and returns its length.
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
        let len = if self.streaming {
            self.transmit_parting(now, host, buffer)
        } else if self.congestion.is_paced() {
            self.transmit_paced(now, host, buffer)
        } else {
            self.transmit_packet(now, host, buffer, &mut None)
        };
        len.inspect(|_| self.tag(buffer))
    }

    fn transmit_parting(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let len = self.parting.then(|| self.transmit_response(now, host, buffer))?;
        self.parting &= len.is_some() && self.responder.owes_answer();
        len
    }

    /// Writes the next packet of either half. In a stream, its payload may be left in memory,
    /// as `extent` then says.
    ///
    /// An ACK goes ahead of any request, which may be the reply to what it acknowledges. The peer's
    /// program then sees its send complete before the reply arrives, as it does with other devices.
    #[inline(never)]
    pub(super) fn transmit_packet(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
        extent: &mut Option<Extent>,
    ) -> Option<usize> {
        if (std::mem::take(&mut self.responders_turn) || self.responder.answer_is_next())
            && let Some(len) = self.transmit_response(now, host, buffer)
        {
            return Some(len);
        }
        if self.requester.has_unsent()
            && let Some(sent) = self.transmit_request(now, host, buffer, extent)
        {
            self.responders_turn = self.responder.has_results();
            return Some(sent);
        }
        self.transmit_response(now, host, buffer)
    }

    #[inline(always)]
    fn transmit_request(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
        extent: &mut Option<Extent>,
    ) -> Option<usize> {
        if self.requester.is_usual() {
            self.request_as_usual(now, host, |half, cx| half.transmit(cx, buffer, extent))
        } else {
            self.request(now, host, |half, cx| half.transmit(cx, buffer, extent))
        }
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
        if self.responder.is_usual() {
            self.respond_as_usual(now, host, |responder, cx| responder.transmit_answer(cx, buffer))
        } else {
            self.respond(now, host, |responder, cx| responder.transmit(cx, buffer))
        }
    }

    /// As [`Self::transmit_packet`], but only an ACK or a NAK.
    #[inline]
    pub(super) fn transmit_answer(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if self.responder.answer_is_next() {
            self.respond(now, host, |responder, cx| responder.transmit_answer(cx, buffer))
        } else {
            None
        }
    }

    /// When [`Self::on_timeout`] is next needed.
    #[inline(always)]
    pub fn deadline(&self) -> Option<Time> {
        if self.is_calm() {
            self.requester.timer()
        } else {
            cold_path();
            self.deadline_in_any_state()
        }
    }

    #[inline(never)]
    fn deadline_in_any_state(&self) -> Option<Time> {
        let halves = sooner(self.requester.deadline(), self.responder.deadline());
        let rest = sooner(self.negotiation.deadline(), self.congestion.closed_until());
        sooner(halves, rest)
    }

    /// Whether [`Self::on_timeout`] would find the peer's answer to a request or a hello overdue.
    pub fn answer_is_overdue(&self, now: Time) -> bool {
        self.requester.is_overdue(now) || self.negotiation.deadline().is_some_and(|at| at <= now)
    }

    /// Waits for the overdue answers `until` then, and spends no retry on it.
    pub fn postpone_retries(&mut self, now: Time, until: Time) {
        self.requester.postpone(now, until);
        self.negotiation.postpone(now, until);
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host) {
        self.negotiation.on_timeout(now);
        self.advance_pacer(now);
        let sending = self.requester.outstanding() > 0;
        self.respond(now, host, |responder, cx| responder.on_timeout(cx, sending));
        self.request(now, host, |requester, cx| requester.on_timeout(cx));
    }
}
