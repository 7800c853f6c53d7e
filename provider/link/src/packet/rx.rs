//! A packet socket's RX ring, in version 2: version 3 holds frames back until a timer fires.
//!
//! A cell is ours from when its status says so until we hand it back. Cells suit the MTU that the
//! interface had at first. If that grows, the kernel queues the longer frames on the socket.

use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use libc::{
    PACKET_COPY_THRESH, PACKET_RX_RING, PACKET_VERSION, SOL_PACKET, TP_STATUS_COPY,
    TP_STATUS_KERNEL, TP_STATUS_USER, tpacket_req, tpacket_versions, tpacket2_hdr,
};
use parking_lot::Mutex;
use rustix::net::{RecvFlags, recv};

use crate::mapping::Mapping;
use crate::{Busy, Deliver, MAX_JUMBO_FRAME, sys};

/// The kernel allocates the ring in blocks: a multiple of any page size. No cell spans two.
const BLOCK: usize = 64 << 10;
/// Enough for the kernel's header, and for a VLAN tag.
const CELL_OVERHEAD: usize = 112;
const BATCH: usize = 64;

pub struct CellRing {
    mapping: Mapping,
    cell_len: usize,
    len: usize,
    /// The offset of the next cell to read. It changes under `draining`.
    next: AtomicUsize,
    draining: Mutex<()>,
}

impl CellRing {
    pub fn new(socket: BorrowedFd<'_>, max_frame: usize, capacity: usize) -> io::Result<Self> {
        let cell_len = (max_frame + CELL_OVERHEAD).next_multiple_of(64);
        let blocks = capacity.div_ceil(BLOCK / cell_len);
        let layout = tpacket_req {
            tp_block_size: BLOCK as u32,
            tp_block_nr: blocks as u32,
            tp_frame_size: cell_len as u32,
            tp_frame_nr: (blocks * (BLOCK / cell_len)) as u32,
        };
        sys::set_option(socket, SOL_PACKET, PACKET_VERSION, tpacket_versions::TPACKET_V2 as i32)?;
        sys::set_option(socket, SOL_PACKET, PACKET_COPY_THRESH, 1)?;
        sys::set_option(socket, SOL_PACKET, PACKET_RX_RING, layout)?;
        let len = blocks * BLOCK;
        let mapping = Mapping::at(socket, 0, len)?;
        Ok(Self { mapping, cell_len, len, next: 0.into(), draining: Mutex::new(()) })
    }

    /// How many frames the ring holds.
    pub fn cells(&self) -> usize {
        self.len / BLOCK * (BLOCK / self.cell_len)
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.is_ours(self.next.load(Relaxed))
    }

    pub fn drain(&self, socket: BorrowedFd<'_>, deliver: Deliver) -> Result<usize, Busy> {
        let _draining = self.draining.try_lock().ok_or(Busy)?;
        for count in 0..BATCH {
            let cell = self.next.load(Relaxed);
            if !self.is_ours(cell) {
                return Ok(count);
            }
            let len = self.mapping.word(cell + offset_of!(tpacket2_hdr, tp_snaplen)).load(Relaxed);
            let mut start = [0; 2];
            self.mapping.read(cell + offset_of!(tpacket2_hdr, tp_mac), &mut start);
            let start = cell + usize::from(u16::from_ne_bytes(start));
            if self.status(cell).load(Relaxed) & TP_STATUS_COPY == 0 {
                // SAFETY: the frame lies in a cell that is ours, and we hold the lock.
                deliver(unsafe { self.mapping.bytes(start, len as usize) });
            } else {
                receive_long(socket, deliver);
            }
            self.status(cell).store(TP_STATUS_KERNEL, Release);
            self.next.store(self.after(cell), Relaxed);
        }
        Ok(BATCH)
    }

    fn after(&self, cell: usize) -> usize {
        let fits = cell % BLOCK + 2 * self.cell_len <= BLOCK;
        let next = if fits { cell + self.cell_len } else { (cell + 1).next_multiple_of(BLOCK) };
        if next == self.len { 0 } else { next }
    }

    #[inline]
    fn is_ours(&self, cell: usize) -> bool {
        self.status(cell).load(Acquire) & TP_STATUS_USER != 0
    }

    #[inline]
    fn status(&self, cell: usize) -> &AtomicU32 {
        self.mapping.word(cell + offset_of!(tpacket2_hdr, tp_status))
    }
}

#[cold]
#[inline(never)]
fn receive_long(socket: BorrowedFd<'_>, deliver: Deliver) {
    let mut frame = [0; MAX_JUMBO_FRAME];
    let mut take = || recv(socket, &mut frame, RecvFlags::DONTWAIT);
    // An error that the interface left when it went down comes first.
    if let Ok((len, _)) = take().or_else(|_| take()) {
        deliver(&frame[..len]);
    }
}
