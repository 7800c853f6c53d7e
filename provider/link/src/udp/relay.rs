//! Passing frames on to the process that they are for.
//!
//! The processes of one user share the port, and the kernel gives each peer's datagrams to any one of
//! them. That one hands the others theirs over the local link.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::local::{self, LocalLink};
use crate::{Claim, MANAGEMENT_QP, MULTICAST_QP, Slot};

/// Asking whether a slot has the UDP link takes system calls, so a yes and a no are believed this long.
const YES_LASTS: Duration = Duration::from_secs(1);
const NO_LASTS: Duration = Duration::from_millis(10);

pub struct Relay {
    slot: Arc<Slot>,
    local: Arc<LocalLink>,
    /// Whether each slot has the UDP link, and until when that is believed.
    known: [Option<(bool, Instant)>; Slot::COUNT as usize],
    _announcement: Option<Claim>,
}

impl Relay {
    pub fn new(slot: Arc<Slot>, local: Arc<LocalLink>) -> io::Result<Self> {
        Ok(Self { _announcement: slot.claim(&name(slot.number()))?, slot, local, known: [None; _] })
    }

    /// Returns whether this device is to take `frame`. It takes, and counts, those that are for nobody.
    pub fn pass_on(&mut self, frame: &[u8]) -> bool {
        match local::destination(frame) {
            // The kernel gives multicast to every socket.
            None | Some(MULTICAST_QP) => true,
            Some(MANAGEMENT_QP) => {
                self.local.clone().live_slots().for_each(|peer| _ = self.hand_to(peer, frame));
                true
            }
            Some(qpn) => !self.hand_to(Slot::of(qpn), frame),
        }
    }

    /// A device with another link is given nothing, since it sees the frame for itself.
    fn hand_to(&mut self, peer: u8, frame: &[u8]) -> bool {
        if peer == self.slot.number() {
            return false;
        }
        let (known, now) = (&mut self.known[usize::from(peer)], Instant::now());
        known.take_if(|(_, until)| *until <= now);
        let (has_udp, _) = *known.get_or_insert_with(|| {
            let has_udp = self.slot.is_claimed(&name(peer));
            (has_udp, now + if has_udp { YES_LASTS } else { NO_LASTS })
        });
        if has_udp {
            self.local.copy_to(peer, frame);
        }
        has_udp
    }
}

fn name(slot: u8) -> String {
    format!("udp/{slot}")
}
