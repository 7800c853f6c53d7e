//! Damage that the ICRC cannot see.

use std::sync::Mutex;

use rfx_rnic::{Config, Device, DigestMode, Features, QpType, Records, Status, Work};
use rfx_wire::{Frame, Packet};

use super::report::Report;
use super::rig::End;
use crate::Failure;

const WRITES: usize = 1000;
const LEN: usize = 1000;

pub fn show(report: &mut Report) -> Result<(), Failure> {
    report.say(format!(
        "Each of {WRITES} WRITEs has one bit flipped. This build cannot damage its own memory, so a\n\
         relay flips the bit and makes the ICRC good again. The receiver sees what it would\n\
         if the sender's host had flipped the bit before computing the ICRC."
    ))?;
    report.without("digests")?;
    let Outcomes { succeeded, damaged, .. } = run(DigestMode::Off)?;
    let text = format!("{succeeded} succeeded, and {damaged} left wrong bytes in memory.");
    report.fault(succeeded == WRITES && damaged == WRITES, text)?;

    report.with("digests")?;
    let Outcomes { succeeded, damaged, mismatches } = run(DigestMode::Required)?;
    report.say(format!("The receiver counted {mismatches} digest mismatches."))?;
    let text = format!("{succeeded} succeeded, and {damaged} left wrong bytes in memory.");
    report.cure(succeeded == 0 && damaged == 0 && mismatches == WRITES as u64, text)
}

#[derive(Default)]
struct Outcomes {
    succeeded: usize,
    damaged: usize,
    mismatches: u64,
}

fn run(mode: DigestMode) -> Result<Outcomes, Failure> {
    let mut config = Config::default();
    (config.digest, config.extensions, config.records) = (mode, Features::DIGEST, Records::Off);
    let random = Mutex::new(fastrand::Rng::with_seed(1));
    let devices = Device::pair_through(&config, move |frame, deliver| {
        let bit = random.lock().expect("no holder panics").usize(..8 * LEN);
        deliver(flipped(frame, bit).as_deref().unwrap_or(frame));
    })?;
    let (devices, mut outcomes): ([Device; 2], _) = (devices.into(), Outcomes::default());

    // A mismatch ends its connection, so each WRITE has its own.
    for _ in 0..WRITES {
        let [sender, receiver] = End::pair(&devices, QpType::Rc, LEN)?;
        sender.memory.write(0, &[0x55; LEN])?;
        sender.qp.post(Work::write(sender.memory.slice(..), receiver.memory.remote(0)))?;
        outcomes.succeeded += usize::from(sender.completion()?.status == Status::Success);
        let bytes = receiver.memory.to_vec(..)?;
        outcomes.damaged += usize::from(bytes != [0; LEN] && bytes != [0x55; LEN]);
    }
    outcomes.mismatches = devices[1].counters().get("digest_mismatches").unwrap_or(0);
    Ok(outcomes)
}

/// A sound frame whose payload differs in one bit, if `frame` is one of the WRITEs.
fn flipped(frame: &[u8], bit: usize) -> Option<Vec<u8>> {
    let Frame { envelope, packet } = Frame::parse(frame).ok()?;
    let mut payload = <[u8; LEN]>::try_from(packet.payload).ok()?;
    payload[bit / 8] ^= 1 << (bit % 8);
    let mut damaged = vec![0; frame.len()];
    Frame { envelope, packet: Packet { payload: &payload, ..packet } }.emit(&mut damaged);
    Some(damaged)
}
