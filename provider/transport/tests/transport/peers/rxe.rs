//! Linux's soft-RoCE requester, faults included.
//!
//! It numbers a message only as it sends it, and tracks what is acknowledged apart from what is
//! complete. Its hang and its renumbering both follow from those two drifting apart.

use std::time::Duration;

use rfx_transport::{Params, Status, Time};
use rfx_wire::{Operation, Syndrome};

use super::{Bug, Model, Work, fatal_status};
use crate::harness::{Device, Owned, ms};

const WINDOW: i32 = 128;
const ACK_REQUEST_EVERY: u32 = 66;
const JIFFY: Duration = ms(4);
/// As a retry count.
const FOREVER: u8 = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Not started, or put back to be resent. No response counts for it.
    Queued,
    Sending,
    Sent,
}

#[derive(Debug)]
struct Entry {
    work: Work,
    stage: Stage,
    first: i32,
    last: i32,
    /// Bytes sent, or for a READ, received.
    moved: u32,
}

#[derive(Debug, Default)]
pub struct Rxe {
    params: Params,
    /// All that was ever posted: a message can complete while it is still being resent.
    entries: Vec<Entry>,
    oldest: usize,
    cursor: usize,
    next_psn: i32,
    unacked: i32,
    mid_message: bool,
    mid_read: bool,
    since_ack_request: u32,
    retries: u8,
    rnr_retries: u8,
    /// Until something is acknowledged, only a timeout starts another retry.
    retrying: bool,
    must_rewind: bool,
    ack_timer: Option<Time>,
    /// It never stops the ACK timer, so new work can inherit what is left of an old one.
    inherited_timer: bool,
    early_timeouts: u32,
    rnr_timer: Option<Time>,
    /// How many more packets it sends before it misses a wake-up. At 0 it is stalled.
    until_stall: Option<u32>,
    renumbered: bool,
    failed: bool,
}

impl Rxe {
    pub fn new(params: Params) -> Self {
        Self { params, ..Self::default() }
    }

    /// Has it stall after so many more packets, as Linux 6.1 does when it waits for its network
    /// driver and misses the wake-up. Only a retry or a new post ends that.
    pub fn miss_wake_up_after(&mut self, packets: u32) {
        self.until_stall = Some(packets);
    }

    fn wake(&mut self) {
        self.until_stall.take_if(|left| *left == 0);
    }

    fn timeout(&self) -> Duration {
        Duration::from_nanos(4096 << self.params.timeout)
    }

    fn push_back_timer(&mut self, now: Time) {
        if self.next_psn > self.unacked && !self.failed {
            (self.ack_timer, self.inherited_timer) = (Some(now + self.timeout()), false);
        }
    }

    fn started(&self) -> Option<&Entry> {
        self.entries.get(self.oldest).filter(|entry| entry.stage != Stage::Queued)
    }

    fn rewind_is_due(&self) -> bool {
        self.must_rewind && self.rnr_timer.is_none()
    }

    fn rewind(&mut self) {
        self.wake();
        (self.cursor, self.next_psn) = (self.oldest, self.unacked);
        (self.must_rewind, self.mid_message) = (false, false);
        let started = self.entries[self.oldest..].iter_mut();
        for (i, entry) in started.take_while(|entry| entry.stage != Stage::Queued).enumerate() {
            entry.stage = Stage::Queued;
            if i > 0 {
                entry.moved = 0;
            } else if !entry.work.fetches() {
                let skipped = (self.unacked - entry.first).cast_unsigned();
                entry.moved = entry.work.local.len.min(skipped * self.params.mtu.bytes());
                self.mid_message = skipped > 0 && self.unacked <= entry.last;
                self.renumbered |= self.unacked > entry.last;
            }
        }
    }

    fn retry(&mut self, device: &mut Device, timed_out: bool) {
        if self.started().is_none() || self.retrying && !timed_out {
            return;
        }
        if self.retries == self.params.retry_cnt {
            return self.fail(device, Status::RetryExceeded);
        }
        self.retries += u8::from(self.params.retry_cnt != FOREVER);
        if self.next_psn > self.unacked {
            (self.must_rewind, self.retrying) = (true, true);
        }
    }

    fn restore_retries(&mut self) {
        (self.retries, self.rnr_retries, self.retrying) = (0, 0, false);
    }

    fn complete(&mut self, device: &mut Device, status: Status) {
        self.entries[self.oldest].work.complete(device, status);
        self.oldest += 1;
    }

    fn fail(&mut self, device: &mut Device, status: Status) {
        self.complete(device, status);
        self.flush(device);
    }

    /// Completes what lies wholly before a response, whatever kind of response it is. Says whether
    /// the response is for the next thing that the oldest message awaits.
    fn catch_up(&mut self, device: &mut Device, psn: i32) -> bool {
        while let Some(&Entry { work, stage, last, .. }) = self.started() {
            if psn <= last {
                if psn == last && psn < self.unacked {
                    self.complete(device, Status::Success);
                }
                return psn == self.unacked || psn > self.unacked && !work.fetches();
            } else if stage == Stage::Sending {
                break;
            } else if work.fetches() {
                self.retry(device, false);
                break;
            }
            self.restore_retries();
            self.unacked = self.unacked.max(last + 1);
            self.complete(device, Status::Success);
        }
        false
    }

