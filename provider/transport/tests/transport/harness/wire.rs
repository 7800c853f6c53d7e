//! Packets that outlive their buffer, and responses in brief.

use std::fmt;

use rfx_wire::{
    Aeth, Bth, Headers, Hello, Msn, Nak, Opcode, Operation, Packet, Psn, Qpn, Report, Service,
    Syndrome,
};

use super::START;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owned {
    pub headers: Headers,
    pub payload: Vec<u8>,
}

impl Owned {
    pub fn new(operation: Operation, psn: Psn, payload: &[u8]) -> Self {
        let bth = Bth::new(Opcode::new(Service::Rc, operation), Qpn::default(), psn);
        Self { headers: bth.into(), payload: payload.to_vec() }
    }

    pub fn packet(&self) -> Packet<'_> {
        Packet { headers: self.headers, payload: &self.payload }
    }

    pub fn operation(&self) -> Operation {
        self.headers.bth.opcode.operation().expect("a defined opcode")
    }

    pub fn psn(&self) -> Psn {
        self.headers.bth.psn
    }

    /// The PSN, counted from [`START`].
    pub fn number(&self) -> i32 {
        self.psn().since(START)
    }

    pub fn syndrome(&self) -> Option<Syndrome> {
        let reported = Report::parse(&self.packet()).map(|(report, _)| report.aeth);
        self.headers.aeth.or(reported).map(|aeth| aeth.syndrome)
    }

    pub fn hello(&self) -> Option<Hello> {
        Hello::from_packet(&self.packet())
    }

    /// Whether a stock device would not know its opcode.
    pub fn is_vendors(&self) -> bool {
        self.headers.bth.opcode.0 >= 0xc0 || !self.headers.bth.marks.is_empty()
    }

    pub fn answer(&self) -> Option<Answer> {
        let number = self.number();
        let opcode = self.headers.bth.opcode;
        let operation =
            if opcode == Opcode::REPORT { Operation::Ack } else { opcode.operation()? };
        Some(match (operation, self.syndrome()) {
            (Operation::Ack, Some(Syndrome::Nak(nak))) => Answer::Nak(nak, number),
            (Operation::Ack, Some(Syndrome::Rnr(_))) => Answer::Rnr(number),
            (Operation::Ack, _) => Answer::Ack(number),
            (operation, _) if operation.is_response() => Answer::Result(number),
            _ => return None,
        })
    }
}

impl From<Packet<'_>> for Owned {
    fn from(packet: Packet) -> Self {
        Self { headers: packet.headers, payload: packet.payload.to_vec() }
    }
}

impl fmt::Display for Owned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (opcode, number) = (self.headers.bth.opcode, self.number());
        if let Some(hello) = self.hello() {
            return write!(f, "{hello:?}");
        }
        if let Some((report, list)) = Report::parse(&self.packet()) {
            return write!(f, "{report:?}({number}) {:?}", list.collect::<Vec<_>>());
        }
        match self.answer() {
            _ if opcode.operation().is_none() => write!(f, "{:#x}({number})", opcode.0),
            Some(Answer::Result(_)) | None => {
                write!(f, "{:?}({}), {} B", self.operation(), self.number(), self.payload.len())
            }
            Some(answer) => write!(f, "{answer:?}"),
        }
    }
}

/// A response, and its PSN counted from [`START`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Ack(i32),
    Nak(Nak, i32),
    Rnr(i32),
    /// A READ response or an atomic's ACK.
    Result(i32),
}

/// An ACK or NAK for the PSN that is `number` after [`START`].
pub fn ack_packet(syndrome: Syndrome, number: i32) -> Owned {
    let mut packet = Owned::new(Operation::Ack, START + number.cast_unsigned(), &[]);
    packet.headers.aeth = Some(Aeth { syndrome, msn: Msn::default() });
    packet
}
