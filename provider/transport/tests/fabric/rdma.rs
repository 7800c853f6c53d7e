//! Flows between real queue pairs, which always have more to send.

use rfx_transport::{
    Access, Arrival, Atomic, Capacity, Completion, CongestionSettings, Data, Event, Fault, Host,
    Offer, Overrun, Params, Pending, QueuePair, Remote, SendFlags, SendOp, SendRequest, Sge, State,
    Status, Time,
};
use rfx_wire::{Envelope, Features, Headers, Mtu, Packet, Qpn};

use crate::net::{End, Flow, Frame};

const MESSAGE: u32 = 64 << 10;
const DEPTH: u32 = 16;
/// By then the ends have agreed on their extensions.
const START: Time = Time(1_000_000);

#[derive(Debug, Clone, Copy)]
pub struct Rdma {
    pub delivery: bool,
    /// The receiver READs, where otherwise the sender WRITEs.
    pub reads: bool,
    pub mtu: Mtu,
    pub settings: CongestionSettings,
}

impl Rdma {
    pub fn new(delivery: bool) -> Self {
        Self { delivery, reads: false, mtu: Mtu::B1024, settings: CongestionSettings::default() }
    }

    pub fn name(self) -> &'static str {
        match (self.delivery, self.reads) {
            (true, _) => "delivery",
            (false, false) => "standard",
            (false, true) => "standard READs",
        }
    }

    pub fn flows(self, count: usize) -> Vec<Flow> {
        (0..count).map(|_| [self.end(0), self.end(1)]).collect()
    }

    fn end(self, side: u32) -> Box<dyn End> {
        let capacity =
            Capacity { sends: DEPTH, receives: 1, send_sges: 1, receive_sges: 1, inline_bytes: 0 };
        let (mut qp, mut memory) = (QueuePair::new(capacity), Memory::default());
        let longest = (self.mtu.bytes() as usize + Headers::MAX_LEN).max(1500 - 52);
        if self.delivery {
            let (qpn, max_frame) = (Qpn::new(2 + side), (longest + Envelope::MAX_OVERHEAD) as u32);
            qp.offer(Offer { qpn, features: Features::DELIVERY, max_frame, epoch: 77 << side });
        }
        qp.set_congestion_settings(self.settings).unwrap();
        qp.params = Params {
            dest_qp: Qpn::new(3 - side),
            mtu: self.mtu,
            access: Access::all(),
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            timeout: 14,
            retry_cnt: 7,
            ..Params::default()
        };
        for state in [State::Init, State::Rtr, State::Rts] {
            qp.enter(&mut memory, state);
        }
        let start = (self.reads == (side == 1)).then_some(START);
        Box::new(Node { qp, memory, start, reads: self.reads, posted: 0, longest, cnp: None })
    }
}

/// Endless memory that costs nothing: each piece starts with its own address.
#[derive(Default)]
struct Memory {
    written: u64,
    completed: u64,
}

impl Host for Memory {
    fn check(&mut self, _: u32, _: u64, _: u32, _: Access) -> Result<(), Fault> {
        Ok(())
    }

    fn read(&mut self, _: u32, addr: u64, into: &mut [u8], _: Access) -> Result<(), Fault> {
        into[..8].copy_from_slice(&addr.to_ne_bytes());
        Ok(())
    }

    fn write(&mut self, _: u32, addr: u64, bytes: &[u8], _: Access) -> Result<(), Fault> {
        assert_eq!((addr, bytes.first_chunk()), (self.written, Some(&addr.to_ne_bytes())));
        self.written += bytes.len() as u64;
        Ok(())
    }

    fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        assert_eq!(completion.status, Status::Success, "a queue pair failed");
        self.completed += 1;
        Ok(())
    }

    fn arrive(&mut self, _: Arrival) {}

    fn raise(&mut self, event: Event) {
        panic!("a queue pair failed: {event:?}");
    }
}

struct Node {
    qp: QueuePair,
    memory: Memory,
    /// When it starts to post, if it is the end that does.
    start: Option<Time>,
    reads: bool,
    posted: u64,
    longest: usize,
    cnp: Option<Packet<'static>>,
}

impl Node {
    fn post(&mut self) {
        let addr = self.posted * u64::from(MESSAGE);
        let (remote, local) = (Remote { addr, key: 0 }, Sge { addr, len: MESSAGE, key: 0 });
        let op = match self.reads {
            true => SendOp::Read { from: remote },
            false => SendOp::Write { to: remote, immediate: None },
        };
        let data = Data::Registered([local].into_iter().collect());
        let request = SendRequest { id: 0, op, flags: SendFlags::SIGNALED, data };
        self.qp.post_send(&mut self.memory, request).unwrap();
        self.posted += 1;
    }
}

impl End for Node {
    fn receive(&mut self, now: Time, frame: &Frame) {
        let packet = Packet::parse(&frame.packet).unwrap();
        if frame.marked {
            self.cnp = self.qp.on_mark(now, &mut self.memory, &packet).or(self.cnp);
        }
        self.qp.receive(now, &mut self.memory, &packet);
    }

    fn transmit(&mut self, now: Time) -> Option<Frame> {
        while self.start.is_some_and(|start| start <= now)
            && self.posted < self.memory.completed + u64::from(DEPTH)
        {
            self.post();
        }
        if self.cnp.is_none() && self.qp.pending() == Pending::Nothing {
            return None;
        }
        let mut packet = vec![0; self.longest];
        let len = match self.cnp.take() {
            Some(cnp) => cnp.emit(&mut packet),
            None => self.qp.transmit(now, &mut self.memory, &mut packet)?,
        };
        packet.truncate(len);
        // Also with `ecn` off: that stands for rxe with a traffic class that invites marks.
        Some(Frame { packet, ecn_capable: true, marked: false })
    }

    fn deadline(&self) -> Option<Time> {
        self.start.filter(|_| self.posted == 0).into_iter().chain(self.qp.deadline()).min()
    }

    fn on_timeout(&mut self, now: Time) {
        self.qp.on_timeout(now, &mut self.memory);
    }

    fn received(&self) -> u64 {
        self.memory.written
    }
}
