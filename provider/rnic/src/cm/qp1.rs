//! QP1: the communication manager under its lock, joined to the links and the agenda.
//!
//! Its lock comes after an RX ring's and before a queue pair's. Nothing under it waits for the
//! network, and wakers are woken after it.

use rfx_transport::Time;
use rfx_transport::cm::{Manager, Route};
use rfx_wire::Frame;
use rfx_wire::cm::Datagram;

use super::desk::{Desk, Ids};
use super::record::Hop;
use crate::Address;
use crate::callbacks::Callbacks;
use crate::counters::Stat;
use crate::engine::Engine;
use crate::port::{FIRST_ROCE_V1, gid_of};
use crate::sync::Mutex;

#[derive(Debug, Default)]
pub(crate) struct Qp1(Mutex<(Manager<Hop>, Ids)>);

impl Engine {
    pub(super) fn with_cm<T>(&self, work: impl FnOnce(&mut Manager<Hop>, &mut Desk) -> T) -> T {
        let mut callbacks = Callbacks::default();
        let result = self.lock_cm(&mut callbacks, work);
        callbacks.run(self);
        result
    }

    fn lock_cm<T>(
        &self,
        callbacks: &mut Callbacks,
        work: impl FnOnce(&mut Manager<Hop>, &mut Desk) -> T,
    ) -> T {
        let result = {
            let (manager, ids) = &mut *self.qp1.0.lock();
            let result = work(manager, &mut Desk { engine: self, now: self.now(), ids, callbacks });
            self.agenda.call_cm_at(manager.deadline().into_iter().chain(ids.next_alarm()).min());
            result
        };
        self.flush();
        result
    }

    /// Takes a frame for QP1, or says why it is dropped.
    #[cold]
    pub(crate) fn receive_cm(
        &self,
        Frame { envelope, packet }: &Frame,
        callbacks: &mut Callbacks,
    ) -> Result<(), Stat> {
        let datagram = Datagram::from_packet(packet).map_err(|_| Stat::Malformed)?;
        let (local, peer) = (envelope.ip.destination(), envelope.ip.source());
        let index = self.port().index_of(local).ok_or(Stat::UnknownQp)?;
        let index = index + if envelope.ip.is_roce_v1() { FIRST_ROCE_V1 } else { 0 };
        if peer.is_unspecified() || peer.is_multicast() || peer != peer.to_canonical() {
            return Err(Stat::ForeignSource);
        }
        // Answers go back the way that it came: finding a neighbour could take seconds.
        let via = Hop { address: Address::new(gid_of(peer), index), mac: envelope.source_mac };
        self.lock_cm(callbacks, |manager, desk| {
            manager.receive(desk.now, desk, Route { local, peer, via }, &datagram);
        });
        Ok(())
    }

    /// Whether a frame for QP1 continues an exchange that is under way with its sender.
    #[cold]
    pub(crate) fn cm_expects(&self, Frame { envelope, packet }: &Frame) -> Result<bool, Stat> {
        let datagram = Datagram::from_packet(packet).map_err(|_| Stat::Malformed)?;
        Ok(self.qp1.0.lock().0.expects(envelope.ip.source(), &datagram.message))
    }

    pub(crate) fn run_cm_timers(&self, now: Time) {
        if self.agenda.cm_is_due(now) {
            self.with_cm(|manager, desk| {
                desk.ring_alarms();
                manager.on_timeout(desk.now, desk);
            });
        }
    }
}
