//! A connection between two devices: a pair of rings for frames, and a Unix socket that hands
//! over the rings, wakes the reader, and tells when the peer is gone.
//!
//! The device that connects makes the rings, and sends them in a greeting that needs no answer. So it
//! can connect to a process that is stopped.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, geteuid, getpid};
use rustix::thread::{CapabilitySet, capabilities};

use super::guests::Guests;
use super::peek::PeekTable;
use super::ring::{self, Reader, Writer};
use crate::descriptors::{briefly, read_file};
use crate::fork::Private;
use crate::{Deliver, MAX_JUMBO_FRAME, Slot, sys};

/// The version of the greeting and of the rings' layout.
const VERSION: u8 = 1;
/// Beside the slot in a greeting: the sender does not trust us, and takes frames on no other channel.
const AS_GUEST: u8 = Slot::COUNT;
const RECEIVE_BATCH: usize = 64;
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub type Socket = Private<OwnedFd>;

pub struct Channel {
    /// The peer's slot.
    pub peer: u8,
    pub socket: Socket,
    pub reader: Reader,
    /// Set if the peer is not trusted.
    pub guests: Option<Guests>,
    pub standing: Standing,
    /// One side has hung up. The peer's last frames may still be in the ring.
    pub closed: AtomicBool,
}

/// What is known of whether the peer reads a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Welcome,
    /// We have opened it to another user's listener, which may hang up on us. It may also have
    /// become our user since it began to listen.
    Doubtful,
    /// The peer has opened it for us as its guest.
    Invited,
}

/// The result of reading the first message on a connection that was accepted.
pub enum Greeting {
    Received(Arc<Channel>, Writer),
    NotYet(Socket),
    Refused,
}

impl Channel {
    /// Connects to the device in slot `peer`, if there is one, and we trust it.
    pub fn connect(
        slot: &Slot,
        peer: u8,
        peek_table: &Arc<PeekTable>,
    ) -> io::Result<Option<(Arc<Self>, Writer)>> {
        let socket = slot.connect(peer)?.filter(is_trusted);
        socket.map(|socket| Self::greet(slot, (peer, socket), None, peek_table)).transpose()
    }

    pub fn greet(
        slot: &Slot,
        (peer, socket): (u8, Socket),
        guests: Option<Guests>,
        peek_table: &Arc<PeekTable>,
    ) -> io::Result<(Arc<Self>, Writer)> {
        let (file, writer, reader) = ring::create(peek_table)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        let greeting = [VERSION, slot.number() | if guests.is_some() { AS_GUEST } else { 0 }];
        net::sendmsg(&socket, &[IoSlice::new(&greeting)], &mut rights, SEND_FLAGS)?;
        let is_ours = user_of(&socket) == Some(geteuid().as_raw());
        let standing =
            if is_ours || guests.is_some() { Standing::Welcome } else { Standing::Doubtful };
        let channel = Self { peer, socket, reader, guests, standing, closed: false.into() };
        Ok((Arc::new(channel), writer))
    }

    pub fn accept(socket: Socket, peek_table: &Arc<PeekTable>) -> Greeting {
        // The greeting brings a descriptor, which the program must not close meanwhile.
        briefly(|| Self::read_greeting(socket, peek_table))
    }

