//! A viewer's question and a device's answer. docs/stat.md says what each field means.
//!
//! The two ends may be of different releases, so each ignores and does without fields as it must.

#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub milliseconds: u32,
}

impl Request {
    pub const LONGEST: u32 = 60_000;
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub program: String,
    pub interface: String,
    pub link: String,
    pub slot: u8,
    pub seconds: f64,
    pub queue_pairs: usize,
    pub failed_queue_pairs: usize,
    pub sent: Rate,
    pub received: Rate,
    pub held_messages: u64,
    pub oldest_held_seconds: Option<f64>,
    pub commit_latency: Option<Latency>,
    pub counters: BTreeMap<String, Count>,
    pub flows: Vec<Flow>,
    pub groups: Vec<Group>,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Rate {
    pub bytes_per_second: f64,
    pub messages_per_second: f64,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Count {
    pub total: u64,
    pub per_second: f64,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    pub commits: u64,
    pub p50_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flow {
    pub qpn: u32,
    pub direction: String,
    pub peer: Option<IpAddr>,
    pub peer_qpn: Option<u32>,
    #[serde(flatten)]
    pub rate: Rate,
    pub limit: String,
    pub limit_share: f64,
    pub domains: Vec<Domain>,
}

/// All the flows that have one direction and one limit.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    pub direction: String,
    pub limit: String,
    pub flows: usize,
    pub peers: usize,
    #[serde(flatten)]
    pub rate: Rate,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Domain {
    pub name: String,
    pub credits: f64,
    pub in_use: f64,
    pub bytes_per_credit: Option<f64>,
    pub latency_seconds: Option<f64>,
    pub bound_bytes_per_second: Option<f64>,
}
