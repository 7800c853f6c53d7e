//! Programs of every habit beside the background thread, in virtual time.

use std::time::Duration;

use fastrand::Rng;
use rfx_transport::Time;
use rfx_transport::progress::{self, Look, ProgressPolicy, Turn};

const STEP: Duration = Duration::from_micros(5);
const SECOND: Duration = Duration::from_secs(1);

fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

#[derive(Debug, Clone, Copy)]
enum Habit {
    /// It polls, and each frame that it finds has it send this many, at one a step.
    Polls(u32),
    /// It naps for this long between polls.
    Naps(Duration),
    /// After each frame it posts and polls once, and then spins on memory until the next.
    SpinsOnMemory,
    /// It sleeps on an armed queue, and polls when a frame has been taken for it.
    Waits,
    /// It posts all the time, and never polls.
    Posts,
    /// It posts now and then, and polls after every tenth post.
    Trickles,
    Absent,
}

/// What happened while the program kept one habit.
#[derive(Debug, Default)]
struct Outcome {
    frames: u32,
    taken_by_thread: u32,
    wakeups: u32,
    total_wait: Duration,
    longest_wait: Duration,
}

impl Outcome {
    fn mean_wait(&self) -> Duration {
        self.total_wait / self.frames
    }
}

struct Host {
    rng: Rng,
    now: Time,
    policy: ProgressPolicy,
    look: Look,
    /// When the frame that is waiting arrived, and when the next will.
    waiting: Option<Time>,
    next_frame: Time,
    /// The thread stands by until then. Otherwise it watches.
    stands_by: Option<Time>,
    /// The program is in a call, or naps, until then.
    busy_until: Time,
    /// The thread has taken a frame that the program has yet to react to.
    has_news: bool,
    outcome: Outcome,
}

impl Host {
    fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now: Time(0),
            policy: ProgressPolicy::default(),
            look: Look::default(),
            waiting: None,
            next_frame: Time(0),
            stands_by: None,
            busy_until: Time(0),
            has_news: false,
            outcome: Outcome::default(),
        }
    }

    /// Each frame arrives about `gap` after the last was taken, as a peer's next request does.
    fn run(&mut self, habit: Habit, gap: Duration, span: Duration) -> Outcome {
        let end = self.now + span;
        self.next_frame = self.next_frame.min(self.now + gap);
        while self.now < end {
            self.now = self.now + STEP;
            if self.waiting.is_none() && self.next_frame <= self.now {
                self.waiting = Some(self.now);
                // The frame wakes a thread that watches, though the program may get to it first.
                self.stands_by.get_or_insert(self.now + 2 * STEP);
            }
            if self.busy_until <= self.now {
                self.run_program(habit, gap);
            }
            if self.stands_by.is_some_and(|until| until <= self.now) {
                self.run_thread(gap);
            }
        }
        std::mem::take(&mut self.outcome)
    }

    fn take_frames(&mut self, gap: Duration) -> bool {
        let Some(arrival) = self.waiting.take() else { return false };
        let (wait, outcome) = (self.now - arrival, &mut self.outcome);
        outcome.frames += 1;
        outcome.total_wait += wait;
        outcome.longest_wait = outcome.longest_wait.max(wait);
        self.next_frame = self.now + gap.mul_f64(0.5 + self.rng.f64());
        true
    }

    fn poll(&mut self, gap: Duration) -> bool {
        let found = self.take_frames(gap);
        self.look.polled = true;
        self.moved(found.into());
        found
    }

    fn moved(&mut self, frames: u32) {
        let earned = progress::earn(self.look.busy_until, self.now, frames as usize);
        self.look.busy_until = earned.unwrap_or(self.look.busy_until);
    }

    fn run_program(&mut self, habit: Habit, gap: Duration) {
        let has_news = std::mem::take(&mut self.has_news);
        self.look.waits = matches!(habit, Habit::Waits);
        match habit {
            Habit::Polls(frames) if self.poll(gap) => {
                self.moved(frames);
                self.busy_until = self.now + STEP * frames;
            }
            Habit::Naps(nap) => {
                self.poll(gap);
                self.busy_until = self.now + nap;
            }
            Habit::SpinsOnMemory | Habit::Waits if has_news => {
                self.poll(gap);
                // Its request, and the ACK of that.
                self.moved(2);
            }
            Habit::Posts => self.moved(1),
            Habit::Trickles => {
                self.moved(1);
                self.busy_until = self.now + us(200);
                if self.rng.u8(..10) == 0 {
                    self.poll(gap);
                }
            }
            _ => {}
        }
    }

    fn run_thread(&mut self, gap: Duration) {
        let look = self.look;
        self.look.polled = false;
        let turn = if self.policy.leaves_to_program(self.now, look) {
            Turn::LeftToProgram
        } else if self.take_frames(gap) {
            self.has_news = true;
            self.outcome.taken_by_thread += 1;
            Turn::TookFrames
        } else {
            Turn::FoundNothing
        };
        self.outcome.wakeups += 1;
        // The kernel's timers are late.
        let slack = us(self.rng.u64(..20));
        let term = self.policy.next_term(self.now, look, turn);
        let next_frame = self.waiting.map(|_| self.now);
        self.stands_by = term.map(|term| self.now + term + slack).or(next_frame);
    }
}

