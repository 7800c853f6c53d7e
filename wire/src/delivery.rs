//! The frames of a path, which carries the packets of many queue pairs between two rfx devices.
//!
//! A frame is a BTH, a [`Header`] and a body. Each direction of a connection is a byte stream of
//! [`record`]s, and a data frame's body is a run of [`Chunk`]s of such streams.

use core::ops::Range;

use crate::header::{Field, get, put};
use crate::{Bth, Error, Opcode, Packet, Psn, Qpn};

/// Chunks of streams.
pub const DATA: Opcode = Opcode(0xf4);
/// The older ranges of frames that have arrived.
pub const STATUS: Opcode = Opcode(0xf5);
/// Padding, to find out whether the path carries a frame this long.
pub const PADDED: Opcode = Opcode(0xf6);

/// What the ends of a path tell each other of their offload sockets. It has a frame's header, of which
/// only the ids count, and no number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OffloadSignal {
    /// It is sent to the offload socket, to find out whether anything gets there.
    Trial = 0xf7,
    /// A trial has arrived.
    Open = 0xf8,
    /// The frames after this one go to the offload socket.
    Switch = 0xf9,
}

impl OffloadSignal {
    pub fn of(opcode: Opcode) -> Option<Self> {
        [Self::Trial, Self::Open, Self::Switch].into_iter().find(|it| it.opcode() == opcode)
    }

    pub fn opcode(self) -> Opcode {
        Opcode(self as u8)
    }
}

/// What comes before a frame's body.
pub const OVERHEAD: usize = Bth::LEN + Header::LEN;
/// The bytes that one range takes in a [`STATUS`] frame.
pub const RANGE_LEN: usize = 4;
/// How many bytes a path's streams together may run ahead of the oldest that has not arrived.
pub const MAX_SPAN: usize = 32 << 20;

#[inline]
pub fn is_frame(opcode: Opcode) -> bool {
    (DATA.0..=PADDED.0).contains(&opcode.0)
}

/// One end of a path, as a hello names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct End {
    /// Where its frames are addressed. It is no queue pair's number.
    pub qpn: Qpn,
    /// Never 0. It differs for each pair of addresses and class of traffic, and after a restart.
    pub id: u32,
    /// The UDP port of its device's offload socket, or 0 if that has none.
    pub offload_port: u16,
}

/// A frame's number, and its sender's report of the frames that it has received.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// The ids of the sender's and the receiver's [`End`].
    pub from: u32,
    pub to: u32,
    /// It has 56 bits, of which the low 24 are the BTH's PSN.
    pub number: u64,
    /// The sender wants a report at once.
    pub ack_req: bool,
    /// The sender has long had no report, so the receiver should try another UDP source port.
    pub reroute: bool,
    /// The sender needs no report of frames that lie more than this many before this one.
    pub horizon: u16,
    /// The low bits of the highest frame number that has arrived.
    pub largest: u32,
    /// How many frames in a row have arrived, up to that one. With 0, the frame reports nothing.
    pub run: u16,
    /// How long ago that one came, in units of [`Self::DELAY_UNIT_NS`]. 255 means "longer".
    pub delay: u8,
    /// It grows by one whenever each of the sender's waiting queue pairs has had a turn.
    pub round: u8,
    /// How many of the receiver's frames may lie unread in the sender's ring.
    pub credit: u16,
}

impl Header {
    pub const LEN: usize = 24;
    pub const DELAY_UNIT_NS: u64 = 4000;

    /// Writes the BTH and the header at the start of `buffer`.
    #[inline(always)]
    pub fn emit(&self, opcode: Opcode, to: Qpn, buffer: &mut [u8]) {
        let (bth, bytes) = buffer[..OVERHEAD].split_at_mut(Bth::LEN);
        let (ack_req, solicited, psn) = (self.ack_req, self.reroute, Psn::new(self.number as u32));
        bth.copy_from_slice(&Bth { ack_req, solicited, ..Bth::new(opcode, to, psn) }.encode());
        put(bytes, 0, self.from);
        put(bytes, 4, self.to);
        put(bytes, 8, (self.number >> 24) as u32);
        put(bytes, 12, self.largest);
        put(bytes, 16, self.run);
        put(bytes, 18, self.horizon);
        (bytes[20], bytes[21]) = (self.delay, self.round);
        put(bytes, 22, self.credit);
    }

