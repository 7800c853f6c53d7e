//! What the transport sees of the device: memory, queues and counters.

use std::sync::Arc;
use std::time::Duration;

use rfx_transport::{
    Arrival, Atomic, Binding, Claim, Claims, Completion, Counter, Fault, Host, Inspector, Overrun,
    ReceiveRequest, Remote, Sge, Snapshot, SnapshotError, Time,
};
use rfx_wire::Qpn;

use super::Qp;
use super::events::Events;
use super::transfer::Transfers;
use crate::callbacks::Callbacks;
use crate::cq::{Cq, Entry};
use crate::engine::{Engine, Loan};
use crate::memory::{Place, Regions, User};
use crate::recorder::Cause;
use crate::srq::Srq;
use crate::{Access, Event, Grh};

/// Where the message being received gets its receive, or is tracked.
#[derive(Default)]
pub(crate) struct Sources {
    /// The queue pair's shared queue, or the XRC queue that the last request named.
    pub srq: Option<Arc<Srq>>,
    /// Where the receive that was last taken from an XRC queue completes.
    pub cq: Option<Arc<Cq>>,
    pub grh: Option<Grh>,
    pub transfers: Transfers,
    /// Where its undecided messages lie, unless it has a shared queue.
    pub claims: Claims,
    /// It is among the waiters of its shared queue's claims.
    pub awaits_claim: bool,
}

/// What the delivery layer needs to know of the way to the peer.
#[derive(Default)]
pub(crate) struct Carriage {
    /// There is none on this host, where nothing is lost and frames cost little.
    pub loan: Option<Loan>,
    /// The path's longest frame, and how much of that is not the packet. A VLAN tag is in neither.
    pub max_frame: usize,
    pub overhead: usize,
}

