//! Queue pairs that go to one peer, run as a device's worker runs them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rfx_transport::{
    Access, Arrival, Atomic, Capacity, Completion, Counter, Data, Event, Fault, Host, Offer,
    Overrun, Params, PathHost, PathId, Paths, Pending, QueuePair, Remote, SendFlags, SendOp,
    SendRequest, Sge, State, Status, Time,
};
use rfx_wire::delivery::{self as wire, Chunk, End, PathFrame};
use rfx_wire::{Envelope, Features, Headers, Hello, Packet, Qpn};

use crate::net::Frame;
use crate::rdma::Rdma;

/// Queue pairs are numbered from here at both ends.
const FIRST_QPN: u32 = 16;
/// What a device with the usual ring gives its only peer.
const CREDIT: u16 = 228;

/// Endless memory that costs nothing. Each word holds its own address.
#[derive(Default)]
struct Memory {
    posted: u64,
    written: u64,
    completions: Vec<Status>,
}

impl Host for Memory {
    fn check(&mut self, _: u32, _: u64, _: u32, _: Access) -> Result<(), Fault> {
        Ok(())
    }

    fn read(&mut self, _: u32, addr: u64, into: &mut [u8], _: Access) -> Result<(), Fault> {
        // Only the words that `write` checks are worth the time.
        for at in (addr.next_multiple_of(256) - addr..into.len() as u64).step_by(256) {
            into[at as usize..][..4].copy_from_slice(&((addr + at) as u32).to_ne_bytes());
        }
        Ok(())
    }

    fn write(&mut self, _: u32, addr: u64, bytes: &[u8], _: Access) -> Result<(), Fault> {
        assert_eq!(addr, self.written);
        for (piece, addr) in bytes.chunks(256).zip((addr..).step_by(256)) {
            assert_eq!(piece[..4], (addr as u32).to_ne_bytes());
        }
        self.written += bytes.len() as u64;
        Ok(())
    }

    fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.completions.push(completion.status);
        Ok(())
    }

    fn arrive(&mut self, _: Arrival) {}

    fn raise(&mut self, event: Event) {
        panic!("a queue pair failed: {event:?}");
    }
}

struct Slot {
    qp: QueuePair,
    memory: Memory,
    timer: Option<Time>,
    is_touched: bool,
}

#[derive(Default)]
struct QueuePairs {
    slots: Vec<Option<Slot>>,
    /// Those that may have something to send.
    touched: VecDeque<usize>,
    timers: BinaryHeap<Reverse<(Time, usize)>>,
    completions: Vec<(usize, Status)>,
}

impl QueuePairs {
    fn with<T>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut QueuePair, &mut Memory) -> T,
    ) -> Option<T> {
        let slot = self.slots.get_mut(index)?.as_mut()?;
        let result = work(&mut slot.qp, &mut slot.memory);
        self.completions.extend(slot.memory.completions.drain(..).map(|status| (index, status)));
        if let Some(at) = slot.qp.deadline().filter(|&at| slot.timer.is_none_or(|set| at < set)) {
            slot.timer = Some(at);
            self.timers.push(Reverse((at, index)));
        }
        if !std::mem::replace(&mut slot.is_touched, true) {
            self.touched.push_back(index);
        }
        Some(result)
    }
}

impl PathHost for QueuePairs {
    type Host<'a> = Memory;

    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut QueuePair, &mut Memory) -> T,
    ) -> Option<T> {
        self.with((qpn.get() - FIRST_QPN) as usize, work)
    }

    fn credit(&mut self) -> u16 {
        CREDIT
    }

    fn count(&mut self, _: Counter) {}
}

pub struct Worker {
    qps: QueuePairs,
    paths: Paths,
    path: Option<PathId>,
    longest: usize,
    cnp: Option<Packet<'static>>,
}

impl Worker {
    /// Side 0 or 1, with `count` queue pairs that have just been connected.
    pub fn new(rdma: Rdma, side: u32, count: usize) -> Self {
        let longest = (rdma.mtu.bytes() as usize + Headers::MAX_LEN).max(1500 - 52);
        let mut qps = QueuePairs::default();
        for index in 0..count {
            let capacity = Capacity {
                sends: rdma.depth,
                receives: 1,
                send_sges: 1,
                receive_sges: 1,
                inline_bytes: 0,
            };
            let (qp, memory) = (QueuePair::new(capacity), Memory::default());
            qps.slots.push(Some(Slot { qp, memory, timer: None, is_touched: false }));
            qps.with(index, |qp, memory| {
                let qpn = Qpn::new(FIRST_QPN + index as u32);
                if rdma.delivery {
                    let max_frame = (longest + Envelope::MAX_OVERHEAD) as u32;
                    let epoch = fastrand::Rng::with_seed((2 * qpn.get() + side).into()).u32(..);
                    qp.offer(Offer {
                        qpn,
                        features: Features::DELIVERY,
                        max_frame,
                        epoch,
                        presence_port: 0,
                    });
                    qp.set_path_end(Some(End { qpn: Qpn::new(2), id: 1 + side, offload_port: 0 }));
                }
                qp.set_congestion_settings(rdma.settings).unwrap();
                qp.params = Params {
                    dest_qp: qpn,
                    mtu: rdma.mtu,
                    access: Access::all(),
                    max_rd_atomic: 4,
                    max_dest_rd_atomic: 4,
                    timeout: rdma.timeout,
                    retry_cnt: 7,
                    ..Params::default()
                };
                for state in [State::Init, State::Rtr, State::Rts] {
                    qp.enter(memory, state);
                }
            });
        }
        Self { qps, paths: Paths::default(), path: None, longest, cnp: None }
    }

