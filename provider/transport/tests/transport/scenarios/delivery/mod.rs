//! A path with one queue pair at each end.

mod cable;

use std::time::Duration;

use fastrand::Rng;
use rfx_wire::delivery::{self as wire, Chunk, Header};
use rfx_wire::{Features, Packet, Qpn};

use self::cable::*;
use super::prelude::*;

const US: Duration = Duration::from_micros(1);

#[test]
fn small_messages_share_a_frame() {
    let mut cable = Cable::new();
    (0..15).for_each(|i| cable.ends[0].write(32 * i, 32));
    cable.complete(15);
    assert_eq!(cable.ends[0].device.memory[..480], cable.ends[1].device.memory[..480]);
    assert_eq!(cable.lens[0].len(), 1);
}

#[test]
fn only_small_requests_behind_many_others_are_gathered() {
    let mut cable = Cable::new();
    cable.lose(|_| true);
    let mut gathers_after = |count, len| {
        cable.wait(20 * PACE);
        (0..count).for_each(|_| cable.ends[0].write(0, len));
        cable.ends[0].qp.would_gather()
    };
    assert!(!gathers_after(63, 8) && !gathers_after(1, 8));
    assert!(gathers_after(127, 8));
    assert!(!gathers_after(128, 8));
    assert!(!gathers_after(1, 2000));
}

#[test]
fn a_reply_and_the_ack_share_a_frame() {
    let mut cable = Cable::new();
    cable.ends.iter_mut().for_each(|end| end.expect(1, 64));
    cable.ends[0].send(64);
    cable.free_at[1] = Time(u64::MAX);
    cable.wait(2 * DELAY);
    cable.ends[1].send(64);
    cable.free_at[1] = Time(0);
    cable.complete(1);
    assert_eq!((cable.ends[0].received(), cable.lens[1].len()), (vec![Success], 1));
}

#[test]
fn frames_are_as_long_as_both_links_take() {
    for longest in [ETHERNET, 8948] {
        let mut cable = Cable::with(Features::DELIVERY, longest);
        cable.stream(20);
        let full = cable.lens[0].iter().filter(|&&len| len == longest).count();
        assert!(full * 10 >= cable.lens[0].len() * 9 - 320, "{full} of {}", cable.lens[0].len());
        assert_eq!(cable.lens[0].iter().max(), Some(&longest));
    }
}

#[test]
fn a_narrower_hop_loses_no_data() {
    let mut cable = Cable::with(Features::DELIVERY, 8948);
    cable.lose(|sent| sent.len > ETHERNET);
    cable.stream(40);
    assert_eq!(cable.counted(Counter::FrameLost), 0);
    assert_eq!(cable.ends[0].path().unwrap().frame_len, ETHERNET);
}

#[test]
fn a_path_that_narrows_falls_back_to_the_path_mtu() {
    let mut cable = Cable::with(Features::DELIVERY, 8948);
    cable.stream(4);
    cable.ends[1].device.memory.fill(0);
    cable.lose(|sent| sent.len > 1024 + rfx_wire::Headers::MAX_RC_LEN);
    cable.stream(4);
}

#[test]
fn a_path_that_is_too_narrow_fails_and_falls_silent() {
    let mut cable = Cable::new();
    cable.lose(|sent| sent.len > 500);
    cable.ends[0].write(0, 5000);
    cable.wait(ms(5000));
    assert_eq!(cable.ends[0].sent(), [RetryExceeded]);
    assert!(cable.lens[0].len() < 300, "{} frames", cable.lens[0].len());
    assert_eq!(cable.ends.each_ref().map(|end| end.deadline()), [None; 2]);
}

#[test]
fn only_the_lost_frame_is_sent_again() {
    let mut cable = Cable::new();
    cable.lose_data(0, &[10]);
    cable.stream(2);
    assert_eq!((cable.counted(Counter::FrameRepeated), cable.counted(Counter::Retransmit)), (1, 0));
}

