//! What the nodes of a run offer each other, and what then must hold beyond the promise.

use fastrand::Rng;
use rfx_transport::{Completion, Counter, DigestMode, Reason, Status};
use rfx_wire::Features;

use super::ledger::{Checked, Harm, Violation, ensure};
use super::plan::{Peer, Plan, one_in, pick};
use super::program::reply_to;
use super::world::World;
use crate::harness::{Owned, REASON, ms};

/// Arrays are indexed by node.
#[derive(Debug, Default, Clone, Copy)]
pub struct Extensions {
    /// `None` ignores hellos, and no features refuses them.
    pub offers: [Option<Features>; 2],
    pub digests: [DigestMode; 2],
}

impl Extensions {
    pub fn shared(&self) -> Features {
        self.offers
            .iter()
            .fold(Features::all(), |all, offer| all & offer.unwrap_or(Features::empty()))
    }
}

impl Plan {
    /// Has the nodes negotiate, with any combination of features.
    pub fn extend(&mut self, rng: &mut Rng) {
        let common = Features::from_bits_truncate(rng.u32(..) | rng.u32(..2));
        let mut offers = [Some(common); 2];
        if one_in(rng, 4) {
            let other = Features::from_bits_truncate(rng.u32(..));
            offers[rng.usize(..2)] = pick(rng, &[None, Some(other), Some(Features::all())]);
        }
        self.weather.hello_odds = pick(rng, &[None, None, None, Some(4), Some(2), Some(1)]);
        if self.peer != Peer::Rfx {
            self.extensions.offers = [rng.bool().then(Features::empty), Some(Features::all())];
            return;
        }
        let digests = [(); 2].map(|()| pick(rng, &[DigestMode::Off, DigestMode::On]));
        self.extensions = Extensions { offers, digests };

        let reflects = self.extensions.shared().contains(Features::REFLECTION);
        let (lone, replies) = (rng.bool(), rng.bool());
        for settings in self.flows.iter_mut().map(|flow| &mut flow.settings) {
            settings.lone_rejects = lone != one_in(rng, 8);
            settings.replies = replies != one_in(rng, 8);
            (settings.require_commit, settings.stage_times) = (one_in(rng, 6), one_in(rng, 4));
            // Only probes can then keep the requester waiting.
            if reflects && self.weather.hello_odds.is_none() && one_in(rng, 3) {
                settings.keep_alive = Some(ms(5000));
            }
        }
    }

    /// A node's settings are those of the flow that it receives.
    pub fn requires_commits(&self, flow: usize) -> bool {
        self.flows[1 - flow].settings.require_commit
    }

    pub fn has_lone_rejects(&self) -> bool {
        self.extensions.shared().contains(Features::REFLECTION)
            && self.flows.iter().all(|flow| flow.settings.lone_rejects)
    }
}

impl World<'_> {
    pub(super) fn check_understood(&mut self, from: usize, packet: &Owned) -> Checked {
        let bth = packet.headers.bth;
        let mut needs = match bth.opcode.0 {
            0xc0..0xe0 => Features::DIGEST,
            0xe0..0xf0 => Features::REFLECTION,
            0xf0.. => Features::DELIVERY,
            _ => Features::empty(),
        };
        needs.set(Features::REFLECTION, needs == Features::REFLECTION || !bth.marks.is_empty());
        let understood = self.plan.extensions.shared().contains(needs);
        ensure!(understood, Disorder, "node {from} sent {packet}, which needs {needs}");
        if packet.is_vendors() {
            self.reach(format!("sent: {needs}"));
        }
        Ok(())
    }

    /// A reason, where one is given, must be the true one.
    pub(super) fn check_reason(&mut self, flow: usize, completion: &Completion) -> Checked {
        let (ledger, i) = (&self.ledgers[flow], completion.id as usize);
        let Some(reason) = Reason::from_code(completion.reason) else { return Ok(()) };
        let is_true = match reason {
            Reason::Rejected(REASON) => ledger.refused[i],
            Reason::Dropped => ledger.dropped == Some(i),
            Reason::Expired => ledger.expired,
            // The peer has gone before a lost hello could be repeated.
            Reason::NoReflection if self.nodes[1 - flow].gone && self.net.hellos_harmed > 0 => {
                self.plan.requires_commits(flow)
            }
            Reason::NotHeld | Reason::NoReflection => self.cannot_have_its_commit(flow, i),
            _ => false,
        };
        let is_true = is_true && completion.status != Status::Success;
        ensure!(is_true, FalseRejection, "message {i} of node {flow}: {reason}");
        self.reach(format!("{reason:?}"));
        Ok(())
    }

    /// Each message that `completion` shows to have succeeded must have left its reply, and no other.
    pub(super) fn check_replies(&mut self, flow: usize, completion: &Completion) -> Checked {
        let qp = &mut self.nodes[flow].end.qp;
        self.replies[flow].extend(std::iter::from_fn(|| qp.take_reply()));
        let (ledger, id) = (&self.ledgers[flow], completion.id as usize);
        let keeps = self.plan.flows[1 - flow].settings.replies;
        let is_sure = self.surely_reflects() || self.plan.requires_commits(flow);
        let mut has_any = false;
        for i in ledger.completed..=id {
            let succeeded = i < id || completion.status == Status::Success;
            let due = (keeps && succeeded && ledger.replied[i]).then(|| reply_to(i));
            let got = self.replies[flow].pop_front_if(|it| it.id == i as u64).map(|it| it.bytes);
            ensure!(got == due || got.is_none() && !is_sure, WrongBytes, "{i} has reply {got:?}");
            has_any |= got.is_some();
        }
        let stray = self.replies[flow].front().filter(|it| it.id <= completion.id);
        ensure!(stray.is_none(), Disorder, "{stray:?} is out of order");
        if has_any {
            self.reach(if self.net.mishaps > 0 { "replied after a mishap" } else { "replied" });
        }
        Ok(())
    }

    pub(super) fn cannot_have_its_commit(&self, flow: usize, i: usize) -> bool {
        let (flow, required) = (&self.plan.flows[flow], self.plan.requires_commits(flow));
        let message = &flow.messages[i];
        let promised = message.is_held_in(flow.settings.mode) && self.surely_reflects();
        required && !message.fetches() && !promised
    }

    pub(super) fn surely_reflects(&self) -> bool {
        // It takes many mishaps to outlast the asks.
        self.plan.extensions.shared().contains(Features::REFLECTION) && self.net.hellos_harmed < 5
    }

    /// However long the holds were, a good link carries each packet once.
    pub(super) fn check_nothing_was_resent(&mut self) -> Checked {
        let counted =
            |counter| self.nodes.iter().map(|node| node.end.device.counted(counter)).sum();
        let [resent, refused]: [u64; 2] = [Counter::Retransmit, Counter::RnrSent].map(counted);
        let failed = self.ledgers.iter().any(|ledger| ledger.failure.is_some());
        let harmed = self.net.mishaps + self.net.hellos_harmed > 0;
        let late = self.plan.flows.iter().any(|flow| flow.late_receives);
        let gone = self.nodes.iter().any(|node| node.gone);
        if self.surely_reflects() && !(harmed || failed || gone || late && refused > 0) {
            ensure!(resent == 0, Disorder, "{resent} packets were resent on a good link");
            self.reach("nothing resent");
        }
        Ok(())
    }
}
