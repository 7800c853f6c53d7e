//! What an endpoint does in place of a worker: it joins its queue pair to a path, and runs both.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rfx_transport::{Counter, Path, PathHost, PathState, Paths, Pending, QueuePair, Time};
use rfx_wire::delivery::{self as wire, PathFrame};
use rfx_wire::{Envelope, Packet, Qpn};

use super::{Device, Endpoint};

struct Owner<'a> {
    qp: &'a mut QueuePair,
    device: &'a mut Device,
    panic: Option<Box<dyn Any + Send>>,
}

impl PathHost for Owner<'_> {
    type Host<'a> = Device;

    fn visit<T>(
        &mut self,
        _: Qpn,
        work: impl FnOnce(&mut QueuePair, &mut Device) -> T,
    ) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(|| work(self.qp, self.device)));
        result
            .map_err(|panic| {
                self.qp.recover(self.device);
                self.panic = Some(panic);
            })
            .ok()
    }

    fn credit(&mut self) -> u16 {
        u16::MAX
    }

    fn count(&mut self, counter: Counter) {
        self.device.note(counter);
    }
}

impl Endpoint {
    /// Runs `work` on the paths. A panic in it goes on to the test afterwards.
    fn with_paths<T>(&mut self, work: impl FnOnce(&mut Paths, &mut Owner) -> T) -> T {
        let mut owner = Owner { qp: &mut self.qp, device: &mut self.device, panic: None };
        let result = work(&mut self.paths, &mut owner);
        owner.panic.map_or(result, |panic| resume_unwind(panic))
    }

    /// Brings the path up to date with what has been done to the queue pair.
    fn settle(&mut self) -> Option<&Path> {
        self.paths.update(&mut self.qp);
        self.paths.schedule(self.now, &mut self.qp);
        self.qp.path().map(|id| &self.paths[id])
    }

    pub fn path(&self) -> Option<PathState> {
        self.qp.path().map(|id| self.paths[id].state())
    }

    pub fn receive(&mut self, packet: &Packet) {
        let (now, opcode) = (self.now, packet.headers.bth.opcode);
        self.paths.update(&mut self.qp);
        if !wire::is_frame(opcode) {
            packet.with_view(|packet| self.qp.receive(now, &mut self.device, packet));
        } else {
            let mut bytes = vec![0; packet.payload.len() + wire::record::MAX_HEADERS];
            let len = packet.emit(&mut bytes);
            if let Ok(frame) = PathFrame::parse(&bytes[..len]) {
                self.with_paths(|paths, owner| match paths.find(&frame) {
                    Some(id) => paths[id].receive(now, owner, &frame),
                    None if opcode == wire::DATA => owner.qp.renegotiate(now),
                    None => {}
                });
            }
        }
        self.paths.update(&mut self.qp);
    }

    /// Whether [`Self::transmit`] is worth a call.
    pub fn is_busy(&mut self) -> bool {
        self.settle().is_some_and(Path::has_frames)
            || self.qp.sends_bare() && self.qp.pending() != Pending::Nothing
    }

    /// Writes the next packet or frame, and returns its length.
    pub fn emit(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let now = self.now;
        self.paths.update(&mut self.qp);
        self.qp.transmit(now, &mut self.device, buffer).or_else(|| {
            let links = buffer.len().min(self.settle()?.peer_max_frame() - Envelope::MAX_OVERHEAD);
            let id = self.qp.path()?;
            self.with_paths(|paths, owner| paths[id].transmit(now, owner, &mut buffer[..links]))
        })
    }

    pub fn transmit<'a>(&mut self, buffer: &'a mut [u8]) -> Option<Packet<'a>> {
        let len = self.emit(buffer)?;
        Some(Packet::parse(&buffer[..len]).unwrap())
    }

    pub fn deadline(&self) -> Option<Time> {
        let path = self.qp.path().and_then(|id| self.paths[id].deadline());
        path.into_iter().chain(self.qp.deadline()).min()
    }

    pub fn advance(&mut self, now: Time) {
        (self.now, self.device.now) = (now, now);
        self.paths.update(&mut self.qp);
        let is_due = |deadline: Option<Time>| deadline.is_some_and(|deadline| deadline <= now);
        if let Some(id) = self.qp.path().filter(|&id| is_due(self.paths[id].deadline())) {
            self.with_paths(|paths, owner| paths[id].on_timeout(now, owner));
        }
        if is_due(self.qp.deadline()) {
            self.paths.on_timeout(now, &mut self.qp, &mut self.device);
        }
    }
}
