//! The requester: the send queue, its window, and going back to resend.

mod response;
mod wqe;

use std::collections::VecDeque;

use rfx_wire::Psn;

use self::wqe::Wqe;
use crate::host::Context;
use crate::limits::SEND_WINDOW;
use crate::seq::Seq;
use crate::{Completion, Counter, Event, Host, Params, SendRequest, Status, Target, Time};

/// Half of the PSN space: with more in flight, a new packet would look like a duplicate.
const MAX_IN_FLIGHT: u64 = 1 << 23;

/// The queue pair must move to the error state. The cause has been reported.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Failed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Timer {
    Ack(Time),
    /// Nothing is sent until then.
    Rnr(Time),
}

#[derive(Debug)]
pub(crate) struct Requester {
    /// Work that has not completed, oldest first.
    queue: VecDeque<Wqe>,
    /// The oldest packet that is not acknowledged. It belongs to the front of `queue`.
    unacked: Seq,
    /// The next packet to send, and the index of its work in `queue`.
    next: Seq,
    cursor: usize,
    /// One past the newest packet that was ever sent.
    sent: Seq,
    /// How many READs and atomics lie before `cursor`.
    fetches: u8,
    timer: Option<Timer>,
    retries: u8,
    rnr_retries: u8,
    /// We went back and nothing was acknowledged since, so more signs of that loss are old news.
    recovering: bool,
    /// Work that has not started stays in the queue.
    pub draining: bool,
}

impl Requester {
    pub fn new(psn: Psn) -> Self {
        let start = Seq::start(psn);
        Self {
            queue: VecDeque::new(),
            unacked: start,
            next: start,
            cursor: 0,
            sent: start,
            fetches: 0,
            timer: None,
            retries: 0,
            rnr_retries: 0,
            recovering: false,
            draining: false,
        }
    }

    pub fn outstanding(&self) -> usize {
        self.queue.len()
    }

    /// The PSN that the next request to be posted will take.
    pub fn posted(&self) -> Seq {
        self.queue.back().map_or(self.unacked, |wqe| wqe.end)
    }

    /// Whether all work that has started has completed.
    pub fn is_drained(&self) -> bool {
        self.queue.front().is_none_or(|wqe| wqe.first >= self.sent)
    }

    #[inline]
    pub fn post(&mut self, params: &Params, request: SendRequest, target: Target, len: u32) {
        self.queue.push_back(Wqe::new(request, target, len, self.posted(), params.mtu));
    }

    #[inline]
    pub fn can_transmit(&self, params: &Params) -> bool {
        let Some(wqe) = self.queue.get(self.cursor) else { return false };
        let fetch_must_wait = || {
            self.fetches >= params.max_rd_atomic.max(1) || wqe.end - self.unacked > MAX_IN_FLIGHT
        };
        let blocked = self.next - self.unacked >= SEND_WINDOW.into()
            || matches!(self.timer, Some(Timer::Rnr(_)))
            || wqe.faulted
            // Run in its turn, it cannot change a key under work that may yet be sent again.
            || (wqe.is_local() && self.cursor > 0)
            || (self.draining && wqe.first >= self.sent)
            || (wqe.is_fenced() && self.fetches > 0)
            || (wqe.fetches() && fetch_must_wait());
        !blocked
    }

    /// Writes the next request packet, if one may be sent.
    pub fn transmit(
        &mut self,
        cx: &mut Context<impl Host>,
        buffer: &mut [u8],
    ) -> Result<Option<usize>, Failed> {
        loop {
            if !self.can_transmit(cx.params) {
                return Ok(None);
            }
            let wqe = &self.queue[self.cursor];
            if !wqe.is_local() {
                break;
            }
            if wqe.run_locally(cx.host).is_err() {
                return Err(self.fail(cx, Status::Bind));
            }
            self.advance(cx, self.unacked)?;
        }
        let wqe = &mut self.queue[self.cursor];
        let Ok(len) = wqe.emit(cx, self.next, buffer) else {
            // Completions are in order, so the error waits for the work before it.
            wqe.faulted = true;
            return self.check_front(cx).map(|()| None);
        };
        if self.next < self.sent {
            cx.host.count(Counter::Retransmit);
        }
        self.next = if wqe.fetches() { wqe.end } else { self.next + 1 };
        if self.next == wqe.end {
            self.fetches += u8::from(wqe.fetches());
            self.cursor += 1;
        }
        self.sent = self.sent.max(self.next);
        if !cx.is_reliable() {
            self.advance(cx, self.next)?;
        } else if self.timer.is_none() {
            self.restart_timer(cx);
        }
        Ok(Some(len))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timer.map(|(Timer::Ack(at) | Timer::Rnr(at))| at)
    }

    pub fn on_timeout(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        match self.timer {
            Some(Timer::Ack(at)) if at <= cx.now => {
                cx.host.count(Counter::Timeout);
                self.retry(cx)?;
            }
            Some(Timer::Rnr(at)) if at <= cx.now => self.restart_timer(cx),
            _ => {}
        }
        Ok(())
    }

    /// Empties the queue, and returns what each request's completion would be.
    pub fn flush(&mut self) -> impl Iterator<Item = Completion> {
        self.timer = None;
        self.queue.drain(..).map(|wqe| wqe.completion(Status::Flushed))
    }

    #[inline]
    fn restart_timer(&mut self, cx: &Context<impl Host>) {
        let timeout = cx.params.ack_timeout().filter(|_| self.unacked < self.sent);
        self.timer = timeout.map(|timeout| Timer::Ack(cx.now + timeout));
    }

    /// Goes back to the oldest unacknowledged packet, at the cost of a retry.
    fn retry(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        if self.retries >= cx.params.retry_cnt {
            return Err(self.fail(cx, Status::RetryExceeded));
        }
        self.retries += 1;
        self.go_back();
        self.restart_timer(cx);
        Ok(())
    }

    fn go_back(&mut self) {
        self.next = self.unacked;
        self.cursor = 0;
        self.fetches = 0;
        self.recovering = true;
    }

    /// Takes every packet of the oldest request that lies before `end` as acknowledged.
    fn advance(&mut self, cx: &mut Context<impl Host>, end: Seq) -> Result<(), Failed> {
        self.unacked = end;
        self.next = self.next.max(end);
        (self.retries, self.rnr_retries, self.recovering) = (0, 0, false);
        self.restart_timer(cx);

        let Some(wqe) = self.queue.pop_front_if(|wqe| wqe.end == end) else { return Ok(()) };
        if self.cursor > 0 {
            self.cursor -= 1;
            self.fetches -= u8::from(wqe.fetches());
        }
        if wqe.is_signaled() && cx.host.complete(wqe.completion(Status::Success)).is_err() {
            cx.host.raise(Event::Fatal);
            return Err(Failed);
        }
        Ok(())
    }

    /// Reports a local fault once its request is the oldest.
    #[inline]
    fn check_front(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        match self.queue.front() {
            Some(wqe) if wqe.faulted => Err(self.fail(cx, Status::LocalProtection)),
            _ => Ok(()),
        }
    }

    /// Completes the oldest request with an error.
    fn fail(&mut self, cx: &mut Context<impl Host>, status: Status) -> Failed {
        if let Some(wqe) = self.queue.pop_front() {
            // The queue pair is failing anyway, and the completion queue reports its own overrun.
            let _ = cx.host.complete(wqe.completion(status));
        }
        Failed
    }
}
