//! The local link: frames for the host's own address go through shared memory to the device whose
//! slot their QPN names, and a hello to its addressee's. Multicast, and all else for QP1, goes to every
//! device.
//!
//! No wire can damage a frame here, so it need have no ICRC.
//!
//! Each pair of devices has its own rings, so one that is stopped or dead holds up no other.
//! Lock order: `receiving` (only ever tried), then those of [`Peers`].

mod channel;
mod guests;
#[allow(unsafe_code)]
mod peek;
mod peers;
#[allow(unsafe_code)]
mod ring;

use std::net::Ipv6Addr;
use std::ops::{DerefMut, Range};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::Mutex;
use rfx_wire::{Frame, Hello, KeepAlive};

use self::channel::Channel;
pub use self::guests::{Admission, Refusal};
pub use self::peers::Turnover;
use self::peers::{Peers, Sender};
use crate::{
    Build, Busy, Control, Deliver, Link, MANAGEMENT_QP, MAX_FRAME, MAX_JUMBO_FRAME, MULTICAST_QP,
    RxQueue, Slot, TxQueue, VLAN_TAG,
};

/// A ring that stays full for this long loses frames as a wire would, so that senders time out.
const STALL_LIMIT: Duration = Duration::from_millis(500);

pub struct LocalLink {
    peers: Peers,
    receiving: Mutex<Receiving>,
    /// No frame has come yet. Each channel starts out armed, so the first one asks for attention, and
    /// until then a poll need not look.
    unused: AtomicBool,
    /// It changes under `receiving`.
    received: AtomicU32,
    dropped: AtomicU64,
}

struct Receiving {
    channels: Vec<Arc<Channel>>,
    /// Boxed, as is all that is large: a device may be opened on a small stack.
    frame: Box<[u8; MAX_JUMBO_FRAME]>,
}

impl LocalLink {
    pub fn open(slot: Arc<Slot>) -> io::Result<Self> {
        let receiving = Mutex::new(Receiving { channels: Vec::new(), frame: Box::new([0; _]) });
        let (received, dropped) = Default::default();
        Ok(Self { peers: Peers::open(slot)?, receiving, unused: true.into(), received, dropped })
    }

    /// Builds frames in `peer`'s ring. Returns how many, or `None` if frames for it are lost.
    #[inline]
    fn write(&self, peer: u8, limit: usize, build: Build) -> Option<usize> {
        let guard = self.peers.senders[usize::from(peer)].lock();
        if guard.as_ref().is_some_and(|sender| sender.is_plain) {
            return Self::fill(guard, limit, build);
        }
        drop(guard);
        self.write_with_care(peer, true, limit, build)
    }

    /// As [`Self::write`], for any peer. A guest gets frames only if they are `from_queue_pair`.
    #[cold]
    #[inline(never)]
    fn write_with_care(
        &self,
        peer: u8,
        from_queue_pair: bool,
        limit: usize,
        build: Build,
    ) -> Option<usize> {
        let lock = || self.peers.senders[usize::from(peer)].lock();
        let mut guard = lock();
        if guard.as_ref().is_none_or(|sender| !sender.is_plain && sender.channel.guests.is_none()) {
            drop(guard);
            self.peers.reach(peer);
            guard = lock();
        }
        let sender = guard.as_mut()?;
        let channel = sender.channel.clone();
        let Some(guests) = &channel.guests else {
            // A peer that has read a frame has let us in.
            sender.is_plain |= sender.writer.unread().start != 0;
            return Self::fill(guard, limit, build);
        };
        if !from_queue_pair {
            return None;
        }
        // The guest can read the whole ring, so a frame is checked before it gets there.
        let (mut frame, mut built) = ([0; MAX_JUMBO_FRAME], 0);
        Self::fill(guard, limit, &mut |buffer| {
            while built < limit {
                let len = build(&mut frame)?;
                built += 1;
                if guests.may_send(&frame[..len]) {
                    buffer[..len].copy_from_slice(&frame[..len]);
                    return Some(len);
                }
            }
            None
        })?;
        Some(built)
    }

