//! The requester's part in digests: no request leaves, and no result counts, without the
//! protection that the program asked for.

use rfx_wire::{Extension, PacketView};

use super::{Failed, Requester};
use crate::digest::{Sum, mismatch};
use crate::host::Context;
use crate::negotiation::Negotiation;
use crate::{DigestMode, DigestState, Event, Host, Status};

impl Requester {
    /// Whether the next packet has to wait. With digests required and not to be had, it waits
    /// for the work before it, and then fails.
    #[inline]
    pub fn awaits_digests(&self, mode: DigestMode, negotiation: &Negotiation) -> bool {
        mode != DigestMode::Off
            && self.next >= self.sent
            && match mode.state(negotiation) {
                DigestState::Pending => true,
                DigestState::ReadBack => mode == DigestMode::Required && self.unacked < self.sent,
                _ => false,
            }
    }

    /// Call this before a packet is sent.
    #[inline]
    pub(super) fn require_digests(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        if cx.digest == DigestMode::Required
            && self.next >= self.sent
            && cx.digest.state(cx.negotiation) != DigestState::EndToEnd
        {
            cx.host.raise(Event::DigestMissing);
            return Err(self.fail(cx, Status::LocalOperation));
        }
        Ok(())
    }

    /// Checks a result's packet before any of it is placed.
    pub(super) fn admit_result(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Failed> {
        cx.digest.admit(cx.host, packet).map_err(|event| self.fail_unsound(cx, event))
    }

    /// Checks that the oldest request's buffers now hold `bytes`, which `packet` brought.
    pub(super) fn read_back(
        &mut self,
        cx: &mut Context<impl Host>,
        offset: u32,
        bytes: &[u8],
        packet: &PacketView,
    ) -> Result<(), Failed> {
        if !packet.has(Extension::Digest) {
            self.admit_result(cx, packet)?;
        }
        let placed = self.queue.front().and_then(|wqe| wqe.sum(cx.host, offset, bytes.len()).ok());
        if placed == Some(Sum::of(bytes)) {
            return Ok(());
        }
        let event = mismatch(cx.host);
        Err(self.fail_unsound(cx, event))
    }

    fn fail_unsound(&mut self, cx: &mut Context<impl Host>, event: Event) -> Failed {
        cx.host.raise(event);
        self.fail(cx, Status::BadResponse)
    }
}
