//! Taking in a frame: the report in it, and its bytes.

use std::time::Duration;

use rfx_wire::delivery::{self as wire, Header, OVERHEAD, PADDED, STATUS};
use rfx_wire::{Bth, Packet};

use super::{Delivery, Garbled, IDLE, STATUS_DELAY};
use crate::{Counter, Host, Time};

/// A frame this far behind the newest is so old that its offset may have wrapped.
const STALE: u32 = 1 << 16;
/// How long after a loss the next is expected.
const LOSS_MEMORY: Duration = Duration::from_millis(100);

impl Delivery {
    /// Takes one of the peer's frames, and hands on the packets that it completes.
    #[inline]
    pub fn receive<H: Host>(
        &mut self,
        now: Time,
        host: &mut H,
        bth: Bth,
        (header, body): (Header, &[u8]),
        mut deliver: impl FnMut(&mut H, &Packet),
    ) -> Result<(), Garbled> {
        let number = self.heard.nearest(bth.psn);
        if number + STALE < self.heard {
            return Ok(());
        }
        if number > self.heard {
            (self.heard, self.heard_at) = (number, now);
            self.on_report(now, host, &header, if bth.opcode == STATUS { body } else { &[] });
        }
        self.status_due |= bth.ack_req;
        match bth.opcode {
            STATUS => self.size.on_arrival(header.offset as usize),
            PADDED => (self.padded, self.status_due) = ((OVERHEAD + body.len()) as u32, true),
            _ => {
                let next = self.inbox.next();
                let ahead = header.offset.wrapping_sub(next as u32).cast_signed();
                // Only a loss puts a frame out of place, and the sender is waiting to hear of it.
                self.status_due |= ahead != 0 || self.inbox.has_gaps();
                self.status_at.get_or_insert(now + STATUS_DELAY);
                self.idle_at = Some(now + IDLE);
                let offset = next.checked_add_signed(ahead.into());
                if let Some(offset) = offset.filter(|offset| offset.is_multiple_of(4)) {
                    self.inbox.take(offset, body, &mut |bytes| match Packet::parse(bytes) {
                        Ok(packet) => {
                            host.carried(false, bytes);
                            deliver(host, &packet);
                        }
                        // As on a link: the gap in the PSNs will have it sent again.
                        Err(_) => host.count(Counter::Garbled),
                    })?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn on_report(&mut self, now: Time, host: &mut impl Host, header: &Header, ranges: &[u8]) {
        let credit = header.credit.max(1);
        self.credit_is_news |= self.credit.replace(credit) != Some(credit);
        if self.flight.len() == 0 {
            return;
        }
        let (start, echo) = (self.flight.start(), self.number.nearest(header.echo));
        let widen = |offset: u32| start + u64::from(offset.wrapping_sub(start as u32));
        let acknowledged = widen(header.acknowledged);
        if acknowledged > self.flight.end() || echo > self.number {
            return;
        }
        let ranges = wire::ranges(ranges).map(|range| widen(range.start)..widen(range.end));
        let flying = self.flight.flying();
        let news = self.flight.on_report(now, echo, acknowledged, ranges, header.whole);
        self.outbox.release(self.flight.start());

        if let Some(sent) = news.echo_sent.filter(|_| header.delay < u16::MAX) {
            let sample = (now - sent).saturating_sub(Duration::from_micros(header.delay.into()));
            self.rtt.update(sample);
            self.window.on_round_trip(sample);
        }
        if news.arrived > 0 {
            self.window.on_arrival(news.arrived, flying, news.echo_sent);
            (self.probes, self.credit_is_news) = (0, true);
            self.await_report(now);
        }
        self.find_losses(now, host);
    }

    #[inline]
    pub(super) fn find_losses(&mut self, now: Time, host: &mut impl Host) {
        if self.flight.len() == 0 {
            self.loss_at = None;
            return;
        }
        self.loss_at = self.flight.find_losses(now, &self.rtt, |number, sent| {
            self.window.on_loss(now, number, sent);
            self.wary_until = now + LOSS_MEMORY;
            host.count(Counter::FrameLost);
        });
    }
}
