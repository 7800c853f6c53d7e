//! A long link between two hosts. It needs no netem, which many kernels lack.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Host, IFACE, Link, Pair, Run, sys};

const PORTS: [&str; 2] = ["port1", "port2"];

/// Two hosts, and threads that carry the frames between them at a fixed rate and delay. In each
/// direction, a buffer of one round trip drops what does not fit.
#[derive(Debug)]
pub struct DelayLine {
    /// The hosts at its ends.
    pub pair: Pair,
    stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    _middle: Host,
}

impl DelayLine {
    /// A line of `mbps` Mbit/s, whose hosts have addresses that are ready for use.
    pub fn new(round_trip: Duration, mbps: u32) -> Self {
        let (pair, middle) = (Pair { a: Host::new(1), b: Host::new(2) }, Host::new(254));
        middle.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
        for (host, port) in [&pair.a, &pair.b].into_iter().zip(PORTS) {
            host.plug_into(&middle, port, Link::default());
            middle.ip(&format!("link set {port} up"));
            // The line copies bytes, so checksums must be filled in and segments cut before it.
            host.command("ethtool").args(["--offload", IFACE, "tx", "off"]).run();
            host.configure(IFACE);
            host.ip(&format!("route replace 192.0.2.0/24 dev {IFACE} congctl cubic"));
            host.wait_for_link(IFACE);
        }
        let open = |port| sys::packet_socket(port).expect("cannot open a packet socket");
        let [a, b] = middle.enter(|| PORTS.map(|port| Arc::new(File::from(open(port)))));
        let stopping = Arc::default();
        let carry = |(from, to)| carry(from, to, Schedule::new(round_trip, mbps), &stopping);
        let threads = [(a.clone(), b.clone()), (b, a)].into_iter().flat_map(carry).collect();
        Self { pair, stopping, threads, _middle: middle }
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Starts one direction: a thread that takes frames in, and one that hands each on when it is due.
fn carry(
    from: Arc<File>,
    to: Arc<File>,
    mut schedule: Schedule,
    stopping: &Arc<AtomicBool>,
) -> [JoinHandle<()>; 2] {
    let ((sender, under_way), stopping) = (mpsc::channel(), Arc::clone(stopping));
    let take_in = move || {
        let mut buffer = vec![0; 1 << 16];
        while !stopping.load(Relaxed) {
            // A read fails when it times out.
            if let Ok(len) = (&*from).read(&mut buffer)
                && let Some(due) = schedule.admit(Instant::now(), len)
            {
                sender.send((due, buffer[..len].to_vec())).expect("the other thread has panicked");
            }
        }
    };
    let hand_on = move || {
        for (due, frame) in under_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            // As on any wire, a receiver that is full loses the frame.
            let _ = (&*to).write(&frame);
        }
    };
    [thread::spawn(take_in), thread::spawn(hand_on)]
}

/// When frames reach the far end of one direction.
struct Schedule {
    round_trip: Duration,
    mbps: u32,
    /// When the last frame in the buffer will have left it.
    idle_at: Instant,
}

impl Schedule {
    fn new(round_trip: Duration, mbps: u32) -> Self {
        Self { round_trip, mbps, idle_at: Instant::now() }
    }

    /// When a frame of `len` bytes will arrive, unless the buffer is full.
    fn admit(&mut self, now: Instant, len: usize) -> Option<Instant> {
        if self.idle_at > now + self.round_trip {
            return None;
        }
        self.idle_at = self.idle_at.max(now) + Duration::from_micros(8 * len as u64) / self.mbps;
        Some(self.idle_at + self.round_trip / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_leaves_at_the_lines_rate_and_overflows_after_a_round_trip() {
        let mut schedule = Schedule::new(Duration::from_millis(2), 8);
        let start = schedule.idle_at;
        let mut arrival = |ms| {
            let due = schedule.admit(start + Duration::from_millis(ms), 1000)?;
            Some((due - start).as_millis())
        };
        assert_eq!([0, 0, 0, 0, 9].map(&mut arrival), [Some(2), Some(3), Some(4), None, Some(11)]);
    }
}
