//! The recipe in docs/commit.md for finding out how messages with an unknown outcome ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_rnic::{CommitMode, Config, Device, Status, Work};

use crate::Side;

const RECORDS: u8 = 12;

fn is_acceptable(number: u8) -> bool {
    number % 3 != 1
}

/// What the receiver keeps from one connection to the next.
#[derive(Default)]
struct Store {
    /// The records that it has applied, in order.
    applied: Vec<u8>,
    /// The number of each message that it has decided, and whether it accepted it.
    verdicts: BTreeMap<u8, bool>,
}

impl Store {
    /// A message that comes again gets its first verdict, and is not applied again.
    fn decide(&mut self, number: u8) -> bool {
        *self.verdicts.entry(number).or_insert_with(|| {
            self.applied.extend(is_acceptable(number).then_some(number));
            is_acceptable(number)
        })
    }
}

/// Sends `unknown` over a new connection, whose link is cut after so many verdicts. Returns those
/// that ended, each with whether it was stored.
fn attempt(store: &mut Store, unknown: &BTreeSet<u8>, cut_after: usize) -> Vec<(u8, bool)> {
    let is_cut = Arc::new(AtomicBool::new(false));
    let link = is_cut.clone();
    let (left, right) = Device::pair_through(&Config::default(), move |frame, deliver| {
        if !link.load(Relaxed) {
            deliver(frame);
        }
    })
    .unwrap();
    let (a, b) = Side::connect(&left, &right, CommitMode::Explicit);
    for side in [&a, &b] {
        side.qp.change_commit_settings(|it| it.lone_rejects = true).unwrap();
    }
    for &number in unknown {
        let to = b.memory.remote(number.into());
        a.qp.post(Work::write(&[number], to).id(number.into())).unwrap();
    }
    let arrivals: Vec<_> = unknown.iter().map(|_| b.arrival()).collect();
    let mut completions = Vec::new();
    for (index, arrival) in arrivals.into_iter().enumerate() {
        is_cut.store(index >= cut_after, Relaxed);
        let accepted = store.decide(arrival.to_vec().unwrap()[0]);
        if accepted { arrival.commit() } else { arrival.reject(1) }.unwrap();
        completions.extend((index < cut_after).then(|| a.completion()));
    }
    completions.extend((cut_after..unknown.len()).map(|_| a.completion()));
    let ended = completions.iter().filter_map(|done| match done.status {
        Status::Success => Some((done.id as u8, true)),
        Status::RemoteOperation => Some((done.id as u8, false)),
        _ => None,
    });
    ended.collect()
}

#[test]
fn resending_what_is_unknown_tells_rejected_records_from_stored_ones() {
    let (mut store, mut stored) = (Store::default(), Vec::new());
    let mut unknown: BTreeSet<_> = (0..RECORDS).collect();
    for (cut_after, left_unknown) in [(3, 9), (2, 7), (usize::MAX, 0)] {
        for (number, is_stored) in attempt(&mut store, &unknown, cut_after) {
            unknown.remove(&number);
            stored.extend(is_stored.then_some(number));
        }
        assert_eq!(unknown.len(), left_unknown);
    }
    let acceptable: Vec<_> = (0..RECORDS).filter(|&number| is_acceptable(number)).collect();
    assert_eq!((&stored, &store.applied), (&acceptable, &acceptable));
}
