//! The delivery frames of older captures, in which each connection had frames of its own.

use rfx_wire::{Opcode, Packet};

const DATA: Opcode = Opcode(0xf0);
const LAST: Opcode = Opcode(0xf2);
const HEADER_LEN: usize = 20;
/// The bit with which a hello offered them, and the byte of the hello that has it.
const FEATURE: u8 = 4;
const FEATURE_AT: usize = 51;

/// How far a stream could run ahead of what was acknowledged.
pub const MAX_SPAN: u32 = 2 << 20;

pub fn is_frame(opcode: Opcode) -> bool {
    (DATA.0..=LAST.0).contains(&opcode.0)
}

pub fn is_offered(hello: &Packet) -> bool {
    hello.payload.get(FEATURE_AT).is_some_and(|bits| bits & FEATURE != 0)
}

#[derive(Debug)]
pub struct Frame<'a> {
    pub tag: u32,
    /// The first byte of the other direction's stream that is missing.
    pub acknowledged: u32,
    /// Stream bytes and their offset, unless the frame is a status or padding.
    pub data: Option<(u32, &'a [u8])>,
}

impl<'a> Frame<'a> {
    pub fn parse(packet: &Packet<'a>) -> Option<Self> {
        let (header, body) = packet.payload.split_first_chunk::<HEADER_LEN>()?;
        let word = |index: usize| u32::from_be_bytes(header.as_chunks().0[index]);
        let data = (packet.headers.bth.opcode == DATA).then_some((word(1), body));
        body.len().is_multiple_of(4).then_some(Self { tag: word(0), acknowledged: word(2), data })
    }
}
