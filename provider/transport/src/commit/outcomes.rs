//! The numbers of held messages, and what became of those that are no longer held.

use std::collections::VecDeque;
use std::ops::Range;

/// How many lone rejects are remembered. Arrivals before those count as void.
const MAX_HOLES: usize = 1 << 16;

/// Why a verdict was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VerdictError {
    /// No arrival with this number has been polled.
    #[error("no arrival with this number has been polled")]
    Unknown,
    /// A commit already covers it.
    #[error("the arrival is already committed")]
    Committed,
    /// It can no longer be committed, and its sender gets an error.
    #[error("the arrival is void: a hold expired, a message was rejected or the queue pair failed")]
    Void,
    /// The reply is longer than [`MAX_REPLY`](crate::limits::MAX_REPLY), so nothing was committed.
    #[error("a reply can be at most {} bytes long", crate::limits::MAX_REPLY)]
    ReplyTooLong,
}

#[derive(Debug)]
pub(super) struct Outcomes {
    /// The committed messages of this connection. The held ones go on from its end.
    committed: Range<u64>,
    /// Those of the connection before, whose completions another thread may still be holding.
    committed_before: Range<u64>,
    /// The messages within those two that were rejected alone, in order.
    holes: VecDeque<u64>,
    next_number: u64,
}

impl Default for Outcomes {
    fn default() -> Self {
        Self { committed: 1..1, committed_before: 0..0, holes: VecDeque::new(), next_number: 1 }
    }
}

impl Outcomes {
    /// Those of the next connection. Numbers go on, so a stale verdict finds nothing.
    pub fn renewed(&self) -> Self {
        Self {
            committed: self.next_number..self.next_number,
            committed_before: self.committed.clone(),
            holes: self.holes.clone(),
            next_number: self.next_number,
        }
    }

    #[inline]
    pub fn oldest_number(&self) -> u64 {
        self.committed.end
    }

    #[inline]
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    #[inline]
    pub fn take_number(&mut self) {
        self.next_number += 1;
    }

    #[inline]
    pub fn commit_oldest(&mut self) {
        self.committed.end += 1;
    }

    pub fn reject_oldest(&mut self) {
        if self.holes.len() >= MAX_HOLES
            && let Some(forgotten) = self.holes.pop_front()
        {
            self.committed.start = self.committed.start.max(forgotten + 1);
            self.committed_before.start = self.committed_before.start.max(forgotten + 1);
        }
        self.holes.push_back(self.oldest_number());
        self.committed.end += 1;
    }

    /// The place of message `number` among the `held` ones, or why it has none.
    #[inline]
    pub fn index(&self, number: u64, held: usize) -> Result<usize, VerdictError> {
        if self.committed.contains(&number) || self.committed_before.contains(&number) {
            let rejected = self.holes.binary_search(&number).is_ok();
            return Err(if rejected { VerdictError::Void } else { VerdictError::Committed });
        }
        if !(1..self.next_number).contains(&number) {
            return Err(VerdictError::Unknown);
        }
        let index = number.checked_sub(self.committed.end).filter(|&index| index < held as u64);
        index.map(|index| index as usize).ok_or(VerdictError::Void)
    }
}
