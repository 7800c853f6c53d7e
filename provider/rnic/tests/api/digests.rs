//! Bits flipped inside a host, where the ICRC cannot see them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rfx_rnic::{
    Access, CommitMode, CompletionQueue, Config, Device, DigestMode, DigestState, Event, Features,
    MemoryRegion, Mtu, ProtectionDomain, QpOptions, QpType, QueuePair, Records, Site, Status, Work,
};

use crate::{PATIENCE, Side, join, pattern};

const MTU: usize = 1024;
const MAX_LEN: usize = 3 * MTU;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Op {
    Send,
    SendImmediate,
    Write,
    WriteImmediate,
    StagedWrite,
    Read,
}

const OPS: [Op; 6] =
    [Op::Send, Op::SendImmediate, Op::Write, Op::WriteImmediate, Op::StagedWrite, Op::Read];

fn config(extensions: Features) -> Config {
    let mut config = Config::default();
    (config.extensions, config.records) = (extensions, Records::Off);
    config
}

fn devices(extensions: Features) -> [Device; 2] {
    Device::pair_through(&config(extensions), |frame, deliver| deliver(frame)).unwrap().into()
}

struct Host {
    device: Device,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    plain: MemoryRegion,
    staged: MemoryRegion,
    /// A bit is flipped in the payload that counts this down to 0.
    fuse: Arc<AtomicIsize>,
}

impl Host {
    fn new(device: Device, site: Site) -> Self {
        let (domain, cq) = (device.protection_domain(), device.completion_queue(16).unwrap());
        let [plain, staged] = [(); 2].map(|()| domain.allocate(MAX_LEN, Access::all()).unwrap());
        staged.stage().unwrap();
        let (fuse, mut random) = (Arc::new(AtomicIsize::new(0)), fastrand::Rng::with_seed(2));
        let burning = fuse.clone();
        device.corrupt(site, move |payload| {
            if burning.fetch_sub(1, Relaxed) == 1 {
                payload[random.usize(..payload.len())] ^= 1 << random.u8(..8);
            }
        });
        Self { device, domain, cq, plain, staged, fuse }
    }

    fn qp(&self, mode: DigestMode) -> QueuePair {
        let qp = self.domain.queue_pair(&QpOptions::new(&self.cq, &self.cq)).unwrap();
        qp.set_commit_mode(CommitMode::Explicit).unwrap();
        qp.set_digest_mode(mode).unwrap();
        qp
    }
}

#[derive(Debug, PartialEq)]
struct Outcome {
    status: Status,
    /// The receiving program was handed an arrival or a good receive.
    reported: bool,
    committed: bool,
    intact: bool,
    /// The failure of the queue pair that the bytes went to.
    event: Option<Event>,
}

struct Rig {
    hosts: [Host; 2],
    site: Site,
    random: fastrand::Rng,
}

impl Rig {
    fn new(extensions: Features, site: Site) -> Self {
        let hosts = devices(extensions).map(|device| Host::new(device, site));
        Self { hosts, site, random: fastrand::Rng::with_seed(1) }
    }

    /// Posts one request on a new connection, at once, and commits whatever arrives.
    fn trial(&mut self, op: Op, mode: DigestMode, flip: bool) -> Outcome {
        let [a, b] = &self.hosts;
        let (len, (asking, answering)) = (self.random.usize(1..=MAX_LEN), (a.qp(mode), b.qp(mode)));
        let remote = if op == Op::StagedWrite { &b.staged } else { &b.plain };
        let ((from, source), (to, target)) = match op {
            Op::Read => ((b, remote), (a, &a.plain)),
            _ => ((a, &a.plain), (b, remote)),
        };
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        source.write(0, &bytes).unwrap();
        target.write(0, &bytes.iter().map(|byte| !byte).collect::<Vec<_>>()).unwrap();
        let published = self.site == Site::Placing && op == Op::StagedWrite;
        let packet = if published { 1 } else { self.random.usize(1..=len.div_ceil(MTU)) };
        let fuse = &if self.site == Site::Sending { from } else { to }.fuse;
        fuse.store(if flip { packet as isize } else { 0 }, Relaxed);

        for (qp, mut peer) in [(&answering, asking.endpoint()), (&asking, answering.endpoint())] {
            peer.mtu = Mtu::B1024;
            qp.connect(&peer).unwrap();
        }
        answering.post_receive(0, [remote.slice(..)]).unwrap();
        let (local, there) = (a.plain.slice(..len), remote.remote(0));
        let work = match op {
            Op::Send => Work::send(local),
            Op::SendImmediate => Work::send_with_immediate(local, 7),
            Op::Write | Op::StagedWrite => Work::write(local, there),
            Op::WriteImmediate => Work::write_with_immediate(local, there, 7),
            Op::Read => Work::read(local, there),
        };
        asking.post(work).unwrap();

        let (start, mut reported, mut committed) = (Instant::now(), false, false);
        let status = loop {
            if let Some(arrival) = b.cq.poll_arrival() {
                (reported, committed) = (true, arrival.commit().is_ok());
            }
            if let Some(done) = a.cq.poll_one().unwrap() {
                break done.status;
            }
            assert!(Some(start.elapsed()) < PATIENCE, "{op:?} never completed");
        };
        b.cq.poll(16, |receive| reported |= receive.status == Status::Success).unwrap();
        let event = if op == Op::Read { &asking } else { &answering }.failure();
        Outcome {
            status,
            reported,
            committed,
            intact: target.to_vec(..len).unwrap() == bytes,
            event,
        }
    }

    fn mismatches(&self) -> u64 {
        self.hosts.iter().map(|host| host.device.counters().get("digest_mismatches").unwrap()).sum()
    }
}

