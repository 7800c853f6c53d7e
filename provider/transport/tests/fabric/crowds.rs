//! Thousands of queue pairs between two workers.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rfx_transport::{Status, Time};

use crate::net::{End, Fabric, Frame};
use crate::rdma::Rdma;
use crate::worker::Worker;
use crate::{DROPPING, KIB, ms};

/// What one side has done since its program started.
#[derive(Debug, Default)]
struct Record {
    /// Each completion's queue pair, status and time.
    completions: Vec<(usize, Status, Duration)>,
    /// The frames before the start, which are hellos, and those since.
    hellos: usize,
    frames: usize,
    streams: usize,
}

impl Record {
    fn count(&self, status: Status) -> usize {
        self.completions.iter().filter(|done| done.1 == status).count()
    }

    fn end(&self) -> Duration {
        self.completions.last().map_or(Duration::ZERO, |done| done.2)
    }
}

type Program = Box<dyn FnOnce(&mut Worker)>;

struct Side {
    worker: Worker,
    start: Time,
    program: Option<Program>,
    /// Until then, queue pair 0 posts a small WRITE whenever its last has completed.
    pings_until: Time,
    record: Rc<RefCell<Record>>,
}

impl End for Side {
    fn receive(&mut self, now: Time, frame: &Frame) {
        self.worker.receive(now, frame);
    }

    fn transmit(&mut self, now: Time) -> Option<Frame> {
        let record = &mut *self.record.borrow_mut();
        if let Some(program) = self.program.take_if(|_| self.start <= now) {
            record.streams = self.worker.streams();
            program(&mut self.worker);
        }
        for (index, status) in self.worker.take_completions() {
            record.completions.push((index, status, now - self.start));
            if index == 0 && now < self.pings_until {
                self.worker.post(0, false, 256);
            }
        }
        let frame = self.worker.transmit(now)?;
        *if self.program.is_some() { &mut record.hellos } else { &mut record.frames } += 1;
        Some(frame)
    }

    fn deadline(&self) -> Option<Time> {
        self.program.as_ref().map(|_| self.start).into_iter().chain(self.worker.deadline()).min()
    }

    fn on_timeout(&mut self, now: Time) {
        self.worker.on_timeout(now);
    }

    fn received(&self) -> u64 {
        0
    }
}

/// Connects `count` queue pairs, and runs each side's program once they have had time to agree.
fn run(fabric: Fabric, count: usize, pings: Duration, programs: [Program; 2]) -> [Record; 2] {
    let (records, start): ([Rc<RefCell<Record>>; 2], _) =
        (Default::default(), Time(0) + ms(20_000));
    let mut sides = 0..;
    let flow = programs.map(|program| -> Box<dyn End> {
        let side = sides.next().unwrap();
        let (worker, record) =
            (Worker::new(Rdma::new(true), side, count), records[side as usize].clone());
        Box::new(Side { worker, start, program: Some(program), pings_until: start + pings, record })
    });
    fabric.run(vec![flow], ms(20_000), ms(20_000));
    records.map(|record| record.take())
}

fn post_on_each(count: usize, reads: bool, len: usize) -> Program {
    Box::new(move |worker| (0..count).for_each(|index| worker.post(index, reads, len as u32)))
}

#[test]
fn twenty_thousand_queue_pairs_on_a_long_or_slow_path_neither_storm_nor_fail() {
    const COUNT: usize = 20_000;
    let long = Fabric { delay: ms(25), ..DROPPING };
    let slow = Fabric { port_mbps: 100, host_mbps: 100, buffer: 256 * KIB, ..DROPPING };
    let narrow = Fabric { host_mbps: 10_000, ..slow };
    for (what, fabric, reads, within) in [
        ("50 ms", long, false, ms(1000)),
        ("100 Mbit/s", slow, false, ms(2200)),
        ("a port of 100 Mbit/s", narrow, false, ms(2200)),
        ("100 Mbit/s, READs", slow, true, ms(2200)),
    ] {
        let programs = [(); 2].map(|()| post_on_each(COUNT, reads, KIB));
        for record in run(fabric, COUNT, ms(0), programs) {
            let (Record { hellos, frames, streams, .. }, end) = (&record, record.end());
            println!("{COUNT} queue pairs, {what}: {hellos} hellos, {frames} frames, {end:.2?}");
            assert_eq!((*streams, record.count(Status::Success)), (COUNT, COUNT));
            // Five hellos are the least, and standard RoCE needs a request and an ACK.
            assert!(*hellos < 7 * COUNT && *frames < 2 * COUNT && end < within);
        }
    }
}

#[test]
fn writes_with_reads_behind_them_all_succeed_on_a_slow_path() {
    const COUNT: usize = 10_000;
    let slow = Fabric { port_mbps: 100, host_mbps: 100, buffer: 256 * KIB, ..DROPPING };
    let write_then_read: Program = Box::new(|worker| {
        for index in 0..COUNT {
            worker.post(index, false, 0);
            worker.post(index, true, KIB as u32);
        }
    });
    let [record, _] = run(slow, COUNT, ms(0), [write_then_read, Box::new(|_| {})]);
    assert_eq!(record.count(Status::Success), 2 * COUNT);
}

#[test]
fn ten_thousand_queue_pairs_whose_peers_are_gone_fail_together_and_delay_no_other() {
    const DEAD: usize = 10_000;
    let programs: [Program; 2] = [
        Box::new(|worker| {
            (1..=DEAD).for_each(|index| worker.post(index, false, 16 * KIB as u32));
            worker.post(0, false, 256);
        }),
        Box::new(|worker| (1..=DEAD).for_each(|index| worker.destroy(index))),
    ];
    let [record, _] = run(DROPPING, DEAD + 1, ms(1000), programs);
    let times = |status| record.completions.iter().filter(move |it| it.1 == status).map(|it| it.2);
    let pings = Vec::from_iter([ms(0)].into_iter().chain(times(Status::Success)));
    let slowest = pings.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    let failures = Vec::from_iter(times(Status::RetryExceeded));
    let (first, last) = (failures[0], failures[failures.len() - 1]);
    println!(
        "{DEAD} fail from {first:.2?} to {last:.2?}; the healthy one's slowest: {slowest:.2?}"
    );
    // Their messages take 145 ms to leave, and eight timeouts take 537 ms.
    assert!(failures.len() == DEAD && last < ms(750));
    // It waits once for the short first turns of those that were posted before it.
    assert!(slowest < ms(30));
}