/// A habit, and the gap between the frames meanwhile.
fn any_phase(rng: &mut Rng) -> (Habit, Duration) {
    let habit = match rng.u8(..7) {
        0 => Habit::Polls(rng.u32(..64)),
        1 => Habit::Naps(us(rng.u64(50..3000))),
        2 => Habit::SpinsOnMemory,
        3 => Habit::Waits,
        4 => Habit::Posts,
        5 => Habit::Trickles,
        _ => Habit::Absent,
    };
    (habit, us(10 << rng.u8(..10)))
}

/// Runs `check` on hosts whose programs have had other habits before.
fn after_any_past(check: impl Fn(&mut Host)) {
    let only = std::env::var("RFX_SIM_SEED").ok().map(|seed| seed.parse().expect("a seed"));
    for seed in only.map_or(0..30, |seed| seed..seed + 1) {
        println!("seed {seed}");
        let mut host = Host::new(seed);
        for _ in 0..host.rng.u8(..5) {
            let ((habit, gap), span) = (any_phase(&mut host.rng), us(host.rng.u64(..100_000)));
            host.run(habit, gap, span);
        }
        check(&mut host);
    }
}

#[test]
fn no_frame_waits_long_however_the_program_changes_its_habits() {
    after_any_past(|host| {
        for _ in 0..100 {
            let ((habit, gap), span) = (any_phase(&mut host.rng), us(host.rng.u64(..20_000)));
            let outcome = host.run(habit, gap, span);
            // A program that stops polling and goes on posting has its last term renewed once.
            assert!(outcome.longest_wait < us(8200), "{habit:?}: {outcome:?}");
        }
    });
}

#[test]
fn a_program_that_streams_is_left_alone_however_long_its_calls() {
    for frames in [0, 12, 64] {
        after_any_past(|host| {
            host.run(Habit::Polls(frames), us(10), SECOND / 5);
            let outcome = host.run(Habit::Polls(frames), us(10), SECOND);
            assert!(outcome.taken_by_thread == 0 && outcome.wakeups <= 250, "{outcome:?}");
        });
    }
}

#[test]
fn a_program_that_polls_in_vain_loses_the_links_soon_after_it_stops() {
    after_any_past(|host| {
        host.run(Habit::Polls(1), 10 * SECOND, SECOND / 5);
        let outcome = host.run(Habit::Absent, us(10), SECOND / 10);
        assert!(outcome.longest_wait <= us(520), "{outcome:?}");
    });
}

#[test]
fn frames_hardly_wait_for_a_program_that_does_not_keep_polling() {
    use Habit::*;
    for habit in [
        SpinsOnMemory,
        Naps(us(100)),
        Naps(us(400)),
        Naps(us(2000)),
        Waits,
        Posts,
        Trickles,
        Absent,
    ] {
        after_any_past(|host| {
            host.run(habit, us(20), SECOND / 10);
            let outcome = host.run(habit, us(20), SECOND);
            // Waking the thread takes two steps.
            assert!(outcome.mean_wait() < 2 * STEP + us(1), "{habit:?}: {outcome:?}");
        });
    }
}
