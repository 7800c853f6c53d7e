//! A connection on which rfx responds and holds its ACKs.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::connection::{Connection, Role, Settings, Work};
use super::peer::DUE;
use super::verbs::{Mode, Op};
use crate::bed::{Bed, Ip, Relay};

/// Long enough for a wrong response to reach the requester and complete something.
pub(super) const A_WHILE: Duration = Duration::from_millis(400);

/// How the responder holds, and what it knows about the requester.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub mode: Mode,
    pub limit: Duration,
    /// The requester's `rnr_retry`, of which the responder is told. Without one it is 0, so that
    /// any RNR NAK is fatal, and the responder is told nothing.
    pub rnr_retry: Option<u8>,
}

impl Terms {
    pub(super) const UNTOLD: Self =
        Self { mode: Mode::Explicit, limit: Duration::from_secs(60), rnr_retry: None };
    pub(super) const RNR_7: Self = Self { rnr_retry: Some(7), ..Self::UNTOLD };
}

/// The responder's name for a message that awaits its verdict.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival(pub u64);

#[derive(Debug)]
pub(super) struct Hold<'a> {
    connection: Connection<'a>,
    pub terms: Terms,
}

impl<'a> Hold<'a> {
    const WINDOW: usize = 64;

    pub(super) fn open(bed: &'a Bed, terms: Terms) -> Self {
        let ip = if bed.has(Ip::V4) { Ip::V4 } else { Ip::V6 };
        let mut hold = Self { connection: Connection::open(bed, Role::Responder, ip), terms };
        hold.reconnect();
        hold
    }

    /// Starts over with fresh QPs.
    pub(super) fn reconnect(&mut self) {
        let Terms { mode, limit, rnr_retry } = self.terms;
        let settings = Settings { rnr_retry: rnr_retry.unwrap_or(0), ..self.defaults() };
        self.connect(settings);
        self.responder.tell(&format!("hold {} {} {}", mode as u8, limit.as_millis(), Self::WINDOW));
        if let Some(rnr_retry) = rnr_retry {
            self.responder.tell(&format!("peer_retries {} {rnr_retry}", settings.retry_cnt));
        }
    }

    /// The relay, for cases that are marked as needing it.
    pub(super) fn wire(&self) -> &'a Relay {
        self.relay().expect("this case needs a relay")
    }

    /// Checks that the responder's next arrival is `work`.
    #[track_caller]
    pub(super) fn expect_arrival(&mut self, work: &Work) -> Arrival {
        let reply = self.responder.try_ask(&format!("poll_arrival {}", DUE.as_millis()));
        let Some([seq, op, length, address]) = reply else {
            self.fail_if_rxe_stalled(work);
            panic!("{work:?} never arrived")
        };
        assert_eq!((op, length as usize), (work.op as u64, work.local.len()), "{work:?}");
        if work.op.is_write() && length > 0 {
            assert_eq!(address, self.responder.address(&work.remote), "{work:?}");
        }
        self.note_effect(work);
        Arrival(seq)
    }

    /// Checks that the responder has no further arrival.
    #[track_caller]
    pub(super) fn expect_no_arrival(&mut self) {
        assert_eq!(self.responder.try_ask::<4>("poll_arrival 0"), None, "an arrival too many");
    }

    /// Posts a new message, and checks that it arrives with the right bytes.
    #[track_caller]
    pub(super) fn deliver(&mut self, op: Op, length: usize) -> (Work, Arrival) {
        let work = self.plan(op, length);
        self.post(&work);
        let arrival = self.expect_arrival(&work);
        self.responder.verify("responder");
        (work, arrival)
    }

    /// Checks that for a `time` nothing completes, and that nothing so far acknowledged `work`.
    #[track_caller]
    pub(super) fn expect_held(&mut self, work: &Work, time: Duration) {
        self.expect_silence(time);
        if let Some(relay) = self.relay() {
            let leaks = relay.count(|record| record.frame.acknowledges(work.last_psn));
            assert_eq!(leaks, 0, "responses acknowledged the undecided {work:?}");
        }
    }

    #[track_caller]
    pub(super) fn commit(&mut self, Arrival(seq): Arrival) {
        assert_eq!(self.responder.ask(&format!("commit {seq}")), [0], "rfxdv_commit's errno");
    }

    #[track_caller]
    pub(super) fn reject(&mut self, Arrival(seq): Arrival) {
        assert_eq!(self.responder.ask(&format!("reject {seq}")), [0], "rfxdv_reject's errno");
    }
}

impl<'a> Deref for Hold<'a> {
    type Target = Connection<'a>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl DerefMut for Hold<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.connection
    }
}
