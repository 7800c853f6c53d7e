//! The last packets of a queue pair. Of each, only what cannot be a key, an address or payload.

use rfx_transport::Time;
use rfx_wire::{Bth, Marks, Nak, Operation, Syndrome};
use serde::Serialize;

const LENGTH: usize = 16;

/// Bytes are kept as they came, and decoded only for a record.
#[derive(Debug, Default, Clone, Copy)]
struct Step {
    at: Time,
    /// The BTH's last four bytes: the PSN, and before it the byte to which marks move the opcode.
    end_of_bth: [u8; 4],
    /// The byte after the BTH, which is shown only if it is an ACK's syndrome.
    next: u8,
    opcode: u8,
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
        if let Some(&[opcode, .., a, b, c, d, next]) = packet.first_chunk::<{ Bth::LEN + 1 }>() {
            self.push(Step { at, end_of_bth: [a, b, c, d], next, opcode, sent });
        } else {
            self.note_lone_bth(at, sent, packet);
        }
    }

    #[inline(never)]
    fn note_lone_bth(&mut self, at: Time, sent: bool, packet: &[u8]) {
        if let Some(&[opcode, .., a, b, c, d]) = packet.first_chunk::<{ Bth::LEN }>() {
            self.push(Step { at, end_of_bth: [a, b, c, d], next: 0, opcode, sent });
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
        let [moved, high, middle, low] = self.end_of_bth;
        let (opcode, _) = Marks::unwrap(self.opcode, moved);
        let operation = opcode.operation();
        let answer = (operation == Some(Operation::Ack)).then(|| match self.next.into() {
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
            opcode: opcode.0,
            operation: operation.map(|operation| format!("{operation:?}")),
            psn: u32::from_be_bytes([0, high, middle, low]),
            answer,
        }
    }
}

#[cfg(test)]
mod tests {
    use rfx_wire::{Headers, Opcode, Psn, Qpn, Service};

    use super::*;

    #[test]
    fn a_packet_is_decoded_with_or_without_a_byte_after_its_bth() {
        let rnr_nak = [0x11, 0, 0xff, 0xff, 0, 0, 0, 2, 0x80, 1, 2, 3, 0x20];
        let mut trace = PacketTrace::default();
        (0..3).for_each(|cut| trace.note(Time(0), true, &rnr_nak[..rnr_nak.len() - cut]));
        let shown: Vec<_> = trace.headers(Time(0)).iter().map(|it| (it.psn, it.answer)).collect();
        assert_eq!(shown, [(0x010203, Some("rnr_nak")), (0x010203, Some("ack"))]);
    }

    #[test]
    fn a_marked_request_is_shown_with_its_own_opcode() {
        let opcode = Opcode::new(Service::Rc, Operation::SendOnly);
        let bth =
            Bth { marks: Marks::REQUIRE_COMMIT, ..Bth::new(opcode, Qpn::new(2), Psn::new(3)) };
        let mut packet = [0; 64];
        let (len, _) = Headers::from(bth).emit(4, &mut packet);
        assert_ne!(packet[0], opcode.0);
        let mut trace = PacketTrace::default();
        trace.note(Time(0), false, &packet[..len]);
        let [shown] = &trace.headers(Time(0))[..] else { panic!("one packet was noted") };
        assert_eq!((shown.opcode, shown.operation.as_deref()), (opcode.0, Some("SendOnly")));
    }
}
