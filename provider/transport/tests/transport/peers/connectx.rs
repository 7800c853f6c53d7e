//! A ConnectX requester, as far as captures and published timings tell. The rest follows the
//! InfiniBand architecture. It has not been compared with the hardware.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_transport::{Params, SendOp, Status, Time};
use rfx_wire::{Operation, Syndrome};

use super::{Model, Work, fatal_status};
use crate::harness::{Device, Owned, ms};

/// More than rfx's backlog holds.
const WINDOW: i32 = 512;
/// The waits before the early resends, which together cost one retry.
const EARLY: [Duration; 5] = [ms(14), ms(28), ms(56), ms(113), ms(226)];
const TIMEOUT_FLOOR: Duration = ms(537);

/// What nobody has measured.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Unknowns {
    pub repeated_ack_resets_timer: bool,
    /// If not, the WRITE fails as a bad response, which is the worst that it could do.
    pub accepts_rnr_for_write: bool,
}

#[derive(Debug)]
struct Entry {
    work: Work,
    first: i32,
    end: i32,
}

#[derive(Debug, Default)]
pub struct ConnectX {
    params: Params,
    unknowns: Unknowns,
    entries: VecDeque<Entry>,
    unacked: i32,
    next: i32,
    sent: i32,
    out_of_credits: bool,
    early_resends: usize,
    retries: u8,
    rnr_retries: u8,
    went_back: bool,
    timer: Option<Time>,
    /// The timer is an RNR wait.
    parked: bool,
    failed: bool,
}

impl ConnectX {
    pub fn new(params: Params, unknowns: Unknowns) -> Self {
        Self { params, unknowns, ..Self::default() }
    }

    /// How long it bears silence with this many retries.
    pub fn patience(retries: u8) -> Duration {
        EARLY.iter().sum::<Duration>() + TIMEOUT_FLOOR * retries.saturating_sub(1).into()
    }

    fn restart_timer(&mut self, now: Time) {
        let late = Duration::from_nanos(4096 << self.params.timeout).max(TIMEOUT_FLOOR);
        let wait = EARLY.get(self.early_resends).copied().unwrap_or(late);
        (self.timer, self.parked) = ((self.unacked < self.sent).then(|| now + wait), false);
    }

    fn go_back(&mut self, now: Time) {
        (self.next, self.went_back) = (self.unacked, true);
        self.restart_timer(now);
    }

    fn on_loss(&mut self, now: Time, device: &mut Device) {
        if self.went_back {
            return;
        }
        if self.retries >= self.params.retry_cnt {
            return self.fail(device, Status::RetryExceeded);
        }
        self.retries += 1;
        self.go_back(now);
    }

    fn on_rnr(&mut self, now: Time, device: &mut Device, wait: Duration) {
        let plain_write = matches!(self.entries[0].work.op, SendOp::Write { immediate: None, .. });
        if plain_write && !self.unknowns.accepts_rnr_for_write {
            self.fail(device, Status::BadResponse);
        } else if self.rnr_retries == self.params.rnr_retry {
            self.fail(device, Status::RnrRetryExceeded);
        } else {
            self.rnr_retries += u8::from(self.params.rnr_retry != 7);
            self.go_back(now);
            (self.timer, self.parked) = (Some(now + wait), true);
        }
    }

    fn acknowledge(&mut self, now: Time, device: &mut Device, end: i32) {
        (self.unacked, self.next) = (end, self.next.max(end));
        (self.early_resends, self.retries, self.rnr_retries, self.went_back) = (0, 0, 0, false);
        self.restart_timer(now);
        if let Some(entry) = self.entries.pop_front_if(|entry| entry.end == end) {
            entry.work.complete(device, Status::Success);
        }
    }

    fn fail(&mut self, device: &mut Device, status: Status) {
        self.entries.pop_front().unwrap().work.complete(device, status);
        self.flush(device);
    }

