//! Cuts a datagram that holds many frames into those. A capture on a host shows one where the
//! kernel has yet to segment it (GSO), or has merged what arrived (GRO).

use rfx_wire::{Bth, ICRC_LEN, Ip};

use super::frame::Roce;

/// How many places that resemble the first BTH are tried, at the cost of an ICRC each.
const MAX_TRIES: usize = 8;

/// The length of each frame but the last, if `datagram` holds several. A capture does not record
/// it, so it is the distance to the next BTH, before which a right ICRC stands.
pub fn stride(datagram: &Roce, scratch: &mut Vec<u8>) -> Option<usize> {
    let (words, _) = datagram.bytes.as_chunks::<4>();
    // A BTH's first word has the version, which is 0, and the P_Key. Its second has the queue pair.
    let places = words.windows(2).enumerate().skip((Bth::LEN + ICRC_LEN) / 4);
    let starts = places
        .map(|(index, bth)| (4 * index, bth))
        .filter(|(_, bth)| bth[0][1] & 0xf == 0 && bth[1][1..] != [0; 3]);
    let same_key = starts.clone().filter(|(_, bth)| bth[0][2..] == words[0][2..]);
    let same_queue_pair = same_key.clone().filter(|(_, bth)| bth[1][1..] == words[1][1..]);
    let usual = starts.filter(|&(len, _)| is_usual(len));
    let likely = same_queue_pair.take(MAX_TRIES).chain(same_key.take(MAX_TRIES)).chain(usual);
    likely.map(|(len, _)| len).find(|&len| {
        let first = Roce::new(datagram.way, datagram.bytes, len);
        first.is_some_and(|first| first.icrc_matches(scratch) == Some(true))
    })
}

/// Whether a frame this long would be a small one, or a full path MTU and its headers.
fn is_usual(len: usize) -> bool {
    const MOST_HEADERS: usize = 64;
    len <= 256
        || [256, 512, 1024, 2048, 4096].iter().any(|&mtu| (mtu..=mtu + MOST_HEADERS).contains(&len))
}

/// The frames of `datagram`, as far as they were captured.
pub fn split<'a>(datagram: Roce<'a>, stride: usize) -> impl Iterator<Item = Roce<'a>> {
    datagram.bytes.chunks(stride).enumerate().filter_map(move |(index, bytes)| {
        let mut way = datagram.way;
        // Each segment gets the next ID.
        if let Ip::V4 { id, .. } = &mut way.ip {
            *id = id.wrapping_add(index as u16);
        }
        Roce::new(way, bytes, stride.min(datagram.len + ICRC_LEN - index * stride))
    })
}
