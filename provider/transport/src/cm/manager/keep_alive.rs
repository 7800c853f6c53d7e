//! Ending the connections of an rfx peer that is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rfx_wire::{KeepAlive, KeepAliveKind};

use super::Manager;
use crate::Time;
use crate::cm::watch::{Finding, Watch};
use crate::cm::{Host, Route};

/// A process is known by its address and its presence port.
#[derive(Debug, Default)]
pub(super) struct Watches {
    by_process: BTreeMap<SocketAddr, Watch>,
    timers: BTreeSet<(Time, SocketAddr)>,
}

impl Watches {
    pub fn deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn add(&mut self, now: Time, process: SocketAddr, id: u32) {
        self.by_process.entry(process).or_insert_with(|| Watch::new(now));
        self.with(process, |watch| watch.connections.insert(id));
    }

    pub fn remove(&mut self, process: SocketAddr, id: u32) {
        self.with(process, |watch| watch.connections.remove(&id));
    }

    fn has_host(&self, host: IpAddr) -> bool {
        let [first, last] = [0, u16::MAX].map(|port| SocketAddr::new(host, port));
        self.by_process.range(first..=last).next().is_some()
    }

    fn with<T>(&mut self, process: SocketAddr, change: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        let watch = self.by_process.get_mut(&process)?;
        self.timers.remove(&(watch.due, process));
        let result = change(watch);
        if watch.connections.is_empty() {
            self.by_process.remove(&process);
        } else {
            self.timers.insert((watch.due, process));
        }
        Some(result)
    }
}

impl<V: Copy> Manager<V> {
    /// Takes a keep-alive. One about an unknown connection is answered only if the firewall has
    /// admitted it, or we have other connections with its host.
    pub fn receive_keep_alive(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        from: Route<V>,
        keep_alive: KeepAlive,
        is_admitted: bool,
    ) {
        let KeepAlive { kind, from: sender, to: id } = keep_alive;
        let known = self.entries.get(&id).filter(|it| it.exchange.is_with(from.peer, sender));
        let is_admitted = is_admitted || self.watches.has_host(from.peer);
        let watched = known.and_then(|entry| entry.exchange.watched());
        match kind {
            KeepAliveKind::Ask => {
                let answer = match known {
                    Some(entry) if entry.exchange.is_wanted() => KeepAliveKind::Connected,
                    Some(_) => KeepAliveKind::NotConnected,
                    None if is_admitted && host.answers_for(id) => KeepAliveKind::NotConnected,
                    None => return,
                };
                host.send_keep_alive(&from, keep_alive.answer(answer));
            }
            KeepAliveKind::Connected => {
                watched.and_then(|process| self.watches.with(process, |it| it.on_answer(now)));
            }
            KeepAliveKind::NotConnected if known.is_some() => {
                let _ = self.with(now, id, |exchange| exchange.on_peer_gone(now, host));
                // Its successor may be answering for a process, whose other connections are over too.
                watched.inspect(|&process| self.ask_about_next(host, process));
            }
            KeepAliveKind::NotConnected => {}
        }
    }

    pub(super) fn run_watches(&mut self, now: Time, host: &mut impl Host<V>) {
        while let Some(&(_, process)) = self.watches.timers.first().filter(|(at, _)| *at <= now) {
            let connections = &self.watches.by_process[&process].connections;
            let any = &self.entries[connections.first().expect("a watch has a connection")];
            let presence = || host.presence(process, any.exchange.remote_id);
            let finding = self.watches.with(process, |watch| watch.on_due(now, presence));
            if finding != Some(Finding::MayBeThere) {
                for id in self.watches.by_process[&process].connections.clone() {
                    let _ = self.with(now, id, |exchange| match finding {
                        Some(Finding::Stopped) => exchange.on_peer_stopped(now),
                        _ => exchange.on_peer_gone(now, host),
                    });
                }
            }
            self.ask_about_next(host, process);
        }
    }

    fn ask_about_next(&mut self, host: &mut impl Host<V>, process: SocketAddr) {
        if let Some(id) = self.watches.with(process, Watch::next_connection).flatten() {
            self.entries[&id].exchange.send_keep_alive(host, KeepAliveKind::Ask);
        }
    }
}
