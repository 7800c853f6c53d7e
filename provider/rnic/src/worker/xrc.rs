//! An XRC domain's queues, and the accesses that targets in other processes make through them.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use rfx_link::Slot;
use rfx_transport::{Access, Completion, Fault, Question, ReceiveRequest, RelayedAnswer, Ticket};
use rfx_wire::Qpn;
use rustc_hash::FxHashMap;

use super::chained::Chain;
use super::{Cq, Cqe, QpKey, QpRef, Srq, Worker};
use crate::memory::{Place, User};
use crate::sync::RwLock;

/// The way to the processes that have the rest of a domain. It is used under a worker's lock.
pub(crate) trait Elsewhere: Send + Sync + std::fmt::Debug {
    /// Once the ticket has its answer, `qp` is to go on with its backlog.
    fn ask(&self, qp: QpRef, asker: Asker, question: &Question) -> Ticket;
}

/// The queues of an XRC domain.
pub(crate) type XrcQueues = Arc<Xrc>;

#[derive(Debug, Default)]
pub(crate) struct Xrc {
    /// This process's, by their numbers. Each number lies in the device's slot.
    pub queues: RwLock<FxHashMap<u32, Arc<Srq>>>,
    pub elsewhere: OnceLock<Arc<dyn Elsewhere>>,
}

impl Xrc {
    pub(super) fn is_elsewhere(&self, slot: &Slot, srq: u32) -> bool {
        Slot::of(srq) != slot.number() && self.elsewhere.get().is_some()
    }
}

/// Where the receive that was taken last completes, unless that is the queue pair's own queue.
pub(super) enum ReceiveHome {
    Here(Arc<Cq>),
    /// In the process that has the queue with this number.
    Elsewhere(u32),
    /// Nowhere: it is made up, and its arrival tells of it.
    Inbox(Arc<super::Inbox>),
}

/// The target that has a question, and the queue that it is about.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asker {
    pub srq: u32,
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    pub peer: IpAddr,
}

/// The receives that the targets of one other process are filling: at most one each.
#[derive(Default)]
pub(crate) struct Lent(FxHashMap<u32, (Asker, Arc<Srq>, ReceiveRequest)>);

impl Worker {
    /// Makes an access for a target in another process.
    pub fn answer_question(
        &mut self,
        (xrc, lent): (&Xrc, &mut Lent),
        asker: Asker,
        question: Question,
    ) -> RelayedAnswer {
        let srq = xrc.queues.read().get(&asker.srq).cloned().ok_or(Fault)?;
        // What the operator demands of this process holds whichever one has the connection.
        if self.nic.floor.digest || !self.nic.network.allows(asker.peer) {
            return Err(Fault);
        }
        let (regions, user) = (&*self.regions, User { domain: srq.domain, qpn: asker.qpn });
        // A staged region's accesses appear whole, which these piecemeal ones would not.
        let unstaged = |key, addr, access| {
            let is_staged =
                regions.any_staged && regions.is_staged_for(user, Place { key, addr }, access);
            if is_staged { Err(Fault) } else { Ok(Place { key, addr }) }
        };
        let done = |()| Vec::new();
        match question {
            Question::Select => Ok(Vec::new()),
            Question::TakeReceive => {
                // The target has been reset in the middle of a message.
                lent.0.remove(&asker.qpn.get()).inspect(|unfinished| self.flush_lent(unfinished));
                let receive = srq.take(0, &mut self.resources.callbacks).ok_or(Fault)?;
                let len = receive.buffers.bytes();
                lent.0.insert(asker.qpn.get(), (asker, srq, receive));
                Ok(len.to_ne_bytes().into())
            }
            Question::Fill(offset, bytes) => {
                let (.., receive) = lent.of(asker)?;
                let place = |key, addr, part| {
                    regions.write(user, Place { key, addr }, &bytes[part], Access::LOCAL_WRITE)
                };
                receive.buffers.walk(offset, bytes.len(), place).map(done)
            }
            Question::Complete(completion) => {
                let id = lent.of(asker)?.2.id;
                lent.0.remove(&asker.qpn.get());
                self.complete_lent(asker, &srq, &Completion { id, ..completion }).map(done)
            }
            Question::Check(range, access) => regions.check(user, range, access).map(done),
            Question::CheckKey(key, access) => regions.check_key(user, key, access).map(done),
            Question::Read(range) => {
                let (at, mut bytes) = (
                    unstaged(range.key, range.addr, Access::REMOTE_READ)?,
                    vec![0; range.len as usize],
                );
                regions.read(user, at, &mut bytes, Access::REMOTE_READ).map(|()| bytes)
            }
            Question::Write(to, bytes) => {
                let to = unstaged(to.key, to.addr, Access::REMOTE_WRITE)?;
                regions.write(user, to, &bytes, Access::REMOTE_WRITE).map(done)
            }
            Question::Store(to, word) => {
                regions.store(user, Place { key: to.key, addr: to.addr }, word).map(done)
            }
            Question::Atomic(at, op) => {
                let original = regions.atomic(user, Place { key: at.key, addr: at.addr }, op)?;
                Ok(original.to_ne_bytes().into())
            }
            Question::Invalidate(key) => regions.invalidate(user, key).map(done),
        }
    }

    /// Gives the program back the receives of a process that is gone, as flushed.
    pub fn recall(&mut self, lent: Lent) {
        lent.0.values().for_each(|unfinished| self.flush_lent(unfinished));
    }

    fn flush_lent(&mut self, (asker, srq, receive): &(Asker, Arc<Srq>, ReceiveRequest)) {
        let _ = self.complete_lent(*asker, srq, &Completion::flushed_receive(receive.id));
    }

    fn complete_lent(&mut self, asker: Asker, srq: &Srq, done: &Completion) -> Result<(), Fault> {
        let nobody = QpRef { worker: self.index(), key: QpKey::default() };
        let cqe = Cqe::of(done, (nobody, asker.qpn, asker.peer_qpn), None, self.nic.now());
        let cq = srq.cq.as_ref().ok_or(Fault)?;
        cq.push(&self.nic, &mut self.resources, &Chain::default(), || cqe).or(Err(Fault))
    }
}

impl Lent {
    fn of(&self, asker: Asker) -> Result<&(Asker, Arc<Srq>, ReceiveRequest), Fault> {
        self.0.get(&asker.qpn.get()).filter(|(taker, ..)| taker.srq == asker.srq).ok_or(Fault)
    }
}
