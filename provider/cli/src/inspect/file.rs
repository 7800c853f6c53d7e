//! Reads pcap and pcapng one frame at a time, and forgives all that does not hide where frames lie.

use std::io::{self, Read};

/// The longest block that is kept in memory. Capture tools stop at 256 KiB a frame.
const MAX_BLOCK: usize = 16 << 20;
const MAX_INTERFACES: usize = 1 << 16;
const SECTION: u32 = 0x0a0d_0d0a;

#[derive(Debug)]
pub enum Item<'a> {
    Frame(Record<'a>),
    /// What the capturing program remarked about an interface, such as that it stopped early.
    Remark(String),
}

#[derive(Debug)]
pub struct Record<'a> {
    /// Nanoseconds since 1970.
    pub time: Option<i128>,
    pub link_type: u16,
    /// 1 is in, 2 is out, and 0 is not known.
    pub direction: u8,
    pub bytes: &'a [u8],
}

#[derive(Debug, Clone, Copy)]
struct Interface {
    link_type: u16,
    ticks_per_second: i128,
    offset_seconds: i128,
}

impl Interface {
    fn nanos(&self, ticks: u64) -> i128 {
        i128::from(ticks) * 1_000_000_000 / self.ticks_per_second
            + self.offset_seconds * 1_000_000_000
    }
}

#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    is_pcapng: bool,
    big_endian: bool,
    interfaces: Vec<Interface>,
    block: Vec<u8>,
}

