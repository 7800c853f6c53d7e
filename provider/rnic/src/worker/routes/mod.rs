//! A worker's paths to rfx peers, each with the way that its frames take.

mod framing;
mod offload;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::{discriminant, replace};
use std::sync::Arc;

use rfx_transport::{Path, PathId, Paths, QueuePair as Transport, Time};
use rfx_wire::Qpn;
use rfx_wire::delivery::End;

pub(super) use self::framing::Framing;
pub(super) use self::offload::OffloadUse;
use super::QpKey;
use super::qp::QpData;
use crate::network::{AddressVector, NextHop};
use crate::sys;

/// What a worker keeps beside a path.
#[derive(Clone)]
pub(crate) struct Route {
    /// That of the path's first queue pair. Later ones differ at most in their flow label.
    pub av: AddressVector,
    pub next_hop: Option<Arc<NextHop>>,
    /// It is made anew whenever `av` may have changed. There is none while frames are offloaded.
    pub(super) framing: Option<Framing>,
    pub(super) offload: OffloadUse,
    /// The last turn ended because the link had no room.
    pub link_was_full: bool,
    /// When the scheduler calls, or [`Time::NEVER`]. It may be early.
    pub(super) timer: Time,
    /// Whether it is among the [`Routes::due`], and on the scheduler's ready list.
    pub(super) is_due: bool,
    pub(super) is_ready: bool,
    /// When the path is next counted for [its credit](super::PeerCredits).
    pub(super) recount_at: Time,
}

impl Route {
    /// Whether the path's timer has to be moved forward, and to when.
    #[inline(always)]
    pub(super) fn sooner_deadline(&self, path: &Path) -> Option<Time> {
        path.deadline_before(self.timer)
    }
}

/// The paths that are to have a turn before the worker is unlocked, or its batch ends.
#[derive(Default)]
pub(super) struct Due(Vec<PathId>);

impl Due {
    #[inline(always)]
    pub fn add(&mut self, id: PathId, route: &mut Route) {
        if !replace(&mut route.is_due, true) {
            self.0.push(id);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<PathId> {
        self.0.pop()
    }
}

/// What has to fail once the path that is at work is done. Failing sends packets, so it has to wait.
#[derive(Default)]
pub(super) struct Panics {
    /// The queue pairs that have panicked under the path.
    pub qps: Vec<QpKey>,
    /// The path that is at work, which stays here if it panics itself.
    pub path: Option<PathId>,
}

pub(crate) struct Routes {
    pub paths: Paths,
    /// By the index of a path. One that has been freed leaves `None`.
    pub(super) routes: Vec<Option<Route>>,
    pub(super) due: Due,
    pub(super) panics: Panics,
    /// The number to which peers address their frames.
    pub(super) qpn: Qpn,
    offload_port: u16,
    /// It makes this worker's ends differ from those of any other, and of an earlier process.
    incarnation: [u32; 2],
}

impl Routes {
    pub fn new(qpn: Qpn, offload_port: u16) -> Self {
        let (paths, routes, due, panics) = Default::default();
        Self {
            paths,
            routes,
            due,
            panics,
            qpn,
            offload_port,
            incarnation: [sys::random(), sys::random()],
        }
    }

    /// Our end for a queue pair with this address. Those that must not share frames get different
    /// ones. There is none on this host, where nothing is lost and frames cost little.
    pub fn end(&self, av: &AddressVector) -> Option<End> {
        let (envelope, mut hasher) = (&av.envelope, DefaultHasher::new());
        let addresses =
            (discriminant(&envelope.ip), envelope.ip.source(), envelope.ip.destination());
        let marks = (envelope.traffic_class, envelope.vlan, envelope.hop_limit);
        (self.incarnation, addresses, marks).hash(&mut hasher);
        let id = (hasher.finish() as u32).max(1);
        (!av.is_loopback).then_some(End { qpn: self.qpn, id, offload_port: self.offload_port })
    }

    #[inline]
    pub fn get(&self, id: PathId) -> Option<&Route> {
        self.routes.get(id.index())?.as_ref()
    }

    /// All routes, for the caller to change their addresses. Their frames' headers are made afresh.
    pub fn readdress(&mut self) -> impl Iterator<Item = &mut Route> {
        self.routes.iter_mut().flatten().for_each(|route| route.framing = None);
        self.routes.iter_mut().flatten()
    }

    /// Moves a queue pair onto or off a path, if its connection has changed.
    #[inline]
    pub(super) fn update(&mut self, transport: &mut Transport, qp: &QpData) {
        if transport.has_path_news() {
            self.follow(transport, qp);
        }
    }

    #[cold]
    fn follow(&mut self, transport: &mut Transport, qp: &QpData) {
        let before = transport.path();
        self.paths.update(transport);
        self.drop_if_freed(before);
        let (Some(id), Some(av)) = (transport.path(), qp.av) else { return };
        if self.routes.len() <= id.index() {
            self.routes.resize(id.index() + 1, None);
        }
        // With one queue pair, the path may be a new one that has taken a freed one's place.
        if self.get(id).is_none() || self.paths[id].state().queue_pairs == 1 {
            let (next_hop, old) = (qp.next_hop.clone(), self.routes[id.index()].take());
            self.routes[id.index()] = Some(match old {
                Some(old) => {
                    Route { av, next_hop, framing: None, offload: OffloadUse::default(), ..old }
                }
                None => Route {
                    av,
                    next_hop,
                    framing: None,
                    offload: OffloadUse::default(),
                    link_was_full: false,
                    timer: Time::NEVER,
                    is_due: false,
                    is_ready: false,
                    recount_at: Time(0),
                },
            });
        }
        // A queue pair that is parting may have made a report due.
        self.mark_due(id);
    }

    /// Takes a queue pair off its path.
    pub(super) fn remove(&mut self, transport: &mut Transport) {
        let before = transport.path();
        self.paths.remove(transport);
        self.drop_if_freed(before);
    }

    fn drop_if_freed(&mut self, id: Option<PathId>) {
        let freed = id.filter(|&id| self.paths.get(id).is_none());
        if let Some(route) = freed.and_then(|id| self.routes.get_mut(id.index())) {
            *route = None;
        }
    }

    /// Queues a queue pair on its path for what it has to send there. Returns whether it has any.
    #[inline(always)]
    pub(super) fn schedule(&mut self, now: Time, transport: &mut Transport) -> bool {
        let Some(id) = self.paths.schedule(now, transport) else { return false };
        self.mark_due(id);
        true
    }

    #[inline(always)]
    pub(super) fn mark_due(&mut self, id: PathId) {
        if let Some(Some(route)) = self.routes.get_mut(id.index()) {
            self.due.add(id, route);
        }
    }
}
