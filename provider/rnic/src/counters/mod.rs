//! What a device counts.

#[allow(unsafe_code)]
mod block;
mod commit_times;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rfx_transport::Counter;

pub(crate) use self::block::Row;
pub use self::block::TALLY;
pub(crate) use self::commit_times::CommitTimes;

macro_rules! stats {
    ($($stat:ident => $name:literal,)*) => {
        #[derive(Debug, Clone, Copy)]
        pub(crate) enum Stat {
            $($stat,)*
        }

        const NAMES: &[&str] = &[$($name,)*];
    };
}

stats! {
    XdpRx => "xdp_rx_frames",
    XdpTx => "xdp_tx_frames",
    PacketRx => "packet_rx_frames",
    PacketTx => "packet_tx_frames",
    UdpRx => "udp_rx_frames",
    UdpTx => "udp_tx_frames",
    LocalRx => "local_rx_frames",
    LocalTx => "local_tx_frames",
    Offloaded => "offloaded_frames",
    FirewallAccepted => "firewall_accepted_frames",
    NoRoom => "dropped_no_room",
    Unsent => "dropped_unsent",
    Malformed => "dropped_malformed",
    BadIcrc => "dropped_bad_icrc",
    BadPkey => "dropped_bad_pkey",
    UnknownQp => "dropped_unknown_qp",
    ForeignSource => "dropped_foreign_source",
    NotAllowed => "dropped_not_allowed",
    FirewallRefused => "dropped_by_firewall",
    Unwanted => "dropped_unwanted",
    Retransmit => "retransmitted_packets",
    Timeout => "timeouts",
    FrameLost => "delivery_frames_lost",
    FrameRepeated => "delivery_frames_repeated",
    Probe => "delivery_probes",
    Duplicate => "duplicate_requests",
    OutOfSequence => "out_of_sequence_requests",
    NakSent => "naks_sent",
    NakReceived => "naks_received",
    RnrSent => "rnr_naks_sent",
    RnrReceived => "rnr_naks_received",
    Committed => "messages_committed",
    Rejected => "messages_rejected",
    Expired => "holds_expired",
    RecordLost => "records_lost",
    Published => "staged_writes_published",
    SnapshotLost => "staged_reads_refused",
    DigestMismatch => "digest_mismatches",
    Marked => "ecn_marked_frames",
    CnpSent => "cnps_sent",
    CnpReceived => "cnps_received",
    Pause => "pause_frames",
    PauseStorm => "pause_storms",
    LinkDown => "link_downs",
    NarrowPath => "paths_too_small",
    Wakeup => "background_wakeups",
    MessagesCompleted => "messages_completed",
    BytesCompleted => "bytes_completed",
    MessagesTaken => "messages_taken",
    BytesTaken => "bytes_taken",
}

impl From<Counter> for Stat {
    fn from(counter: Counter) -> Self {
        match counter {
            Counter::Retransmit => Self::Retransmit,
            Counter::Timeout => Self::Timeout,
            Counter::Duplicate => Self::Duplicate,
            Counter::OutOfSequence => Self::OutOfSequence,
            Counter::NakSent => Self::NakSent,
            Counter::NakReceived => Self::NakReceived,
            Counter::RnrSent => Self::RnrSent,
            Counter::RnrReceived => Self::RnrReceived,
            Counter::Committed => Self::Committed,
            Counter::Rejected => Self::Rejected,
            Counter::Expired => Self::Expired,
            Counter::Unwanted => Self::Unwanted,
            Counter::Marked => Self::Marked,
            Counter::CnpSent => Self::CnpSent,
            Counter::CnpReceived => Self::CnpReceived,
            Counter::Published => Self::Published,
            Counter::SnapshotLost => Self::SnapshotLost,
            Counter::DigestMismatch => Self::DigestMismatch,
            Counter::FrameLost => Self::FrameLost,
            Counter::FrameRepeated => Self::FrameRepeated,
            Counter::Probe => Self::Probe,
            Counter::BadPkey => Self::BadPkey,
            Counter::Malformed => Self::Malformed,
        }
    }
}

/// One value for each [`Stat`], on cache lines of their own.
#[derive(Debug)]
#[repr(C, align(128))]
pub(crate) struct Counts([AtomicU64; NAMES.len()]);

impl Default for Counts {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }
}

impl Counts {
    /// Only a worker's own counts may be added to like this. Its lock keeps other writers out, so
    /// the addition need not be atomic.
    #[inline]
    pub fn add(&self, stat: Stat, count: usize) {
        self.0[stat as usize].store(self.get(stat) + count as u64, Relaxed);
    }

    #[inline]
    pub fn get(&self, stat: Stat) -> u64 {
        self.0[stat as usize].load(Relaxed)
    }
}

#[derive(Debug)]
pub(crate) struct Stats {
    /// What is counted outside any worker.
    common: Row,
    pub workers: Box<[Row]>,
}

impl Stats {
    pub fn new(workers: usize) -> Self {
        let mut rows = block::rows(workers + 1);
        Self { common: rows.remove(0), workers: rows.into() }
    }

    /// Whether another process reads them.
    pub fn are_reported(&self) -> bool {
        self.common.is_reported()
    }

    pub fn add(&self, stat: Stat, count: usize) {
        self.common.0[stat as usize].fetch_add(count as u64, Relaxed);
    }

    pub fn get(&self, stat: Stat) -> u64 {
        self.sum(stat as usize)
    }

    fn sum(&self, index: usize) -> u64 {
        let all = self.workers.iter().chain([&self.common]);
        all.map(|counts| counts.0[index].load(Relaxed)).sum()
    }

    /// The links and the recorder count their own losses.
    pub fn snapshot(&self, counted_elsewhere: &[(Stat, u64)]) -> Counters {
        let mut values = std::array::from_fn(|index| self.sum(index));
        counted_elsewhere.iter().for_each(|&(stat, value)| values[stat as usize] = value);
        Counters(values)
    }
}

/// A device's counters at one moment. Later releases add names.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// assert_eq!(device.counters().get("messages_committed"), Some(0));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Counters([u64; NAMES.len()]);

impl Counters {
    #[doc(hidden)]
    pub const NAMES: &[&str] = NAMES;

    /// Every counter's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.iter().copied().zip(self.0)
    }

    /// The value of the counter called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }
}

impl std::fmt::Debug for Counters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
