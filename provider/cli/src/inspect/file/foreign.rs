//! Names the files that people take for captures, and says how to get a capture from each.

use std::io::Read;

/// How much of a file is looked at. A tar archive shows itself last.
const HEAD: usize = 262;

/// Says what a file is that starts with `start`, and is neither pcap nor pcapng.
pub fn describe(start: &[u8], rest: impl Read) -> String {
    const UNPACK: &str = "which must be unpacked first";
    const CONVERT: &str = "which `editcap -F pcapng` converts";
    let mut head = Vec::new();
    // A read that fails leaves less to go by, and the file is refused either way.
    let _ = start.chain(rest).take(HEAD as u64).read_to_end(&mut head);
    let is_text = head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let (what, remedy) = match head[..] {
        [b'P', b'K', 3, 4, ..] => ("a zip archive", UNPACK),
        [b'7', b'z', 0xbc, 0xaf, ..] => ("a 7z archive", UNPACK),
        [b'R', b'a', b'r', b'!', ..] => ("a RAR archive", UNPACK),
        _ if head.get(257..) == Some(b"ustar") => ("a tar archive", UNPACK),
        [b'L', b'Z', b'I', b'P', ..] => ("an lzip file", UNPACK),
        [0x89, b'L', b'Z', b'O', ..] => ("an lzop file", UNPACK),
        [0x1f, 0x9d, ..] => ("a .Z file", UNPACK),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] => {
            ("a file that is compressed twice", UNPACK)
        }
        _ if head.starts_with(b"snoop\0") => ("a snoop capture", CONVERT),
        _ if head.starts_with(b"GMBU") => ("a Network Monitor capture", CONVERT),
        _ if is_erf(&head) => ("what looks like bare ERF records", CONVERT),
        _ if is_text => ("text", "which text2pcap converts if it is a hex dump"),
        _ => return "it is neither pcap nor pcapng".into(),
    };
    format!("it is neither pcap nor pcapng but {what}, {remedy}")
}

/// ERF has no magic number. This looks for a record of Ethernet, InfiniBand or metadata, whose
/// length fits that of its frame.
fn is_erf(head: &[u8]) -> bool {
    let Some(&[kind, _, r0, r1, _, _, w0, w1]) = head.get(8..16) else { return false };
    let (record, wire) = (u16::from_be_bytes([r0, r1]), u16::from_be_bytes([w0, w1]));
    matches!(kind & 0x7f, 2 | 21 | 27) && matches!(record.checked_sub(wire), Some(16..=64))
}