    /// Builds frames in a sender's ring, and wakes its reader once the lock is free.
    #[inline(always)]
    fn fill(
        mut guard: impl DerefMut<Target = Option<Sender>>,
        limit: usize,
        build: Build,
    ) -> Option<usize> {
        let sender = guard.as_mut()?;
        if sender.writer.buffer().is_none() {
            let stall = sender.full_since.get_or_insert_with(Instant::now).elapsed();
            return (stall < STALL_LIMIT).then_some(0);
        }
        sender.full_since = None;

        let mut count = 0;
        while count < limit
            && let Some(len) = sender.writer.buffer().and_then(&mut *build)
        {
            sender.writer.push(len);
            count += 1;
        }
        if count == 0 {
            return Some(0);
        }
        sender.writer.publish();
        if sender.writer.must_wake() {
            let channel = sender.channel.clone();
            drop(guard);
            channel.wake_peer();
        }
        Some(count)
    }

    /// Sends each frame where its own headers say. It finds room for all, and loses those whose
    /// receiver has none, so that one stalled device holds up nothing for the others.
    fn route_each(&self, max_len: usize, limit: usize, build: Build) -> usize {
        let buffer: &mut [u8] =
            if max_len <= MAX_FRAME { &mut [0; MAX_FRAME] } else { &mut [0; MAX_JUMBO_FRAME] };
        for queued in 0..limit {
            let Some(len) = build(buffer) else { return queued };
            let frame = &buffer[..len];
            match destination(frame) {
                Some(MANAGEMENT_QP | MULTICAST_QP) => {
                    self.peers.live().for_each(|peer| self.copy_to(peer, frame));
                }
                Some(qpn) => self.copy_to(Slot::of(qpn), frame),
                None => {}
            }
        }
        limit
    }

    /// The slots that have a device now.
    pub fn live_slots(&self) -> impl Iterator<Item = u8> {
        self.peers.live()
    }

    /// How many frames have been taken in, modulo 2³².
    pub fn received(&self) -> u32 {
        self.received.load(Relaxed)
    }

    pub fn turnover(&self) -> Turnover {
        self.peers.turnover()
    }

    /// The frame is lost if `peer` has no room for it, or is a guest.
    pub fn copy_to(&self, peer: u8, frame: &[u8]) {
        let written = self.write_with_care(peer, false, 1, &mut |buffer| {
            buffer[..frame.len()].copy_from_slice(frame);
            Some(frame.len())
        });
        if written != Some(1) {
            self.count_loss(peer, 1);
        }
    }

    /// Counts frames that found no room. Those for a slot without a device, or a stranger's, are not counted.
    fn count_loss(&self, peer: u8, frames: usize) {
        let sender = self.peers.senders[usize::from(peer)].lock();
        if sender.as_ref().is_some_and(|sender| sender.channel.guests.is_none()) {
            self.dropped.fetch_add(frames as u64, Relaxed);
        }
    }
}

impl From<Arc<LocalLink>> for Link {
    /// No wire is involved, so the interface's MTU does not matter.
    fn from(local: Arc<LocalLink>) -> Self {
        Self::new(
            local.clone(),
            std::slice::from_ref(&local),
            local.clone(),
            MAX_JUMBO_FRAME - VLAN_TAG,
        )
    }
}

impl RxQueue for LocalLink {
    #[inline]
    fn has_frames(&self) -> bool {
        !self.unused.load(Relaxed)
            && (self.peers.changed.load(Relaxed) || self.peers.peek_table.has_frames())
    }

    #[inline]
    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if !self.has_frames() {
            return Ok(0);
        }
        let mut receiving = self.receiving.try_lock().ok_or(Busy)?;
        let Receiving { channels, frame } = &mut *receiving;
        if self.peers.changed.load(Acquire) {
            channels.extend(self.peers.take_added());
        }
        let mut count = 0;
        channels.retain(|channel| {
            let (taken, is_open) = channel.receive(frame, deliver);
            count += taken;
            is_open
        });
        self.received.store(self.received().wrapping_add(count as u32), Relaxed);
        Ok(count)
    }
}

