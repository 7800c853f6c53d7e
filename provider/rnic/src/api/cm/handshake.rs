//! An ID's share of a handshake.

use std::time::Duration;

use rfx_wire::cm::{IpHeader, Rej, Rep, Req, SidrReq, status};
use rfx_wire::{Bth, Qpn, Service};

use super::{Event, Id, Offer, Stage, refusal, wrong_state};
use crate::{Device, Error};

impl Id {
    /// Asks for a connection, or for a datagram service. The protocol itself gives up after about
    /// a minute, and `timeout` can report that sooner.
    pub fn connect(&self, offer: &Offer, timeout: Option<Duration>) -> Result<(), Error> {
        let req = self.with(|manager, env| {
            env.nic.port().refuse_if_removed()?;
            let record = env.record(self.key);
            record.expect(&[Stage::Routed])?;
            let (Some(source), Some(peer), Some(route)) =
                (record.local, record.peer, record.marked_route())
            else {
                return Err(wrong_state());
            };
            if peer.ip().is_multicast() {
                return Err(Error::invalid("a multicast address cannot be connected to"));
            }
            let header = IpHeader { source, destination: peer.ip() }.encode();
            let service = record.space.service(peer.port());
            let req = match Req::for_transport(record.transport) {
                Some(blank) => {
                    let (private, qkey) = (offer.private(&header)?, self.device.nic().cm_qkey());
                    let req = Req { service, private, qkey, ..blank };
                    Some(offer.to_req(req, record, &route, &self.device.nic().port()))
                }
                None => None,
            };
            (record.req, record.qpn) = (req.map(Box::new), Qpn::new(offer.qpn));
            env.nic.network.contacts.call(route.peer);
            let id = match req {
                Some(req) => manager.connect(env.now, env, route, req, offer.options),
                None => {
                    let (pkey, private) = (Bth::DEFAULT_PKEY, offer.private(&header)?);
                    let req = SidrReq { pkey, service, private, ..SidrReq::default() };
                    manager.ask(env.now, env, route, req)
                }
            };
            env.record(self.key).stage = Stage::Active(id);
            env.ids.by_exchange.insert(id, self.key);
            if let Some(timeout) = timeout {
                env.set_alarm(self.key, timeout, Event::TimedOut);
            }
            Ok(req)
        })?;
        if let Some(req) = req {
            self.note_peers_patience(req.qpn, req.retry_count, req.rnr_retry);
        }
        Ok(())
    }

    /// Accepts a request. The queue pair should be ready to receive.
    pub fn accept(&self, offer: &Offer) -> Result<(), Error> {
        if let Some(terms) = self.with_record(|record| record.terms) {
            self.note_peers_patience(Qpn::new(offer.qpn), terms.retry_cnt, offer.rnr_retry);
        }
        self.with(|manager, env| {
            let record = env.record(self.key);
            let Stage::Passive(id) = record.stage else { return Err(wrong_state()) };
            let Some(req) = &record.req else {
                let rep = offer.to_sidr_rep(record, status::FOUND)?;
                return manager.answer(env.now, env, id, rep).map_err(|_| wrong_state());
            };
            let rep = offer.to_rep(req, record, &self.device.nic().port())?;
            let rep = Rep { qkey: env.nic.cm_qkey(), ..rep };
            manager.accept(env.now, env, id, rep, offer.options).map_err(|_| wrong_state())?;
            env.record(self.key).qpn = Qpn::new(offer.qpn);
            Ok(())
        })
    }

    /// Tells the commit gate how long the peer's requester will wait. A setting can only lower that.
    fn note_peers_patience(&self, qpn: Qpn, retry_cnt: u8, rnr_retry: u8) {
        let workers = self.device.workers();
        let Some(qp) = workers.find_qp(qpn) else { return };
        let least = |set: Option<u8>, told: u8| Some(set.unwrap_or(7).min(told));
        workers.with_qp(qp, |qp| {
            let mut settings = qp.transport.commit_settings();
            let set = (settings.peer_retry_cnt, settings.peer_rnr_retry);
            let (set_retry_cnt, set_rnr_retry) = *qp.env.qp.set_retries.get_or_insert(set);
            settings.peer_retry_cnt = least(set_retry_cnt, retry_cnt);
            settings.peer_rnr_retry = least(set_rnr_retry, rnr_retry);
            // Only a change of mode can be refused.
            let _ = qp.step(|qp, now, env| qp.set_commit_settings(now, env, settings));
        });
    }

    /// Answers a reply, once the queue pair is ready.
    pub fn confirm(&self) -> Result<(), Error> {
        self.with(|manager, env| {
            let id = env.record(self.key).exchange()?;
            manager.confirm(env.now, env, id).map_err(|_| wrong_state())
        })
    }

    /// Stops waiting for the peer to confirm, because its data has arrived.
    pub fn establish(&self) -> Result<(), Error> {
        self.with(|manager, env| {
            let id = env.record(self.key).exchange()?;
            let done = || refusal(libc::EISCONN, "the connection is past being established");
            manager.establish(env.now, env, id).map_err(|_| done())
        })
    }

    /// Turns down a request or a reply.
    pub fn reject(&self, reason: u16, private_data: &[u8]) -> Result<(), Error> {
        let offer = Offer { private_data: private_data.into(), ..Offer::default() };
        self.with(|manager, env| {
            let record = env.record(self.key);
            let id = record.exchange()?;
            let sent = if record.transport == Service::Ud {
                let rep = offer.to_sidr_rep(record, status::REJECTED)?;
                manager.answer(env.now, env, id, rep)
            } else {
                let rej = Rej { reason, private: offer.private(&[])?, ..Rej::default() };
                manager.reject(env.now, env, id, rej)
            };
            sent.map_err(|_| wrong_state())
        })
    }

    /// Starts a disconnect, or answers the peer's.
    pub fn disconnect(&self) -> Result<(), Error> {
        self.with(|manager, env| {
            let id = env.record(self.key).exchange()?;
            manager.disconnect(env.now, env, id);
            Ok(())
        })
    }
}

/// Tells every peer that this side is gone, as a kernel does when a process exits, and waits until
/// they have heard. `on_progress` is called every millisecond or so, unless this is stuck.
pub fn hang_up(device: &Device, on_progress: &dyn Fn()) {
    device.engine().qp1.hang_up(device.workers(), on_progress);
}
