//! The message API.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rfx_rnic::message::{Message, Outcome, Receiver, ReceiverOptions, Sender, Verdict};
use rfx_rnic::{Connection, Device, Error, QpOptions, Status, Work};

const ADDRESS: ([u8; 4], u16) = ([192, 0, 2, 2], 7471);
const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(100);

struct Ends {
    here: Device,
    there: Device,
    sender: Sender,
    receiver: Receiver,
}

fn bind(device: &Device, change: impl FnOnce(&mut ReceiverOptions)) -> Receiver {
    let mut options = ReceiverOptions::default();
    change(&mut options);
    Receiver::bind_with(std::slice::from_ref(device), ADDRESS, &options).unwrap()
}

fn ends(change: impl FnOnce(&mut ReceiverOptions)) -> Ends {
    let (here, there) = Device::pair().unwrap();
    let (sender, receiver) = (Sender::new(&here, ADDRESS).unwrap(), bind(&there, change));
    Ends { here, there, sender, receiver }
}

fn next(receiver: &Receiver) -> Message {
    receiver.recv_timeout(LONG).unwrap().expect("no message came")
}

#[test]
fn verdicts_in_any_order_reach_their_own_messages() {
    let Ends { sender, receiver, .. } = ends(|_| {});
    let bytes = |index: usize| vec![index as u8; [0, 1, 1024, 70_001][index % 4]];
    let pending =
        Vec::from_iter((0..200).map(|it| sender.start_blocking(bytes(it), LONG).unwrap()));
    let mut messages = Vec::from_iter((0..200).map(|index| (index, next(&receiver))));
    assert!(
        messages.iter().all(|(it, got)| **got == bytes(*it) && got.id() == Some(pending[*it].id()))
    );
    fastrand::Rng::with_seed(1).shuffle(&mut messages);
    for (index, message) in messages {
        match index % 5 {
            0 => message.reject(index as u32).unwrap(),
            1 => message.commit().unwrap(),
            2 => drop(message),
            _ => message.commit_with(vec![index as u8; 128]).unwrap(),
        }
    }
    for (index, pending) in pending.into_iter().enumerate() {
        let expected = match index % 5 {
            0 => Outcome::Rejected(index as u32),
            1 => Outcome::Committed(Vec::new()),
            2 => Outcome::Unknown(pending.id()),
            _ => Outcome::Committed(vec![index as u8; 128]),
        };
        assert_eq!(pending.wait(), expected);
    }
}

#[test]
fn more_tasks_than_the_window_holds_each_get_their_own_reply() {
    let Ends { sender, receiver, .. } = ends(|options| options.window = 16);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for _ in 0..3 {
        let receiver = receiver.clone();
        runtime.spawn(async move {
            while let Ok(group) = receiver.recv_many(5).await {
                let echo = |mut it: Message| (Verdict::Commit(it.take_bytes()), it);
                Message::decide_all(group.into_iter().map(echo).map(|(verdict, it)| (it, verdict)))
                    .unwrap();
            }
        });
    }
    let talk = |task: u32| {
        let sender = sender.clone();
        async move {
            for bytes in (0..50).map(|round| format!("{task} {round}").into_bytes()) {
                assert_eq!(sender.send(&bytes[..], LONG).await.unwrap(), Outcome::Committed(bytes));
            }
        }
    };
    runtime
        .block_on(async { tokio::task::JoinSet::from_iter((0..100).map(talk)).join_all().await });
}

#[test]
fn a_future_that_is_kept_but_not_polled_holds_up_no_other() {
    let Ends { sender, receiver, .. } = ends(|options| options.commit_on_receipt = true);
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    let (mut receiving, mut sending) =
        (Box::pin(receiver.recv()), Box::pin(sender.send("a", LONG)));
    assert!(receiving.as_mut().poll(&mut context).is_pending());
    assert!(sending.as_mut().poll(&mut context).is_pending());
    thread::scope(|scope| {
        scope.spawn(|| (0..2).for_each(|_| drop(receiver.recv_blocking().unwrap())));
        assert_eq!(sender.send_blocking("b", LONG).unwrap(), Outcome::Committed(Vec::new()));
    });
}

#[test]
fn a_group_is_as_large_as_the_window() {
    let Ends { sender, receiver, .. } = ends(|_| {});
    let pending =
        Vec::from_iter((0..256).map(|_| sender.start_blocking(vec![1; 256 << 10], LONG).unwrap()));
    Message::commit_all(Vec::from_iter((0..256).map(|_| next(&receiver)))).unwrap();
    assert!(pending.into_iter().all(|it| it.wait() == Outcome::Committed(Vec::new())));
}

#[test]
fn a_message_or_reply_that_is_too_long_gets_an_error_and_harms_no_other() {
    let Ends { sender, receiver, .. } = ends(|options| options.max_len = 10);
    let error = sender.send_blocking([0; 11], LONG).unwrap_err();
    assert_eq!(error.to_string(), "the message's length is 11, but can be at most 10");
    let pending = sender.start_blocking([1; 10], LONG).unwrap();
    let error = next(&receiver).commit_with([0; 129]).unwrap_err();
    assert_eq!(error.to_string(), "the reply's length is 129, but can be at most 128");
    assert_eq!(pending.wait(), Outcome::Committed(Vec::new()));
}

