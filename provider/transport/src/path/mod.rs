//! A path: all that one worker's queue pairs share on their way to one worker of an rfx peer.
//!
//! Each direction of a connection is a reliable byte stream of its packets. The path cuts the
//! streams into full frames, numbers those, and sends again what a lost one carried. It alone
//! measures the round trip, keeps a window and probes, however many queue pairs there are.
//!
//! The peer reports a frame as soon as it has it, whatever becomes of the packets inside. So a
//! queue pair that is held, stalled or gone takes nothing from the others, and a hold is neither
//! congestion nor part of a round trip. The requester and the responder keep every rule of their
//! own, and see a link that neither loses nor reorders.

mod assembler;
mod credit;
mod liveness;
mod losses;
mod mtu;
mod range_set;
mod receive;
mod received;
mod rtt;
mod scheduler;
mod send;
mod send_buffer;
mod sent_frames;
mod table;

use std::num::NonZeroU64;
use std::time::Duration;

use rfx_wire::Qpn;
use rfx_wire::delivery::{End, Header, OVERHEAD, OffloadSignal};

pub(crate) use self::assembler::{Assembler, Reassembly, Refusal};
use self::credit::Credit;
use self::liveness::Liveness;
use self::losses::LossFilter;
use self::mtu::MtuDiscovery;
use self::range_set::RangeSet;
use self::received::ReceivedFrames;
use self::rtt::Rtt;
pub(crate) use self::scheduler::Demand;
use self::scheduler::Scheduler;
pub(crate) use self::send_buffer::{Cursor, SendBuffer};
use self::sent_frames::SentFrames;
pub use self::table::{PathId, Paths};
use crate::congestion::{Controller, Cubic};
use crate::timer::{MICROSECOND, MILLISECOND, Timers};
use crate::{Counter, Host, QueuePair, Time};

/// How long a report waits for a frame to ride on, unless the peer has asked for it.
const REPORT_DELAY: u64 = 500 * MICROSECOND;
/// After this long with nothing to send, buffers are freed and the window starts over.
const IDLE: u64 = 250 * MILLISECOND;
/// The most data frames in flight, even if they hold only answers.
const MAX_IN_FLIGHT: u32 = 1 << 15;

/// What a path needs from the worker that owns it.
pub trait PathHost {
    type Host<'a>: Host;

    /// Runs `work` on a queue pair, and afterwards does as after any other call on that.
    ///
    /// Returns `None` if there is no such queue pair, or if `work` panics. A panic must fail the
    /// queue pair and not unwind through the path, which serves others too.
    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut QueuePair, &mut Self::Host<'_>) -> T,
    ) -> Option<T>;

    /// How many of the peer's frames may lie unread in our ring.
    fn credit(&mut self) -> u16;

    fn count(&mut self, counter: Counter);
}

/// A path at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathState {
    pub queue_pairs: usize,
    /// Data frames that have left, and are not known to have arrived or to be lost.
    pub in_flight: u32,
    /// How many the network is trusted with.
    pub window: u32,
    /// The window is being spread over the round trip, and the next frame has to wait for that.
    pub is_paced: bool,
    /// How many may lie unread in the peer's ring, once it has said so.
    pub credit: Option<u16>,
    /// How many of them may be doing that, as opposed to being on the wire.
    pub unread: u32,
    /// Zero until it has been measured.
    pub round_trip: Duration,
    /// The longest packet that a frame may be, from its BTH on.
    pub frame_len: usize,
    /// Grows by one with each frame that leaves.
    pub frames: u64,
}

/// One stay of a queue pair on a path. It gets another serial after a reset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Member(NonZeroU64);

impl Member {
    /// One word is compared and queued in one step.
    pub fn new(qpn: Qpn, serial: u32) -> Self {
        Self(NonZeroU64::MIN | u64::from(qpn.get()) << 8 | u64::from(serial) << 32)
    }

    #[inline(always)]
    pub fn qpn(self) -> Qpn {
        Qpn::new(self.0.get() as u32 >> 8)
    }

    pub fn serial(self) -> u32 {
        (self.0.get() >> 32) as u32
    }
}

/// The ends of a path, as the hellos of a connection name them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ends {
    pub ours: End,
    pub peers: End,
    /// The longest Ethernet frame that the peer's link takes.
    pub peer_max_frame: u32,
}

#[derive(Debug, Clone, Copy)]
enum Timer {
    /// A report has waited long enough for a frame to ride on.
    Report,
    /// An overtaken frame is overdue.
    Loss,
    Probe,
    /// While it is set, the path's pacer lets only answers out.
    Pacer,
    /// While it is set, the rest of a packet waits for its queue pair's own pacer.
    Remainder,
    Idle,
}

impl From<Timer> for usize {
    #[inline]
    fn from(timer: Timer) -> Self {
        timer as Self
    }
}

#[derive(Debug)]
pub struct Path {
    id: PathId,
    ends: Ends,
    members: usize,
    timers: Timers<6>,

