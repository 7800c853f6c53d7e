//! The background thread: timers always, and frames while the program is elsewhere.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rfx_link::Control;
use rfx_transport::Time;
use rfx_transport::progress::{ProgressPolicy, Turn};

use super::{Caller, Engine};
use crate::counters::Stat;
use crate::nic::Sleep;
use crate::sys::{self, Sleeper};

/// How long the thread spins after a frame, if the program has no use for the core. In a stream,
/// that spares the sender's core a wake-up for each frame.
const LINGER: Duration = Duration::from_micros(30);
/// After this long without a frame, a stream is over, and the next may start with a burst.
const LULL: Duration = Duration::from_millis(8);
/// How long the links can go without attention while the thread is too busy to sleep.
const INATTENTION: Duration = Duration::from_millis(1);
/// How long the thread rests after a panic, which may well come again at once.
const REST_AFTER_PANIC: Duration = Duration::from_millis(1);

/// Runs until the device closes. A panic does not end it, since every queue pair needs its timers.
pub(crate) fn run(engine: &Engine) {
    while let Err(payload) = catch_unwind(AssertUnwindSafe(|| take_turns(engine))) {
        engine.nic().recorder.panicked(&*payload);
        std::thread::sleep(REST_AFTER_PANIC);
    }
}

fn take_turns(engine: &Engine) {
    let nic = engine.nic();
    sys::prefer_prompt_wakeups();
    if let Some(node) = &nic.links().node {
        node.attract_thread();
    }
    let links = || nic.links().all().map(|counted| counted.link.control());
    let (events, watched) = (
        links().filter_map(Control::attention_descriptor),
        links().flat_map(Control::frame_descriptors),
    );
    let mut sleeper = Sleeper::new(&nic.thread.wakeup, events, watched);
    let mut background = Background::default();
    let (mut called, mut listened) = (false, Time(0));
    while let Some(Sleep { watching, until }) = background.turn(engine) {
        // Only after the turn, so that the frame that asked for attention does not wait for it.
        if std::mem::take(&mut called) {
            // The local link goes first, since the UDP link follows the comings and goings there.
            links().rev().for_each(Control::attend);
        }
        let now = nic.now();
        if until.is_none_or(|until| until > now)
            && (!watching || !background.lingers(now) && links().all(Control::arm))
        {
            let lull = watching.then(|| background.await_lull(engine, now)).flatten();
            let until = until.into_iter().chain(lull).min();
            called = sleeper.sleep(watching, until.map(|until| until - now));
            listened = now;
            nic.stats.add(Stat::Wakeup, 1);
        } else if now - listened > INATTENTION {
            (called, listened) = (true, now);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Background {
    policy: ProgressPolicy,
    last_frame: Time,
}

impl Background {
    /// Does what there is to do, and says how to sleep, or that the device is closing.
    pub fn turn(&mut self, engine: &Engine) -> Option<Sleep> {
        let nic = engine.nic();
        if !nic.thread.wake() {
            return None;
        }
        let sent = nic.frames_sent();
        // Frames come before timers: after a stall, the ACK that is overdue may be in the ring.
        let program = nic.activity.look();
        let turn = if self.policy.leaves_to_program(nic.now(), program) {
            Turn::LeftToProgram
        } else if engine.progress(Caller::Background) > 0 {
            Turn::TookFrames
        } else {
            Turn::FoundNothing
        };
        let now = nic.now();
        engine.run_timers(now, turn == Turn::LeftToProgram);
        if turn == Turn::TookFrames {
            self.last_frame = now;
        }
        let (term, stalled) =
            (self.policy.next_term(now, program, turn), nic.frames_sent() == sent);
        let sleep = nic.thread.plan_sleep(term.map(|term| now + term));
        if sleep.watching {
            self.policy.end_lease();
        }
        let shorten = |sleep, index| engine.workers.lock(index).plan_sleep(now, sleep, stalled);
        Some(engine.workers.indices().fold(sleep, shorten))
    }

    /// Has the links make room if the last stream is over, and otherwise says when it will be.
    fn await_lull(&self, engine: &Engine, now: Time) -> Option<Time> {
        let lull = self.last_frame + LULL;
        if lull > now {
            return Some(lull);
        }
        engine.nic().links().all().for_each(|counted| counted.link.control().make_room());
        None
    }

    fn lingers(&self, now: Time) -> bool {
        now - self.last_frame < LINGER && self.policy.program_is_absent(now)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rfx_transport::progress::Look;

    use super::*;
    use crate::Features;
    use crate::rig::Side;

    const LATE: Time = Time(u64::MAX);

    /// On each connection, the second side has a WRITE whose ACK waits for a reply.
    fn with_delayed_acks(connections: usize) -> (Side, Side) {
        let (a, b) = Side::pair(Features::empty(), connections);
        for _ in 0..20 {
            for (from, to) in [(&a, &b), (&b, &a)] {
                from.write_to(to);
                to.completed();
            }
        }
        // Those ACKs have left with their replies, but are still on the scheduler's list.
        assert!(!b.send_delayed_acks(LATE));
        a.write_to(&b);
        b.take_in();
        assert_eq!(a.completed(), 0);
        (a, b)
    }

    #[test]
    fn all_delayed_acks_that_are_due_leave_at_once() {
        // More than two batches of queue pairs.
        let (a, b) = with_delayed_acks(40);
        assert!(!b.send_delayed_acks(Time(0)));
        assert!(b.send_delayed_acks(LATE));
        assert_eq!(a.completed(), 40);
    }

    #[test]
    fn an_overdue_ack_is_sent_while_the_links_are_left_to_a_busy_program() {
        let (a, b) = with_delayed_acks(1);
        let (engine, mut background) = (b.engine(), Background::default());
        // A stall of this thread must not end the lease.
        engine.nic().activity.moved(Time(u64::MAX / 2), 1);
        let due = engine.workers.hints(b.qp(0).worker).due_at().unwrap();
        let look = Look { polled: true, ..Look::default() };
        assert!(background.policy.next_term(due, look, Turn::FoundNothing).is_some());
        std::thread::sleep(due - engine.nic().now());
        a.write_to(&b);
        engine.nic().activity.polled();
        background.turn(engine);
        assert_eq!(a.completed(), 1);
        assert_eq!(b.take_in(), 1, "the second WRITE is left to the program");
    }
}
