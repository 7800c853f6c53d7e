//! A writer replaces a record over a lossy link, while a local and a remote reader read it.
//!
//! `RFX_TEST_READS` sets how many reads each run with staging makes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rfx_rnic::{CommitMode, Config, Device, Features, MemoryRegion, Mtu, Status, Work};

use crate::{PATIENCE, Side};

/// How many WRITEs, and how many READs, are in flight.
const DEPTH: usize = 8;

#[derive(Clone, Copy)]
struct Record {
    len: usize,
    mtu: Mtu,
    loss: f64,
    usual_reads: usize,
}

const SMALL: Record = Record { len: 304, mtu: Mtu::B256, loss: 0.005, usual_reads: 20_000 };
const LARGE: Record = Record { len: 64 << 10, mtu: Mtu::B4096, loss: 0.002, usual_reads: 4_000 };

#[derive(Debug, Default)]
struct ReadCounts {
    reads: usize,
    torn: usize,
    /// How often the record differed from the last one read.
    changes: usize,
    last: u8,
}

impl ReadCounts {
    /// A whole record is one byte, repeated.
    fn note(&mut self, record: &[u8]) {
        self.reads += 1;
        self.torn += usize::from(record[1..] != record[..record.len() - 1]);
        self.changes += usize::from(std::mem::replace(&mut self.last, record[0]) != record[0]);
    }
}

/// Returns what the local and the remote reader saw, once `enough` says so of both.
fn run(
    record: Record,
    extensions: Features,
    staged: bool,
    enough: impl Fn(&ReadCounts) -> bool + Sync,
) -> [ReadCounts; 2] {
    let mut config = Config::default();
    config.extensions = extensions;
    let random = Mutex::new(fastrand::Rng::with_seed(1));
    let (client, server) = Device::pair_through(&config, move |frame, deliver| {
        if random.lock().unwrap().f64() >= record.loss {
            deliver(frame);
        }
    })
    .unwrap();
    let (writer, owner, reader) = (Side::new(&client), Side::new(&server), Side::new(&client));
    let served = owner.domain.queue_pair(&rfx_rnic::QpOptions::new(&owner.cq, &owner.cq)).unwrap();
    owner.qp.set_commit_mode(CommitMode::Explicit).unwrap();
    for (one, other) in [(&writer.qp, &owner.qp), (&reader.qp, &served)] {
        for (qp, mut peer) in [(one, other.endpoint()), (other, one.endpoint())] {
            peer.mtu = record.mtu;
            qp.connect(&peer).unwrap();
        }
    }
    if staged {
        owner.memory.stage().unwrap();
    }

    let (done, (tick, ticks)) = (AtomicBool::new(false), mpsc::sync_channel(DEPTH));
    let (region, len, enough) = (&owner.memory, record.len, &enough);
    thread::scope(|scope| {
        let writing = scope.spawn(|| write_until(&done, &writer, &owner, len));
        // It keeps step with the remote reader, so that it does not spin.
        let local = scope.spawn(move || {
            let (mut counts, mut bytes) = (ReadCounts::default(), vec![0; len]);
            while !enough(&counts) && ticks.recv().is_ok() {
                read_locally(region, &mut bytes, staged && counts.reads % 2 == 0);
                counts.note(&bytes);
            }
            counts
        });
        let remote = scope.spawn(|| {
            let (mut counts, mut bytes) = (ReadCounts::default(), vec![0; len]);
            let (tick, writing) = (tick, writing);
            let slot = |id: usize| reader.memory.slice(id * len..(id + 1) * len);
            let post = |id| reader.qp.post(Work::read(slot(id), region.remote(0)).id(id as u64));
            (0..DEPTH).for_each(|id| post(id).unwrap());
            while (tick.send(()).is_ok() || !enough(&counts)) && !writing.is_finished() {
                let read = reader.completion();
                assert_eq!(read.status, Status::Success);
                reader.memory.read(read.id as usize * len, &mut bytes).unwrap();
                counts.note(&bytes);
                post(read.id as usize).unwrap();
            }
            counts
        });
        let remote = remote.join();
        done.store(true, Relaxed);
        [local.join().unwrap(), remote.unwrap()]
    })
}

fn read_locally(region: &MemoryRegion, bytes: &mut [u8], guarded: bool) {
    if !guarded {
        return region.read(0, bytes).unwrap();
    }
    let guard = region.guard(..bytes.len()).unwrap();
    let (head, tail) = bytes.split_at_mut(100);
    guard.read(0, head).unwrap();
    thread::yield_now();
    guard.read(100, tail).unwrap();
}

/// Plays both the writer and the program that commits its WRITEs.
fn write_until(done: &AtomicBool, writer: &Side, owner: &Side, len: usize) {
    (0..DEPTH).for_each(|id| writer.memory.write(id * len, &vec![id as u8; len]).unwrap());
    let post = |id: usize| {
        let record = writer.memory.slice(id * len..(id + 1) * len);
        writer.qp.post(Work::write(record, owner.memory.remote(0)).id(id as u64)).unwrap();
    };
    (0..DEPTH).for_each(post);
    while !done.load(Relaxed) {
        if let Some(arrival) = owner.cq.wait_arrival(Some(Duration::from_millis(1))) {
            arrival.commit().unwrap();
        }
        while let Some(written) = writer.cq.poll_one().unwrap() {
            assert_eq!(written.status, Status::Success);
            post(written.id as usize);
        }
    }
}

fn experiment(record: Record, extensions: Features) {
    let start = Instant::now();
    let seen = |counts: &ReadCounts| counts.torn > 0 || Some(start.elapsed()) > PATIENCE;
    let control = run(record, extensions, false, seen);
    println!("{} bytes, not staged: {control:?}", record.len);
    assert!(control.iter().all(|counts| counts.torn > 0), "the control tore nothing");

    let reads = std::env::var("RFX_TEST_READS").map_or(record.usual_reads, |n| n.parse().unwrap());
    let staged = run(record, extensions, true, |it| it.reads >= reads / 2 && it.changes >= 50);
    println!("{} bytes, staged: {staged:?}", record.len);
    assert!(staged.iter().all(|counts| counts.torn == 0));
}

#[test]
fn small_records_with_standard_packets() {
    experiment(SMALL, Features::empty());
}

#[test]
fn large_records_with_standard_packets() {
    experiment(LARGE, Features::empty());
}

#[test]
fn large_records_with_extensions() {
    experiment(LARGE, Features::default());
}
