//! Two queue pairs at each end of a path, over a network that loses, repeats, reorders, narrows
//! and tampers with their frames.
//!
//! Until a frame is tampered with, whatever succeeds has the right bytes. In any case, once the
//! network is mended, all work completes and both ends fall quiet.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_transport::{
    Access, Arrival, Atomic, Capacity, Completion, Counter, Data, Event, Fault, Host, Offer,
    Overrun, Params, PathHost, Paths, QueuePair, Remote, SendFlags, SendOp, SendRequest, Sge,
    State, Status, Time,
};
use rfx_wire::delivery::{self, End};
use rfx_wire::{Bth, Features, Hello, Packet, Qpn};

use crate::Input;

/// The queue pairs of an end are numbered from here. Both ends use the same numbers.
const FIRST_QPN: u32 = 2;
const QUEUE_PAIRS: usize = 2;
const MAX_MESSAGES: usize = 32;
/// Each message has this much of both memories to itself.
const SLOT: usize = 6000;

bitflags::bitflags! {
    /// What an input has reached.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Depth: u8 {
        const SUCCEEDED = 1;
        const REPEATED = 2;
        const PROBED = 4;
        const LONG_FRAMES = 8;
        const TAMPERED = 16;
        const GARBLED = 32;
    }
}

pub fn run(input: &[u8]) -> Depth {
    let (mut input, mut world) = (Input::new(input), World::new());
    world.come_to_rest();
    while !input.is_empty() {
        world.step(&mut input);
        world.transmit();
    }
    world.widest = usize::MAX;
    world.come_to_rest();
    world.ends.iter().fold(world.depth, |depth, end| depth | end.members.device.depth)
}

struct World {
    ends: [Worker; 2],
    /// The frames on their way to each end.
    network: [VecDeque<Vec<u8>>; 2],
    /// Longer frames are lost.
    widest: usize,
    now: Time,
    /// The length of each message, which is 0 once it has completed.
    messages: Vec<usize>,
    depth: Depth,
}

impl World {
    fn new() -> Self {
        let ends = [1, 2].map(Worker::new);
        let (network, messages) = Default::default();
        Self { ends, network, widest: usize::MAX, now: Time(0), messages, depth: Depth::empty() }
    }

    fn step(&mut self, input: &mut Input) {
        let (action, end) = (input.byte(), usize::from(input.flag()));
        match action {
            0..48 => self.post(end, input),
            48..144 => (0..=action % 16).for_each(|_| self.deliver(end)),
            144..176 => drop(self.network[end].pop_front()),
            176..184 => self.network[end].extend(self.network[end].front().cloned()),
            184..196 => self.network[end].make_contiguous().reverse(),
            196..246 => self.wake(self.now + Duration::from_micros(16 << (input.byte() % 14))),
            246..252 => self.widest = input.pick([usize::MAX, 1000, 296]),
            252.. => self.tamper(end, input),
        }
    }

    fn post(&mut self, end: usize, input: &mut Input) {
        let (id, len) = (self.messages.len(), input.pick([1, 32, 257, 1500, SLOT]));
        let at = Remote { addr: (id * SLOT) as u64, key: 1 };
        let op = input.pick([SendOp::Write { to: at, immediate: None }, SendOp::Read { from: at }]);
        let data = Data::Registered(
            [Sge { addr: at.addr, len: len as u32, key: 1 }].into_iter().collect(),
        );
        let Members { qps, device } = &mut self.ends[end].members;
        if id < MAX_MESSAGES {
            let request = SendRequest { id: id as u64, op, flags: SendFlags::SIGNALED, data };
            qps[id % QUEUE_PAIRS].post_send(device, request).expect("there is room");
            self.messages.push(len);
        }
    }

