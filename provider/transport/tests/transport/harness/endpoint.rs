//! A queue pair with its host and its clock.

use rfx_transport::{
    Access, Atomic, Capacity, CommitSettings, Completion, Data, Offer, Params, Paths, PostError,
    QueuePair, Reason, ReceiveRequest, Remote, SendFlags, SendOp, SendRequest, Sge, State, Status,
    Time, VerdictError,
};
use rfx_wire::delivery::End;
use rfx_wire::{Features, Mtu, Psn, Qpn, RnrTimer};

use super::{Device, KEY};

/// Every connection starts here, so every test with three packets crosses the PSN wrap.
pub const START: Psn = Psn::new(0xff_fffe);
pub const MTU: u32 = 256;
/// What each end says that its link takes.
const MAX_FRAME: usize = 1514;
/// What [`Endpoint::reject`] gives.
pub const REASON: u32 = 0xbad;

const CAPACITY: Capacity =
    Capacity { sends: 512, receives: 512, send_sges: 4, receive_sges: 4, inline_bytes: 512 };

/// What most programs set: a timeout of 67 ms, and an RNR wait of 0.64 ms.
pub fn params() -> Params {
    Params {
        mtu: Mtu::B256,
        access: Access::all(),
        rq_psn: START,
        sq_psn: START,
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        min_rnr_timer: RnrTimer::new(12),
        timeout: 14,
        retry_cnt: 6,
        rnr_retry: 7,
        ..Params::default()
    }
}

pub fn sge(addr: u64, len: u32) -> Sge {
    Sge { addr, len, key: KEY }
}

pub fn remote(addr: u64) -> Remote {
    Remote { addr, key: KEY }
}

#[derive(Debug)]
pub struct Endpoint {
    pub qp: QueuePair,
    pub paths: Paths,
    pub device: Device,
    /// What it gives as its end of a path.
    pub end: Option<End>,
    pub now: Time,
}

impl Endpoint {
    /// In the reset state.
    pub fn new(memory: Vec<u8>) -> Self {
        let mut device = Device::default();
        device.memory = memory;
        Self {
            qp: QueuePair::new(CAPACITY),
            paths: Paths::default(),
            device,
            end: None,
            now: Time(0),
        }
    }

    /// Has it negotiate. Both ends of a harness have queue pair number 0.
    pub fn offer(&mut self, features: Features, epoch: u32) {
        self.offer_as(Qpn::default(), features, epoch);
    }

    pub fn offer_as(&mut self, qpn: Qpn, features: Features, epoch: u32) {
        self.offer_all(Offer {
            qpn,
            features,
            max_frame: MAX_FRAME as u32,
            epoch,
            presence_port: 0,
        });
    }

    pub fn offer_all(&mut self, offer: Offer) {
        self.end = Some(End { qpn: Qpn::new(0x7000), id: offer.epoch | 1, offload_port: 0 });
        self.qp.offer(offer);
    }

    pub fn connect(&mut self, params: Params) {
        self.qp.params = params;
        self.qp.set_path_end(self.end);
        for state in [State::Init, State::Rtr, State::Rts] {
            self.enter(state);
        }
    }

    pub fn enter(&mut self, state: State) {
        self.qp.enter(&mut self.device, state);
        self.paths.update(&mut self.qp);
    }

    /// Makes the calls that a device or a monitor can make at any time, even after a failure.
    pub fn query_everything(&self) {
        let Self { qp, paths, .. } = self;
        std::hint::black_box((
            qp.would_gather(),
            paths.gauges(qp),
            qp.psns(),
            qp.awaiting_verdict(),
        ));
    }

    pub fn hang_up(&mut self) {
        self.qp.hang_up(&mut self.device);
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut CommitSettings)) {
        let mut settings = self.qp.commit_settings();
        change(&mut settings);
        self.qp.set_commit_settings(self.now, &mut self.device, settings).unwrap();
    }

    pub fn try_post(&mut self, op: SendOp, flags: SendFlags, data: Data) -> Result<(), PostError> {
        self.qp.post_send(&mut self.device, SendRequest { id: 0, op, flags, data })
    }

    pub fn post(&mut self, op: SendOp, buffers: &[Sge]) {
        let data = Data::Registered(buffers.iter().copied().collect());
        self.try_post(op, SendFlags::SIGNALED, data).unwrap();
    }

    /// SENDs the start of this side's memory.
    pub fn send(&mut self, len: u32) {
        self.post(SendOp::Send { immediate: None }, &[sge(0, len)]);
    }

    /// WRITEs to the same address on the other side.
    pub fn write(&mut self, addr: u64, len: u32) {
        self.post(SendOp::Write { to: remote(addr), immediate: None }, &[sge(addr, len)]);
    }

    /// READs from the same address on the other side.
    pub fn read(&mut self, addr: u64, len: u32) {
        self.post(SendOp::Read { from: remote(addr) }, &[sge(addr, len)]);
    }

    /// Adds to the word at `addr` on the other side, and puts the original at `addr` on this one.
    pub fn fetch_add(&mut self, addr: u64, add: u64) {
        self.post(SendOp::Atomic { at: remote(addr), op: Atomic::FetchAdd(add) }, &[sge(addr, 8)]);
    }

    pub fn try_post_receive(&mut self, id: u64, buffers: &[Sge]) -> Result<(), PostError> {
        let request = ReceiveRequest { id, buffers: buffers.iter().copied().collect() };
        self.qp.post_receive(self.now, &mut self.device, request)
    }

    /// Posts `count` receives for the start of this side's memory.
    pub fn expect(&mut self, count: u64, len: u32) {
        (0..count).for_each(|id| self.try_post_receive(id, &[sge(0, len)]).unwrap());
    }

    /// How the sends ended that completed since the last call.
    pub fn sent(&mut self) -> Vec<Status> {
        self.device.sends.drain(..).map(|completion| completion.status).collect()
    }

    /// Polls every receive, and returns how each ended.
    pub fn received(&mut self) -> Vec<Status> {
        std::iter::from_fn(|| self.poll_receive()).map(|completion| completion.status).collect()
    }

    /// As `ibv_poll_cq` on the receive queue.
    pub fn poll_receive(&mut self) -> Option<Completion> {
        let completion = self.device.receives.pop_front()?;
        let hand_over = |seq| self.qp.hand_over_receive(self.now, &mut self.device, seq);
        Some(if completion.held.is_none_or(hand_over) { completion } else { completion.flushed() })
    }

    /// As `rfxdv_poll_arrivals`.
    pub fn poll_arrival(&mut self) -> Option<rfx_transport::Arrival> {
        loop {
            let arrival = self.device.arrivals.pop_front()?;
            if self.qp.hand_over_arrival(self.now, &mut self.device, arrival.seq) {
                return Some(arrival);
            }
        }
    }

    pub fn commit(&mut self, seq: u64) -> Result<(), VerdictError> {
        self.qp.commit(self.now, &mut self.device, seq)
    }

    pub fn commit_one(&mut self, seq: u64) -> Result<(), VerdictError> {
        self.qp.commit_one(self.now, &mut self.device, seq)
    }

    pub fn commit_with(&mut self, seq: u64, reply: &[u8]) -> Result<(), VerdictError> {
        self.qp.commit_with_reply(self.now, &mut self.device, seq, reply)
    }

    pub fn reject(&mut self, seq: u64) -> Result<(), VerdictError> {
        self.qp.reject(self.now, &mut self.device, seq, Reason::Rejected(REASON))
    }

    pub fn abandon(&mut self, seq: u64) -> Result<(), VerdictError> {
        self.qp.abandon(self.now, &mut self.device, seq)
    }
}
