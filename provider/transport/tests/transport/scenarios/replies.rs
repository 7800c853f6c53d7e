//! Commits that carry a reply.

use rfx_transport::limits::MAX_REPLY;
use rfx_wire::{Features, Opcode};

use super::prelude::*;

fn replying(features: Features) -> Pair {
    let mut pair = Pair::offering([Some(features); 2], params());
    pair.a.configure(|it| (it.replies, it.lone_rejects) = (true, true));
    pair.b
        .configure(|it| (it.mode, it.window, it.lone_rejects) = (CommitMode::Explicit, 512, true));
    pair.wait(ms(1));
    pair.log = Some(Vec::new());
    pair
}

/// Every length occurs.
fn reply(id: u64) -> Reply {
    Reply { id, bytes: (0..=id as usize % MAX_REPLY).map(|i| (id as usize + i) as u8).collect() }
}

fn try_post(pair: &mut Pair, id: u64) -> Result<(), PostError> {
    let op = SendOp::Write { to: remote(8 * id), immediate: None };
    let data = registered(&[sge(0, 8)]);
    pair.a
        .qp
        .post_send(&mut pair.a.device, SendRequest { id, op, flags: SendFlags::SIGNALED, data })
}

/// Has so many WRITEs held, and returns their numbers.
fn hold(pair: &mut Pair, count: u64) -> Vec<u64> {
    (0..count).for_each(|id| try_post(pair, id).unwrap());
    pair.run();
    (0..count).map(|_| pair.b.poll_arrival().unwrap().seq).collect()
}

fn reply_to_all(pair: &mut Pair, count: u64) {
    for (id, seq) in (0..count).zip(hold(pair, count)).collect::<Vec<_>>().into_iter().rev() {
        pair.b.commit_with(seq, &reply(id).bytes).unwrap();
    }
}

fn replies(pair: &mut Pair) -> Vec<Reply> {
    std::iter::from_fn(|| pair.a.qp.take_reply()).collect()
}

#[track_caller]
fn assert_replied(pair: &mut Pair, count: u64) {
    assert_eq!(pair.a.sent(), vec![Success; count as usize]);
    assert_eq!(replies(pair), (0..count).map(reply).collect::<Vec<_>>());
}

fn count(pair: &Pair, opcode: Opcode) -> usize {
    pair.log.iter().flatten().filter(|packet| packet.headers.bth.opcode == opcode).count()
}

#[test]
fn a_reply_costs_one_packet_each_way_and_a_rare_confirmation() {
    let mut pair = replying(Features::REFLECTION);
    for _ in 0..200 {
        reply_to_all(&mut pair, 1);
        pair.wait(ms(100));
        assert_replied(&mut pair, 1);
    }
    assert_eq!([Opcode::REPORT, Opcode::PROBE].map(|it| count(&pair, it)), [200, 3]);
    assert_eq!(pair.log.unwrap().len(), 403);
}

#[test]
fn a_window_of_replies_is_listed_once_and_waits_for_no_confirmation() {
    let mut pair = replying(Features::REFLECTION);
    reply_to_all(&mut pair, 512);
    pair.burst(false);
    assert_replied(&mut pair, 512);
    pair.wait(ms(1000));
    let log = pair.log.unwrap();
    let lists = log.iter().filter_map(|packet| rfx_wire::Report::parse(&packet.packet()));
    assert_eq!(lists.map(|(_, list)| list.count()).sum::<usize>(), 512);
}

#[test]
fn replies_are_exact_whichever_packets_are_lost() {
    for features in [Features::REFLECTION, Features::all()] {
        for seed in 0..30 {
            let mut pair = replying(features);
            reply_to_all(&mut pair, 100);
            let mut rng = fastrand::Rng::with_seed(seed);
            pair.lose(move |_| rng.u8(..5) == 0);
            pair.wait(ms(3000));
            assert_replied(&mut pair, 100);
        }
    }
}

