//! Partial completion of UC transfers, on a cable that loses, repeats and delays packets.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rfx_rnic::{Chunks, Config, Error, QpType, Remote, Transfer, limits};

use super::*;

const CHUNK: usize = 16384;
/// Not a whole number of chunks, packets or even words.
const LEN: usize = (1 << 20) - 5003;
const CHUNKS: usize = LEN.div_ceil(CHUNK);
const MTU: usize = 4096;
const PACKETS: usize = LEN.div_ceil(MTU);

/// Is given the number of a WRITE packet, from 0, and the frame. Returns the frames to deliver.
type Rule = Box<dyn FnMut(usize, &[u8]) -> Vec<Vec<u8>> + Send>;

struct Rig {
    sender: Side,
    receiver: Side,
    rule: Arc<Mutex<(usize, Rule)>>,
}

impl Rig {
    fn new() -> Self {
        let rule: Arc<Mutex<(usize, Rule)>> = Arc::new(Mutex::new((0, Box::new(|_, _| vec![]))));
        let shared = rule.clone();
        let (left, right) = Device::pair_through(&Config::default(), move |frame, deliver| {
            let packet = rfx_wire::Frame::parse(frame).unwrap().packet;
            if !packet.headers.bth.opcode.operation().is_some_and(|op| op.is_write()) {
                return deliver(frame);
            }
            let (number, rule) = &mut *shared.lock().unwrap();
            rule(*number, frame).iter().for_each(|frame| deliver(frame));
            *number += 1;
        })
        .unwrap();
        let [sender, receiver] =
            [left, right].map(|device| Side::with(&device, |_, qp| qp.kind = QpType::Uc));
        join(&sender.qp, &receiver.qp);
        sender.memory.write(0, &pattern(LEN)).unwrap();
        let rig = Self { sender, receiver, rule };
        rig.lose(|_| false);
        rig
    }

    fn meddle(&self, rule: impl FnMut(usize, &[u8]) -> Vec<Vec<u8>> + Send + 'static) {
        *self.rule.lock().unwrap() = (0, Box::new(rule));
    }

    fn lose(&self, mut lost: impl FnMut(usize) -> bool + Send + 'static) {
        self.meddle(move |n, frame| if lost(n) { vec![] } else { vec![frame.to_vec()] });
    }

    fn expect(&self) -> Transfer {
        self.receiver.qp.expect_transfer(self.receiver.memory.slice(..LEN), CHUNK as u32).unwrap()
    }

    /// Returns how many packets it took, once the receiver has dealt with them all.
    fn send(&self, work: Work) -> usize {
        let before = self.rule.lock().unwrap().0;
        assert_eq!(self.sender.run(work), Status::Success);
        self.receiver.qp.post_receive(7, []).unwrap();
        assert_eq!(self.sender.run(Work::send(&[])), Status::Success);
        assert_eq!(self.receiver.completion().kind, rfx_rnic::Kind::Receive);
        self.rule.lock().unwrap().0 - before
    }

    fn chunks(&self, transfer: &Transfer, arrived: &[u8]) -> Work {
        let from = self.sender.memory.slice(..LEN);
        Work::write_chunks(from, transfer.remote(), CHUNK as u32, arrived).unwrap()
    }

    fn ordinary(&self, to: Remote) -> Work {
        Work::write(self.sender.memory.slice(..LEN), to)
    }

    /// The chunks whose bytes differ from the sender's.
    fn damaged(&self) -> Vec<usize> {
        let [sent, placed] =
            [&self.sender, &self.receiver].map(|side| side.memory.to_vec(..LEN).unwrap());
        let pairs = sent.chunks(CHUNK).zip(placed.chunks(CHUNK));
        pairs.enumerate().filter(|(_, (sent, placed))| sent != placed).map(|(i, _)| i).collect()
    }
}

fn missing(arrived: &Chunks) -> Vec<usize> {
    arrived.missing().collect()
}

#[test]
fn one_lost_packet_costs_one_chunk_wherever_it_falls() {
    for lost in [0, 101, PACKETS - 1] {
        let rig = Rig::new();
        let transfer = rig.expect();
        rig.lose(move |n| n == lost);
        assert_eq!(rig.send(rig.chunks(&transfer, &[])), PACKETS);
        let arrived = transfer.arrived();
        let chunk = lost * MTU / CHUNK;
        assert_eq!((missing(&arrived), rig.damaged()), (vec![chunk], vec![chunk]));
        assert_eq!(arrived.total(), CHUNKS);

        let resent = rig.send(rig.chunks(&transfer, arrived.bitmap()));
        assert_eq!(resent, CHUNK.min(LEN - chunk * CHUNK).div_ceil(MTU));
        assert!(transfer.arrived().is_complete() && rig.damaged().is_empty());
    }
}

