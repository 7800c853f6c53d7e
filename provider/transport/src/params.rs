//! A queue pair's settings, and their limits.

use std::time::Duration;

use rfx_wire::{Marks, Mtu, Psn, Qpn, RnrTimer};

use self::limits::MAX_COMMIT_WINDOW;
use crate::Access;
use crate::timer::MILLISECOND;

pub mod limits {
    /// The longest message, in bytes.
    pub const MAX_MESSAGE: u32 = 1 << 31;
    /// The most READs and atomics that a responder lets its peer have in flight.
    pub const MAX_RD_ATOMIC: u8 = 32;
    /// The most READs and atomics that a requester has in flight. perftest asks for as many as the
    /// peer allows, and rxe allows this many.
    pub const MAX_INIT_RD_ATOMIC: u8 = 128;
    /// The most messages that can be undecided on a queue pair.
    pub const MAX_COMMIT_WINDOW: u32 = 1 << 16;
    /// The longest reply that a commit can carry, in bytes.
    pub const MAX_REPLY: usize = rfx_wire::Report::MAX_REPLY;
    /// The most stage times that a queue pair keeps in each direction. The oldest makes room.
    pub const MAX_STAGE_TIMES: usize = 4096;
    /// The most packets that a requester leaves unacknowledged, not counting those that an rfx peer
    /// has reported as placed.
    pub const SEND_WINDOW: u32 = 128;
    /// The same in a stream, whose path has a window of its own to protect the network.
    pub const STREAM_WINDOW: u32 = 512;
    /// On a long path it follows that window, up to so many packets and so many bytes.
    pub const MAX_STREAM_WINDOW: u32 = 1 << 14;
    pub const MAX_STREAM_BYTES: usize = 16 << 20;
    /// The most packets that a responder keeps while they wait their turn. It drops the rest, and
    /// asks for them again later. From a stream it keeps as many as the largest window has.
    pub const MAX_BACKLOG: usize = STREAM_WINDOW as usize;
    /// The most old bytes that a staged region keeps for its readers.
    pub const SNAPSHOT_BYTES: usize = 64 << 20;
    /// How long it keeps them for a READ that is not being answered.
    pub const SNAPSHOT_TIME: std::time::Duration = std::time::Duration::from_secs(10);

    /// The window of a stream whose path asks for so many bytes.
    #[inline]
    pub(crate) fn stream_window(bytes: usize, mtu: rfx_wire::Mtu) -> u32 {
        if bytes == 0 {
            return STREAM_WINDOW;
        }
        let packets = bytes.min(MAX_STREAM_BYTES) as u32 >> mtu.bytes().trailing_zeros();
        packets.clamp(STREAM_WINDOW, MAX_STREAM_WINDOW)
    }
}

/// The mark of work whose reply is to be kept. It is not sent, since a hello has told the peer that
/// we take replies. Like any mark, it has the work wait until that hello has arrived.
pub(crate) const KEEP_REPLY: Marks = Marks::from_bits_retain(0x80);

/// The `rnr_retry` that means "for ever".
pub(crate) const RNR_RETRY_FOREVER: u8 = 7;

/// The sizes of a queue pair's queues and requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline_bytes: u32,
}

/// The attributes that `ibv_modify_qp` sets, as far as the transport uses them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Params {
    pub dest_qp: Qpn,
    pub mtu: Mtu,
    /// Which requests the responder accepts.
    pub access: Access,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: RnrTimer,
    /// The ACK timeout is 4.096 µs × 2^`timeout`, or none for 0.
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    /// What a datagram must carry to be received.
    pub qkey: u32,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            dest_qp: Qpn::default(),
            mtu: Mtu::B256,
            access: Access::empty(),
            rq_psn: Psn::default(),
            sq_psn: Psn::default(),
            max_rd_atomic: 0,
            max_dest_rd_atomic: 0,
            min_rnr_timer: RnrTimer::default(),
            timeout: 0,
            retry_cnt: 0,
            rnr_retry: 0,
            qkey: 0,
        }
    }
}

impl Params {
    /// The timeout as it was asked for.
    pub(crate) fn nominal_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout.min(31)))
    }

    /// The timeout that the requester uses, in nanoseconds. Like hardware, it has a floor: a
    /// software peer can lose its core for longer than the shortest settings.
    #[inline]
    pub(crate) fn ack_timeout(&self) -> Option<u64> {
        match self.timeout {
            code @ 12..=31 => Some(4096 << code),
            0 => None,
            code => {
                std::hint::cold_path();
                Some((4096 << code.min(31)).max(16 * MILLISECOND))
            }
        }
    }
}

/// When a responder acknowledges a SEND or WRITE.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommitMode {
    /// When it is placed: plain RoCE.
    #[default]
    Off,
    /// When its receive completion is polled. A plain WRITE has none, and counts once placed.
    Polled,
    /// When the program commits it.
    Explicit,
}

