//! A transport packet: from the BTH through the pad.

use crate::header::Field;
use crate::{Aeth, AtomicEth, Bth, Deth, Error, PacketView, Reth};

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
        PacketView::parse(bytes).map(|view| view.packet())
    }

    /// Writes the packet at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let (len, payload) = self.headers.emit(self.payload.len(), buffer);
        payload.copy_from_slice(self.payload);
        len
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
