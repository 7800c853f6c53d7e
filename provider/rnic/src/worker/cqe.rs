//! A completion, as the program gets it and as its queue keeps it.

use std::time::Duration;

use rfx_transport::{Kind, Reason, Status, Time};
use rfx_wire::Qpn;

use super::QpRef;
use super::qp::QpData;

/// How a work request ended.
///
/// ```
/// # use rfx_rnic::*;
/// fn report(completion: Completion) {
///     match (completion.status, completion.reason) {
///         (Status::Success, _) => println!("{} is done", completion.id),
///         (_, Some(reason)) => println!("{} failed: {reason}", completion.id),
///         (status, None) => println!("{} failed: {status:?}", completion.id),
///     }
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the request was posted with.
    pub id: u64,
    /// Which work it was.
    pub kind: Kind,
    /// How it ended.
    pub status: Status,
    /// Why a SEND or WRITE was not committed, if the peer is rfx and gave a reason other than 0.
    pub reason: Option<Reason>,
    /// The message's length in bytes. 0 unless it succeeded.
    pub len: u32,
    /// The immediate that a receive got.
    pub immediate: Option<u32>,
    /// The number of the queue pair that it was posted to.
    pub qpn: u32,
    /// The number of the queue pair at the other end.
    pub peer_qpn: u32,
    /// The key of ours that a received SEND invalidated.
    pub invalidated: Option<u32>,
    /// What the first 40 bytes of a datagram's receive hold. They count in `len`.
    pub grh: Option<Grh>,
    /// When it completed, by [`Device::clock`](crate::Device::clock). It is never earlier than that
    /// of the completion before it in its queue.
    pub timestamp: Duration,
}

/// The network header that comes with a datagram.
///
/// ```
/// # use rfx_rnic::*;
/// fn source_address<'a>(completion: &Completion, datagram: &'a [u8]) -> Option<&'a [u8]> {
///     match completion.grh? {
///         Grh::Ipv4 => datagram.get(32..36),
///         _ => datagram.get(8..24),
///     }
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grh {
    /// An IPv4 header, in the last 20 bytes.
    Ipv4,
    /// An IPv6 header, or RoCEv1's GRH, which has the same layout.
    Ipv6,
}

/// A completion in the layout of `struct ibv_wc`, so that a poll from C only copies it.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Wc {
    pub wr_id: u64,
    pub status: Status,
    pub opcode: Kind,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// An immediate in network order, or an invalidated key.
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
    /// It lies in C's padding. With no gap at the end, one store writes all the short members.
    solicited: u16,
}

impl Wc {
    pub const GRH: u32 = 1 << 0;
    pub const WITH_IMM: u32 = 1 << 1;
    pub const WITH_INV: u32 = 1 << 3;
    /// RoCE has no service level. ConnectX puts the header's type there, and UCX relies on that.
    const SL_IPV4: u8 = 2;
}

/// An entry of a completion queue.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct Cqe {
    pub wc: Wc,
    pub(crate) at: Time,
    /// The number of the undecided message that this receive holds, or 0.
    pub(super) held: u64,
    pub(super) qp: QpRef,
}

impl Cqe {
    #[inline(always)]
    pub(super) fn new(done: &rfx_transport::Completion, qp: &QpData, at: Time) -> Self {
        Self::of(done, (qp.id, qp.qpn, qp.peer_qpn), qp.grh, at)
    }

    #[inline(always)]
    pub(super) fn of(
        done: &rfx_transport::Completion,
        (qp, qpn, peer_qpn): (QpRef, Qpn, Qpn),
        grh: Option<Grh>,
        at: Time,
    ) -> Self {
        let (flag, imm_data) = match (done.immediate, done.invalidated) {
            (Some(immediate), _) => (Wc::WITH_IMM, immediate.to_be()),
            (_, Some(key)) => (Wc::WITH_INV, key),
            _ => (0, 0),
        };
        let grh = done.source.and(grh);
        let wc = Wc {
            wr_id: done.id,
            status: done.status,
            opcode: done.kind,
            vendor_err: done.reason,
            byte_len: done.len,
            imm_data,
            qp_num: qpn.get(),
            src_qp: done.source.unwrap_or(peer_qpn).get(),
            wc_flags: flag | grh.map_or(0, |_| Wc::GRH),
            pkey_index: 0,
            slid: 0,
            sl: if grh == Some(Grh::Ipv4) { Wc::SL_IPV4 } else { 0 },
            dlid_path_bits: 0,
            solicited: done.solicited.into(),
        };
        Self { wc, at, held: done.held.unwrap_or(0), qp }
    }

    /// Makes it what a receive becomes when its message is void.
    pub(super) fn flush(&mut self) {
        let wc = &mut self.wc;
        (wc.opcode, wc.status, self.held) = (Kind::Receive, Status::Flushed, 0);
        (wc.byte_len, wc.vendor_err, wc.imm_data, wc.wc_flags) = (0, 0, 0, 0);
    }

    /// Whether it is for those who wait for solicited events only.
    pub(super) fn is_urgent(&self) -> bool {
        self.wc.solicited != 0 || self.wc.status != Status::Success
    }

    #[inline(always)]
    pub(crate) fn completion(&self) -> Completion {
        let wc = &self.wc;
        let has = |flag| wc.wc_flags & flag != 0;
        Completion {
            id: wc.wr_id,
            kind: wc.opcode,
            status: wc.status,
            reason: Reason::from_code(wc.vendor_err),
            len: wc.byte_len,
            immediate: has(Wc::WITH_IMM).then_some(u32::from_be(wc.imm_data)),
            qpn: wc.qp_num,
            peer_qpn: wc.src_qp,
            invalidated: has(Wc::WITH_INV).then_some(wc.imm_data),
            grh: has(Wc::GRH).then_some(if wc.sl == Wc::SL_IPV4 { Grh::Ipv4 } else { Grh::Ipv6 }),
            timestamp: Duration::from_nanos(self.at.0),
        }
    }
}
