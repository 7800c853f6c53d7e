//! Executing one request packet. One that has to wait changes no state, so it can be tried again
//! later. One that fails may have placed bytes, and is not.

use rfx_wire::{Headers, Nak, Operation, Packet, Reth, feth};

use super::Responder;
use super::read_atomic::Request;
use super::rxe_stall::StallGuard;
use crate::digest::Sum;
use crate::host::Context;
use crate::limits::MAX_MESSAGE;
use crate::seq::Seq;
use crate::{
    Access, Arrival, Atomic, CommitMode, Completion, Event, Fault, Host, Kind, Reason,
    ReceiveRequest, Remote, Sge, Status,
};

/// Hardware may ask for no ACK within a message, so one is sent unasked this often.
const UNASKED_ACK_INTERVAL: u64 = 64;

#[derive(Debug, Clone, Copy)]
pub(super) enum Refusal {
    /// Something before it has to finish first.
    Wait,
    /// Its place holds an undecided message.
    Occupied,
    /// No receive is posted.
    NotReady,
    Fatal(Nak, Event),
    /// Fatal, and an rfx requester learns why its message was not committed.
    Reject(Reason, Event),
    /// Fatal, and told to the program by the completion of the receive that it was for.
    BadReceive(Nak, Status),
}

impl Refusal {
    pub const OVERRUN: Self = Self::Fatal(Nak::RemoteOperation, Event::Fatal);

    /// The packet's digest is wrong or missing.
    fn unsound(event: Event) -> Self {
        match event {
            Event::DigestMismatch => Self::Reject(Reason::DigestMismatch, event),
            _ => Self::Fatal(Nak::RemoteOperation, event),
        }
    }
}

const INVALID: Refusal = Refusal::Fatal(Nak::InvalidRequest, Event::InvalidRequest);
pub(super) const DENIED: Refusal = Refusal::Fatal(Nak::RemoteAccess, Event::AccessViolation);

/// A SEND or WRITE, as far as it has come. A SEND fills the oldest receive.
#[derive(Debug, Clone, Copy)]
pub(super) struct Message {
    pub first: Seq,
    placed: u32,
    write: Option<Reth>,
    srq: Option<u32>,
    /// It is a WRITE that fills a shadow buffer.
    staged: bool,
    pub stall_guard: StallGuard,
}

impl Responder {
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let operation = packet.headers.bth.opcode.operation().ok_or(INVALID)?;
        // Not even a WRITE overtakes a READ, so a READ sees nothing that was posted after it.
        if self.read_atomic.is_busy(operation == Operation::ReadRequest) || self.gate.is_full() {
            return Err(Refusal::Wait);
        }
        // A shadow takes no harm from bad bytes, so those are checked only once they lie there.
        if cx.digest.checks(packet)
            && !(packet.headers.digest.is_some() && self.message.is_some_and(|it| it.staged))
        {
            cx.digest.admit(cx.host, packet).map_err(Refusal::unsound)?;
        }
        if operation.position().is_first() == self.message.is_some() {
            return Err(INVALID);
        }
        if let Some(srq) = packet.headers.xrceth {
            if self.message.is_some_and(|message| message.srq != Some(srq)) {
                return Err(INVALID);
            }
            cx.host.select(srq).map_err(|_| DENIED)?;
        }
        // The program may yet have to find an undecided WRITE by the key that this invalidates.
        if packet.headers.ieth.is_some() && !self.gate.is_open() {
            return Err(Refusal::Wait);
        }
        if operation.is_send() || operation.is_write() {
            return self.execute_message(cx, operation, packet);
        }

