//! One entry of the send queue, and its packets.

use rfx_wire::{AtomicEth, Bth, Headers, Mtu, Opcode, Operation, Position, Reth, Service};

use crate::host::Context;
use crate::seq::Seq;
use crate::{
    Access, Atomic, Completion, Data, Fault, Host, SendFlags, SendOp, SendRequest, Status,
};

/// Within a message, every so many packets ask for an ACK, to keep the window moving.
const ACK_REQUEST_INTERVAL: u32 = 32;

#[derive(Debug)]
pub(super) struct Wqe {
    request: SendRequest,
    len: u32,
    /// Its packets. For a READ, those of the response.
    pub first: Seq,
    pub end: Seq,
    /// Its local memory could not be reached.
    pub faulted: bool,
}

impl Wqe {
    #[inline]
    pub fn new(request: SendRequest, len: u32, first: Seq, mtu: Mtu) -> Self {
        Self { request, len, first, end: first + mtu.packets(len), faulted: false }
    }

    #[inline]
    pub fn fetches(&self) -> bool {
        self.request.op.fetches()
    }

    pub fn is_read(&self) -> bool {
        matches!(self.request.op, SendOp::Read { .. })
    }

    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.request.flags.contains(SendFlags::FENCE)
    }

    #[inline]
    pub fn is_signaled(&self) -> bool {
        self.request.flags.contains(SendFlags::SIGNALED)
    }

    #[inline]
    pub fn completion(&self, status: Status) -> Completion {
        let len = if status == Status::Success { self.len } else { 0 };
        Completion::new(self.request.id, self.request.op.kind(), status, len)
    }

    /// The offset and length of the bytes that packet `seq` carries.
    #[inline]
    pub fn span(&self, seq: Seq, mtu: Mtu) -> (u32, u32) {
        let offset = (seq - self.first) as u32 * mtu.bytes();
        (offset, mtu.bytes().min(self.len - offset))
    }

    /// Stores part of a READ's or atomic's result.
    pub fn place(&self, host: &mut impl Host, offset: u32, bytes: &[u8]) -> Result<(), Fault> {
        match &self.request.data {
            Data::Registered(list) => list.scatter(host, offset, bytes),
            Data::Inline(_) => Err(Fault),
        }
    }

    /// Writes packet `seq`. For a READ, that is the request for all from `seq` on.
    pub fn emit(
        &self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        buffer: &mut [u8],
    ) -> Result<usize, Fault> {
        let (offset, len) = self.span(seq, cx.params.mtu);
        let position = Position::new(offset == 0, seq + 1 == self.end);
        // The peer must not act on a request that is bound to fail here.
        if let Data::Registered(list) = &self.request.data {
            if self.fetches() {
                list.check(cx.host, Access::LOCAL_WRITE)?;
            } else if position == Position::First {
                list.check(cx.host, Access::empty())?;
            }
        }

        let mut headers = Headers::default();
        let operation = self.describe(&mut headers, position, offset);
        let wakes_receiver =
            position.is_last() && operation.is_send() || headers.immediate.is_some();
        headers.bth = Bth {
            solicited: wakes_receiver && self.request.flags.contains(SendFlags::SOLICITED),
            ack_req: operation.position().is_last()
                || (seq + 1 - self.first).is_multiple_of(ACK_REQUEST_INTERVAL.into()),
            ..Bth::new(Opcode::new(Service::Rc, operation), cx.params.dest_qp, seq.psn())
        };

        let len = if self.fetches() { 0 } else { len as usize };
        let (packet_len, payload) = headers.emit(len, buffer);
        match &self.request.data {
            Data::Registered(list) => list.gather(cx.host, offset, payload)?,
            Data::Inline(bytes) => payload.copy_from_slice(&bytes[offset as usize..][..len]),
        }
        Ok(packet_len)
    }

    /// Fills in the headers that follow the BTH.
    #[inline]
    fn describe(&self, headers: &mut Headers, position: Position, offset: u32) -> Operation {
        match self.request.op {
            SendOp::Send { immediate } => {
                headers.immediate = immediate.filter(|_| position.is_last());
                Operation::send(position, immediate.is_some())
            }
            SendOp::Write { to, immediate } => {
                let reth = Reth { addr: to.addr, rkey: to.key, len: self.len };
                headers.reth = position.is_first().then_some(reth);
                headers.immediate = immediate.filter(|_| position.is_last());
                Operation::write(position, immediate.is_some())
            }
            SendOp::Read { from } => {
                let addr = from.addr.wrapping_add(offset.into());
                headers.reth = Some(Reth { addr, rkey: from.key, len: self.len - offset });
                Operation::ReadRequest
            }
            SendOp::Atomic { at, op } => {
                let (operation, swap_or_add, compare) = match op {
                    Atomic::CompareSwap { compare, swap } => {
                        (Operation::CompareSwap, swap, compare)
                    }
                    Atomic::FetchAdd(add) => (Operation::FetchAdd, add, 0),
                };
                headers.atomic =
                    Some(AtomicEth { addr: at.addr, rkey: at.key, swap_or_add, compare });
                operation
            }
        }
    }
}