    /// Changes the next frame but keeps the ids of its ends, so that it is still taken in.
    fn tamper(&mut self, end: usize, input: &mut Input) {
        let Some(frame) = self.network[end].front_mut() else { return };
        self.depth |= Depth::TAMPERED;
        match input.byte() {
            0..16 => frame[0] = input.pick([delivery::DATA, delivery::STATUS, delivery::PADDED]).0,
            16..32 => frame[Bth::LEN - 1 - usize::from(input.byte() % 3)] = input.byte(),
            32..64 => frame.resize(delivery::OVERHEAD + 4 * usize::from(input.byte()), 0),
            _ => {
                let at = Bth::LEN + 8 + usize::from(input.byte() % 48);
                frame.iter_mut().skip(at).take(1).for_each(|byte| *byte = input.byte());
            }
        }
    }

    fn deliver(&mut self, end: usize) {
        let Some(bytes) = self.network[end].pop_front() else { return };
        if let Some(packet) = Packet::parse(&bytes).ok().filter(|_| bytes.len() <= self.widest) {
            self.ends[end].receive(self.now, &packet);
        }
        self.audit();
    }

    fn wake(&mut self, now: Time) {
        self.now = now;
        self.ends.iter_mut().for_each(|end| end.on_timeout(now));
    }

    fn transmit(&mut self) {
        let mut buffer = [0; 1448];
        for (end, worker) in self.ends.iter_mut().enumerate() {
            let mut count = 0;
            while let Some(len) = worker.transmit(self.now, &mut buffer) {
                self.network[1 - end].push_back(buffer[..len].into());
                count += 1;
                assert!(count < 5000, "end {end} transmits for ever");
            }
            if worker.paths.ids().any(|id| worker.paths[id].state().frame_len > 1000) {
                self.depth |= Depth::LONG_FRAMES;
            }
        }
        self.audit();
    }

    fn audit(&mut self) {
        let [left, right] = self.ends.each_mut().map(|end| &mut end.members.device);
        for done in left.completions.drain(..).chain(right.completions.drain(..)) {
            let len = std::mem::take(&mut self.messages[done.id as usize]);
            assert_ne!(len, 0, "{done:?} came twice");
            if done.status == Status::Success && !self.depth.contains(Depth::TAMPERED) {
                let range = done.id as usize * SLOT..done.id as usize * SLOT + len;
                assert!(left.memory[range.clone()] == right.memory[range], "{done:?} is false");
                self.depth |= Depth::SUCCEEDED;
            }
        }
    }

    fn come_to_rest(&mut self) {
        for _ in 0..20_000 {
            self.transmit();
            if self.network.iter().any(|frames| !frames.is_empty()) {
                for end in 0..2 {
                    (0..self.network[end].len()).for_each(|_| self.deliver(end));
                }
                self.now = self.now + Duration::from_micros(20);
                self.wake(self.now);
            } else if let Some(at) = self.ends.iter().filter_map(Worker::deadline).min() {
                self.wake(at.max(self.now));
            } else {
                return assert!(self.messages.iter().all(|&len| len == 0), "work has no timer");
            }
        }
        panic!("the ends never fall quiet");
    }
}

struct Worker {
    paths: Paths,
    members: Members,
}

struct Members {
    qps: [QueuePair; QUEUE_PAIRS],
    device: Device,
}

impl PathHost for Members {
    type Host<'a> = Device;

    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut QueuePair, &mut Device) -> T,
    ) -> Option<T> {
        let qp = self.qps.get_mut(qpn.get().checked_sub(FIRST_QPN)? as usize)?;
        Some(work(qp, &mut self.device))
    }

    fn credit(&mut self) -> u16 {
        u16::MAX
    }

    fn count(&mut self, counter: Counter) {
        self.device.count(counter);
    }
}

