//! The last packets of a queue pair. Of each, only what cannot be a key, an address or payload.

use rfx_transport::Time;
use rfx_wire::{Bth, Nak, Opcode, Operation, Syndrome};
use serde::Serialize;

const LENGTH: usize = 16;

/// Bytes are kept as they came, and decoded only for a record.
#[derive(Debug, Default, Clone, Copy)]
struct Step {
    at: Time,
    /// The BTH's last three bytes, and the one after it. That is shown only if it is an ACK's syndrome.
    psn_and_next: [u8; 4],
    opcode: Opcode,
    sent: bool,
}

#[derive(Debug, Default, Clone)]
pub(crate) struct PacketTrace {
    steps: [Step; LENGTH],
    count: usize,
}

/// A packet, as a record shows it.
#[derive(Debug, Serialize)]
pub(crate) struct Header {
    age_us: u64,
    direction: &'static str,
    opcode: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    operation: Option<String>,
    psn: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    answer: Option<&'static str>,
}

impl PacketTrace {
    /// `packet` starts with its BTH.
    #[inline(always)]
    pub fn note(&mut self, at: Time, sent: bool, packet: &[u8]) {
        if let Some(head) = packet.first_chunk::<{ Bth::LEN + 1 }>() {
            let psn_and_next = *head.last_chunk().expect("it is longer than that");
            self.push(Step { at, psn_and_next, opcode: Opcode(head[0]), sent });
        } else {
            self.note_lone_bth(at, sent, packet);
        }
    }

    #[inline(never)]
    fn note_lone_bth(&mut self, at: Time, sent: bool, packet: &[u8]) {
        if let Some(&[opcode, .., high, middle, low]) = packet.first_chunk::<{ Bth::LEN }>() {
            let psn_and_next = [high, middle, low, 0];
            self.push(Step { at, psn_and_next, opcode: Opcode(opcode), sent });
        }
    }

    #[inline(always)]
    fn push(&mut self, step: Step) {
        let count = self.count;
        self.count = count + 1;
        self.steps[count % LENGTH] = step;
    }

    /// Oldest first.
    pub fn headers(&self, now: Time) -> Vec<Header> {
        let steps = (self.count.saturating_sub(LENGTH)..self.count).map(|n| self.steps[n % LENGTH]);
        steps.map(|step| step.header(now)).collect()
    }
}

impl Step {
    fn header(self, now: Time) -> Header {
        let operation = self.opcode.operation();
        let [high, middle, low, next_byte] = self.psn_and_next;
        let answer = (operation == Some(Operation::Ack)).then(|| match next_byte.into() {
            Syndrome::Ack { .. } => "ack",
            Syndrome::Rnr(_) => "rnr_nak",
            Syndrome::Nak(Nak::Sequence) => "nak_sequence",
            Syndrome::Nak(Nak::InvalidRequest) => "nak_invalid_request",
            Syndrome::Nak(Nak::RemoteAccess) => "nak_remote_access",
            Syndrome::Nak(Nak::RemoteOperation) => "nak_remote_operation",
            Syndrome::Reserved(_) => "reserved",
        });
        Header {
            age_us: (now - self.at).as_micros() as u64,
            direction: if self.sent { "out" } else { "in" },
            opcode: self.opcode.0,
            operation: operation.map(|operation| format!("{operation:?}")),
            psn: u32::from_be_bytes([0, high, middle, low]),
            answer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_decoded_with_or_without_a_byte_after_its_bth() {
        let rnr_nak = [0x11, 0, 0xff, 0xff, 0, 0, 0, 2, 0x80, 1, 2, 3, 0x20];
        let mut trace = PacketTrace::default();
        (0..3).for_each(|cut| trace.note(Time(0), true, &rnr_nak[..rnr_nak.len() - cut]));
        let shown: Vec<_> = trace.headers(Time(0)).iter().map(|it| (it.psn, it.answer)).collect();
        assert_eq!(shown, [(0x010203, Some("rnr_nak")), (0x010203, Some("ack"))]);
    }
}
