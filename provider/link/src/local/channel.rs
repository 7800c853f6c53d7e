//! A connection between two devices: a pair of rings for frames, and a socket that brings the
//! rings, wakes the reader, and tells when the peer is gone.
//!
//! The caller makes the rings and needs no answer, so it can call a process that is stopped.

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
use rustix::process::{Pid, geteuid};
use rustix::thread::{CapabilitySet, capabilities};

use super::peek::PeekTable;
use super::ring::{self, Reader, Writer};
use crate::descriptors::{briefly, read_file};
use crate::fork::Private;
use crate::{Slot, sys};

/// Of the greeting and the rings' layout.
const VERSION: u8 = 1;
const QUIETLY: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub type Socket = Private<OwnedFd>;

pub struct Channel {
    /// The peer's slot.
    pub peer: u8,
    pub socket: Socket,
    pub reader: Reader,
    /// The peer is gone. Its last frames may still be in the ring.
    pub closed: AtomicBool,
}

/// What has come on a connection that was accepted.
pub enum Greeting {
    Heard(Arc<Channel>, Writer),
    NotYet(Socket),
    Refused,
}

impl Channel {
    /// Connects to the device in slot `peer`, if there is one that we may talk to.
    pub fn call(
        slot: &Slot,
        peer: u8,
        peek_table: &Arc<PeekTable>,
    ) -> io::Result<Option<(Arc<Self>, Writer)>> {
        let Some(socket) = slot.call(peer)?.filter(is_trusted) else { return Ok(None) };
        let (file, writer, reader) = ring::create(peek_table)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(&[VERSION, slot.number()])], &mut rights, QUIETLY)?;
        Ok(Some((Arc::new(Self { peer, socket, reader, closed: false.into() }), writer)))
    }

    pub fn answer(socket: Socket, peek_table: &Arc<PeekTable>) -> Greeting {
        // The greeting brings a descriptor.
        briefly(|| Self::hear(socket, peek_table))
    }

    fn hear(socket: Socket, peek_table: &Arc<PeekTable>) -> Greeting {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut rights, mut greeting) = (RecvAncillaryBuffer::new(&mut space), [0; 2]);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let heard =
            net::recvmsg(&socket, &mut [IoSliceMut::new(&mut greeting)], &mut rights, flags);
        match heard.map(|message| message.bytes) {
            Err(Errno::AGAIN | Errno::INTR) => Greeting::NotYet(socket),
            Ok(2)
                if let [VERSION, peer @ ..Slot::COUNT] = greeting
                    && let Some(RecvAncillaryMessage::ScmRights(mut files)) =
                        rights.drain().next()
                    && let Some(file) = files.next()
                    && let Ok((writer, reader)) = ring::adopt(file.as_fd(), peek_table) =>
            {
                let channel = Self { peer, socket, reader, closed: false.into() };
                Greeting::Heard(Arc::new(channel), writer)
            }
            _ => Greeting::Refused,
        }
    }

    pub fn wake_peer(&self) {
        // It fails if the peer is gone, or has wake-ups enough.
        let _ = net::send(&self.socket, &[0], QUIETLY);
    }

    /// Takes one wake-up. Returns false if the peer is gone.
    pub fn silence(&self) -> bool {
        let heard = net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT);
        matches!(heard, Ok((1, _)) | Err(Errno::AGAIN | Errno::INTR))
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

fn has_net_raw(process: Pid) -> bool {
    // Anyone has every capability in a user namespace of their own, but cannot give it our map.
    let theirs = read_file(format!("/proc/{}/uid_map", process.as_raw_nonzero()));
    matches!((theirs, read_file("/proc/self/uid_map")), (Ok(theirs), Ok(ours)) if theirs == ours)
        && capabilities(Some(process))
            .is_ok_and(|sets| sets.permitted.contains(CapabilitySet::NET_RAW))
}
