//! The program's steps: verbs calls and verdicts.

use rfx_transport::{
    Access, Atomic, CommitMode, CommitSettings, Data, Reason, ReceiveRequest, Remote, SendFlags,
    SendOp, SendRequest, Sge, State,
};

use super::device::Device;
use super::input::{Buffers, Disturbance, Local, Setup, Verb, Which};
use super::outbound::Outbound;
use super::{Depth, World};

impl World {
    pub(super) fn connect(&mut self, setup: Setup) {
        self.qp.params = setup.params();
        self.configure(setup.settings.into());
        for _ in 0..setup.transitions() {
            self.advance();
        }
        for _ in 0..setup.receives % 16 {
            self.post_receive(Buffers::Ample);
        }
    }

    pub(super) fn disturb(&mut self, disturbance: Disturbance) {
        match disturbance {
            Disturbance::Advance => self.advance(),
            Disturbance::Drain if self.qp.state() == State::Rts => self.enter(State::Sqd),
            Disturbance::Drain => {}
            Disturbance::Fail => self.enter(State::Error),
            Disturbance::Reconnect(setup) => {
                self.hang_up();
                self.connect(setup);
            }
            Disturbance::Deny(bits) => {
                self.qp.params.access = !Access::from_bits_truncate(bits.into());
            }
            Disturbance::Deregister(region) => self.device.deregister(region),
            Disturbance::Register(region) => self.device.register(region),
            Disturbance::Overrun(room) => self.device.room = Some(room % 4),
        }
    }

    /// Ends the connection as destroying or resetting does.
    pub(super) fn hang_up(&mut self) {
        self.call(|qp, _, device| qp.hang_up(device));
        self.outbound = Outbound::default();
        self.inbound.forget_receives();
        self.transmit(None);
        self.inbound = self.inbound.renewed();
        self.device.room = None;
        self.enter(State::Reset);
    }

    fn advance(&mut self) {
        match self.qp.state() {
            State::Reset => self.enter(State::Init),
            State::Init => {
                self.inbound.start(self.qp.params.rq_psn);
                self.enter(State::Rtr);
            }
            State::Rtr => {
                self.outbound.start(self.qp.params.sq_psn);
                self.enter(State::Rts);
            }
            State::Rts | State::Sqd => self.enter(State::Rts),
            _ => {}
        }
    }

    fn enter(&mut self, state: State) {
        self.call(|qp, _, device| qp.enter(device, state));
        self.audit();
    }

    pub(super) fn configure(&mut self, settings: CommitSettings) {
        // With no request left waiting its turn, each one runs in the mode that it came in.
        if settings.mode != self.qp.commit_settings().mode {
            self.transmit(None);
            // Requests may still wait behind a paced READ response.
            if self.qp.is_held_by_pacer() {
                return;
            }
        }
        // The call itself may fill the new window from the backlog.
        let widest = self.widest_window;
        self.widest_window = widest.max(settings.window as usize);
        if self.call(|qp, now, device| qp.set_commit_settings(now, device, settings)).is_err() {
            self.widest_window = widest;
        }
        self.audit();
    }

    /// The length of a request, and the remote memory that it names.
    pub(super) fn target(&self, verb: Verb) -> Sge {
        let mtu = self.qp.params.mtu;
        match verb {
            Verb::Send { len, .. } => self.device.range(Device::AMPLE, len.bytes(mtu)),
            Verb::Write { len, to: spot, .. } | Verb::Read { len, from: spot } => {
                self.device.range(spot, len.bytes(mtu))
            }
            Verb::Atomic { at, .. } => self.device.range(at, 8),
        }
    }