impl Worker {
    fn new(id: u32) -> Self {
        let mut memory = vec![0; MAX_MESSAGES * SLOT];
        fastrand::Rng::with_seed(id.into()).fill(&mut memory);
        let mut device = Device { memory, completions: Vec::new(), depth: Depth::empty() };
        let qps = std::array::from_fn(|index| {
            let sends = MAX_MESSAGES as u32;
            let capacity =
                Capacity { sends, receives: 1, send_sges: 1, receive_sges: 1, inline_bytes: 0 };
            let (mut qp, qpn) = (QueuePair::new(capacity), Qpn::new(FIRST_QPN + index as u32));
            qp.offer(Offer {
                qpn,
                features: Features::all(),
                max_frame: 1514,
                epoch: id,
                presence_port: 0,
            });
            qp.set_path_end(Some(End { qpn: Qpn::new(0x7000), id, offload_port: 0 }));
            let (access, max_dest_rd_atomic) = (Access::all(), 4);
            qp.params = Params {
                dest_qp: qpn,
                access,
                max_dest_rd_atomic,
                timeout: 14,
                retry_cnt: 7,
                ..qp.params
            };
            for state in [State::Init, State::Rtr, State::Rts] {
                qp.enter(&mut device, state);
            }
            qp
        });
        Self { paths: Paths::default(), members: Members { qps, device } }
    }

    fn receive(&mut self, now: Time, packet: &Packet) {
        let bth = packet.headers.bth;
        if !delivery::is_frame(bth.opcode) {
            let qpn = Hello::from_packet(packet).map_or(bth.dest_qp, |hello| hello.addressee());
            self.members.visit(qpn, |qp, device| {
                packet.with_view(|packet| qp.receive(now, device, packet));
                self.paths.update(qp);
            });
        } else {
            let mut bytes = vec![0; packet.payload.len() + delivery::record::MAX_HEADERS];
            let len = packet.emit(&mut bytes);
            if let Ok(frame) = delivery::PathFrame::parse(&bytes[..len])
                && let Some(id) = self.paths.find(&frame)
            {
                self.paths[id].receive(now, &mut self.members, &frame);
            }
        }
    }

    fn transmit(&mut self, now: Time, buffer: &mut [u8]) -> Option<usize> {
        let Members { qps, device } = &mut self.members;
        for qp in qps {
            self.paths.update(qp);
            if let Some(len) = qp.transmit(now, device, buffer) {
                return Some(len);
            }
            self.paths.schedule(now, qp);
        }
        let path = self.paths.ids().next()?;
        self.paths[path].transmit(now, &mut self.members, buffer)
    }

    fn deadline(&self) -> Option<Time> {
        let paths = self.paths.ids().map(|id| self.paths[id].deadline());
        self.members.qps.iter().map(QueuePair::deadline).chain(paths).flatten().min()
    }

    fn on_timeout(&mut self, now: Time) {
        for id in Vec::from_iter(self.paths.ids()) {
            self.paths[id].on_timeout(now, &mut self.members);
        }
        for qp in &mut self.members.qps {
            self.paths.on_timeout(now, qp, &mut self.members.device);
        }
    }
}

struct Device {
    memory: Vec<u8>,
    completions: Vec<Completion>,
    depth: Depth,
}

impl Device {
    fn find(&mut self, addr: u64, len: usize) -> Result<&mut [u8], Fault> {
        self.memory.get_mut(addr as usize..).and_then(|rest| rest.get_mut(..len)).ok_or(Fault)
    }
}

impl Host for Device {
    fn check(&mut self, _: u32, addr: u64, len: u32, _: Access) -> Result<(), Fault> {
        self.find(addr, len as usize).map(drop)
    }

    fn read(&mut self, _: u32, addr: u64, into: &mut [u8], _: Access) -> Result<(), Fault> {
        self.find(addr, into.len()).map(|bytes| into.copy_from_slice(bytes))
    }

    fn write(&mut self, _: u32, addr: u64, bytes: &[u8], _: Access) -> Result<(), Fault> {
        self.find(addr, bytes.len()).map(|place| place.copy_from_slice(bytes))
    }

    fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.completions.push(completion);
        Ok(())
    }

    fn arrive(&mut self, _: Arrival) {}

    fn raise(&mut self, _: Event) {}

    fn count(&mut self, counter: Counter) {
        self.depth |= match counter {
            Counter::FrameRepeated => Depth::REPEATED,
            Counter::Probe => Depth::PROBED,
            Counter::Malformed => Depth::GARBLED,
            _ => Depth::empty(),
        };
    }
}
