//! The requester: the send queue, its window, and going back to resend.

mod digests;
mod gauge;
mod losses;
mod reflection;
mod resets;
mod response;
mod stopwatch;
mod transit;
mod wqe;

use std::collections::VecDeque;
use std::hint::cold_path;

use rfx_wire::{Features, Psn};

pub(crate) use self::losses::Recovery;
use self::reflection::Probe;
use self::stopwatch::Stopwatch;
pub(crate) use self::wqe::Extent;
use self::wqe::Wqe;
use crate::congestion::Backoff;
use crate::host::Context;
use crate::limits::SEND_WINDOW;
use crate::negotiation::Negotiation;
use crate::ring::Ring;
use crate::seq::Seq;
use crate::time::sooner;
use crate::{
    Completion, Counter, DigestMode, Event, Fault, Host, Params, Progress, Reply, SendRequest,
    Status, Target, Time,
};

/// Half of the PSN space: with more in flight, a new packet would look like a duplicate.
const MAX_IN_FLIGHT: u64 = 1 << 23;
/// The most packets to leave with a responder that holds them, well within that.
const MAX_HELD: u64 = 1 << 22;

/// The queue pair must move to the error state. The cause has been reported.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Failed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Timer {
    Ack(Time),
    /// Nothing is sent until then.
    Rnr(Time),
    /// Nothing is unacknowledged, and a request is waiting for its turn on the path.
    Turn(Time),
}

#[derive(Debug)]
pub(crate) struct Requester {
    /// Work that has not completed, oldest first.
    queue: Ring<Wqe>,
    /// The PSN that the next request to be posted will take.
    posted: Seq,
    /// Some work in `queue` could not reach its local memory.
    has_fault: bool,
    /// The connection's first packet.
    start: Seq,
    /// The oldest packet that is not acknowledged. It belongs to the front of `queue`.
    unacked: Seq,
    /// The next packet to send, and the index of its work in `queue`.
    next: Seq,
    cursor: usize,
    /// One past the newest packet that was ever sent.
    sent: Seq,
    /// How many READs and atomics lie before `cursor`.
    fetches: u8,
    /// The responder has reported that all before this is placed.
    placed: Seq,
    probe: Option<Probe>,
    /// We were at this packet when we last asked for a report that we had missed.
    missed_at: Option<Seq>,
    /// Those that the program has yet to take, oldest first.
    replies: VecDeque<Reply>,
    /// How often the ACK timer is yet to end in a probe, which costs no retry, before it times out.
    probes_left: u8,
    stopwatch: Option<Box<Stopwatch>>,
    timer: Option<Timer>,
    retries: u8,
    rnr_retries: u8,
    /// We went back and nothing was acknowledged since, so more signs of that loss are old news.
    recovering: bool,
    /// Work that has not started stays in the queue.
    pub draining: bool,
    /// The most packets to have on their way: neither acknowledged nor reported as placed.
    window: u32,
    recovery: Recovery,
    backoff: Option<Box<Backoff>>,
    /// The peer has repeated its last ACK, and acknowledged nothing since.
    kept_waiting: bool,
    /// The peer starts beyond our work, so its answers are not about that.
    peer_is_ahead: bool,
    /// The first of our packets that the peer would execute in its present epoch.
    peers_first: Seq,
    /// The peer may have executed the packets before this one, and has reset since.
    doubtful_until: Seq,
    /// Answers for the packets before this one may still come with this outdated tag.
    late_answers: Option<(Seq, u16)>,
    /// The work that has completed, and how much of it was READs and atomics.
    done: Progress,
    fetched: u64,
}

impl Requester {
    pub fn new(psn: Psn) -> Self {
        let start = Seq::start(psn);
        Self {
            queue: Ring::default(),
            posted: start,
            has_fault: false,
            start,
            unacked: start,
            next: start,
            cursor: 0,
            sent: start,
            fetches: 0,
            placed: start,
            probe: None,
            missed_at: None,
            replies: VecDeque::new(),
            probes_left: 0,
            stopwatch: None,
            timer: None,
            retries: 0,
            rnr_retries: 0,
            recovering: false,
            draining: false,
            window: SEND_WINDOW,
            recovery: Recovery::GoBackN,
            backoff: None,
            kept_waiting: false,
            peer_is_ahead: false,
            peers_first: start,
            doubtful_until: start,
            late_answers: None,
            done: Progress::default(),
            fetched: 0,
        }
    }

    #[inline]
    pub fn outstanding(&self) -> usize {
        self.queue.len()
    }

