//! What the transport sees of the device: memory, queues and counters.

use std::sync::Arc;

use rfx_transport::{
    Arrival, Atomic, Binding, Completion, Counter, Fault, Host, Overrun, ReceiveRequest, Sge, Time,
};
use rfx_wire::Qpn;

use super::Qp;
use crate::cq::{Cq, Entry, Wakers};
use crate::engine::Engine;
use crate::memory::{Place, Regions, User};
use crate::srq::Srq;
use crate::{Access, Event, Grh};

#[derive(Default)]
pub(crate) struct Events {
    pub handler: Option<Box<dyn Fn(Event) + Send>>,
    pub failure: Option<Event>,
    pub report_drained: bool,
}

/// Where the message being received gets its receive.
#[derive(Default)]
pub(crate) struct Sources {
    /// The queue pair's shared queue, or the XRC queue that the last request named.
    pub srq: Option<Arc<Srq>>,
    /// Where the receive that was last taken from an XRC queue completes.
    pub cq: Option<Arc<Cq>>,
    pub grh: Option<Grh>,
}

pub(crate) struct Surroundings<'a> {
    pub engine: &'a Engine,
    pub qp: &'a Arc<Qp>,
    pub peer_qpn: Qpn,
    pub now: Time,
    pub regions: &'a Regions,
    pub sources: &'a mut Sources,
    pub events: &'a mut Events,
    pub wakers: &'a mut Wakers,
}

impl Surroundings<'_> {
    #[inline]
    fn user(&self) -> User {
        let domain = self.sources.srq.as_ref().map_or(self.qp.domain, |srq| srq.domain);
        User { domain, qpn: self.qp.qpn }
    }
}

impl Host for Surroundings<'_> {
    #[inline]
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.regions.check(self.user(), Sge { addr, len, key }, access)
    }

    #[inline]
    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        self.regions.read(self.user(), Place { key, addr }, into, access)
    }

    #[inline]
    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        self.regions.write(self.user(), Place { key, addr }, bytes, access)
    }

    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        self.regions.atomic(self.user(), Place { key, addr }, op)
    }

    fn store(&mut self, key: u32, addr: u64, word: [u8; 8]) -> Result<(), Fault> {
        self.regions.store(self.user(), Place { key, addr }, word)
    }

    fn check_key(&mut self, key: u32, access: Access) -> Result<(), Fault> {
        self.regions.check_key(self.user(), key, access)
    }

    fn bind(&mut self, binding: &Binding) -> Result<(), Fault> {
        self.regions.bind(self.user(), binding)
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        self.regions.invalidate(self.user(), key)
    }

    fn shares_receives(&self) -> bool {
        self.sources.srq.is_some()
    }

    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        let srq = self.sources.srq.as_ref()?;
        self.sources.cq.clone_from(&srq.cq);
        srq.take(self.wakers)
    }

    fn select(&mut self, srq: u32) -> Result<(), Fault> {
        let queues = self.qp.xrc.as_ref().ok_or(Fault)?.read();
        self.sources.srq = Some(queues.get(&srq).ok_or(Fault)?.clone());
        Ok(())
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        let Self { qp, peer_qpn, now: at, .. } = *self;
        let receive_cq = self.sources.cq.as_ref().unwrap_or(&qp.receive_cq);
        let cq = if completion.is_receive() { receive_cq } else { &qp.send_cq };
        let (holder, grh) = (completion.held.map(|_| qp.clone()), self.sources.grh);
        let entry = Entry { completion, qpn: qp.qpn, peer_qpn, grh, at, holder };
        cq.push(self.engine, entry, self.wakers)
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.qp.receive_cq.push_arrival(self.engine, self.qp.clone(), arrival, self.wakers);
    }

    fn raise(&mut self, event: Event) {
        match event {
            Event::Drained if !self.events.report_drained => return,
            Event::Drained | Event::Established | Event::LastReceiveTaken => {}
            failure => drop(self.events.failure.get_or_insert(failure)),
        }
        if let Some(handler) = &self.events.handler {
            handler(event);
        }
    }

    fn count(&mut self, counter: Counter) {
        self.engine.stats.add(counter.into(), 1);
    }
}
