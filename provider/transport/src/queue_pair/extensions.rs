//! What a queue pair offers beyond RoCEv2, and what it has agreed with its peer.

use rfx_wire::{Features, Hello, Opcode, Packet, PacketView, Service};

use super::{QueuePair, State};
use crate::negotiation::{AskPacer, Negotiation};
use crate::{Agreement, CommitMode, Host, Offer, Reply, StageTimes, Time};

impl QueuePair {
    /// Has an RC queue pair negotiate from RTR on. Call it before that.
    ///
    /// Hellos leave through [`Self::transmit`], addressed to QP1. Give [`Self::receive`] those
    /// whose [`Hello::addressee`] is this queue pair.
    pub fn offer(&mut self, offer: Offer) {
        if self.service == Service::Rc && !self.connected {
            self.negotiation = Negotiation::new(offer);
        }
    }

    /// The features whose packets it accepts.
    #[inline]
    pub fn offered(&self) -> Features {
        self.negotiation.offered()
    }

    /// `None` until the peer has answered, and for ever with a stock peer.
    #[inline]
    pub fn agreement(&self) -> Option<Agreement> {
        self.negotiation.agreement()
    }

    /// Whether it is waiting for the answer to a hello.
    pub fn is_negotiating(&self) -> bool {
        self.negotiation.is_asking()
    }

    /// Asks the peer for a fresh hello, with retries. It may be called for every packet: at most
    /// one ask leaves in 8 ms.
    #[cold]
    pub fn renegotiate(&mut self, now: Time) {
        if self.connected && self.state != State::Error {
            self.expect_anything();
            self.negotiation.ask(now);
        }
    }

    /// Has a repeated ask wait for its place among those of the worker's other queue pairs.
    pub(crate) fn pace_asks(&mut self, now: Time, pacer: &mut AskPacer) {
        self.negotiation.pace(now, pacer);
    }

    /// The peer's commit mode, as it last told. A stock peer never does.
    pub fn peer_commit_mode(&self) -> Option<CommitMode> {
        self.negotiation.peer_mode.filter(|_| self.negotiation.has(Features::REFLECTION))
    }

    /// How many of our messages the peer has reported as placed, and not yet decided.
    pub fn awaiting_verdict(&self) -> usize {
        self.requester.awaiting_verdict()
    }

    /// The oldest reply that has come for work which was posted to keep it.
    #[inline]
    pub fn take_reply(&mut self) -> Option<Reply> {
        self.requester.as_usual().take_reply()
    }

    /// Those of the oldest message that has ended: one that was sent, or else one that was received.
    pub fn take_stage_times(&mut self) -> Option<StageTimes> {
        self.requester.take_stage_times().or_else(|| self.responder.take_stage_times())
    }

    #[inline(never)]
    pub(super) fn receive_reflection(
        &mut self,
        now: Time,
        host: &mut impl Host,
        view: &PacketView,
    ) {
        let packet = &view.packet();
        match packet.headers.bth.opcode {
            _ if !self.offered().contains(Features::REFLECTION) => {}
            Opcode::REPORT if self.distrusts(view) => self.renegotiate(now),
            Opcode::REPORT => self.request(now, host, |half, cx| half.on_report(cx, packet)),
            Opcode::PROBE => self.respond(now, host, |half, cx| half.on_probe(cx, packet)),
            Opcode::TIMES => self.requester.on_times(packet),
            _ => {}
        }
    }

    #[cold]
    pub(super) fn transmit_hello(&mut self, now: Time, buffer: &mut [u8]) -> Option<usize> {
        let mode = self.commit_settings().mode;
        self.negotiation.transmit(now, self.params.dest_qp, mode, buffer)
    }

    #[cold]
    pub(super) fn receive_hello(&mut self, now: Time, packet: &Packet) {
        let Some(hello) = Hello::from_packet(packet).filter(|_| self.connected) else { return };
        self.expect_anything();
        let before = self.negotiation.tags;
        let (expected, sent) = (self.responder.expected(), self.requester.sent_psns());
        if self.negotiation.receive(now, self.params.dest_qp, hello, expected, sent) {
            self.responder.on_hello();
            self.follow_negotiation(before);
            if self.negotiation.tags.ours != before.ours {
                self.end_streams();
            }
            self.path_news = true;
        }
    }
}
