//! Incidents. Both ends of a failed connection may leave a record, and the two are one incident.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use super::record::{Connection, Record};

/// How far apart the two ends' records can lie, their clocks' disagreement included.
const SAME_INCIDENT: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Incident<'a> {
    /// The record that says most about the cause.
    pub record: &'a Record,
    /// The other end's.
    pub echo: Option<&'a Record>,
    /// The machine at the other end: a host's name if one is known, or else an address.
    pub peer: Option<String>,
}

impl Incident<'_> {
    /// The one or two machines that took part.
    pub fn machines(&self) -> impl Iterator<Item = &str> {
        let host = self.record.host.as_str();
        [host].into_iter().chain(self.peer.as_deref().filter(move |&peer| peer != host))
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        [self.record].into_iter().chain(self.echo)
    }

    /// Since 1970, in UTC.
    pub fn day(&self) -> u64 {
        self.record.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 86_400
    }
}

/// `records` is in order of time.
pub fn incidents(records: &[Record]) -> Vec<Incident<'_>> {
    let names = names(records);
    let mut incidents: Vec<Incident> = Vec::new();
    let mut awaiting_echo = HashMap::new();
    for record in records {
        let Connection { address, qpn, peer, peer_qpn } = record.connection;
        let other_end = Connection { address: peer, qpn: peer_qpn, peer: address, peer_qpn: qpn };
        let earlier = awaiting_echo.remove(&other_end).map(|at: usize| &mut incidents[at]);
        if let Some(incident) = earlier.filter(|it| record.time <= it.record.time + SAME_INCIDENT) {
            let mut both = [incident.record, record];
            both.sort_by_key(|record| vagueness(&record.cause));
            let [record, echo] = both;
            *incident = Incident { record, echo: Some(echo), peer: Some(echo.host.clone()) };
            continue;
        }
        if address.and(qpn).and(peer).and(peer_qpn).is_some() {
            awaiting_echo.insert(record.connection, incidents.len());
        }
        let peer = peer.map(|peer| match names.get(&peer) {
            Some(&Some(host)) => host.to_owned(),
            _ => peer.to_string(),
        });
        incidents.push(Incident { record, echo: None, peer });
    }
    incidents
}

/// The host behind each address, unless several have had it.
fn names(records: &[Record]) -> HashMap<IpAddr, Option<&str>> {
    let mut names = HashMap::new();
    for Record { host, connection, .. } in records {
        if let Some(address) = connection.address {
            names.entry(address).or_insert(Some(host.as_str())).take_if(|known| known != host);
        }
    }
    names
}

/// An end that only heard of the failure, or heard nothing, knows less than the one that met it.
fn vagueness(cause: &str) -> u8 {
    match cause {
        "digest_mismatch" => 0,
        "retry_exceeded" | "other" => 3,
        _ if cause.starts_with("remote_") => 2,
        _ => 1,
    }
}
