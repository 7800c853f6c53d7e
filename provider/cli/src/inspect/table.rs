//! The queue pairs of a capture, and which of them are connected.
//!
//! A packet names only its destination. So a table entry is a *lane*: all that one host sends to one
//! queue pair, which is the requests of that queue pair's peer and the peer's answers.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use rfx_wire::{Psn, Qpn};

use super::flow::Flow;
use super::report::{End, Pairing};
use super::stream::Stream;

/// How many lanes between two hosts can await their first answer.
const MAX_CANDIDATES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub qpn: Qpn,
}

impl Key {
    /// The lane that leads back, to `qpn`.
    pub fn back(self, qpn: Qpn) -> Self {
        Self { source: self.destination, destination: self.source, qpn }
    }
}

#[derive(Debug)]
pub struct Lane {
    pub key: Key,
    pub back: Option<(usize, Pairing)>,
    pub flow: Flow,
    pub stream: Option<Stream>,
    pub service: Option<&'static str>,
    /// Of its first frame.
    pub vantage: Option<(u8, u32)>,
    pub source_port: Option<u16>,
}

#[derive(Debug, Default)]
pub struct Table {
    pub lanes: Vec<Lane>,
    index: HashMap<Key, usize>,
    /// The newest lanes between two hosts that have no way back yet.
    candidates: HashMap<(IpAddr, IpAddr), VecDeque<usize>>,
}

impl Table {
    /// About what a lane takes here, beside its own weight, with room for the tables to grow.
    pub const LANE: usize = 2 * size_of::<Lane>() + 512;

    pub fn find(&self, key: Key) -> Option<usize> {
        self.index.get(&key).copied()
    }

    pub fn lane(&mut self, key: Key) -> usize {
        self.find(key).unwrap_or_else(|| self.add(key))
    }

    /// A new lane, in place of any that had the key.
    pub fn add(&mut self, key: Key) -> usize {
        let (index, flow) = (self.lanes.len(), Flow::default());
        self.lanes.push(Lane {
            key,
            back: None,
            flow,
            stream: None,
            service: None,
            vantage: None,
            source_port: None,
        });
        self.index.insert(key, index);
        let candidates = self.candidates.entry((key.source, key.destination)).or_default();
        candidates.truncate(MAX_CANDIDATES - 1);
        candidates.push_front(index);
        index
    }

    /// Joins the lane at `key` with the one that leads back to `qpn`, and returns the first. A lane
    /// that had another partner belongs to an earlier connection.
    pub fn join(&mut self, key: Key, qpn: Qpn, pairing: Pairing) -> usize {
        let [there, back] = [key, key.back(qpn)].map(|key| self.lane(key));
        if self.back(there) == Some(back) {
            return there;
        }
        let [there, back] = [there, back].map(|lane| match self.lanes[lane].back {
            Some(_) => self.add(self.lanes[lane].key),
            None => lane,
        });
        self.pair(there, back, pairing);
        there
    }

    fn pair(&mut self, one: usize, other: usize, pairing: Pairing) {
        self.lanes[one].back = Some((other, pairing));
        self.lanes[other].back = Some((one, pairing));
    }

    pub fn back(&self, lane: usize) -> Option<usize> {
        self.lanes[lane].back.map(|(back, _)| back)
    }

    /// The lane whose requests an answer on `lane` is for. If nothing has said so, it is the oldest
    /// that the PSN fits, and by choice one with the same UDP port, as Linux gives both directions.
    pub fn answered_by(&mut self, lane: usize, psn: Psn) -> Option<usize> {
        let Lane { key, source_port, back: None, .. } = self.lanes[lane] else {
            return self.back(lane);
        };
        let candidates = self.candidates.get(&(key.destination, key.source))?.iter().rev().copied();
        let fits = |other: &Lane| {
            other.back.is_none()
                && other.service != Some("UC")
                && other.flow.could_be_answered_by(psn)
        };
        let fitting = candidates.filter(|&other| fits(&self.lanes[other]));
        let other = fitting.min_by_key(|&other| self.lanes[other].source_port != source_port)?;
        self.pair(lane, other, Pairing::Psn);
        Some(other)
    }

    /// The lane's sender and receiver.
    pub fn ends(&self, lane: usize) -> [End; 2] {
        let Key { source, destination, qpn } = self.lanes[lane].key;
        let sender = self.back(lane).map(|back| self.lanes[back].key.qpn.get());
        [End { address: source, qpn: sender }, End { address: destination, qpn: Some(qpn.get()) }]
    }
}
