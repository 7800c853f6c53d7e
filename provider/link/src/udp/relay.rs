//! Passing frames on to the process that they are for.
//!
//! The kernel cannot tell which process a connection request is for, and its [steering](super::steering)
//! is briefly wrong when a process has left. Whoever gets such a frame hands it on over the local link.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rfx_wire::FrameView;

use super::steering;
use crate::local::{self, LocalLink};
use crate::{MANAGEMENT_QP, MULTICAST_QP, Slot};

/// Asking who has a slot takes system calls, so the answer is believed this long.
const ANSWER_LASTS: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressee {
    /// This device. It also takes, and counts, the frames that are for nobody.
    This,
    /// Another device that shares the port.
    Member,
    /// A device with AF_XDP or the packet link, which has seen the frame for itself.
    OtherLink,
}

pub struct Relay {
    slot: Arc<Slot>,
    local: Arc<LocalLink>,
    /// Who has each slot, and until when that is believed.
    known: [Option<(Addressee, Instant)>; Slot::COUNT as usize],
}

impl Relay {
    pub fn new(slot: Arc<Slot>, local: Arc<LocalLink>) -> Self {
        Self { slot, local, known: [None; _] }
    }

    /// Gives `frame` to the other members that it is for.
    pub fn pass_on(&mut self, frame: &[u8]) -> Addressee {
        let (is_for_all, slot) = match local::destination(frame) {
            // The kernel gives multicast to every socket.
            None | Some(MULTICAST_QP) => return Addressee::This,
            Some(qpn) => (qpn == MANAGEMENT_QP, Slot::of(qpn)),
        };
        // No ICRC is checked on the local link.
        if !is_for_all && slot == self.slot.number() || FrameView::check(frame).is_err() {
            return Addressee::This;
        }
        if !is_for_all {
            return self.hand_to(slot, frame);
        }
        self.local.clone().live_slots().for_each(|peer| _ = self.hand_to(peer, frame));
        Addressee::This
    }

    fn hand_to(&mut self, peer: u8, frame: &[u8]) -> Addressee {
        if peer == self.slot.number() {
            return Addressee::This;
        }
        let (known, now) = (&mut self.known[usize::from(peer)], Instant::now());
        known.take_if(|(_, until)| *until <= now);
        let (addressee, _) = *known.get_or_insert_with(|| {
            let addressee = match steering::is_member(&self.slot, peer) {
                true => Addressee::Member,
                false if self.slot.is_live(peer) => Addressee::OtherLink,
                false => Addressee::This,
            };
            (addressee, now + ANSWER_LASTS)
        });
        if addressee == Addressee::Member {
            self.local.copy_to(peer, frame);
        }
        addressee
    }
}
