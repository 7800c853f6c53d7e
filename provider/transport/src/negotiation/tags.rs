//! The tags by which two ends tell each other's packets from those of any other connection.
//!
//! A hello that echoes our epoch brings the peer's tag. An end *filters* packets by its own tag once
//! the peer says that it has that. The tags are *confirmed* once both ends are known to filter.

use std::ops::Range;

use rfx_wire::{Bth, Hello, Psn};

use crate::seq::Seq;

/// Where the peer's responder began in these epochs.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct PeerStart {
    /// The first of our requests that it expected.
    pub first_psn: Psn,
    /// How many PSNs from there on it took without knowing whose they were.
    pub untagged: u32,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Tags {
    /// What the peer puts in the P_Key of its packets for us. It changes with either end's epoch.
    pub ours: u16,
    /// An outdated one stays, so that a peer which has reset takes nothing until it has the new one.
    pub peers: Option<u16>,
    /// Whether each end has the other's tag for these epochs, as far as we know.
    pub has_tag: bool,
    peer_has_tag: bool,
    peer_filters: bool,
    /// The peer's epoch is not the first that we have agreed with on this connection.
    pub peer_has_reset: bool,
    pub peers_start: PeerStart,
    /// How many PSNs we had used when we first learned the peer's tag, and how many the peer had.
    pub sent_untagged: u32,
    peer_sent_untagged: u32,
    /// The request that we expected when we connected, or when the peer's epoch last changed.
    pub first: Seq,
    /// How far beyond that we have taken requests without a tag.
    pub taken_untagged: u32,
}

/// Counting makes a tag differ from the last 65532. None is 0 or the default partition's P_Key.
fn tag_after(tag: u16) -> u16 {
    let next = tag.wrapping_add(1);
    if next == 0 || next | 0x8000 == Bth::DEFAULT_PKEY { tag_after(next) } else { next }
}

impl Tags {
    /// For a new connection, whose tag is the one after `last`.
    pub fn after(last: u16) -> Self {
        Self { ours: tag_after(last), ..Self::default() }
    }

    /// Whether we refuse packets without our tag, but for those that the peer sent before it had it.
    #[inline]
    pub fn filters(&self) -> bool {
        self.peer_has_tag || self.peer_has_reset
    }

    /// Whether neither end takes anyone else's packets any more, and we know what the peer took.
    #[inline]
    pub fn are_confirmed(&self) -> bool {
        self.peer_has_tag && self.peer_filters
    }

    /// Whether the peer has reset, and has yet to tell what it took before it heard from us again.
    #[inline]
    pub fn await_reset_peer(&self) -> bool {
        self.peer_has_reset && !self.are_confirmed()
    }

    /// Whether to take a request that has these PSNs and no tag. Once we filter, we take only those
    /// that the peer has owned up to, and no duplicate: the peer's own resend has the tag.
    #[inline]
    pub fn admit_untagged(&mut self, request: Range<Seq>, expected: Seq) -> bool {
        if self.filters() {
            let end = self.first + self.peer_sent_untagged;
            return expected <= request.start && request.end <= end;
        }
        if request.start == expected && self.first < request.end {
            self.taken_untagged = (request.end - self.first).try_into().unwrap_or(u32::MAX);
        }
        true
    }

    /// `hello` is of another epoch than the peer's last. Our responder expects `expected` next.
    pub(super) fn on_new_epoch(&mut self, hello: &Hello, expected: Seq, had_agreed: bool) {
        *self = Self {
            peers: self.peers,
            sent_untagged: self.sent_untagged,
            peer_has_reset: had_agreed,
            peers_start: PeerStart::of(hello),
            first: expected,
            ..Self::after(self.ours)
        };
    }

    /// `hello` echoes our epoch. Our requester has used `sent` PSNs.
    pub(super) fn on_fresh_hello(&mut self, hello: &Hello, sent: u32) {
        // Once the peer filters, neither its start nor its tag changes, and a late hello must not.
        if !self.peer_filters {
            self.peers_start = PeerStart::of(hello);
            if self.peers.replace(hello.tag).is_none() {
                self.sent_untagged = sent;
            }
        }
        self.has_tag = true;
        self.peer_has_tag |= hello.has_tag;
        self.peer_filters |= hello.filters;
        self.peer_sent_untagged = self.peer_sent_untagged.max(hello.sent_untagged);
    }
}

impl PeerStart {
    fn of(hello: &Hello) -> Self {
        Self { first_psn: hello.first_psn, untagged: hello.taken_untagged }
    }
}
