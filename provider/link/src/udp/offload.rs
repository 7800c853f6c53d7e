//! The offload socket: a port of the device's own, to which rfx peers send the frames of bulk transfers.
//!
//! The kernel moves up to 64 KiB of them at a time. No other process shares the port, and no stock peer
//! sends to it. So a frame's ICRC is that of headers on which both ends agree, whatever the kernel writes.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rfx_wire::delivery::{self, OffloadSignal};
use rfx_wire::{Envelope, ICRC_LEN, Opcode, Template};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::inboxes::{Arrival, Inboxes};
use super::socket::{BUFFER, UdpSocket};
use super::tx::{Port, Sender};
use crate::sync::Mutex;
use crate::{Busy, Control, Deliver, Error, Interface, Link, Private, RxQueue, between_forks};

/// A socket has no ring to peek at, and a system call in every poll would slow small messages. So it is
/// read only until it has been empty this many times in a row. After that a datagram asks for attention.
const EMPTY_READS: u32 = 2048;

#[derive(Debug)]
pub struct Offload {
    /// A frame goes to the port that it names as its source, and arrives naming ours. Only the frames
    /// of paths arrive, once the host's input rules have accepted them.
    pub link: Link,
    pub port: u16,
}

impl Offload {
    /// What a UDP socket asks for, each way.
    pub const BUFFER: usize = BUFFER;

    pub fn open(interface: &Interface) -> Result<Self, Error> {
        between_forks(|| {
            let socket = Arc::new(UdpSocket::on_any_port(interface)?);
            socket.take_merged(true);
            let epoll = Private::open(|| epoll::create(CreateFlags::CLOEXEC))?;
            epoll::add(&epoll, &*socket, EventData::new_u64(0), EventFlags::IN)?;
            let (tx, port) = (Sender::all(&socket, Port::Offload), socket.port);
            let (inboxes, reads_left, switching) = Default::default();
            let rx = Arc::new(Receiver { socket, epoll, inboxes, reads_left, switching });
            Ok(Self { link: Link::new(rx.clone(), &tx, rx, super::max_frame(interface)), port })
        })
        .map_err(Error::system("open the offload socket"))
    }

    /// What this process would get of [`Self::BUFFER`], for receiving and for sending.
    pub fn buffers(interface: &Interface) -> std::io::Result<[usize; 2]> {
        UdpSocket::buffers(interface)
    }
}

struct Receiver {
    socket: Arc<UdpSocket>,
    /// Watches the socket while that is not being read.
    epoll: Private<OwnedFd>,
    inboxes: parking_lot::Mutex<Inboxes>,
    /// How many more times the socket may be found empty.
    reads_left: AtomicU32,
    /// Held while `reads_left` becomes or stops being 0.
    switching: Mutex<()>,
}

impl Receiver {
    fn set_reading(&self, is_on: bool) {
        let _switching = self.switching.lock();
        let was_on = self.reads_left.swap(if is_on { EMPTY_READS } else { 0 }, Relaxed) > 0;
        if was_on != is_on {
            let wanted = if is_on { EventFlags::empty() } else { EventFlags::IN };
            // Changing an entry that exists allocates nothing, so it does not fail.
            let _ = epoll::modify(&self.epoll, &*self.socket, EventData::new_u64(0), wanted);
        }
    }

    /// Returns how many frames it has delivered.
    fn take(&self, arrival: Arrival, deliver: Deliver) -> usize {
        let Some(envelope) = arrival.envelope() else { return 0 };
        let template = Template::new(&Envelope { source_port: self.socket.port, ..envelope });
        let (headers, mut count) = (template.packet_offset(), 0);
        arrival.each_datagram(headers, |frame| {
            let belongs = |&opcode: &u8| {
                delivery::is_frame(Opcode(opcode))
                    || Opcode(opcode) == OffloadSignal::Trial.opcode()
            };
            // A firewall that keeps strangers from port 4791 must not be got round by way of this one.
            if frame.get(headers).is_some_and(belongs) {
                template.enclose(frame, frame.len() - headers - ICRC_LEN);
                deliver(frame);
            } else {
                deliver(&[]);
            }
            count += 1;
        });
        count
    }
}

impl RxQueue for Receiver {
    fn has_frames(&self) -> bool {
        self.reads_left.load(Relaxed) > 0
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if !self.has_frames() {
            return Ok(0);
        }
        let (mut inboxes, mut count) = (self.inboxes.try_lock().ok_or(Busy)?, 0);
        let had_any = inboxes.receive(&self.socket, |arrival| count += self.take(arrival, deliver));
        // Only the holder of the inboxes stops the reading, so no store here starts it again.
        match self.reads_left.load(Relaxed) {
            0 => {}
            _ if had_any => self.reads_left.store(EMPTY_READS, Relaxed),
            1 => self.set_reading(false),
            left => self.reads_left.store(left - 1, Relaxed),
        }
        Ok(count)
    }
}

impl Control for Receiver {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn attention_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn attend(&self) {
        let (mut events, at_once) = ([MaybeUninit::uninit()], Timespec::default());
        if !self.has_frames()
            && epoll::wait(&self.epoll, &mut events, Some(&at_once))
                .is_ok_and(|(it, _)| !it.is_empty())
        {
            self.set_reading(true);
        }
    }

    fn expect_frames(&self) {
        self.set_reading(true);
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
