//! A queue pair under congestion control: marks, CNPs, and what the pacer lets out.

use rfx_wire::{Bth, Opcode, Operation, Packet, Service};

use super::{QueuePair, State};
use crate::{CongestionSettings, Counter, Host, Time};

/// No packet that is only an answer is longer.
const SMALL: usize = 128;

impl QueuePair {
    #[inline]
    pub fn congestion_settings(&self) -> &CongestionSettings {
        self.congestion.settings()
    }

    /// They take effect at once, and outlast a reset. The error says which is out of range.
    pub fn set_congestion_settings(&mut self, settings: CongestionSettings) -> Result<(), String> {
        settings.check()?;
        self.expect_anything();
        self.congestion.configure(settings);
        Ok(())
    }

    /// Whether its frames should be ECN-capable. Nothing answers marks on datagrams.
    #[inline]
    pub fn is_ecn_capable(&self) -> bool {
        self.congestion.settings().ecn && self.service != Service::Ud
    }

    /// The rate in kbit/s that a limit or congestion holds it to, or `None` at full rate.
    pub fn paced_rate_kbps(&mut self, now: Time) -> Option<u32> {
        self.advance_pacer(now);
        self.congestion.rate().map(|mbps| (mbps * 1000.0).round() as u32)
    }

    /// Whether the pacer is holding data back.
    #[inline]
    pub fn is_held_by_pacer(&self) -> bool {
        // A queue pair that has failed sends its last answers at once: it may be about to go.
        self.congestion.closed_until().is_some() && self.state != State::Error
    }

    /// A packet with this opcode came in a frame marked "congestion experienced". Returns the CNP to send for it,
    /// if one is due.
    pub fn on_mark(
        &mut self,
        now: Time,
        host: &mut impl Host,
        opcode: Opcode,
    ) -> Option<Packet<'static>> {
        host.count(Counter::Marked);
        let answerable = self.connected && opcode != Opcode::CNP;
        (answerable && self.congestion.on_mark(now)).then(|| {
            host.count(Counter::CnpSent);
            Packet::cnp(self.params.dest_qp)
        })
    }

    #[cold]
    pub(super) fn on_cnp(&mut self, now: Time, host: &mut impl Host) {
        if self.connected && self.service != Service::Ud {
            host.count(Counter::CnpReceived);
            self.expect_anything();
            self.congestion.on_cnp(now);
        }
    }

    /// No window governs bare READ responses, so a READ that has to be answered again lowers the rate.
    #[cold]
    pub(super) fn on_duplicate(&mut self, now: Time, opcode: Opcode) {
        // A READ behind a hold has not been answered at all.
        if opcode.operation() == Some(Operation::ReadRequest)
            && self.undecided() == 0
            && !self.streaming
        {
            self.expect_anything();
            self.congestion.on_loss(now);
        }
    }

    #[inline]
    pub(super) fn advance_pacer(&mut self, now: Time) {
        if self.congestion.is_paced() {
            self.congestion.advance(now);
        }
    }

    #[inline(never)]
    pub(super) fn transmit_paced(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        self.advance_pacer(now);
        let is_held = self.is_held_by_pacer();
        let len = match is_held {
            true => self.transmit_answer(now, host, buffer)?,
            false => self.transmit_packet(now, host, buffer, &mut None)?,
        };
        let opcode = Opcode::of_packet(buffer);
        let operation = opcode.operation();
        // Answers are free, or a stream of them could keep the pacer closed to data.
        let is_answer =
            operation == Some(Operation::Ack) || [Opcode::REPORT, Opcode::TIMES].contains(&opcode);
        if !(is_answer || is_held && len <= SMALL) {
            self.congestion.charge(now, len);
        }
        if operation.is_some_and(|operation| operation.is_send() || operation.is_write())
            && matches!(self.service, Service::Rc | Service::Xrc)
            && self.congestion.wants_ack(now)
        {
            Bth::request_ack(buffer);
        }
        Some(len)
    }
}
