//! A live queue pair between a peer that sends anything and a program that calls anything.
//!
//! After every call, what the queue pair did is held against the rules in `inbound` and
//! `outbound`. Set `RFX_FUZZ_TRACE` to see an input's steps and their effects.

mod depth;
mod device;
mod inbound;
mod input;
mod mutate;
mod outbound;
mod peer;
mod place;
mod program;

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Unstructured;
use rfx_transport::limits::MAX_BACKLOG;
use rfx_transport::{Access, Capacity, CommitSettings, Pending, QueuePair, State, Status, Time};
use rfx_wire::{Headers, Operation, Packet};

pub use self::depth::Depth;
use self::device::{Call, Device, Touch};
use self::inbound::Inbound;
use self::input::{Action, Disturbance, Step, Wait};
pub use self::mutate::mutate;
use self::outbound::Outbound;

const CAPACITY: Capacity =
    Capacity { sends: 40, receives: 40, send_sges: 2, receive_sges: 3, inline_bytes: 300 };

/// An input ends after about this many packets and repeated calls, to keep it quick.
const BUDGET: usize = 1500;

/// More than a queue pair can owe: a full backlog of the longest READs, twice over.
const ENDLESS: usize = 2 * MAX_BACKLOG * 64;

pub fn run(input: &[u8]) -> Depth {
    let mut input = Unstructured::new(input);
    let mut world = World::new();
    let Ok(setup) = input.arbitrary() else { return Depth::empty() };
    trace("setup", &setup);
    world.connect(setup);
    let mut steps_in_error = 0;
    while !input.is_empty() && world.budget > 0 {
        let Ok(step) = input.arbitrary::<Step>() else { break };
        trace("step", &step);
        world.act(step.action);
        // Or the rest of the input would be spent on a dead connection.
        steps_in_error = if world.qp.state() == State::Error { steps_in_error + 1 } else { 0 };
        if step.hangs_up() || steps_in_error > 4 {
            world.disturb(Disturbance::Reconnect(setup));
        }
        world.transmit(step.transmit_limit());
    }
    world.hang_up();
    world.depth
}

struct World {
    qp: QueuePair,
    device: Device,
    now: Time,
    inbound: Inbound,
    outbound: Outbound,
    depth: Depth,
    budget: usize,
    frame: Vec<u8>,
    /// The well-formed requests of the peer, each with its payload length.
    script: Vec<(Headers, u32)>,

    /// The messages that the program has yet to poll, as receive completions and as arrivals.
    held_receives: VecDeque<u64>,
    arrivals: VecDeque<u64>,
    newest_polled: u64,
    last_id: u64,

    /// The bytes that the queue pair has allocated, and what their bound depends on.
    heap: i64,
    longest_payload: usize,
    widest_window: usize,
}

impl World {
    fn new() -> Self {
        Self {
            qp: QueuePair::new(CAPACITY),
            device: Device::new(),
            now: Time(0),
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            depth: Depth::empty(),
            budget: BUDGET,
            frame: vec![0; peer::FRAME_LEN],
            script: Vec::new(),
            held_receives: VecDeque::new(),
            arrivals: VecDeque::new(),
            newest_polled: 0,
            last_id: 0,
            heap: 0,
            longest_payload: 0,
            widest_window: CommitSettings::default().window as usize,
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Request { verb, times, lose } => self.request(verb, times.get(), lose),
            Action::Resend { back, packets } => self.resend(back, packets.get()),
            Action::Answer(packets) => self.answer(packets.get()),
            Action::Acknowledge { psn, syndrome } => self.acknowledge(psn, syndrome),
            Action::Stray(stray) => self.stray(stray),
            Action::PostSend { verb, local, flags, times } => {
                self.repeat(times.get().min(50), |world| world.post_send(verb, local, flags));
            }
            Action::PostReceive { buffers, times } => {
                self.repeat(times.get().min(50), |world| world.post_receive(buffers));
            }
            Action::PollCompletions(n) => self.repeat(n.get(), Self::poll_completion),
            Action::PollArrivals(n) => self.repeat(n.get(), Self::poll_arrival),
            Action::Commit(which) => self.commit(which),
            Action::Reject(which) => self.refuse(which, false),
            Action::Abandon(which) => self.refuse(which, true),
            Action::Wait(Wait::Deadlines(n)) => self.repeat(n.get(), Self::wait_for_deadline),
            Action::Wait(Wait::Jump(n)) => {
                self.wake(self.now + Duration::from_nanos(1 << (n % 48)))
            }
            Action::Configure(settings) => self.configure(settings.into()),
            Action::Disturb(disturbance) => self.disturb(disturbance),
        }
    }

    fn repeat(&mut self, times: usize, mut action: impl FnMut(&mut Self)) {
        for _ in 0..times.min(self.budget) {
            action(self);
        }
        self.budget = self.budget.saturating_sub(times);
    }

    fn wait_for_deadline(&mut self) {
        // The end of time stands for "never".
        if let Some(deadline) = self.qp.deadline().filter(|&deadline| deadline < Time(u64::MAX)) {
            self.wake(deadline.max(self.now));
            self.transmit(None);
        }
    }

    fn wake(&mut self, now: Time) {
        self.now = now;
        self.call(|qp, now, device| qp.on_timeout(now, device));
        self.audit();
        assert!(self.qp.deadline().is_none_or(|next| next > now), "a timer fires for ever");
    }

