//! Listening, connecting, and waiting in an event loop.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use rfx_rnic::{
    CommitMode, ConnectRequest, Connection, Device, Error, Listener, Notifier, State, Status, Work,
};

use crate::{PATIENCE, Side};

const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Two devices, and a listener on the second.
fn listening() -> (Device, Device, Listener) {
    let (client, server) = Device::pair().unwrap();
    let listener = server.listen((SERVER, 0), 4).unwrap();
    (client, server, listener)
}

/// Connects while `answer` deals with the request.
fn meet<T>(
    qp: rfx_rnic::QueuePair,
    listener: &Listener,
    answer: impl FnOnce(ConnectRequest) -> T,
) -> (Result<Connection, Error>, T) {
    let address = listener.local_addr();
    let client = thread::spawn(move || Connection::open(qp, address, b"hello", PATIENCE));
    let answered = answer(listener.wait(PATIENCE).expect("a request"));
    (client.join().unwrap(), answered)
}

fn is_readable(descriptor: &impl AsRawFd, wait_ms: i32) -> bool {
    let mut entry = libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: one entry is given.
    unsafe { libc::poll(&raw mut entry, 1, wait_ms) == 1 }
}

#[test]
fn a_connection_carries_private_data_and_then_work() {
    let (client, server, listener) = listening();
    let (a, b) = (Side::new(&client), Side::new(&server));
    let (near, far) = meet(a.qp, &listener, |request| {
        assert_eq!(request.private_data(), [&b"hello"[..], &[0; 51]].concat());
        request.accept(b.qp, b"welcome").unwrap()
    });
    let near = near.unwrap();
    far.wait_established(PATIENCE).unwrap();
    assert!(near.private_data().starts_with(b"welcome\0"));
    assert_eq!((near.local_addr(), near.peer_addr()), (far.peer_addr(), far.local_addr()));
    for settings in [near.commit_settings(), far.commit_settings()] {
        assert_eq!((settings.peer_retry_cnt, settings.peer_rnr_retry), (Some(7), Some(7)));
    }

    near.post(Work::write(b"there", b.memory.remote(0))).unwrap();
    assert_eq!(a.cq.wait(PATIENCE).unwrap().unwrap().status, Status::Success);
    far.post(Work::read(b.memory.slice(8..12), a.memory.remote(0))).unwrap();
    assert_eq!(b.cq.wait(PATIENCE).unwrap().unwrap().status, Status::Success);
    assert_eq!(b.memory.to_vec(..5).unwrap(), b"there");

    far.post_receive(1, [b.memory.slice(..8)]).unwrap();
    near.disconnect();
    assert_eq!(b.cq.wait(PATIENCE).unwrap().unwrap().status, Status::Flushed);
    assert!(near.wait_closed(PATIENCE) && far.wait_closed(PATIENCE));
    assert_eq!([near.state(), far.state()], [State::Error; 2]);
}

#[test]
fn hanging_up_keeps_a_commit_and_commits_nothing_else() {
    let (client, server, listener) = listening();
    for commit in [true, false].repeat(10) {
        let (a, b) = (Side::new(&client), Side::new(&server));
        b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
        let (near, far) = meet(a.qp, &listener, |request| request.accept(b.qp, &[]).unwrap());
        let near = near.unwrap();
        near.post(Work::write(b"last", b.memory.remote(0))).unwrap();
        let seq = b.cq.wait_arrival(PATIENCE).unwrap().into_seq();
        if commit {
            far.commit(seq).unwrap();
        }
        drop(far);
        assert_eq!(a.cq.wait(PATIENCE).unwrap().unwrap().status == Status::Success, commit);
    }
}

#[test]
fn each_kind_of_refusal_is_told_apart() {
    let (client, _server, listener) = listening();
    let qp = || Side::new(&client).qp;
    let refusal = |result: Result<Connection, Error>| match result {
        Err(Error::Refused { reason, private_data, .. }) => (reason, private_data[..4].to_vec()),
        other => panic!("{other:?}"),
    };
    let rejected = meet(qp(), &listener, |request| request.reject(b"busy").unwrap()).0;
    assert_eq!(refusal(rejected), (28, b"busy".into()));
    assert_eq!(refusal(meet(qp(), &listener, drop).0), (28, vec![0; 4]));

    let address = listener.local_addr();
    let waiting = thread::scope(|scope| {
        let waiting = scope.spawn(|| Connection::open(qp(), address, &[], PATIENCE));
        assert!(is_readable(&listener, 30_000));
        drop(listener);
        waiting.join().unwrap()
    });
    assert_eq!(refusal(waiting).0, 28);
    assert_eq!(refusal(Connection::open(qp(), address, &[], PATIENCE)).0, 8);
}

