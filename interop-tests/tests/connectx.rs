//! Captured requests are played into our responder, and its answers compared with the real ones:
//! opcode, PSN, MSN, syndrome and payload length. Credits are left out, since we send none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rfx_interop::capture;
use rfx_transport::{
    Access, Arrival, Atomic, Capacity, CommitMode, Completion, Event, Fault, Host, Overrun, Params,
    QueuePair, ReceiveRequest, Sge, State, Time,
};
use rfx_wire::{Error, Frame, Msn, Mtu, Nak, Operation, Packet, Psn, RnrTimer, Service, Syndrome};

/// Every capture was made with this path MTU.
const MTU: Mtu = Mtu::B1024;
/// The key that `rc_nak_remote_access.pcap` gets wrong on purpose.
const WRONG_KEY: u32 = 0x57a2;
const RXE_RNR_TIMER: RnrTimer = RnrTimer::new(26);

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn we_answer_whole_connections_as_connectx_does() {
    check(&connectx("send"), same(2, 2));
    check(&connectx("write"), same(6, 6));
    check(&connectx("read"), same(4, 4));
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn we_answer_open_connections_as_connectx_does() {
    check(&connectx("nvme-of"), Replay { msn_bases_learnt: 6, ..same(25, 20) });
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn we_answer_many_queue_pairs_as_connectx_does() {
    // Its recorder falls behind at frame 136, and drops most frames from there on.
    let (requests_cut_off, answers_cut_off, ours_past_the_end) = (39, 20, 6);
    let expected = Replay { requests_cut_off, answers_cut_off, ours_past_the_end, ..same(100, 41) };
    check(&connectx("multi-qp"), expected);
    check(&connectx("rocev1"), Replay { ours_past_the_end: 5, ..same(96, 44) });
}

#[test]
fn we_answer_as_rxe_does() {
    for (name, requests, answers) in [
        ("cm_rping", 12, 12),
        ("ipv6_cm_rping", 12, 12),
        ("ipv6_rc", 6, 6),
        ("rc_cmp_swap", 1, 1),
        ("rc_fetch_add", 2, 2),
        ("rc_nak_remote_access", 1, 1),
        ("rc_odd_length", 6, 6),
        ("rc_psn_wrap", 4, 1),
        ("rc_read_multi", 1, 4),
        ("rc_read_single", 1, 1),
        ("rc_rnr_retry_exceeded", 3, 3),
        ("rc_send_imm", 4, 2),
        ("rc_send_multi", 4, 1),
        ("rc_send_single", 1, 1),
        ("rc_write_imm", 4, 2),
        ("rc_write_multi", 4, 1),
        ("rc_write_single", 1, 1),
        ("rc_zero_length", 4, 4),
    ] {
        check(&rxe(name), same(requests, answers));
    }
}

#[test]
fn unlike_rxe_we_send_no_sequence_nak_after_an_rnr_nak() {
    let only_theirs = vec![answer(0x100, Syndrome::Nak(Nak::Sequence)); 3];
    check(&rxe("rc_rnr_nak"), Replay { only_theirs, ..same(12, 4) });
}

#[test]
fn unlike_rxe_we_acknowledge_no_duplicate_in_mid_message_unasked() {
    let only_theirs = vec![answer(0x101, Syndrome::ACK); 2];
    check(&rxe("rc_rnr_nak_write_imm"), Replay { only_theirs, ..same(8, 4) });
}

#[test]
fn unlike_rxe_we_acknowledge_every_64th_packet_unasked_and_stop_one_short_within_a_message() {
    let acks = |psns: &[u32]| psns.iter().map(|&psn| answer(psn, Syndrome::ACK)).collect();
    let (only_ours, only_theirs) = (acks(&[0x13e, 0x140, 0x17e, 0x182]), acks(&[0x141, 0x183]));
    check(&rxe("rc_write_long_ackreq"), Replay { only_ours, only_theirs, ..same(140, 1) });
}

fn rxe(name: &str) -> PathBuf {
    capture::rxe_folder().join(name).with_extension("pcap")
}

fn connectx(name: &str) -> PathBuf {
    let file = format!("{name}.pcap");
    let found = capture::extra_folders().iter().map(|dir| dir.join(&file)).find(|f| f.exists());
    found.unwrap_or_else(|| panic!("no folder in RFX_TEST_CAPTURES holds {file}"))
}

/// A program that commits at once must look like no hold at all.
#[track_caller]
fn check(path: &Path, expected: Replay) {
    for mode in [CommitMode::Off, CommitMode::Explicit] {
        assert_eq!(replay(path, mode), expected, "{} in mode {mode:?}", path.display());
    }
}

fn same(requests: usize, same: usize) -> Replay {
    Replay { requests, same, ..Replay::default() }
}

/// An ACK or NAK within a connection's first message.
fn answer(psn: u32, syndrome: Syndrome) -> Answer {
    let (syndrome, msn) = (Some(syndrome), Some(Msn::new(0)));
    Answer { operation: Operation::Ack, psn: Psn::new(psn), syndrome, msn, len: 0 }
}

/// What became of each RC packet in a capture.
#[derive(Debug, Default, PartialEq)]
struct Replay {
    /// The requests that were played, and the answers that are the same as the real ones.
    requests: usize,
    same: usize,
    only_theirs: Vec<Answer>,
    only_ours: Vec<Answer>,
    /// Answers of ours that come after the last one recorded on their connection.
    ours_past_the_end: usize,
    /// Requests that cannot be played, since the recording lacks earlier ones, and their answers.
    requests_cut_off: usize,
    answers_cut_off: usize,
    /// Connections that were open before the recording. Their first answer gives the MSN to count
    /// from, so only the later ones test it.
    msn_bases_learnt: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Answer {
    operation: Operation,
    psn: Psn,
    syndrome: Option<Syndrome>,
    msn: Option<Msn>,
    len: usize,
}

impl Answer {
    fn of(Packet { headers, payload }: &Packet) -> Self {
        let syndrome = headers.aeth.map(|aeth| match aeth.syndrome {
            Syndrome::Ack { .. } => Syndrome::ACK,
            other => other,
        });
        Self {
            operation: headers.bth.opcode.operation().expect("a reserved opcode"),
            psn: headers.bth.psn,
            syndrome,
            msn: headers.aeth.map(|aeth| aeth.msn),
            len: payload.len(),
        }
    }
}

/// One direction of a connection, from the start of a message to the first hole in the recording.
#[derive(Debug, Default)]
struct Flow<'a> {
    requests: Vec<Packet<'a>>,
    answers: Vec<Answer>,
    /// The first PSN, and how many follow without a hole.
    start: Psn,
    psns: i32,
    broken: bool,
}

impl<'a> Flow<'a> {
    /// Returns whether the request can be played.
    fn push(&mut self, request: Packet<'a>, operation: Operation) -> bool {
        if self.requests.is_empty() {
            if !operation.position().is_first() {
                return false;
            }
            self.start = request.headers.bth.psn;
        }
        let offset = request.headers.bth.psn.since(self.start);
        self.broken |= offset > self.psns;
        if !self.broken {
            let read = request.headers.reth.filter(|_| operation == Operation::ReadRequest);
            self.psns = self.psns.max(offset + read.map_or(1, |reth| MTU.packets(reth.len)) as i32);
            self.requests.push(request);
        }
        !self.broken
    }

    fn covers(&self, psn: Psn) -> bool {
        (0..self.psns).contains(&psn.since(self.start))
    }
}

fn replay(path: &Path, mode: CommitMode) -> Replay {
    let frames = capture::read(path);
    let mut replay = Replay::default();
    // By the responder's MAC address and QPN.
    let mut flows = BTreeMap::<(&[u8], u32), Flow>::new();
    for frame in &frames {
        let Some(packet) = rc_packet(frame) else { continue };
        let (to, from, bth) = (&frame[..6], &frame[6..12], packet.headers.bth);
        let operation = bth.opcode.operation().expect("a reserved opcode");
        if !operation.is_response() {
            let played = flows.entry((to, bth.dest_qp.get())).or_default().push(packet, operation);
            *if played { &mut replay.requests } else { &mut replay.requests_cut_off } += 1;
            continue;
        }
        // An answer does not name the QP that sent it, but first PSNs are random.
        let mut asked =
            flows.iter_mut().filter(|(key, flow)| key.0 == from && flow.covers(bth.psn));
        match asked.next() {
            Some((_, flow)) => flow.answers.push(Answer::of(&packet)),
            None => replay.answers_cut_off += 1,
        }
        assert!(asked.next().is_none(), "two connections use PSN {}", bth.psn);
    }
    for flow in flows.values() {
        compare(respond(flow, mode), &flow.answers, &mut replay);
    }
    replay
}

fn rc_packet(frame: &[u8]) -> Option<Packet<'_>> {
    let packet = match Frame::parse(frame) {
        Err(Error::NotRoce) => return None,
        parsed => parsed.map(|frame| frame.packet),
    };
    let packet = packet.expect("a captured frame is refused");
    (packet.headers.bth.opcode.service() == Some(Service::Rc)).then_some(packet)
}

/// Pairs off equal answers in order, and notes those that are left.
fn compare(mut ours: Vec<Answer>, theirs: &[Answer], replay: &mut Replay) {
    let base = theirs.first().and_then(|first| {
        let twin = ours.iter().find(|ours| ours.psn == first.psn)?;
        first.msn?.get().checked_sub(twin.msn?.get()).filter(|&base| base != 0)
    });
    if let Some(base) = base {
        replay.msn_bases_learnt += 1;
        for msn in ours.iter_mut().filter_map(|answer| answer.msn.as_mut()) {
            *msn = Msn::new(msn.get() + base);
        }
    }

    let mut ours = ours.as_slice();
    for answer in theirs {
        match ours.iter().position(|ours| ours == answer) {
            Some(index) => {
                replay.same += 1;
                replay.only_ours.extend(&ours[..index]);
                ours = &ours[index + 1..];
            }
            None => replay.only_theirs.push(*answer),
        }
    }
    replay.ours_past_the_end += ours.len();
}

/// Our answers to a flow's requests, taken after each so that none are coalesced.
fn respond(flow: &Flow, mode: CommitMode) -> Vec<Answer> {
    let (now, mut device) = (Time(0), Device::default());
    let capacity =
        Capacity { sends: 0, receives: 1, send_sges: 0, receive_sges: 1, inline_bytes: 0 };
    let mut qp = QueuePair::new(capacity);
    qp.params = Params {
        mtu: MTU,
        access: Access::all(),
        rq_psn: flow.start,
        max_dest_rd_atomic: 16,
        min_rnr_timer: RXE_RNR_TIMER,
        ..Params::default()
    };
    let mut settings = qp.commit_settings();
    settings.mode = mode;
    qp.set_commit_settings(now, &mut device, settings).unwrap();
    qp.enter(&mut device, State::Init);
    qp.enter(&mut device, State::Rtr);

    let rnr_naks = |answers: &[Answer]| {
        answers.iter().filter(|answer| matches!(answer.syndrome, Some(Syndrome::Rnr(_)))).count()
    };
    let mut answers = Vec::new();
    let mut buffer = [0; 2048];
    for request in &flow.requests {
        // The real program posted its receive after the last RNR NAK.
        if !device.has_receive && rnr_naks(&answers) >= rnr_naks(&flow.answers) {
            let buffers = [Sge { addr: 0, len: 1 << 20, key: 0 }].into_iter().collect();
            qp.post_receive(now, &mut device, ReceiveRequest { id: 0, buffers }).unwrap();
            device.has_receive = true;
        }
        request.with_view(|request| qp.receive(now, &mut device, request));
        if let Some(Arrival { seq, .. }) = device.arrival.take() {
            assert!(qp.hand_over_arrival(now, &mut device, seq));
            qp.commit(now, &mut device, seq).unwrap();
        }
        while let Some(len) = qp.transmit(now, &mut device, &mut buffer) {
            answers.push(Answer::of(&Packet::parse(&buffer[..len]).unwrap()));
        }
    }
    answers
}

/// Lets every key but one reach any address, and keeps no bytes.
#[derive(Default)]
struct Device {
    has_receive: bool,
    arrival: Option<Arrival>,
}

impl Host for Device {
    fn check(&mut self, key: u32, _: u64, _: u32, _: Access) -> Result<(), Fault> {
        if key == WRONG_KEY { Err(Fault) } else { Ok(()) }
    }

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        self.check(key, addr, into.len() as u32, access)
    }

    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        self.check(key, addr, bytes.len() as u32, access)
    }

    fn atomic(&mut self, key: u32, addr: u64, _: Atomic) -> Result<u64, Fault> {
        self.check(key, addr, 8, Access::REMOTE_ATOMIC).map(|()| 0)
    }

    fn complete(&mut self, _: Completion) -> Result<(), Overrun> {
        self.has_receive = false;
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.arrival = Some(arrival);
    }

    fn raise(&mut self, _: Event) {}
}
