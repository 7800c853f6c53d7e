//! The outcomes that an ACK cannot tell, kept until the peer confirms that it has them.

use std::collections::VecDeque;

use rfx_wire::{Listed, Mtu, Outcome, Report};

use crate::seq::Seq;

/// Lone rejects and replies, each with its message's last packet, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Unconfirmed {
    outcomes: VecDeque<(Seq, Outcome<Box<[u8]>>)>,
    rejections: usize,
    /// How many of them the next report leaves out, since earlier ones have listed them.
    ///
    /// Every message may have a reply, which is too many to list again and again. So only replies
    /// move this on, and a peer that takes none gets every list from its start.
    told: usize,
}

/// What one report lists.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Page {
    start: usize,
    end: usize,
    /// The packet after the last message that it leaves to earlier reports.
    pub from: Option<Seq>,
    /// The last packet of the first message that it leaves to later ones.
    pub stops_at: Option<Seq>,
}

impl Unconfirmed {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.outcomes.is_empty()
    }

    pub fn len(&self) -> usize {
        self.outcomes.len()
    }

    pub fn rejections(&self) -> usize {
        self.rejections
    }

    /// Whether each report goes on from where the last one stopped.
    pub fn is_paged(&self) -> bool {
        self.told > 0 || self.rejections < self.outcomes.len()
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<Seq> {
        self.outcomes.front().map(|&(last, _)| last)
    }

    pub(super) fn push(&mut self, last: Seq, outcome: Outcome<Box<[u8]>>) {
        self.rejections += usize::from(outcome.is_rejection());
        self.outcomes.push_back((last, outcome));
    }

    /// The peer has completed all before `unacked`.
    pub(super) fn confirm(&mut self, unacked: Seq) {
        while let Some((_, outcome)) = self.outcomes.pop_front_if(|(last, _)| *last < unacked) {
            self.rejections -= usize::from(outcome.is_rejection());
            self.told = self.told.saturating_sub(1);
        }
    }

    /// The list for a report that is to acknowledge all before `end`, as far as it has room.
    pub fn page(&self, end: Seq, mtu: Mtu) -> Page {
        let most = if self.is_paged() { Report::MAX_LISTED } else { Report::MAX_REJECTIONS };
        let mut len = Report::LEN;
        let fitting = self.outcomes.range(self.told..).take(most).take_while(|(last, outcome)| {
            len += outcome.listed_len();
            *last < end && len <= mtu.bytes() as usize
        });
        let (start, end) = (self.told, self.told + fitting.count());
        let last_of = |index: usize| self.outcomes.get(index).map(|&(last, _)| last);
        let from = start.checked_sub(1).and_then(last_of).map(|last| last + 1);
        Page { start, end, from, stops_at: last_of(end) }
    }

    pub fn list(&self, page: Page) -> impl ExactSizeIterator<Item = Listed<'_>> + Clone {
        let listed = self.outcomes.range(page.start..page.end);
        listed.map(|(last, outcome)| Listed { psn: last.psn(), outcome: outcome.borrowed() })
    }

    /// A report with `page` has been written.
    pub(super) fn turn(&mut self, page: Page) {
        if self.is_paged() {
            self.told = page.end;
        }
    }

    pub(super) fn rewind(&mut self) {
        self.told = 0;
    }
}
