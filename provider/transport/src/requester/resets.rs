//! A responder acknowledges every PSN before its first. After a reset of one end alone, those can
//! be the PSNs of work that it never had, which must time out instead.

use rfx_wire::{Bth, Marks};

use super::Requester;
use crate::negotiation::PeerStart;

impl Requester {
    /// How many PSNs this connection has used.
    pub fn sent_psns(&self) -> u32 {
        (self.sent - self.start).try_into().unwrap_or(u32::MAX)
    }

    /// Checks where the peer's responder started. We sent so many PSNs without its tag. If it took
    /// more than that, they came from another connection.
    pub fn meet_peer(&mut self, peer: PeerStart, sent_untagged: u32) {
        let first = self.start.nearest(peer.first_psn);
        self.peer_is_ahead = first > self.start || peer.untagged > sent_untagged;
        self.peers_first = first;
    }

    /// The peer has reset. Work that it may have executed is not sent again, or it could be executed
    /// twice, or be reported as never committed. It times out unless its answer is on the way.
    pub fn on_peer_reset(&mut self) {
        if (self.start..self.sent).contains(&self.peers_first) {
            self.doubtful_until = self.sent;
        }
    }

    /// Whether the peer's answers may not be about our work.
    #[inline]
    pub fn distrusts_peer(&self) -> bool {
        self.peer_is_ahead || self.unacked < self.doubtful_until
    }

    /// The peer has connected anew, and has had nothing from us since.
    pub fn meet_reset_peer(&mut self, peer: PeerStart) {
        let first = self.unacked.nearest(peer.first_psn);
        self.peer_is_ahead = first + peer.untagged > self.unacked;
        self.peers_first = first;
        // A stale hello may have given it our old tag. Its own answers start at this PSN.
        if let Some((end, _)) = self.late_answers.as_mut().filter(|_| self.peer_is_ahead) {
            *end = first.previous().min(*end);
        }
    }

    /// Sends again what is not acknowledged, since the peer or we have dropped it or its answers.
    pub fn start_over(&mut self) {
        if self.unacked < self.sent && !self.queue.is_empty() {
            self.go_back();
        }
    }

    /// The peer's answers are to have another tag from now on. Those that are on their way with
    /// `tag` still count, unless work that requires a commit would rest on them.
    pub fn expect_late_answers(&mut self, tag: u16) {
        let mut sent = self.queue.iter().take_while(|wqe| wqe.first < self.sent);
        let is_required = sent.any(|wqe| wqe.marks().contains(Marks::REQUIRE_COMMIT));
        self.late_answers = (!is_required).then_some((self.sent, tag));
    }

    pub fn is_late_answer(&self, bth: &Bth) -> bool {
        self.late_answers
            .is_some_and(|(end, tag)| bth.pkey == tag && self.unacked.nearest(bth.psn) < end)
    }
}
