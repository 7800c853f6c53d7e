//! What the blocks of a pcapng file say about its frames.

use std::io::{self, Read};

use pcap_parser::pcapng::*;
use pcap_parser::traits::PcapNGPacketBlock;

use super::input::{Input, damaged, whole};
use super::{Interface, Item};

const MAX_INTERFACES: usize = 1 << 16;
/// The forerunner of the enhanced packet block, which `pcap-parser` does not know.
const OLD_PACKET_MAGIC: u32 = 2;
const INTERFACE_NAME: OptionCode = OptionCode(2);
const PACKET_FLAGS: OptionCode = OptionCode(2);

/// A part of a pcapng file, with a byte order and interfaces of its own.
#[derive(Debug)]
pub struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
}

impl Section {
    pub fn starts(block: &[u8]) -> bool {
        // This type reads the same in both byte orders.
        block.starts_with(&SHB_MAGIC.to_le_bytes())
    }

    pub fn read(input: &mut Input<impl Read>) -> io::Result<Self> {
        let big_endian = input.finish_block(
            |bytes| parse_sectionheaderblock(bytes).map(|(rest, it)| (rest, it.big_endian())),
            "a section has no byte order, or too short a header",
        )?;
        let section = Self { big_endian, interfaces: Vec::new() };
        section.finish_block(input).map(|_| section)
    }

    pub fn next<'a>(&mut self, input: &'a mut Input<impl Read>) -> io::Result<Option<Item<'a>>> {
        while input.start_block()? {
            if Self::starts(&input.block) {
                *self = Self::read(input)?;
                continue;
            }
            match self.finish_block(input)? {
                IDB_MAGIC => self.add_interface(&input.block)?,
                ISB_MAGIC => {
                    if let Some(remark) = self.remark(&input.block) {
                        return Ok(Some(Item::Remark(remark)));
                    }
                }
                EPB_MAGIC | SPB_MAGIC => return self.frame(&input.block).map(Some),
                OLD_PACKET_MAGIC => {
                    self.modernise(&mut input.block);
                    return self.frame(&input.block).map(Some);
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Reads the rest of a block without looking inside, and returns its type.
    fn finish_block(&self, input: &mut Input<impl Read>) -> io::Result<u32> {
        const MISMATCH: &str = "a block's two lengths differ";
        let outline = if self.big_endian { parse_unknownblock_be } else { parse_unknownblock_le };
        let lengths_agree = input.finish_block(
            |bytes| outline(bytes).map(|(rest, it)| (rest, it.block_len1 == it.block_len2)),
            MISMATCH,
        )?;
        lengths_agree
            .then(|| self.number(&input.block[..4]) as u32)
            .ok_or_else(|| damaged(MISMATCH))
    }

    fn parse<'a>(&self, block: &'a [u8]) -> io::Result<Block<'a>> {
        whole(if self.big_endian { parse_block_be(block) } else { parse_block_le(block) })
    }

    fn add_interface(&mut self, block: &[u8]) -> io::Result<()> {
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(damaged("a section has more than 65536 interfaces"));
        }
        let Block::InterfaceDescription(block) = self.parse(block)? else { return Ok(()) };
        // `pcap-parser` refuses binary resolutions, and reads every offset as little-endian.
        let base: i128 = if block.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let offset = self.numeric_option(&block.options, OptionCode::IfTsoffset);
        let name = option(&block.options, INTERFACE_NAME);
        self.interfaces.push(Interface {
            number: self.interfaces.len() as u32,
            is_own: matches!(name, Some(b"xdp" | b"packet" | b"local")),
            link_type: block.linktype.0 as u16,
            ticks_per_second: base.saturating_pow((block.if_tsresol & 0x7f).into()),
            offset_seconds: offset.cast_signed().into(),
        });
        Ok(())
    }

    fn frame<'a>(&self, block: &'a [u8]) -> io::Result<Item<'a>> {
        let interface = |index: u32| {
            let interface = self.interfaces.get(index as usize).copied();
            interface.ok_or_else(|| damaged("a frame names no interface"))
        };
        match self.parse(block)? {
            Block::EnhancedPacket(packet) => {
                let interface = interface(packet.if_id)?;
                let time =
                    interface.nanos(u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low));
                let direction = self.numeric_option(&packet.options, PACKET_FLAGS) as u8 & 3;
                let bytes = &packet.data[..packet.packet_data().len()];
                Ok(interface.frame(Some(time), direction, bytes))
            }
            Block::SimplePacket(packet) => {
                Ok(interface(0)?.frame(None, 0, &packet.data[..packet.packet_data().len()]))
            }
            _ => unreachable!("the block's type is that of a packet"),
        }
    }

    /// Makes an old packet block an enhanced one. They differ only in the word with the interface,
    /// whose second half used to count drops.
    fn modernise(&self, block: &mut [u8]) {
        let word = if self.big_endian { u32::to_be_bytes } else { u32::to_le_bytes };
        let interface = self.number(&block[8..10]) as u32;
        block[..4].copy_from_slice(&word(EPB_MAGIC));
        block[8..12].copy_from_slice(&word(interface));
    }

    fn remark(&self, block: &[u8]) -> Option<String> {
        let Ok(Block::InterfaceStatistics(block)) = self.parse(block) else { return None };
        if let dropped @ 1.. = self.numeric_option(&block.options, OptionCode::IsbIfDrop) {
            return Some(format!("the capturing program missed {dropped} frames"));
        }
        let comment = option(&block.options, OptionCode::Comment)?;
        comment.starts_with(b"rfx ").then(|| comment.escape_ascii().to_string())
    }

    /// It is 0 if the option is missing.
    fn numeric_option(&self, options: &[PcapNGOption], code: OptionCode) -> u64 {
        option(options, code).map_or(0, |bytes| self.number(bytes))
    }

    fn number(&self, bytes: &[u8]) -> u64 {
        let push = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
        if self.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) }
    }
}

fn option<'a>(options: &'a [PcapNGOption], code: OptionCode) -> Option<&'a [u8]> {
    let mut options = options.iter().take_while(|option| option.code != OptionCode::EndOfOpt);
    options.find(|option| option.code == code)?.as_bytes().ok()
}
