//! An ID's share of a handshake: offers to and from the CM's messages.

use std::time::Duration;

use rfx_transport::cm::{CM_RETRIES, CM_TIMEOUT, Route};
use rfx_wire::cm::{IpHeader, Opaque, Rej, Rep, Req, SidrRep, SidrReq, status};
use rfx_wire::{Bth, Qpn, Service};

use super::record::{Hop, Record, Stage};
use super::{Event, Id, Offer, QKEY, refusal, wrong_state};
use crate::port::gid_of;
use crate::{Device, Error, Port};

/// What RoCE puts where InfiniBand has a LID.
const NO_LID: u16 = 0xffff;
/// The code for 10 Gbit/s. No peer limits its rate by it.
const RATE: u8 = 3;

impl Id {
    /// Asks for a connection, or for a datagram service. The protocol itself gives up after about
    /// a minute, and `timeout` can report that sooner.
    pub fn connect(&self, offer: &Offer, timeout: Option<Duration>) -> Result<(), Error> {
        let req = self.with(|manager, desk| {
            let record = desk.record(self.key);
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
                    let req = Req { service, private: offer.private(&header)?, ..blank };
                    Some(offer.to_req(req, record, &route, &self.device.engine().port()))
                }
                None => None,
            };
            (record.req, record.qpn) = (req.map(Box::new), Qpn::new(offer.qpn));
            desk.engine.network.contacts.call(route.peer);
            let id = match req {
                Some(req) => manager.connect(desk.now, desk, route, req, offer.options),
                None => {
                    let (pkey, private) = (Bth::DEFAULT_PKEY, offer.private(&header)?);
                    let req = SidrReq { pkey, service, private, ..SidrReq::default() };
                    manager.ask(desk.now, desk, route, req)
                }
            };
            desk.record(self.key).stage = Stage::Active(id);
            desk.ids.by_exchange.insert(id, self.key);
            if let Some(timeout) = timeout {
                desk.set_alarm(self.key, timeout, Event::TimedOut);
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
        self.with(|manager, desk| {
            let record = desk.record(self.key);
            let Stage::Passive(id) = record.stage else { return Err(wrong_state()) };
            let Some(req) = &record.req else {
                let rep = offer.to_sidr_rep(record, status::FOUND)?;
                return manager.answer(desk.now, desk, id, rep).map_err(|_| wrong_state());
            };
            let rep = offer.to_rep(req, record, &self.device.engine().port())?;
            manager.accept(desk.now, desk, id, rep, offer.options).map_err(|_| wrong_state())?;
            desk.record(self.key).qpn = Qpn::new(offer.qpn);
            Ok(())
        })
    }

    /// Tells the commit gate how long the peer's requester will wait. A setting can only lower that.
    fn note_peers_patience(&self, qpn: Qpn, retry_cnt: u8, rnr_retry: u8) {
        let engine = self.device.engine();
        let Some(qp) = engine.find_qp(qpn) else { return };
        let least = |set: Option<u8>, told: u8| Some(set.unwrap_or(7).min(told));
        qp.with(engine, engine.now(), |session| {
            let mut settings = session.locked.transport.commit_settings();
            let set = (settings.peer_retry_cnt, settings.peer_rnr_retry);
            let (set_retry_cnt, set_rnr_retry) = *session.locked.set_retries.get_or_insert(set);
            settings.peer_retry_cnt = least(set_retry_cnt, retry_cnt);
            settings.peer_rnr_retry = least(set_rnr_retry, rnr_retry);
            // Only a change of mode can be refused.
            let _ = session.step(|qp, now, host| qp.set_commit_settings(now, host, settings));
        });
    }

    /// Answers a reply, once the queue pair is ready.
    pub fn confirm(&self) -> Result<(), Error> {
        self.with(|manager, desk| {
            let id = desk.record(self.key).exchange()?;
            manager.confirm(desk.now, desk, id).map_err(|_| wrong_state())
        })
    }

    /// Stops waiting for the peer to confirm, because its data has arrived.
    pub fn establish(&self) -> Result<(), Error> {
        self.with(|manager, desk| {
            let id = desk.record(self.key).exchange()?;
            let done = || refusal(libc::EISCONN, "the connection is past being established");
            manager.establish(desk.now, desk, id).map_err(|_| done())
        })
    }

    /// Turns down a request or a reply.
    pub fn reject(&self, reason: u16, private_data: &[u8]) -> Result<(), Error> {
        let offer = Offer { private_data: private_data.into(), ..Offer::default() };
        self.with(|manager, desk| {
            let record = desk.record(self.key);
            let id = record.exchange()?;
            let sent = if record.transport == Service::Ud {
                let rep = offer.to_sidr_rep(record, status::REJECTED)?;
                manager.answer(desk.now, desk, id, rep)
            } else {
                let rej = Rej { reason, private: offer.private(&[])?, ..Rej::default() };
                manager.reject(desk.now, desk, id, rej)
            };
            sent.map_err(|_| wrong_state())
        })
    }

    /// Starts a disconnect, or answers the peer's.
    pub fn disconnect(&self) -> Result<(), Error> {
        self.with(|manager, desk| {
            let id = desk.record(self.key).exchange()?;
            manager.disconnect(desk.now, desk, id);
            Ok(())
        })
    }
}

/// Tells every peer that this side is gone, as a kernel does when a process exits.
pub fn abandon_all(device: &Device) {
    device.engine().with_cm(|manager, desk| {
        for (id, key) in desk.ids.by_exchange.clone() {
            desk.release(manager, id, key);
        }
    });
}

impl Offer {
    fn private<const N: usize>(&self, header: &[u8]) -> Result<Opaque<N>, Error> {
        Opaque::new(&[header, &self.private_data]).ok_or_else(|| {
            let (len, room) = (self.private_data.len(), N - header.len());
            Error::invalid(format!("the private data is {len} bytes, but can be at most {room}"))
        })
    }

