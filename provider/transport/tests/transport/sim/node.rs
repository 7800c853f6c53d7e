//! One host: an rfx queue pair, whose requester a model may replace.

use fastrand::Rng;
use rfx_transport::{Data, SendFlags, SendRequest, Sge, State, Time};

use super::plan::{Flaw, Message, Peer, Plan, one_in};
use crate::harness::{Endpoint, Owned, sge};
use crate::peers::{Bug, ConnectX, Model, Rxe, Work};

pub struct Node {
    pub end: Endpoint,
    pub model: Option<Box<dyn Model>>,
    /// It neither sends nor receives any more.
    pub gone: bool,
    /// When its link can take the next packet.
    pub free_at: Time,
    buffer: Vec<u8>,
}

impl Node {
    pub fn new(plan: &Plan, index: usize, memory: Vec<u8>) -> Self {
        let (peer, params) = ([plan.peer, Peer::Rfx][index], plan.params);
        // Any number will do for an epoch, and the memory is random.
        let epoch = u32::from_ne_bytes(*memory.last_chunk().unwrap());
        let mut end = Endpoint::new(memory);
        end.device.claims = Some(Default::default());
        end.device.stage = plan.staged.then(Default::default);
        if let Some(features) = plan.extensions.offers[index] {
            end.offer(features, epoch);
        }
        end.qp.set_digest_mode(plan.extensions.digests[index]).unwrap();
        end.connect(params);
        let model: Option<Box<dyn Model>> = match peer {
            Peer::Rfx => None,
            Peer::Rxe => Some(Box::new(Rxe::new(params))),
            Peer::ConnectX(unknowns) => Some(Box::new(ConnectX::new(params, unknowns))),
        };
        Self { end, model, gone: false, free_at: Time(0), buffer: vec![0; 2048] }
    }

    /// Posts in any of the ways that mean the same. `last` must be signalled.
    pub fn post(&mut self, rng: &mut Rng, id: u64, message: &Message, last: bool) {
        let Message { op, addr, len, .. } = *message;
        if let Some(model) = &mut self.model {
            return model.post(Work { id, op, local: sge(addr, len) });
        }
        let data = if !message.fetches() && len <= 512 && one_in(rng, 3) {
            Data::Inline(self.end.device.memory[message.range()].into())
        } else {
            Data::Registered(split(rng, addr, len).into_iter().collect())
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, last || !one_in(rng, 5));
        flags.set(SendFlags::FENCE, one_in(rng, 10));
        self.end.qp.post_send(&mut self.end.device, SendRequest { id, op, flags, data }).unwrap();
    }

    pub fn post_receive(&mut self, rng: &mut Rng, id: u64, message: &Message) {
        let len = message.len - u32::from(message.flaw == Some(Flaw::ShortReceive));
        self.end.try_post_receive(id, &split(rng, message.addr, len)).unwrap();
    }

    pub fn receive(&mut self, packet: &Owned) {
        match &mut self.model {
            _ if self.gone => {}
            Some(model) if packet.answer().is_some() => {
                model.receive(self.end.now, &mut self.end.device, packet);
            }
            _ => self.end.receive(&packet.packet()),
        }
    }

    pub fn can_transmit(&mut self) -> bool {
        let model_can = self.model.as_ref().is_some_and(|model| model.can_transmit());
        !self.gone && (self.end.is_busy() || model_can)
    }

    pub fn transmit(&mut self) -> Option<Owned> {
        let own = self.end.transmit(&mut self.buffer).map(Owned::from);
        own.or_else(|| self.model.as_mut()?.transmit(self.end.now, &self.end.device))
    }

    pub fn deadline(&mut self) -> Option<Time> {
        let model = self.model.as_ref().and_then(|model| model.deadline());
        let link = self.can_transmit().then_some(self.free_at);
        [self.end.deadline(), model, link].into_iter().flatten().min().filter(|_| !self.gone)
    }

    pub fn advance(&mut self, now: Time) {
        if self.gone {
            return;
        }
        self.end.advance(now);
        if let Some(model) = &mut self.model {
            model.advance(now, &mut self.end.device);
        }
    }

    /// A model and the responder beside it are one queue pair, so they fail together.
    pub fn share_failure(&mut self) {
        let Some(model) = self.model.as_mut().filter(|_| !self.gone) else { return };
        if self.end.qp.state() == State::Error {
            model.flush(&mut self.end.device);
        } else if model.has_failed() {
            self.end.enter(State::Error);
        }
    }

    pub fn bug(&self) -> Option<Bug> {
        self.model.as_ref()?.bug()
    }
}

fn split(rng: &mut Rng, addr: u64, len: u32) -> [Sge; 2] {
    let cut = rng.u32(..=len);
    [sge(addr, cut), sge(addr + u64::from(cut), len - cut)]
}
