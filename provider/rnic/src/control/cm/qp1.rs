//! QP1: the communication manager under its lock, joined to the links and the background thread.
//!
//! Its lock comes after an RX ring's and before a worker's. Nothing under it waits for the
//! network, and wakers are woken after it.

use rfx_transport::Time;
use rfx_transport::cm::{Manager, Route};
use rfx_wire::cm::Datagram;
use rfx_wire::{Envelope, Frame, KeepAlive, UDP_PORT};

use super::env::{CmEnv, Ids};
use super::record::Hop;
use crate::counters::Stat;
use crate::network::Address;
use crate::port::{FIRST_ROCE_V1, gid_of};
use crate::sync::Mutex;
use crate::worker::{Callbacks, Workers};

#[derive(Debug, Default)]
pub(crate) struct Qp1(Mutex<(Manager<Hop>, Ids)>);

impl Qp1 {
    pub fn with<T>(
        &self,
        workers: &Workers,
        work: impl FnOnce(&mut Manager<Hop>, &mut CmEnv) -> T,
    ) -> T {
        let mut callbacks = Callbacks::default();
        let result = self.lock(workers, &mut callbacks, work);
        callbacks.run(workers);
        result
    }

    fn lock<T>(
        &self,
        workers: &Workers,
        callbacks: &mut Callbacks,
        work: impl FnOnce(&mut Manager<Hop>, &mut CmEnv) -> T,
    ) -> T {
        let nic = &*workers.nic;
        let result = {
            let (manager, ids) = &mut *self.0.lock();
            let result = work(manager, &mut CmEnv { nic, workers, now: nic.now(), ids, callbacks });
            nic.thread.call_cm_at(manager.deadline().into_iter().chain(ids.next_alarm()).min());
            result
        };
        workers.flush_all();
        result
    }

    /// Takes a frame for QP1, or says why it is dropped.
    #[cold]
    pub fn receive(
        &self,
        workers: &Workers,
        Frame { envelope, packet }: &Frame,
        callbacks: &mut Callbacks,
    ) -> Result<(), Stat> {
        let datagram = Datagram::from_packet(packet).map_err(|_| Stat::Malformed)?;
        let from = way_back(workers, envelope)?;
        self.lock(workers, callbacks, |manager, env| {
            manager.receive(env.now, env, from, &datagram)
        });
        Ok(())
    }

    /// As [`Self::receive`]. `is_admitted` says that it has not come past the firewall.
    #[cold]
    pub fn receive_keep_alive(
        &self,
        workers: &Workers,
        (envelope, keep_alive): (&Envelope, KeepAlive),
        is_admitted: bool,
        callbacks: &mut Callbacks,
    ) -> Result<(), Stat> {
        let from = way_back(workers, envelope)?;
        self.lock(workers, callbacks, |manager, env| {
            manager.receive_keep_alive(env.now, env, from, keep_alive, is_admitted);
        });
        Ok(())
    }

    /// Whether a frame for QP1 continues an exchange that is under way with its sender.
    #[cold]
    pub fn expects(&self, Frame { envelope, packet }: &Frame) -> Result<bool, Stat> {
        let datagram = Datagram::from_packet(packet).map_err(|_| Stat::Malformed)?;
        Ok(self.0.lock().0.expects(envelope.ip.source(), &datagram.message))
    }

    pub fn run_timers(&self, workers: &Workers, now: Time) {
        if workers.nic.thread.cm_is_due(now) {
            self.with(workers, |manager, env| {
                env.ring_alarms();
                manager.on_timeout(env.now, env);
            });
        }
    }
}

/// Answers go back the way that a frame came: finding a neighbour could take seconds.
fn way_back(workers: &Workers, envelope: &Envelope) -> Result<Route<Hop>, Stat> {
    let (local, peer) = (envelope.ip.destination(), envelope.ip.source());
    let index = workers.nic.port().index_of(local).ok_or(Stat::UnknownQp)?;
    let index = index + if envelope.ip.is_roce_v1() { FIRST_ROCE_V1 } else { 0 };
    if peer.is_unspecified() || peer.is_multicast() || peer != peer.to_canonical() {
        return Err(Stat::ForeignSource);
    }
    let (address, mac) = (Address::new(gid_of(peer), index), envelope.source_mac);
    let via = Hop { address, mac, from_roce_port: envelope.source_port == UDP_PORT };
    Ok(Route { local, peer, via })
}
