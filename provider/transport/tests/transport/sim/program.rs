//! The receiving program: it looks at its queues now and then, and gives verdicts.

use std::collections::VecDeque;

use fastrand::Rng;
use rfx_transport::limits::MAX_REPLY;
use rfx_transport::{Counter, Time, VerdictError};

use super::ledger::{Checked, Ledger};
use super::plan::{Fate, Flow, one_in, up_to};
use crate::harness::Endpoint;

/// From 1 byte to the longest.
pub fn reply_to(message: usize) -> Vec<u8> {
    (0..=(message * 37 + 127) % MAX_REPLY).map(|i| (message + i) as u8).collect()
}

pub struct Program<'a> {
    flow: &'a Flow,
    rng: Rng,
    looks: u32,
    /// The arrivals that it has polled and not decided: their numbers and their messages.
    undecided: VecDeque<(u64, usize)>,
    abandoned: bool,
    duplicates: u64,
    pub wake_at: Option<Time>,
}

impl<'a> Program<'a> {
    pub fn new(flow: &'a Flow, rng: Rng) -> Self {
        Self {
            flow,
            rng,
            looks: 0,
            undecided: VecDeque::new(),
            abandoned: false,
            duplicates: 0,
            wake_at: None,
        }
    }

    fn fate(&self) -> Option<Fate> {
        self.flow.fate.filter(|&(_, from)| self.looks >= from).map(|(fate, _)| fate)
    }

    pub fn schedule(&mut self, end: &Endpoint) {
        let idle = end.device.receives.is_empty()
            && end.device.arrivals.is_empty()
            && self.undecided.is_empty();
        if self.wake_at.is_none() && !idle && self.fate() != Some(Fate::Hang) {
            self.wake_at = Some(end.now + up_to(&mut self.rng, self.flow.think));
        }
        let duplicates = end.device.counted(Counter::Duplicate);
        let resent = std::mem::replace(&mut self.duplicates, duplicates) < duplicates;
        if self.flow.races && resent && one_in(&mut self.rng, 30) {
            self.wake_at = self.wake_at.and(Some(end.now));
        }
    }

    /// Takes one look, and returns the fate that it has come to.
    pub fn look(&mut self, end: &mut Endpoint, ledger: &mut Ledger) -> Checked<Option<Fate>> {
        self.wake_at = None;
        self.decide(end, ledger)?;
        for _ in 0..self.flow.batch {
            if let Some(completion) = end.poll_receive() {
                ledger.on_receive(&completion, &end.device)?;
            }
            if let Some(arrival) = end.poll_arrival() {
                let message = ledger.on_arrival(&arrival, &end.device)?;
                ledger.check_shadow(message, end.qp.shadow(arrival.seq))?;
                self.undecided.push_back((arrival.seq, message));
            }
        }
        if self.rng.bool() {
            self.decide(end, ledger)?;
        }
        let fate = self.fate();
        self.looks += 1;
        Ok(fate)
    }

    fn decide(&mut self, end: &mut Endpoint, ledger: &mut Ledger) -> Checked {
        let Some(&(oldest, message)) = self.undecided.front() else { return Ok(()) };
        if self.fate() == Some(Fate::Reject) && (!ledger.lone_rejects || self.rng.bool()) {
            if end.reject(oldest).is_ok() {
                ledger.on_reject(message);
            }
            self.undecided.drain(..if ledger.lone_rejects { 1 } else { self.undecided.len() });
            return Ok(());
        }
        if self.fate() == Some(Fate::Abandon) && !std::mem::replace(&mut self.abandoned, true) {
            let (seq, message) = self.undecided[self.rng.usize(..self.undecided.len())];
            // The reject is most likely out of turn.
            match self.rng.bool() {
                true if end.abandon(seq).is_ok() => ledger.dropped = Some(message),
                false if end.reject(seq).is_ok() => ledger.on_reject(message),
                _ => {}
            }
        }

        let count = self.rng.usize(1..=self.undecided.len());
        let newest = self.undecided[count - 1].0;
        for &(seq, message) in self.undecided.range(..count).rev() {
            if self.flow.settings.replies && !one_in(&mut self.rng, 3) {
                ledger.replied[message] = end.commit_with(seq, &reply_to(message)).is_ok();
            }
        }
        let result = if one_in(&mut self.rng, 4) {
            let out_of_turn = end.commit_one(newest);
            (oldest..newest).rev().for_each(|seq| _ = end.commit_one(seq));
            out_of_turn.and_then(|()| end.commit_one(newest))
        } else {
            end.commit(newest)
        };
        assert!(matches!(result, Ok(()) | Err(VerdictError::Void)), "{result:?}");
        for (seq, message) in self.undecided.drain(..count) {
            // A commit that runs into an abandoned arrival still covers those before it.
            if result.is_ok() && !(ledger.lone_rejects && ledger.refused[message])
                || end.qp.is_committed(seq)
            {
                ledger.on_commit(message)?;
            }
        }
        Ok(())
    }
}