    scheduler: Scheduler,
    buffer: SendBuffer,
    /// The places in the buffer that are to be sent again.
    lost: RangeSet,
    sent: SentFrames,
    /// The number of the next frame.
    number: u64,
    /// Data frames since the last that asked for a report.
    unasked: u32,
    probe_due: bool,
    reroutes: u16,
    is_ecn_capable: bool,

    rtt: Rtt,
    cubic: Cubic,
    losses: LossFilter,
    credit: Credit,
    /// How many frames the network and the peer's ring allow in flight. See [`Self::update_allowance`].
    allowance: u32,
    mtu: MtuDiscovery,
    liveness: Liveness,

    received: ReceivedFrames,
    reassembly: Reassembly,
    report_due: bool,
    /// How many rounds of turns the peer has given its queue pairs, and when data last came.
    peer_rounds: u64,
    peer_sent: Time,
}

impl Path {
    fn new(id: PathId, ends: Ends, number: u64) -> Self {
        let mut path = Self {
            id,
            ends,
            members: 0,
            timers: Timers::default(),
            scheduler: Scheduler::default(),
            buffer: SendBuffer::default(),
            lost: RangeSet::default(),
            sent: SentFrames::default(),
            number,
            unasked: 0,
            probe_due: false,
            reroutes: 0,
            is_ecn_capable: false,
            rtt: Rtt::default(),
            cubic: Cubic::default(),
            losses: LossFilter::default(),
            credit: Credit::default(),
            mtu: MtuDiscovery::default(),
            liveness: Liveness::default(),
            received: ReceivedFrames::default(),
            reassembly: Reassembly::default(),
            report_due: false,
            peer_rounds: 0,
            peer_sent: Time(0),
            allowance: 0,
        };
        path.update_allowance();
        path
    }

    /// Call it after any change to the controller or the credit.
    #[inline(always)]
    fn update_allowance(&mut self) {
        self.allowance = self.cubic.limit().min(self.credit.limit(&self.cubic));
    }

    pub fn state(&self) -> PathState {
        let in_flight = self.sent.in_flight();
        PathState {
            queue_pairs: self.members,
            in_flight,
            window: self.cubic.limit(),
            is_paced: self.timers.is_set(Timer::Pacer),
            credit: self.credit.is_known.then_some(self.credit.frames),
            unread: in_flight.saturating_sub(self.credit.on_wire),
            round_trip: Duration::from_nanos(self.rtt.smoothed),
            frame_len: self.mtu.limit(),
            frames: self.number,
        }
    }

    /// Where its frames are addressed.
    #[inline]
    pub fn peer(&self) -> Qpn {
        self.ends.peers.qpn
    }

    /// The UDP port of the peer's offload socket, or 0 if it has none.
    pub fn peer_offload_port(&self) -> u16 {
        self.ends.peers.offload_port
    }

    /// Writes `signal` from its BTH on, and returns the length.
    pub fn emit_signal(&self, signal: OffloadSignal, buffer: &mut [u8]) -> usize {
        let Ends { ours, peers, .. } = self.ends;
        Header { from: ours.id, to: peers.id, ..Header::default() }.emit(
            signal.opcode(),
            peers.qpn,
            buffer,
        );
        OVERHEAD
    }

    /// Whether no data frame is on its way.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.sent.in_flight() == 0
    }

    /// The longest Ethernet frame that the peer's link takes, not counting a VLAN tag.
    #[inline]
    pub fn peer_max_frame(&self) -> usize {
        self.ends.peer_max_frame as usize
    }

    /// How often silence has called for another UDP source port, so that switches which spread
    /// flows over several routes give it another. Read it after each [`Self::transmit`].
    #[inline]
    pub fn reroutes(&self) -> u16 {
        self.reroutes
    }

    /// Whether its frames should be ECN-capable, as the queue pairs in the last data frame wanted.
    #[inline]
    pub fn is_ecn_capable(&self) -> bool {
        self.is_ecn_capable
    }

    /// Whether part of an ACK or NAK that it has taken has yet to leave.
    #[inline]
    pub fn owes_answer(&self) -> bool {
        self.buffer.unsent.place < self.buffer.urgent()
    }

    /// When [`Self::on_timeout`] is next needed. It may be early.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timers.deadline()
    }

    /// Its deadline, if that is before `limit`.
    #[inline]
    pub fn deadline_before(&self, limit: Time) -> Option<Time> {
        self.timers.deadline_before(limit)
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl PathHost) {
        let expired = self.timers.expire(now);
        let has_expired = |timer: Timer| expired[timer as usize];
        self.report_due |= has_expired(Timer::Report);
        if has_expired(Timer::Loss) {
            self.find_losses(now, host);
        }
        self.probe_due |= has_expired(Timer::Probe) && self.sent.in_flight() > 0;
        if has_expired(Timer::Idle) && self.buffer.delivered() == self.buffer.end() {
            self.buffer.trim();
            (self.sent, self.lost, self.cubic, self.losses) = Default::default();
            self.credit.on_wire = 0;
            self.update_allowance();
        }
    }
}
