//! One entry of the send queue, and its packets.

use std::hint::cold_path;

use rfx_wire::{
    AtomicEth, Bth, Deth, Features, Marks, Mtu, Operation, Packet, PacketWriter, Position, Qpn,
    Reth, feth,
};

use crate::digest::Sum;
use crate::host::Context;
use crate::params::KEEP_REPLY;
use crate::seq::Seq;
use crate::{
    Access, Atomic, Completion, Data, DigestState, Fault, Host, Kind, Remote, SendFlags, SendOp,
    SendRequest, Sge, Status, Target,
};

/// Within a message, every so many packets ask for an ACK, to keep the window moving.
const ACK_REQUEST_INTERVAL: u32 = 32;

/// The most header bytes of a SEND or WRITE: BTH, DETH, RETH and immediate.
const MAX_REQUEST_HEADERS: usize = 40;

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
    kind: Kind,
    traits: Traits,
    marks: Marks,
}

bitflags::bitflags! {
    /// What sets work apart from a plain SEND or WRITE.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    struct Traits: u8 {
        const FENCED = 1;
        const FETCHES = 2;
        const LOCAL = 4;
        const MARKED = 8;
        /// Its local memory could not be reached.
        const FAULTED = 16;
        /// It has several packets, or more headers than a BTH and a RETH, or solicits an event.
        const INVOLVED = 32;
    }
}

impl Wqe {
    #[inline(always)]
    pub fn new(request: SendRequest, target: Target, len: u32, first: Seq, mtu: Mtu) -> Self {
        let is_simple = matches!(
            request.op,
            SendOp::Send { immediate: None } | SendOp::Write { immediate: None, .. }
        ) && matches!(target, Target::Peer)
            && !matches!(request.data, Data::Chunks(_))
            && !request.flags.intersects(SendFlags::FENCE | SendFlags::SOLICITED)
            && len <= mtu.bytes();
        let (mut traits, mut packets) = (Traits::empty(), 1);
        if !is_simple {
            cold_path();
            traits = Traits::INVOLVED;
            traits.set(Traits::FENCED, request.flags.contains(SendFlags::FENCE));
            traits.set(Traits::FETCHES, request.op.fetches());
            traits.set(Traits::LOCAL, request.op.is_local());
            packets = if request.op.is_local() { 0 } else { mtu.packets(len) };
        }
        let kind = request.op.kind();
        Self {
            request,
            target,
            len,
            first,
            end: first + packets,
            kind,
            traits,
            marks: Marks::empty(),
        }
    }

    /// Whether it is a SEND or WRITE that only the window can hold back.
    #[inline]
    pub fn is_ordinary(&self) -> bool {
        (self.traits - Traits::INVOLVED).is_empty()
    }

    /// Whether it is also one packet, with no more headers than its operation needs.
    #[inline(always)]
    pub fn is_simple(&self) -> bool {
        self.traits.is_empty()
    }

    #[inline]
    pub fn is_faulted(&self) -> bool {
        self.traits.contains(Traits::FAULTED)
    }

    pub fn set_faulted(&mut self) {
        self.traits |= Traits::FAULTED;
    }

    #[inline]
    pub fn marks(&self) -> Marks {
        self.marks
    }

    pub fn set_marks(&mut self, marks: Marks) {
        self.marks = marks;
        self.traits.set(Traits::MARKED, !marks.is_empty());
    }

    pub fn id(&self) -> u64 {
        self.request.id
    }

    #[inline]
    pub fn is_local(&self) -> bool {
        self.traits.contains(Traits::LOCAL)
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
        self.traits.contains(Traits::FETCHES)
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
        self.traits.contains(Traits::FENCED)
    }

    #[inline]
    pub fn is_signaled(&self) -> bool {
        self.request.flags.contains(SendFlags::SIGNALED)
    }

