//! Tells a frame that was recorded twice from one that was sent twice.
//!
//! Two records are alike if they agree in what no router changes. If they come from different
//! places, they are one frame. At one place, the IPv4 ID decides, provided that the sender counts
//! it up. Without that there is only a guess: a mirror doubles every frame, and does so at once.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use rfx_wire::{Bth, Ip, Opcode, Operation, delivery};

use super::frame::Roce;

/// Between this many frames and twice as many are remembered.
const REMEMBERED: usize = 28_000;
const MAX_SENDERS: usize = 1 << 14;
const MAX_PLACES: usize = 8;
/// The seconds within which a mirror gives its second record. rfx's shortest timeout is longer.
const AT_ONCE: f64 = 0.010;
/// The seconds within which a frame passes all places, by clocks that need not agree.
const IN_FLIGHT: f64 = 1.0;
/// A lower ID may be no count: rfx writes 0, or a frame's place in a segmented datagram.
const LEAST_COUNTED_ID: u16 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The frame was sent, for the first time or again.
    Sent { is_guess: bool },
    /// `newly_congested` if only this record of the frame has the ECN mark.
    Duplicate { is_guess: bool, newly_congested: bool },
}

/// The records that are alike.
#[derive(Debug, Default)]
struct Frame {
    /// A hash of all that follows the BTH, once a record has had all of it.
    body: Option<u32>,
    places: [Place; MAX_PLACES],
    /// How often it is taken to have been sent, and the time of the latest.
    sendings: u16,
    time: f64,
    congested: bool,
    /// Its sender's `frames` and `requests_to_repeat` when it was last sent.
    index: u32,
    requests_to_repeat: u32,
}

#[derive(Debug, Default, Clone, Copy)]
struct Place {
    hash: u32,
    /// How many sendings were seen here, and whether the latest was seen twice.
    sendings: u16,
    is_doubled: bool,
}

/// What one host sends to another.
#[derive(Debug, Default)]
struct Sender {
    /// How many frames it has sent, and how many of those came again at once and unasked.
    frames: u32,
    doubled: u32,
    /// How many of the peer's frames would make it repeat itself: NAKs, and what the peer repeats.
    requests_to_repeat: u32,
    /// What doubles one direction is likely to double the other.
    peer_is_doubled: bool,
    id: Option<u16>,
    /// Its latest two frames had different IDs. `None` before the second.
    counts_ids: Option<bool>,
}

#[derive(Debug, Default)]
pub struct Duplicates {
    hasher: RandomState,
    recent: HashMap<u64, Frame>,
    older: HashMap<u64, Frame>,
    senders: HashMap<(IpAddr, IpAddr), Sender>,
}

impl Duplicates {
    pub fn judge(&mut self, roce: &Roce, time: f64) -> Verdict {
        if self.recent.len() >= REMEMBERED {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        if self.senders.len() >= MAX_SENDERS {
            self.senders.clear();
        }
        let (source, destination) = (roce.way.ip.source(), roce.way.ip.destination());
        // FECN and BECN are left out, since a switch may set them. The word after the BTH has an
        // ACK's syndrome.
        let head = (
            &roce.bytes[..4],
            roce.bytes[4] & 0x3f,
            &roce.bytes[5..roce.bytes.len().min(Bth::LEN + 4)],
        );
        let ends = (source, destination, roce.way.source_port, roce.way.vantage);
        let key = self.hasher.hash_one((ends, id(roce), roce.len, head));
        let body =
            (!roce.is_snapped()).then(|| self.hasher.hash_one(&roce.bytes[Bth::LEN..]) as u32);

        let frame =
            self.recent.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default());
        if frame.body.zip(body).is_some_and(|(before, now)| before != now) {
            *frame = Frame::default();
        }
        frame.body = frame.body.or(body);
        let verdict =
            frame.judge(self.senders.entry((source, destination)).or_default(), roce, time);
        if matches!(verdict, Verdict::Sent { .. }) && (frame.sendings > 1 || asks_for_repeat(roce))
        {
            let peer = self.senders.entry((destination, source)).or_default();
            peer.requests_to_repeat = peer.requests_to_repeat.wrapping_add(1);
        }
        if let Verdict::Duplicate { is_guess: true, .. } = verdict {
            self.senders.entry((destination, source)).or_default().peer_is_doubled = true;
        }
        verdict
    }
}

impl Frame {
    fn judge(&mut self, sender: &mut Sender, roce: &Roce, time: f64) -> Verdict {
        let age = (time - self.time).abs();
        let has_counted_id = id(roce).is_some_and(|id| id >= LEAST_COUNTED_ID)
            && sender.counts_ids.unwrap_or(age <= AT_ONCE);
        // A path gives each frame a new number, repeats included.
        let is_unique = has_counted_id || delivery::is_frame(roce.opcode());
        if age > IN_FLIGHT && !is_unique {
            *self = Self::default();
        }
        let is_here = |place: &Place| place.sendings == 0 || place.hash == roce.way.place;
        let Some(place) = self.places.iter_mut().find(|place| is_here(place)) else {
            return self.duplicate(roce, false);
        };
        let mut is_guess = false;
        if place.sendings > 0 && is_unique {
            sender.doubled = sender.doubled.saturating_add(1);
            return self.duplicate(roce, false);
        } else if place.sendings > 0 && place.sendings == self.sendings && age <= AT_ONCE {
            let unasked = self.requests_to_repeat == sender.requests_to_repeat;
            let is_doubled = match self.index {
                _ if place.is_doubled => false,
                0 => unasked || sender.peer_is_doubled,
                before => sender.doubled >= before.div_ceil(2),
            };
            let looks_doubled = is_doubled || unasked && place.sendings == 1 && !place.is_doubled;
            sender.doubled = sender.doubled.saturating_add(looks_doubled.into());
            if is_doubled {
                place.is_doubled = true;
                return self.duplicate(roce, true);
            }
            // Answers and CNPs are alike as a matter of course.
            is_guess = unasked && roce.opcode().operation().is_some_and(|it| !it.is_response());
        }
        let sendings = place.sendings.saturating_add(1);
        *place = Place { hash: roce.way.place, sendings, is_doubled: false };
        if sendings <= self.sendings && sendings < u16::MAX {
            return self.duplicate(roce, false);
        }
        (self.sendings, self.time, self.congested) = (sendings, time, roce.way.congested);
        (self.index, self.requests_to_repeat) = (sender.frames, sender.requests_to_repeat);
        sender.frames = sender.frames.saturating_add(1);
        sender.counts_ids = sender.id.map(|before| Some(before) != id(roce));
        sender.id = id(roce);
        Verdict::Sent { is_guess }
    }

    fn duplicate(&mut self, roce: &Roce, is_guess: bool) -> Verdict {
        let newly_congested = roce.way.congested && !self.congested;
        self.congested |= newly_congested;
        Verdict::Duplicate { is_guess, newly_congested }
    }
}

fn id(roce: &Roce) -> Option<u16> {
    if let Ip::V4 { id, .. } = roce.way.ip { Some(id) } else { None }
}

fn asks_for_repeat(roce: &Roce) -> bool {
    let is_nak = roce.bytes.get(Bth::LEN).is_some_and(|syndrome| syndrome >> 5 != 0);
    roce.opcode() == Opcode::REPORT || is_nak && roce.opcode().operation() == Some(Operation::Ack)
}
