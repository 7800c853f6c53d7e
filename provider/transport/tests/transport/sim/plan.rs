//! What a run will try: drawn from its seed before it starts.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use rfx_transport::{Atomic, CommitMode, CommitSettings, Params, Remote, SendOp, Time};
use rfx_wire::{Mtu, RnrTimer};

use super::extensions::Extensions;
use crate::harness::{KEY, NO_KEY, ms, params, remote};
use crate::peers::Unknowns;

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, n: u32) -> bool {
    rng.u32(..n) == 0
}

pub fn up_to(rng: &mut Rng, most: Duration) -> Duration {
    Duration::from_nanos(rng.u64(..=most.as_nanos() as u64))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Rfx,
    Rxe,
    ConnectX(Unknowns),
}

#[derive(Debug)]
pub struct Plan {
    /// Node 0's requester. Node 1's, and both responders, are rfx's.
    pub peer: Peer,
    pub params: Params,
    pub weather: Weather,
    /// Node `i` sends flow `i`. The second is often empty.
    pub flows: [Flow; 2],
    pub memory: usize,
    pub extensions: Extensions,
    /// The memory of both nodes is staged.
    pub staged: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Weather {
    pub latency: Duration,
    /// The time between two packets from each node.
    pub pace: [Duration; 2],
    /// One in so many of each node's frames has a mishap, until there have been `mishaps`.
    pub odds: [u32; 2],
    pub mishaps: u32,
    /// Only the ACKs and NAKs that end a hold have mishaps: they are few, and matter most.
    pub aims_at_verdicts: bool,
    /// One in so many hellos has a mishap, however many there have been.
    pub hello_odds: Option<u32>,
}

#[derive(Debug)]
pub struct Flow {
    pub messages: Vec<Message>,
    pub settings: CommitSettings,
    /// The longest that the receiving program takes between two looks at its queues.
    pub think: Duration,
    /// It also looks whenever the peer resends, to race its verdict against that.
    pub races: bool,
    /// The most that it takes from each in one look.
    pub batch: usize,
    /// What it does wrong, and from which look on.
    pub fate: Option<(Fate, u32)>,
    pub late_receives: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Reject,
    Abandon,
    /// The program stops, but its device goes on.
    Hang,
    Destroy,
    Kill,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    WrongKey,
    ShortReceive,
}

/// It has the same address on both nodes, which no other message uses.
#[derive(Debug, Clone, Copy)]
pub struct Message {
    pub op: SendOp,
    pub addr: u64,
    pub len: u32,
    pub post_at: Time,
    pub receive_at: Time,
    pub flaw: Option<Flaw>,
    /// What an atomic must find.
    pub original: u64,
}

impl Message {
    pub fn range(&self) -> Range<usize> {
        self.addr as usize..self.addr as usize + self.len as usize
    }

    pub fn fetches(&self) -> bool {
        matches!(self.op, SendOp::Read { .. } | SendOp::Atomic { .. })
    }

    pub fn writes(&self) -> bool {
        matches!(self.op, SendOp::Write { .. })
    }

    pub fn immediate(&self) -> Option<u32> {
        match self.op {
            SendOp::Send { immediate } | SendOp::Write { immediate, .. } => immediate,
            _ => None,
        }
    }

    pub fn takes_receive(&self) -> bool {
        matches!(self.op, SendOp::Send { .. }) || self.immediate().is_some()
    }

    pub fn is_held_in(&self, mode: CommitMode) -> bool {
        mode == CommitMode::Explicit && !self.fetches()
            || mode == CommitMode::Polled && self.takes_receive()
    }
}

impl Plan {
    pub fn draw(rng: &mut Rng, peer: Peer) -> Self {
        if one_in(rng, 8) {
            return Self::draw_race(rng, peer);
        }
        let params = Params {
            mtu: pick(rng, &[Mtu::B256, Mtu::B256, Mtu::B256, Mtu::B1024]),
            max_rd_atomic: pick(rng, &[1, 4, 16]),
            max_dest_rd_atomic: 16,
            min_rnr_timer: RnrTimer::new(pick(rng, &[8, 12, 14])),
            timeout: pick(rng, &[13, 14, 14, 16]),
            retry_cnt: pick(rng, &[0, 1, 3, 6, 6, 6, 7, 7]),
            rnr_retry: pick(rng, &[0, 3, 7, 7, 7]),
            ..params()
        };
        let aims_at_verdicts = one_in(rng, 3);
        let odds: &[u32] = if aims_at_verdicts { &[1, 2, 3] } else { &[3, 10, 50, 300] };
        let weather = Weather {
            latency: Duration::from_micros(pick(rng, &[2, 50, 500])),
            pace: [&[1, 5, 30, 120][..], &[1, 5, 30]]
                .map(|paces| Duration::from_micros(pick(rng, paces))),
            odds: [(); 2].map(|()| pick(rng, odds)),
            mishaps: pick(rng, &[0, 0, 1, 2, 3, 6, 20, 200]),
            aims_at_verdicts,
            hello_odds: None,
        };
        // The first two words are the atomics' counters.
        let mut memory = 16;
        let counts = [rng.usize(1..=12), if one_in(rng, 3) { rng.usize(1..=8) } else { 0 }];
        let flows = [0, 1].map(|i| Flow::draw(rng, &params, counts[i], 8 * i as u64, &mut memory));
        Self {
            peer,
            params,
            weather,
            flows,
            memory: memory as usize,
            extensions: Extensions::default(),
            staged: false,
        }
    }

