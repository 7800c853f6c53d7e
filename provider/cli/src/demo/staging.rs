//! A record that is read while it is being replaced.

use rfx_rnic::{
    CommitMode, Config, Device, Features, Mtu, QpOptions, QpType, Records, Status, Work,
};

use super::report::Report;
use super::rig::{End, at_random};
use super::{PATIENCE, timed_out};
use crate::Failure;

const ROUNDS: usize = 1000;
const LOSS: f64 = 0.005;
/// Enough requests follow each packet that its loss shows at once.
const DEPTH: usize = 8;

pub fn show(report: &mut Report) -> Result<(), Failure> {
    report.say(format!(
        "A writer replaces a record {ROUNDS} times, while its owner and a remote reader read it.\n\
         The link loses {}% of the frames. Writer and reader send only standard packets.",
        LOSS * 100.0
    ))?;
    let records = [(304, Mtu::B256), (64 << 10, Mtu::B4096)];
    for staged in [false, true] {
        if staged { report.with("staging") } else { report.without("staging") }?;
        let mut torn = 0;
        for (len, mtu) in records {
            let [local, remote] = run(len, mtu, staged)?;
            report.say(format!("{len:>5}-byte records: {local} locally, {remote} remotely"))?;
            torn += local.torn + remote.torn;
        }
        if staged {
            report.cure(torn == 0, "Every read saw one WRITE, whole.")?;
        } else {
            report.fault(torn > 0, "Readers saw records that nobody wrote: part old, part new.")?;
        }
    }
    Ok(())
}

#[derive(Default)]
struct ReadCounts {
    reads: usize,
    torn: usize,
}

impl ReadCounts {
    /// A whole record is one byte, repeated.
    fn note(&mut self, record: &[u8]) {
        self.reads += 1;
        self.torn += usize::from(record[1..] != record[..record.len() - 1]);
    }
}

impl std::fmt::Display for ReadCounts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {} reads torn", self.torn, self.reads)
    }
}

/// Returns what the local and the remote reader saw.
fn run(len: usize, mtu: Mtu, staged: bool) -> Result<[ReadCounts; 2], Failure> {
    let mut config = Config::default();
    (config.extensions, config.records) = (Features::empty(), Records::Off);
    let loses = std::sync::Mutex::new(at_random(LOSS));
    let (clients, server) = Device::pair_through(&config, move |frame, deliver| {
        if !loses.lock().expect("no holder panics")(frame) {
            deliver(frame);
        }
    })?;
    let end = |device| End::new(device, QpType::Rc, DEPTH * len);
    let (writer, reader, owner) = (end(&clients)?, end(&clients)?, end(&server)?);
    let served = owner.domain.queue_pair(&QpOptions::new(&owner.cq, &owner.cq))?;
    owner.qp.set_commit_mode(CommitMode::Explicit)?;
    if staged {
        owner.memory.stage()?;
    }
    for (one, other) in [(&owner.qp, &writer.qp), (&served, &reader.qp)] {
        for (qp, mut peer) in [(one, other.endpoint()), (other, one.endpoint())] {
            peer.mtu = mtu;
            qp.connect(&peer)?;
        }
    }

    let (record, slot) =
        (owner.memory.remote(0), |id: u64| id as usize * len..(id as usize + 1) * len);
    let write = |id| writer.qp.post(Work::write(writer.memory.slice(slot(id)), record).id(id));
    let read = |id| reader.qp.post(Work::read(reader.memory.slice(slot(id)), record).id(id));
    for id in 0..DEPTH as u64 {
        writer.memory.write(slot(id).start, &vec![id as u8; len])?;
        write(id)?;
        read(id)?;
    }
    let [mut local, mut remote] = <[ReadCounts; 2]>::default();
    while local.reads < ROUNDS {
        owner.cq.wait_arrival(Some(PATIENCE)).ok_or_else(|| timed_out("a WRITE"))?.commit()?;
        local.note(&owner.memory.to_vec(..len)?);
        write(succeeded(writer.completion()?)?)?;
        if let Some(done) = reader.cq.poll_one()? {
            remote.note(&reader.memory.to_vec(slot(succeeded(done)?))?);
            read(done.id)?;
        }
    }
    Ok([local, remote])
}

fn succeeded(done: rfx_rnic::Completion) -> Result<u64, Failure> {
    match done.status {
        Status::Success => Ok(done.id),
        status => {
            Err(format!("a request failed with {status:?}; is this machine overloaded?").into())
        }
    }
}
