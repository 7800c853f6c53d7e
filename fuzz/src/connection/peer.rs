//! The peer's steps: packets, well-formed or not, each in a frame with a valid ICRC.

use std::net::Ipv4Addr;

use rfx_transport::Sge;
use rfx_wire::{
    Aeth, AtomicEth, Bth, Envelope, Frame, Headers, Ip, Msn, Opcode, Operation, Packet, Position,
    Psn, Qpn, Reth, Service, Syndrome,
};

use super::input::{Near, Stray, Verb};
use super::place::{self, Place};
use super::{Depth, World, trace};

/// More than the largest path MTU, as a link with jumbo frames can deliver.
const MAX_PAYLOAD: u32 = 4200;
pub const FRAME_LEN: usize = MAX_PAYLOAD as usize + 256;
/// A longer message is cut off here.
const MAX_PACKETS: u32 = 300;
const NOWHERE: Sge = Sge { key: 0, addr: 0, len: 0 };

const ENVELOPE: Envelope = Envelope {
    source_mac: [2; 6],
    destination_mac: [4; 6],
    vlan: None,
    ip: Ip::V4 {
        source: Ipv4Addr::new(192, 0, 2, 1),
        destination: Ipv4Addr::new(192, 0, 2, 2),
        id: 0,
        dont_fragment: true,
    },
    traffic_class: 0,
    hop_limit: 64,
    source_port: 0xc000,
    udp_checksum: 0,
};

impl World {
    pub(super) fn request(&mut self, verb: Verb, times: usize, lose: Option<u8>) {
        let start = self.script.len();
        let mut at = self.inbound.expected;
        for _ in 0..times {
            if self.script.len() - start < self.budget {
                at = self.write_script(verb, at);
            }
        }
        let lost = lose.map(|n| start + usize::from(n) % (self.script.len() - start).max(1));
        self.play((start..self.script.len()).filter(|&index| Some(index) != lost));
    }

    pub(super) fn resend(&mut self, back: u8, packets: usize) {
        let back = if back < 192 { back % 8 } else { back };
        let from = self.inbound.expected - Place::from(back);
        let mtu = self.qp.params.mtu;
        let offset = |headers: &Headers| from - place::nearest(from, headers.bth.psn);
        let covers = |headers: &Headers| (0..place::span(headers, mtu)).contains(&offset(headers));
        let Some(start) = self.script.iter().rposition(|(headers, _)| covers(headers)) else {
            return;
        };
        // A READ is resumed where its response broke off.
        let (mut headers, len) = self.script[start];
        let skipped = offset(&headers) as u32 * mtu.bytes();
        headers.bth.psn = place::psn(from);
        if let Some(reth) = &mut headers.reth {
            (reth.addr, reth.len) = (reth.addr.wrapping_add(skipped.into()), reth.len - skipped);
        }
        self.deliver(&headers, len);
        self.play((start + 1..self.script.len()).take(packets - 1));
    }

    pub(super) fn answer(&mut self, packets: usize) {
        for _ in 0..packets {
            let Some((operation, at, len)) = self.outbound.next_answer(self.qp.params.mtu) else {
                return;
            };
            self.deliver(&headers(rc(operation), place::psn(at), NOWHERE, Syndrome::ACK), len);
        }
    }

    pub(super) fn acknowledge(&mut self, near: Near, syndrome: u8) {
        let psn = self.resolve(near, true);
        self.deliver(&headers(rc(Operation::Ack), psn, NOWHERE, likely_syndrome(syndrome)), 0);
    }

    pub(super) fn stray(&mut self, stray: Stray) {
        let (opcode, mtu) = (Opcode(stray.opcode()), self.qp.params.mtu);
        let psn = self.resolve(stray.psn, opcode.operation().is_some_and(Operation::is_response));
        let range = self.device.range(stray.spot, stray.len.bytes(mtu));
        let mut headers = headers(opcode, psn, range, likely_syndrome(stray.syndrome));
        headers.bth.ack_req = stray.ack_req;
        self.deliver(&headers, stray.payload.bytes(mtu).min(MAX_PAYLOAD));
    }

