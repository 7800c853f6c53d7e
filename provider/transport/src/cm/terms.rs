//! What a handshake means for each side's queue pair.

use rfx_wire::cm::{Rep, Req};
use rfx_wire::{Mtu, Psn, Qpn, Service};

use crate::limits::MAX_RD_ATOMIC;

/// One side's attributes. A message gives the PSN and the `rnr_retry` of its *receiver's*
/// requester, so what we send tells how patient the peer will be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub dest_qp: Qpn,
    pub mtu: Mtu,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub timeout: u8,
    /// The peer's too.
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl Terms {
    /// For the side that received `req`, and will put `psn` in its REP.
    pub fn passive(req: &Req, psn: Psn) -> Self {
        Self {
            dest_qp: req.qpn,
            mtu: req.path_mtu().unwrap_or(Mtu::B256),
            rq_psn: psn,
            sq_psn: req.psn,
            max_rd_atomic: req.responder_resources.min(MAX_RD_ATOMIC),
            max_dest_rd_atomic: req.initiator_depth.min(MAX_RD_ATOMIC),
            timeout: req.ack_timeout,
            retry_cnt: req.retry_count,
            rnr_retry: req.rnr_retry,
        }
    }

    /// For the side that sent `req`, and got `rep`.
    pub fn active(req: &Req, rep: &Rep) -> Self {
        Self {
            dest_qp: rep.queue_pair(req.transport().unwrap_or(Service::Rc)),
            sq_psn: rep.psn,
            max_rd_atomic: rep.responder_resources.min(MAX_RD_ATOMIC),
            max_dest_rd_atomic: rep.initiator_depth.min(MAX_RD_ATOMIC),
            rnr_retry: rep.rnr_retry,
            ..Self::passive(req, req.psn)
        }
    }
}
