//! Two queue pairs that negotiate, over a network that loses, repeats, reorders and forges.
//!
//! Until a packet is forged, each completion must be true. Whatever happened, once the network is
//! mended and the program decides, all work must complete and both ends fall quiet.

mod forge;

use std::collections::VecDeque;
use std::time::Duration;

use rfx_transport::{
    Access, Arrival, Atomic, Capacity, CommitMode, CommitSettings, Completion, Data, Event, Fault,
    Host, Offer, Overrun, Params, QueuePair, Reason, Remote, Reply, SendFlags, SendOp, SendRequest,
    Sge, State, Status, Time,
};
use rfx_wire::{Features, Packet, Qpn};

use crate::Input;

/// One short of the wrap.
const EPOCH: u32 = u32::MAX - 1;
const MAX_MESSAGES: usize = 64;

bitflags::bitflags! {
    /// What an input has reached.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Depth: u8 {
        const COMMITTED = 1;
        const REJECTED_WITH_REASON = 2;
        const SURVIVED_A_REJECT = 4;
        const NOT_HELD = 8;
        const NO_REFLECTION = 16;
        const TIMED_OUT = 32;
        const FORGED = 64;
        const REPLIED = 128;
    }
}

pub fn run(input: &[u8]) -> Depth {
    let mut input = Input::new(input);
    let mut world = World::new(&mut input);
    while !input.is_empty() {
        world.step(&mut input);
        world.transmit();
    }
    world.come_to_rest();
    world.depth
}

#[derive(Debug, Default, Clone, Copy)]
struct Message {
    is_read: bool,
    required: bool,
    /// Its number at the responder, if it was held.
    seq: Option<u64>,
    seen: bool,
    refused: bool,
    keeps_reply: bool,
    /// It was committed with a reply.
    replied: bool,
    /// The responder knew by then that its peer reflects.
    agreed: bool,
}

/// End 0 sends, and end 1 decides. A message's address is its index.
struct World {
    ends: [(QueuePair, Device); 2],
    /// The packets on their way to each end.
    network: [VecDeque<Vec<u8>>; 2],
    now: Time,
    messages: Vec<Message>,
    completed: usize,
    /// Those whose completions have yet to be judged.
    replies: VecDeque<Reply>,
    undecided: VecDeque<usize>,
    depth: Depth,
}

impl World {
    fn new(input: &mut Input) -> Self {
        let ends = [(); 2].map(|()| {
            let sends = MAX_MESSAGES as u32;
            let capacity =
                Capacity { sends, receives: 1, send_sges: 1, receive_sges: 1, inline_bytes: 0 };
            let (mut qp, mut device) = (QueuePair::new(capacity), Device::default());
            let features = Features::REFLECTION;
            let features = input.pick([features, features, Features::all(), Features::empty()]);
            qp.offer(Offer {
                qpn: Qpn::default(),
                features,
                max_frame: 1514,
                epoch: EPOCH,
                presence_port: 0,
            });
            let (access, retry_cnt) = (Access::all(), input.pick([7, 7, 1, 0]));
            qp.params =
                Params { access, max_dest_rd_atomic: 4, timeout: 14, retry_cnt, ..qp.params };
            for state in [State::Init, State::Rtr, State::Rts] {
                qp.enter(&mut device, state);
            }
            (qp, device)
        });
        let (network, messages, replies, undecided) = Default::default();
        let (now, depth) = (Time(0), Depth::empty());
        let mut world =
            Self { ends, network, now, messages, completed: 0, replies, undecided, depth };
        (0..2).for_each(|end| world.configure(end, input));
        world
    }

    fn configure(&mut self, end: usize, input: &mut Input) {
        let mut settings = CommitSettings::default();
        settings.mode = [CommitMode::Off, CommitMode::Explicit][usize::from(input.byte() < 224)];
        settings.keep_alive = input.flag().then_some(Duration::from_secs(1));
        (settings.require_commit, settings.stage_times) = (input.byte() < 64, input.flag());
        let switches = input.byte();
        (settings.lone_rejects, settings.replies) = (switches < 192, switches % 4 != 3);
        let (qp, device) = &mut self.ends[end];
        // It is refused while a message is undecided.
        let _ = qp.set_commit_settings(self.now, device, settings);
    }