/// The control comes first: the same loss leaves an ordinary WRITE without a completion.
#[test]
fn a_gibibyte_that_loses_one_packet_is_repaired_by_one_chunk() {
    const GIB: usize = 1 << 30;
    const LOST: usize = 1001;
    let rig = Rig::new();
    let source = rig.sender.domain.allocate(GIB, Access::empty()).unwrap();
    let inbox = rig.receiver.domain.allocate(GIB, Access::all()).unwrap();
    let content = |chunk: usize| (chunk + 1).to_le_bytes().repeat(CHUNK / size_of::<usize>());
    (0..GIB / CHUNK).for_each(|i| source.write(i * CHUNK, &content(i)).unwrap());
    let damaged = || -> Vec<usize> {
        let differs = |&i: &usize| inbox.to_vec(i * CHUNK..(i + 1) * CHUNK).unwrap() != content(i);
        (0..GIB / CHUNK).filter(differs).collect()
    };
    let chunk = LOST * MTU / CHUNK;

    rig.lose(|n| n == LOST);
    rig.receiver.qp.post_receive(1, []).unwrap();
    rig.send(Work::write_with_immediate(source.slice(..), inbox.remote(0), 0));
    assert_eq!(damaged(), Vec::from_iter(chunk..GIB / CHUNK));

    let transfer = rig.receiver.qp.expect_transfer(inbox.slice(..), CHUNK as u32).unwrap();
    let lacking = |bitmap: &[u8]| {
        Work::write_chunks(source.slice(..), transfer.remote(), CHUNK as u32, bitmap).unwrap()
    };
    rig.lose(|n| n == LOST);
    assert_eq!(rig.send(lacking(&[])), GIB / MTU);
    let arrived = transfer.arrived();
    assert_eq!((missing(&arrived), damaged()), (vec![chunk], vec![chunk]));
    assert_eq!(rig.send(lacking(arrived.bitmap())), CHUNK / MTU);
    assert!(transfer.arrived().is_complete() && damaged().is_empty());
}

#[test]
fn plain_uc_loses_the_whole_message() {
    let rig = Rig::new();
    rig.lose(|n| n == 0);
    rig.send(rig.ordinary(rig.receiver.memory.remote(0)));
    assert_eq!(rig.damaged().len(), CHUNKS);
}

#[test]
fn the_bitmap_matches_the_memory_under_one_percent_loss() {
    let mut incomplete = 0;
    for seed in 0..50 {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let transfer = rig.expect();
        rig.lose(move |_| random.u32(..100) == 0);
        rig.send(rig.chunks(&transfer, &[]));
        assert_eq!(missing(&transfer.arrived()), rig.damaged(), "seed {seed}");
        incomplete += usize::from(!transfer.arrived().is_complete());
    }
    assert!(incomplete > 35, "only {incomplete} runs lost a packet");
}

#[test]
fn the_bitmap_matches_the_memory_under_loss_repeats_and_reordering() {
    for (seed, ordinary) in (0..20).zip([false, true].into_iter().cycle()) {
        let rig = Rig::new();
        let transfer = rig.expect();
        let (mut random, mut late) = (fastrand::Rng::with_seed(seed), Vec::new());
        rig.meddle(move |_, frame| match random.u32(..100) {
            0..3 => vec![],
            3..20 => vec![frame.to_vec(); 2],
            20..25 => std::mem::replace(&mut late, vec![frame.to_vec()]),
            _ => vec![frame.to_vec()],
        });
        rig.send(if ordinary {
            rig.ordinary(transfer.remote())
        } else {
            rig.chunks(&transfer, &[])
        });
        assert!(!transfer.arrived().is_complete(), "seed {seed}");
        for round in 0.. {
            let arrived = transfer.arrived();
            assert_eq!(missing(&arrived), rig.damaged(), "seed {seed}");
            if arrived.is_complete() {
                break;
            }
            assert!(round < 10, "seed {seed}");
            rig.send(rig.chunks(&transfer, arrived.bitmap()));
        }
    }
}

#[test]
fn an_ordinary_write_survives_a_gap_but_completes_no_receive() {
    let rig = Rig::new();
    let transfer = rig.expect();
    rig.lose(|n| n == 9);
    // `send` checks that the receive which completes is its own.
    rig.receiver.qp.post_receive(1, []).unwrap();
    rig.send(Work::write_with_immediate(rig.sender.memory.slice(..LEN), transfer.remote(), 5));
    assert_eq!((missing(&transfer.arrived()), rig.damaged()), (vec![2], vec![2]));
}

