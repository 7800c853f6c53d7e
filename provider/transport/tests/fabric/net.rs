//! Senders on links of their own, one switch port that they share, and virtual time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use rfx_transport::Time;

/// Ethernet, IPv4 and UDP headers, and the ICRC.
const OVERHEAD: usize = 46;
/// A host takes in frames for this long before it answers them.
const BATCH: Duration = Duration::from_micros(8);
/// A host's timers are up to this late, in nanoseconds.
const LATENESS: u64 = 60_000;

pub struct Frame {
    pub packet: Vec<u8>,
    pub ecn_capable: bool,
    pub marked: bool,
}

impl Frame {
    fn len(&self) -> usize {
        self.packet.len() + OVERHEAD
    }
}

/// One end of a flow.
pub trait End {
    fn receive(&mut self, now: Time, frame: &Frame);
    fn transmit(&mut self, now: Time) -> Option<Frame>;
    fn deadline(&self) -> Option<Time>;
    fn on_timeout(&mut self, now: Time);
    /// How much of the flow's data has reached this end, in order and once.
    fn received(&self) -> u64;
}

/// Data goes from the first end, through the shared port, to the second.
pub type Flow = [Box<dyn End>; 2];

#[derive(Debug, Clone, Copy)]
pub struct Fabric {
    /// The shared port's rate, and that of each host's link.
    pub port_mbps: u64,
    pub host_mbps: u64,
    /// One way, without queues.
    pub delay: Duration,
    pub buffer: usize,
    pub marking: Option<Marking>,
    /// A sender is paused while this many of its bytes are in the buffer.
    pub pause_at: Option<usize>,
    /// The share of frames that is lost at random, each way.
    pub loss: f64,
}

/// Between the two queue lengths, the chance of a mark rises to `chance`. Beyond, it is 1.
#[derive(Debug, Clone, Copy)]
pub struct Marking {
    pub from: usize,
    pub to: usize,
    pub chance: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The oldest frame on the flow's link reaches the switch.
    Enqueue(usize),
    Dequeue,
    /// The next are for end `n % 2` of flow `n / 2`.
    Arrive(usize),
    Send(usize),
    Timer(usize),
    Pause(usize, bool),
}

struct Host {
    end: Box<dyn End>,
    to_switch: VecDeque<Frame>,
    arriving: VecDeque<Frame>,
    will_send: bool,
    timer: Option<Time>,
    paused: bool,
    buffered: usize,
    pausing: bool,
}

/// What happened while the flows were measured.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Each flow's data, as a share of the port's rate. Headers take 3 to 6% of that.
    pub shares: Vec<f64>,
    pub mean_queue: usize,
    pub longest_queue: usize,
    /// The share of frames that found the buffer full.
    pub dropped: f64,
    pub pauses: u64,
}

impl Outcome {
    pub fn used(&self) -> f64 {
        self.shares.iter().sum()
    }

    /// Jain's index.
    pub fn fairness(&self) -> f64 {
        let squares: f64 = self.shares.iter().map(|share| share * share).sum();
        self.used().powi(2) / (self.shares.len() as f64 * squares)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mean, longest) = (self.mean_queue / 1024, self.longest_queue / 1024);
        write!(f, "used {:.3}, fairness {:.3}, ", self.used(), self.fairness())?;
        write!(f, "queue {mean} KiB (at most {longest}), dropped {:.2}%", self.dropped * 100.0)
    }
}

#[derive(Default)]
struct PortCounts {
    frames: u64,
    dropped: u64,
    queue_sum: u64,
    longest_queue: usize,
    pauses: u64,
}

struct World {
    fabric: Fabric,
    rng: Rng,
    now: Time,
    events: BinaryHeap<Reverse<(Time, Event)>>,
    hosts: Vec<Host>,
    queue: VecDeque<(usize, Frame)>,
    queued: usize,
    counts: PortCounts,
}

impl Fabric {
    /// Lets the flows `settle`, then measures them for `span`.
    pub fn run(self, flows: Vec<Flow>, settle: Duration, span: Duration) -> Outcome {
        let seed = std::env::var("RFX_SIM_SEED").map_or(1, |seed| seed.parse().expect("a seed"));
        let mut world = World::new(self, flows, seed);
        world.run_until(Time(0) + settle);
        let before = world.received();
        world.counts = PortCounts::default();
        world.run_until(Time(0) + settle + span);

        let capacity = self.port_mbps as f64 * 125_000.0 * span.as_secs_f64();
        let amounts = world.received().into_iter().zip(before);
        let PortCounts { frames, dropped, queue_sum, longest_queue, pauses } = world.counts;
        Outcome {
            shares: amounts.map(|(after, before)| (after - before) as f64 / capacity).collect(),
            mean_queue: (queue_sum / frames.max(1)) as usize,
            longest_queue,
            dropped: dropped as f64 / frames as f64,
            pauses,
        }
    }
}

fn time_to_send(frame: &Frame, mbps: u64) -> Duration {
    Duration::from_nanos(frame.len() as u64 * 8000 / mbps)
}

