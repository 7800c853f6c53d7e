//! The last packets of a queue pair. Of each, only what cannot be a key, an address or payload.

use rfx_transport::Time;
use rfx_wire::{Bth, Nak, Opcode, Operation, Packet, Syndrome};
use serde::Serialize;

const LENGTH: usize = 16;

#[derive(Debug, Default, Clone, Copy)]
struct Step {
    at: Time,
    psn: u32,
    opcode: Opcode,
    /// What follows the BTH, which is shown only if that is an ACK's syndrome.
    next_byte: u8,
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
    #[inline]
    pub fn received(&mut self, at: Time, packet: &Packet) {
        let Bth { opcode, psn, .. } = packet.headers.bth;
        let next_byte = packet.headers.aeth.map_or(0, |aeth| aeth.syndrome.into());
        self.push(Step { at, psn: psn.get(), opcode, next_byte, sent: false });
    }

    /// `packet` starts with its BTH.
    #[inline]
    pub fn note(&mut self, at: Time, sent: bool, packet: &[u8]) {
        if let Some(&[opcode, .., high, middle, low]) = packet.first_chunk::<{ Bth::LEN }>() {
            let next_byte = packet.get(Bth::LEN).copied().unwrap_or(0);
            let psn = u32::from_be_bytes([0, high, middle, low]);
            self.push(Step { at, psn, opcode: Opcode(opcode), next_byte, sent });
        }
    }

    #[inline]
    fn push(&mut self, step: Step) {
        self.steps[self.count % LENGTH] = step;
        self.count += 1;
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
        let answer = (operation == Some(Operation::Ack)).then(|| match self.next_byte.into() {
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
            psn: self.psn,
            answer,
        }
    }
}