    /// Returns a frame's header and its body.
    pub fn parse<'a>(packet: &Packet<'a>) -> Result<(Self, &'a [u8]), Error> {
        let (header, body) = packet.payload.split_first_chunk().ok_or(Error::Truncated)?;
        Ok((packet.with_view(|view| PathFrame { bth: view.bth, header, body }.header()), body))
    }
}

/// A frame of a path, whose [`Header`] is decoded only as it is asked for.
#[derive(Debug, Clone, Copy)]
pub struct PathFrame<'a> {
    bth: &'a [u8; Bth::LEN],
    header: &'a [u8; Header::LEN],
    pub body: &'a [u8],
}

macro_rules! fields {
    ($($name:ident: $type:ty = $at:literal,)*) => {$(
        #[inline(always)]
        pub fn $name(&self) -> $type {
            get(self.header, $at)
        }
    )*};
}

impl<'a> PathFrame<'a> {
    /// `bytes` are a packet whose opcode is that of [a frame](is_frame), or of an [`OffloadSignal`].
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let (bth, rest) = bytes.split_first_chunk::<{ Bth::LEN }>().ok_or(Error::Truncated)?;
        let (header, body) = rest.split_first_chunk().ok_or(Error::Truncated)?;
        // All that a frame holds is a multiple of four bytes long, so it has no pad.
        let is_sound = bth[Bth::FLAGS] & (Bth::PAD | Bth::VERSION) == 0;
        (is_sound && bytes.len().is_multiple_of(4))
            .then_some(Self { bth, header, body })
            .ok_or(Error::Malformed)
    }

    fields! {
        from: u32 = 0,
        to: u32 = 4,
        largest: u32 = 12,
        run: u16 = 16,
        horizon: u16 = 18,
        delay: u8 = 20,
        round: u8 = 21,
        credit: u16 = 22,
    }

    #[inline(always)]
    pub fn opcode(&self) -> Opcode {
        Opcode(self.bth[0])
    }

    #[inline(always)]
    pub fn in_default_partition(&self) -> bool {
        get::<u16, 2>(self.bth, 2) | 0x8000 == Bth::DEFAULT_PKEY
    }

    #[inline(always)]
    pub fn dest_qp(&self) -> Qpn {
        Qpn::new(get(self.bth, 4))
    }

    #[inline(always)]
    pub fn number(&self) -> u64 {
        let low = Psn::new(get(self.bth, 8));
        u64::from(get::<u32, 4>(self.header, 8)) << 24 | u64::from(low.get())
    }

    #[inline(always)]
    pub fn ack_req(&self) -> bool {
        self.bth[8] & 0x80 != 0
    }

    #[inline(always)]
    pub fn reroute(&self) -> bool {
        self.bth[Bth::FLAGS] & 0x80 != 0
    }

    pub fn header(&self) -> Header {
        Header {
            from: self.from(),
            to: self.to(),
            number: self.number(),
            ack_req: self.ack_req(),
            reroute: self.reroute(),
            largest: self.largest(),
            run: self.run(),
            horizon: self.horizon(),
            delay: self.delay(),
            round: self.round(),
            credit: self.credit(),
        }
    }
}

/// A stretch of one connection's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk<'a> {
    /// The receiving queue pair, and the tag that it gave in its hello.
    pub qpn: Qpn,
    pub tag: u16,
    /// The place of `bytes` in the stream, modulo 2³². It and their length are multiples of 4.
    pub offset: u32,
    pub bytes: &'a [u8],
}

impl<'a> Chunk<'a> {
    pub const HEADER_LEN: usize = 12;

    #[inline(always)]
    pub fn header(qpn: Qpn, tag: u16, offset: u32, len: usize) -> [u8; Chunk::HEADER_LEN] {
        let mut bytes = [0; Chunk::HEADER_LEN];
        put(&mut bytes, 0, qpn.get());
        put(&mut bytes, 4, tag);
        put(&mut bytes, 6, len as u16);
        put(&mut bytes, 8, offset);
        bytes
    }

    /// The chunks in the body of a [`DATA`] frame. A malformed one is the last.
    pub fn all(mut body: &'a [u8]) -> impl Iterator<Item = Result<Self, Error>> {
        core::iter::from_fn(move || {
            let bytes = Some(core::mem::take(&mut body)).filter(|bytes| !bytes.is_empty())?;
            Some(Self::parse(bytes).map(|(chunk, rest)| {
                body = rest;
                chunk
            }))
        })
    }

