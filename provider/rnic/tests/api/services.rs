use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread;

use rfx_rnic::{
    Access, Address, AddressHandle, Attributes, CommitMode, Device, Error, Event, Grh, Kind,
    QpOptions, QpType, State, Status, Work,
};

use crate::{PATIENCE, Side, join, pattern};

const QKEY: u32 = 0x1111;

fn of_type(device: &Device, kind: QpType) -> Side {
    Side::with(device, |_, options| options.kind = kind)
}

fn datagram_side(device: &Device) -> Side {
    let side = of_type(device, QpType::Ud);
    side.qp.activate(QKEY).unwrap();
    side
}

fn send_datagram(from: &Side, to: &AddressHandle, qpn: u32, qkey: u32, bytes: &[u8]) {
    from.qp.post_batch(|batch| batch.post_datagram(Work::send(bytes), to, qpn, qkey)).unwrap();
    assert_eq!(from.completion().status, Status::Success);
}

#[test]
fn a_datagram_needs_the_right_qkey_and_room() {
    let (left, right) = Device::pair().unwrap();
    let (a, b) = (datagram_side(&left), datagram_side(&right));
    let to_b = a.domain.address_handle(&Address::new(right.port().gids[1], 1)).unwrap();
    b.qp.post_receive(2, [b.memory.slice(..45)]).unwrap();
    send_datagram(&a, &to_b, b.qp.qpn(), QKEY + 1, b"no");
    send_datagram(&a, &to_b, b.qp.qpn(), QKEY, b"too long");
    send_datagram(&a, &to_b, b.qp.qpn(), 1 << 31, b"hello");

    let done = b.completion();
    assert_eq!((done.id, done.len, done.peer_qpn, done.grh), (2, 45, a.qp.qpn(), Some(Grh::Ipv4)));
    assert_eq!(b.memory.to_vec(32..45).unwrap(), b"\xc0\0\x02\x01\xc0\0\x02\x02hello");
    assert!(matches!(a.qp.post(Work::send(b"to nowhere")), Err(Error::Invalid(_))));
}

#[test]
fn a_multicast_reaches_each_attached_queue_pair_once() {
    let (left, right) = Device::pair().unwrap();
    let group = "::ffff:239.1.2.3".parse().unwrap();
    let [sender, near, far, detached] = [&left, &left, &right, &right].map(datagram_side);
    for side in [&near, &far, &far, &detached] {
        side.qp.attach(group).unwrap();
        side.qp.post_receive(0, [side.memory.slice(..)]).unwrap();
    }
    detached.qp.detach(group).unwrap();
    let to_all = sender.domain.address_handle(&Address::new(group, 1)).unwrap();
    send_datagram(&sender, &to_all, AddressHandle::MULTICAST_QPN, QKEY, b"all");
    assert_eq!([&near, &far].map(|side| side.completion().len), [43; 2]);
    assert_eq!([&far, &detached].map(|side| side.cq.poll_one().unwrap()), [None; 2]);
    assert!(detached.qp.detach(group).is_err() && far.qp.is_attached());
}

#[test]
fn uc_drops_a_bad_message_and_carries_on() {
    let (left, right) = Device::pair().unwrap();
    let (a, b) = (of_type(&left, QpType::Uc), of_type(&right, QpType::Uc));
    join(&a.qp, &b.qp);
    a.memory.write(0, &pattern(10_000)).unwrap();
    b.qp.post_receive(1, []).unwrap();
    for offset in [(1 << 20) - 9999, 5] {
        let work = Work::write_with_immediate(a.memory.slice(..10_000), b.memory.remote(offset), 9);
        assert_eq!(a.run(work), Status::Success);
    }
    assert_eq!(b.completion().kind, Kind::ReceiveWrite);
    assert_eq!(b.memory.to_vec(5..10_005).unwrap(), pattern(10_000));
    assert!(b.memory.to_vec(10_005..).unwrap().iter().all(|&byte| byte == 0));
    assert_eq!(right.counters().get("local_tx_frames"), Some(0));
    assert!(a.qp.post(Work::read(a.memory.slice(..8), b.memory.remote(0))).is_err());
    assert!(b.qp.set_commit_mode(CommitMode::Polled).is_err());
}

struct Tell(mpsc::Sender<()>);