impl TxQueue for LocalLink {
    /// `build` runs under the lock of the receiver's ring.
    fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize {
        assert!(max_len <= MAX_JUMBO_FRAME, "no buffer holds {max_len} bytes");
        if matches!(qpn, MANAGEMENT_QP | MULTICAST_QP) {
            return self.route_each(max_len, limit, build);
        }
        self.write(Slot::of(qpn), limit, build).unwrap_or_else(|| {
            let mut nowhere = [0; MAX_JUMBO_FRAME];
            let lost = (0..limit).map_while(|_| build(&mut nowhere)).count();
            self.count_loss(Slot::of(qpn), lost);
            lost
        })
    }

    fn unread(&self, qpn: u32) -> Option<Range<u32>> {
        Some(self.peers.senders[usize::from(Slot::of(qpn))].lock().as_ref()?.writer.unread())
    }
}

impl Control for LocalLink {
    fn attention_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.peers.epoll())
    }

    fn arm(&self) -> bool {
        self.unused.load(Relaxed) || self.peers.arm() && !self.peers.changed.load(Acquire)
    }

    fn attend(&self) {
        if self.peers.attend() {
            self.unused.store(false, Relaxed);
        }
    }

    fn stranger(&self, qpn: u32) -> Option<u32> {
        let mut slots =
            if qpn == MANAGEMENT_QP { 0..Slot::COUNT } else { Slot::of(qpn)..Slot::of(qpn) + 1 };
        slots.find_map(|peer| self.peers.stranger(peer))
    }

    fn admit(&self, ours: u32, theirs: u32) -> Result<Option<Admission>, Refusal> {
        self.peers.admit(ours, theirs).map(Some)
    }

    /// The sending device counts these, since only it sees a full ring.
    fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    fn capacity(&self, frame_len: usize) -> usize {
        ring::capacity(frame_len)
    }
}

impl fmt::Debug for LocalLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalLink").finish_non_exhaustive()
    }
}

/// The queue pair that a frame is for. Any frame for a group counts as multicast.
pub fn destination(frame: &[u8]) -> Option<u32> {
    const UDP_LEN: usize = 8;
    let (is_group, bth) = match frame.get(12..)? {
        [0x08, 0x00, ip @ ..] | [0x81, 0x00, _, _, 0x08, 0x00, ip @ ..] => {
            (ip.get(16)? >> 4 == 0xe, ip.get(20 + UDP_LEN..)?)
        }
        [0x86, 0xdd, ip @ ..] | [0x81, 0x00, _, _, 0x86, 0xdd, ip @ ..] => {
            (*ip.get(24)? == 0xff, ip.get(40 + UDP_LEN..)?)
        }
        [0x89, 0x15, grh @ ..] | [0x81, 0x00, _, _, 0x89, 0x15, grh @ ..] => {
            let gid = Ipv6Addr::from(*grh.get(24..)?.first_chunk::<16>()?);
            (gid.to_canonical().is_multicast(), grh.get(40..)?)
        }
        _ => return None,
    };
    let &[.., a, b, c] = bth.first_chunk::<8>()?;
    Some(match u32::from_be_bytes([0, a, b, c]) {
        _ if is_group => MULTICAST_QP,
        MANAGEMENT_QP => addressee(frame).unwrap_or(MANAGEMENT_QP),
        qpn => qpn,
    })
}

/// Who a hello or a keep-alive is for.
fn addressee(frame: &[u8]) -> Option<u32> {
    let packet = &Frame::parse(frame).ok()?.packet;
    let of_hello = Hello::from_packet(packet).map(|hello| hello.addressee());
    Some(of_hello.or_else(|| Some(KeepAlive::from_packet(packet)?.addressee()))?.get())
}