    /// The PSN that the next request to be posted will take.
    #[inline]
    pub fn posted(&self) -> Seq {
        self.posted
    }

    /// The next packet to send. It moves with each one that is.
    #[inline]
    pub fn next(&self) -> Seq {
        self.next
    }

    /// Whether all work that has started has completed.
    pub fn is_drained(&self) -> bool {
        self.queue.front().is_none_or(|wqe| wqe.first >= self.sent)
    }

    /// How many requests have left and not completed, and how many have not left, if each of
    /// those is one packet.
    #[inline]
    pub fn small_backlog(&self) -> Option<(usize, usize)> {
        let unsent = self.queue.len() - self.cursor;
        (self.posted() - self.next == unsent as u64).then_some((self.cursor, unsent))
    }

    #[inline(always)]
    pub fn post(&mut self, params: &Params, request: SendRequest, target: Target, len: u32) {
        self.queue.push_with(
            #[inline(always)]
            || {
                let wqe = Wqe::new(request, target, len, self.posted, params.mtu);
                self.posted = wqe.end;
                wqe
            },
        );
    }

    #[inline]
    pub fn owes_probe(&self) -> bool {
        self.probe.is_some()
    }

    #[inline(always)]
    pub fn has_unsent_work(&self) -> bool {
        self.cursor < self.queue.len()
    }