fn damaged(why: &str) -> io::Error {
    io::Error::other(why)
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let (interfaces, block) = (Vec::new(), Vec::new());
        let mut reader = Self { input, is_pcapng: false, big_endian: false, interfaces, block };
        if !reader.begin(4)? {
            return Err(damaged("it is empty"));
        }
        reader.big_endian = reader.block[0] == 0xa1;
        let ticks_per_second = match reader.word(0)? {
            0xa1b2_c3d4 => 1_000_000,
            0xa1b2_3c4d => 1_000_000_000,
            SECTION => {
                reader.is_pcapng = true;
                return reader.finish_block().map(|_| reader);
            }
            magic if magic & 0xffff == 0x8b1f => return Err(damaged("it is compressed with gzip")),
            _ => return Err(damaged("it is neither pcap nor pcapng")),
        };
        reader.fill(24)?;
        let link_type = reader.word(20)? as u16;
        reader.interfaces.push(Interface { link_type, ticks_per_second, offset_seconds: 0 });
        Ok(reader)
    }

    pub fn next(&mut self) -> io::Result<Option<Item<'_>>> {
        const OLD_PACKET: u32 = 2;
        const SIMPLE_PACKET: u32 = 3;
        const STATISTICS: u32 = 5;
        const PACKET: u32 = 6;
        while self.begin(4)? {
            if !self.is_pcapng {
                return self.pcap_frame().map(Some);
            }
            match self.finish_block()? {
                PACKET => return self.frame(self.word(8)? as usize).map(Some),
                OLD_PACKET => return self.frame(self.number::<2>(8)? as usize).map(Some),
                SIMPLE_PACKET => {
                    let (link_type, len) = (self.interface(0)?.link_type, self.word(8)? as usize);
                    let bytes = self.bytes(12, len.min(self.block.len() - 12))?;
                    return Ok(Some(Item::Frame(Record {
                        time: None,
                        link_type,
                        direction: 0,
                        bytes,
                    })));
                }
                STATISTICS => {
                    if let Some(remark) = self.remark() {
                        return Ok(Some(Item::Remark(remark)));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn pcap_frame(&mut self) -> io::Result<Item<'_>> {
        self.fill(16)?;
        self.fill((self.word(8)? as usize).saturating_add(16))?;
        let interface = self.interface(0)?;
        let time =
            i128::from(self.word(0)?) * 1_000_000_000 + interface.nanos(self.word(4)?.into());
        let (link_type, bytes) = (interface.link_type, &self.block[16..]);
        Ok(Item::Frame(Record { time: Some(time), link_type, direction: 0, bytes }))
    }

    fn frame(&self, interface: usize) -> io::Result<Item<'_>> {
        const FLAGS: u64 = 2;
        let interface = self.interface(interface)?;
        let ticks = u64::from(self.word(12)?) << 32 | u64::from(self.word(16)?);
        let bytes = self.bytes(28, self.word(20)? as usize)?;
        let flags = self.option(28 + bytes.len(), FLAGS).and_then(|(at, _)| self.word(at).ok());
        Ok(Item::Frame(Record {
            time: Some(interface.nanos(ticks)),
            link_type: interface.link_type,
            direction: flags.unwrap_or(0) as u8 & 3,
            bytes,
        }))
    }

    fn remark(&self) -> Option<String> {
        const COMMENT: u64 = 1;
        const DROPPED: u64 = 5;
        let dropped = self.option(20, DROPPED).and_then(|(at, _)| self.number::<8>(at).ok());
        if let Some(dropped @ 1..) = dropped {
            return Some(format!("the capturing program missed {dropped} frames"));
        }
        let (at, len) = self.option(20, COMMENT)?;
        let comment = self.bytes(at, len).ok().filter(|text| text.starts_with(b"rfx "))?;
        Some(comment.escape_ascii().to_string())
    }

    /// Reads the rest of a pcapng block, without its trailer, and returns its type.
    fn finish_block(&mut self) -> io::Result<u32> {
        const INTERFACE: u32 = 1;
        self.fill(12)?;
        if self.word(0)? == SECTION {
            self.big_endian = match self.block[8..] {
                [0x1a, 0x2b, 0x3c, 0x4d] => true,
                [0x4d, 0x3c, 0x2b, 0x1a] => false,
                _ => return Err(damaged("a section has no byte order")),
            };
            self.interfaces.clear();
        }
        let len = (self.word(4)? as usize).max(12);
        self.fill(len)?;
        if self.word(len - 4)? != self.word(4)? || self.word(4)? < 12 {
            return Err(damaged("a block's two lengths differ"));
        }
        self.block.truncate(len - 4);
        let kind = self.word(0)?;
        if kind == INTERFACE {
            self.add_interface()?;
        }
        Ok(kind)
    }

    fn add_interface(&mut self) -> io::Result<()> {
        const RESOLUTION: u64 = 9;
        const OFFSET: u64 = 14;
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(damaged("a section has more than 65536 interfaces"));
        }
        let resolution =
            self.option(16, RESOLUTION).map_or(Ok(6), |(at, _)| self.number::<1>(at))?;
        let base: i128 = if resolution & 0x80 == 0 { 10 } else { 2 };
        let offset = self.option(16, OFFSET).map_or(Ok(0), |(at, _)| self.number::<8>(at))?;
        self.interfaces.push(Interface {
            link_type: self.number::<2>(8)? as u16,
            ticks_per_second: base.saturating_pow(resolution as u32 & 0x7f),
            offset_seconds: offset.cast_signed().into(),
        });
        Ok(())
    }

    fn interface(&self, index: usize) -> io::Result<Interface> {
        self.interfaces.get(index).copied().ok_or_else(|| damaged("a frame names no interface"))
    }

    /// Where the value of an option lies, among those that follow `at`, and its length.
    fn option(&self, mut at: usize, wanted: u64) -> Option<(usize, usize)> {
        loop {
            at = at.next_multiple_of(4);
            let (code, len) = (self.number::<2>(at).ok()?, self.number::<2>(at + 2).ok()? as usize);
            match code {
                0 => return None,
                _ if code == wanted => return Some((at + 4, len)),
                _ => at += 4 + len,
            }
        }
    }

    /// Starts a new block with `len` bytes. Returns false at a clean end.
    fn begin(&mut self, len: usize) -> io::Result<bool> {
        self.block.clear();
        match self.fill(len) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.block.is_empty() => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// Reads until the block is `len` bytes long.
    fn fill(&mut self, len: usize) -> io::Result<()> {
        if len > MAX_BLOCK {
            return Err(damaged("a block claims more than 16 MiB"));
        }
        let missing = len.saturating_sub(self.block.len());
        if (&mut self.input).take(missing as u64).read_to_end(&mut self.block)? < missing {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short"));
        }
        Ok(())
    }

    fn bytes(&self, at: usize, len: usize) -> io::Result<&[u8]> {
        let bytes = self.block.get(at..).and_then(|rest| rest.get(..len));
        bytes.ok_or_else(|| damaged("a block is too short for what it holds"))
    }

    fn number<const N: usize>(&self, at: usize) -> io::Result<u64> {
        let bytes = self.bytes(at, N)?.iter();
        let push = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        Ok(if self.big_endian { bytes.fold(0, push) } else { bytes.rfold(0, push) })
    }

    fn word(&self, at: usize) -> io::Result<u32> {
        self.number::<4>(at).map(|number| number as u32)
    }
}