    /// Posts a WRITE or READ for the next `len` bytes of a queue pair's memory.
    pub fn post(&mut self, index: usize, reads: bool, len: u32) {
        self.qps.with(index, |qp, memory| {
            let addr = memory.posted;
            memory.posted += u64::from(len);
            let (remote, local) = (Remote { addr, key: 0 }, Sge { addr, len, key: 0 });
            let op = match reads {
                true => SendOp::Read { from: remote },
                false => SendOp::Write { to: remote, immediate: None },
            };
            let data = Data::Registered([local].into_iter().collect());
            qp.post_send(memory, SendRequest { id: 0, op, flags: SendFlags::SIGNALED, data })
                .unwrap();
        });
    }

    pub fn destroy(&mut self, index: usize) {
        if let Some(mut slot) = self.qps.slots[index].take() {
            self.paths.remove(&mut slot.qp);
        }
    }

    /// Each with the index of its queue pair.
    pub fn take_completions(&mut self) -> Vec<(usize, Status)> {
        std::mem::take(&mut self.qps.completions)
    }

    pub fn streams(&self) -> usize {
        self.qps.slots.iter().flatten().filter(|slot| slot.qp.is_streaming()).count()
    }

    pub fn received(&self) -> u64 {
        self.qps.slots.iter().flatten().map(|slot| slot.memory.written).sum()
    }

    pub fn receive(&mut self, now: Time, frame: &Frame) {
        let packet = Packet::parse(&frame.packet).unwrap();
        let opcode = packet.headers.bth.opcode;
        let mut qpn = Some(
            Hello::from_packet(&packet).map_or(packet.headers.bth.dest_qp, |it| it.addressee()),
        );
        if wire::is_frame(opcode) {
            let frame = PathFrame::parse(&frame.packet).unwrap();
            let chunks = Chunk::all(frame.body).flatten().filter(|_| opcode == wire::DATA);
            qpn = chunks.max_by_key(|chunk| chunk.bytes.len()).map(|chunk| chunk.qpn);
            let id = self.paths.find(&frame).expect("a stream starts once the peer has joined");
            self.paths[id].receive(now, &mut self.qps, &frame);
        } else if let Some(qpn) = qpn {
            self.qps.visit(qpn, |qp, memory| {
                packet.with_view(|packet| qp.receive(now, memory, packet));
                self.paths.update(qp);
                self.path = qp.path().or(self.path);
            });
        }
        if let Some(qpn) = qpn.filter(|_| frame.marked) {
            let cnp = self
                .qps
                .visit(qpn, |qp, memory| qp.on_mark(now, memory, packet.headers.bth.opcode));
            self.cnp = cnp.flatten().or(self.cnp);
        }
    }

    pub fn transmit(&mut self, now: Time) -> Option<Frame> {
        let mut packet = vec![0; self.longest];
        let len = (self.cnp.take().map(|cnp| cnp.emit(&mut packet)))
            .or_else(|| self.transmit_bare(now, &mut packet))
            .or_else(|| self.paths.get_mut(self.path?)?.transmit(now, &mut self.qps, &mut packet));
        // The turns may have set timers, or left a queue pair with a bare packet.
        let len = len.or_else(|| self.transmit_bare(now, &mut packet))?;
        packet.truncate(len);
        // Also with `ecn` off: that stands for rxe with a traffic class that invites marks.
        Some(Frame { packet, ecn_capable: true, marked: false })
    }

    fn transmit_bare(&mut self, now: Time, packet: &mut [u8]) -> Option<usize> {
        while let Some(index) = self.qps.touched.pop_front() {
            let len = self.qps.with(index, |qp, memory| {
                self.paths.update(qp);
                let is_due = qp.sends_bare() && qp.pending() != Pending::Nothing;
                let len = is_due.then(|| qp.transmit(now, memory, packet)).flatten();
                self.paths.schedule(now, qp);
                len
            });
            match (len.flatten(), &mut self.qps.slots[index]) {
                (Some(len), _) => {
                    self.qps.touched.push_back(index);
                    return Some(len);
                }
                (None, Some(slot)) => slot.is_touched = false,
                (None, None) => {}
            }
        }
        None
    }

    pub fn deadline(&self) -> Option<Time> {
        let path = self.path.and_then(|id| self.paths.get(id)?.deadline());
        path.into_iter().chain(self.qps.timers.peek().map(|timer| timer.0.0)).min()
    }

    pub fn on_timeout(&mut self, now: Time) {
        if let Some(path) = self.path.and_then(|id| self.paths.get_mut(id)) {
            path.on_timeout(now, &mut self.qps);
        }
        while let Some(&Reverse((at, index))) = self.qps.timers.peek().filter(|it| it.0.0 <= now) {
            self.qps.timers.pop();
            if let Some(slot) = &mut self.qps.slots[index]
                && slot.timer.take_if(|timer| *timer == at).is_some()
            {
                self.qps.with(index, |qp, memory| self.paths.on_timeout(now, qp, memory));
            }
        }
    }
}
