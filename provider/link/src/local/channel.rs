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
use crate::{Slot, sys};

/// The version of the greeting and of the rings' layout.
const VERSION: u8 = 1;
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub type Socket = Private<OwnedFd>;

pub struct Channel {
    /// The peer's slot.
    pub peer: u8,
    pub socket: Socket,
    pub reader: Reader,
    /// Set if the peer is not trusted.
    pub guests: Option<Arc<Guests>>,
    /// The peer is gone. Its last frames may still be in the ring.
    pub closed: AtomicBool,
}

/// The result of reading the first message on a connection that was accepted.
pub enum Greeting {
    Received(Arc<Channel>, Writer),
    NotYet(Socket),
    Refused,
}

impl Channel {
    /// Connects to the device in slot `peer`, if there is one, and the two trust each other.
    pub fn connect(
        slot: &Slot,
        peer: u8,
        peek_table: &Arc<PeekTable>,
    ) -> io::Result<Option<(Arc<Self>, Writer)>> {
        let is_friend = |socket: &Socket| {
            user_of(socket) == Some(geteuid().as_raw())
                || is_trusted(socket) && Identity::now().is_privileged
        };
        let socket = slot.connect(peer)?.filter(is_friend);
        socket.map(|socket| Self::greet(slot, (peer, socket), None, peek_table)).transpose()
    }

    pub fn greet(
        slot: &Slot,
        (peer, socket): (u8, Socket),
        guests: Option<Arc<Guests>>,
        peek_table: &Arc<PeekTable>,
    ) -> io::Result<(Arc<Self>, Writer)> {
        let (file, writer, reader) = ring::create(peek_table)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(&[VERSION, slot.number()])], &mut rights, SEND_FLAGS)?;
        Ok((Arc::new(Self { peer, socket, reader, guests, closed: false.into() }), writer))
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
                if let [VERSION, peer @ ..Slot::COUNT] = greeting
                    && let Some(RecvAncillaryMessage::ScmRights(mut files)) =
                        rights.drain().next()
                    && let Some(file) = files.next()
                    && let Ok((writer, reader)) = ring::adopt(file.as_fd(), peek_table) =>
            {
                let channel = Self { peer, socket, reader, guests: None, closed: false.into() };
                Greeting::Received(Arc::new(channel), writer)
            }
            _ => Greeting::Refused,
        }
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

    /// Whether the peer is gone. It leaves any wake-up where it is.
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