#[test]
fn a_lost_tail_ack_or_repeat_does_not_wait_for_the_timeout() {
    for (from, numbers) in [(0, &[0][..]), (1, &[0]), (0, &[0, 1, 2])] {
        for (mut cable, within) in [(Cable::measured(), ms(5)), (Cable::new(), ms(15))] {
            cable.lose_data(from, numbers);
            cable.ends[0].write(0, 64);
            assert!(cable.complete(1) < within);
            assert_eq!(cable.counted(Counter::FrameRepeated), numbers.len() as u64);
            assert_eq!(cable.counted(Counter::Timeout), 0);
        }
    }
}

#[test]
fn a_loss_on_a_slow_path_fails_no_request_that_standard_frames_complete() {
    for (features, is_measured) in
        [(Features::empty(), false), (Features::DELIVERY, false), (Features::DELIVERY, true)]
    {
        let mut cable = Cable::with(features, ETHERNET);
        // A round trip takes most of the requester's seven timeouts.
        cable.fate = Box::new(|_| Some(ms(180)));
        if is_measured {
            cable.ends[0].write(0, 64);
            cable.complete(1);
        }
        let mut counter = 0..;
        cable.fate = Box::new(move |sent| {
            (sent.from == 1 || sent.len < 200 || counter.next() > Some(0)).then_some(ms(180))
        });
        cable.ends[0].write(0, 200);
        cable.complete(1);
    }
}

#[test]
fn read_responses_are_repeated_selectively_too() {
    let mut cable = Cable::new();
    cable.lose_data(1, &[3, 40]);
    cable.ends[0].read(0, MEMORY as u32);
    cable.complete(1);
    assert!(cable.ends[0].device.memory == cable.ends[1].device.memory);
    assert_eq!((cable.counted(Counter::FrameRepeated), cable.counted(Counter::Retransmit)), (2, 0));
}

#[test]
fn reordering_is_learnt() {
    let (mut cable, mut rng) = (Cable::new(), Rng::with_seed(1));
    cable.fate = Box::new(move |_| Some(US * if rng.u8(..10) == 0 { rng.u32(..100) } else { 0 }));
    cable.stream(100);
    let (repeated, frames) = (cable.counted(Counter::FrameRepeated), cable.lens[0].len() as u64);
    assert!(repeated * 200 < frames, "{repeated} of {frames} frames were repeats");
}

#[test]
fn random_loss_costs_little_more_than_the_lost_frames() {
    let time = |features, share| {
        let mut cable = Cable::with(features, ETHERNET);
        cable.lose(at_random(share, 5));
        cable.stream(200).as_secs_f64()
    };
    let whole = time(Features::DELIVERY, 0.0);
    let kept = [0.01, 0.05, 0.2].map(|share| whole / time(Features::DELIVERY, share));
    let going_back = time(Features::empty(), 0.0) / time(Features::empty(), 0.01);
    println!("rate kept at 1%, 5% and 20%: {kept:.2?}; at 1% by going back: {going_back:.2}");
    assert!(kept[0] >= 0.9 && kept[1] >= 0.7 && going_back < kept[1]);
}

#[test]
fn a_hold_is_neither_a_loss_nor_a_round_trip() {
    let mut cable = Cable::new();
    cable.ends[1].configure(|settings| settings.mode = CommitMode::Explicit);
    cable.ends[0].write(0, 20_000);
    cable.wait(ms(2000));
    assert_eq!(cable.ends[0].sent(), []);
    let seq = cable.ends[1].poll_arrival().unwrap().seq;
    cable.ends[1].commit(seq).unwrap();
    cable.complete(1);
    assert!(cable.ends[0].path().unwrap().round_trip < 3 * DELAY);
    assert_eq!((cable.counted(Counter::FrameLost), cable.counted(Counter::Retransmit)), (0, 0));
}

#[test]
fn a_last_commit_is_not_stuck_behind_a_lost_frame() {
    let mut cable = Cable::new();
    cable.ends[1].configure(|settings| settings.mode = CommitMode::Explicit);
    (0..2).for_each(|_| cable.ends[0].write(0, 64));
    cable.wait(ms(1));
    cable.lose_data(1, &[0]);
    for _ in 0..2 {
        let seq = cable.ends[1].poll_arrival().unwrap().seq;
        cable.ends[1].commit(seq).unwrap();
        cable.wait(PACE);
    }
    cable.ends[1].hang_up();
    cable.wait(3 * PACE);
    cable.lose(|_| true);
    cable.complete(2);
}