impl Wake for Tell {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn queue_pairs_share_receives_and_leave_them_when_they_fail() {
    let (left, right) = Device::pair().unwrap();
    let b = Side::new(&right);
    let srq = b.domain.shared_receive_queue(2, 1).unwrap();
    let mut options = QpOptions::new(&b.cq, &b.cq);
    options.srq = Some(srq.clone());
    let ends = [(); 2].map(|()| (Side::new(&left), b.domain.queue_pair(&options).unwrap()));
    let post = |id| srq.post(id, [b.memory.slice(..)]);
    assert!(post(0).is_ok() && post(1).is_ok() && post(2).is_err() && srq.resize(1).is_err());
    srq.resize(3).unwrap();
    post(2).unwrap();
    let (tell, told) = mpsc::channel();
    srq.arm_limit(2, &Waker::from(Arc::new(Tell(tell)))).unwrap();

    for (id, (a, qp)) in ends.iter().enumerate() {
        join(&a.qp, qp);
        assert_eq!(srq.limit(), 2);
        assert_eq!(a.run(Work::send(b"hello")), Status::Success);
        let done = b.completion();
        assert_eq!((done.id, done.qpn), (id as u64, qp.qpn()));
    }
    told.recv_timeout(PATIENCE.unwrap()).unwrap();

    let (raise, events) = mpsc::channel();
    ends[0].1.on_event(move |event| raise.send(event).unwrap());
    let mut fail = Attributes::default();
    fail.state = Some(State::Error);
    ends[0].1.modify(&fail).unwrap();
    assert_eq!(events.try_iter().collect::<Vec<_>>(), [Event::LastReceiveTaken]);
    assert_eq!(ends[1].0.run(Work::send(b"hello")), Status::Success);
    assert_eq!(b.completion().id, 2);
}

#[test]
fn one_xrc_connection_reaches_each_queue_and_only_its_memory() {
    let (left, right) = Device::pair().unwrap();
    let (a, xrc) = (of_type(&left, QpType::XrcSend), right.xrc_domain());
    let receiver = xrc.queue_pair().unwrap();
    join(&a.qp, &receiver);
    let sides = [(); 2].map(|()| Side::new(&right));
    let srqs = sides.each_ref().map(|b| b.domain.xrc_receive_queue(&xrc, &b.cq, 4, 1).unwrap());
    let run = |work, to: usize| {
        a.qp.post_batch(|batch| batch.post_xrc(work, srqs[to].number().unwrap())).unwrap();
        a.completion().status
    };
    for (i, b) in sides.iter().enumerate() {
        srqs[i].post(i as u64, [b.memory.slice(..)]).unwrap();
        assert_eq!(run(Work::send(&[i as u8 + 1]), i), Status::Success);
        assert_eq!(b.completion().id, i as u64);
        assert_eq!(run(Work::read(a.memory.slice(..9000), b.memory.remote(0)), i), Status::Success);
        assert_eq!(a.memory.to_vec(..1).unwrap(), [i as u8 + 1]);
    }
    assert_eq!(run(Work::write(b"x", sides[0].memory.remote(0)), 1), Status::RemoteAccess);
}

#[test]
fn an_atomic_write_and_a_flush_follow_the_writes_before_them() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    a.qp.post(Work::write(b"data", b.memory.remote(0)).signaled(false)).unwrap();
    a.qp.post(Work::flush(b.memory.remote(0), Some(4))).unwrap();
    a.qp.post(Work::atomic_write(*b"finished", b.memory.remote(8))).unwrap();
    let arrival = b.arrival();
    assert_eq!(b.memory.to_vec(8..16).unwrap(), [0; 8]);
    arrival.commit().unwrap();
    let done = [(); 2].map(|()| a.completion()).map(|done| (done.kind, done.status));
    assert_eq!(done, [(Kind::Flush, Status::Success), (Kind::AtomicWrite, Status::Success)]);
    assert_eq!(b.memory.to_vec(8..16).unwrap(), b"finished");

    let anywhere = rfx_rnic::Remote { addr: 0, key: b.memory.key() };
    assert_eq!(a.run(Work::flush(anywhere, None)), Status::Success);
    let unflushable = b.domain.allocate(8, Access::all() - Access::REMOTE_FLUSH).unwrap();
    assert_eq!(a.run(Work::flush(unflushable.remote(0), None)), Status::RemoteAccess);
}

#[test]
fn a_program_that_only_sends_datagrams_still_receives() {
    let (left, right) = Device::pair().unwrap();
    let ((a, b), sender) = (Side::connect(&left, &right, CommitMode::Off), datagram_side(&right));
    let to_nobody = sender.domain.address_handle(&Address::new(left.port().gids[1], 1)).unwrap();
    thread::scope(|scope| {
        let writer = scope.spawn(|| [0; 200].map(|_| a.run(Work::write(b"x", b.memory.remote(0)))));
        while !writer.is_finished() {
            send_datagram(&sender, &to_nobody, 2, QKEY, b"noise");
        }
        assert_eq!(writer.join().unwrap(), [Status::Success; 200]);
    });
}
