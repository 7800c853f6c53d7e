//! Offers to and from the CM's messages.

use rfx_transport::cm::{CM_RETRIES, CM_TIMEOUT, Route};
use rfx_wire::cm::{Opaque, Rep, Req, SidrRep};
use rfx_wire::{Bth, Qpn, Service};

use super::{Hop, Offer, QKEY, Record};
use crate::error::Error;
use crate::port::{Port, gid_of};

/// What RoCE puts where InfiniBand has a LID.
const NO_LID: u16 = 0xffff;
/// The code for 10 Gbit/s. No peer limits its rate by it.
const RATE: u8 = 3;

impl Offer {
    pub(crate) fn private<const N: usize>(&self, header: &[u8]) -> Result<Opaque<N>, Error> {
        Opaque::new(&[header, &self.private_data]).ok_or_else(|| {
            let (len, room) = (self.private_data.len(), N - header.len());
            Error::invalid(format!("the private data is {len} bytes, but can be at most {room}"))
        })
    }

    pub(crate) fn to_req(&self, req: Req, record: &Record, route: &Route<Hop>, port: &Port) -> Req {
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

    pub(crate) fn of_req(req: &Req) -> Self {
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

    pub(crate) fn to_rep(&self, req: &Req, record: &Record, port: &Port) -> Result<Rep, Error> {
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

    pub(crate) fn of_rep(rep: &Rep, transport: Service) -> Self {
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

    pub(crate) fn to_sidr_rep(&self, record: &Record, status: u8) -> Result<SidrRep, Error> {
        Ok(SidrRep {
            status,
            service: record.port().map_or(0, |(space, port)| space.service(port)),
            qpn: Qpn::new(self.qpn),
            qkey: if self.qkey == 0 { QKEY } else { self.qkey },
            private: self.private(&[])?,
            ..SidrRep::default()
        })
    }

    pub(crate) fn of_sidr_rep(rep: &SidrRep) -> Self {
        let private_data = rep.private.to_vec();
        Self { qpn: rep.qpn.get(), qkey: rep.qkey, private_data, ..Self::default() }
    }
}