    fn on_ack(&mut self, device: &mut Device, psn: i32) {
        self.restore_retries();
        (self.unacked, self.mid_read) = (psn + 1, false);
        if self.started().is_some_and(|entry| entry.stage == Stage::Sent && entry.last == psn) {
            self.complete(device, Status::Success);
        }
    }

    fn on_result(&mut self, device: &mut Device, result: &Owned) {
        let (psn, position) = (result.number(), result.operation().position());
        let entry = &mut self.entries[self.oldest];
        let restarts = psn == entry.first;
        if position.is_first() == self.mid_read && !(self.mid_read && restarts) {
            // It sets no status for an opcode that is out of sequence.
            return self.fail(device, Status::Success);
        }
        let Some(len) = entry.work.store(device, entry.moved, result) else {
            return self.fail(device, Status::BadResponse);
        };
        entry.moved += len;
        let whole = entry.moved == entry.work.local.len && position.is_last();
        self.restore_retries();
        (self.unacked, self.mid_read) = (psn + 1, !position.is_last());
        if whole {
            self.complete(device, Status::Success);
        }
    }
}

impl Model for Rxe {
    fn post(&mut self, work: Work) {
        self.wake();
        if self.oldest == self.entries.len() {
            self.inherited_timer = self.ack_timer.is_some();
        }
        self.entries.push(Entry { work, stage: Stage::Queued, first: 0, last: 0, moved: 0 });
    }

    fn can_transmit(&self) -> bool {
        let has_room = |entry: &Entry| {
            let earlier = self.entries.get(self.oldest..self.cursor).unwrap_or_default();
            let fetches = earlier.iter().filter(|entry| entry.work.fetches()).count();
            self.next_psn - self.unacked < WINDOW
                && self.until_stall != Some(0)
                && !(entry.work.fetches() && fetches >= self.params.max_rd_atomic.into())
        };
        !self.failed
            && (self.rewind_is_due() || self.entries.get(self.cursor).is_some_and(has_room))
    }

    fn transmit(&mut self, now: Time, device: &Device) -> Option<Owned> {
        if self.rewind_is_due() {
            self.rewind();
        }
        if !self.can_transmit() {
            return None;
        }
        let (mtu, opens) = (self.params.mtu, !self.mid_message);
        let entry = &mut self.entries[self.cursor];
        let mut packet = entry.work.request(device, mtu, self.next_psn, entry.moved, opens);
        if opens {
            entry.first = self.next_psn;
            entry.last = entry.first + mtu.packets(entry.work.local.len - entry.moved) as i32 - 1;
        }
        entry.moved += packet.payload.len() as u32;
        self.next_psn = if entry.work.is_read() { entry.last + 1 } else { self.next_psn + 1 };
        self.mid_message = !packet.operation().position().is_last();
        entry.stage = if self.mid_message { Stage::Sending } else { Stage::Sent };
        self.cursor += usize::from(!self.mid_message);

        let bth = &mut packet.headers.bth;
        self.since_ack_request += 1;
        bth.ack_req |= self.since_ack_request == ACK_REQUEST_EVERY;
        bth.mig_req = false;
        if bth.ack_req {
            self.since_ack_request = 0;
        }
        self.ack_timer = self.ack_timer.or(Some(now + self.timeout()));
        self.until_stall = self.until_stall.map(|left| left - 1);
        Some(packet)
    }

    fn receive(&mut self, now: Time, device: &mut Device, response: &Owned) {
        let psn = response.number();
        if self.catch_up(device, psn) {
            match response.syndrome().filter(|_| response.operation() == Operation::Ack) {
                None => self.on_result(device, response),
                Some(Syndrome::Rnr(_)) if self.rnr_retries == self.params.rnr_retry => {
                    self.fail(device, Status::RnrRetryExceeded);
                }
                Some(Syndrome::Rnr(timer)) => {
                    self.rnr_retries += u8::from(self.params.rnr_retry != FOREVER);
                    self.rnr_timer = Some(now + timer.duration().max(JIFFY));
                    return; // the ACK timer runs on
                }
                Some(Syndrome::Nak(nak)) => match fatal_status(nak) {
                    Some(status) => self.fail(device, status),
                    None => {
                        self.unacked = psn;
                        self.retry(device, false);
                    }
                },
                Some(_) => self.on_ack(device, psn),
            }
        }
        self.push_back_timer(now);
    }

    fn deadline(&self) -> Option<Time> {
        self.ack_timer.into_iter().chain(self.rnr_timer).min()
    }

    fn advance(&mut self, now: Time, device: &mut Device) {
        if self.rnr_timer.take_if(|at| *at <= now).is_some() {
            self.must_rewind = true;
        }
        if self.ack_timer.take_if(|at| *at <= now).is_some() && self.started().is_some() {
            self.early_timeouts += u32::from(std::mem::take(&mut self.inherited_timer));
            self.retry(device, true);
            self.push_back_timer(now);
        }
    }

    fn flush(&mut self, device: &mut Device) {
        (self.failed, self.must_rewind, self.ack_timer, self.rnr_timer) = (true, false, None, None);
        while self.oldest < self.entries.len() {
            self.complete(device, Status::Flushed);
        }
    }

    fn has_failed(&self) -> bool {
        self.failed
    }

    fn early_timeouts(&self) -> u32 {
        self.early_timeouts
    }

    fn bug(&self) -> Option<Bug> {
        let hung = self.started().is_some_and(|entry| entry.last < self.unacked)
            && self.deadline().is_none();
        if self.renumbered { Some(Bug::Renumbered) } else { hung.then_some(Bug::Hung) }
    }
}
