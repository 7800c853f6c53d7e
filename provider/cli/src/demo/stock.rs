//! What a peer without extensions is sent, and what a sender can insist on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rfx_rnic::{Completion, Config, Device, Features, QpType, Reason, Status, Work};
use rfx_wire::{Frame, Hello};

use super::report::Report;
use super::rig::End;
use crate::Failure;

#[derive(Default)]
struct PacketCounts {
    hellos: AtomicU32,
    standard: AtomicU32,
    vendors: AtomicU32,
}

pub fn show(report: &mut Report) -> Result<(), Failure> {
    report.say(
        "A WRITE goes to a peer that never commits. The peer is rfx with its extensions off,\n\
         standing in for a stock device: like Linux, it returns the hello as unsupported.",
    )?;
    report.without("a required commit")?;
    let (done, vendors) = write(report, Features::empty(), false)?;
    let succeeded = done.status == Status::Success && vendors == 0;
    report.fault(succeeded, "Success, which here means only \"placed\"")?;

    report.with("a required commit")?;
    let (done, vendors) = write(report, Features::empty(), true)?;
    let refused = done.reason == Some(Reason::NoReflection) && vendors == 0;
    report.cure(refused, format_args!("{:?}: {}", done.status, Reason::NoReflection))?;

    report.with("extensions at the peer too")?;
    let (done, vendors) = write(report, Features::default(), true)?;
    let refused = done.reason == Some(Reason::NotHeld) && vendors > 0;
    report.cure(refused, format_args!("{:?}: {}", done.status, Reason::NotHeld))
}

/// Also returns how many frames had a vendor's opcode.
fn write(
    report: &mut Report,
    peers: Features,
    require: bool,
) -> Result<(Completion, u32), Failure> {
    let [mut ours, mut theirs] = [Config::default(), Config::default()];
    (ours.commit.require_commit, theirs.extensions) = (require, peers);
    let counts = Arc::new(PacketCounts::default());
    let tap = counts.clone();
    let devices = Device::unlike_pair_through([&ours, &theirs], move |frame, deliver| {
        if let Ok(Frame { packet, .. }) = Frame::parse(frame) {
            let bth = packet.headers.bth;
            let count = match Hello::from_packet(&packet) {
                Some(_) => &tap.hellos,
                None if bth.opcode.0 < 0xc0 && bth.marks.is_empty() => &tap.standard,
                None => &tap.vendors,
            };
            count.fetch_add(1, Relaxed);
        }
        deliver(frame);
    })?;
    let [sender, receiver] = End::pair(&devices.into(), QpType::Rc, 64)?;
    sender.qp.post(Work::write(sender.memory.slice(..), receiver.memory.remote(0)))?;
    let done = sender.completion()?;

    let [hellos, standard, vendors] =
        [&counts.hellos, &counts.standard, &counts.vendors].map(|count| count.load(Relaxed));
    report.say(format_args!(
        "On the wire: {hellos} hellos, {standard} standard packets, {vendors} with a vendor's opcode"
    ))?;
    Ok((done, vendors))
}
