//! What the requester does about losses. It has a [`Backoff`] from a loss until its window is whole,
//! unless a path recovers them for it.

use rfx_wire::Bth;

use super::{Requester, Timer};
use crate::Time;
use crate::congestion::Backoff;
use crate::limits::{SEND_WINDOW, STREAM_WINDOW};

/// What recovers lost packets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recovery {
    GoBackN,
    Stream,
    /// The stream has delivered everything, and a timeout has passed without an answer. The peer's
    /// queue pair may be gone, so only the oldest packet is sent again until it answers.
    SilentStream,
}

impl Requester {
    #[cold]
    pub fn set_recovery(&mut self, recovery: Recovery) {
        let window = match recovery {
            Recovery::GoBackN => SEND_WINDOW,
            Recovery::Stream => STREAM_WINDOW,
            Recovery::SilentStream => 1,
        };
        (self.recovery, self.window, self.backoff) = (recovery, window, None);
    }

    #[inline]
    pub fn set_stream_window(&mut self, packets: u32) {
        if self.recovery == Recovery::Stream {
            self.window = packets;
        }
    }

    /// The responder has answered.
    #[inline]
    pub(super) fn on_sign_of_life(&mut self) {
        if self.recovery == Recovery::SilentStream {
            self.set_recovery(Recovery::Stream);
        }
    }

    /// A packet was lost, as the peer has shown or as a timeout has.
    pub(super) fn back_off(&mut self, now: Time, timed_out: bool) {
        if self.recovery != Recovery::GoBackN {
            return self.set_recovery(if timed_out {
                Recovery::SilentStream
            } else {
                Recovery::Stream
            });
        }
        // A responder that holds its ACK may NAK only to be sure that nothing is missing.
        if self.kept_waiting {
            return;
        }
        let in_flight = self.in_flight();
        let backoff = self.backoff.get_or_insert_default();
        backoff.on_loss(now, in_flight);
        if timed_out {
            backoff.be_patient();
        }
        self.window = backoff.window();
    }

    /// Has the backoff, if there is one, take note of something.
    #[inline(always)]
    pub(super) fn tell_backoff(&mut self, now: Time, what: impl FnOnce(&mut Backoff)) {
        if self.backoff.is_some() {
            self.update_backoff(now, what);
        }
    }

    #[cold]
    fn update_backoff(&mut self, now: Time, what: impl FnOnce(&mut Backoff)) {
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
    #[inline(always)]
    pub(super) fn note_sent(&mut self, now: Time, packet: &mut [u8]) {
        if self.recovery == Recovery::SilentStream {
            Bth::request_ack(packet);
        } else if self.backoff.is_some() {
            let in_flight = self.in_flight();
            self.update_backoff(now, move |backoff| {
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
}
