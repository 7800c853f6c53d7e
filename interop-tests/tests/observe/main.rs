//! Seeing inside: `rfx stat`, `rfx top`, the flight recorder and `rfx triage`.

mod limits;
mod records;
mod stat;
mod triage;

use std::fs;
use std::path::{Path, PathBuf};

use rfx_interop::{Host, PATIENCE, Run, rfx_binary, scratch_dir};
use rfx_rnic::{
    Access, CompletionQueue, Config, Device, LinkChoice, MemoryRegion, QpOptions, QueuePair,
    Records, Remote, Status, Work,
};
use serde_json::Value;

struct End {
    cq: CompletionQueue,
    qp: QueuePair,
    memory: MemoryRegion,
}

impl End {
    fn new(device: &Device) -> Self {
        Self::with(device, 4096, |_| {})
    }

    fn with(device: &Device, completions: u32, change: impl FnOnce(&mut QpOptions)) -> Self {
        let (domain, cq) =
            (device.protection_domain(), device.completion_queue(completions).unwrap());
        let mut options = QpOptions::new(&cq, &cq);
        change(&mut options);
        let qp = domain.queue_pair(&options).unwrap();
        Self { cq, qp, memory: domain.allocate(1 << 16, Access::all()).unwrap() }
    }

    fn join(&self, other: &Self) {
        self.qp.connect(&other.qp.endpoint()).unwrap();
        other.qp.connect(&self.qp.endpoint()).unwrap();
    }

    /// As [`Self::join`], for ends on these hosts.
    fn join_across(&self, other: &Self, hosts: [&Host; 2]) {
        hosts[0].enter(|| self.qp.connect(&other.qp.endpoint())).unwrap();
        hosts[1].enter(|| other.qp.connect(&self.qp.endpoint())).unwrap();
    }

    fn status(&self) -> Status {
        self.cq.wait(Some(PATIENCE)).unwrap().expect("a completion").status
    }

    fn run(&self, work: Work) -> Status {
        self.qp.post(work).unwrap();
        self.status()
    }

    /// A place that this end refuses to have written.
    fn forbidden(&self) -> Remote {
        Remote { key: !self.memory.remote(0).key, ..self.memory.remote(0) }
    }
}

fn config(records: Records) -> Config {
    let mut config = Config::default();
    (config.link, config.records) = (LinkChoice::Packet, records);
    config
}

/// An empty directory's path. It does not exist yet.
fn fresh(name: &str) -> PathBuf {
    let path = scratch_dir("observe").join(name);
    let _ = fs::remove_dir_all(&path);
    path
}

/// In order of cause.
fn records_in(directory: &Path) -> Vec<Value> {
    let files = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut records: Vec<Value> =
        files.map(|file| fs::read_to_string(file).unwrap().parse().unwrap()).collect();
    records.sort_by_key(|record| record["cause"].to_string());
    records
}

/// What `rfx ARGUMENTS` prints on `host`.
#[track_caller]
fn rfx(host: &Host, arguments: &str) -> String {
    host.command(rfx_binary()).args(arguments.split(' ')).run().stdout
}