#[test]
fn a_flushed_request_never_turns_up_later() {
    let mut cable = Cable::new();
    cable.ends[0].expect(1, 64);
    cable.lose(|_| true);
    cable.ends[0].write(1000, 64);
    cable.wait(ms(2000));
    assert_eq!(cable.ends[0].sent(), [RetryExceeded]);
    let before = cable.ends[1].device.memory.clone();
    cable.lose(|_| false);
    cable.ends[1].send(64);
    cable.wait(ms(2000));
    assert!(cable.ends[1].device.memory == before);
}

#[test]
fn work_behind_a_window_of_lost_results_still_ends() {
    for (heals, status) in [(true, Success), (false, RetryExceeded)] {
        let mut cable = Cable::new();
        // It waits for ever, and so never speaks again.
        cable.ends[1].qp.params.timeout = 0;
        cable.ends[1].read(0, MEMORY as u32);
        cable.lose(|sent| sent.from == 0);
        cable.wait(ms(2000));
        cable.lose(move |_| !heals);
        cable.ends[0].write(0, 64);
        cable.wait(ms(2000));
        assert_eq!(cable.ends[0].sent(), [status]);
    }
}

#[test]
fn streams_that_have_both_stalled_resume_with_the_next_request() {
    let mut cable = Cable::new();
    cable.lose(|_| true);
    for end in &mut cable.ends {
        end.qp.params.timeout = 0;
        end.write(0, 64);
    }
    cable.wait(ms(2000));
    cable.lose(|_| false);
    cable.ends[0].write(64, 64);
    cable.wait(ms(200));
    for end in &cable.ends {
        assert_eq!(end.path().unwrap().in_flight, 0);
    }
    assert_eq!(cable.ends.each_mut().map(Endpoint::sent), [vec![Success; 2], vec![Success]]);
}

#[test]
fn data_from_the_peer_revives_a_path_that_has_stopped_probing() {
    let mut cable = Cable::new();
    cable.ends[0].qp.params.timeout = 0;
    cable.ends[1].qp.params.timeout = 0;
    cable.ends[0].read(0, MEMORY as u32);
    cable.lose(|sent| sent.from == 1 && sent.packet.headers.bth.psn.get() > 0);
    cable.wait(ms(2000));
    // The frame does not ask for a report, and its sender never probes.
    cable.lose(|sent| sent.from == 0 && sent.packet.headers.bth.ack_req);
    cable.ends[0].write(0, 0);
    assert!(cable.complete(2) < ms(200));
}

#[test]
fn answers_that_leave_past_a_closed_window_do_not_keep_it_closed() {
    let mut cable = Cable::new();
    // The round trip holds many more answers than a window that has met congestion.
    let mut counter = 0..;
    cable.fate = Box::new(move |sent| {
        let is_lost = sent.from == 1 && sent.is_data() && counter.next().unwrap() % 300 < 4;
        (!is_lost).then_some(ms(2))
    });
    for _ in 0..20_000 {
        // A post that finds the queue full is missing from the count below.
        let data = Data::Registered([sge(0, 8)].into_iter().collect());
        let write = SendOp::Write { to: remote(0), immediate: None };
        let _ = cable.ends[0].try_post(write, SendFlags::SIGNALED, data);
        cable.wait(50 * US);
    }
    let completed = cable.ends[0].sent();
    assert!(completed.iter().all(|&status| status == Success));
    assert!(completed.len() > 19_000, "{} completed", completed.len());
}

#[test]
fn an_ack_is_not_lost_with_a_reply_whose_memory_is_gone() {
    for len in [64, 512] {
        let mut cable = Cable::new();
        cable.ends[0].qp.params.timeout = 0;
        cable.ends[0].write(0, 64);
        cable.free_at[1] = Time(u64::MAX);
        cable.wait(2 * DELAY);
        cable.ends[1].write(1000, len);
        cable.ends[1].device.deregistered = true;
        cable.free_at[1] = Time(0);
        cable.wait(4 * DELAY);
        assert_eq!(cable.ends.each_mut().map(Endpoint::sent), [[Success], [LocalProtection]]);
    }
}

