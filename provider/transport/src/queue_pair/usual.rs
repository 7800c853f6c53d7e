//! Telling in one test that a connection is in its usual state, as header prediction does in TCP.
//!
//! A requester or a responder has some twenty rare conditions to look out for with each packet. It
//! is *usual* if none of them holds, and the same code then runs with those tests compiled out: see
//! [`Context::rarely`]. Borrowing it mutably takes the mark away, unless the caller vouches for the
//! change with [`Watched::as_usual`]. Debug builds check the marks at every use.
//!
//! Three more words belong here. A queue pair is *calm* if both its halves are usual. A packet is
//! *plain* if a usual half can take it. A request is *simple* if it makes one plain packet.

use std::ops::{Deref, DerefMut};

use rfx_wire::Service;

use super::{QueuePair, State};
use crate::host::Context;
use crate::requester::{Failed, Requester};
use crate::responder::Responder;
use crate::{DigestMode, Host, Time};

/// A half of a queue pair, and whether it is known to be usual.
#[derive(Debug)]
pub(super) struct Watched<T> {
    half: T,
    is_usual: bool,
}

impl<T> Watched<T> {
    pub fn new(half: T) -> Self {
        Self { half, is_usual: false }
    }

    #[inline(always)]
    pub fn is_usual(&self) -> bool {
        self.is_usual
    }

    /// For a change that brings about no rare condition.
    #[inline(always)]
    pub fn as_usual(&mut self) -> &mut T {
        &mut self.half
    }
}

impl<T> Deref for Watched<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.half
    }
}

impl<T> DerefMut for Watched<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.is_usual = false;
        &mut self.half
    }
}

impl QueuePair {
    /// Marks each half that is usual.
    #[inline(never)]
    pub(super) fn review(&mut self) {
        if self.is_usual() {
            self.requester.is_usual = self.requester.is_usual || self.requester.has_nothing_rare();
            self.responder.is_usual = self.responder.is_usual || self.responder_is_usual();
        }
    }

    /// What both halves need of the rest. Whatever ends it must call [`Self::expect_anything`].
    fn is_usual(&self) -> bool {
        // A program that only receives may never go on to RTS.
        (self.state == State::Rts || self.state == State::Rtr && self.established)
            && (self.service, self.digest) == (Service::Rc, DigestMode::Off)
            && !self.draining
            && !self.congestion.is_paced()
            && !self.negotiation.is_due()
            && !self.negotiation.is_asking()
            && !self.negotiation.holds_requests()
            && !self.negotiation.tags.await_reset_peer()
    }

    /// The settings that put marks on our requests are kept in the responder's gate, so a change to
    /// them shows only here.
    fn responder_is_usual(&self) -> bool {
        self.responder.has_nothing_rare() && self.marks().is_empty()
    }

    pub(super) fn expect_anything(&mut self) {
        (self.requester.is_usual, self.responder.is_usual) = (false, false);
    }

    /// Whether the marks are true, for debug builds to check.
    pub(super) fn marks_hold(&self) -> bool {
        (!self.requester.is_usual || self.is_usual() && self.requester.has_nothing_rare())
            && (!self.responder.is_usual || self.is_usual() && self.responder_is_usual())
    }

    /// As [`Self::request`], for a requester that is usual.
    #[inline(always)]
    pub(super) fn request_as_usual<H: Host, T: Default>(
        &mut self,
        now: Time,
        host: &mut H,
        step: impl FnOnce(&mut Requester, &mut Context<H>) -> Result<T, Failed>,
    ) -> T {
        debug_assert!(self.requester.is_usual && self.marks_hold());
        let mut cx = Context::usual(now, &self.params, &self.negotiation, host);
        let result = step(&mut self.requester.half, &mut cx);
        if !cx.is_usual || result.is_err() {
            self.on_surprise(host, result.is_err());
        }
        result.unwrap_or_default()
    }

    /// As [`Self::respond`], for a responder that is usual.
    #[inline(always)]
    pub(super) fn respond_as_usual<H: Host, T>(
        &mut self,
        now: Time,
        host: &mut H,
        step: impl FnOnce(&mut Responder, &mut Context<H>) -> T,
    ) -> T {
        debug_assert!(self.responder.is_usual && self.marks_hold());
        let mut cx = Context::usual(now, &self.params, &self.negotiation, host);
        let result = step(&mut self.responder.half, &mut cx);
        if !cx.is_usual {
            self.on_surprise(host, false);
        }
        result
    }

    #[cold]
    fn on_surprise(&mut self, host: &mut impl Host, has_failed: bool) {
        self.expect_anything();
        if has_failed {
            self.responder.give_up();
        }
        self.settle(host);
    }
}
