//! How the requester keeps its [`Backoff`], which it has from a loss until its window is whole.

use rfx_wire::Bth;

use super::{Requester, Timer};
use crate::Time;
use crate::congestion::Backoff;
use crate::limits::{DELIVERY_WINDOW, SEND_WINDOW};

impl Requester {
    /// Leaves the network to the delivery layer.
    #[inline]
    pub fn be_carried(&mut self) {
        (self.window, self.backoff) = (DELIVERY_WINDOW, None);
    }

    /// A packet was lost, as the peer has shown or as a timeout has.
    pub(super) fn back_off(&mut self, timed_out: bool) {
        // A responder that holds its ACK may NAK only to be sure that nothing is missing.
        if self.window > SEND_WINDOW || self.kept_waiting {
            return;
        }
        let in_flight = self.in_flight();
        let backoff = self.backoff.get_or_insert_default();
        backoff.on_loss(in_flight);
        if timed_out {
            backoff.be_patient();
        }
        self.window = backoff.window();
    }

    /// Has the backoff, if there is one, take note of something.
    #[inline]
    pub(super) fn tell_backoff(&mut self, now: Time, what: impl FnOnce(&mut Backoff)) {
        let Some(backoff) = &mut self.backoff else { return };
        what(backoff);
        // The responder may be pacing a result, and asking again would slow it down further.
        let is_fetching = !self.recovering && self.queue.front().is_some_and(|wqe| wqe.fetches());
        let is_timed = matches!(self.timer, Some(Timer::Ack(_)));
        backoff.expect_answer(now, is_timed && !is_fetching);
        self.window = backoff.window();
        self.backoff.take_if(|backoff| backoff.is_over());
    }

    /// `packet` has just been written. A small window must not wait for an ACK that nobody asks for.
    #[inline]
    pub(super) fn note_sent(&mut self, now: Time, packet: &mut [u8]) {
        if self.backoff.is_some() {
            let in_flight = self.in_flight();
            self.tell_backoff(now, |backoff| {
                if backoff.wants_ack(in_flight) {
                    Bth::request_ack(packet);
                }
            });
        }
    }

    /// Goes back, at no cost in retries, if the backoff's wait has run out.
    ///
    /// `has_more` says that the pacer holds a packet back, whose answer will tell as much.
    pub(super) fn resend_early(&mut self, now: Time, has_more: bool) {
        if self.backoff.as_mut().is_some_and(|backoff| backoff.take_due(now))
            && matches!(self.timer, Some(Timer::Ack(_)))
            && !has_more
            && !self.is_placed()
        {
            self.go_back();
            self.tell_backoff(now, Backoff::probe);
        }
    }

    fn in_flight(&self) -> u32 {
        (self.next - self.unacked).try_into().unwrap_or(u32::MAX)
    }
}