    pub(super) fn post_send(&mut self, verb: Verb, local: Local, flags: u8) {
        let Sge { key, addr, len } = self.target(verb);
        let remote = Remote { addr, key };
        let op = match verb {
            Verb::Send { immediate, .. } => SendOp::Send { immediate: immediate.then_some(1) },
            Verb::Write { immediate, .. } => {
                SendOp::Write { to: remote, immediate: immediate.then_some(1) }
            }
            Verb::Read { .. } => SendOp::Read { from: remote },
            Verb::Atomic { swap: true, .. } => {
                SendOp::Atomic { at: remote, op: Atomic::CompareSwap { compare: 0, swap: 1 } }
            }
            Verb::Atomic { .. } => SendOp::Atomic { at: remote, op: Atomic::FetchAdd(1) },
        };
        let list = |parts: &[_]| {
            let sges = parts.iter().map(|&(spot, len)| self.device.range(spot, len));
            (Data::Registered(sges.collect()), len)
        };
        let (data, len) = match local {
            Local::Whole(spot) => list(&[(spot, len)]),
            Local::Halves(first, second) => list(&[(first, len / 2), (second, len - len / 2)]),
            Local::Inline => {
                let len = len.min(self.qp.capacity().inline_bytes + 1);
                (Data::Inline(vec![0; len as usize].into()), len)
            }
        };
        let flags = SendFlags::from_bits_truncate(flags) ^ SendFlags::SIGNALED;
        let request = SendRequest { id: self.next_id(), op, flags, data };
        if self.call(|qp, _, device| qp.post_send(device, request.clone())).is_ok() {
            self.outbound.post(request, len, self.qp.params.mtu);
        }
        self.audit();
    }

    pub(super) fn post_receive(&mut self, buffers: Buffers) {
        let sges: Vec<_> = match buffers {
            Buffers::Ample => vec![self.device.range(Device::AMPLE, u32::MAX)],
            Buffers::List(list) => (list.into_iter().flatten())
                .map(|(spot, len)| self.device.range(spot, len.bytes(self.qp.params.mtu)))
                .collect(),
        };
        let id = self.next_id();
        let request = || ReceiveRequest { id, buffers: sges.iter().copied().collect() };
        if self.call(|qp, now, device| qp.post_receive(now, device, request())).is_ok() {
            self.inbound.post(id, sges);
        }
        self.audit();
    }

    pub(super) fn poll_completion(&mut self) {
        let Some(seq) = self.held_receives.pop_front() else { return };
        let polled_mode = self.qp.commit_settings().mode == CommitMode::Polled;
        if self.call(|qp, now, device| qp.hand_over_receive(now, device, seq)) {
            self.inbound.on_handed_over(seq, false);
            if polled_mode {
                assert!(self.inbound.commit(seq), "void message {seq} was handed over");
                self.depth |= Depth::COMMITTED_BY_POLLING;
            }
        }
        self.audit();
    }

    pub(super) fn poll_arrival(&mut self) {
        let Some(seq) = self.arrivals.pop_front() else { return };
        if self.call(|qp, now, device| qp.hand_over_arrival(now, device, seq)) {
            self.inbound.on_handed_over(seq, true);
            self.newest_polled = seq;
        }
        self.audit();
    }

    pub(super) fn commit(&mut self, which: Which) {
        let seq = self.choose(which);
        let allowed = self.inbound.may_commit(seq);
        let alive = self.qp.state() != State::Error;
        let result = self.call(|qp, now, device| qp.commit(now, device, seq));
        // A commit that an abandoned message stops still covers those before that one.
        let done =
            allowed && if alive { self.inbound.commit(seq) } else { !self.inbound.holds(seq) };
        assert!(done || result.is_err(), "message {seq} could not be committed, but was");
        self.audit();
    }

    pub(super) fn refuse(&mut self, which: Which, drops: bool) {
        let seq = self.choose(which);
        let result = self.call(|qp, now, device| {
            if drops {
                qp.abandon(now, device, seq)
            } else {
                qp.reject(now, device, seq, Reason::Rejected(1))
            }
        });
        if result.is_ok() {
            self.inbound.refuse(seq, drops);
        }
        self.audit();
    }

    fn choose(&mut self, which: Which) -> u64 {
        if matches!(which, Which::Oldest) && self.inbound.oldest_seq() > Some(self.newest_polled) {
            self.poll_arrival();
        }
        let oldest = self.inbound.oldest_seq().unwrap_or(self.newest_polled);
        match which {
            Which::Oldest => oldest,
            Which::NewestPolled => self.newest_polled,
            Which::AfterOldest(n) => oldest.wrapping_add_signed((n % 4).into()),
            Which::Any(seq) => seq,
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
