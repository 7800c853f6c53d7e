//! A wire that records RC traffic, and loses or delays it on request.
//!
//! AF_XDP goes around the kernel's filters, so loss has to happen between the hosts. Everything
//! but RC packets always passes.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Frame;
use crate::{Host, PATIENCE, sys};

/// What the relay does with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Pass,
    Drop,
    /// Keep it until [`Relay::release`].
    Delay,
}

/// A frame that reached the relay.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub frame: Frame,
    pub fate: Fate,
    at: Instant,
}

type Rule = Box<dyn FnMut(&Frame) -> Fate + Send>;

/// Copies frames between two interfaces.
pub(crate) struct Relay {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    ports: [File; 2],
    stopping: AtomicBool,
    state: Mutex<State>,
    recorded: Condvar,
}

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    records: Vec<Record>,
    delayed: Vec<(usize, Vec<u8>)>,
    released: bool,
}

impl Relay {
    pub(crate) fn between(host: &Host, ports: [&str; 2]) -> Self {
        let open = |port| sys::packet_socket(port).expect("cannot open a packet socket").into();
        let ports = host.enter(|| ports.map(open));
        let (stopping, state, recorded) = Default::default();
        let shared = Arc::new(Shared { ports, stopping, state, recorded });
        let threads = [0, 1].map(|port| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || shared.forward_from(port))
        });
        Self { shared, threads: threads.into() }
    }

    /// Adds a rule. The first one that does not pass a frame decides its fate.
    pub(crate) fn rule(&self, rule: impl FnMut(&Frame) -> Fate + Send + 'static) {
        self.shared.state().rules.push(Box::new(rule));
    }

    /// Drops the next `count` frames that match.
    pub(crate) fn drop_next(
        &self,
        count: usize,
        matches: impl Fn(&Frame) -> bool + Send + 'static,
    ) {
        let mut victims = 0..count;
        self.rule(move |frame| drop_if(matches(frame) && victims.next().is_some()));
    }

    /// Drops 2% of the next `count` frames at random. So that a direction with few frames loses
    /// some too, one of the first ten each way is among them.
    pub(crate) fn lose_at_random(&self, count: usize) {
        let mut random = fastrand::Rng::with_seed(fastrand::u64(..));
        let (doomed, mut seen) = ([random.usize(1..=10), random.usize(1..=10)], [0, 0]);
        self.rule(move |&Frame { port, .. }| {
            seen[port] += 1;
            let unlucky = random.u32(..100) < 2 || seen[port] == doomed[port];
            drop_if(unlucky && seen[0] + seen[1] <= count)
        });
    }

    /// Delivers the delayed frames. From here on, a rule that would delay a frame passes it.
    pub(crate) fn release(&self) {
        let mut state = self.shared.state();
        state.released = true;
        for (port, bytes) in state.delayed.drain(..) {
            self.shared.deliver(port, &bytes);
        }
    }

    /// Forgets all rules and records.
    pub(crate) fn reset(&self) {
        *self.shared.state() = State::default();
    }

    /// How many recorded frames match.
    pub(crate) fn count(&self, matches: impl Fn(&Record) -> bool) -> usize {
        self.shared.state().records.iter().filter(|record| matches(record)).count()
    }

    /// How many frames were dropped in each direction.
    pub(crate) fn losses(&self) -> [usize; 2] {
        [0, 1]
            .map(|port| self.count(|record| record.frame.port == port && record.fate == Fate::Drop))
    }

    /// Returns as soon as a recorded frame matches, so that a test can act in mid-flight.
    #[track_caller]
    pub(crate) fn wait_for(&self, what: &str, matches: impl Fn(&Record) -> bool) {
        let missing = |state: &mut State| !state.records.iter().any(&matches);
        let waited =
            self.shared.recorded.wait_timeout_while(self.shared.state(), PATIENCE, missing);
        let timed_out = waited.unwrap_or_else(PoisonError::into_inner).1.timed_out();
        assert!(!timed_out, "timed out waiting until {what}");
    }

    /// The records, one a line.
    pub(crate) fn trace(&self) -> String {
        let state = self.shared.state();
        state.records.iter().fold(String::new(), |mut text, Record { frame, fate, at }| {
            let ms = at.duration_since(state.records[0].at).as_secs_f64() * 1e3;
            let Frame { port, kind, opcode, qpn, psn } = *frame;
            let from = ["rfx", "peer"][port];
            let packet = format!("qpn {qpn:06x} psn {:06x} opcode {opcode:02x}", psn.0);
            let _ = writeln!(text, "{ms:10.3} ms {from:>4}: {packet} {kind:?} {fate:?}");
            text
        })
    }
}

fn drop_if(condition: bool) -> Fate {
    if condition { Fate::Drop } else { Fate::Pass }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn forward_from(&self, port: usize) {
        let mut buffer = vec![0; 1 << 16];
        while !self.stopping.load(Ordering::Relaxed) {
            match (&self.ports[port]).read(&mut buffer) {
                Ok(length) => self.forward(port, &buffer[..length]),
                // The read timed out, or the link is down for a moment.
                Err(_) => thread::sleep(Duration::from_micros(100)),
            }
        }
    }

    fn forward(&self, port: usize, bytes: &[u8]) {
        let Some(frame) = Frame::parse(port, bytes) else { return self.deliver(port, bytes) };
        let mut state = self.state();
        let released = state.released;
        let mut fates = state.rules.iter_mut().map(|rule| rule(&frame));
        let applies = |&fate: &Fate| fate == Fate::Drop || fate == Fate::Delay && !released;
        let fate = fates.find(applies).unwrap_or(Fate::Pass);
        state.records.push(Record { frame, fate, at: Instant::now() });
        self.recorded.notify_all();
        match fate {
            Fate::Pass => {
                drop(state);
                self.deliver(port, bytes);
            }
            Fate::Drop => {}
            Fate::Delay => state.delayed.push((port, bytes.to_vec())),
        }
    }

    fn deliver(&self, from: usize, bytes: &[u8]) {
        // As on any wire, a receiver that is down or full loses the frame.
        let _ = (&self.ports[1 - from]).write(bytes);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}