#[test]
fn in_a_staged_region_too_a_chunk_that_counts_is_in_place() {
    let rig = Rig::new();
    rig.receiver.memory.stage().unwrap();
    let transfer = rig.expect();
    rig.lose(|n| n == 101);
    rig.send(rig.ordinary(transfer.remote()));
    let chunk = vec![101 * MTU / CHUNK];
    assert_eq!((missing(&transfer.arrived()), rig.damaged()), (chunk.clone(), chunk));
}

#[test]
fn the_packets_of_a_write_whose_first_is_lost_are_not_taken_for_an_earlier_ones() {
    let rig = Rig::new();
    let transfer = rig.expect();
    // The first WRITE loses its last two packets, and the second its first.
    rig.lose(|n| (2..=4).contains(&n));
    for start in [0, CHUNK] {
        let to = Remote { addr: start as u64, ..transfer.remote() };
        let work = Work::write(rig.sender.memory.slice(start..start + CHUNK), to);
        assert_eq!(rig.sender.run(work), Status::Success);
    }
    rig.send(Work::write(&[], transfer.remote()));
    assert_eq!(missing(&transfer.arrived()).len(), CHUNKS);
    assert!(rig.receiver.memory.to_vec(2 * MTU..).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn late_packets_of_an_earlier_transfer_neither_count_nor_land() {
    let rig = Rig::new();
    let mut earlier = Vec::new();
    // The second transfer loses its first packet, and is followed by all of the first.
    rig.meddle(move |n, frame| match n {
        ..PACKETS => {
            earlier.push(frame.to_vec());
            vec![]
        }
        PACKETS => vec![],
        _ if n == 2 * PACKETS - 1 => [&[frame.to_vec()], &earlier[..]].concat(),
        _ => vec![frame.to_vec()],
    });
    let first = rig.expect();
    rig.send(rig.chunks(&first, &[]));
    drop(first);

    let second = rig.expect();
    rig.sender.memory.write(0, &vec![0xee; LEN]).unwrap();
    rig.send(rig.chunks(&second, &[]));
    assert_eq!((missing(&second.arrived()), rig.damaged()), (vec![0], vec![0]));
}

#[test]
fn a_wait_ends_when_the_transfer_is_complete_or_quiet() {
    let rig = Rig::new();
    let transfer = rig.expect();
    let (quiet, start) = (Duration::from_millis(30), std::time::Instant::now());
    assert_eq!(missing(&transfer.wait(quiet)).len(), CHUNKS);
    assert!(start.elapsed() >= quiet);

    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| transfer.wait(Duration::MAX)));
        thread::sleep(quiet);
        assert_eq!(rig.sender.run(rig.chunks(&transfer, &[])), Status::Success);
        assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap().is_complete()));
    });
    // With nothing missing, the work still completes.
    assert_eq!(rig.send(rig.chunks(&transfer, transfer.arrived().bitmap())), 1);
}

#[test]
fn what_cannot_be_tracked_is_refused() {
    let Rig { receiver: Side { qp, memory, domain, .. }, .. } = Rig::new();
    let (range, to) = (memory.slice(..), memory.remote(0));
    let unbindable = domain.allocate(4096, Access::LOCAL_WRITE).unwrap();
    let (rc, _peer) = Side::pair(CommitMode::Off);
    let refusals = [
        (qp.expect_transfer(range, 0).err(), "multiple of 4096"),
        (qp.expect_transfer(range, 1000).err(), "multiple of 4096"),
        (qp.expect_transfer(memory.slice(..0), 4096).err(), "from 1 byte"),
        (qp.expect_transfer(unbindable.slice(..), 4096).err(), "bind access"),
        (rc.qp.expect_transfer(rc.memory.slice(..), 4096).err(), "only a UC"),
        (Work::write_chunks(range, to, 4096, &[0]).err(), "bitmap's length"),
        (rc.qp.post(Work::write_chunks(range, to, 4096, &[]).unwrap()).err(), "only a UC"),
    ];
    for (error, words) in refusals {
        assert!(matches!(&error, Some(Error::Invalid(why)) if why.contains(words)), "{error:?}");
    }

    let expect = || qp.expect_transfer(range, 4096);
    let mut all: Vec<_> = (0..limits::MAX_TRANSFERS).map(|_| expect().unwrap()).collect();
    assert!(matches!(expect(), Err(Error::Exhausted(_))));
    all.pop();
    expect().unwrap();
}
