//! PSNs that do not wrap, and what a response says of them.

use rfx_wire::{Headers, Mtu, Operation, Psn, Syndrome};

/// A packet's place in a connection. Its low 24 bits are the PSN.
pub type Place = i64;

pub fn psn(place: Place) -> Psn {
    Psn::new(place as u32)
}

pub fn nearest(to: Place, other: Psn) -> Place {
    to + Place::from(other.since(psn(to)))
}

/// The last place with this PSN that lies before `end`.
pub fn last_before(end: Place, other: Psn) -> Place {
    end - 1 - Place::from((psn(end - 1) - other.get()).get())
}

/// How many PSNs a request takes.
pub fn span(headers: &Headers, mtu: Mtu) -> Place {
    let read = headers.bth.opcode.operation() == Some(Operation::ReadRequest);
    headers.reth.filter(|_| read).map_or(1, |reth| mtu.packets(reth.len).into())
}

/// One past the newest packet that a response at `place` acknowledges, if only by implication.
pub fn acknowledged_end(headers: &Headers, place: Place) -> Place {
    match headers.aeth.map(|aeth| aeth.syndrome) {
        None | Some(Syndrome::Ack { .. }) => place + 1,
        Some(_) => place,
    }
}