    /// Returns the chunk that `bytes` start with, and what follows it.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Error> {
        let (header, rest) =
            bytes.split_first_chunk::<{ Chunk::HEADER_LEN }>().ok_or(Error::Truncated)?;
        let (len, offset): (u16, u32) = (get(header, 6), get(header, 8));
        let (bytes, rest) = rest.split_at_checked(len.into()).ok_or(Error::Truncated)?;
        if !(offset | u32::from(len)).is_multiple_of(4) {
            return Err(Error::Malformed);
        }
        Ok((Self { qpn: Qpn::new(get(header, 0)), tag: get(header, 4), offset, bytes }, rest))
    }
}

/// The ranges in the body of a [`STATUS`] frame, highest first. The header's run starts at `above`.
pub fn ranges(mut above: u64, body: &[u8]) -> impl Iterator<Item = Range<u64>> {
    body.as_chunks::<RANGE_LEN>().0.iter().map_while(move |bytes| {
        let end = above.checked_sub(get::<u16, 2>(bytes, 0).into())?;
        above = end.checked_sub(get::<u16, 2>(bytes, 2).into())?;
        Some(above..end)
    })
}

/// Encodes `range`, which lies below one that starts at `above`, unless it is too long or too far.
pub fn encode_range(above: u64, range: &Range<u64>) -> Option<[u8; RANGE_LEN]> {
    let gap = u16::try_from(above - range.end).ok()?;
    let len = u16::try_from(range.end - range.start).ok()?;
    Some((u32::from(gap) << 16 | u32::from(len)).to_be_bytes())
}

/// What stands before each packet in the stream: its length, and the complement of that.
pub mod record {
    use crate::Bth;

    pub const PREFIX_LEN: usize = 4;
    /// The most header bytes that a packet in the stream has.
    pub const MAX_HEADERS: usize = 128;
    pub const MAX_PACKET: usize = 4096 + MAX_HEADERS;

    #[inline(always)]
    pub fn prefix(packet_len: usize) -> [u8; PREFIX_LEN] {
        let len = packet_len as u16;
        ((u32::from(len) * 0x1_0001) ^ 0xffff).to_be_bytes()
    }

    /// `None` if this is no prefix.
    #[inline(always)]
    pub fn packet_len(bytes: [u8; PREFIX_LEN]) -> Option<usize> {
        let word = u32::from_be_bytes(bytes);
        let len = word as usize >> 16;
        // The rotation makes a length that is no multiple of four look too long.
        let words = len.wrapping_sub(Bth::LEN).rotate_right(2);
        (words <= (MAX_PACKET - Bth::LEN) / 4 && word as u16 == !len as u16).then_some(len)
    }