    /// Gives each receiver only as much shadow memory as its longest WRITE needs.
    pub fn stage(&mut self) {
        self.staged = true;
        for flow in &mut self.flows {
            let writes = flow.messages.iter().filter(|message| message.writes());
            flow.settings.shadow_limit = writes.map(|message| message.len).max().unwrap_or(0);
        }
    }

    /// A slow sender is made to resend long messages, and their commits come in the middle.
    fn draw_race(rng: &mut Rng, peer: Peer) -> Self {
        let mut plan = Self::draw(rng, peer);
        plan.params = Params { timeout: 14, retry_cnt: 6, rnr_retry: 7, ..plan.params };
        plan.weather.pace[0] = Duration::from_micros(pick(rng, &[100, 400]));
        plan.flows[1].messages.clear();
        plan.flows[1].fate = None;

        let flow = &mut plan.flows[0];
        flow.settings = CommitSettings::default();
        (flow.settings.mode, flow.settings.peer_rnr_retry) = (CommitMode::Polled, Some(7));
        (flow.think, flow.races, flow.batch, flow.fate) = (ms(500), true, 16, None);
        let (op, post_at, receive_at) = (SendOp::Send { immediate: None }, Time(0), Time(0));
        plan.memory = 16;
        flow.messages.clear();
        for _ in 0..rng.u32(2..=4) {
            let (addr, len) = (plan.memory as u64, rng.u32(..50 * plan.params.mtu.bytes()));
            flow.messages.push(Message {
                op,
                addr,
                len,
                post_at,
                receive_at,
                flaw: None,
                original: 0,
            });
            plan.memory += len as usize + 8;
        }
        plan
    }
}

impl Flow {
    fn draw(rng: &mut Rng, params: &Params, count: usize, counter: u64, free: &mut u64) -> Self {
        use CommitMode::{Explicit, Off, Polled};
        use Fate::{Abandon, Destroy, Hang, Kill, Reject};

        let mut settings = CommitSettings::default();
        settings.mode = pick(rng, &[Off, Polled, Polled, Explicit, Explicit, Explicit]);
        settings.window = pick(rng, &[1, 2, 4, 256, 256]);
        settings.peer_rnr_retry = rng.bool().then_some(params.rnr_retry);
        let think = Duration::from_micros(pick(rng, &[0, 100, 5000, 20_000, 150_000, 800_000]));
        let fate = (count > 0 && one_in(rng, 3)).then(|| {
            (pick(rng, &[Reject, Reject, Abandon, Hang, Destroy, Destroy, Kill]), rng.u32(..4))
        });
        if matches!(fate, Some((Hang, _))) || think > ms(100) && one_in(rng, 4) {
            settings.hold_limit = ms(200);
        }

        let (batch, late_receives) = (pick(rng, &[1, 2, 16]), one_in(rng, 4));
        let races = one_in(rng, 3);
        let mut flow =
            Self { messages: Vec::new(), settings, think, races, batch, fate, late_receives };
        let (mut post_at, mut receive_at, mut value) = (Time(0), Time(0), 0);
        for _ in 0..count {
            post_at = post_at + pick(rng, &[ms(0), ms(0), ms(0), ms(0), ms(1), ms(40)]);
            if late_receives && rng.bool() {
                receive_at = receive_at.max(post_at + up_to(rng, ms(10)));
            }
            let flawed = one_in(rng, 60);
            let (op, len) = flow.draw_op(rng, params.mtu, *free, counter, value, flawed);
            let flaw = match op {
                _ if !flawed || len == 0 => None,
                SendOp::Send { .. } => Some(Flaw::ShortReceive),
                _ => Some(Flaw::WrongKey),
            };
            let (addr, original) = (*free, value);
            flow.messages.push(Message { op, addr, len, post_at, receive_at, flaw, original });
            if let SendOp::Atomic { op, .. } = op {
                value = op.apply(value);
            }
            *free += u64::from(len) + 8;
        }
        flow
    }

    fn draw_op(
        &self,
        rng: &mut Rng,
        mtu: Mtu,
        addr: u64,
        counter: u64,
        value: u64,
        flawed: bool,
    ) -> (SendOp, u32) {
        let mtu = mtu.bytes();
        let len = match rng.u32(..20) {
            0 => rng.u32(100 * mtu..200 * mtu),
            1 => rng.u32(..100 * mtu),
            2..8 => rng.u32(..12 * mtu),
            _ => pick(rng, &[0, 1, 64, 64, mtu - 1, mtu, mtu + 1, 2 * mtu]),
        };
        let key = if flawed { NO_KEY } else { KEY };
        let (here, at) = (Remote { addr, key }, Remote { addr: counter, key });
        let immediate = one_in(rng, 3).then(|| rng.u32(..));
        match (rng.u32(..12), self.messages.last()) {
            (0, _) => (SendOp::Atomic { at, op: Atomic::FetchAdd(rng.u64(..)) }, 8),
            (1, _) => {
                let op = Atomic::CompareSwap { compare: value ^ rng.u64(..2), swap: rng.u64(..) };
                (SendOp::Atomic { at, op }, 8)
            }
            (2, Some(earlier)) if !earlier.fetches() && !flawed => {
                (SendOp::Read { from: remote(earlier.addr) }, earlier.len)
            }
            (2..4, _) => (SendOp::Read { from: here }, len),
            (4..8, _) => (SendOp::Write { to: here, immediate }, len),
            _ => (SendOp::Send { immediate }, len),
        }
    }
}