    fn to_req(&self, req: Req, record: &Record, route: &Route<Hop>, port: &Port) -> Req {
        Req {
            vendor: self.vendor,
            guid: u64::from_be_bytes(port.guid),
            qpn: Qpn::new(self.qpn),
            psn: record.psn,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: self.flow_control,
            srq: self.srq,
            retry_count: self.retry_count.min(7),
            rnr_retry: self.rnr_retry.min(7),
            remote_cm_timeout: CM_TIMEOUT,
            local_cm_timeout: CM_TIMEOUT,
            max_cm_retries: CM_RETRIES,
            pkey: Bth::DEFAULT_PKEY,
            mtu: port.active_mtu as u8,
            local_lid: NO_LID,
            remote_lid: NO_LID,
            local_gid: gid_of(route.local),
            remote_gid: gid_of(route.peer),
            rate: RATE,
            traffic_class: route.via.address.traffic_class,
            service_level: route.via.address.service_level,
            hop_limit: route.via.address.hop_limit,
            ack_timeout: record.ack_timeout(),
            ..req
        }
    }

    pub(super) fn of_req(req: &Req) -> Self {
        Self {
            qpn: req.qpn.get(),
            responder_resources: req.responder_resources,
            initiator_depth: req.initiator_depth,
            flow_control: req.flow_control,
            srq: req.srq,
            retry_count: req.retry_count,
            rnr_retry: req.rnr_retry,
            vendor: req.vendor,
            ..Self::default()
        }
    }

    fn to_rep(&self, req: &Req, record: &Record, port: &Port) -> Result<Rep, Error> {
        let [_, vendor_high, vendor_middle, vendor_low] = self.vendor.to_be_bytes();
        let is_xrc = record.transport == Service::Xrc;
        let mut rep = Rep {
            psn: record.psn,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            failover: req.alternate_path.iter().any(|&byte| byte != 0).into(),
            flow_control: self.flow_control,
            rnr_retry: self.rnr_retry.min(7),
            srq: self.srq || is_xrc,
            guid: u64::from_be_bytes(port.guid),
            vendor_high,
            vendor_middle,
            vendor_low,
            private: self.private(&[])?,
            ..Rep::default()
        };
        *if is_xrc { &mut rep.xrc_qpn } else { &mut rep.qpn } = Qpn::new(self.qpn);
        Ok(rep)
    }

    pub(super) fn of_rep(rep: &Rep, transport: Service) -> Self {
        Self {
            qpn: rep.queue_pair(transport).get(),
            responder_resources: rep.responder_resources,
            initiator_depth: rep.initiator_depth,
            flow_control: rep.flow_control,
            srq: rep.srq,
            rnr_retry: rep.rnr_retry,
            vendor: u32::from_be_bytes([0, rep.vendor_high, rep.vendor_middle, rep.vendor_low]),
            private_data: rep.private.to_vec(),
            ..Self::default()
        }
    }

    fn to_sidr_rep(&self, record: &Record, status: u8) -> Result<SidrRep, Error> {
        Ok(SidrRep {
            status,
            service: record.port().map_or(0, |(space, port)| space.service(port)),
            qpn: Qpn::new(self.qpn),
            qkey: if self.qkey == 0 { QKEY } else { self.qkey },
            private: self.private(&[])?,
            ..SidrRep::default()
        })
    }

    pub(super) fn of_sidr_rep(rep: &SidrRep) -> Self {
        let private_data = rep.private.to_vec();
        Self { qpn: rep.qpn.get(), qkey: rep.qkey, private_data, ..Self::default() }
    }
}
