//! One entry of the send queue, and its packets.

use rfx_wire::{
    AtomicEth, Bth, Deth, Features, Headers, Marks, Mtu, Operation, Position, Reth, feth,
};

use crate::digest::Sum;
use crate::host::Context;
use crate::seq::Seq;
use crate::{
    Access, Atomic, Completion, Data, DigestState, Fault, Host, SendFlags, SendOp, SendRequest,
    Sge, Status, Target,
};

/// Within a message, every so many packets ask for an ACK, to keep the window moving.
const ACK_REQUEST_INTERVAL: u32 = 32;

/// A shorter payload is cheaper to copy than to describe.
const LEAST_EXTENT: usize = 256;

/// The payload of packet `seq`, where it lies in the program's memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Extent {
    pub sge: Sge,
    pub seq: Seq,
}

#[derive(Debug)]
pub(super) struct Wqe {
    request: SendRequest,
    target: Target,
    pub len: u32,
    /// Its packets. For a READ, those of the response.
    pub first: Seq,
    pub end: Seq,
    /// Its local memory could not be reached.
    pub faulted: bool,
    pub marks: Marks,
}

impl Wqe {
    #[inline]
    pub fn new(request: SendRequest, target: Target, len: u32, first: Seq, mtu: Mtu) -> Self {
        let packets = if request.op.is_local() { 0 } else { mtu.packets(len) };
        Self {
            request,
            target,
            len,
            first,
            end: first + packets,
            faulted: false,
            marks: Marks::empty(),
        }
    }

    pub fn id(&self) -> u64 {
        self.request.id
    }

    #[inline]
    pub fn is_local(&self) -> bool {
        self.first == self.end
    }

    /// Whether it is a SEND or WRITE, which a responder may hold.
    pub fn is_message(&self) -> bool {
        !self.fetches() && !self.is_local()
    }

    /// Carries out work that sends no packet.
    pub fn run_locally(&self, host: &mut impl Host) -> Result<(), Fault> {
        match &self.request.op {
            SendOp::Bind(binding) => host.bind(binding),
            SendOp::Invalidate { key } => host.invalidate(*key),
            _ => Err(Fault),
        }
    }

    #[inline]
    pub fn fetches(&self) -> bool {
        self.request.op.fetches()
    }

    /// Whether an atomic's ACK answers it. A READ response answers the other fetches.
    pub fn is_atomic(&self) -> bool {
        matches!(self.request.op, SendOp::Atomic { .. })
    }

