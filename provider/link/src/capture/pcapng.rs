//! The four kinds of pcapng block that a capture holds, little-endian on every host.

use std::time::SystemTime;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const STATISTICS: u32 = 5;
const PACKET: u32 = 6;

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    In = 1,
    Out = 2,
}

/// The same in every file, so that no process has to announce interfaces of its own.
pub fn header() -> Vec<u8> {
    const ETHERNET: u32 = 1;
    const NAME: u16 = 2;
    const APPLICATION: u16 = 4;
    const RESOLUTION: u16 = 9;
    let mut out = Vec::new();
    block(&mut out, SECTION, &[0x1a2b_3c4d, 1, !0, !0], &[], &[(APPLICATION, b"rfx")]);
    for name in ["xdp", "packet", "local"] {
        let options = [(NAME, name.as_bytes()), (RESOLUTION, &[9])];
        block(&mut out, INTERFACE, &[ETHERNET, 0], &[], &options);
    }
    out
}

/// Appends `frame`, stamped with the present time.
pub fn packet(out: &mut Vec<u8>, interface: u32, direction: Direction, frame: &[u8]) {
    const FLAGS: u16 = 2;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let fields =
        [interface, (now >> 32) as u32, now as u32, frame.len() as u32, frame.len() as u32];
    block(out, PACKET, &fields, frame, &[(FLAGS, &(direction as u32).to_le_bytes())]);
}

pub fn note(text: &str) -> Vec<u8> {
    const COMMENT: u16 = 1;
    let mut out = Vec::new();
    block(&mut out, STATISTICS, &[0; 3], &[], &[(COMMENT, text.as_bytes())]);
    out
}

fn block(out: &mut Vec<u8>, kind: u32, fields: &[u32], data: &[u8], options: &[(u16, &[u8])]) {
    let padded = |out: &mut Vec<u8>, bytes: &[u8]| {
        out.extend(bytes);
        out.resize(out.len().next_multiple_of(4), 0);
    };
    let start = out.len();
    out.extend([kind, 0].iter().chain(fields).flat_map(|word| word.to_le_bytes()));
    padded(out, data);
    for (code, value) in options.iter().chain([&(0, &[][..])]) {
        out.extend([*code, value.len() as u16].iter().flat_map(|half| half.to_le_bytes()));
        padded(out, value);
    }
    let len = ((out.len() - start + 4) as u32).to_le_bytes();
    out.extend(len);
    out[start + 4..start + 8].copy_from_slice(&len);
}