pub(crate) struct Surroundings<'a> {
    pub engine: &'a Engine,
    pub qp: &'a Arc<Qp>,
    pub peer_qpn: Qpn,
    pub now: Time,
    pub regions: &'a Regions,
    pub sources: &'a mut Sources,
    pub carriage: &'a mut Carriage,
    pub events: &'a mut Events,
    pub callbacks: &'a mut Callbacks,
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
        #[cfg(feature = "corruption")]
        let bytes = &*self.regions.corrupter.copy(crate::Site::Placing, bytes);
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

    #[inline]
    fn is_staged(&mut self, key: u32, addr: u64) -> bool {
        self.regions.is_staged(self.user(), Place { key, addr })
    }

    fn publish(
        &mut self,
        key: u32,
        addr: u64,
        bytes: &[u8],
        inspect: Option<Inspector>,
    ) -> Result<(), Fault> {
        #[cfg(feature = "corruption")]
        let bytes = &*self.regions.corrupter.copy(crate::Site::Placing, bytes);
        self.regions.publish(self.user(), Place { key, addr }, bytes, inspect)
    }

    #[inline]
    fn snapshot(&mut self, key: u32, addr: u64, len: u32) -> Option<Snapshot> {
        self.regions.snapshot(self.user(), Sge { addr, len, key })
    }

    fn read_snapshot(
        &mut self,
        snapshot: &Snapshot,
        key: u32,
        addr: u64,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        self.regions.read_snapshot(self.user(), snapshot, Place { key, addr }, into)
    }

    fn spare_buffer(&mut self, len: usize) -> Vec<u8> {
        self.regions.spares.take(len)
    }

    fn recycle(&mut self, buffer: Vec<u8>) {
        self.regions.spares.put(buffer);
    }

    fn bind(&mut self, binding: &Binding) -> Result<(), Fault> {
        self.regions.bind(self.user(), binding)
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        self.regions.invalidate(self.user(), key)
    }

    #[inline]
    fn tracks(&mut self, key: u32) -> bool {
        self.sources.transfers.has(key)
    }

    fn placed(&mut self, at: Remote, len: u32) {
        self.sources.transfers.placed(at, len, self.now, self.callbacks);
    }

    #[inline]
    fn wants_delivery(&self) -> bool {
        self.carriage.loan.is_some()
    }

    #[inline]
    fn longest_packet(&self, peers: usize) -> usize {
        self.carriage.max_frame.min(peers).saturating_sub(self.carriage.overhead)
    }

    #[inline]
    fn credit(&mut self) -> u16 {
        self.carriage.loan.as_ref().map_or(u16::MAX, |loan| loan.credit(self.engine, self.now))
    }

    #[inline]
    fn has_room(&mut self, in_flight: u32) -> bool {
        self.carriage.loan.as_mut().is_none_or(|loan| loan.covers(self.qp, in_flight))
    }

    #[inline]
    fn carried(&mut self, sent: bool, packet: &[u8]) {
        self.events.trail.note(self.now, sent, packet);
    }

    fn shares_receives(&self) -> bool {
        self.sources.srq.is_some()
    }

    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        let srq = self.sources.srq.as_ref()?;
        self.sources.cq.clone_from(&srq.cq);
        srq.take(self.callbacks)
    }

    #[inline]
    fn claim(
        &mut self,
        claim: &mut Claim,
        ranges: impl Iterator<Item = Sge>,
        access: Access,
        is_staged: bool,
    ) -> bool {
        // A range that cannot be found cannot be written either.
        let locate = |Sge { addr, len, key }| {
            let start = self.regions.locate(self.user(), Place { key, addr }, access).ok()?;
            Some(start..start.saturating_add(len.into()))
        };
        let wanted = ranges.filter_map(locate).collect::<Claim>().staged(is_staged);
        let Some(srq) = &self.sources.srq else {
            return self.sources.claims.exchange(claim, wanted).is_ok();
        };
        let is_granted = srq.claims.exchange(self.engine, self.qp, claim, wanted);
        self.sources.awaits_claim |= !is_granted;
        is_granted
    }

    #[inline]
    fn release(&mut self, claim: &mut Claim) {
        match &self.sources.srq {
            Some(srq) => _ = srq.claims.exchange(self.engine, self.qp, claim, Claim::default()),
            None => self.sources.claims.release(claim),
        }
    }

    fn is_awaited(&self, claim: &Claim) -> bool {
        self.sources.srq.as_ref().is_some_and(|srq| srq.claims.is_awaited(claim))
    }

    #[inline]
    fn shares_claims(&self) -> bool {
        self.sources.srq.as_ref().is_some_and(|srq| srq.claims.is_in_use())
    }

    fn select(&mut self, srq: u32) -> Result<(), Fault> {
        let queues = self.qp.xrc.as_ref().ok_or(Fault)?.read();
        self.sources.srq = Some(queues.get(&srq).ok_or(Fault)?.clone());
        Ok(())
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        if let Some(cause) = Cause::of_completion(&completion) {
            self.events.cause.get_or_insert(cause);
        }
        let Self { qp, peer_qpn, now: at, .. } = *self;
        let receive_cq = self.sources.cq.as_ref().unwrap_or(&qp.receive_cq);
        let cq = if completion.is_receive() { receive_cq } else { &qp.send_cq };
        let (holder, grh) = (completion.held.map(|_| qp.clone()), self.sources.grh);
        let entry = Entry { completion, qpn: qp.qpn, peer_qpn, grh, at, holder };
        cq.push(self.engine, entry, self.callbacks)
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.qp.receive_cq.push_arrival(self.engine, self.qp.clone(), arrival, self.callbacks);
    }

    fn raise(&mut self, event: Event) {
        self.events.raise(event, self.qp, self.callbacks);
    }

    fn clock(&self) -> Time {
        self.engine.now()
    }

    #[inline]
    fn committed_after(&mut self, waited: Duration) {
        self.engine.commit_times.add(waited);
    }

    fn count(&mut self, counter: Counter) {
        if counter == Counter::Rejected {
            self.events.cause.get_or_insert(Cause::REJECTED);
        }
        self.engine.stats.add(counter.into(), 1);
    }
}
