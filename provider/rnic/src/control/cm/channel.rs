//! Events, and the queue in which they wait for the program.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::Waker;

use rfx_link::Private;
use rfx_link::descriptors::briefly;
use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::Address;
use crate::sync::Mutex;
use crate::wait::until;
use crate::worker::Callbacks;

/// Names an [`Id`](crate::cm::Id) among those of its device, and is never used again.
pub type Key = u64;

/// What one side tells the other, as its sender sees it.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Offer {
    pub qpn: u32,
    pub qkey: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: bool,
    pub srq: bool,
    /// For both sides. Only the side that connects sets it.
    pub retry_count: u8,
    /// For the *other* side's sends.
    pub rnr_retry: u8,
    /// Enhanced connection options, and whose they are.
    pub options: u32,
    pub vendor: u32,
    /// It arrives padded with zeros.
    pub private_data: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    AddressResolved,
    AddressError {
        errno: i32,
        message: String,
    },
    RouteResolved,
    /// For a listener, which should [adopt](crate::cm::Id::adopt) the request.
    Request {
        key: Key,
        offer: Offer,
    },
    /// Ready the queue pair, then [confirm](crate::cm::Id::confirm).
    Reply(Offer),
    Established,
    Rejected {
        reason: u16,
        private_data: Vec<u8>,
    },
    TimedOut,
    Disconnected,
    TimeWaitOver,
    /// The interface is gone, so the ID is of no more use.
    DeviceRemoved,
    /// A datagram service has answered.
    Found {
        offer: Offer,
        address: Address,
    },
    NotFound {
        status: u8,
        private_data: Vec<u8>,
    },
    Joined {
        tag: u32,
        address: Address,
    },
    /// Holds the place of an event that the channel's owner has [posted](Channel::post), and keeps itself.
    Posted {
        tag: u32,
    },
}

#[derive(Debug)]
pub struct Notice {
    pub key: Key,
    pub event: Event,
}

/// A queue of events. Clones share it. Its lock is taken last.
#[derive(Debug, Default, Clone)]
pub struct Channel(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    queue: Mutex<Queue>,
    signal: Option<Signal>,
}

#[derive(Debug, Default)]
struct Queue {
    notices: VecDeque<Notice>,
    wakers: Vec<Waker>,
}

/// Holds one byte while the queue is not empty. Unlike an eventfd, it can be waited for with a
/// peek, which obeys the program's `O_NONBLOCK` and `SA_RESTART`.
#[derive(Debug)]
struct Signal {
    reader: Private<UnixStream>,
    writer: Private<UnixStream>,
}

impl Signal {
    const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

    fn new() -> io::Result<Self> {
        let pair = || UnixStream::pair().map(|ends| <[_; 2]>::from(ends).map(Private::new));
        let [reader, writer] = briefly(pair)?;
        // The kernel's channel never polls as writable. Nor does a socket whose buffer is full.
        set_socket_send_buffer_size(&reader, 0)?;
        while send(&reader, &[0; 2048], Self::SEND).is_ok() {}
        Ok(Self { reader, writer })
    }

    /// Each new event sends a byte, even if one waits already: edge-triggered epoll wakes only for that.
    fn follow(&self, before: usize, after: usize) {
        let (Some(reader), Some(writer)) = (self.reader.own(), self.writer.own()) else { return };
        // With two bytes at most in the socket, neither call can fail.
        if after > before {
            let _ = send(writer, &[0], Self::SEND);
        }
        if before > 0 && (after > before || after == 0) {
            let _ = recv(reader, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}

impl Channel {
    /// A channel with a [descriptor](Self::descriptor).
    pub fn pollable() -> io::Result<Self> {
        let signal = Some(Signal::new()?);
        Ok(Self(Arc::new(Shared { signal, ..Shared::default() })))
    }

    /// A socket that is readable while events wait. It may be peeked at, but never read.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.signal.as_ref().map(|signal| signal.reader.as_fd())
    }

    pub fn take(&self) -> Option<Notice> {
        self.change(|queue| queue.notices.pop_front())
    }

    /// The oldest event, or else has `waker` woken once by the next.
    pub(crate) fn take_or_arm(&self, waker: &Waker) -> Option<Notice> {
        self.change(|queue| {
            if queue.notices.is_empty() && !queue.wakers.iter().any(|w| w.will_wake(waker)) {
                queue.wakers.push(waker.clone());
            }
            queue.notices.pop_front()
        })
    }

    pub(crate) async fn next(&self) -> Notice {
        let disarm = |waker: &Waker| self.0.queue.lock().wakers.retain(|w| !w.will_wake(waker));
        until(|waker| self.take_or_arm(waker), disarm).await
    }

    pub(crate) fn push(&self, notice: Notice, callbacks: &mut Callbacks) {
        self.change(|queue| {
            queue.notices.push_back(notice);
            callbacks.wake(queue.wakers.drain(..));
        });
    }

    /// Adds an event to a channel that is waited for only through its descriptor.
    pub fn post(&self, notice: Notice) {
        self.change(|queue| queue.notices.push_back(notice));
    }

    /// Takes out the waiting events that are `unwanted`, oldest first.
    pub fn withdraw(&self, unwanted: impl Fn(&Notice) -> bool) -> VecDeque<Notice> {
        self.change(|queue| {
            let withdrawn;
            (withdrawn, queue.notices) = queue.notices.drain(..).partition(unwanted);
            withdrawn
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let queue = &mut *self.0.queue.lock();
        let before = queue.notices.len();
        let result = change(queue);
        if let Some(signal) = &self.0.signal {
            signal.follow(before, queue.notices.len());
        }
        result
    }
}
