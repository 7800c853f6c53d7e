//! A cable between two ends, which takes time and does to each frame what a test tells it to.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use rfx_wire::{Envelope, Features, Mtu, Packet, Qpn, delivery as wire};

use crate::scenarios::prelude::*;

pub const DELAY: Duration = Duration::from_micros(20);
/// How long a side takes to send a frame.
pub const PACE: Duration = Duration::from_micros(2);
pub const ETHERNET: usize = 1500 - 52;

pub struct Sent<'a> {
    pub from: usize,
    pub packet: Packet<'a>,
    pub len: usize,
}

impl Sent<'_> {
    pub fn is_data(&self) -> bool {
        self.packet.headers.bth.opcode == wire::DATA
    }
}

/// Returns how much longer than usual a frame takes, or `None` to lose it.
type Fate = Box<dyn FnMut(&Sent) -> Option<Duration>>;

pub struct Cable {
    pub ends: [Endpoint; 2],
    pub fate: Fate,
    on_the_way: BTreeMap<(Time, usize), (usize, Vec<u8>)>,
    pub free_at: [Time; 2],
    /// The length of each frame that each side has sent.
    pub lens: [Vec<usize>; 2],
}

impl Cable {
    /// Two ends that have agreed on `features`, and whose links take packets of `longest` bytes.
    pub fn with(features: Features, longest: usize) -> Self {
        let ends = [0, 1].map(|i| {
            let mut end = Endpoint::new(vec![0; MEMORY]);
            Rng::with_seed(i.into()).fill(&mut end.device.memory);
            let max_frame = (longest + Envelope::MAX_OVERHEAD) as u32;
            end.offer_all(Offer {
                qpn: Qpn::new(2 + i),
                features,
                max_frame,
                epoch: 77 << i,
                presence_port: 0,
            });
            end.connect(Self::params(i));
            end
        });
        let (on_the_way, lens) = Default::default();
        let fate = Box::new(|_: &Sent| Some(Duration::ZERO));
        let mut cable = Self { ends, fate, on_the_way, free_at: [Time(0); 2], lens };
        cable.wait(ms(1));
        cable.lens = Default::default();
        cable
    }

    pub fn new() -> Self {
        Self::with(Features::DELIVERY, ETHERNET)
    }

    /// As [`Self::new`], and both ends have measured the round trip.
    pub fn measured() -> Self {
        let mut cable = Self::new();
        cable.ends[0].write(0, 0);
        cable.complete(1);
        cable.wait(ms(1));
        cable
    }

    pub fn params(end: u32) -> Params {
        Params { dest_qp: Qpn::new(3 - end), mtu: Mtu::B1024, ..params() }
    }

    pub fn lose(&mut self, mut which: impl FnMut(&Sent) -> bool + 'static) {
        self.fate = Box::new(move |sent| (!which(sent)).then_some(Duration::ZERO));
    }

    /// Loses the data frames of side `from` whose numbers, counting from 0, are listed.
    pub fn lose_data(&mut self, from: usize, numbers: &'static [u32]) {
        let mut counter = 0..;
        self.lose(move |sent| {
            sent.from == from && sent.is_data() && numbers.contains(&counter.next().unwrap())
        });
    }

    /// Runs until `done` or for `limit`, and returns for how long.
    pub fn run(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.ends[0].now;
        let mut buffer = vec![0; 9000];
        loop {
            let now = self.ends[0].now;
            while let Some(entry) = self.on_the_way.first_entry().filter(|it| it.key().0 <= now) {
                let (to, bytes) = entry.remove();
                self.ends[to].receive(&Packet::parse(&bytes).unwrap());
            }
            let mut next = start + limit;
            for (from, end) in self.ends.iter_mut().enumerate() {
                if self.free_at[from] <= now && end.is_busy() {
                    let Some(len) = end.emit(&mut buffer) else {
                        assert!(
                            end.qp.state() == State::Error || !end.qp.is_streaming(),
                            "what is pending can be sent"
                        );
                        continue;
                    };
                    let packet = Packet::parse(&buffer[..len]).unwrap();
                    self.lens[from].push(len);
                    if let Some(extra) = (self.fate)(&Sent { from, packet, len }) {
                        let key = (now + DELAY + extra, 2 * self.lens[from].len() + from);
                        self.on_the_way.insert(key, (1 - from, buffer[..len].to_vec()));
                    }
                    self.free_at[from] = now + PACE;
                }
            }
            if done(self) || now == next {
                return now - start;
            }
            for (end, free_at) in self.ends.iter_mut().zip(self.free_at) {
                let sends = (end.is_busy()).then_some(free_at);
                next = [sends, end.deadline()].into_iter().flatten().fold(next, Ord::min);
            }
            next = self.on_the_way.keys().next().map_or(next, |key| key.0.min(next)).max(now);
            self.ends.iter_mut().for_each(|end| end.advance(next));
        }
    }

    pub fn wait(&mut self, duration: Duration) {
        self.run(duration, |_| false);
    }

    /// Runs until `count` sends of side 0 have succeeded, and returns how long that took.
    pub fn complete(&mut self, count: usize) -> Duration {
        let took = self.run(ms(60_000), |cable| cable.ends[0].device.sends.len() >= count);
        assert_eq!(self.ends[0].sent(), vec![Success; count]);
        took
    }

    /// WRITEs all of memory `times` over, and returns how long that took.
    pub fn stream(&mut self, times: usize) -> Duration {
        (0..times).for_each(|_| self.ends[0].write(0, MEMORY as u32));
        let took = self.complete(times);
        assert!(self.ends[0].device.memory == self.ends[1].device.memory);
        took
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        self.ends.iter().map(|end| end.device.counted(counter)).sum()
    }
}

pub fn at_random(share: f64, seed: u64) -> impl FnMut(&Sent) -> bool {
    let mut rng = Rng::with_seed(seed);
    move |_| rng.f64() < share
}
