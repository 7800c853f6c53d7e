//! What an input means: a connection's settings, then a list of steps.
//!
//! PSNs, keys and lengths are given relative to the right ones, so that most packets get past the
//! first check. Any change to these types changes what the kept inputs do.

use std::time::Duration;

use arbitrary::Arbitrary;
use rfx_transport::{Access, CommitMode, CommitSettings, Params};
use rfx_wire::{Mtu, Psn, Qpn, RnrTimer};

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Step {
    pub action: Action,
    transmit: u8,
}

impl Step {
    /// Whether the program resets the queue pair before anything more is sent.
    pub fn hangs_up(&self) -> bool {
        (144..160).contains(&self.transmit)
    }

    /// How many packets the link takes afterwards, if not all.
    pub fn transmit_limit(&self) -> Option<usize> {
        self.transmit.checked_sub(160).map(|n| usize::from(n % 8).saturating_sub(4))
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Action {
    /// The peer sends well-formed requests, and the network loses one packet of them.
    Request {
        verb: Verb,
        times: Count,
        lose: Option<u8>,
    },
    /// The peer sends its earlier packets again, from `back` before the expected one.
    Resend {
        back: u8,
        packets: Count,
    },
    /// The peer answers our oldest requests as it should.
    Answer(Count),
    /// The peer acknowledges one of our packets, with any syndrome.
    Acknowledge {
        psn: Near,
        syndrome: u8,
    },
    Stray(Stray),
    PostSend {
        verb: Verb,
        local: Local,
        flags: u8,
        times: Count,
    },
    PostReceive {
        buffers: Buffers,
        times: Count,
    },
    PollCompletions(Count),
    PollArrivals(Count),
    Commit(Which),
    Reject(Which),
    Abandon(Which),
    Wait(Wait),
    Configure(Settings),
    Disturb(Disturbance),
}

/// What tends to end a connection. It shares one [`Action`], to be the rarer.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Disturbance {
    /// The next state towards ready to send.
    Advance,
    Drain,
    Fail,
    Reconnect(Setup),
    Deny(u8),
    Deregister(u8),
    Register(u8),
    /// The completion queue overruns after so many more completions.
    Overrun(u8),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Verb {
    Send { len: Length, immediate: bool },
    Write { len: Length, to: Spot, immediate: bool },
    Read { len: Length, from: Spot },
    Atomic { at: Spot, swap: bool },
}

/// A packet with any opcode. The opcode decides which of the fields it carries.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Stray {
    opcode: u8,
    pub psn: Near,
    pub ack_req: bool,
    pub payload: Length,
    pub spot: Spot,
    pub len: Length,
    pub syndrome: u8,
}

impl Stray {
    /// Half of all are RC.
    pub fn opcode(&self) -> u8 {
        if self.opcode < 0xc0 && self.opcode & 0x20 == 0 { self.opcode & 0x1f } else { self.opcode }
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Near {
    /// The request that we expect, or the oldest of ours that has no answer.
    Due(i8),
    /// The held PSN, or the newest request of ours.
    Edge(i8),
    /// Half of the PSN space from what is due.
    Opposite(i8),
    Anywhere(u32),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Spot {
    Start { region: u8 },
    Inside { region: u8, offset: u16 },
    NearEnd { region: u8, offset: i8 },
    Anywhere { key: u16, addr: u64 },
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Length {
    Bytes(u8),
    /// One byte less than, as much as, or one more than a few packets hold.
    Few(u8),
    Packets(u8),
    /// Up to and past 2 GiB.
    Huge {
        shift: u8,
        less: u8,
    },
}

impl Length {
    pub fn bytes(self, mtu: Mtu) -> u32 {
        match self {
            Self::Bytes(len) => len.into(),
            Self::Few(n) => u32::from(n / 3 % 4 + 1) * mtu.bytes() + u32::from(n % 3) - 1,
            Self::Packets(n) => u32::from(n) * mtu.bytes(),
            Self::Huge { shift, less } => ((1u64 << (32 - shift % 16)) - u64::from(less)) as u32,
        }
    }
}

/// Mostly a few, at times enough to fill any queue.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Count(u8);

impl Count {
    pub fn get(self) -> usize {
        let n = usize::from(self.0);
        if n < 240 { n % 4 + 1 } else { (n - 239) * 48 }
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Local {
    Whole(Spot),
    Halves(Spot, Spot),
    Inline,
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Buffers {
    Ample,
    List([Option<(Spot, Length)>; 4]),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Which {
    /// Polled first, if need be.
    Oldest,
    NewestPolled,
    AfterOldest(i8),
    Any(u64),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Wait {
    /// Through so many deadlines, with the link taking what each one brings.
    Deadlines(Count),
    /// For 2ⁿ ns at one go, as when the process was stopped.
    Jump(u8),
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Settings {
    mode: u8,
    hold_limit: u8,
    keep_alive: Option<u8>,
    window: u8,
    peer_retry_cnt: Option<u8>,
    peer_rnr_retry: Option<u8>,
}

impl From<Settings> for CommitSettings {
    fn from(input: Settings) -> Self {
        let millis = [30_000, 1000, 100, 20, 1, 0].map(Duration::from_millis);
        let duration = |n: u8| millis.get(usize::from(n % 7)).copied().unwrap_or(Duration::MAX);
        let mut settings = Self::default();
        settings.mode =
            pick(input.mode, [CommitMode::Explicit, CommitMode::Polled, CommitMode::Off]);
        settings.hold_limit = duration(input.hold_limit);
        settings.keep_alive = input.keep_alive.map(duration);
        settings.window = pick(input.window, [256, 1, 2, 3, 8, 1 << 16, 0]);
        settings.peer_retry_cnt = input.peer_retry_cnt.map(|n| n % 9);
        settings.peer_rnr_retry = input.peer_rnr_retry.map(|n| pick(n, [7, 0, 7, 6, 8]));
        settings
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Setup {
    pub settings: Settings,
    mtu: u8,
    /// Relative to the wrap.
    psns: (i8, i8),
    rd_atomic: (u8, u8),
    timeout: u8,
    retries: (u8, u8),
    transitions: u8,
    pub receives: u8,
}

impl Setup {
    pub fn params(&self) -> Params {
        let depth = |n| pick(n, [32, 1, 2, 16, 0]);
        Params {
            dest_qp: Qpn::new(0x1234),
            mtu: pick(self.mtu, [Mtu::B256, Mtu::B1024, Mtu::B256, Mtu::B4096]),
            access: Access::all(),
            rq_psn: Psn::new(self.psns.0 as u32),
            sq_psn: Psn::new(self.psns.1 as u32),
            max_rd_atomic: depth(self.rd_atomic.0),
            max_dest_rd_atomic: depth(self.rd_atomic.1),
            min_rnr_timer: RnrTimer::new(12),
            timeout: pick(self.timeout, [14, 0, 1, 10, 19, 31]),
            retry_cnt: 7 - self.retries.0 % 8,
            rnr_retry: 7 - self.retries.1 % 8,
            ..Params::default()
        }
    }

    /// How far from reset the queue pair is taken.
    pub fn transitions(&self) -> u8 {
        (!self.transitions / 8).min(3)
    }
}

fn pick<T: Copy, const N: usize>(n: u8, choices: [T; N]) -> T {
    choices[usize::from(n) % N]
}
