//! Makes an honest responder look like one that breaks a wire rule of docs/commit.md.

use std::collections::BTreeSet;

use rfx_wire::{Nak, Syndrome};

use crate::harness::{Answer, Endpoint, Owned, ack_packet, ms};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Breach {
    AcksTheHeldPsn,
    NaksBehindTheHeldPsn,
    AcksOnlyWholeMessages,
    RepeatsNoAck,
    AcksAResult,
    SendsRnrToAnyPeer,
    KeepsSendingSequenceNaks,
    IgnoresDuplicates,
    AcksOnlyOnce,
    RejectsTheNextMessageToo,
    RejectsWhatWasSeen,
    HoldsForEver,
    LeavesTheAckBehind,
    CommitsByHangingUp,
}

pub struct Saboteur {
    breach: Breach,
    /// The last packets of the SENDs and WRITEs so far.
    message_ends: BTreeSet<i32>,
    /// What the responder sent last, and whether a request has come since.
    previous: Option<Answer>,
    asked: bool,
    pub hung_up: bool,
}

impl Saboteur {
    pub fn new(breach: Breach, responder: &mut Endpoint) -> Self {
        responder.configure(|settings| match breach {
            Breach::SendsRnrToAnyPeer => settings.peer_rnr_retry = Some(7),
            Breach::HoldsForEver => settings.hold_limit = ms(1 << 40),
            _ => {}
        });
        Self { breach, message_ends: [-1].into(), previous: None, asked: false, hung_up: false }
    }

    pub fn observe(&mut self, packet: &Owned) {
        let operation = packet.operation();
        self.asked |= !operation.is_response();
        if (operation.is_send() || operation.is_write()) && operation.position().is_last() {
            self.message_ends.insert(packet.number());
        }
    }

    /// What goes on the wire in place of `packet`.
    pub fn tamper(&mut self, packet: Owned, holding: bool) -> Option<Owned> {
        use Answer::Ack;
        use Breach::*;

        let Some(answer) = packet.answer() else { return Some(packet) };
        let repeated = self.previous.replace(answer) == Some(answer);
        let asked = std::mem::take(&mut self.asked);
        let ack = |number| Some(ack_packet(Syndrome::ACK, number));
        let nak = |nak, number| Some(ack_packet(Syndrome::Nak(nak), number));
        match (self.breach, answer) {
            (AcksTheHeldPsn, Ack(n)) if holding => ack(n + 1),
            (NaksBehindTheHeldPsn, Ack(n)) if holding => nak(Nak::Sequence, n + 2),
            (AcksOnlyWholeMessages, Ack(n)) => ack(*self.message_ends.range(..=n).next_back()?),
            (RepeatsNoAck, Ack(_)) if holding && repeated && !asked => None,
            (AcksAResult, Answer::Result(n)) if holding && repeated => ack(n),
            (KeepsSendingSequenceNaks, Ack(n)) if holding && repeated => nak(Nak::Sequence, n + 1),
            (IgnoresDuplicates, Ack(_)) if !holding && repeated => None,
            (AcksOnlyOnce, Ack(_)) if !holding && repeated && !asked => None,
            (RejectsTheNextMessageToo, Answer::Nak(Nak::RemoteOperation, n)) if repeated => {
                nak(Nak::RemoteOperation, n + 1)
            }
            (RejectsWhatWasSeen, Answer::Nak(Nak::InvalidRequest, n)) => {
                nak(Nak::RemoteOperation, n)
            }
            (LeavesTheAckBehind, _) if self.hung_up => None,
            (CommitsByHangingUp, Answer::Nak(_, n)) if self.hung_up => ack(n),
            _ => Some(packet),
        }
    }
}
