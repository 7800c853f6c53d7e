//! Choosing and writing the next frame.

use std::time::Duration;

use rfx_wire::delivery::{self as wire, DATA, Header, OVERHEAD, PADDED, RANGE_LEN, STATUS};
use rfx_wire::{Bth, Opcode};

use super::flight::Segment;
use super::{Delivery, IDLE, STATUS_DELAY, Supply};
use crate::{Counter, Host, Time};

/// The most ranges that a status lists. They fit the smallest path MTU.
const MAX_RANGES: usize = 32;
/// A report is asked for at least this often, so that the outbox stays in the cache.
const REPORT_BYTES: usize = 96 << 10;
/// The least silence after which the peer is asked what it has: usually, and soon after a loss.
const PATIENCE: Duration = Duration::from_millis(1);
const PATIENCE_AFTER_LOSS: Duration = Duration::from_micros(100);
/// Each probe waits twice as long, up to this. After the last, only the requester's timer is left.
const LONGEST_WAIT: Duration = Duration::from_millis(64);
const PROBES: u8 = 14;
/// A frame that is lost this often in a row may be too long for the path.
const REPEATS_OF_A_FITTING_FRAME: u8 = 6;

impl Delivery {
    /// Writes the next frame, from its BTH on, and returns its length.
    ///
    /// `links` is the longest packet that both ends' links take. `pull` writes any packet, or if
    /// it is given `false`, only an answer.
    #[inline]
    pub fn transmit<H: Host>(
        &mut self,
        now: Time,
        host: &mut H,
        (buffer, links): (&mut [u8], usize),
        supply: Supply,
        mut pull: impl FnMut(&mut H, bool, &mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let links = links.min(buffer.len()) & !3;
        let room = self.size.limit(links) - OVERHEAD;
        // A data frame reports all but ranges and padding.
        let needs_status = self.inbox.has_gaps() || self.padded != 0;
        if self.status_due && needs_status {
            return Some(self.emit_status(now, host, buffer));
        }
        if self.flight.has_lost()
            && self.flight.flying() < self.allowance()
            && let Some(segment) = self.flight.repeat(now, self.number + 1, room)
        {
            host.count(Counter::FrameRepeated);
            if segment.repeats >= REPEATS_OF_A_FITTING_FRAME {
                self.size.doubt(now, OVERHEAD + usize::from(segment.len));
            }
            return Some(self.emit_data(now, host, segment, true, buffer));
        }

        let wanted = supply.packets || self.unsent() > 0;
        let mut open = wanted && self.admits(false);
        if open && !host.has_room(self.claim()) {
            open = false;
            self.outbox.share();
        }
        if self.unsent() > 0
            && open
            && let Some(len) = self.size.trial(now, links)
        {
            self.emit(now, host, PADDED, 0, false, buffer)[..len - OVERHEAD].fill(0);
            return Some(len);
        }
        if (open && supply.packets) || (supply.answer && self.admits(true)) {
            while (!open || self.unsent() < room)
                && self.outbox.has_room()
                && self
                    .outbox
                    .push(|buffer| pull(host, open, buffer).inspect(|_| host.carried(true, buffer)))
            {
                if supply.answer {
                    self.expedite();
                }
            }
        }

        let len = self.unsent().min(room);
        if len > 0 && (open || self.owes_answer() && self.admits(true)) {
            let segment = self.flight.send(now, self.number + 1, len);
            let (allowance, is_last) = (self.allowance(), len < room);
            let ask = self.unasked >= allowance / 3
                || self.unasked as usize * room >= REPORT_BYTES
                || self.flight.flying() == allowance
                || (is_last && now < self.wary_until);
            return Some(self.emit_data(now, host, segment, ask, buffer));
        }
        (self.status_due || self.probe_due).then(|| self.emit_status(now, host, buffer))
    }

    #[inline]
    fn emit_data(
        &mut self,
        now: Time,
        host: &mut impl Host,
        segment: Segment,
        ask: bool,
        buffer: &mut [u8],
    ) -> usize {
        let (ask, len) = (ask || self.probe_due, usize::from(segment.len));
        let body = self.emit(now, host, DATA, segment.offset as u32, ask, buffer);
        self.outbox.read(segment.offset, &mut body[..len]);
        self.unasked = if ask { 0 } else { self.unasked + 1 };
        (self.probe_due, self.idle_at) = (false, Some(now + IDLE));
        self.await_report(now);
        OVERHEAD + len
    }

    fn emit_status(&mut self, now: Time, host: &mut impl Host, buffer: &mut [u8]) -> usize {
        let ask = std::mem::take(&mut self.probe_due);
        let padded = std::mem::take(&mut self.padded);
        let body = self.emit(now, host, STATUS, padded, ask, buffer);
        let mut len = OVERHEAD;
        for (bytes, range) in
            body.as_chunks_mut().0.iter_mut().zip(self.inbox.ranges().take(MAX_RANGES))
        {
            *bytes = wire::encode_range(range.start as u32..range.end as u32);
            len += RANGE_LEN;
        }
        (self.status_due, self.status_at) = (false, None);
        if ask {
            host.count(Counter::Probe);
            self.unasked = 0;
            self.await_report(now);
        }
        len
    }

    /// Writes a frame's headers, and returns the room for its body.
    #[inline]
    fn emit<'a>(
        &mut self,
        now: Time,
        host: &mut impl Host,
        opcode: Opcode,
        offset: u32,
        ack_req: bool,
        buffer: &'a mut [u8],
    ) -> &'a mut [u8] {
        let whole = !self.inbox.has_gaps()
            || (opcode == STATUS && self.inbox.ranges().nth(MAX_RANGES).is_none());
        if whole {
            (self.status_due, self.status_at) = (false, None);
        }
        self.number += 1;
        let header = Header {
            tag: wire::tag(self.ends.our_epoch, self.ends.peer_epoch),
            offset,
            acknowledged: self.inbox.next() as u32,
            whole,
            echo: self.heard.psn(),
            delay: (now.0.saturating_sub(self.heard_at.0) / 1000).try_into().unwrap_or(u16::MAX),
            credit: host.credit(),
        };
        header.emit(Bth { ack_req, ..Bth::new(opcode, self.ends.peer, self.number.psn()) }, buffer)
    }

    /// Whether it has stopped probing, and so has no timer that could open its window again.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.probes >= PROBES && self.flight.len() > 0
    }

    /// The path carries packets. While those make progress, no requester's timer would ever probe.
    #[inline]
    pub fn on_bare_packet(&mut self, now: Time) {
        if self.is_stalled() {
            self.probe_at.get_or_insert(now + LONGEST_WAIT);
        }
    }

    /// Starts the wait after which the peer is probed.
    #[inline]
    pub(super) fn await_report(&mut self, now: Time) {
        if self.flight.len() == 0 {
            (self.probe_at, self.probe_due, self.unasked) = (None, false, 0);
            return;
        }
        let least = if now < self.wary_until { PATIENCE_AFTER_LOSS } else { PATIENCE };
        let mut wait = self.rtt.generous().max(least);
        if self.unasked > 0 {
            wait += 2 * STATUS_DELAY;
        }
        if self.probes > 0 {
            wait = (wait * (1 << self.probes.min(PROBES))).min(wait.max(LONGEST_WAIT));
        }
        self.probe_at = (self.probes < PROBES).then(|| now + wait);
    }
}
