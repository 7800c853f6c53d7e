//! A transport packet: from the BTH through the pad.

use crate::header::Field;
use crate::{Aeth, AtomicEth, Bth, Deth, Error, Extension, Reth};

/// A packet's transport headers, in wire order. The opcode decides which are present.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Headers {
    pub bth: Bth,
    /// The end-to-end context of reliable datagrams.
    pub rdeth: Option<u32>,
    pub deth: Option<Deth>,
    /// The shared receive queue that an XRC request is for.
    pub xrceth: Option<u32>,
    /// The selectivity and placement type of a FLUSH.
    pub feth: Option<u32>,
    pub reth: Option<Reth>,
    pub atomic: Option<AtomicEth>,
    pub aeth: Option<Aeth>,
    /// The value that an atomic found.
    pub atomic_ack: Option<u64>,
    pub immediate: Option<u32>,
    /// The key that a SEND invalidates.
    pub ieth: Option<u32>,
    /// Covers the other headers and the payload, from memory to memory.
    pub digest: Option<u64>,
}

impl From<Bth> for Headers {
    #[inline]
    fn from(bth: Bth) -> Self {
        Self { bth, ..Self::default() }
    }
}

impl Headers {
    /// The most header bytes that come before a full RC payload: BTH, RETH, immediate and digest.
    pub const MAX_RC_LEN: usize = 40;

    /// The most header bytes that come before a full payload. XRC adds its own, but has no digest.
    pub const MAX_LEN: usize = Self::MAX_RC_LEN;

    /// Writes the headers and the pad around `payload_len` bytes at the start of `buffer`.
    ///
    /// Returns the packet's length, and the gap that the caller fills with the payload.
    #[inline(always)]
    pub fn emit<'a>(&self, payload_len: usize, buffer: &'a mut [u8]) -> (usize, &'a mut [u8]) {
        let mut writer = PacketWriter::new(buffer);
        writer.put(self.rdeth);
        writer.put(self.deth);
        writer.put(self.xrceth);
        writer.put(self.feth);
        writer.put(self.reth);
        writer.put(self.atomic);
        writer.put(self.aeth);
        writer.put(self.atomic_ack);
        writer.put(self.immediate);
        writer.put(self.ieth);
        writer.put(self.digest);
        let headers_len = writer.finish(self.bth);
        PacketWriter::pad(buffer, headers_len, payload_len)
    }
}

/// Parsed headers and a view of the payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packet<'a> {
    pub headers: Headers,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Parses the bytes between the UDP header and the ICRC.
    ///
    /// All that follows the BTH of a reserved opcode is payload.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        Self::parse_with(bytes, |packet| *packet)
    }

    /// As [`Self::parse`], but `look` sees the packet where it was built. Moving one costs half as
    /// much as parsing it.
    #[inline(always)]
    pub fn parse_with<T>(bytes: &'a [u8], look: impl FnOnce(&Self) -> T) -> Result<T, Error> {
        let mut packet = Self::parse_bth(bytes)?;
        packet.parse_rest()?;
        Ok(look(&packet))
    }

    /// Leaves any other headers in the payload, for [`Self::parse_rest`].
    #[inline(always)]
    pub(crate) fn parse_bth(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader(bytes);
        let bth: Bth = reader.take()?;
        let (pad, version) = (usize::from(bytes[Bth::FLAGS] >> 4 & 3), bytes[Bth::FLAGS] & 0x0f);
        if version != 0 || !bytes.len().is_multiple_of(4) {
            return Err(Error::Malformed);
        }
        let len = reader.0.len().checked_sub(pad).ok_or(Error::Truncated)?;
        Ok(Self { headers: bth.into(), payload: &reader.0[..len] })
    }

    #[inline(always)]
    pub(crate) fn parse_rest(&mut self) -> Result<(), Error> {
        // Most packets of a stream have only the BTH.
        if self.headers.bth.opcode.meaning().extensions_len == 0 {
            Ok(())
        } else {
            self.take_extension_headers()
        }
    }

    /// Moves the headers that the opcode calls for out of the payload. Inlined, this would have the
    /// caller carry every header in its registers, present or not.
    #[inline(never)]
    fn take_extension_headers(&mut self) -> Result<(), Error> {
        let (headers, mut reader) = (&mut self.headers, Reader(self.payload));
        let offsets = headers.bth.opcode.meaning().offsets;
        macro_rules! take {
            ($($field:ident if $flag:ident),*) => {$(
                if offsets[Extension::$flag as usize] != u8::MAX {
                    headers.$field = Some(reader.take()?);
                }
            )*};
        }
        take!(rdeth if Rdeth, deth if Deth, xrceth if Xrceth, feth if Feth, reth if Reth);
        take!(atomic if Atomic, aeth if Aeth, atomic_ack if AtomicAck, immediate if Immediate);
        take!(ieth if Ieth, digest if Digest);
        self.payload = reader.0;
        Ok(())
    }

    /// Writes the packet at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let (len, payload) = self.headers.emit(self.payload.len(), buffer);
        payload.copy_from_slice(self.payload);
        len
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<T: Field<N>, const N: usize>(&mut self) -> Result<T, Error> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Error::Truncated)?;
        self.0 = rest;
        Ok(T::decode(*bytes))
    }
}

/// Writes a packet's extension headers, in the order of [`Headers`], and then its BTH.
#[derive(Debug)]
pub struct PacketWriter<'a> {
    buffer: &'a mut [u8],
    at: usize,
}

impl<'a> PacketWriter<'a> {
    #[inline(always)]
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, at: Bth::LEN }
    }

    #[inline(always)]
    pub fn put<T: Field<N>, const N: usize>(&mut self, header: Option<T>) {
        if let Some(header) = header {
            self.buffer[self.at..][..N].copy_from_slice(&header.encode());
            self.at += N;
        }
    }

    /// Returns the length of all headers.
    #[inline(always)]
    pub fn finish(self, bth: Bth) -> usize {
        self.buffer[..Bth::LEN].copy_from_slice(&bth.encode());
        self.at
    }

    /// Pads a packet whose headers have been written. Returns the same as [`Headers::emit`].
    #[inline(always)]
    pub fn pad(packet: &mut [u8], headers_len: usize, payload_len: usize) -> (usize, &mut [u8]) {
        let (end, pad) = (headers_len + payload_len, payload_len.wrapping_neg() % 4);
        if pad != 0 {
            packet[Bth::FLAGS] |= (pad as u8) << 4;
            packet[end..end + pad].fill(0);
        }
        (end + pad, &mut packet[headers_len..end])
    }
}
