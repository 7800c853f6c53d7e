//! A replicated log whose replica keeps crashing: the C example of that name, in miniature.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};

use rfx_rnic::{CommitMode, Device, QpType, Status, Work};

use super::report::Report;
use super::rig::{self, End};
use super::{PATIENCE, timed_out};
use crate::Failure;

const CRASHES: usize = 20;
/// How many records the sender has on their way at once, and how many share an fsync.
const WINDOW: u64 = 32;
const GROUP: u64 = 4;
/// A record is just its number.
const RECORD: usize = size_of::<u64>();

pub fn show(report: &mut Report) -> Result<(), Failure> {
    report.say(format_args!(
        "A sender WRITEs records, {WINDOW} at a time. A replica appends them to a file and fsyncs it.\n\
         The replica crashes {CRASHES} times: it stops at a random point, and its memory is dropped."
    ))?;

    report.without("the held ACK")?;
    let Audit { succeeded, missing, .. } = run(CommitMode::Off)?;
    report.fault(
        missing > 0,
        format_args!("{succeeded} WRITEs succeeded, and {missing} of them are not in the file."),
    )?;

    report.with("the held ACK")?;
    let Audit { succeeded, missing, found, consecutive } = run(CommitMode::Explicit)?;
    report.say(format_args!(
        "After each crash the sender asks where the file ends, and resends the rest.\n\
         That finds {found} records that were fsynced, but whose ACK the crash prevented."
    ))?;
    report.cure(
        succeeded > 0 && missing == 0 && consecutive,
        format_args!(
            "{succeeded} WRITEs succeeded, and all are in the file, with no gap or duplicate."
        ),
    )
}

struct Audit {
    succeeded: usize,
    /// Records that succeeded, and are not in the file.
    missing: usize,
    /// Records that did not, and are.
    found: usize,
    consecutive: bool,
}

fn run(mode: CommitMode) -> Result<Audit, Failure> {
    let (devices, mut file) = (rig::cable(|_| false)?, nameless_file()?);
    let mut random = fastrand::Rng::with_seed(1);
    let mut succeeded = Vec::new();
    for _ in 0..CRASHES {
        // The sender trusts its completions, and asks the replica about the rest.
        let last = succeeded.last().copied().max(records(&mut file)?.pop()).unwrap_or(0);
        let crash = Crash { groups: random.u64(..WINDOW / GROUP), before_commit: random.bool() };
        succeeded.extend(one_life(&devices, mode, &mut file, last + 1, crash)?);
    }
    let stored = records(&mut file)?;
    let lacking =
        |these: &[u64], those: &[u64]| these.iter().filter(|n| !those.contains(n)).count();
    Ok(Audit {
        succeeded: succeeded.len(),
        missing: lacking(&succeeded, &stored),
        found: lacking(&stored, &succeeded),
        consecutive: stored.iter().copied().eq(1..=stored.len() as u64),
    })
}

struct Crash {
    /// How many groups the replica gets onto its disk first.
    groups: u64,
    /// It falls between the last fsync and that group's commit.
    before_commit: bool,
}

/// Sends a window of records from `first` on, and returns those whose WRITE succeeded.
fn one_life(
    devices: &[Device; 2],
    mode: CommitMode,
    file: &mut File,
    first: u64,
    crash: Crash,
) -> Result<Vec<u64>, Failure> {
    let [sender, replica] = End::pair(devices, QpType::Rc, WINDOW as usize * RECORD)?;
    replica.qp.set_commit_mode(mode)?;
    for slot in 0..WINDOW {
        let (number, to) = (first + slot, replica.memory.remote(slot as usize * RECORD));
        sender.qp.post(Work::write(&number.to_le_bytes(), to).id(number))?;
    }
    let mut succeeded = Vec::new();
    let mut await_successes = |count| {
        for _ in 0..count {
            let completion = sender.completion()?;
            succeeded.extend((completion.status == Status::Success).then_some(completion.id));
        }
        Ok::<_, Failure>(())
    };
    if mode == CommitMode::Off {
        await_successes(WINDOW)?;
    }

    for group in 0..crash.groups {
        let mut newest = None;
        for _ in (0..GROUP).filter(|_| mode == CommitMode::Explicit) {
            let arrival = replica.cq.wait_arrival(Some(PATIENCE));
            newest = Some(arrival.ok_or_else(|| timed_out("a record"))?.into_seq());
        }
        let bytes = GROUP as usize * RECORD;
        file.write_all(&replica.memory.to_vec(group as usize * bytes..)?[..bytes])?;
        file.sync_data()?;
        if let Some(seq) = newest.filter(|_| !crash.before_commit || group + 1 < crash.groups) {
            replica.qp.commit(seq)?;
            await_successes(GROUP)?;
        }
    }
    drop(replica);
    // A success that should not have come would be here.
    while let Some(completion) = sender.cq.poll_one()? {
        succeeded.extend((completion.status == Status::Success).then_some(completion.id));
    }
    Ok(succeeded)
}

fn records(file: &mut File) -> Result<Vec<u64>, Failure> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

fn nameless_file() -> Result<File, Failure> {
    let path = env::temp_dir().join(format!("rfx-demo-{:016x}", fastrand::u64(..)));
    let file = File::create_new(&path).map_err(|error| {
        format!("cannot create {path:?}: {error}; set TMPDIR to a directory that you can write")
    })?;
    fs::remove_file(path)?;
    Ok(file)
}
