//! Holding back a disconnect for the peer's last ACKs, without upsetting the order of events.
//!
//! A DREQ takes another link than data does, and can overtake those ACKs. Work that has succeeded
//! would then be flushed. What the same host does next waits behind the disconnect.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use rfx_transport::Time;
use rfx_wire::Qpn;

use super::{CmEnv, Event, Key};

/// How long the ACKs get to arrive, and how often they are looked for.
const STRAGGLERS: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct HeldBack {
    by_host: BTreeMap<IpAddr, VecDeque<Held>>,
    pub next_look: Option<Time>,
}

#[derive(Debug)]
struct Held {
    key: Key,
    event: Event,
    /// The queue pair whose ACKs it waits for, and until when.
    awaits: Option<(Qpn, Time)>,
}

impl CmEnv<'_> {
    /// Tells ID `key` of something that host `peer` has done.
    pub(super) fn tell_in_order(&mut self, peer: IpAddr, key: Key, event: Event) {
        let qpn = self.record(key).qpn;
        let must_wait = event == Event::Disconnected && self.has_open_outcomes(qpn);
        let held_back = &mut self.ids.held_back;
        if !must_wait && !held_back.by_host.contains_key(&peer) {
            return self.tell(key, event);
        }
        let awaits = must_wait.then_some((qpn, self.now + STRAGGLERS));
        held_back.by_host.entry(peer).or_default().push_back(Held { key, event, awaits });
        held_back.next_look.get_or_insert(self.now + LOOK_EVERY);
    }

    /// Tells of the events that need not wait beyond `until`.
    pub(super) fn release_held_back(&mut self, until: Time) {
        let mut by_host = std::mem::take(&mut self.ids.held_back.by_host);
        for queue in by_host.values_mut() {
            while let Some(Held { key, event, .. }) = queue.pop_front_if(|held| {
                held.awaits.is_none_or(|(qpn, end)| end <= until || !self.has_open_outcomes(qpn))
            }) {
                if self.ids.records.contains_key(&key) {
                    self.tell(key, event);
                }
            }
        }
        by_host.retain(|_, queue| !queue.is_empty());
        let next_look = (!by_host.is_empty()).then_some(self.now + LOOK_EVERY);
        self.ids.held_back = HeldBack { by_host, next_look };
    }

    fn has_open_outcomes(&self, qpn: Qpn) -> bool {
        self.is_true_of(qpn, |qp| qp.transport.has_open_outcomes())
    }
}
