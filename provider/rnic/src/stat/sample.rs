//! One look at a queue pair: how full each of its domains is, and what it is waiting for.

use std::net::IpAddr;

use rfx_transport::{Gauge, Gauges, Progress, Stall};

use crate::worker::{QpRef, QpState, Workers};

/// What a flow can wait for. The first seven are domains.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Limit {
    SendQueue,
    ReadWindow,
    NetworkWindow,
    TxRing,
    PeerRing,
    CommitWindow,
    CompletionQueue,
    Pacer,
    Commits,
    PeerCommits,
    PeerReceives,
    Cpu,
    Program,
    Sender,
}

impl Limit {
    pub fn name(self) -> &'static str {
        match self {
            Self::SendQueue => "send_queue",
            Self::ReadWindow => "read_window",
            Self::NetworkWindow => "network_window",
            Self::TxRing => "tx_ring",
            Self::PeerRing => "peer_ring",
            Self::CommitWindow => "commit_window",
            Self::CompletionQueue => "completion_queue",
            Self::Pacer => "pacer",
            Self::Commits => "commits",
            Self::PeerCommits => "peer_commits",
            Self::PeerReceives => "peer_receives",
            Self::Cpu => "cpu",
            Self::Program => "program",
            Self::Sender => "sender",
        }
    }
}

/// One direction of a queue pair at one moment.
#[derive(Debug)]
pub(super) struct Half {
    pub progress: Progress,
    pub domains: Vec<(Limit, Gauge)>,
    pub waits_for: Limit,
    /// It has messages in hand, whether or not they move.
    pub is_busy: bool,
    /// How many of them await this end's verdict.
    pub held: u64,
}

#[derive(Debug)]
pub(super) struct Sample {
    pub gauges: Gauges,
    pub peer: Option<(IpAddr, u32)>,
    /// The domain beyond the transport that had no room when it was last asked.
    refused_by: Option<Limit>,
    tx_ring: Option<Gauge>,
    send_cq: Gauge,
    receive_cq: Gauge,
}

impl Sample {
    /// Returns `None` if the queue pair is gone.
    pub fn take(workers: &Workers, qp: QpRef) -> Option<Self> {
        let mut worker = workers.lock(qp.worker);
        let (mut gauges, QpState { transport, data }) = (worker.gauges(qp)?, worker.qp(qp)?);
        let (av, link_was_full) = (data.av, data.turns.link_was_full);
        let [send_cq, receive_cq] = [data.send_cq.clone(), data.receive_cq.clone()];
        let peer_holds = transport.peer_holds();
        let path = transport.path().filter(|_| transport.is_streaming());
        let route = path.and_then(|id| worker.routes.get(id));
        let link_was_full = route.map_or(link_was_full, |route| route.link_was_full);
        drop(worker);
        // Between the processes of one host, frames go straight to the receiver's ring.
        let is_local = av.is_some_and(|av| av.is_loopback);
        gauges.awaits_verdict |= is_local && peer_holds && gauges.send_queue.used > 0;
        let wire = &workers.nic.links().wire;
        let backlog = if is_local { None } else { wire.link.tx(qp.worker).backlog() };
        Some(Self {
            gauges,
            peer: av.map(|av| (av.envelope.ip.destination(), av.remote.get())),
            refused_by: match link_was_full {
                true if !is_local => Some(Limit::TxRing),
                full => full.then_some(Limit::PeerRing),
            },
            tx_ring: backlog.map(|backlog| Gauge {
                credits: backlog.room as u64,
                used: backlog.frames as u64,
                passed: workers.nic.stats.get(wire.sent).saturating_sub(backlog.frames as u64),
            }),
            send_cq: send_cq.gauge(workers),
            receive_cq: receive_cq.gauge(workers),
        })
    }

    pub fn sending(&self) -> Half {
        let Gauges { sent, send_queue, read_window, network_window, stall, .. } = self.gauges;
        let waits_for = match stall {
            Stall::Window => Limit::NetworkWindow,
            Stall::Credit => Limit::PeerRing,
            Stall::Reads => Limit::ReadWindow,
            Stall::Hold => Limit::PeerCommits,
            Stall::Receiver => Limit::PeerReceives,
            Stall::Pacer => Limit::Pacer,
            Stall::None => self.refused_by.unwrap_or(Limit::Cpu),
            Stall::NoWork if is_full(self.send_cq) => Limit::CompletionQueue,
            // A program that posts no more is likely to be waiting for these completions.
            Stall::NoWork if self.gauges.awaits_verdict => Limit::PeerCommits,
            Stall::NoWork if is_full(send_queue) => Limit::SendQueue,
            Stall::NoWork => Limit::Program,
        };
        let domains = [
            (Limit::SendQueue, Some(send_queue)),
            (Limit::ReadWindow, read_window),
            (Limit::NetworkWindow, network_window),
            (Limit::TxRing, self.tx_ring),
            (Limit::PeerRing, self.gauges.peer_ring),
            (Limit::CompletionQueue, Some(self.send_cq)),
        ];
        let is_busy = send_queue.used > 0;
        Half { progress: sent, domains: present(domains), waits_for, is_busy, held: 0 }
    }

    pub fn receiving(&self) -> Half {
        let Gauges { received, commit_window, .. } = self.gauges;
        let domains = present([
            (Limit::CommitWindow, commit_window),
            (Limit::CompletionQueue, Some(self.receive_cq)),
        ]);
        let full = domains.iter().find(|(_, gauge)| is_full(*gauge));
        let waits_for = full.map_or(Limit::Sender, |&(limit, _)| limit);
        let held = commit_window.map_or(0, |window| window.used);
        Half { progress: received, domains, waits_for, is_busy: held > 0, held }
    }
}

/// Programs and peers refill a queue in batches, so one that binds is seldom full to the brim.
fn is_full(Gauge { credits, used, .. }: Gauge) -> bool {
    used > 0 && used * 4 >= credits * 3
}

fn present<const N: usize>(domains: [(Limit, Option<Gauge>); N]) -> Vec<(Limit, Gauge)> {
    domains.into_iter().filter_map(|(limit, gauge)| Some((limit, gauge?))).collect()
}