    fn step(&mut self, input: &mut Input) {
        let (action, end) = (input.byte(), usize::from(input.flag()));
        match action {
            0..48 => self.post(input),
            48..128 => (0..=action % 8).for_each(|_| self.deliver(end)),
            128..152 => drop(self.network[end].pop_front()),
            152..160 => self.network[end].extend(self.network[end].front().cloned()),
            160..168 => self.network[end].make_contiguous().reverse(),
            168..216 => {
                let verdict = input.byte();
                self.decide(verdict < 160, verdict % 4 != 3);
            }
            216..248 => self.wake(self.now + Duration::from_millis(1 << (input.byte() % 8))),
            248..254 => self.configure(end, input),
            254.. => {
                let mut buffer = [0; 512];
                let len = forge::forge(input, self.ends[1].0.psns().1, &mut buffer);
                self.network[end].push_front(buffer[..len].into());
                self.depth |= Depth::FORGED;
            }
        }
    }

    fn post(&mut self, input: &mut Input) {
        let (id, is_read) = (self.messages.len(), input.byte() >= 224);
        let at = Remote { addr: id as u64, key: 1 };
        let op = if is_read {
            SendOp::Read { from: at }
        } else {
            SendOp::Write { to: at, immediate: None }
        };
        let buffer = Sge { addr: 0, len: input.pick([1, 1, 600]), key: 1 };
        let data = Data::Registered([buffer].into_iter().collect());
        let (qp, device) = &mut self.ends[0];
        if id < MAX_MESSAGES {
            let request = SendRequest { id: id as u64, op, flags: SendFlags::SIGNALED, data };
            qp.post_send(device, request).expect("there is room");
            let required = qp.commit_settings().require_commit && !is_read;
            let keeps_reply = qp.commit_settings().replies;
            self.messages.push(Message { is_read, required, keeps_reply, ..Message::default() });
        }
    }

    fn deliver(&mut self, end: usize) {
        let Some(bytes) = self.network[end].pop_front() else { return };
        let (qp, device) = &mut self.ends[end];
        if let Ok(packet) = Packet::parse(&bytes) {
            packet.with_view(|packet| qp.receive(self.now, device, packet));
        }
        self.audit();
    }

    fn decide(&mut self, commit: bool, with_reply: bool) {
        self.audit();
        let Some(index) = self.undecided.pop_front() else { return };
        let (message, (qp, device)) = (&mut self.messages[index], &mut self.ends[1]);
        let seq = message.seq.expect("it is held");
        message.seen = qp.hand_over_arrival(self.now, device, seq);
        message.agreed = qp.peer_commit_mode().is_some();
        if commit && with_reply {
            message.replied = qp.commit_with_reply(self.now, device, seq, &reply_to(index)).is_ok();
        } else if commit {
            let _ = qp.commit(self.now, device, seq);
        } else {
            message.refused = qp.reject(self.now, device, seq, reason_for(index)).is_ok();
        }
    }

    fn wake(&mut self, now: Time) {
        self.now = now;
        for (qp, device) in &mut self.ends {
            qp.on_timeout(now, device);
        }
    }

    fn transmit(&mut self) {
        let mut buffer = [0; 2048];
        for (end, (qp, device)) in self.ends.iter_mut().enumerate() {
            let packets = std::iter::from_fn(|| {
                qp.transmit(self.now, device, &mut buffer).map(|len| buffer[..len].to_vec())
            });
            let before = self.network[1 - end].len();
            self.network[1 - end].extend(packets.take(2000));
            assert!(self.network[1 - end].len() - before < 2000, "end {end} transmits for ever");
        }
        self.audit();
    }

