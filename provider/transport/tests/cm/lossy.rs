//! Many connections at once, between programs that dawdle, over a wire that loses, repeats and
//! reorders.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use rfx_transport::Time;
use rfx_wire::cm::Datagram;

use crate::harness::{Pair, Seen, Side, req};

const CONNECTIONS: u32 = 24;
/// The listener answers queue pair `n` from `n + OFFSET`.
const OFFSET: u32 = 1000;

#[derive(Debug, Clone, Copy)]
enum Step {
    Arrive(usize),
    Connect(u32),
    Accept(u32, u32),
    Confirm(u32),
    Disconnect(u32),
    Release(u32),
}

#[derive(Debug, Default)]
struct Story {
    qpn: u32,
    events: Vec<Seen>,
    released: bool,
}

struct World {
    rng: Rng,
    loss: f64,
    /// Whether programs may walk away at any point.
    fickle: bool,
    sides: [Side; 2],
    stories: BTreeMap<u32, Story>,
    datagrams: Vec<Datagram>,
    agenda: BTreeMap<(Time, u64), (usize, Step)>,
}

impl World {
    fn later(&mut self, side: usize, most_ms: u64, step: Step) {
        let at = self.sides[side].now + Duration::from_micros(self.rng.u64(..most_ms * 1000));
        self.agenda.insert((at, self.rng.u64(..)), (side, step));
    }

    fn take(&mut self, index: usize, step: Step) {
        let side = &mut self.sides[index];
        match step {
            Step::Arrive(datagram) => side.receive(&self.datagrams[datagram]),
            Step::Connect(qpn) => {
                let id = side.connect(req(qpn));
                self.begin(index, id, qpn);
            }
            Step::Accept(id, qpn) => {
                side.cm.take(id);
                side.accept(id, qpn + OFFSET);
            }
            Step::Confirm(id) => _ = side.confirm(id),
            Step::Disconnect(id) => side.disconnect(id),
            Step::Release(id) => {
                side.release(id);
                self.stories.get_mut(&id).unwrap().released = true;
            }
        }
    }

    fn begin(&mut self, side: usize, id: u32, qpn: u32) {
        self.stories.insert(id, Story { qpn, ..Story::default() });
        if self.fickle && self.rng.bool() {
            self.later(side, 1500, Step::Release(id));
        }
    }

    fn react(&mut self, side: usize) {
        while let Some(datagram) = self.sides[side].device.outbox.pop_front() {
            self.datagrams.push(datagram);
            for _ in 0..if self.rng.f64() < 0.1 { 2 } else { 1 } {
                if self.rng.f64() >= self.loss {
                    self.later(1 - side, 20, Step::Arrive(self.datagrams.len() - 1));
                }
            }
        }
        while let Some((id, seen, qpn)) = self.sides[side].device.events.pop_front() {
            if seen == Seen::Requested {
                self.begin(side, id, qpn);
            }
            let story = self.stories.get_mut(&id).unwrap();
            if story.released {
                continue;
            }
            story.events.push(seen);
            match seen {
                Seen::Requested => self.later(side, 600, Step::Accept(id, qpn)),
                Seen::Replied => {
                    assert_eq!(qpn, story.qpn + OFFSET, "joined to another's queue pair");
                    self.later(side, 600, Step::Confirm(id));
                }
                Seen::Established | Seen::Disconnected => {
                    self.later(side, 50, Step::Disconnect(id))
                }
                _ => self.later(side, 50, Step::Release(id)),
            }
        }
    }

    fn run(seed: u64, loss: f64, fickle: bool) -> Self {
        let (Pair { a, b }, rng) = (Pair::new(), Rng::with_seed(seed));
        let (stories, datagrams, agenda) = Default::default();
        let mut world = Self { rng, loss, fickle, sides: [a, b], stories, datagrams, agenda };
        (1..=CONNECTIONS).for_each(|qpn| world.later(0, 500, Step::Connect(qpn)));
        loop {
            let timers = world.sides.iter().filter_map(|side| side.cm.deadline());
            let Some(now) = timers.chain(world.agenda.keys().next().map(|key| key.0)).min() else {
                return world;
            };
            assert!(now < Time(0) + Duration::from_secs(600), "seed {seed} never settles");
            world.sides.iter_mut().for_each(|side| side.tick(now));
            if let Some(due) = world.agenda.first_entry().filter(|due| due.key().0 == now) {
                let (side, step) = due.remove();
                world.take(side, step);
            }
            (0..2).for_each(|side| world.react(side));
        }
    }
}

#[test]
fn every_connection_is_made_once_and_ended_once() {
    use Seen::*;
    for seed in 0..300 {
        let world = World::run(seed, 0.05, false);
        let count = |events: &[Seen]| world.stories.values().filter(|s| s.events == events).count();
        let active = count(&[Replied, Disconnected, TimeWaitOver]);
        let passive = count(&[Requested, Established, Disconnected, TimeWaitOver]);
        let all = CONNECTIONS as usize;
        assert_eq!((active, passive, world.stories.len()), (all, all, 2 * all), "seed {seed}");
        assert_eq!(world.sides.map(|side| side.cm.exchanges()), [0, 0], "seed {seed}");
    }
}

#[test]
fn under_heavy_loss_and_desertion_events_keep_their_order_and_nothing_is_left() {
    use Seen::*;
    let rank = |seen: &Seen| match seen {
        Requested | Retried(_) | Replied => 0,
        Established => 1,
        Rejected(_) | TimedOut | Disconnected | Answered(_) => 2,
        TimeWaitOver => 3,
    };
    let mut endings = [0; 4];
    for seed in 0..600 {
        let mut world = World::run(seed, [0.2, 0.5, 0.8][seed as usize % 3], true);
        for (&id, story) in &world.stories {
            assert!(
                story.events.iter().map(rank).is_sorted_by(|a, b| a < b),
                "seed {seed}: {story:?}"
            );
            endings[story.events.last().map_or(0, rank)] += 1;
            // With every last word lost, a side may still be waiting: only its program can end it.
            world.sides[(id >> 24) as usize - 1].release(id);
        }
        let [a, b] = world.sides;
        let mut pair = Pair { a, b };
        pair.run_cut(20);
        assert_eq!((pair.a.cm.exchanges(), pair.b.cm.exchanges()), (0, 0), "seed {seed}");
    }
    assert!(!endings.contains(&0), "the runs never ended in every way: {endings:?}");
}