    fn read_greeting(socket: Socket, peek_table: &Arc<PeekTable>) -> Greeting {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, mut greeting) = (RecvAncillaryBuffer::new(&mut space), [0; 2]);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received =
            net::recvmsg(&socket, &mut [IoSliceMut::new(&mut greeting)], &mut rights, flags);
        match received.map(|message| message.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => Greeting::NotYet(socket),
            Ok(2)
                if let [VERSION, sender] = greeting
                    && let Some(RecvAncillaryMessage::ScmRights(mut files)) =
                        rights.drain().next()
                    && let Some(file) = files.next()
                    && let Ok((writer, reader)) = ring::adopt(file.as_fd(), peek_table) =>
            {
                let (peer, closed) = (sender & !AS_GUEST, false.into());
                let standing = if peer == sender { Standing::Welcome } else { Standing::Invited };
                let channel = Self { peer, socket, reader, guests: None, standing, closed };
                Greeting::Received(Arc::new(channel), writer)
            }
            _ => Greeting::Refused,
        }
    }

    /// Delivers a batch of frames by way of `buffer`. Returns how many it took, and whether more can come.
    #[inline]
    pub fn receive(&self, buffer: &mut [u8; MAX_JUMBO_FRAME], deliver: Deliver) -> (usize, bool) {
        // A closed channel is drained to its end, since its last frame may be the ACK of a commit.
        let closed = self.closed.load(Acquire);
        let all = (ring::CAPACITY / ring::RECORD_ALIGN) as usize;
        let limit = if closed { all } else { RECEIVE_BATCH };
        let count = match &self.guests {
            None => self.reader.drain(limit, buffer, deliver),
            Some(guests) => self.reader.drain(limit, buffer, &mut |frame| {
                if guests.may_deliver(frame) {
                    deliver(frame);
                }
            }),
        };
        // A corrupt ring fills every batch, so shorter ones need not pay for the check.
        if count == limit && self.reader.is_corrupt() {
            self.hang_up();
            return (count, false);
        }
        (count, !closed)
    }

    /// Both sides then close it, as if the other had ended. The peer still reads what it was sent.
    pub fn hang_up(&self) {
        self.closed.store(true, Release);
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }

    pub fn wake_peer(&self) {
        // It fails if the peer is gone, or has unread wake-ups already.
        let _ = net::send(&self.socket, &[0], SEND_FLAGS);
    }

    /// Takes one wake-up. Returns false if the peer is gone.
    pub fn take_wakeup(&self) -> bool {
        let received = net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT);
        matches!(received, Ok((1, _)) | Err(Errno::AGAIN | Errno::INTR))
    }

    /// Whether either side has hung up. It leaves any wake-up where it is.
    pub fn is_hung_up(&self) -> bool {
        let mut request = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut request, Some(&Timespec::default())) == Ok(1)
    }
}

/// Anyone can reach an abstract socket. The peer must be our own user or root, or else be able to
/// forge and read the interface's frames anyway.
pub fn is_trusted(socket: &Socket) -> bool {
    let Ok([pid, uid, _]) = sys::option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED) else {
        return false;
    };
    uid == 0
        || uid == geteuid().as_raw()
        || Pid::from_raw(pid.cast_signed()).is_some_and(has_net_raw)
}

/// This process, as the others see it when it connects.
#[derive(Clone, Copy)]
pub struct Identity {
    uid: u32,
    pub is_privileged: bool,
}

impl Identity {
    pub fn now() -> Self {
        Self {
            uid: geteuid().as_raw(),
            is_privileged: geteuid().is_root() || has_net_raw(getpid()),
        }
    }

    /// The user at the other end, unless the two trust each other.
    pub fn stranger(
        self,
        socket: &Socket,
        is_trusted: impl FnOnce(&Socket) -> bool,
    ) -> Option<u32> {
        let uid = user_of(socket)?;
        (uid != self.uid && !(self.is_privileged && is_trusted(socket))).then_some(uid)
    }
}

fn user_of(socket: &Socket) -> Option<u32> {
    let [_, uid, _] = sys::option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED).ok()?;
    Some(uid)
}

fn has_net_raw(process: Pid) -> bool {
    // Anyone has every capability in a user namespace of their own, but cannot give it our map.
    let theirs = read_file(format!("/proc/{}/uid_map", process.as_raw_nonzero()));
    matches!((theirs, read_file("/proc/self/uid_map")), (Ok(theirs), Ok(ours)) if theirs == ours)
        && capabilities(Some(process))
            .is_ok_and(|sets| sets.permitted.contains(CapabilitySet::NET_RAW))
}

#[cfg(test)]
pub mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Our end of a channel to a guest, and the guest's.
    pub fn with_guest() -> [(Arc<Channel>, Writer); 2] {
        let table = PeekTable::new(2).unwrap();
        let ends = <[_; 2]>::from(UnixStream::pair().unwrap());
        let [ours, theirs] = ends.map(|end| Private::open(|| io::Result::Ok(end.into())).unwrap());
        let ours = Channel::greet(&Slot::alone(), (1, ours), Some(Guests::default()), &table);
        let Greeting::Received(channel, writer) = Channel::accept(theirs, &table) else {
            panic!("no greeting came");
        };
        assert!(channel.peer == 0 && channel.standing == Standing::Invited);
        [ours.unwrap(), (channel, writer)]
    }

    #[test]
    fn a_position_that_no_records_lead_to_ends_the_channel() {
        let far = 2 * ring::CAPACITY;
        for (written, is_sound) in
            [(ring::CAPACITY, true), (1, false), (8200, false), (far, false), (!63, false)]
        {
            let [(ours, _), (theirs, writer)] = with_guest();
            writer.claim(written);
            let (_, is_open) = ours.receive(&mut [0; _], &mut |_| panic!("it is not admitted"));
            assert_eq!([is_open, !theirs.is_hung_up()], [is_sound; 2], "{written}");
        }
    }
}