    /// The offset and length of the bytes that response `seq` brings.
    pub fn result_span(&self, seq: Seq, mtu: Mtu) -> (u32, u32) {
        if self.request.op.has_result() { self.span(seq, mtu) } else { (0, 0) }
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
    fn span(&self, seq: Seq, mtu: Mtu) -> (u32, u32) {
        let offset = (seq - self.first) as u32 * mtu.bytes();
        (offset, mtu.bytes().min(self.len - offset))
    }

    /// Stores part of a READ's or atomic's result.
    pub fn place(&self, host: &mut impl Host, offset: u32, bytes: &[u8]) -> Result<(), Fault> {
        match &self.request.data {
            Data::Registered(list) => list.scatter(host, offset, bytes),
            Data::Inline(_) if bytes.is_empty() => Ok(()),
            Data::Inline(_) | Data::Chunks(_) => Err(Fault),
        }
    }

    /// Writes packet `seq`. For a READ, that is the request for all from `seq` on.
    ///
    /// If it `may_refer` to the payload, it may write only the headers, and return where that is.
    pub fn emit(
        &self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        may_refer: bool,
        buffer: &mut [u8],
    ) -> Result<(usize, Option<Extent>), Fault> {
        let (offset, len) = self.span(seq, cx.params.mtu);
        if let (Data::Chunks(chunks), SendOp::Write { to, .. }) =
            (&self.request.data, &self.request.op)
        {
            return chunks.emit(cx, *to, seq, (offset, len), buffer).map(|len| (len, None));
        }
        let position = Position::new(offset == 0, seq + 1 == self.end);
        // The peer must not act on a request that is bound to fail here.
        if let Data::Registered(list) = &self.request.data {
            if self.request.op.has_result() {
                list.check(cx.host, Access::LOCAL_WRITE)?;
            } else if position == Position::First {
                list.check(cx.host, Access::empty())?;
            }
        }

        let mut headers = Headers::default();
        let operation = self.describe(&mut headers, position, offset).ok_or(Fault)?;
        let wakes_receiver =
            position.is_last() && operation.is_send() || headers.immediate.is_some();
        headers.bth = Bth {
            solicited: wakes_receiver && self.request.flags.contains(SendFlags::SOLICITED),
            ack_req: cx.is_reliable()
                && (operation.position().is_last()
                    || (seq + 1 - self.first).is_multiple_of(ACK_REQUEST_INTERVAL.into())),
            ..cx.request_bth(operation, seq)
        };
        if !self.marks.is_empty() && cx.negotiation.has(Features::REFLECTION) {
            headers.bth.marks = self.marks;
        }
        match self.target {
            Target::Peer => {}
            Target::Srq(number) => headers.xrceth = Some(number),
            Target::Datagram { source, destination, qkey } => {
                let qkey = if qkey >> 31 == 0 { qkey } else { cx.params.qkey };
                headers.bth.dest_qp = destination;
                headers.deth = Some(Deth { qkey, source_qp: source });
            }
        }

        let len = if self.request.op.has_result() { 0 } else { len as usize };
        if cx.digest.state(cx.negotiation) == DigestState::EndToEnd {
            self.sum(cx.host, offset, len)?.attach(&mut headers);
        } else if may_refer
            && len >= LEAST_EXTENT
            && len.is_multiple_of(4)
            && let Data::Registered(list) = &self.request.data
            && let Some(sge) = list.contiguous(offset, len as u32)
        {
            return Ok((headers.emit(0, buffer).0, Some(Extent { sge, seq })));
        }
        let (packet_len, payload) = headers.emit(len, buffer);
        match &self.request.data {
            Data::Registered(list) => list.gather(cx.host, offset, payload)?,
            Data::Inline(bytes) => payload.copy_from_slice(&bytes[offset as usize..][..len]),
            Data::Chunks(_) => return Err(Fault),
        }
        Ok((packet_len, None))
    }

    /// Digests part of its local buffers, by a reading of them that no frame has a part in.
    pub fn sum(&self, host: &mut impl Host, offset: u32, len: usize) -> Result<Sum, Fault> {
        match &self.request.data {
            Data::Registered(list) => Sum::of_memory(len, |into| list.gather(host, offset, into)),
            Data::Inline(bytes) => Ok(Sum::of(&bytes[offset as usize..][..len])),
            Data::Chunks(_) => Err(Fault),
        }
    }

    /// Fills in the operation's own headers. Local work has none.
    #[inline]
    fn describe(
        &self,
        headers: &mut Headers,
        position: Position,
        offset: u32,
    ) -> Option<Operation> {
        Some(match self.request.op {
            SendOp::Bind(_) | SendOp::Invalidate { .. } => return None,
            SendOp::SendInvalidate { key } => {
                headers.ieth = position.is_last().then_some(key);
                match position {
                    Position::Last => Operation::SendLastInvalidate,
                    Position::Only => Operation::SendOnlyInvalidate,
                    _ => Operation::send(position, false),
                }
            }
            SendOp::AtomicWrite { at } => {
                headers.reth = Some(Reth { addr: at.addr, rkey: at.key, len: self.len });
                Operation::AtomicWrite
            }
            SendOp::Flush { at, len } => {
                headers.feth = Some(feth::GLOBAL | len.map_or(feth::WHOLE_REGION, |_| 0));
                headers.reth = Some(Reth { addr: at.addr, rkey: at.key, len: len.unwrap_or(0) });
                Operation::Flush
            }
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
        })
    }
}
