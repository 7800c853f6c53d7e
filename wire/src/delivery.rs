//! The frames of the delivery layer, which carries packets between rfx devices as a byte stream.
//!
//! Each is a BTH, whose PSN counts the frames sent, a [`Header`], and then stream bytes, ranges
//! or padding. The stream is a run of records: a [`record`] prefix and an ordinary packet.

use core::ops::Range;

use crate::{Bth, Error, Opcode, Packet, Psn};

/// Stream bytes.
pub const DATA: Opcode = Opcode(0xf0);
/// The ranges that have arrived beyond the first gap.
pub const STATUS: Opcode = Opcode(0xf1);
/// Padding, to find out whether the path carries a frame this long.
pub const PADDED: Opcode = Opcode(0xf2);

/// What comes before a frame's body.
pub const OVERHEAD: usize = Bth::LEN + Header::LEN;
/// The bytes that one range takes in a [`STATUS`] frame.
pub const RANGE_LEN: usize = 8;
/// How far the stream may run ahead of what is acknowledged, in bytes.
pub const MAX_SPAN: usize = 2 << 20;

const WHOLE: u32 = 1 << 31;

#[inline]
pub fn is_frame(opcode: Opcode) -> bool {
    (DATA.0..=PADDED.0).contains(&opcode.0)
}

/// Ties a frame to one connection and one direction of it.
pub fn tag(sender_epoch: u32, receiver_epoch: u32) -> u32 {
    sender_epoch.rotate_left(16) ^ receiver_epoch
}

/// Where a frame's bytes belong, and what its sender has received.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub tag: u32,
    /// In [`DATA`], the stream offset of the body. In [`STATUS`], the length of a [`PADDED`]
    /// packet that has come since the last, or 0.
    pub offset: u32,
    /// The offset of the first byte that is missing.
    pub acknowledged: u32,
    /// Nothing has arrived beyond what this frame reports.
    pub whole: bool,
    /// The number of the newest frame that has arrived.
    pub echo: Psn,
    /// How long ago that was, in microseconds. The highest value means "not known".
    pub delay: u16,
    /// How many frames the peer's device may have on their way to this one.
    pub credit: u16,
}

impl Header {
    pub const LEN: usize = 20;

    /// Writes `bth` and the header, and returns the room for the body.
    #[inline]
    pub fn emit<'a>(&self, bth: Bth, buffer: &'a mut [u8]) -> &'a mut [u8] {
        let (head, body) = buffer.split_at_mut(OVERHEAD);
        head[..Bth::LEN].copy_from_slice(&crate::header::Field::encode(bth));
        let words = [
            self.tag,
            self.offset,
            self.acknowledged,
            if self.whole { WHOLE } else { 0 } | self.echo.get(),
            u32::from(self.delay) << 16 | u32::from(self.credit),
        ];
        for (bytes, word) in head[Bth::LEN..].as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_be_bytes();
        }
        body
    }

    /// Returns a frame's header and its body.
    #[inline]
    pub fn parse<'a>(packet: &Packet<'a>) -> Result<(Self, &'a [u8]), Error> {
        let (head, body) =
            packet.payload.split_first_chunk::<{ Self::LEN }>().ok_or(Error::Truncated)?;
        if !body.len().is_multiple_of(4) {
            return Err(Error::Malformed);
        }
        let word = |index: usize| u32::from_be_bytes(head.as_chunks().0[index]);
        let header = Self {
            tag: word(0),
            offset: word(1),
            acknowledged: word(2),
            whole: word(3) & WHOLE != 0,
            echo: Psn::new(word(3)),
            delay: (word(4) >> 16) as u16,
            credit: word(4) as u16,
        };
        Ok((header, body))
    }
}

/// The ranges in the body of a [`STATUS`] frame, lowest first.
pub fn ranges(body: &[u8]) -> impl Iterator<Item = Range<u32>> {
    body.as_chunks::<RANGE_LEN>().0.iter().map(|&bytes| {
        let both = u64::from_be_bytes(bytes);
        (both >> 32) as u32..both as u32
    })
}

pub fn encode_range(range: Range<u32>) -> [u8; RANGE_LEN] {
    (u64::from(range.start) << 32 | u64::from(range.end)).to_be_bytes()
}

/// What stands before each packet in the stream: its length, and the complement of that.
pub mod record {
    use crate::Bth;

    pub const PREFIX_LEN: usize = 4;
    /// The most header bytes that a packet in the stream has.
    pub const MAX_HEADERS: usize = 128;
    pub const MAX_PACKET: usize = 4096 + MAX_HEADERS;

    #[inline]
    pub fn prefix(packet_len: usize) -> [u8; PREFIX_LEN] {
        let len = packet_len as u16;
        (u32::from(len) << 16 | u32::from(!len)).to_be_bytes()
    }

    /// `None` if this is no prefix.
    #[inline]
    pub fn packet_len(bytes: [u8; PREFIX_LEN]) -> Option<usize> {
        let len = usize::from(u16::from_be_bytes([bytes[0], bytes[1]]));
        let possible = (Bth::LEN..=MAX_PACKET).contains(&len) && len.is_multiple_of(4);
        (possible && prefix(len) == bytes).then_some(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Qpn;

    #[test]
    fn a_header_has_the_documented_bytes() {
        let header = Header {
            tag: tag(0x0001_0002, 0x0010_0020),
            offset: 0x0a0b_0c0c,
            acknowledged: 0x40,
            whole: true,
            echo: Psn::new(7),
            delay: 0x0102,
            credit: 0x0304,
        };
        let mut bytes = [0; OVERHEAD];
        header.emit(Bth::new(DATA, Qpn::new(5), Psn::new(9)), &mut bytes);
        let expected = [0, 0x12, 0, 0x21, 10, 11, 12, 12, 0, 0, 0, 0x40, 0x80, 0, 0, 7, 1, 2, 3, 4];
        assert_eq!(bytes[Bth::LEN..], expected);
        assert_eq!(Header::parse(&Packet::parse(&bytes).unwrap()), Ok((header, &[][..])));
    }

    #[test]
    fn no_flipped_bit_leaves_a_prefix() {
        let good = u32::from_be_bytes(record::prefix(1036));
        assert_eq!(record::packet_len(good.to_be_bytes()), Some(1036));
        assert!((0..32).all(|bit| record::packet_len((good ^ 1 << bit).to_be_bytes()).is_none()));
    }
}
