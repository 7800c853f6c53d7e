//! What `rfx inspect` says. These types are its JSON; `text` has the words for people.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Line {
    Event(Occurrence),
    Note { frame: u64, text: String },
    Connection(Box<Connection>),
    Summary(Summary),
}

/// For all that concerns requests and their answers, `from` is the requester.
#[derive(Debug, Serialize)]
pub struct Occurrence {
    pub frame: u64,
    pub time: f64,
    pub from: End,
    pub to: End,
    #[serde(flatten)]
    pub event: Event,
}

impl Occurrence {
    pub fn line(frame: u64, time: f64, [from, to]: [End; 2], event: Event) -> Line {
        Line::Event(Self { frame, time, from, to, event })
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct End {
    pub address: IpAddr,
    pub qpn: Option<u32>,
}

impl From<IpAddr> for End {
    fn from(address: IpAddr) -> Self {
        Self { address, qpn: None }
    }
}

/// The `psn` of a message is that of its last packet.
#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Message { operation: &'static str, psn: u32, bytes: Option<u64>, immediate: Option<u32> },
    Hold { psn: u32, seconds: f64, outcome: Outcome },
    Reject { psn: u32, reason: u32 },
    Times { psn: u32, seen_seconds: Option<f64>, decided_seconds: Option<f64> },
    Retransmit { psn: u32 },
    Repeat { offset: u32, bytes: u32 },
    Gap { psn: u32, packets: u32 },
    Nak { psn: u32, code: &'static str, reason: Option<u32> },
    BadIcrc,
    Cnp,
    Cm { message: &'static str, detail: String },
    Hello { kind: &'static str, qpn: u32, extensions: String, commit: Option<&'static str> },
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Committed,
    Rejected,
    Failed,
    Undecided,
}

/// What showed that two queue pairs are connected.
#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    Cm,
    Hello,
    /// An answer fitted a request: a guess, if several connections use the same PSNs.
    Psn,
}

#[derive(Debug, Serialize)]
pub struct Connection {
    pub service: Option<&'static str>,
    pub paired_by: Option<Pairing>,
    pub ends: [Side; 2],
}

#[derive(Debug, Serialize)]
pub struct Side {
    #[serde(flatten)]
    pub end: End,
    /// `None` if no frames from this end are known to be of this connection.
    pub sent: Option<Counts>,
}

/// What one end sent, and how its requests were answered.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Counts {
    pub frames: u64,
    pub sends: u64,
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    pub other_requests: u64,
    /// Sent, written or asked for, each byte once.
    pub bytes: u64,
    pub retransmitted: u64,
    pub skipped: u64,
    pub sequence_naks: u64,
    pub rnr_naks: u64,
    pub fatal_naks: u64,
    pub holds: u64,
    pub longest_hold_seconds: f64,
    pub rejects: u64,
    pub unanswered: u64,
    pub bad_icrc: u64,
    pub ecn_marked: u64,
    pub cnps: u64,
    pub digested: u64,
    pub probes: u64,
    pub delivery_frames: u64,
    pub delivery_repeats: u64,
    pub path_mtu: Option<u32>,
    pub vlan: Option<u16>,
    pub extensions: Option<String>,
}

/// Counts of frames, but for `connections` and `seconds`.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Summary {
    pub frames: u64,
    pub seconds: f64,
    pub connections: u64,
    pub roce: u64,
    pub roce_v1: u64,
    pub management: u64,
    pub cnps: u64,
    pub pauses: u64,
    pub bad_icrc: u64,
    pub malformed: u64,
    pub unknown_opcode: u64,
    pub copies: u64,
    pub snapped: u64,
    pub unread: u64,
    pub too_short: u64,
    pub unknown_link: u64,
    /// Further records of a frame that has been counted, and how many of those are guesses.
    pub duplicates: u64,
    pub guessed_duplicates: u64,
    /// Requests that count as sent again, and may only have been recorded again.
    pub guessed_repeats: u64,
    pub offloaded: u64,
    /// Datagrams that held several frames. Each of those counts in `roce`.
    pub segmented: u64,
    /// The RoCE in each kind of tunnel, and the frames of each kind that is not read.
    pub tunnels: BTreeMap<&'static str, u64>,
    pub not_read: BTreeMap<String, u64>,
}
