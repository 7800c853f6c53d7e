//! Asks the host's firewall about a frame.
//!
//! The packet link gets a frame before the input rules have seen it, and a raw IP socket gets the
//! same datagram only after they have accepted it. So a frame that needs their consent is held
//! until its copy shows up on the raw socket. The copy is only evidence and is never delivered, so
//! no frame can arrive twice. The kernel judges each datagram, by the rules of that moment.

mod fingerprint;
mod ledger;
#[allow(unsafe_code)]
mod raw;

use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use std::{fmt, io};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use self::fingerprint::Fingerprinter;
use self::ledger::Ledger;
use self::raw::RawSocket;
use crate::fork::{Origin, Private};
use crate::link::Closed;
use crate::sync::Mutex;
use crate::{Busy, Control, Deliver, Interface, Link, RxQueue};

/// A raw socket has no ring to peek at, and a system call in every poll would slow connected
/// traffic. So a socket is read only until it has been empty this many times in a row. After that
/// a datagram on it asks for attention.
const EMPTY_READS: u32 = 256;

/// Holds frames until the host's input rules have accepted them.
pub struct Firewall {
    /// For IPv4 and IPv6, where the host has them.
    sockets: [Option<RawSocket>; 2],
    /// Watches the sockets that are not being read.
    epoll: Private<OwnedFd>,
    fingerprinter: Fingerprinter,
    state: Mutex<State>,
    /// Whether any socket is being read. It changes under the `state` lock.
    is_reading: AtomicBool,
    /// Keeps frames in order. It is only ever tried, and comes before `state`.
    delivering: parking_lot::Mutex<()>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    ledger: Ledger,
    /// How many more times each socket may be found empty.
    reads_left: [u32; 2],
}

impl Firewall {
    /// Follows the verdicts on connection management, multicast, and datagrams for `qpns`. Needs
    /// `CAP_NET_RAW`.
    pub fn open(interface: &Interface, qpns: RangeInclusive<u32>) -> io::Result<Self> {
        let filter = interface.filter(qpns);
        let open = |ipv6| RawSocket::open(&interface.name, &filter, ipv6);
        let sockets = [open(false)?, open(true)?];
        let epoll = Private::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        for (index, socket) in (0..).zip(&sockets) {
            let Some(socket) = socket else { continue };
            epoll::add(&epoll, socket, EventData::new_u64(index), EventFlags::IN)?;
        }
        Ok(Self {
            sockets,
            epoll,
            fingerprinter: Fingerprinter::default(),
            state: Mutex::default(),
            is_reading: false.into(),
            delivering: parking_lot::Mutex::new(()),
            origin: Origin::here(),
        })
    }

    /// The link on which accepted frames arrive. It sends nothing.
    pub(crate) fn link(self: &Arc<Self>) -> Link {
        Link::new(self.clone(), &[Arc::new(Closed)], self.clone(), 0)
    }

    /// Keeps a copy of a RoCEv2 frame from the packet link until the firewall accepts it. It then
    /// arrives on [`Links::accepted`](crate::Links::accepted).
    pub fn hold(&self, frame: &[u8]) {
        let Some((fingerprint, ipv6)) = self.fingerprinter.of_frame(frame) else { return };
        let mut state = self.state.lock();
        state.ledger.hold(fingerprint, frame, Instant::now());
        self.set_reads_left(&mut state, ipv6.into(), EMPTY_READS);
    }

    /// How many held frames the firewall has not accepted. Each counts once its wait is over.
    pub fn refused(&self) -> u64 {
        if self.origin.is_inherited() {
            return 0;
        }
        let mut state = self.state.lock();
        state.ledger.expire(Instant::now());
        state.ledger.refused()
    }

    fn set_reads_left(&self, state: &mut State, index: usize, reads: u32) {
        let before = std::mem::replace(&mut state.reads_left[index], reads);
        if (before == 0) == (reads == 0) {
            return;
        }
        if let Some(socket) = &self.sockets[index] {
            let wanted = if reads == 0 { EventFlags::IN } else { EventFlags::empty() };
            // Changing an entry that exists allocates nothing, so it does not fail.
            let _ = epoll::modify(&self.epoll, socket, EventData::new_u64(index as u64), wanted);
        }
        self.is_reading.store(state.reads_left != [0; 2], Relaxed);
    }

    fn read_verdicts(&self, state: &mut State) {
        let now = Instant::now();
        for (index, socket) in self.sockets.iter().enumerate() {
            let Some(fewer) = state.reads_left[index].checked_sub(1) else { continue };
            let count = socket.as_ref().map_or(0, |socket| {
                socket.read(|source, destination, udp| {
                    state.ledger.accept(self.fingerprinter.of(source, destination, udp), now);
                })
            });
            self.set_reads_left(state, index, if count > 0 { EMPTY_READS } else { fewer });
        }
        state.ledger.expire(now);
    }

    #[cold]
    fn release(&self, deliver: Deliver) -> Result<usize, Busy> {
        let delivering = self.delivering.try_lock().ok_or(Busy)?;
        let mut state = self.state.lock();
        self.read_verdicts(&mut state);
        let mut count = 0;
        while let Some(frame) = state.ledger.take_accepted() {
            drop(state);
            deliver(&frame);
            count += 1;
            state = self.state.lock();
        }
        // Unlocked before `state`, so that a thread which holds a frame later can also release it.
        drop(delivering);
        Ok(count)
    }
}

impl RxQueue for Firewall {
    #[inline]
    fn has_frames(&self) -> bool {
        self.is_reading.load(Relaxed)
    }

    #[inline]
    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if self.has_frames() { self.release(deliver) } else { Ok(0) }
    }
}

impl Control for Firewall {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.iter().flatten().map(AsFd::as_fd).collect()
    }

    fn attention_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn attend(&self) {
        let mut events = [MaybeUninit::uninit(); 2];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for index in events.iter().map(|event| event.data.u64() as usize) {
            self.set_reads_left(&mut self.state.lock(), index, EMPTY_READS);
        }
    }
}

impl fmt::Debug for Firewall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Firewall").finish_non_exhaustive()
    }
}
