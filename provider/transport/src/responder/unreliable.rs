//! Receiving on UC and UD queue pairs, which never answer: a message that is damaged, unwanted
//! or unexpected is dropped whole, unless it is a WRITE to a tracked range.

use rfx_wire::PacketView;

use super::Responder;
use super::refusal::Refusal;
use crate::host::Context;
use crate::{Access, Completion, Counter, DigestMode, Event, Host, Kind, Status};

/// The network header that takes the first bytes of a datagram's receive.
pub const GRH_LEN: usize = 40;

impl Responder {
    #[inline(never)]
    pub fn on_unreliable(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) {
        // No UC packet has a digest.
        let tracked = self.tracked.locate(cx, packet).filter(|_| cx.digest != DigestMode::Required);
        let executed = self.take_in_sequence(cx, packet);
        if let Some(at) = tracked
            && (executed
                || cx.host.write(at.key, at.addr, packet.payload, Access::REMOTE_WRITE).is_ok())
        {
            cx.host.placed(at, packet.payload.len() as u32);
        }
    }

    /// Plain UC. Returns whether the packet was executed.
    fn take_in_sequence(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> bool {
        let bth = packet.bth();
        let Some(operation) = bth.opcode.operation() else { return false };
        if operation.position().is_first() {
            // A message that was cut short leaves its receive to this one.
            self.forget_message(cx.host);
            self.gate.start(bth.psn);
        }
        if bth.psn != self.gate.next().psn() {
            self.forget_message(cx.host);
            cx.host.count(Counter::OutOfSequence);
            return false;
        }
        let outcome = self.execute(cx, packet);
        match outcome {
            Ok(()) => self.pass(cx, packet),
            Err(refusal) => self.drop_message(cx, refusal),
        }
        self.expected = self.gate.next();
        self.owed.cancel_ack();
        outcome.is_ok()
    }

    pub fn on_datagram(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
        grh: &[u8; GRH_LEN],
    ) {
        match self.place_datagram(cx, packet, grh) {
            Ok(()) => self.count(packet),
            Err(refusal) => self.drop_message(cx, refusal),
        }
    }

    fn place_datagram(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
        grh: &[u8; GRH_LEN],
    ) -> Result<(), Refusal> {
        let payload = packet.payload;
        let fits = payload.len() <= cx.params.mtu.bytes() as usize;
        let deth = packet.deth().filter(|deth| fits && deth.qkey == cx.params.qkey);
        let source = Some(deth.ok_or(Refusal::NotReady)?.source_qp);
        if cx.digest == DigestMode::Required {
            return Err(Refusal::NotReady);
        }
        let len = (GRH_LEN + payload.len()) as u32;
        if self.receives.is_empty()
            && let Some(receive) = cx.host.take_receive_for(len)
        {
            self.receives.push_back(receive);
        }
        // Anyone can send a datagram, so one that is too long must not use the receive up.
        if self.receives.front().is_none_or(|receive| receive.buffers.bytes() < len.into()) {
            return Err(Refusal::NotReady);
        }
        if self.claims_places(cx) {
            self.claim_buffers(cx.host, len)?;
        }
        self.place_send(cx, GRH_LEN as u32, payload)?;
        self.place_send(cx, 0, grh)?;

        self.forget_message(cx.host);
        let id = self.next_receive(cx.host)?.id;
        let completion = Completion {
            immediate: packet.immediate(),
            solicited: packet.solicited(),
            source,
            ..Completion::new(id, Kind::Receive, Status::Success, len)
        };
        cx.host.complete(completion).map_err(|_| Refusal::OVERRUN)?;
        self.receives.discard_front();
        Ok(())
    }

    #[inline]
    pub(super) fn forget_message(&mut self, host: &mut impl Host) {
        self.message = None;
        self.reservations.end_message(host, None);
    }

    /// Only a fault of our own program's ends the queue pair. Nothing that a sender does can.
    fn drop_message(&mut self, cx: &mut Context<impl Host>, refusal: Refusal) {
        self.forget_message(cx.host);
        cx.host.count(Counter::Unwanted);
        match refusal {
            Refusal::BadReceive(_, status) => {
                self.fail_receive(cx.host, status);
                if status != Status::LocalLength {
                    self.close_at_next(None);
                }
            }
            Refusal::Fatal(_, Event::Fatal) => {
                cx.host.raise(Event::Fatal);
                self.close_at_next(None);
            }
            Refusal::WrongLength { len, is_last } => cx.report_unequal_mtu(len, is_last),
            _ => {}
        }
    }
}