/// How a responder holds its ACKs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommitSettings {
    /// When a message is committed. It can change only while nothing is undecided.
    pub mode: CommitMode,
    /// How long a message may stay undecided before the queue pair fails. 30 s by default.
    pub hold_limit: Duration,
    /// How often the last ACK is repeated to keep the peer waiting, 100 µs at the least.
    /// `None` is 16 ms, or a quarter of this queue pair's timeout if that is less.
    pub keep_alive: Option<Duration>,
    /// How many messages may be undecided at once. 256 by default.
    pub window: u32,
    /// How many bytes of staged WRITEs may be undecided at once. Later ones wait, and one that is
    /// larger by itself fails. 64 MiB by default.
    pub shadow_limit: u32,
    /// The peer's `retry_cnt`. `None` assumes that it equals this queue pair's.
    pub peer_retry_cnt: Option<u8>,
    /// The peer's `rnr_retry`, if known. At 7, RNR NAKs help to keep it waiting.
    pub peer_rnr_retry: Option<u8>,
    /// Each SEND and WRITE that is posted from now on fails unless the peer's program commits it.
    /// Only an rfx peer can promise that.
    pub require_commit: bool,
    /// As `require_commit`, and the peer's mode must be [`CommitMode::Explicit`]: a poll is not
    /// enough.
    pub require_explicit: bool,
    /// Where both ends set this, a reject fails only its own message and the connection stays up.
    pub lone_rejects: bool,
    /// Keep the [`StageTimes`](crate::StageTimes) of each SEND and WRITE that is posted or held.
    pub stage_times: bool,
    /// Keep the [`Reply`](crate::Reply) to each SEND and WRITE that is posted from now on. While as
    /// many are untaken as the send queue has room for work, that queue counts as full.
    pub replies: bool,
}

impl Default for CommitSettings {
    fn default() -> Self {
        Self {
            mode: CommitMode::Off,
            hold_limit: Duration::from_secs(30),
            keep_alive: None,
            window: 256,
            shadow_limit: 64 << 20,
            peer_retry_cnt: None,
            peer_rnr_retry: None,
            require_commit: false,
            require_explicit: false,
            lone_rejects: false,
            stage_times: false,
            replies: false,
        }
    }
}

impl CommitSettings {
    const MIN_KEEP_ALIVE: Duration = Duration::from_micros(100);

    /// These settings, with whatever differs between `before` and `after` taken from `after`.
    #[doc(hidden)]
    pub fn with_changes(self, before: Self, after: Self) -> Self {
        macro_rules! merged {
            ($($field:ident),*) => {
                Self { $($field: if before.$field == after.$field { self } else { after }.$field),* }
            };
        }
        merged!(
            mode,
            hold_limit,
            keep_alive,
            window,
            shadow_limit,
            peer_retry_cnt,
            peer_rnr_retry,
            require_commit,
            require_explicit,
            lone_rejects,
            stage_times,
            replies
        )
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(1..=MAX_COMMIT_WINDOW).contains(&self.window) {
            return Err("the commit window must be from 1 to 65536 messages");
        }
        if self.hold_limit.is_zero() {
            return Err("the hold limit must not be zero");
        }
        if self.keep_alive.is_some_and(|every| every < Self::MIN_KEEP_ALIVE) {
            return Err("the keep-alive interval must be at least 100 microseconds");
        }
        if self.peer_retry_cnt.max(self.peer_rnr_retry) > Some(7) {
            return Err("the peer's retry counts must be from 0 to 7");
        }
        Ok(())
    }

    /// What the SENDs and WRITEs that are posted under these settings ask of the peer.
    #[inline]
    pub(crate) fn marks(&self) -> Marks {
        let mut marks = Marks::empty();
        marks.set(Marks::REQUIRE_COMMIT, self.require_commit || self.require_explicit);
        marks.set(Marks::REQUIRE_EXPLICIT, self.require_explicit);
        marks.set(Marks::LONE_REJECT, self.lone_rejects);
        marks.set(Marks::TIMED, self.stage_times);
        marks.set(KEEP_REPLY, self.replies);
        marks
    }

    pub(crate) fn keep_alive_interval(&self, params: &Params) -> Duration {
        const USUAL: Duration = Duration::from_millis(16);
        self.keep_alive.unwrap_or_else(|| {
            let quarter = params.nominal_timeout().map_or(USUAL, |timeout| timeout / 4);
            quarter.clamp(Self::MIN_KEEP_ALIVE, USUAL)
        })
    }

    pub(crate) fn peer_retries(&self, params: &Params) -> u8 {
        self.peer_retry_cnt.unwrap_or(params.retry_cnt)
    }

    pub(crate) fn peer_outlasts_rnr(&self) -> bool {
        self.peer_rnr_retry == Some(RNR_RETRY_FOREVER)
    }

    /// How long even a peer that ignores repeated ACKs should wait, if its timeout equals ours.
    pub(crate) fn peer_wait(&self, params: &Params) -> Duration {
        let retries = u32::from(self.peer_retries(params));
        match params.nominal_timeout() {
            // An RNR NAK answers a resend, so the peer must have retries left to make one.
            Some(timeout) if !self.peer_outlasts_rnr() || retries < 2 => {
                self.hold_limit.min(timeout * (retries + 1))
            }
            _ => self.hold_limit,
        }
    }
}

/// Why settings were refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("the commit mode cannot change while a message is undecided")]
    Undecided,
    #[error("{0}")]
    OutOfRange(&'static str),
}

/// What the operator requires of a queue pair, whatever its program sets.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Floor {
    /// The weakest mode in which a peer may commit a SEND or WRITE.
    pub commit: CommitMode,
    /// Every request needs a digest, in either direction.
    pub digest: bool,
}

impl Floor {
    /// `settings`, with no less required than the floor does.
    #[inline]
    pub fn raise(self, mut settings: CommitSettings) -> CommitSettings {
        settings.require_commit |= self.commit != CommitMode::Off;
        settings.require_explicit |= self.commit == CommitMode::Explicit;
        settings
    }
}