    #[inline(always)]
    pub fn completion(&self, status: Status) -> Completion {
        let len = if status == Status::Success { self.len } else { 0 };
        Completion { is_receive: false, ..Completion::new(self.request.id, self.kind, status, len) }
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

    /// Writes packet `seq`, and returns its length. For a READ, that is the request for all from
    /// `seq` on.
    ///
    /// Given an `extent`, it may write only the headers, and say there where the payload is.
    #[inline(never)]
    pub fn emit(
        &self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        buffer: &mut [u8],
        extent: Option<&mut Option<Extent>>,
    ) -> Result<usize, Fault> {
        self.emit_as::<false>(cx, seq, buffer, extent)
    }

    /// As [`Self::emit`]. If it is known to be `SIMPLE`, what that rules out is compiled out.
    #[inline(always)]
    pub fn emit_as<const SIMPLE: bool>(
        &self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        buffer: &mut [u8],
        extent: Option<&mut Option<Extent>>,
    ) -> Result<usize, Fault> {
        let (offset, len) = if SIMPLE { (0, self.len) } else { self.span(seq, cx.params.mtu) };
        let position = Position::new(offset == 0, SIMPLE || seq + 1 == self.end);
        let mut writer = PacketWriter::new(&mut buffer[..MAX_REQUEST_HEADERS]);
        let dest_qp = if SIMPLE { cx.params.dest_qp } else { self.write_target(cx, &mut writer) };
        let is_last = position.is_last();
        let (operation, fills_receive) = match self.request.op {
            SendOp::Send { immediate } => {
                let immediate = immediate.filter(|_| !SIMPLE);
                writer.put(immediate.filter(|_| is_last));
                (Operation::send(position, immediate.is_some()), true)
            }
            SendOp::Write { to, immediate } => {
                let immediate = immediate.filter(|_| !SIMPLE);
                writer.put(range(to, self.len).filter(|_| position.is_first()));
                writer.put(immediate.filter(|_| is_last));
                (Operation::write(position, immediate.is_some()), immediate.is_some())
            }
            _ if SIMPLE => unreachable!("simple work is a SEND or a WRITE"),
            SendOp::SendInvalidate { key } => {
                writer.put(is_last.then_some(key));
                (Operation::send_invalidate(position), true)
            }
            _ => return self.emit_fetch(cx, seq, buffer),
        };
        let solicited = !SIMPLE
            && self.request.flags.contains(SendFlags::SOLICITED)
            && is_last
            && fills_receive;
        let asks = is_last || (seq + 1 - self.first).is_multiple_of(ACK_REQUEST_INTERVAL.into());
        let ack_req = asks && cx.is_reliable();
        let bth = Bth { dest_qp, solicited, ack_req, ..cx.request_bth(operation, seq) };
        let headers_len = writer.finish(bth);
        if !SIMPLE && !self.marks.is_empty() && cx.negotiation.has(Features::REFLECTION) {
            Bth::set_marks(buffer, self.marks - KEEP_REPLY);
        }

        match (&self.request.data, self.request.op) {
            // The peer must not act on a request that is bound to fail here.
            (Data::Registered(list), _) if position == Position::First => {
                list.check(cx.host, Access::empty())?;
            }
            (Data::Chunks(chunks), SendOp::Write { to, .. }) if !SIMPLE => {
                return chunks.emit(cx, to, seq, (offset, len), buffer);
            }
            _ => {}
        }
        if len as usize >= LEAST_EXTENT
            && len.is_multiple_of(4)
            && let Some(extent) = extent
            && cx.digest.state(cx.negotiation) != DigestState::EndToEnd
            && let Data::Registered(list) = &self.request.data
            && let Some(sge) = list.contiguous(offset, len)
        {
            *extent = Some(Extent { sge, seq });
            return Ok(headers_len);
        }
        self.add_payload(cx, (offset, len as usize), headers_len, buffer)
    }

    /// As [`Self::emit`], for a request that has a response of its own.
    #[inline(never)]
    fn emit_fetch(
        &self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        buffer: &mut [u8],
    ) -> Result<usize, Fault> {
        let (offset, len) = self.span(seq, cx.params.mtu);
        // As on other devices, the buffers for a result are checked only when that arrives.
        let len = if self.request.op.has_result() { 0 } else { len };
        let mut writer = PacketWriter::new(buffer);
        self.write_target(cx, &mut writer);
        let operation = self.write_fetch(offset, &mut writer).ok_or(Fault)?;
        let headers_len = writer.finish(Bth { ack_req: true, ..cx.request_bth(operation, seq) });
        self.add_payload(cx, (offset, len as usize), headers_len, buffer)
    }

    /// Completes the packet whose headers start `buffer`, and returns its length.
    #[inline(always)]
    fn add_payload(
        &self,
        cx: &mut Context<impl Host>,
        (offset, len): (u32, usize),
        mut headers_len: usize,
        buffer: &mut [u8],
    ) -> Result<usize, Fault> {
        if cx.digest.state(cx.negotiation) == DigestState::EndToEnd {
            headers_len = self.add_digest(cx.host, (offset, len), headers_len, buffer)?;
        }
        let (packet_len, payload) = PacketWriter::pad(buffer, headers_len, len);
        match &self.request.data {
            Data::Registered(list) => list.gather(cx.host, offset, payload)?,
            Data::Inline(bytes) => payload.copy_from_slice(&bytes[offset as usize..][..len]),
            Data::Chunks(_) => {
                cold_path();
                return Err(Fault);
            }
        }
        Ok(packet_len)
    }

    /// Writes the headers that start `buffer` again, with a digest of them and of the payload.
    /// Returns their new length.
    #[cold]
    fn add_digest(
        &self,
        host: &mut impl Host,
        (offset, len): (u32, usize),
        headers_len: usize,
        buffer: &mut [u8],
    ) -> Result<usize, Fault> {
        let mut headers = Packet::parse(&buffer[..headers_len]).or(Err(Fault))?.headers;
        self.sum(host, offset, len)?.attach(&mut headers);
        Ok(headers.emit(0, buffer).0)
    }

    /// Digests part of its local buffers, by a reading of them that no frame has a part in.
    pub fn sum(&self, host: &mut impl Host, offset: u32, len: usize) -> Result<Sum, Fault> {
        match &self.request.data {
            Data::Registered(list) => Sum::of_memory(len, |into| list.gather(host, offset, into)),
            Data::Inline(bytes) => Ok(Sum::of(&bytes[offset as usize..][..len])),
            Data::Chunks(_) => Err(Fault),
        }
    }

    /// Writes the header that names its target, if it has one. Returns the queue pair that it is for.
    #[inline(always)]
    fn write_target(&self, cx: &Context<impl Host>, writer: &mut PacketWriter) -> Qpn {
        match self.target {
            Target::Peer => {}
            Target::Srq(number) => {
                cold_path();
                writer.put(Some(number));
            }
            Target::Datagram { source, destination, qkey } => {
                cold_path();
                let qkey = if qkey >> 31 == 0 { qkey } else { cx.params.qkey };
                writer.put(Some(Deth { qkey, source_qp: source }));
                return destination;
            }
        }
        cx.params.dest_qp
    }

    /// Writes a fetch's own headers.
    #[inline]
    fn write_fetch(&self, offset: u32, writer: &mut PacketWriter) -> Option<Operation> {
        Some(match self.request.op {
            SendOp::AtomicWrite { at } => {
                writer.put(range(at, self.len));
                Operation::AtomicWrite
            }
            SendOp::Flush { at, len, placement } => {
                writer.put(Some(u32::from(placement) | len.map_or(feth::WHOLE_REGION, |_| 0)));
                writer.put(range(at, len.unwrap_or(0)));
                Operation::Flush
            }
            SendOp::Read { from } => {
                let addr = from.addr.wrapping_add(offset.into());
                writer.put(range(Remote { addr, ..from }, self.len - offset));
                Operation::ReadRequest
            }
            SendOp::Atomic { at, op } => {
                let (operation, swap_or_add, compare) = match op {
                    Atomic::CompareSwap { compare, swap } => {
                        (Operation::CompareSwap, swap, compare)
                    }
                    Atomic::FetchAdd(add) => (Operation::FetchAdd, add, 0),
                };
                writer.put(Some(AtomicEth { addr: at.addr, rkey: at.key, swap_or_add, compare }));
                operation
            }
            _ => return None,
        })
    }
}

#[inline(always)]
fn range(at: Remote, len: u32) -> Option<Reth> {
    Some(Reth { addr: at.addr, rkey: at.key, len })
}