    /// Takes up to `limit` packets from the queue pair, or all that it has.
    fn transmit(&mut self, limit: Option<usize>) {
        let mut frame = std::mem::take(&mut self.frame);
        let buffer = &mut frame[..self.qp.params.mtu.bytes() as usize + Headers::MAX_RC_LEN];
        for count in 0..limit.unwrap_or(usize::MAX) {
            assert!(count < ENDLESS, "the queue pair transmits for ever");
            let idle = self.qp.pending() == Pending::Nothing;
            let len = self.call(|qp, now, device| qp.transmit(now, device, buffer));
            if let Some(len) = len {
                assert!(!idle, "a packet was due while none was pending");
                self.judge(&Packet::parse(&buffer[..len]).expect("a packet does not parse"));
            }
            self.audit();
            if len.is_none() {
                self.audit_idle();
                break;
            }
        }
        self.frame = frame;
    }

    fn judge(&mut self, Packet { headers, payload }: &Packet) {
        trace("    sent", headers);
        self.budget = self.budget.saturating_sub(1);
        let params = self.qp.params;
        assert_eq!(headers.bth.dest_qp, params.dest_qp);
        assert!(payload.len() <= params.mtu.bytes() as usize);
        if headers.bth.opcode.operation().is_some_and(Operation::is_response) {
            self.depth |= Depth::of_response(headers, self.inbound.oldest_seq().is_some());
            self.inbound.on_response(headers);
        } else {
            self.outbound.on_request(headers, params.mtu);
        }
    }

    /// Calls the queue pair, and watches what it allocates. An [`Self::audit`] must follow.
    fn call<T>(&mut self, call: impl FnOnce(&mut QueuePair, Time, &mut Device) -> T) -> T {
        let failed = self.qp.state() == State::Error;
        let mut result = None;
        let allocated = allocation_counter::measure(|| {
            result = Some(call(&mut self.qp, self.now, &mut self.device));
        });
        let peak = self.heap + allocated.bytes_max as i64;
        assert!(peak <= self.heap_limit() as i64, "the queue pair holds {peak} bytes");
        self.heap += allocated.bytes_current;

        let writes = |call: &Call| matches!(call, Call::Touch(Touch { writes: true, .. }));
        assert!(!(failed && self.device.log.iter().any(writes)), "a failed queue pair wrote");
        result.expect("the call was made")
    }

    /// Each size per entry leaves room for a queue that has just doubled.
    fn heap_limit(&self) -> usize {
        let work = (CAPACITY.sends + CAPACITY.receives) as usize * 512;
        (16 << 10) + work + MAX_BACKLOG * (256 + self.longest_payload) + self.widest_window * 128
    }

    /// Checks what the last call did to the device.
    fn audit(&mut self) {
        let window = self.qp.commit_settings().window;
        let mut log = std::mem::take(&mut self.device.log);
        for call in log.drain(..) {
            trace("    call", &call);
            self.depth |= Depth::of_call(&call);
            match call {
                Call::Touch(touch) => self.audit_touch(&touch),
                Call::Complete { completion, .. } if !completion.is_receive => {
                    self.outbound.on_completion(&completion);
                }
                // Its receive stays posted, and is flushed.
                Call::Complete { completion, lost: true }
                    if completion.status == Status::Success => {}
                Call::Complete { completion, .. } => {
                    self.inbound.on_completion(&completion);
                    if let Some(seq) = completion.held {
                        self.inbound.on_announced(seq, window);
                        self.held_receives.push_back(seq);
                    }
                }
                Call::Arrive(arrival) => {
                    self.inbound.on_announced(arrival.seq, window);
                    self.arrivals.push_back(arrival.seq);
                }
                Call::Raise(_) | Call::Count(_) => {}
            }
        }
        self.device.log = log;
        crate::query_everything(&self.qp);
        self.inbound.follow(self.qp.psns().1, self.qp.params.access);
        if self.qp.state() == State::Error {
            let outstanding = self.outbound.owes_completion() || self.inbound.has_receives();
            assert!(!outstanding, "a failed queue pair left work unflushed");
        }
    }

    /// With nothing to send, the queue pair must be neither spinning nor stuck.
    fn audit_idle(&self) {
        assert_eq!(self.qp.pending(), Pending::Nothing, "what was pending never came");
        // An ACK may not overtake a paced READ response. It is due when the pacer opens.
        if !(self.qp.is_held_by_pacer() && self.qp.deadline().is_some()) {
            self.inbound.on_idle();
        }
        let times_out = self.qp.state() == State::Rts && self.qp.params.timeout != 0;
        if self.qp.undecided() > 0 || times_out && self.outbound.owes_completion() {
            assert!(self.qp.deadline().is_some(), "work waits with no timer running");
        }
    }

    /// The device has checked the key and range, but only for the right that it was asked to.
    fn audit_touch(&mut self, touch: &Touch) {
        const LOCAL_READ: Access = Access::empty();
        match (touch.writes, touch.access) {
            (false, LOCAL_READ) => assert!(self.outbound.allows(touch), "stray {touch:?}"),
            (false, Access::REMOTE_READ) => self.inbound.on_remote_read(touch),
            (true, Access::LOCAL_WRITE) => {
                let posted = self.inbound.is_receive_buffer(touch) || self.outbound.allows(touch);
                assert!(posted, "stray {touch:?}");
            }
            (true, Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) => {
                self.inbound.on_remote_write(touch, &self.qp.params);
            }
            _ => panic!("{touch:?} was checked for the wrong right"),
        }
    }
}

fn trace(label: &str, what: &impl Debug) {
    static ON: LazyLock<bool> = LazyLock::new(|| std::env::var_os("RFX_FUZZ_TRACE").is_some());
    if *ON {
        eprintln!("{label} {what:?}");
    }
}