#[test]
fn a_later_plain_commit_does_not_complete_a_message_whose_reply_was_lost() {
    let mut pair = replying(Features::REFLECTION);
    let seqs = hold(&mut pair, 2);
    pair.lose(|_| true);
    pair.b.commit_with(seqs[0], &reply(0).bytes).unwrap();
    pair.run();
    pair.heal();
    pair.b.commit_with(seqs[1], &[]).unwrap();
    pair.burst(false);
    assert_eq!(pair.a.sent(), []);
    pair.run();
    assert_eq!((pair.a.sent(), replies(&mut pair)), (vec![Success; 2], vec![reply(0)]));
}

#[test]
fn a_report_whose_list_is_cut_short_completes_nothing() {
    let mut pair = replying(Features::REFLECTION);
    reply_to_all(&mut pair, 8);
    pair.lose(|_| true);
    pair.run();
    let report = pair.responses().pop().unwrap();
    for len in 0..report.payload.len() {
        let cut = Owned { headers: report.headers, payload: report.payload[..len].into() };
        pair.a.receive(&cut.packet());
    }
    assert_replied(&mut pair, 0);
    pair.a.receive(&report.packet());
    assert_replied(&mut pair, 8);
}

#[test]
fn a_read_behind_a_reply_waits_for_no_timer() {
    for is_early in [true, false] {
        let mut pair = replying(Features::REFLECTION);
        reply_to_all(&mut pair, 1);
        if !is_early {
            pair.run();
        }
        pair.a.read(1000, 8);
        pair.run();
        assert_eq!((pair.a.sent(), replies(&mut pair)), (vec![Success; 2], vec![reply(0)]));
        assert!(pair.agree(1000, 8));
    }
}

#[test]
fn replies_and_lone_rejects_keep_their_order() {
    let mut pair = replying(Features::REFLECTION);
    for (id, seq) in (0..).zip(hold(&mut pair, 90)) {
        match id % 3 {
            0 => pair.b.commit_with(seq, &reply(id).bytes),
            1 => pair.b.reject(seq),
            _ => pair.b.commit_one(seq),
        }
        .unwrap();
    }
    pair.run();
    assert_eq!(pair.a.sent(), [Success, RemoteOperation, Success].repeat(30));
    assert_eq!(replies(&mut pair), (0..90).step_by(3).map(reply).collect::<Vec<_>>());
}

#[test]
fn a_responder_that_hangs_up_repeats_the_replies_that_its_stream_lost() {
    let mut pair = replying(Features::all());
    reply_to_all(&mut pair, 50);
    pair.lose(|_| true);
    pair.burst(false);
    pair.heal();
    pair.b.hang_up();
    pair.burst(false);
    assert_replied(&mut pair, 50);
}

#[test]
fn a_sender_that_takes_no_replies_sees_a_plain_commit() {
    for features in [Features::empty(), Features::REFLECTION] {
        let mut pair = replying(features);
        pair.a.configure(|it| it.replies = features.is_empty());
        reply_to_all(&mut pair, 3);
        pair.run();
        assert_eq!((pair.a.sent(), replies(&mut pair)), (vec![Success; 3], vec![]));
        assert!(!features.is_empty() || !pair.log.unwrap().iter().any(Owned::is_vendors));
    }
}

#[test]
fn a_reply_that_cannot_be_sent_is_refused() {
    let mut pair = replying(Features::REFLECTION);
    let seq = hold(&mut pair, 1)[0];
    assert_eq!(pair.b.commit_with(seq, &[0; MAX_REPLY + 1]), Err(VerdictError::ReplyTooLong));
    pair.b.commit_with(seq, &reply(0).bytes).unwrap();
    assert_eq!(pair.b.commit_with(seq, b"another"), Err(VerdictError::Committed));
    pair.run();
    assert_replied(&mut pair, 1);
}

#[test]
fn untaken_replies_fill_the_send_queue_and_none_is_dropped() {
    let mut pair = replying(Features::REFLECTION);
    reply_to_all(&mut pair, 512);
    pair.run();
    assert_eq!(try_post(&mut pair, 0), Err(PostError::Full));
    assert_replied(&mut pair, 512);
    reply_to_all(&mut pair, 1);
    pair.run();
    assert_replied(&mut pair, 1);
}
