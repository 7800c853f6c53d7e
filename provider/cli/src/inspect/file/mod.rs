//! Reads pcap and pcapng one frame at a time, and forgives all that does not hide where frames lie.

pub mod compression;
mod foreign;
mod input;
mod pcapng;
#[cfg(test)]
mod tests;

use std::io::{self, Read};

use pcap_parser::{LegacyPcapBlock, pcap};

use self::input::{Input, Parsed, damaged, whole};
use self::pcapng::Section;

const SECOND: i128 = 1_000_000_000;
const PCAP_MAGICS: [u32; 3] = [0xa1b2_c3d4, 0xa1b2_3c4d, 0xa1b2_cd34];

type FrameParser = fn(&[u8]) -> Parsed<LegacyPcapBlock>;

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
    /// The number of its interface in a pcapng section.
    pub interface: u32,
    /// rfx itself recorded it, and so once for each direction.
    pub is_own: bool,
    /// 1 is in, 2 is out, and 0 is not known.
    pub direction: u8,
    pub bytes: &'a [u8],
}

#[derive(Debug)]
pub struct Reader<R> {
    input: Input<R>,
    format: Format,
}

#[derive(Debug)]
enum Format {
    Pcap(FrameParser, Interface),
    Pcapng(Section),
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> io::Result<Self> {
        let mut input = Input::new(source);
        if !input.start_block()? {
            return Err(damaged("it is empty"));
        }
        if Section::starts(&input.block) {
            let format = Format::Pcapng(Section::read(&mut input)?);
            return Ok(Self { input, format });
        }
        let is_magic =
            |magic: &u32| input.block == magic.to_le_bytes() || input.block == magic.to_be_bytes();
        if !PCAP_MAGICS.iter().any(is_magic) {
            return Err(damaged(&foreign::describe(&input.block, input.source)));
        }
        let header =
            input.finish_block(pcap::parse_pcap_header, "it is neither pcap nor pcapng")?;
        let parser = match (header.is_modified_format(), header.is_bigendian()) {
            (true, _) => pcap::parse_pcap_frame_modified,
            (_, true) => pcap::parse_pcap_frame_be,
            _ => pcap::parse_pcap_frame,
        };
        let interface = Interface {
            number: 0,
            is_own: false,
            link_type: header.network.0 as u16,
            ticks_per_second: if header.is_nanosecond_precision() { SECOND } else { 1_000_000 },
            offset_seconds: 0,
        };
        Ok(Self { input, format: Format::Pcap(parser, interface) })
    }

    pub fn next(&mut self) -> io::Result<Option<Item<'_>>> {
        match &mut self.format {
            Format::Pcap(parser, interface) => next_in_pcap(&mut self.input, *parser, *interface),
            Format::Pcapng(section) => section.next(&mut self.input),
        }
    }
}

fn next_in_pcap(
    input: &mut Input<impl Read>,
    parser: FrameParser,
    interface: Interface,
) -> io::Result<Option<Item<'_>>> {
    if !input.start_block()? {
        return Ok(None);
    }
    input.finish_block(|bytes| parser(bytes).map(|(rest, _)| (rest, ())), "a frame is damaged")?;
    let frame = whole(parser(&input.block))?;
    let time = i128::from(frame.ts_sec) * SECOND + interface.nanos(frame.ts_usec.into());
    Ok(Some(interface.frame(Some(time), 0, frame.data)))
}

#[derive(Debug, Clone, Copy)]
struct Interface {
    number: u32,
    is_own: bool,
    link_type: u16,
    ticks_per_second: i128,
    offset_seconds: i128,
}

impl Interface {
    fn nanos(self, ticks: u64) -> i128 {
        i128::from(ticks) * SECOND / self.ticks_per_second + self.offset_seconds * SECOND
    }

    fn frame(self, time: Option<i128>, direction: u8, bytes: &[u8]) -> Item<'_> {
        let Self { number: interface, is_own, link_type, .. } = self;
        Item::Frame(Record { time, link_type, interface, is_own, direction, bytes })
    }
}
