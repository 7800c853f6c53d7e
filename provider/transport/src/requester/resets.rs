//! A responder acknowledges every PSN before its first. After a reset of one end alone, those can
//! be the PSNs of work that it never had, which must time out instead.

use rfx_wire::Psn;

use super::Requester;
use crate::seq::Seq;

impl Requester {
    /// We have connected at `start`, to a peer that expects `first`. That may count the requests
    /// which overtook our hello.
    pub fn meet_peer(&mut self, start: Psn, first: Psn) {
        let start = Seq::start(start);
        self.distrusted = (start.nearest(first) > self.sent).then(|| start.previous());
    }

    /// The peer has connected anew, and expects `first`. What it answered before may still come.
    pub fn meet_reset_peer(&mut self, first: Psn) {
        let first = self.unacked.nearest(first);
        let distrusted = (first > self.unacked).then(|| first.previous());
        // Its answers may have overtaken its hello.
        if std::mem::replace(&mut self.distrusted, distrusted).is_some() && self.unacked < self.sent
        {
            self.go_back();
        }
    }

    /// Whether an answer for `psn` is to be ignored.
    #[inline]
    pub fn distrusts(&self, psn: Psn) -> bool {
        self.distrusted.is_some_and(|from| self.unacked.nearest(psn) >= from)
    }
}