#[test]
fn a_stalled_path_sends_only_probes() {
    let mut cable = Cable::new();
    cable.ends[1].qp.params.timeout = 0;
    cable.ends[1].read(0, MEMORY as u32);
    cable.lose(|sent| sent.from == 0);
    cable.wait(ms(2000));
    cable.lens = Default::default();
    cable.ends[0].write(0, MEMORY as u32);
    cable.wait(ms(400));
    assert_eq!(cable.ends[0].sent(), []);
    assert!(
        (1..10).contains(&cable.lens[0].len())
            && cable.lens[0].iter().all(|&len| len == wire::OVERHEAD)
    );
    cable.wait(ms(100));
    assert_eq!(cable.ends[0].sent(), [RetryExceeded]);
}

#[test]
fn silence_has_both_ends_try_another_source_port() {
    let reroutes = |end: &Endpoint| end.paths[end.qp.path().unwrap()].reroutes();
    let mut cable = Cable::new();
    cable.lose(|sent| sent.from == 1);
    cable.ends[0].write(0, 64);
    cable.wait(ms(40));
    assert_eq!(cable.ends.each_ref().map(reroutes), [0; 2]);
    // Only the one that hears nothing can know, but the bad route is the other's.
    cable.run(ms(200), |cable| reroutes(&cable.ends[0]) > 0);
    cable.ends[1].hang_up();
    let before = reroutes(&cable.ends[1]);
    cable.wait(2 * DELAY);
    assert!(reroutes(&cable.ends[0]) == 1 && reroutes(&cable.ends[1]) > before);
}

#[test]
fn a_long_payload_is_read_from_memory_once_for_each_frame_that_carries_it() {
    let mut cable = Cable::new();
    cable.lose_data(0, &[0]);
    cable.ends[0].write(0, 512);
    cable.wait(PACE);
    cable.ends[0].device.memory[..512].fill(7);
    cable.complete(1);
    assert_eq!(cable.ends[1].device.memory[..512], [7; 512]);
}

#[test]
fn memory_that_goes_before_its_repeat_fails_the_request_and_places_nothing() {
    let mut cable = Cable::measured();
    let before = cable.ends[1].device.memory.clone();
    cable.lose_data(0, &[0]);
    cable.ends[0].try_post(SEND, SendFlags::SIGNALED, Data::Inline([][..].into())).unwrap();
    cable.ends[1].expect(1, 64);
    cable.ends[0].write(0, 512);
    cable.wait(PACE);
    cable.ends[0].device.deregistered = true;
    cable.wait(ms(10));
    assert_eq!(cable.ends[0].sent(), [Success, LocalProtection]);
    assert!(cable.ends[1].device.memory == before);
}

#[test]
fn a_repeat_does_not_read_memory_that_is_the_programs_again() {
    let mut cable = Cable::new();
    cable.ends[0].write(0, 512);
    let mut frame = [0; 2048];
    let [a, b] = &mut cable.ends;
    let len = a.emit(&mut frame).unwrap();
    b.receive(&Packet::parse(&frame[..len]).unwrap());
    a.write(1000, 4);
    a.emit(&mut frame).unwrap();
    // The ACK completes the first request, in a frame that reports only the second.
    let len = b.emit(&mut frame).unwrap();
    let (header, _) = Header::parse(&Packet::parse(&frame[..len]).unwrap()).unwrap();
    Header { largest: header.largest + 1, run: 1, ..header }.emit(
        wire::DATA,
        Qpn::new(0),
        &mut frame,
    );
    a.receive(&Packet::parse(&frame[..len]).unwrap());
    assert_eq!(a.sent(), [Success]);

    a.advance(a.now + ms(1));
    let len = a.emit(&mut frame).unwrap();
    assert_eq!(
        (a.device.counted(Counter::FrameRepeated), &frame[len - 512..len]),
        (1, &[0; 512][..])
    );
}

