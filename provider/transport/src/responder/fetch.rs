//! Executing the requests that have a response of their own: READ, FLUSH and the atomics.

use rfx_wire::{Extension, Operation, PacketView, feth};

use super::Responder;
use super::execute::check_range;
use super::read_atomic::Request;
use super::refusal::{DENIED, INVALID, Refusal};
use crate::host::Context;
use crate::{Access, Atomic, Host};

impl Responder {
    #[inline(never)]
    pub(super) fn execute_fetch(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let operation = packet.operation().ok_or(INVALID)?;
        if packet.is_first() == self.message.is_some() {
            return Err(INVALID);
        }
        if !self.gate.is_open() {
            return Err(Refusal::Wait);
        }
        let request = fetch(cx, operation, packet)?;
        let (first, msn) = (self.gate.next(), self.gate.msn().next());
        self.read_atomic.push(cx, request, first, msn, packet.has(Extension::Digest));
        self.leave_ack_to_result();
        Ok(())
    }
}

/// Checks a READ, or carries out any other request that has a response of its own.
#[inline]
fn fetch(
    cx: &mut Context<impl Host>,
    operation: Operation,
    packet: &PacketView,
) -> Result<Request, Refusal> {
    let payload_len = if operation == Operation::AtomicWrite { 8 } else { 0 };
    if cx.params.max_dest_rd_atomic == 0 || packet.payload.len() != payload_len {
        return Err(INVALID);
    }
    match (operation, packet.reth(), packet.atomic()) {
        (Operation::ReadRequest, Some(reth), _) => check_range(cx, reth, Access::REMOTE_READ)
            .map(|()| Request::Read(reth, packet.xrceth())),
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
            let checked = match packet.feth().ok_or(INVALID)? {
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
