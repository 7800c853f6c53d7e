//! A transport packet: from the BTH through the pad.

use crate::header::Field;
use crate::opcode::Layout;
use crate::{Aeth, AtomicEth, Bth, Deth, Error, Reth};

/// The BTH byte that holds the pad count and the transport version.
const FLAGS: usize = 1;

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
        let mut writer = Writer { buffer, at: 0 };
        writer.put(Some(self.bth));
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

        let Writer { buffer, at } = writer;
        let pad = payload_len.wrapping_neg() % 4;
        let end = at + payload_len;
        buffer[FLAGS] |= (pad as u8) << 4;
        if pad != 0 {
            buffer[end..end + pad].fill(0);
        }
        (end + pad, &mut buffer[at..end])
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
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader(bytes);
        let bth: Bth = reader.take()?;
        let (pad, version) = (usize::from(bytes[FLAGS] >> 4 & 3), bytes[FLAGS] & 0x0f);
        if version != 0 || !bytes.len().is_multiple_of(4) {
            return Err(Error::Malformed);
        }
        let (layout, mut headers) = (bth.opcode.layout(), Headers::from(bth));
        // Most packets of a stream have only the BTH.
        if !layout.is_empty() {
            headers.rdeth = reader.take_if(layout.contains(Layout::RDETH))?;
            headers.deth = reader.take_if(layout.contains(Layout::DETH))?;
            headers.xrceth = reader.take_if(layout.contains(Layout::XRCETH))?;
            headers.feth = reader.take_if(layout.contains(Layout::FETH))?;
            headers.reth = reader.take_if(layout.contains(Layout::RETH))?;
            headers.atomic = reader.take_if(layout.contains(Layout::ATOMIC))?;
            headers.aeth = reader.take_if(layout.contains(Layout::AETH))?;
            headers.atomic_ack = reader.take_if(layout.contains(Layout::ATOMIC_ACK))?;
            headers.immediate = reader.take_if(layout.contains(Layout::IMMEDIATE))?;
            headers.ieth = reader.take_if(layout.contains(Layout::IETH))?;
            headers.digest = reader.take_if(layout.contains(Layout::DIGEST))?;
        }
        let len = reader.0.len().checked_sub(pad).ok_or(Error::Truncated)?;
        Ok(Self { headers, payload: &reader.0[..len] })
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

    #[inline]
    fn take_if<T: Field<N>, const N: usize>(&mut self, present: bool) -> Result<Option<T>, Error> {
        present.then(|| self.take()).transpose()
    }
}

struct Writer<'a> {
    buffer: &'a mut [u8],
    at: usize,
}

impl Writer<'_> {
    #[inline]
    fn put<T: Field<N>, const N: usize>(&mut self, header: Option<T>) {
        if let Some(header) = header {
            self.buffer[self.at..self.at + N].copy_from_slice(&header.encode());
            self.at += N;
        }
    }
}