#[test]
fn a_send_completes_before_its_reply_arrives() {
    for features in [Features::empty(), Features::DELIVERY] {
        let mut cable = Cable::with(features, ETHERNET);
        cable.ends.iter_mut().for_each(|end| end.expect(3, 4000));
        for len in [64, 4000, 64] {
            cable.ends[0].send(64);
            cable.free_at[1] = Time(u64::MAX);
            cable.wait(2 * DELAY);
            cable.ends[1].send(len);
            cable.free_at[1] = Time(0);
            cable.run(ms(1), |cable| !cable.ends[0].device.receives.is_empty());
            assert_eq!(
                cable.ends[0].device.order.drain(..).collect::<Vec<_>>(),
                [Kind::Send, Kind::Receive]
            );
            cable.ends[0].received();
            cable.wait(ms(1));
        }
    }
}

#[test]
fn a_frame_with_a_wild_number_does_not_stop_the_path_for_good() {
    let mut cable = Cable::new();
    cable.ends[0].write(0, 64);
    let mut frame = [0; 2048];
    let [a, b] = &mut cable.ends;
    let len = a.emit(&mut frame).unwrap();
    frame[rfx_wire::Bth::LEN + 9] = 1;
    b.receive(&Packet::parse(&frame[..len]).unwrap());
    cable.complete(1);
    assert!(cable.stream(2) < ms(50));
}

#[test]
fn a_reject_by_hanging_up_is_not_stuck_behind_a_lost_frame() {
    let mut cable = Cable::new();
    cable.ends[1].configure(|settings| settings.mode = CommitMode::Explicit);
    cable.ends[0].write(0, 64);
    cable.wait(ms(1));
    cable.lose_data(1, &[0]);
    cable.ends[1].write(1000, 64);
    cable.wait(PACE);
    cable.ends[1].hang_up();
    cable.wait(ms(1));
    assert_eq!(cable.ends[0].sent(), [RemoteOperation]);
}

#[test]
fn a_commit_with_a_result_behind_it_is_not_held_by_the_pacer() {
    for features in [Features::empty(), Features::DELIVERY] {
        let mut cable = Cable::with(features, ETHERNET);
        let b = &mut cable.ends[1];
        b.configure(|settings| settings.mode = CommitMode::Explicit);
        let mut settings = *b.qp.congestion_settings();
        settings.rate_limit_kbps = 1000;
        b.qp.set_congestion_settings(settings).unwrap();
        b.write(20_000, 100_000);
        cable.ends[0].write(0, 64);
        cable.ends[0].fetch_add(1000, 1);
        cable.wait(ms(1));
        assert!(cable.ends[1].qp.is_held_by_pacer());

        let seq = cable.ends[1].poll_arrival().unwrap().seq;
        cable.ends[1].commit(seq).unwrap();
        assert!(cable.ends[1].qp.owes_answer());
        assert!(cable.complete(1) < 2 * DELAY);
    }
}

#[test]
fn a_peer_that_resets_alone_starts_new_streams() {
    let mut cable = Cable::new();
    cable.stream(2);
    let (_, rq_psn) = cable.ends[1].qp.psns();
    cable.ends[1].enter(State::Reset);
    cable.ends[1].device.memory.fill(0);
    cable.ends[1].connect(Params { rq_psn, ..Cable::params(1) });
    cable.wait(ms(5));
    cable.stream(2);
    assert!(cable.ends.iter().all(|end| end.qp.is_streaming()));
}

#[test]
fn a_stream_that_has_lost_its_framing_ends_the_connection() {
    let mut cable = Cable::new();
    cable.ends[0].write(0, 64);
    let mut frame = [0; 2048];
    let [a, b] = &mut cable.ends;
    let (before, len) = (b.device.memory.clone(), a.emit(&mut frame));
    frame[wire::OVERHEAD + Chunk::HEADER_LEN + 1] ^= 8;
    let packet = Packet::parse(&frame[..len.unwrap()]).unwrap();
    assert!(Header::parse(&packet).is_ok());
    b.receive(&packet);
    assert_eq!((b.qp.state(), &b.device.events[..]), (State::Error, &[Event::InvalidRequest][..]));
    assert!(b.device.memory == before);
}

#[test]
fn an_idle_connection_has_no_timer() {
    let mut cable = Cable::new();
    cable.stream(2);
    cable.wait(ms(300));
    assert_eq!(cable.ends.each_ref().map(|end| end.deadline()), [None; 2]);
}