    /// Adds one request's packets to the script, and returns the place after them.
    fn write_script(&mut self, verb: Verb, first: Place) -> Place {
        let mtu = self.qp.params.mtu;
        let range = self.target(verb);
        let packets = match verb {
            Verb::Send { .. } | Verb::Write { .. } => mtu.packets(range.len),
            Verb::Read { .. } | Verb::Atomic { .. } => 1,
        };
        let mut at = first;
        for index in 0..packets.min(MAX_PACKETS) {
            let position = Position::new(index == 0, index + 1 == packets);
            let len = mtu.bytes().min(range.len - index * mtu.bytes());
            let (operation, len) = match verb {
                Verb::Send { immediate, .. } => (Operation::send(position, immediate), len),
                Verb::Write { immediate, .. } => (Operation::write(position, immediate), len),
                Verb::Read { .. } => (Operation::ReadRequest, 0),
                Verb::Atomic { swap: true, .. } => (Operation::CompareSwap, 0),
                Verb::Atomic { .. } => (Operation::FetchAdd, 0),
            };
            let mut headers = headers(rc(operation), place::psn(at), range, Syndrome::ACK);
            headers.bth.ack_req = position.is_last();
            at += place::span(&headers, mtu);
            self.script.push((headers, len));
        }
        at
    }

    fn play(&mut self, indices: impl Iterator<Item = usize>) {
        for index in indices.take(self.budget) {
            let (headers, len) = self.script[index];
            self.deliver(&headers, len);
        }
    }

    fn resolve(&self, near: Near, response: bool) -> Psn {
        let (due, edge) = if response {
            (self.outbound.due(), self.outbound.sent - 1)
        } else {
            (self.inbound.expected, self.inbound.held().unwrap_or(self.inbound.expected - 1))
        };
        // Half of all offsets are 0, and the rest mostly small.
        let small = |n: i8| Place::from(if n % 2 == 0 { 0 } else { n / 16 });
        place::psn(match near {
            Near::Due(n) => due + small(n),
            Near::Edge(n) => edge + small(n),
            Near::Opposite(n) => due + (1 << 23) + small(n),
            Near::Anywhere(psn) => psn.into(),
        })
    }

    fn deliver(&mut self, headers: &Headers, payload_len: u32) {
        let mut bytes = std::mem::take(&mut self.frame);
        let (len, _) = headers.emit(payload_len as usize, &mut bytes[ENVELOPE.packet_offset()..]);
        let len = ENVELOPE.seal(&mut bytes, len);
        self.receive(&Frame::parse(&bytes[..len]).expect("our own frame was refused").packet);
        self.frame = bytes;
    }

    fn receive(&mut self, packet: &Packet) {
        trace("    took", &(packet.headers, packet.payload.len()));
        self.budget = self.budget.saturating_sub(1);
        self.longest_payload = self.longest_payload.max(packet.payload.len());
        let Bth { opcode, psn, .. } = packet.headers.bth;
        let (mtu, expected) = (self.qp.params.mtu, self.qp.psns().1);
        let response = opcode.operation().filter(|operation| operation.is_response());
        if let (Some(operation), Some(Service::Rc)) = (response, opcode.service()) {
            self.outbound.on_response(operation, packet, mtu);
        }

        self.call(|qp, now, device| packet.with_view(|packet| qp.receive(now, device, packet)));
        let span = place::span(&packet.headers, mtu);
        if response.is_none() && psn == expected {
            if self.qp.psns().1 != expected && self.qp.psns().1 == expected + span as u32 {
                self.inbound.on_accepted(&packet.headers, span, self.qp.commit_settings().mode);
            } else if self.qp.undecided() > 0 && opcode.service() == Some(Service::Rc) {
                self.depth |= Depth::BACKLOG_OVERFLOWED;
            }
        }
        self.audit();
    }
}

fn rc(operation: Operation) -> Opcode {
    Opcode::new(Service::Rc, operation)
}

/// The four NAKs get a quarter of the codes, not four of them.
fn likely_syndrome(code: u8) -> Syndrome {
    if code >= 0xc0 { 0x60 | code & 3 } else { code }.into()
}

/// The headers that `opcode` carries.
fn headers(opcode: Opcode, psn: Psn, range: Sge, syndrome: Syndrome) -> Headers {
    let mut blank = [0; 64];
    blank[0] = opcode.0;
    let blank = Packet::parse(&blank).expect("64 bytes hold any headers").headers;
    let Sge { key: rkey, addr, len } = range;
    Headers {
        bth: Bth::new(opcode, Qpn::new(0x4321), psn),
        reth: blank.reth.and(Some(Reth { addr, rkey, len })),
        atomic: blank.atomic.and(Some(AtomicEth { addr, rkey, swap_or_add: 1, compare: 0 })),
        aeth: blank.aeth.and(Some(Aeth { syndrome, msn: Msn::default() })),
        ..blank
    }
}