#[test]
fn a_receiver_that_never_commits_fills_the_window_and_loses_nothing() {
    let Ends { sender, receiver, .. } = ends(|options| options.window = 2);
    let first = sender.start_blocking("a", LONG).unwrap();
    let Ok(Outcome::Unknown(second)) = sender.send_blocking("b", SHORT) else { panic!() };
    let error = sender.send_blocking("c", SHORT).unwrap_err();
    assert!(matches!(error, Error::NotSent { cause: None, .. }), "{error}");

    next(&receiver).commit().unwrap();
    next(&receiver).reject(5).unwrap();
    assert_eq!(first.wait(), Outcome::Committed(Vec::new()));
    assert_eq!(sender.ask_blocking(second, LONG).unwrap(), Some(Outcome::Rejected(5)));
    assert!(receiver.recv_timeout(SHORT).unwrap().is_none());
}

#[test]
fn a_receiver_that_never_reads_holds_its_senders_back_and_loses_nothing() {
    let Ends { sender, receiver, there, .. } = ends(|options| options.max_unread = 10_000);
    let pending =
        Vec::from_iter((0..100).map(|it| sender.start_blocking([it; 1000], LONG).unwrap()));
    thread::sleep(SHORT);
    assert!(there.counters().get("bytes_taken").unwrap() <= 11_000);
    for (index, pending) in (0..).zip(pending) {
        let message = next(&receiver);
        assert!(*message == [index; 1000]);
        message.commit().unwrap();
        assert_eq!(pending.wait(), Outcome::Committed(Vec::new()));
    }
}

#[test]
fn a_sender_that_never_takes_its_outcomes_holds_up_nobody() {
    let Ends { sender, receiver, .. } =
        ends(|options| (options.window, options.commit_on_receipt) = (4, true));
    let start = thread::spawn(move || {
        let ids =
            Vec::from_iter((0..100).map(|it| sender.start_blocking([it], LONG).unwrap().id()));
        (sender, ids)
    });
    assert!((0..100).all(|index| *next(&receiver) == [index]));
    let (sender, ids) = start.join().unwrap();
    for id in ids {
        assert_eq!(sender.ask_blocking(id, LONG).unwrap(), Some(Outcome::Committed(Vec::new())));
    }
}

#[test]
fn with_no_receiver_nothing_is_sent_and_the_error_says_why() {
    let (here, _there) = Device::pair().unwrap();
    let sender = Sender::new(&here, ADDRESS).unwrap();
    let why = || sender.send_blocking("x", SHORT).unwrap_err().to_string();
    assert!((0..600).any(|_| why().ends_with("refused: nothing listens there")));
}

#[test]
fn after_a_restart_the_outcome_is_unknown_until_the_program_recalls_it() {
    let Ends { sender, receiver, there, .. } = ends(|_| {});
    let pending = [(); 2].map(|()| sender.start_blocking("x", LONG).unwrap());
    let [lost, stored] = pending.each_ref().map(|it| it.id());
    drop(receiver);
    let asked = Arc::new(Mutex::new(Vec::new()));
    let noted = asked.clone();
    let receiver = bind(&there, |options| {
        options.recall(move |id| {
            noted.lock().unwrap().push(id);
            (id == stored).then(|| Verdict::Commit(b"at 7".into()))
        });
    });
    assert_eq!(pending.map(|it| it.wait()), [lost, stored].map(Outcome::Unknown));
    let answers = [lost, stored].map(|id| sender.ask_blocking(id, LONG).unwrap());
    assert_eq!(answers, [None, Some(Outcome::Committed(b"at 7".into()))]);
    assert_eq!(*asked.lock().unwrap(), [lost, stored]);
    assert!(receiver.recv_timeout(SHORT).unwrap().is_none());
}

#[test]
fn a_verbs_program_sends_to_it_too() {
    let Ends { here, receiver, .. } = ends(|options| options.max_len = 100);
    let connect = || {
        let cq = here.completion_queue(4).unwrap();
        let qp = here.protection_domain().queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
        (Connection::open(qp, ADDRESS, &[], Some(LONG)).unwrap(), cq)
    };
    let cases: [(fn(Message), _); 3] = [
        (|message| message.commit_with(b"unheard").unwrap(), Status::Success),
        (|message| message.reject(0).unwrap(), Status::RemoteOperation),
        (drop, Status::RemoteInvalidRequest),
    ];
    for (decide, status) in cases {
        let (connection, cq) = connect();
        connection.post(Work::send(b"plain")).unwrap();
        let message = next(&receiver);
        assert_eq!((&*message, message.id(), cq.poll_one().unwrap()), (&b"plain"[..], None, None));
        decide(message);
        assert_eq!(cq.wait(Some(LONG)).unwrap().unwrap().status, status);
    }
    let (connection, cq) = connect();
    connection.post(Work::send(&[0; 101])).unwrap();
    assert_eq!(cq.wait(Some(LONG)).unwrap().unwrap().status, Status::RemoteInvalidRequest);
}