    fn audit(&mut self) {
        let forged = self.depth.contains(Depth::FORGED);
        self.ends.iter().for_each(|(qp, _)| crate::query_everything(qp));
        while let Some(Arrival { seq, written, .. }) = self.ends[1].1.arrivals.pop_front() {
            let index = written.map_or(0, |to| to.addr as usize);
            let Some(message) = self.messages.get_mut(index) else { continue };
            assert!(message.seq.replace(seq).is_none() || forged, "message {index} arrived twice");
            self.undecided.push_back(index);
        }
        while let Some(done) = self.ends[0].1.completions.pop_front() {
            assert_eq!(done.id, self.completed as u64, "{done:?} is out of order");
            self.completed += 1;
            self.replies.extend(std::iter::from_fn(|| self.ends[0].0.take_reply()));
            let reply = self.replies.pop_front_if(|reply| reply.id == done.id);
            if !forged {
                self.judge(&done);
                self.judge_reply(&done, reply);
            }
        }
    }

    fn judge(&mut self, done: &Completion) {
        let index = done.id as usize;
        let message = self.messages[index];
        let committed = message.seq.is_some_and(|seq| self.ends[1].0.is_committed(seq));
        let is_true = match done.status {
            Status::Success if message.required || message.seq.is_some() => committed,
            Status::RemoteOperation => !message.is_read && (message.refused || !message.seen),
            _ => true,
        };
        assert!(is_true, "{done:?} is false of {message:?}");
        self.depth |= match (done.status, Reason::from_code(done.reason)) {
            (Status::Success, _) if self.messages[..index].iter().any(|it| it.refused) => {
                Depth::SURVIVED_A_REJECT
            }
            (Status::Success, _) if committed => Depth::COMMITTED,
            (Status::RetryExceeded, _) => Depth::TIMED_OUT,
            (_, Some(Reason::NotHeld)) => Depth::NOT_HELD,
            (_, Some(Reason::NoReflection)) => Depth::NO_REFLECTION,
            (_, Some(reason @ Reason::Rejected(_))) => {
                assert_eq!(reason, reason_for(index));
                Depth::REJECTED_WITH_REASON
            }
            _ => Depth::empty(),
        };
    }

    fn judge_reply(&mut self, done: &Completion, reply: Option<Reply>) {
        let index = done.id as usize;
        let message = self.messages[index];
        let is_due = done.status == Status::Success && message.replied && message.keeps_reply;
        match reply {
            Some(reply) => {
                assert!(
                    is_due && reply.bytes == reply_to(index),
                    "{reply:?} is false of {message:?}"
                );
                self.depth |= Depth::REPLIED;
            }
            None => assert!(!(is_due && message.agreed), "{message:?} has lost its reply"),
        }
    }

    fn come_to_rest(&mut self) {
        for _ in 0..20_000 {
            self.transmit();
            let deadline = self.ends.iter().filter_map(|(qp, _)| qp.deadline()).min();
            if let Some(end) = (0..2).max_by_key(|&end| self.network[end].len())
                && !self.network[end].is_empty()
            {
                (0..self.network[end].len()).for_each(|_| self.deliver(end));
            } else if !self.undecided.is_empty() {
                self.decide(true, true);
            } else if let Some(deadline) = deadline {
                self.wake(deadline.max(self.now));
            } else {
                return assert_eq!(self.completed, self.messages.len(), "work waits with no timer");
            }
        }
        panic!("the ends never fall quiet");
    }
}

/// From 1 byte to the longest.
fn reply_to(index: usize) -> Vec<u8> {
    vec![index as u8; 1 + (index * 37 + 127) % rfx_transport::limits::MAX_REPLY]
}

fn reason_for(index: usize) -> Reason {
    Reason::Rejected(100 + index as u32)
}

/// Any memory will do.
#[derive(Default)]
struct Device {
    completions: VecDeque<Completion>,
    arrivals: VecDeque<Arrival>,
}

impl Host for Device {
    fn check(&mut self, _: u32, _: u64, _: u32, _: Access) -> Result<(), Fault> {
        Ok(())
    }

    fn read(&mut self, _: u32, _: u64, _: &mut [u8], _: Access) -> Result<(), Fault> {
        Ok(())
    }

    fn write(&mut self, _: u32, _: u64, _: &[u8], _: Access) -> Result<(), Fault> {
        Ok(())
    }

    fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
        Ok(0)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.completions.push_back(completion);
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.arrivals.push_back(arrival);
    }

    fn raise(&mut self, _: Event) {}
}
