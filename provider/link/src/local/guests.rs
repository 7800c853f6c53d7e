//! What may pass on a channel to a process that we do not trust.
//!
//! Such a process could forge any frame, and must not read those of others. So only the frames pass
//! of queue pairs that our program has connected to its own. Nothing does for QP1, datagrams or groups.

use std::collections::BTreeSet;
use std::sync::Arc;

use rfx_wire::delivery::{self, OffloadSignal};
use rfx_wire::{FrameView, Hello, PacketView};

use crate::sync::Mutex;
use crate::{MANAGEMENT_QP, Origin};

#[derive(Debug, Default)]
pub struct Guests(Mutex<Pairs>);

/// Each number goes with the serial number of its admission, since it can be in several.
#[derive(Debug, Default)]
struct Pairs {
    ours: BTreeSet<(u32, u64)>,
    theirs: BTreeSet<(u32, u64)>,
    admissions: u64,
}

/// Lets the frames of one connection pass until it is dropped.
#[derive(Debug)]
pub struct Admission {
    guests: Arc<Guests>,
    ours: u32,
    theirs: u32,
    serial: u64,
    origin: Origin,
}

impl Guests {
    pub fn admit(self: &Arc<Self>, ours: u32, theirs: u32) -> Admission {
        let mut pairs = self.0.lock();
        pairs.admissions += 1;
        let serial = pairs.admissions;
        pairs.ours.insert((ours, serial));
        pairs.theirs.insert((theirs, serial));
        Admission { guests: self.clone(), ours, theirs, serial, origin: Origin::here() }
    }

    pub fn may_send_to(&self, qpn: u32) -> bool {
        has(&self.0.lock().theirs, qpn)
    }

    pub fn may_deliver(&self, frame: &[u8]) -> bool {
        addressee(frame).is_some_and(|qpn| has(&self.0.lock().ours, qpn))
    }
}

/// The one queue pair that the device would give a frame to. A path's frames can be for any.
fn addressee(frame: &[u8]) -> Option<u32> {
    let view = FrameView::check_envelope(frame).ok()?;
    let opcode = view.opcode();
    if view.is_multicast() || delivery::is_frame(opcode) || OffloadSignal::of(opcode).is_some() {
        return None;
    }
    let packet = PacketView::parse(view.packet()).ok()?;
    match packet.dest_qp().get() {
        MANAGEMENT_QP => Hello::from_packet(&packet.packet()).map(|hello| hello.addressee().get()),
        qpn => Some(qpn),
    }
}

fn has(set: &BTreeSet<(u32, u64)>, qpn: u32) -> bool {
    set.range((qpn, 0)..=(qpn, u64::MAX)).next().is_some()
}

impl Drop for Admission {
    fn drop(&mut self) {
        // A forked child drops its copy, and the fork may have caught the lock held.
        if self.origin.is_inherited() {
            return;
        }
        let mut pairs = self.guests.0.lock();
        pairs.ours.remove(&(self.ours, self.serial));
        pairs.theirs.remove(&(self.theirs, self.serial));
    }
}
