//! Receiving on port 4791, which other processes may share.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use rfx_wire::{Encloser, UDP_PORT};

use super::inboxes::{Arrival, Inboxes};
use super::relay::{Addressee, Relay};
use super::socket::UdpSocket;
use super::steering::Steering;
use crate::local::LocalLink;
use crate::{Busy, Control, Deliver, Error, Interface, RxQueue, Slot};

/// After this many frames from this host and none from another, most peeks leave the socket alone.
const LOCAL_STREAK: u32 = 256;
const PEEKS_FOR_A_READ: u8 = 16;

pub struct Receiver {
    socket: Arc<UdpSocket>,
    steering: Steering,
    state: parking_lot::Mutex<State>,
    local: Arc<LocalLink>,
    /// The local link's count when the socket last had something, and the peeks. They are only hints.
    local_before: AtomicU32,
    peeks: AtomicU8,
}

struct State {
    inboxes: Inboxes,
    relay: Relay,
    is_merging: bool,
}

impl Receiver {
    pub fn new(
        socket: Arc<UdpSocket>,
        steering: Steering,
        slot: Arc<Slot>,
        local: Arc<LocalLink>,
    ) -> Self {
        let (inboxes, relay) = (Inboxes::default(), Relay::new(slot, local.clone()));
        let state = State { inboxes, relay, is_merging: false }.into();
        Self { socket, steering, state, local, local_before: 0.into(), peeks: 0.into() }
    }

    /// Returns how many of its frames were for this device.
    fn take(&self, arrival: Arrival, relay: &mut Relay, deliver: Deliver) -> usize {
        let is_from_here = arrival.is_from_here;
        if is_from_here
            && arrival.source_port() == UDP_PORT
            && self.steering.hear(arrival.payload())
        {
            return 0;
        }
        let Some(envelope) = arrival.envelope() else { return 0 };
        let (mut encloser, mut count) = (Encloser::new(&envelope), 0);
        arrival.each_datagram(envelope.packet_offset(), |frame| {
            if !frame.is_empty() {
                encloser.enclose(frame);
            }
            // The local link vouches for a frame from our own address, so a forged one stays here.
            match if is_from_here { Addressee::This } else { relay.pass_on(frame) } {
                Addressee::This => {
                    deliver(frame);
                    count += 1;
                }
                Addressee::Member => self.steering.doubt(),
                Addressee::OtherLink => {}
            }
        });
        count
    }
}

impl RxQueue for Receiver {
    /// Only the kernel can tell, and asking it costs as much as receiving. That would double the time of
    /// a message within the host.
    fn has_frames(&self) -> bool {
        if self.local.received().wrapping_sub(self.local_before.load(Relaxed)) < LOCAL_STREAK {
            return true;
        }
        let peeks = self.peeks.load(Relaxed).wrapping_add(1);
        self.peeks.store(peeks, Relaxed);
        peeks.is_multiple_of(PEEKS_FOR_A_READ)
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        let State { inboxes, relay, is_merging } = &mut *self.state.try_lock().ok_or(Busy)?;
        // The kernel merges a flow's datagrams whoever they are for, and a packet socket cannot read the
        // result. So only a device that has the interface to itself allows that.
        let (may_merge, mut count) = (self.steering.is_alone(), 0);
        if may_merge != *is_merging && self.socket.set_merging(may_merge) {
            *is_merging = may_merge;
        }
        if inboxes.receive(&self.socket, |arrival| count += self.take(arrival, relay, deliver)) {
            self.local_before.store(self.local.received(), Relaxed);
        }
        Ok(count)
    }
}

impl Control for Receiver {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn attention_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.steering.news.as_fd())
    }

    fn attend(&self) {
        self.steering.attend();
    }

    fn listen(&self) {
        self.steering.listen();
    }

    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        self.socket.set_addresses(interface);
        Ok(())
    }

    fn dropped(&self) -> u64 {
        self.socket.dropped()
    }

    fn unsent(&self) -> u64 {
        self.socket.unsent.load(Relaxed)
    }

    fn capacity(&self, frame_len: usize) -> usize {
        self.socket.capacity(frame_len)
    }
}