        if !self.gate.is_open() {
            return Err(Refusal::Wait);
        }
        let request = execute_fetch(cx, operation, packet)?;
        let (first, msn) = (self.gate.next(), self.gate.msn().next());
        self.read_atomic.push(cx, request, first, msn, packet.headers.digest.is_some());
        self.leave_ack_to_result();
        Ok(())
    }

    /// The receive that the next message fills, taken from the shared queue if need be.
    #[inline]
    pub(super) fn next_receive(
        &mut self,
        host: &mut impl Host,
    ) -> Result<&ReceiveRequest, Refusal> {
        if self.receives.is_empty() {
            self.receives.extend(host.take_receive());
        }
        self.receives.front().ok_or(Refusal::NotReady)
    }

    #[inline(always)]
    fn execute_message(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let position = operation.position();
        let Headers { reth: write, xrceth: srq, ieth, .. } = packet.headers;
        let stall_guard = StallGuard::default();
        let fresh =
            Message { first: self.gate.next(), placed: 0, write, srq, staged: false, stall_guard };
        let mut message = self.message.unwrap_or(fresh);
        let mtu = cx.params.mtu.bytes() as usize;
        let least = if position.is_last() { usize::from(!position.is_first()) } else { mtu };
        if !(least..=mtu).contains(&packet.payload.len())
            || operation.is_write() != message.write.is_some()
        {
            return Err(INVALID);
        }

        let end = message.placed + packet.payload.len() as u32;
        if end > MAX_MESSAGE {
            return Err(INVALID);
        }
        match message.write {
            Some(reth) => {
                if if position.is_last() { end != reth.len } else { end >= reth.len } {
                    return Err(INVALID);
                }
                self.place_write(cx, reth, &mut message, packet)?;
            }
            None => {
                if (position.is_first() || position.is_last()) && self.claims_places(cx.host) {
                    // Only the last packet tells how much of the receive the message takes.
                    self.claim_buffers(cx.host, if position.is_last() { end } else { u32::MAX })?;
                }
                self.place_send(cx, message.placed, packet.payload)?;
            }
        }
        if cx.digest.checks(packet) && !message.staged {
            self.read_back(cx, &message, packet)?;
        }
        message.placed = end;
        if let Some(key) = ieth {
            cx.host.invalidate(key).map_err(|_| DENIED)?;
        }

        if position.is_last() {
            return self.finish(cx, message, packet);
        }
        message.stall_guard.on_packet(&packet.headers.bth);
        self.message = Some(message);
        let packets = self.gate.next() + 1 - message.first;
        if packet.headers.bth.ack_req || packets.is_multiple_of(UNASKED_ACK_INTERVAL) {
            self.ack_placed();
        }
        Ok(())
    }

    #[inline(always)]
    fn place_write(
        &mut self,
        cx: &mut Context<impl Host>,
        reth: Reth,
        message: &mut Message,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let offset = message.placed;
        if offset == 0 {
            // A transfer counts each packet as it comes, so none of them may wait in a shadow.
            message.staged = reth.len > 0
                && cx.host.is_staged(reth.rkey, reth.addr)
                && !cx.host.tracks(reth.rkey);
            // The whole range is checked first, so that a WRITE that runs out of it touches nothing.
            // If one copy follows at once and takes it all, that is the check.
            let is_one_copy = packet.headers.bth.opcode.operation() == Some(Operation::WriteOnly)
                && !message.staged;
            if is_one_copy && !self.claims_places(cx.host) {
                check_request(cx, reth, Access::REMOTE_WRITE)?;
            } else {
                check_range(cx, reth, Access::REMOTE_WRITE)?;
            }
        }
        if packet.headers.immediate.is_some() {
            self.next_receive(cx.host)?;
        }
        if packet.payload.is_empty() {
            return Ok(());
        }
        // The last packet claims too, in case the mode has changed since the first.
        let is_edge = offset == 0 || offset + packet.payload.len() as u32 == reth.len;
        let in_shadow = message.staged && self.is_explicit();
        if is_edge && self.claims_places(cx.host) {
            let range = Sge { addr: reth.addr, len: reth.len, key: reth.rkey };
            self.reservations.claim(
                cx.host,
                [range].into_iter(),
                Access::REMOTE_WRITE,
                in_shadow,
            )?;
        }
        if offset == 0 && message.staged {
            self.open_shadow(cx, reth.len)?;
        }
        if let Some(shadows) = self.shadows.as_mut().filter(|_| message.staged) {
            return shadows.append(cx, packet).map_err(Refusal::unsound);
        }
        let addr = reth.addr.wrapping_add(offset.into());
        cx.host.write(reth.rkey, addr, packet.payload, Access::REMOTE_WRITE).map_err(|_| DENIED)
    }

    #[inline]
    fn is_explicit(&self) -> bool {
        self.gate.settings().mode == CommitMode::Explicit
    }

    /// Whether a message could meet an undecided one where it is placed.
    #[inline]
    pub(super) fn claims_places(&self, host: &impl Host) -> bool {
        self.is_explicit() || host.shares_claims()
    }

    /// Claims the first `len` bytes of the receive that the message fills.
    #[inline(never)]
    pub(super) fn claim_buffers(&mut self, host: &mut impl Host, len: u32) -> Result<(), Refusal> {
        self.next_receive(host)?;
        self.reservations.claim(
            host,
            self.receives[0].buffers.prefix(len),
            Access::LOCAL_WRITE,
            false,
        )
    }

    /// Checks the bytes of `packet`, the next of `message`, where they now lie.
    #[inline(never)]
    fn read_back(
        &self,
        cx: &mut Context<impl Host>,
        message: &Message,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let sum = Sum::of_memory(packet.payload.len(), |into| match message.write {
            Some(reth) => {
                let addr = reth.addr.wrapping_add(message.placed.into());
                cx.host.read(reth.rkey, addr, into, Access::REMOTE_WRITE)
            }
            None => {
                self.receives.front().ok_or(Fault)?.buffers.gather(cx.host, message.placed, into)
            }
        });
        sum.or(Err(DENIED))?.verify(cx.host, packet).map_err(Refusal::unsound)
    }

    #[inline(always)]
    pub(super) fn place_send(
        &mut self,
        cx: &mut Context<impl Host>,
        offset: u32,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let buffers = &self.next_receive(cx.host)?.buffers;
        if u64::from(offset) + payload.len() as u64 > buffers.bytes() {
            return Err(Refusal::BadReceive(Nak::InvalidRequest, Status::LocalLength));
        }
        buffers
            .scatter(cx.host, offset, payload)
            .map_err(|_| Refusal::BadReceive(Nak::RemoteOperation, Status::LocalProtection))
    }

    /// Tells the program of a whole message, and acknowledges it unless the gate will hold it.
    #[inline(always)]
    fn finish(
        &mut self,
        cx: &mut Context<impl Host>,
        message: Message,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let (immediate, solicited) = (packet.headers.immediate, packet.headers.bth.solicited);
        let consumes = message.write.is_none() || immediate.is_some();
        let receive = self.receives.front().filter(|_| consumes).map(|receive| receive.id);
        let held = self.gate.number_for(packet);
        let arrival = held.filter(|_| self.is_explicit());

        if let (true, Some(to), Some(shadows)) = (message.staged, message.write, &mut self.shadows)
        {
            match arrival {
                Some(seq) => shadows.hold(seq, to),
                None => shadows.publish_now(cx, to)?,
            }
        }
        if let Some(id) = receive {
            let kind = if message.write.is_some() { Kind::ReceiveWrite } else { Kind::Receive };
            let completion = Completion::new(id, kind, Status::Success, message.placed);
            cx.host
                .complete(Completion {
                    immediate,
                    solicited,
                    invalidated: packet.headers.ieth,
                    held,
                    ..completion
                })
                .map_err(|_| Refusal::OVERRUN)?;
            self.receives.pop_front();
        }
        if held.is_none() {
            self.ack_placed();
        }
        self.reservations.end_message(cx.host, arrival);
        if let Some(seq) = arrival {
            let written = message.write.map(|reth| Remote { addr: reth.addr, key: reth.rkey });
            let len = message.placed;
            cx.host.arrive(Arrival { seq, len, written, receive, immediate, solicited });
        }
        self.message = None;
        Ok(())
    }

    /// Behind a held message, the ACK would only repeat itself: the commit will cover this one.
    #[inline(always)]
    fn ack_placed(&mut self) {
        if self.gate.is_open() {
            self.owed.ack(false);
        }
    }
}

