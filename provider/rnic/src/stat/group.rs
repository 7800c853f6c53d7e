//! Sums up any number of flows in a few lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Flow, Group, Rate};

/// The groups of `flows`, the largest first.
pub(super) fn sum_up<'a>(flows: impl Iterator<Item = &'a Flow>) -> Vec<Group> {
    let mut alike = BTreeMap::<_, Vec<&Flow>>::new();
    flows.for_each(|flow| alike.entry((&flow.direction, &flow.limit)).or_default().push(flow));
    let groups = alike.into_iter().map(|((direction, limit), flows)| Group {
        direction: direction.clone(),
        limit: limit.clone(),
        flows: flows.len(),
        peers: flows.iter().filter_map(|flow| flow.peer).collect::<BTreeSet<_>>().len(),
        rate: Rate {
            bytes_per_second: flows.iter().map(|flow| flow.rate.bytes_per_second).sum(),
            messages_per_second: flows.iter().map(|flow| flow.rate.messages_per_second).sum(),
        },
    });
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| Reverse(group.flows));
    groups
}
