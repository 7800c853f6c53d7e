//! A competitor with TCP's manners: selective ACKs, and CUBIC as it behaves on a short path.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_transport::Time;

use crate::net::{End, Flow, Frame};

const SEGMENT: usize = 1448;
const TIMEOUT: Duration = Duration::from_millis(200);
const DECREASE: f64 = 0.7;
/// Per round trip. It gives Reno's average rate at that decrease.
const INCREASE: f64 = 0.53;

pub fn flow() -> Flow {
    let sender =
        Sender { window: 10.0, threshold: f64::MAX, next: 0, oldest: 0, recover: 0, timer: None };
    [Box::new(sender), Box::new(Receiver::default())]
}

/// Frames are only numbered. The fabric keeps them in order, so a later ACK shows a loss.
fn frame(number: u64, len: usize) -> Frame {
    let mut packet = number.to_ne_bytes().to_vec();
    packet.resize(len + 20, 0);
    Frame { packet, ecn_capable: false, marked: false }
}

fn number(frame: &Frame) -> u64 {
    u64::from_ne_bytes(*frame.packet.first_chunk().unwrap())
}

struct Sender {
    window: f64,
    threshold: f64,
    next: u64,
    oldest: u64,
    /// Losses before this frame have been answered.
    recover: u64,
    timer: Option<Time>,
}

impl Sender {
    fn shrink(&mut self) {
        self.threshold = (self.window * DECREASE).max(2.0);
        (self.window, self.recover) = (self.threshold, self.next);
    }
}

impl End for Sender {
    fn receive(&mut self, now: Time, ack: &Frame) {
        let number = number(ack);
        if number > self.oldest.max(self.recover) {
            self.shrink();
        } else if number >= self.recover {
            self.window += if self.window < self.threshold { 1.0 } else { INCREASE / self.window };
        }
        (self.oldest, self.timer) = (self.oldest.max(number + 1), Some(now + TIMEOUT));
    }

    fn transmit(&mut self, now: Time) -> Option<Frame> {
        (self.next - self.oldest < self.window as u64).then(|| {
            self.timer.get_or_insert(now + TIMEOUT);
            self.next += 1;
            frame(self.next - 1, SEGMENT)
        })
    }

    fn deadline(&self) -> Option<Time> {
        self.timer
    }

    fn on_timeout(&mut self, now: Time) {
        if self.timer.take_if(|at| *at <= now).is_some() {
            self.shrink();
            (self.window, self.oldest) = (1.0, self.next);
        }
    }

    fn received(&self) -> u64 {
        0
    }
}

#[derive(Default)]
struct Receiver {
    owed: VecDeque<u64>,
    bytes: u64,
}

impl End for Receiver {
    fn receive(&mut self, _: Time, frame: &Frame) {
        self.owed.push_back(number(frame));
        self.bytes += SEGMENT as u64;
    }

    fn transmit(&mut self, _: Time) -> Option<Frame> {
        self.owed.pop_front().map(|number| frame(number, 0))
    }

    fn deadline(&self) -> Option<Time> {
        None
    }

    fn on_timeout(&mut self, _: Time) {}

    fn received(&self) -> u64 {
        self.bytes
    }
}
