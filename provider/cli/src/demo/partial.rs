//! One lost packet in a large UC transfer.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rfx_rnic::{Access, MemoryRegion, QpType, Work};

use super::report::Report;
use super::rig::{self, End};
use crate::Failure;

const MIB: usize = 1 << 20;
const LEN: usize = 256 * MIB;
const CHUNK: usize = 64 << 10;
/// The cable's path MTU.
const PACKET: usize = 4096;
/// Which of the packets is lost, from 0.
const LOST: usize = 1000;
const QUIET: Duration = Duration::from_millis(100);

pub fn show(report: &mut Report) -> Result<(), Failure> {
    let packets = Arc::new(AtomicUsize::new(0));
    let seen = packets.clone();
    let devices =
        rig::cable(move |frame| frame.len() > PACKET && seen.fetch_add(1, Relaxed) == LOST)?;
    let [sender, receiver] = End::pair(&devices, QpType::Uc, 1)?;
    let source = sender.domain.allocate(LEN, Access::empty())?;
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::BIND;
    let inbox = receiver.domain.allocate(LEN, access)?;
    report.say(format_args!(
        "{} MiB cross an unreliable connection (UC) in {} packets. The cable loses one.",
        LEN / MIB,
        LEN / PACKET
    ))?;

    // The cable keeps order, so when a SEND behind the work arrives, so has all that will.
    let send = |work: Work| {
        sender.qp.post(work.signaled(false))?;
        receiver.qp.post_receive(0, [])?;
        sender.qp.post(Work::send(&[]))?;
        let status = sender.completion()?.status;
        receiver.completion().map(|_| status)
    };

    report.without("partial completion")?;
    fill(&source, 1)?;
    let status = send(Work::write(source.slice(..), inbox.remote(0)))?;
    report.say(format_args!("The sender sees {status:?}, and the receiver is told nothing."))?;
    let lost = damaged(&source, &inbox)?.len() * CHUNK;
    let fault = format!("{} MiB never arrive, and nobody knows which.", lost / MIB);
    report.fault(lost > LEN / 2, fault)?;

    report.with("partial completion")?;
    fill(&source, 2)?;
    packets.store(0, Relaxed);
    let transfer = receiver.qp.expect_transfer(inbox.slice(..), CHUNK as u32)?;
    let lacking = |bitmap: &[u8]| {
        Work::write_chunks(source.slice(..), transfer.remote(), CHUNK as u32, bitmap)
    };
    send(lacking(&[])?)?;
    let arrived = transfer.wait(QUIET);
    let (missing, differing) = (Vec::from_iter(arrived.missing()), damaged(&source, &inbox)?);
    let total = arrived.total();
    report.say(format_args!("Of {total} chunks, the receiver's bitmap lacks {missing:?}."))?;
    report
        .say(format_args!("Compared byte for byte, the chunks that differ are {differing:?}."))?;

    let before = packets.load(Relaxed);
    send(lacking(arrived.bitmap())?)?;
    let resent = (packets.load(Relaxed) - before) * PACKET;
    let whole = transfer.wait(QUIET).is_complete() && damaged(&source, &inbox)?.is_empty();
    let cure = format!("The sender resends {} KiB, and every byte is right.", resent >> 10);
    report.cure(missing == differing && resent == CHUNK && whole, cure)
}

/// Gives each chunk bytes of its own, which differ from one `round` to the next.
fn fill(region: &MemoryRegion, round: u32) -> Result<(), Failure> {
    for i in 0..LEN / CHUNK {
        let word = (round << 24 | i as u32).to_le_bytes();
        region.write(i * CHUNK, &word.repeat(CHUNK / word.len()))?;
    }
    Ok(())
}

/// The numbers of the chunks that differ.
fn damaged(source: &MemoryRegion, inbox: &MemoryRegion) -> Result<Vec<usize>, Failure> {
    let (mut sent, mut placed, mut differing) = (vec![0; CHUNK], vec![0; CHUNK], Vec::new());
    for i in 0..LEN / CHUNK {
        source.read(i * CHUNK, &mut sent)?;
        inbox.read(i * CHUNK, &mut placed)?;
        differing.extend((sent != placed).then_some(i));
    }
    Ok(differing)
}
