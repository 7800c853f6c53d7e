//! Feeds `pcap-parser` one block at a time. Its own readers fail if a pipe delivers the header in
//! pieces, and lose the reason why a read failed.

use std::io::{self, Read};

use pcap_parser::PcapError;
use pcap_parser::nom::{self, IResult, Needed};

/// The longest block that is kept in memory. Capture tools stop at 256 KiB a frame.
const MAX_BLOCK: usize = 16 << 20;

pub type Parsed<'a, T> = IResult<&'a [u8], T, PcapError<&'a [u8]>>;

/// A file or pipe, and the block that is being read. No read waits for more than that block.
#[derive(Debug)]
pub struct Input<R> {
    pub source: R,
    pub block: Vec<u8>,
}

impl<R: Read> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, block: Vec::new() }
    }

    /// Reads a new block's first word. Returns false at a clean end.
    pub fn start_block(&mut self) -> io::Result<bool> {
        self.block.clear();
        match self.read_more(4) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.block.is_empty() => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// Reads as much as `parser` asks for. If it refuses the block, `why` is the error.
    pub fn finish_block<T>(
        &mut self,
        parser: impl Fn(&[u8]) -> Parsed<T>,
        why: &str,
    ) -> io::Result<T> {
        loop {
            match parser(&self.block) {
                Ok((_, parsed)) => return Ok(parsed),
                Err(nom::Err::Incomplete(Needed::Size(more))) => self.read_more(more.get())?,
                Err(_) => return Err(damaged(why)),
            }
        }
    }

    fn read_more(&mut self, len: usize) -> io::Result<()> {
        if self.block.len().saturating_add(len) > MAX_BLOCK {
            return Err(damaged("a block claims more than 16 MiB"));
        }
        if (&mut self.source).take(len as u64).read_to_end(&mut self.block)? < len {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short"));
        }
        Ok(())
    }
}

/// What was parsed from a block that has been read to its end.
pub fn whole<T>(parsed: Parsed<T>) -> io::Result<T> {
    parsed.map(|(_, block)| block).map_err(|_| damaged("a block is too short for what it holds"))
}

pub fn damaged(why: &str) -> io::Error {
    io::Error::other(why)
}