fn accepted(op: Op, intact: bool) -> Outcome {
    let message = op != Op::Read;
    Outcome { status: Status::Success, reported: message, committed: message, intact, event: None }
}

fn caught(op: Op, site: Site) -> Outcome {
    let (status, reported) = match op {
        Op::Read => (Status::BadResponse, false),
        Op::StagedWrite if site == Site::Placing => (Status::RemoteInvalidRequest, true),
        _ => (Status::RemoteOperation, false),
    };
    Outcome {
        status,
        reported,
        committed: false,
        intact: false,
        event: Some(Event::DigestMismatch),
    }
}

fn experiment(extensions: Features, site: Site, trials: usize) {
    let mut rig = Rig::new(extensions, site);
    for op in OPS.repeat(20) {
        assert_eq!(rig.trial(op, DigestMode::Off, true), accepted(op, false), "control: {op:?}");
        assert_eq!(rig.trial(op, DigestMode::On, false), accepted(op, true), "sound: {op:?}");
    }
    for op in OPS.into_iter().cycle().take(trials) {
        assert_eq!(rig.trial(op, DigestMode::On, true), caught(op, site), "{op:?}");
    }
    assert_eq!(rig.mismatches(), trials as u64);
    println!("{site:?}: 120 of 120 succeeded without digests; {trials} of {trials} failed with");
}

#[test]
fn flips_before_the_icrc_is_computed() {
    experiment(Features::DIGEST, Site::Sending, 10_000);
}

#[test]
fn flips_after_the_icrc_is_checked() {
    experiment(Features::DIGEST, Site::Received, 10_000);
}

#[test]
fn flips_on_the_way_into_memory() {
    experiment(Features::all(), Site::Placing, 600);
}

#[test]
fn flips_on_the_way_into_memory_with_a_stock_peer() {
    experiment(Features::empty(), Site::Placing, 600);
}

fn requiring(device: &Device) -> Side {
    let side = Side::new(device);
    side.qp.set_digest_mode(DigestMode::Required).unwrap();
    side
}

#[test]
fn requests_wait_until_the_peer_has_answered() {
    let deaf = Arc::new(AtomicBool::new(true));
    let still = deaf.clone();
    let (left, right) =
        Device::pair_through(&config(Features::default()), move |frame, deliver| {
            let qpn = rfx_wire::Frame::parse(frame).unwrap().packet.headers.bth.dest_qp;
            if qpn != rfx_wire::cm::QPN || !still.load(Relaxed) {
                deliver(frame);
            }
        })
        .unwrap();
    let (a, b) = (requiring(&left), requiring(&right));
    join(&a.qp, &b.qp);
    a.memory.write(0, &pattern(1 << 20)).unwrap();
    a.qp.post(Work::write(a.memory.slice(..), b.memory.remote(0))).unwrap();
    assert_eq!(a.cq.wait(Some(Duration::from_millis(50))).unwrap(), None);
    assert_eq!(a.qp.digest_state(), DigestState::Pending);

    deaf.store(false, Relaxed);
    assert_eq!(a.completion().status, Status::Success);
    assert_eq!(a.qp.digest_state(), DigestState::EndToEnd);
    assert!(b.memory.to_vec(..).unwrap() == pattern(1 << 20));
    let add = Work::fetch_add(a.memory.slice(..8), b.memory.remote(8), 1);
    assert_eq!(a.run(add), Status::Success);
    assert_eq!(a.memory.to_vec(..8).unwrap(), pattern(16)[8..]);
    assert_eq!(a.run(Work::write(b"", b.memory.remote(0))), Status::Success);
}

#[test]
fn required_digests_refuse_a_peer_without_them() {
    let [left, right] = devices(Features::REFLECTION);
    let (a, b) = (requiring(&left), Side::new(&right));
    join(&a.qp, &b.qp);
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::LocalOperation);
    assert_eq!(a.qp.failure(), Some(Event::DigestMissing));
    assert_eq!(b.memory.to_vec(..1).unwrap(), [0]);

    let [left, right] = devices(Features::default());
    let (a, b) = (Side::new(&left), requiring(&right));
    join(&a.qp, &b.qp);
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::RemoteOperation);
    assert_eq!(b.qp.failure(), Some(Event::DigestMissing));
    assert_eq!(b.memory.to_vec(..1).unwrap(), [0]);

    let unreliable = Side::with(&left, |_, options| options.kind = QpType::Uc);
    assert!(unreliable.qp.set_digest_mode(DigestMode::On).is_err());
}

/// No hook is needed: the frame's ICRC stays good by itself.
#[test]
fn an_error_on_the_wire_that_crc_32_cannot_see() {
    // Its generator polynomial, in the order in which Ethernet sends bits.
    const BLIND_SPOT: [u8; 5] = [0x41, 0x06, 0x71, 0xdb, 0x01];
    let (left, right) = Device::pair_through(&config(Features::DIGEST), |frame, deliver| {
        let mut frame = frame.to_vec();
        if frame.len() > MTU {
            frame[500..].iter_mut().zip(BLIND_SPOT).for_each(|(byte, error)| *byte ^= error);
        }
        deliver(&frame);
    })
    .unwrap();
    for (mode, status) in
        [(DigestMode::Off, Status::Success), (DigestMode::On, Status::RemoteOperation)]
    {
        let (a, b) = Side::connect(&left, &right, CommitMode::Off);
        a.qp.set_digest_mode(mode).unwrap();
        assert_eq!(a.run(Work::write(a.memory.slice(..MTU), b.memory.remote(0))), status);
        assert_eq!(b.memory.to_vec(..MTU).unwrap() == [0; MTU], mode == DigestMode::On);
    }
}
