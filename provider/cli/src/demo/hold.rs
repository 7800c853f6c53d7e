//! A long hold over a link that fails at the worst moments, with and without reflection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rfx_rnic::{CommitMode, Config, Device, Features, QpType, Status, Work};

use super::report::Report;
use super::rig::End;
use super::{PATIENCE, timed_out};
use crate::Failure;

const HOLD: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(1);
const OUTAGE: Duration = Duration::from_millis(400);

struct Outcome {
    status: Status,
    resent: u64,
    /// What the sender knew in the middle of the hold.
    known_placed: bool,
}

pub fn show(report: &mut Report) -> Result<(), Failure> {
    report.say(format_args!(
        "The receiver takes {HOLD:?} to commit a WRITE, and says \"wait\" only every {KEEP_ALIVE:?},\n\
         which is longer than the sender's timeout. The link is down for {OUTAGE:?} as it commits.\n\
         Both runs go at once."
    ))?;
    let control = thread::spawn(|| hold(Features::empty()));
    let with = hold(Features::REFLECTION)?;
    let without = control.join().expect("the control does not panic")?;

    report.without("reflection")?;
    let Outcome { status, resent, .. } = without;
    report.fault(resent > 0, format_args!("{status:?}, after {resent} packets were sent again"))?;
    report.with("reflection")?;
    let Outcome { status, resent, known_placed } = with;
    report.cure(known_placed, "The sender knew that the WRITE was placed and not yet committed")?;
    let clean = (status, resent) == (Status::Success, 0);
    report.cure(clean, format_args!("{status:?}, and {resent} packets were sent again"))
}

fn hold(extensions: Features) -> Result<Outcome, Failure> {
    let mut config = Config::default();
    config.extensions = extensions;
    config.commit.mode = CommitMode::Explicit;
    config.commit.keep_alive = Some(KEEP_ALIVE);
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let devices = Device::pair_through(&config, move |frame, deliver| {
        if !is_down.load(Relaxed) {
            deliver(frame);
        }
    })?
    .into();
    let [sender, receiver] = End::pair(&devices, QpType::Rc, 1 << 16)?;

    sender.qp.post(Work::write(sender.memory.slice(..), receiver.memory.remote(0)))?;
    let arrival = receiver.cq.wait_arrival(Some(PATIENCE)).ok_or_else(|| timed_out("the WRITE"))?;
    thread::sleep(HOLD);
    let known_placed = sender.qp.awaiting_verdict() == 1;
    down.store(true, Relaxed);
    arrival.commit()?;
    thread::sleep(OUTAGE);
    down.store(false, Relaxed);

    let status = sender.completion()?.status;
    let resent = devices[0].counters().get("retransmitted_packets").unwrap_or_default();
    Ok(Outcome { status, resent, known_placed })
}