impl World {
    fn new(fabric: Fabric, flows: Vec<Flow>, seed: u64) -> Self {
        let hosts = flows.into_iter().flatten().map(|end| Host {
            end,
            to_switch: VecDeque::new(),
            arriving: VecDeque::new(),
            will_send: true,
            timer: None,
            paused: false,
            buffered: 0,
            pausing: false,
        });
        let (hosts, mut rng): (Vec<_>, _) = (hosts.collect(), Rng::with_seed(seed));
        let starts = (0..hosts.len()).map(|n| Reverse((Time(rng.u64(..LATENESS)), Event::Send(n))));
        let (events, queue, counts) = (starts.collect(), VecDeque::new(), PortCounts::default());
        Self { fabric, rng, now: Time(0), events, hosts, queue, queued: 0, counts }
    }

    fn received(&self) -> Vec<u64> {
        self.hosts.iter().skip(1).step_by(2).map(|host| host.end.received()).collect()
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.events.push(Reverse((self.now + delay, event)));
    }

    fn run_until(&mut self, end: Time) {
        while let Some(&Reverse((at, event))) = self.events.peek().filter(|next| next.0.0 < end) {
            self.events.pop();
            self.now = at;
            match event {
                Event::Enqueue(n) => self.enqueue(n),
                Event::Dequeue => self.dequeue(),
                Event::Arrive(n) => {
                    let host = &mut self.hosts[n];
                    host.end.receive(at, &host.arriving.pop_front().expect("it is on its way"));
                    self.wake(n, BATCH);
                }
                Event::Send(n) => self.send(n),
                Event::Timer(n) => {
                    if self.hosts[n].timer.take_if(|timer| *timer == at).is_some() {
                        self.hosts[n].end.on_timeout(at);
                        self.wake(n, Duration::ZERO);
                    }
                }
                Event::Pause(n, paused) => {
                    self.hosts[n].paused = paused;
                    self.wake(n, Duration::ZERO);
                }
            }
        }
    }

    fn wake(&mut self, n: usize, delay: Duration) {
        if !std::mem::replace(&mut self.hosts[n].will_send, true) {
            self.after(delay, Event::Send(n));
        }
    }

    fn send(&mut self, n: usize) {
        let host = &mut self.hosts[n];
        let frame = if host.paused { None } else { host.end.transmit(self.now) };
        host.will_send = frame.is_some();
        let sooner = |at: &Time| host.timer.is_none_or(|timer| at.0 + LATENESS < timer.0);
        if let Some(deadline) = host.end.deadline().filter(sooner) {
            let at = Time(deadline.max(self.now).0 + self.rng.u64(..LATENESS));
            host.timer = Some(at);
            self.events.push(Reverse((at, Event::Timer(n))));
        }

        let Some(frame) = frame else { return };
        let sending = time_to_send(&frame, self.fabric.host_mbps);
        self.after(sending, Event::Send(n));
        if self.rng.f64() < self.fabric.loss {
        } else if n.is_multiple_of(2) {
            self.hosts[n].to_switch.push_back(frame);
            self.after(sending + self.fabric.delay / 2, Event::Enqueue(n));
        } else {
            self.hosts[n - 1].arriving.push_back(frame);
            self.after(sending + self.fabric.delay, Event::Arrive(n - 1));
        }
    }

    fn enqueue(&mut self, n: usize) {
        let frame = self.hosts[n].to_switch.pop_front().expect("it is on its way");
        self.counts.frames += 1;
        self.counts.queue_sum += self.queued as u64;
        if self.queued + frame.len() > self.fabric.buffer {
            self.counts.dropped += 1;
            return;
        }
        if self.queue.is_empty() {
            self.after(time_to_send(&frame, self.fabric.port_mbps), Event::Dequeue);
        }
        self.queued += frame.len();
        self.hosts[n].buffered += frame.len();
        self.counts.longest_queue = self.counts.longest_queue.max(self.queued);
        self.queue.push_back((n, frame));
        self.control_flow(n);
    }

    fn dequeue(&mut self) {
        let (n, mut frame) = self.queue.pop_front().expect("it was being sent");
        self.queued -= frame.len();
        self.hosts[n].buffered -= frame.len();
        self.control_flow(n);
        if let Some(Marking { from, to, chance }) = self.fabric.marking {
            let ramp = chance * self.queued.saturating_sub(from) as f64 / (to - from) as f64;
            frame.marked = frame.ecn_capable && (self.queued > to || self.rng.f64() < ramp);
        }
        self.hosts[n + 1].arriving.push_back(frame);
        self.after(self.fabric.delay / 2, Event::Arrive(n + 1));
        if let Some((_, next)) = self.queue.front() {
            self.after(time_to_send(next, self.fabric.port_mbps), Event::Dequeue);
        }
    }

    fn control_flow(&mut self, n: usize) {
        let (Some(limit), host) = (self.fabric.pause_at, &mut self.hosts[n]) else { return };
        let pausing = host.buffered >= if host.pausing { limit / 2 } else { limit };
        if std::mem::replace(&mut host.pausing, pausing) != pausing {
            self.counts.pauses += u64::from(pausing);
            self.after(self.fabric.delay / 2, Event::Pause(n, pausing));
        }
    }
}
