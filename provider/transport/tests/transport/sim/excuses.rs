//! When work may fail. Everything else has to succeed.

use rfx_transport::limits::MAX_BACKLOG;
use rfx_transport::{CommitMode, Counter, SendOp, Status};

use super::plan::{Fate, Flaw, Peer};
use super::world::World;
use crate::peers::ConnectX;

impl World<'_> {
    /// Whether message `i` may be the first of its flow to fail, and with this status.
    pub fn justifies(&self, flow: usize, i: usize, status: Status) -> bool {
        let ledger = &self.ledgers[flow];
        let (message, settings) = (&ledger.flow.messages[i], ledger.flow.settings);
        let given_up = ledger.expired || self.receiver_is_down(flow);
        match status {
            Status::RemoteAccess => message.flaw == Some(Flaw::WrongKey),
            Status::RemoteOperation => {
                ledger.rejected == Some(i) || given_up || self.cannot_have_its_commit(flow, i)
            }
            Status::RemoteInvalidRequest => {
                message.flaw == Some(Flaw::ShortReceive)
                    || given_up && ledger.seen[i]
                    || ledger.dropped == Some(i)
            }
            Status::RnrRetryExceeded => {
                // A repeated or delayed RNR NAK can come after the message was taken.
                let refused = !ledger.seen[i] || self.net.mishaps > 0;
                ledger.flow.late_receives && self.plan.params.rnr_retry < 7 && refused
            }
            Status::RetryExceeded => {
                self.receiver_is_down(flow) && self.may_lose_verdict(flow, i)
                    || self.setbacks(flow) + self.dropped_results(flow, i)
                        > self.plan.params.retry_cnt.into()
                    || self.runs_out_of_patience(flow)
            }
            Status::BadResponse => {
                matches!(self.requester(flow), Peer::ConnectX(it) if !it.accepts_rnr_for_write)
                    && matches!(message.op, SendOp::Write { immediate: None, .. })
                    && settings.peer_rnr_retry == Some(7)
            }
            // The other flow has brought down the sender's own queue pair.
            Status::Flushed => {
                let other = &self.ledgers[1 - flow];
                let flawed = other.has_flaw(Flaw::WrongKey) || other.has_flaw(Flaw::ShortReceive);
                // Or a reject that was to be lone was not, for want of a hello.
                let is_fatal = !self.plan.has_lone_rejects() || !self.surely_reflects();
                let rejected =
                    other.rejected.is_some() || ledger.lone_rejects && ledger.rejected.is_some();
                let gave_up = other.expired || other.dropped.is_some();
                rejected && is_fatal || gave_up || other.denied_a_commit || flawed
            }
            _ => false,
        }
    }

    /// rxe takes a `retry_cnt` of 7 to mean "for ever", even when nobody is there.
    pub fn retries_for_ever(&self, flow: usize) -> bool {
        let tireless = self.requester(flow) == Peer::Rxe && self.plan.params.retry_cnt == 7;
        tireless && self.receiver_is_down(flow)
    }

    fn requester(&self, flow: usize) -> Peer {
        if flow == 0 { self.plan.peer } else { Peer::Rfx }
    }

    /// It is gone, or has failed over something other than this flow.
    fn receiver_is_down(&self, flow: usize) -> bool {
        let failure = self.ledgers[1 - flow].failure;
        // A model's failure cuts off READs, whatever its cause.
        let modelled = self.requester(1 - flow) != Peer::Rfx;
        self.nodes[1 - flow].gone
            || failure.is_some_and(|(_, status)| status != Status::Flushed || modelled)
    }

    /// A receiver that goes away sends its commits once, which a quiet sender must get.
    fn may_lose_verdict(&self, flow: usize, i: usize) -> bool {
        let receiver = &self.nodes[1 - flow].end.device;
        let resending =
            receiver.counted(Counter::Duplicate) + receiver.counted(Counter::RnrSent) > 0;
        !self.ledgers[flow].committed[i]
            || matches!(self.plan.flows[flow].fate, Some((Fate::Kill, _)))
            || self.net.mishaps > 0
            || resending && self.requester(flow) == Peer::Rxe
    }

    /// Each can cost the sender one retry.
    fn setbacks(&self, flow: usize) -> u32 {
        let messages = self.plan.flows[flow].messages.iter();
        let packets: u32 = messages.map(|message| self.plan.params.mtu.packets(message.len)).sum();
        let overflows =
            matches!(self.requester(flow), Peer::ConnectX(_)) && packets as usize > MAX_BACKLOG;
        let early = self.nodes[flow].model.as_ref().map_or(0, |model| model.early_timeouts());
        // One resend covers all earlier losses, and a lost NAK or result may call for one more.
        let old = self.old_mishaps[flow];
        old.min(2) + (self.net.mishaps - old) + early + u32::from(overflows)
    }

    /// rxe drops a result that comes while it is resending what lies before that request.
    fn dropped_results(&self, flow: usize, i: usize) -> u32 {
        let resent = self.nodes[1 - flow].end.device.counted(Counter::Duplicate) > 0;
        let fetches = self.plan.flows[flow].messages[i].fetches();
        u32::from(self.requester(flow) == Peer::Rxe && resent && fetches)
    }

    /// A ConnectX whose timer runs on can be held for long only with RNR NAKs.
    fn runs_out_of_patience(&self, flow: usize) -> bool {
        let Peer::ConnectX(unknowns) = self.requester(flow) else { return false };
        let (setbacks, flow) = (self.setbacks(flow), &self.plan.flows[flow]);
        let retries = u32::from(self.plan.params.retry_cnt).saturating_sub(setbacks);
        // A message waits for two looks at most, once it is the oldest.
        flow.settings.mode != CommitMode::Off
            && !unknowns.repeated_ack_resets_timer
            && flow.settings.peer_rnr_retry != Some(7)
            && 2 * flow.think > ConnectX::patience(retries as u8)
    }
}
