//! What the transport sees of the device: memory, queues and counters.

use std::hint::cold_path;
use std::time::Duration;

use rfx_transport::{
    Access, Arrival, Atomic, Binding, Claim, Completion, Counter, Event, Fault, Host, Inspector,
    Overrun, Question, ReceiveRequest, Remote, Sge, Snapshot, SnapshotError, Ticket, Time,
    UnequalMtu,
};

use super::chained::Chain;
use super::qp::QpData;
use super::xrc::ReceiveHome;
use super::{Asker, Cqe, Resources};
use crate::memory::{Place, Regions};
use crate::nic::Nic;
use crate::recorder::Cause;

pub(crate) struct QpEnv<'a> {
    pub qp: &'a mut QpData,
    pub(super) worker: &'a mut Resources,
    pub nic: &'a Nic,
    pub(super) regions: &'a Regions,
    pub(super) now: Time,
}

impl Host for QpEnv<'_> {
    #[inline]
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.regions.check(self.qp.user(), Sge { addr, len, key }, access)
    }

    #[inline(always)]
    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        self.regions.read(self.qp.user(), Place { key, addr }, into, access)
    }

    #[inline(always)]
    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        #[cfg(feature = "corruption")]
        let bytes = &*self.regions.corrupter.copy(crate::memory::Site::Placing, bytes);
        self.regions.write(self.qp.user(), Place { key, addr }, bytes, access)
    }

    #[inline(always)]
    fn write_receive(&mut self, key: u32, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        #[cfg(feature = "corruption")]
        let bytes = &*self.regions.corrupter.copy(crate::memory::Site::Placing, bytes);
        self.regions.write(self.qp.receiver(), Place { key, addr }, bytes, Access::LOCAL_WRITE)
    }

    fn read_receive(&mut self, key: u32, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.regions.read(self.qp.receiver(), Place { key, addr }, into, Access::empty())
    }

    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        self.regions.atomic(self.qp.user(), Place { key, addr }, op)
    }

    fn store(&mut self, key: u32, addr: u64, word: [u8; 8]) -> Result<(), Fault> {
        self.regions.store(self.qp.user(), Place { key, addr }, word)
    }

    fn check_key(&mut self, key: u32, access: Access) -> Result<(), Fault> {
        self.regions.check_key(self.qp.user(), key, access)
    }

    #[inline(always)]
    fn is_staged(&mut self, key: u32, addr: u64) -> bool {
        self.regions.any_staged && self.regions.is_staged(self.qp.user(), Place { key, addr })
    }

    fn publish(
        &mut self,
        key: u32,
        addr: u64,
        bytes: &[u8],
        inspect: Option<Inspector>,
    ) -> Result<(), Fault> {
        #[cfg(feature = "corruption")]
        let bytes = &*self.regions.corrupter.copy(crate::memory::Site::Placing, bytes);
        self.regions.publish(self.qp.user(), Place { key, addr }, bytes, inspect)
    }

    #[inline]
    fn snapshot(&mut self, key: u32, addr: u64, len: u32) -> Option<Snapshot> {
        self.regions.snapshot(self.qp.user(), Sge { addr, len, key })
    }

    fn read_snapshot(
        &mut self,
        snapshot: &Snapshot,
        key: u32,
        addr: u64,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        self.regions.read_snapshot(self.qp.user(), snapshot, Place { key, addr }, into)
    }

    fn spare_buffer(&mut self, len: usize) -> Vec<u8> {
        self.regions.spares.take(len)
    }

    fn recycle(&mut self, buffer: Vec<u8>) {
        self.regions.spares.put(buffer);
    }

    fn bind(&mut self, binding: &Binding) -> Result<(), Fault> {
        self.regions.bind(self.qp.user(), binding)
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Fault> {
        self.regions.invalidate(self.qp.user(), key)
    }

    #[inline]
    fn tracks(&mut self, key: u32) -> bool {
        self.qp.transfers.has(key)
    }

    fn placed(&mut self, at: Remote, len: u32) {
        self.qp.transfers.placed(at, len, self.now, &mut self.worker.callbacks);
    }

    #[inline(always)]
    fn carried(&mut self, sent: bool, packet: &[u8]) {
        self.qp.events.trace.note(self.now, sent, packet);
    }

    fn shares_receives(&self) -> bool {
        self.qp.srq.is_some()
    }

    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        self.take_receive_for(0)
    }

    fn take_receive_for(&mut self, len: u32) -> Option<ReceiveRequest> {
        if let Some(ReceiveHome::Inbox(inbox)) = &self.qp.receive_home {
            return inbox.make_receive();
        }
        let srq = self.qp.srq.as_ref()?;
        self.qp.receive_home = srq.cq.clone().map(ReceiveHome::Here);
        srq.take(len, &mut self.worker.callbacks)
    }

    #[inline]
    fn claim(
        &mut self,
        claim: &mut Claim,
        ranges: impl Iterator<Item = Sge>,
        access: Access,
        is_staged: bool,
    ) -> bool {
        let user = if access == Access::LOCAL_WRITE { self.qp.receiver() } else { self.qp.user() };
        // A range that cannot be found cannot be written either.
        let locate = |Sge { addr, len, key }| {
            let start = self.regions.locate(user, Place { key, addr }, access).ok()?;
            Some(start..start.saturating_add(len.into()))
        };
        let wanted = ranges.filter_map(locate).collect::<Claim>().staged(is_staged);
        let Some(srq) = &self.qp.srq else {
            return self.qp.claims.exchange(claim, wanted).is_ok();
        };
        let is_granted =
            srq.claims.exchange(self.qp.id, claim, wanted, |it| self.worker.resume(it, self.now));
        self.qp.awaits_claim |= !is_granted;
        is_granted
    }

    #[inline]
    fn release(&mut self, claim: &mut Claim) {
        match &self.qp.srq {
            Some(srq) => {
                _ = srq.claims.exchange(self.qp.id, claim, Claim::default(), |it| {
                    self.worker.resume(it, self.now)
                })
            }
            None => self.qp.claims.release(claim),
        }
    }

    fn is_awaited(&self, claim: &Claim) -> bool {
        self.qp.srq.as_ref().is_some_and(|srq| srq.claims.is_awaited(claim))
    }

    #[inline]
    fn shares_claims(&self) -> bool {
        self.qp.srq.as_ref().is_some_and(|srq| srq.claims.is_in_use())
    }

    fn select(&mut self, srq: u32) -> Result<(), Fault> {
        let queues = self.qp.xrc.as_ref().ok_or(Fault)?.queues.read();
        let srq = queues.get(&srq).ok_or(Fault)?;
        (self.qp.domain, self.qp.receive_domain) = (srq.domain, srq.domain);
        self.qp.srq = Some(srq.clone());
        Ok(())
    }

    fn is_elsewhere(&self, srq: u32) -> bool {
        self.qp.xrc.as_ref().is_some_and(|xrc| xrc.is_elsewhere(&self.nic.slot, srq))
    }

    #[inline(never)]
    fn ask_elsewhere(&mut self, srq: u32, question: &Question) -> Ticket {
        let qp = &mut *self.qp;
        if *question == Question::TakeReceive {
            qp.receive_home = Some(ReceiveHome::Elsewhere(srq));
        }
        let (Some(elsewhere), Some(av)) =
            (qp.xrc.as_ref().and_then(|xrc| xrc.elsewhere.get()), qp.av)
        else {
            return Ticket::new(Err(Fault).into());
        };
        let peer = av.envelope.ip.destination();
        elsewhere.ask(qp.id, Asker { srq, qpn: qp.qpn, peer_qpn: qp.peer_qpn, peer }, question)
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        if let Some(cause) = Cause::of_completion(&completion) {
            self.qp.events.cause.get_or_insert(cause);
        }
        let qp = &*self.qp;
        // A reset of the queue pair leaves an XRC queue's completions alone.
        let unchained = Chain::default();
        let (cq, chain) = match &qp.receive_home {
            _ if !completion.is_receive => (&qp.send_cq, &qp.sends),
            None => (&qp.receive_cq, &qp.receives),
            Some(ReceiveHome::Here(cq)) => {
                cold_path();
                (cq, &unchained)
            }
            Some(ReceiveHome::Inbox(inbox)) => {
                cold_path();
                inbox.on_message(completion.len as usize);
                return Ok(());
            }
            // Only a failure comes this way, and nothing waits for its answer.
            &Some(ReceiveHome::Elsewhere(srq)) => {
                cold_path();
                self.ask_elsewhere(srq, &Question::Complete(completion));
                return Ok(());
            }
        };
        let now = self.now;
        cq.push(
            self.nic,
            self.worker,
            chain,
            #[inline(always)]
            || Cqe::new(&completion, qp, now),
        )
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.qp.receive_cq.push_arrival(
            self.nic,
            self.worker,
            &self.qp.arrivals,
            self.qp.id,
            arrival,
        );
    }

    fn raise(&mut self, event: Event) {
        self.qp.events.raise(event, self.qp.id, &mut self.worker.callbacks);
    }

    fn met_unequal_mtu(&mut self, unequal: UnequalMtu) {
        if let Some(peer) = self.qp.av.map(|av| av.envelope.ip.destination())
            && let Some(line) = self.nic.network.unequal_mtus.warning(self.qp.qpn, peer, unequal)
        {
            self.worker.callbacks.raise(line);
        }
    }

    fn clock(&self) -> Time {
        self.nic.now()
    }

    #[inline]
    fn committed_after(&mut self, waited: Duration) {
        self.nic.commit_times.add(waited);
    }

    fn count(&mut self, counter: Counter) {
        if counter == Counter::Rejected {
            self.qp.events.cause.get_or_insert(Cause::REJECTED);
        }
        self.worker.counts.add(counter.into(), 1);
    }
}