/// Executes a request that has a response of its own.
#[inline(never)]
fn execute_fetch(
    cx: &mut Context<impl Host>,
    operation: Operation,
    packet: &Packet,
) -> Result<Request, Refusal> {
    let Headers { reth, atomic, xrceth, feth, .. } = packet.headers;
    let payload_len = if operation == Operation::AtomicWrite { 8 } else { 0 };
    if cx.params.max_dest_rd_atomic == 0 || packet.payload.len() != payload_len {
        return Err(INVALID);
    }
    match (operation, reth, atomic) {
        (Operation::ReadRequest, Some(reth), _) => {
            check_range(cx, reth, Access::REMOTE_READ).map(|()| Request::Read(reth, xrceth))
        }
        (Operation::AtomicWrite, Some(reth), _) if reth.len == 8 && reth.addr.is_multiple_of(8) => {
            check_range(cx, reth, Access::REMOTE_WRITE)?;
            let written =
                cx.host.store(reth.rkey, reth.addr, packet.payload.try_into().or(Err(INVALID))?);
            written.map(|()| Request::Done(operation, reth)).map_err(|_| DENIED)
        }
        // Requests take effect in order, so all before it are visible already. Nothing here can
        // make them persistent.
        (Operation::Flush, Some(reth), _) => {
            if !cx.params.access.contains(Access::REMOTE_FLUSH) {
                return Err(INVALID);
            }
            let checked = match feth.ok_or(INVALID)? {
                bits if bits & !feth::WHOLE_REGION != feth::GLOBAL => return Err(DENIED),
                feth::GLOBAL if reth.len > 0 => {
                    cx.host.check(reth.rkey, reth.addr, reth.len, Access::REMOTE_FLUSH)
                }
                _ => cx.host.check_key(reth.rkey, Access::REMOTE_FLUSH),
            };
            checked.map(|()| Request::Done(operation, reth)).map_err(|_| DENIED)
        }
        (_, _, Some(request))
            if cx.params.access.contains(Access::REMOTE_ATOMIC)
                && request.addr.is_multiple_of(8) =>
        {
            let op = match operation {
                Operation::FetchAdd => Atomic::FetchAdd(request.swap_or_add),
                _ => Atomic::CompareSwap { compare: request.compare, swap: request.swap_or_add },
            };
            let original = cx.host.atomic(request.rkey, request.addr, op).map_err(|_| DENIED)?;
            Ok(Request::Atomic { operation, request, original })
        }
        _ => Err(INVALID),
    }
}

/// Checks a WRITE's or READ's range. An empty one has no key or address to check.
#[inline(always)]
fn check_range(cx: &mut Context<impl Host>, reth: Reth, access: Access) -> Result<(), Refusal> {
    check_request(cx, reth, access)?;
    if reth.len == 0 {
        return Ok(());
    }
    cx.host.check(reth.rkey, reth.addr, reth.len, access).map_err(|_| DENIED)
}

/// Checks what the queue pair itself allows of a WRITE or READ.
#[inline]
fn check_request<H>(cx: &Context<H>, reth: Reth, access: Access) -> Result<(), Refusal> {
    if cx.params.access.contains(access) && reth.len <= MAX_MESSAGE { Ok(()) } else { Err(INVALID) }
}
