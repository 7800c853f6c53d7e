//! The datagram by which two queue pairs find out which extensions they share.

use core::fmt;

use crate::delivery::End;
use crate::header::{get, put};
use crate::vendor::{self, Method};
use crate::{Packet, Psn, Qpn};

const ATTRIBUTE: u16 = 0x0010;

bitflags::bitflags! {
    /// Extensions to RoCEv2. A connection uses those that both of its ends offer.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Features: u32 {
        /// "Placed" and "committed" are reported apart, and a reject carries its reason.
        const REFLECTION = 1;
        /// Messages are digested from the sender's memory to the receiver's.
        const DIGEST = 2;
        /// The connections to one peer share a path of full frames, of which only the lost are
        /// sent again.
        // Bit 4 stood for an earlier format, and must not be used again.
        const DELIVERY = 8;
    }
}

impl Default for Features {
    /// All that a device offers unless told otherwise.
    fn default() -> Self {
        Self::all()
    }
}

impl Features {
    const NAMES: [(&str, Self); 3] =
        [("reflection", Self::REFLECTION), ("digest", Self::DIGEST), ("delivery", Self::DELIVERY)];

    /// What [`Self::parse`] takes, for an error message.
    pub const SYNTAX: &str = "on, off, or a comma list of reflection, digest and delivery";

    /// Reads `on`, `off`, or names with commas between them.
    pub fn parse(text: &str) -> Option<Self> {
        let named = |word: &str| Self::NAMES.iter().find(|(name, _)| *name == word.trim());
        match text {
            "on" => Some(Self::default()),
            "off" => Some(Self::empty()),
            _ => text.split(',').map(|word| named(word).map(|&(_, feature)| feature)).collect(),
        }
    }
}

impl fmt::Display for Features {
    /// As [`Self::parse`] reads it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = Self::NAMES.iter().filter(|(_, feature)| self.contains(*feature));
        f.write_str(names.next().map_or("off", |(name, _)| name))?;
        names.try_for_each(|(name, _)| write!(f, ",{name}"))
    }
}

/// What a hello wants.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HelloKind {
    /// The sender wants a hello in return.
    Ask,
    Answer,
    /// An ask, returned to its sender with every field as it was, by a peer with no extensions.
    Refusal,
}

/// A management datagram to QP1, about one connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hello {
    pub kind: HelloKind,
    pub from: Qpn,
    pub to: Qpn,
    pub features: Features,
    /// The longest Ethernet frame that the sender's link takes, not counting a VLAN tag.
    pub max_frame: u32,
    /// It grows with each reset of the sender's queue pair, and is never 0.
    pub epoch: u32,
    /// The receiver's epoch as the sender last heard it, or 0.
    pub echo: u32,
    /// The sender's commit mode: 0 for off, 1 for polled and 2 for explicit.
    pub mode: u8,
    /// The first request that the sender expects in these epochs. What it says of earlier ones is
    /// about another connection.
    pub first_psn: Psn,
    /// The sender has the tag of the epoch that it echoes, so `sent_untagged` is final.
    pub has_tag: bool,
    /// The sender refuses packets without its tag, so `taken_untagged` is final.
    pub filters: bool,
    /// With reflection, the sender understands reports that list replies.
    pub takes_replies: bool,
    /// What the receiver is to put in the P_Key of its packets, or 0 if the sender gives none.
    pub tag: u16,
    /// How many PSNs the sender used before it knew the receiver's tag.
    pub sent_untagged: u32,
    /// How far beyond `first_psn` the sender took requests without its tag, before it filtered.
    pub taken_untagged: u32,
    /// The sender's end of the path that it offers for this connection.
    pub end: Option<End>,
    /// The TCP port at which the sender's kernel tells whether its process is stopped, or 0.
    pub presence_port: u16,
}

impl Hello {
    /// The queue pair that it is for.
    pub fn addressee(&self) -> Qpn {
        if self.kind == HelloKind::Refusal { self.from } else { self.to }
    }

    /// The queue pair at the other end.
    pub fn correspondent(&self) -> Qpn {
        if self.kind == HelloKind::Refusal { self.to } else { self.from }
    }

    /// Reserved bytes and unknown features are ignored.
    pub fn from_packet(packet: &Packet) -> Option<Self> {
        let (method, bytes) = vendor::parse(packet, ATTRIBUTE)?;
        let kind = match method {
            Method::Get => HelloKind::Ask,
            Method::Response => HelloKind::Answer,
            Method::Unsupported => HelloKind::Refusal,
        };
        let hello = Self {
            kind,
            from: Qpn::new(get(bytes, 40)),
            to: Qpn::new(get(bytes, 44)),
            features: Features::from_bits_truncate(get(bytes, 48)),
            max_frame: get(bytes, 52),
            epoch: get(bytes, 56),
            echo: get(bytes, 60),
            mode: bytes[64],
            has_tag: bytes[65] & 1 != 0,
            filters: bytes[65] & 2 != 0,
            takes_replies: bytes[65] & 4 != 0,
            tag: get(bytes, 66),
            first_psn: Psn::new(get(bytes, 68)),
            sent_untagged: get(bytes, 72),
            taken_untagged: get(bytes, 76),
            end: Some(End {
                qpn: Qpn::new(get(bytes, 80)),
                id: get(bytes, 84),
                offload_port: get(bytes, 88),
            })
            .filter(|end| end.id != 0),
            presence_port: get(bytes, 90),
        };
        (hello.epoch != 0).then_some(hello)
    }

    /// Writes a packet for QP1 at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        // A response has the transaction ID of its request.
        let (method, asker, transaction) = match self.kind {
            HelloKind::Ask => (Method::Get, self.from, self.epoch),
            HelloKind::Answer => (Method::Response, self.to, self.echo),
            HelloKind::Refusal => (Method::Unsupported, self.from, self.epoch),
        };
        let (len, bytes) = vendor::emit(method, ATTRIBUTE, vendor::LEN, buffer);
        put(bytes, 8, asker.get());
        put(bytes, 12, transaction);
        put(bytes, 40, self.from.get());
        put(bytes, 44, self.to.get());
        put(bytes, 48, self.features.bits());
        put(bytes, 52, self.max_frame);
        put(bytes, 56, self.epoch);
        put(bytes, 60, self.echo);
        bytes[64] = self.mode;
        bytes[65] = u8::from(self.has_tag)
            | u8::from(self.filters) << 1
            | u8::from(self.takes_replies) << 2;
        put(bytes, 66, self.tag);
        put(bytes, 68, self.first_psn.get());
        put(bytes, 72, self.sent_untagged);
        put(bytes, 76, self.taken_untagged);
        put(bytes, 90, self.presence_port);
        if let Some(end) = self.end {
            put(bytes, 80, end.qpn.get());
            put(bytes, 84, end.id);
            put(bytes, 88, end.offload_port);
        }
        len
    }
}
