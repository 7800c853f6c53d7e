//! Executing one request packet. One that has to wait changes no state, so it can be tried again
//! later. One that fails may have placed bytes, and is not.

use std::hint::cold_path;

use rfx_wire::{Extension, Nak, Operation, PacketView, Reth};

use super::Responder;
use super::refusal::{DENIED, INVALID, Refusal, invalid};
use super::rxe_stall::StallGuard;
use crate::digest::Sum;
use crate::host::Context;
use crate::limits::MAX_MESSAGE;
use crate::seq::Seq;
use crate::{
    Access, Arrival, CommitMode, Completion, Fault, Host, Kind, ReceiveRequest, Remote, Sge, Status,
};

/// Hardware may ask for no ACK within a message, so one is sent unasked this often.
const UNASKED_ACK_INTERVAL: u64 = 64;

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
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        // Not even a WRITE overtakes a READ, so a READ sees nothing that was posted after it.
        let is_read = packet.operation() == Some(Operation::ReadRequest);
        if !cx.is_usual && (self.read_atomic.is_busy(is_read) || self.gate.is_full()) {
            return Err(packet.operation().map_or(INVALID, |_| Refusal::Wait));
        }
        let is_checked = cx.digest.checks(packet);
        if cx.rarely(is_checked || packet.has(Extension::Xrceth) || packet.has(Extension::Ieth)) {
            self.admit(&mut cx.spill(), &packet.spill())?;
            if let Some(srq) = packet.xrceth().filter(|&srq| cx.host.is_elsewhere(srq)) {
                return self.execute_elsewhere(&mut cx.spill(), srq, &packet.spill());
            }
        }
        self.execute_admitted(cx, packet)
    }

    #[inline(always)]
    pub(super) fn execute_admitted(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        if packet.is_write() {
            self.execute_write(cx, packet)
        } else if !cx.rarely(!packet.is_send()) {
            self.execute_send(cx, packet)
        } else {
            self.execute_fetch(&mut cx.spill(), &packet.spill())
        }
    }

    /// Acts on the headers that few packets have, and on a digest that is missing.
    #[inline(never)]
    fn admit(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> Result<(), Refusal> {
        packet.operation().ok_or(INVALID)?;
        // A shadow takes no harm from bad bytes, so those are checked only once they lie there.
        if cx.digest.checks(packet)
            && !(packet.has(Extension::Digest) && self.message.is_some_and(|it| it.staged))
        {
            cx.digest.admit(cx.host, packet).map_err(Refusal::unsound)?;
        }
        if packet.is_first() == self.message.is_some() {
            return Err(INVALID);
        }
        if let Some(srq) = packet.xrceth() {
            if self.message.is_some_and(|message| message.srq != Some(srq)) {
                return Err(INVALID);
            }
            if !cx.host.is_elsewhere(srq) {
                cx.host.select(srq).map_err(|_| DENIED)?;
            }
        }
        // The program may yet have to find an undecided WRITE by the key that this invalidates.
        if packet.has(Extension::Ieth) && !self.gate.is_open() {
            return Err(Refusal::Wait);
        }
        Ok(())
    }

    /// The receive that the next message fills, taken from the shared queue if need be.
    #[inline(always)]
    pub(super) fn next_receive(
        &mut self,
        host: &mut impl Host,
    ) -> Result<&ReceiveRequest, Refusal> {
        if self.receives.is_empty() {
            self.take_shared_receive(host);
        }
        self.receives.front().ok_or(Refusal::NotReady)
    }

    #[cold]
    fn take_shared_receive(&mut self, host: &mut impl Host) {
        host.take_receive().into_iter().for_each(|receive| self.receives.push_back(receive));
    }

    #[inline(always)]
    fn execute_send(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let offset = match (&self.message, packet.is_first()) {
            (None, true) => 0,
            (Some(Message { write: None, placed, .. }), false) => *placed,
            _ => return Err(invalid()),
        };
        let end = end_of(cx, packet, offset)?;
        if self.claims_places(cx) && (packet.is_first() || packet.is_last()) {
            // Only the last packet tells how much of the receive the message takes.
            self.claim_buffers(cx.host, if packet.is_last() { end } else { u32::MAX })?;
        }
        self.place_send(cx, offset, packet.payload)?;
        if cx.rarely(cx.digest.checks(packet)) {
            self.read_back(&mut cx.spill(), (None, offset), &packet.spill())?;
        }
        if let Some(key) = cx.rare(packet.ieth()) {
            cx.host.invalidate(key).map_err(|_| DENIED)?;
        }
        self.go_on(cx, (None, false), end, packet)
    }

    #[inline(always)]
    fn execute_write(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        // Only the first packet has a RETH.
        let (reth, offset, mut staged) = match (&self.message, packet.reth()) {
            (None, Some(reth)) => (reth, 0, false),
            (&Some(Message { write: Some(reth), placed, staged, .. }), None) => {
                (reth, placed, staged)
            }
            _ => return Err(invalid()),
        };
        let end = end_of(cx, packet, offset)?;
        if if packet.is_last() { end != reth.len } else { end >= reth.len } {
            return Err(invalid());
        }
        if offset == 0 {
            check_request(cx, reth, Access::REMOTE_WRITE)?;
            // A transfer counts each packet as it comes, so none of them may wait in a shadow.
            staged = cx.host.is_staged(reth.rkey, reth.addr)
                && reth.len > 0
                && !cx.host.tracks(reth.rkey);
            // The whole range is checked first, so that a WRITE that runs out of it touches nothing.
            // If one copy follows at once and takes it all, that is the check.
            if !packet.is_last() {
                check_range(cx, reth, Access::REMOTE_WRITE)?;
            }
        }
        let claims = self.claims_places(cx);
        if staged || claims || packet.has(Extension::Immediate) {
            cold_path();
            self.make_room(&mut cx.lend(), (reth, staged), (offset, claims), &packet.spill())?;
        }
        if let (true, Some(shadows)) = (staged, &mut self.shadows) {
            cold_path();
            shadows.append(&mut cx.lend(), &packet.spill()).map_err(Refusal::unsound)?;
        } else {
            if !packet.payload.is_empty() {
                let addr = reth.addr.wrapping_add(offset.into());
                let placed = cx.host.write(reth.rkey, addr, packet.payload, Access::REMOTE_WRITE);
                placed.map_err(|_| DENIED)?;
            }
            if cx.rarely(cx.digest.checks(packet)) {
                self.read_back(&mut cx.spill(), (Some(reth), offset), &packet.spill())?;
            }
        }
        self.go_on(cx, (Some(reth), staged), end, packet)
    }

    /// Gets the receive, the claim and the shadow that a WRITE's packet needs before it is placed.
    #[inline(never)]
    fn make_room(
        &mut self,
        cx: &mut Context<impl Host>,
        (reth, staged): (Reth, bool),
        (offset, claims): (u32, bool),
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        if packet.is_first() && packet.is_last() {
            check_range(cx, reth, Access::REMOTE_WRITE)?;
        }
        if packet.has(Extension::Immediate) {
            self.next_receive(cx.host)?;
        }
        if packet.payload.is_empty() {
            return Ok(());
        }
        // The last packet claims too, in case the mode has changed since the first.
        if claims && (packet.is_first() || packet.is_last()) {
            let range = [Sge { addr: reth.addr, len: reth.len, key: reth.rkey }];
            let in_shadow = staged && self.is_explicit();
            self.reservations.claim(cx.host, range.into_iter(), Access::REMOTE_WRITE, in_shadow)?;
        }
        if offset == 0 && staged { self.open_shadow(cx, reth.len) } else { Ok(()) }
    }

    /// `packet` has been placed, and with it `placed` bytes of its message.
    #[inline(always)]
    fn go_on(
        &mut self,
        cx: &mut Context<impl Host>,
        (write, staged): (Option<Reth>, bool),
        placed: u32,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        if packet.is_last() {
            return self.finish(cx, (write, staged), placed, packet);
        }
        cold_path();
        let (first, srq, stall_guard) = (self.gate.next(), packet.xrceth(), StallGuard::default());
        let message =
            self.message.get_or_insert(Message { first, placed, write, srq, staged, stall_guard });
        message.placed = placed;
        message.stall_guard.on_packet(packet);
        let packets = self.gate.next() + 1 - message.first;
        if packet.ack_req() || packets.is_multiple_of(UNASKED_ACK_INTERVAL) {
            self.ack_placed(cx);
        }
        Ok(())
    }

    #[inline]
    fn is_explicit(&self) -> bool {
        self.gate.settings().mode == CommitMode::Explicit
    }

    /// Whether a message could meet an undecided one where it is placed.
    #[inline(always)]
    pub(super) fn claims_places(&self, cx: &Context<impl Host>) -> bool {
        // Another worker may start to share claims at any time, which counts from the next packet.
        !cx.is_usual && (self.is_explicit() || cx.host.shares_claims())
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

    /// Checks the bytes of `packet`, which came at `offset` of a SEND or `write`, where they now lie.
    #[inline(never)]
    fn read_back(
        &self,
        cx: &mut Context<impl Host>,
        (write, offset): (Option<Reth>, u32),
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let sum = Sum::of_memory(packet.payload.len(), |into| match write {
            Some(reth) => {
                let addr = reth.addr.wrapping_add(offset.into());
                cx.host.read(reth.rkey, addr, into, Access::REMOTE_WRITE)
            }
            None => {
                self.receives.front().ok_or(Fault)?.buffers.read_received(cx.host, offset, into)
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
            cold_path();
            return Err(Refusal::BadReceive(Nak::InvalidRequest, Status::LocalLength));
        }
        buffers
            .receive(cx.host, offset, payload)
            .map_err(|_| Refusal::BadReceive(Nak::RemoteOperation, Status::LocalProtection))
    }

    /// Tells the program of a whole message, and acknowledges it unless the gate will hold it.
    #[inline(always)]
    fn finish(
        &mut self,
        cx: &mut Context<impl Host>,
        (write, staged): (Option<Reth>, bool),
        len: u32,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let held = cx.rare(self.gate.number_for(packet));
        let arrival = held.filter(|_| self.is_explicit());
        if let (true, Some(to), Some(shadows)) = (staged, write, &mut self.shadows) {
            match arrival {
                Some(seq) => shadows.hold(seq, to),
                None => shadows.publish_now(&mut cx.lend(), to)?,
            }
        }
        let mut receive = None;
        if write.is_none() || packet.has(Extension::Immediate) {
            let kind = if write.is_some() { Kind::ReceiveWrite } else { Kind::Receive };
            let immediate = packet.immediate().inspect(|_| cold_path());
            receive = self.receives.consume_front(
                #[inline(always)]
                |&ReceiveRequest { id, .. }| {
                    let completed = cx.host.complete(Completion {
                        immediate,
                        solicited: packet.solicited(),
                        invalidated: cx.rare(packet.ieth()),
                        held,
                        ..Completion::new(id, kind, Status::Success, len)
                    });
                    completed.ok().map(|()| id)
                },
            );
            receive.ok_or(Refusal::OVERRUN)?;
        }
        if held.is_none() {
            self.ack_placed(cx);
        }
        if cx.rarely(!self.reservations.is_idle()) {
            self.reservations.end_message(cx.host, arrival);
        }
        if let Some(seq) = arrival {
            let written = write.map(|reth| Remote { addr: reth.addr, key: reth.rkey });
            let (immediate, solicited) = (packet.immediate(), packet.solicited());
            cx.host.arrive(Arrival { seq, len, written, receive, immediate, solicited });
        }
        self.message = None;
        Ok(())
    }

    /// Behind a held message, the ACK would only repeat itself: the commit will cover this one.
    #[inline(always)]
    fn ack_placed(&mut self, cx: &Context<impl Host>) {
        if cx.is_usual {
            self.owed.ack_as_usual();
        } else if self.gate.is_open() {
            self.owed.ack(false);
        }
    }
}

/// Checks the length of a SEND's or WRITE's packet at `offset`, and returns where it ends.
#[inline(always)]
fn end_of<H>(cx: &Context<H>, packet: &PacketView, offset: u32) -> Result<u32, Refusal> {
    let (len, mtu) = (packet.payload.len(), cx.params.mtu.bytes() as usize);
    let fits = len <= mtu && (packet.is_last() || len == mtu);
    if !fits || offset > 0 && (len == 0 || offset + len as u32 > MAX_MESSAGE) {
        cold_path();
        return Err(Refusal::WrongLength { len: len as u32, is_last: packet.is_last() });
    }
    Ok(offset + len as u32)
}

/// Checks a WRITE's or READ's range. An empty one has no key or address to check.
#[inline(always)]
pub(super) fn check_range(
    cx: &mut Context<impl Host>,
    reth: Reth,
    access: Access,
) -> Result<(), Refusal> {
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