    /// Takes the packet of a whole record from the front of `bytes`, if one is there.
    #[inline(always)]
    pub fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        let (&prefix, body) = bytes.split_first_chunk()?;
        let packet;
        (packet, *bytes) = body.split_at_checked(packet_len(prefix)?)?;
        Some(packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_the_documented_bytes() {
        let header = Header {
            from: 0x0102_0304,
            to: 0x0506_0708,
            number: 0x09_0a0b_0c00_0007,
            ack_req: true,
            reroute: true,
            largest: 0x0d0e_0f10,
            run: 0x1112,
            horizon: 0x1314,
            delay: 0x15,
            round: 0x16,
            credit: 0x1718,
        };
        let mut bytes = [0; OVERHEAD];
        header.emit(DATA, Qpn::new(5), &mut bytes);
        assert_eq!(bytes[..Bth::LEN], [0xf4, 0xc0, 0xff, 0xff, 0, 0, 0, 5, 0x80, 0, 0, 7]);
        assert!(bytes[Bth::LEN..].iter().copied().eq(1..=24));
        assert_eq!(Header::parse(&Packet::parse(&bytes).unwrap()), Ok((header, &[][..])));
    }

    #[test]
    fn a_frame_shows_the_header_and_the_body_that_it_was_written_with() {
        for (opcode, ack_req, reroute) in
            [(DATA, false, false), (STATUS, true, false), (PADDED, false, true)]
        {
            let header = Header {
                from: 1,
                to: 2,
                number: (1 << 56) - 3,
                ack_req,
                reroute,
                largest: 4,
                run: 5,
                horizon: 6,
                delay: 7,
                round: 8,
                credit: 9,
            };
            let mut bytes = [10; OVERHEAD + 8];
            header.emit(opcode, Qpn::new(11), &mut bytes);
            let frame = PathFrame::parse(&bytes).unwrap();
            assert_eq!((frame.opcode(), frame.dest_qp()), (opcode, Qpn::new(11)));
            assert_eq!((frame.header(), frame.body), (header, &[10; 8][..]));
        }
    }

    #[test]
    fn a_frame_has_whole_words_a_whole_header_no_pad_and_version_0() {
        let mut bytes = [0; OVERHEAD + 8];
        Header::default().emit(DATA, Qpn::new(5), &mut bytes);
        for flags in 0..=u8::MAX {
            bytes[Bth::FLAGS] = flags;
            for len in 0..=bytes.len() {
                let expected = match len {
                    ..OVERHEAD => Err(Error::Truncated),
                    _ if flags & 0x3f != 0 || !len.is_multiple_of(4) => Err(Error::Malformed),
                    _ => Ok(len - OVERHEAD),
                };
                assert_eq!(PathFrame::parse(&bytes[..len]).map(|it| it.body.len()), expected);
            }
        }
    }

    #[test]
    fn a_frame_is_in_the_default_partition_as_any_packet_is() {
        let mut bytes = [0; OVERHEAD];
        Header::default().emit(DATA, Qpn::new(5), &mut bytes);
        for pkey in 0..=u16::MAX {
            Bth::set_pkey(&mut bytes, pkey);
            let expected = Packet::parse(&bytes).unwrap().headers.bth.in_default_partition();
            assert_eq!(PathFrame::parse(&bytes).unwrap().in_default_partition(), expected);
        }
    }

    #[test]
    fn chunks_end_at_the_first_that_is_malformed() {
        let mut body = [9; 32];
        body[..12].copy_from_slice(&Chunk::header(Qpn::new(0x01_0203), 0x0405, 8, 4));
        assert_eq!(body[..12], [0, 1, 2, 3, 4, 5, 0, 4, 0, 0, 0, 8]);
        let first = Chunk { qpn: Qpn::new(0x01_0203), tag: 0x0405, offset: 8, bytes: &[9; 4] };
        for (offset, len, error) in [(0, 8, Error::Truncated), (2, 0, Error::Malformed)] {
            body[16..28].copy_from_slice(&Chunk::header(Qpn::new(1), 1, offset, len));
            assert!(Chunk::all(&body).eq([Ok(first), Err(error)]));
        }
    }

    #[test]
    fn ranges_count_down_from_the_run() {
        let body = [encode_range(100, &(90..98)).unwrap(), encode_range(90, &(3..4)).unwrap()];
        assert_eq!(body, [[0, 2, 0, 8], [0, 86, 0, 1]]);
        assert!(ranges(100, body.as_flattened()).eq([90..98, 3..4]));
        assert_eq!(ranges(50, body.as_flattened()).count(), 1);
        assert_eq!(encode_range(70_000, &(1..2)), None);
    }

    #[test]
    fn no_flipped_bit_leaves_a_prefix() {
        let good = u32::from_be_bytes(record::prefix(1036));
        assert_eq!(record::packet_len(good.to_be_bytes()), Some(1036));
        assert!((0..32).all(|bit| record::packet_len((good ^ 1 << bit).to_be_bytes()).is_none()));
    }

    #[test]
    fn only_whole_words_from_a_bth_to_the_longest_packet_make_a_record() {
        for len in 0..=usize::from(u16::MAX) {
            let fits = (Bth::LEN..=record::MAX_PACKET).contains(&len) && len.is_multiple_of(4);
            assert_eq!(record::packet_len(record::prefix(len)), fits.then_some(len));
        }
    }

    #[test]
    fn a_cut_record_is_left_where_it_is() {
        let mut bytes = [7; 24];
        bytes[..record::PREFIX_LEN].copy_from_slice(&record::prefix(16));
        for len in 0..=bytes.len() {
            let mut rest = &bytes[..len];
            let expected = if len < 20 { (None, len) } else { (Some(&[7; 16][..]), len - 20) };
            assert_eq!((record::take(&mut rest), rest.len()), expected);
        }
    }
}