    /// Whether it has any packet left to send, allowed or not.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.has_unsent_work() || self.owes_probe()
    }

    #[inline(always)]
    pub fn can_transmit(&self, params: &Params, negotiation: &Negotiation) -> bool {
        let Some(wqe) = self.queue.get(self.cursor) else { return false };
        self.is_open(negotiation)
            && (wqe.is_ordinary() && !self.draining || !self.must_wait(wqe, params, negotiation))
    }

    /// As [`Self::can_transmit`], for a requester that is usual.
    #[inline(always)]
    pub fn can_transmit_as_usual(&self, params: &Params, negotiation: &Negotiation) -> bool {
        let Some(wqe) = self.queue.get(self.cursor) else { return false };
        self.is_in_window() && (wqe.is_ordinary() || !self.must_wait(wqe, params, negotiation))
    }

    /// Whether none of the conditions holds that its code asks of [`Context::rarely`].
    pub fn has_nothing_rare(&self) -> bool {
        self.next == self.sent
            && self.probe.is_none()
            && self.backoff.is_none()
            && self.stopwatch.is_none()
            && self.recovery != Recovery::SilentStream
            && !matches!(self.timer, Some(Timer::Rnr(_)))
            && !(self.distrusts_peer() || self.draining || self.has_fault)
    }

    #[inline(always)]
    fn is_in_window(&self) -> bool {
        self.next < self.unacked + self.window || self.is_in_window_past_placed()
    }

    /// What the responder holds is off the network. After going back we resend that too, and it
    /// counts again.
    #[cold]
    fn is_in_window_past_placed(&self) -> bool {
        (self.placed..self.placed + self.window).contains(&self.next)
            && self.next - self.unacked < MAX_HELD
    }

    /// How many packets count against the window.
    fn in_flight(&self) -> u32 {
        let from =
            if self.placed <= self.next { self.placed.max(self.unacked) } else { self.unacked };
        (self.next - from).try_into().unwrap_or(u32::MAX)
    }

    /// Whether the connection lets any request go.
    #[inline(always)]
    fn is_open(&self, negotiation: &Negotiation) -> bool {
        self.is_in_window()
            && !matches!(self.timer, Some(Timer::Rnr(_)))
            && self.unacked >= self.doubtful_until
            && !negotiation.holds_requests()
    }

    /// Whether the work at the cursor has a reason of its own not to go on.
    #[cold]
    fn must_wait(&self, wqe: &Wqe, params: &Params, negotiation: &Negotiation) -> bool {
        let fetch_must_wait = || {
            self.fetches >= params.max_rd_atomic.max(1) || wqe.end - self.unacked > MAX_IN_FLIGHT
        };
        wqe.is_faulted()
            || (!wqe.marks().is_empty() && self.awaits_reflection(wqe, negotiation))
            // Run in its turn, it cannot change a key under work that may yet be sent again.
            || (wqe.is_local() && self.cursor > 0)
            || (self.draining && wqe.first >= self.sent)
            || (wqe.is_fenced() && self.fetches > 0)
            || (wqe.fetches() && fetch_must_wait())
    }

    /// Writes the next request packet, if one may be sent, and returns the length that it wrote. In
    /// a stream it may leave the payload in memory, and then sets `extent`.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        cx: &mut Context<impl Host>,
        buffer: &mut [u8],
        extent: &mut Option<Extent>,
    ) -> Result<Option<usize>, Failed> {
        if cx.rarely(self.probe.is_some()) {
            return Ok(Some(self.transmit_probe(&cx.spill(), buffer)));
        }
        let is_open = self.is_in_window() && !cx.rarely(!self.is_open(cx.negotiation));
        let Some(mut wqe) = self.queue.get(self.cursor).filter(|_| is_open) else {
            cold_path();
            return Ok(None);
        };
        let (seq, extent) = (self.next, (self.recovery != Recovery::GoBackN).then_some(extent));
        if cx.is_usual && wqe.is_simple() {
            let written = wqe.emit_as::<true>(cx, seq, buffer, extent);
            return self.on_written(cx, written, (seq + 1, true), buffer);
        }
        cold_path();
        if !wqe.is_ordinary() || cx.rarely(self.draining || cx.digest != DigestMode::Off) {
            // Local work may run, which leaves no rare condition unless it fails.
            if !self.prepare(&mut cx.lend())? {
                return Ok(None);
            }
            wqe = &self.queue[self.cursor];
        }
        let written = wqe.emit(&mut cx.lend(), seq, buffer, extent);
        let next = if wqe.fetches() { wqe.end } else { seq + 1 };
        self.fetches += u8::from(wqe.fetches() && written.is_ok());
        self.on_written(cx, written, (next, next == wqe.end), buffer)
    }

    /// Goes on to packet `next` once the one before is `written`, which may have ended its work.
    #[inline(always)]
    fn on_written(
        &mut self,
        cx: &mut Context<impl Host>,
        written: Result<usize, Fault>,
        (next, has_ended): (Seq, bool),
        packet: &mut [u8],
    ) -> Result<Option<usize>, Failed> {
        let Ok(len) = written else { return self.on_fault(&mut cx.spill()).map(|()| None) };
        if cx.rarely(self.next < self.sent) {
            cx.host.count(Counter::Retransmit);
            self.sent = self.sent.max(next);
        } else {
            self.sent = next;
        }
        (self.next, self.cursor) = (next, self.cursor + usize::from(has_ended));
        if !cx.is_reliable() {
            self.advance(&mut cx.spill(), next)?;
        } else if !matches!(self.timer, Some(Timer::Ack(_))) {
            self.start_timer(cx);
        }
        if cx.rarely(self.recovery == Recovery::SilentStream || self.backoff.is_some()) {
            self.note_sent(cx.now, packet);
        }
        Ok(Some(len))
    }

    /// The work at the cursor cannot reach its memory. Completions are in order, so the error waits
    /// for the work before it.
    #[cold]
    fn on_fault(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        self.queue.get_mut(self.cursor).into_iter().for_each(Wqe::set_faulted);
        self.has_fault = true;
        self.check_front(cx)
    }

    /// Runs any local work at the cursor, and checks what the next request requires of the peer.
    /// Returns whether that request may go.
    #[inline(never)]
    fn prepare(&mut self, cx: &mut Context<impl Host>) -> Result<bool, Failed> {
        loop {
            if !self.can_transmit(cx.params, cx.negotiation)
                || self.awaits_digests(cx.digest, cx.negotiation)
            {
                return Ok(false);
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
        self.require_digests(cx)?;
        if !self.queue[self.cursor].marks().is_empty() {
            self.start_marked(cx)?;
        }
        Ok(true)
    }

    /// Its deadline, if it is usual.
    #[inline(always)]
    pub fn timer(&self) -> Option<Time> {
        self.timer.map(|(Timer::Ack(at) | Timer::Rnr(at) | Timer::Turn(at))| at)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        sooner(self.timer(), self.backoff.as_ref().and_then(|backoff| backoff.deadline()))
    }

    pub fn on_timeout(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        match self.timer {
            Some(Timer::Ack(at)) if at <= cx.now && self.probes_left > 0 => self.on_silence(cx),
            Some(Timer::Ack(at)) if at <= cx.now => {
                cx.host.count(Counter::Timeout);
                if self.is_placed() {
                    self.spend_retry(cx)?;
                    self.ask(cx);
                } else {
                    self.back_off(cx.now, true);
                    self.retry(cx)?;
                }
            }
            Some(Timer::Rnr(at) | Timer::Turn(at)) if at <= cx.now => self.restart_timer(cx),
            _ => {}
        }
        self.resend_early(cx.now, self.can_transmit(cx.params, cx.negotiation));
        Ok(())
    }

    /// Empties the queue, and gives `complete` each request's completion.
    pub fn flush(&mut self, mut complete: impl FnMut(Completion)) {
        (self.timer, self.backoff, self.probe) = (None, None, None);
        (self.next, self.sent, self.cursor, self.fetches) = (self.unacked, self.unacked, 0, 0);
        self.posted = self.unacked;
        while let Some(wqe) = self.queue.front() {
            complete(wqe.completion(Status::Flushed));
            self.queue.discard_front();
        }
    }

    #[inline(always)]
    fn restart_timer(&mut self, cx: &Context<impl Host>) {
        if self.unacked < self.sent { self.start_timer(cx) } else { self.timer = None }
    }

    #[inline(always)]
    fn start_timer(&mut self, cx: &Context<impl Host>) {
        let Some(timeout) = cx.params.ack_timeout() else {
            cold_path();
            self.timer = None;
            return;
        };
        let may_probe = cx.negotiation.has(Features::REFLECTION) || cx.negotiation.is_asking();
        self.probes_left = if may_probe { 2 } else { 0 };
        self.timer = Some(Timer::Ack(cx.now.after(timeout >> u8::from(may_probe))));
    }

    /// Goes back to the oldest unacknowledged packet, at the cost of a retry.
    fn retry(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        self.spend_retry(cx).map(|()| self.go_back())
    }

    fn spend_retry(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        if self.retries >= cx.params.retry_cnt {
            return Err(self.fail(cx, Status::RetryExceeded));
        }
        self.retries += 1;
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
    #[inline(never)]
    fn advance(&mut self, cx: &mut Context<impl Host>, end: Seq) -> Result<(), Failed> {
        self.retire(cx, end, Status::Success, 0)
    }

    /// As [`Self::advance`]. If that ends the request, it ends with `status`.
    fn retire(
        &mut self,
        cx: &mut Context<impl Host>,
        end: Seq,
        status: Status,
        reason: u32,
    ) -> Result<(), Failed> {
        self.note_progress(cx, end);
        let Some(wqe) = self.queue.front().filter(|wqe| wqe.end == end) else { return Ok(()) };
        self.done += Progress { bytes: wqe.len.into(), messages: 1 };
        self.fetched += u64::from(wqe.fetches());
        if self.cursor > 0 {
            self.cursor -= 1;
            self.fetches -= u8::from(wqe.fetches());
        }
        let is_reported = wqe.is_signaled() || status != Status::Success;
        let overran = is_reported
            && cx.host.complete(Completion { reason, ..wqe.completion(status) }).is_err();
        self.queue.discard_front();
        self.stop_watch(cx.host, end);
        if overran { Err(overrun(cx.host)) } else { Ok(()) }
    }

    /// The responder has acknowledged all before `end`.
    #[inline(always)]
    fn note_progress(&mut self, cx: &Context<impl Host>, end: Seq) {
        let packets = (end - std::mem::replace(&mut self.unacked, end)) as u32;
        if cx.rarely(self.next < end) {
            self.next = end;
        }
        (self.retries, self.rnr_retries, self.recovering) = (0, 0, false);
        self.kept_waiting = false;
        self.restart_timer(cx);
        if cx.rarely(self.recovery == Recovery::SilentStream || self.backoff.is_some()) {
            self.on_sign_of_life();
            self.tell_backoff(cx.now, |backoff| backoff.on_acknowledged(cx.now, packets));
        }
    }

    /// Reports a local fault once its request is the oldest.
    #[inline(always)]
    fn check_front(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        if cx.rarely(self.has_fault) && self.queue.front().is_some_and(Wqe::is_faulted) {
            return Err(self.fail(&mut cx.spill(), Status::LocalProtection));
        }
        Ok(())
    }

    /// Completes the oldest request with an error.
    #[cold]
    fn fail(&mut self, cx: &mut Context<impl Host>, status: Status) -> Failed {
        self.fail_because(cx, status, 0)
    }

    fn fail_because(&mut self, cx: &mut Context<impl Host>, status: Status, reason: u32) -> Failed {
        if let Some(wqe @ &Wqe { end, .. }) = self.queue.front() {
            // The queue pair is failing anyway, and the completion queue reports its own overrun.
            let _ = cx.host.complete(Completion { reason, ..wqe.completion(status) });
            self.queue.discard_front();
            self.stop_watch(cx.host, end);
        }
        Failed
    }
}

#[cold]
fn overrun(host: &mut impl Host) -> Failed {
    host.raise(Event::Fatal);
    Failed
}