    fn offset(&self, entry: &Entry, psn: i32) -> u32 {
        (psn - entry.first).cast_unsigned() * self.params.mtu.bytes()
    }

    fn sendable(&self) -> Option<&Entry> {
        let index = self.entries.iter().position(|entry| self.next < entry.end)?;
        let entry = &self.entries[index];
        let fetches = self.entries.range(..index).filter(|entry| entry.work.fetches()).count();
        let blocked = self.failed
            || self.parked
            || self.next - self.unacked >= WINDOW
            || entry.work.fetches() && fetches >= self.params.max_rd_atomic.into()
            // Without credits it goes on, one SEND at a time.
            || self.out_of_credits && index > 0 && matches!(entry.work.op, SendOp::Send { .. });
        (!blocked).then_some(entry)
    }
}

impl Model for ConnectX {
    fn post(&mut self, work: Work) {
        let first = self.entries.back().map_or(self.unacked, |entry| entry.end);
        let end = first + self.params.mtu.packets(work.local.len) as i32;
        self.entries.push_back(Entry { work, first, end });
    }

    fn can_transmit(&self) -> bool {
        self.sendable().is_some()
    }

    fn transmit(&mut self, now: Time, device: &Device) -> Option<Owned> {
        let entry = self.sendable()?;
        let (offset, opens) = (self.offset(entry, self.next), self.next == entry.first);
        let mut packet = entry.work.request(device, self.params.mtu, self.next, offset, opens);
        packet.headers.bth.ack_req |= opens && entry.work.id % 2 == 1;
        self.next = if entry.work.fetches() { entry.end } else { self.next + 1 };
        self.sent = self.sent.max(self.next);
        if self.timer.is_none() {
            self.restart_timer(now);
        }
        Some(packet)
    }

    fn receive(&mut self, now: Time, device: &mut Device, response: &Owned) {
        let (psn, syndrome) = (response.number(), response.syndrome().unwrap_or(Syndrome::ACK));
        let is_result = response.operation() != Operation::Ack;
        let mut end = psn;
        if self.failed {
            return;
        }
        if let Syndrome::Ack { credits } = syndrome {
            self.out_of_credits = credits == 0;
            end += i32::from(!is_result);
            if psn + 1 == self.unacked && self.unknowns.repeated_ack_resets_timer && !self.parked {
                self.restart_timer(now);
            }
        }
        if !(self.unacked..self.sent).contains(&psn) {
            return;
        }
        while self.unacked < end {
            if self.entries[0].work.fetches() {
                return self.on_loss(now, device);
            }
            self.acknowledge(now, device, end.min(self.entries[0].end));
        }
        match syndrome {
            Syndrome::Rnr(timer) => self.on_rnr(now, device, timer.duration()),
            Syndrome::Nak(nak) => match fatal_status(nak) {
                Some(status) => self.fail(device, status),
                None => self.on_loss(now, device),
            },
            _ if is_result => {
                let entry = &self.entries[0];
                match entry.work.store(device, self.offset(entry, psn), response) {
                    Some(_) => self.acknowledge(now, device, psn + 1),
                    None => self.fail(device, Status::BadResponse),
                }
            }
            _ => {}
        }
    }

    fn deadline(&self) -> Option<Time> {
        self.timer
    }

    fn advance(&mut self, now: Time, device: &mut Device) {
        if self.timer.is_none_or(|at| at > now) {
            return;
        }
        if !self.parked {
            self.early_resends += 1;
            if self.early_resends >= EARLY.len() {
                self.retries += 1;
                if self.retries >= self.params.retry_cnt {
                    return self.fail(device, Status::RetryExceeded);
                }
            }
        }
        self.go_back(now);
    }

    fn flush(&mut self, device: &mut Device) {
        (self.failed, self.timer) = (true, None);
        self.entries.drain(..).for_each(|entry| entry.work.complete(device, Status::Flushed));
    }

    fn has_failed(&self) -> bool {
        self.failed
    }
}