#[test]
fn a_client_that_times_out_calls_its_request_off() {
    let (client, server, listener) = listening();
    let (address, soon) = (listener.local_addr(), Some(Duration::from_millis(20)));
    let result = Connection::open(Side::new(&client).qp, address, &[], soon);
    assert!(matches!(result, Err(Error::TimedOut)), "{result:?}");
    let accepted = listener.wait(PATIENCE).unwrap().accept(Side::new(&server).qp, &[]);
    assert!(accepted.and_then(|connection| connection.wait_established(PATIENCE)).is_err());
}

#[test]
fn requests_beyond_the_backlog_get_their_turn() {
    let (client, server) = Device::pair().unwrap();
    let listener = server.listen((Ipv6Addr::UNSPECIFIED, 7), 1).unwrap();
    let open = || Connection::open_async(Side::new(&client).qp, (SERVER, 7), &[], None);
    let (mut first, mut second) = (pin!(open()), pin!(open()));
    let mut context = Context::from_waker(Waker::noop());
    assert!(first.as_mut().poll(&mut context).is_pending());
    assert!(second.as_mut().poll(&mut context).is_pending());
    let requests = [0; 2].map(|_| listener.wait(PATIENCE).unwrap());
    assert_ne!(requests[0].peer_addr(), requests[1].peer_addr());
    assert!(!is_readable(&listener, 0) && listener.poll().is_none());
}

#[test]
fn a_device_connects_to_itself() {
    let (device, _other) = Device::pair().unwrap();
    let link_local = device.port().gids[0];
    for address in [SocketAddr::from((Ipv4Addr::LOCALHOST, 7)), (link_local, 7).into()] {
        let listener = device.listen(address, 1).unwrap();
        let accept = |request: ConnectRequest| request.accept(Side::new(&device).qp, &[]).unwrap();
        let (near, far) = meet(Side::new(&device).qp, &listener, accept);
        assert_eq!([near.unwrap().peer_addr(), far.local_addr()], [address; 2]);
    }
}

#[test]
fn bad_addresses_and_arguments_are_refused() {
    let (client, server, listener) = listening();
    let address = listener.local_addr();
    let errno = |at: SocketAddr, backlog| server.listen(at, backlog).unwrap_err().errno();
    assert_eq!(errno(address, 1), libc::EADDRINUSE);
    assert_eq!(errno((Ipv4Addr::UNSPECIFIED, address.port()).into(), 1), libc::EADDRINUSE);
    assert_eq!(errno(([192, 0, 2, 1], 7).into(), 1), libc::EADDRNOTAVAIL);
    assert_eq!([0, 1025].map(|backlog| errno((SERVER, 7).into(), backlog)), [libc::EINVAL; 2]);

    let open =
        |to: SocketAddr, data: &[u8]| Connection::open(Side::new(&client).qp, to, data, None);
    assert_eq!(open(address, &[0; 57]).unwrap_err().errno(), libc::EINVAL);
    assert_eq!(
        open("[2001:db8::1]:7".parse().unwrap(), &[]).unwrap_err().errno(),
        libc::ENETUNREACH
    );
    let (refused, foreign) = meet(Side::new(&client).qp, &listener, |request| {
        request.accept(Side::new(&client).qp, &[])
    });
    assert!(matches!((refused, foreign), (Err(Error::Refused { .. }), Err(Error::Invalid(_)))));
}

#[test]
fn a_notifier_is_readable_until_its_queue_is_found_empty() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    let (completions, arrivals) = (a.cq.notifier().unwrap(), b.cq.notifier().unwrap());
    assert!(!is_readable(&arrivals, 0));
    a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap();
    assert!(is_readable(&arrivals, 30_000) && !is_readable(&completions, 0));
    b.cq.poll_arrival().unwrap().commit().unwrap();
    assert!(is_readable(&completions, 30_000));
    completions.rearm();
    assert!(is_readable(&completions, 0));
    assert!(a.cq.poll_one().unwrap().is_some());
    completions.rearm();
    assert!(!is_readable(&completions, 0));
}

const _: fn() = || {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Listener, ConnectRequest, Connection, Notifier)>();
};
