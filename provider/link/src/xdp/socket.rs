//! One AF_XDP socket and its packet memory, through xsk-rs.

use std::error::Error;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::{io, ptr};

use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, TxQueue, Umem};

use super::huge;
use super::plan::{CHUNK, HEADROOM};
use crate::descriptors::briefly;
use crate::{mapping, sys};

/// Packet memory that the kernel has locked, on a socket that is not yet bound.
pub struct Unbound {
    memory: Memory,
    chunks: Vec<FrameDesc>,
    rx_chunks: usize,
    tx_ring: usize,
}

/// The receiving half of a socket. Only it uses `chunks`, none of which the kernel has yet.
pub struct RxHalf {
    pub ring: RxQueue,
    pub fill: FillQueue,
    pub chunks: Vec<FrameDesc>,
    pub memory: Memory,
    pub zero_copy: bool,
}

/// The transmitting half of a socket. Only it uses `chunks`, which start the memory, in order.
pub struct TxHalf {
    pub ring: TxQueue,
    pub ring_size: usize,
    pub completions: CompQueue,
    pub chunks: Vec<FrameDesc>,
    pub memory: Memory,
    pub zero_copy: bool,
}

impl Unbound {
    /// Fails with `ENOBUFS` at the locked-memory limit.
    pub fn new(rx_chunks: usize, tx_chunks: usize) -> io::Result<Self> {
        // Twice the chunks, because the kernel may complete a batch before it frees the batch's
        // entries in the TX ring. Some drivers refuse tiny rings, even unused ones.
        let tx_ring = (2 * tx_chunks).next_power_of_two().max(64);
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(CHUNK as u32).map_err(io::Error::other)?)
            .fill_queue_size(ring_size(2 * rx_chunks)?)
            .comp_queue_size(ring_size(tx_ring)?)
            .build()
            .map_err(io::Error::other)?;
        let map = |chunks: usize, huge| {
            let count = (chunks as u32).try_into().map_err(io::Error::other)?;
            Umem::new(config, count, huge).map_err(os_error)
        };
        let needed = tx_chunks + rx_chunks;
        let on_huge_pages = huge::rounded(needed).and_then(|chunks| map(chunks, true).ok());
        let (umem, mut chunks) = on_huge_pages.map_or_else(|| map(needed, false), Ok)?;

        // SAFETY: the descriptor is this memory's, and nothing else uses the memory yet.
        let first = unsafe { umem.data(&chunks[0]) }.as_ptr().addr();
        assert_eq!(chunks[0].addr(), HEADROOM);
        let memory = Memory { umem, base: first - HEADROOM, len: chunks.len() * CHUNK };
        mapping::withhold(memory.base..memory.base + memory.len)?;
        chunks.truncate(needed);
        Ok(Self { memory, chunks, rx_chunks, tx_ring })
    }

    /// Binds to a queue. It may be tried again after a failure.
    pub fn bind(
        &self,
        interface: &str,
        queue: u32,
        flags: BindFlags,
    ) -> io::Result<(RxHalf, TxHalf)> {
        let config = SocketConfig::builder()
            .rx_queue_size(ring_size(self.rx_chunks)?)
            .tx_queue_size(ring_size(self.tx_ring)?)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags)
            .build();
        let interface = padded(interface).parse().map_err(io::Error::other)?;
        // SAFETY: libxdp loads no program, so it has none to release twice.
        let bind = || unsafe { xsk_rs::Socket::new(config, &self.memory.umem, &interface, queue) };
        // It opens another socket to look the interface up.
        let (tx, rx, rings) = briefly(bind).map_err(os_error)?;
        let (fill, completions) = rings.ok_or(io::ErrorKind::AlreadyExists)?;

        // libxdp opens the socket inheritable, and xsk-rs reveals it no sooner.
        let socket = Descriptor::of(rx.fd(), &self.memory);
        sys::set_close_on_exec(socket.as_fd())?;
        let zero_copy = sys::is_zero_copy(socket.as_fd())?;

        let (tx_chunks, rx_chunks) = self.chunks.split_at(self.chunks.len() - self.rx_chunks);
        let memory = &self.memory;
        Ok((
            RxHalf { ring: rx, fill, chunks: rx_chunks.into(), memory: memory.clone(), zero_copy },
            TxHalf {
                ring: tx,
                ring_size: self.tx_ring,
                completions,
                chunks: tx_chunks.into(),
                memory: memory.clone(),
                zero_copy,
            },
        ))
    }
}

/// Packet memory as one span of bytes, which xsk-rs would show only chunk by chunk.
#[derive(Clone)]
pub struct Memory {
    umem: Umem,
    base: usize,
    len: usize,
}

impl Memory {
    /// # Safety
    ///
    /// Neither the kernel nor another reference may use `range` while the result lives.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub unsafe fn bytes(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        let start = ptr::with_exposed_provenance_mut(self.base + range.start);
        // SAFETY: the range is within the mapping that `umem` keeps, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(start, range.len()) }
    }

    pub fn umem(&self) -> &Umem {
        &self.umem
    }
}

/// A socket's descriptor, for use without the lock that guards its rings.
pub struct Descriptor {
    fd: RawFd,
    _owner: Umem,
}

impl Descriptor {
    /// `socket` must be the one socket of `memory`.
    pub fn of(socket: &impl AsRawFd, memory: &Memory) -> Self {
        Self { fd: socket.as_raw_fd(), _owner: memory.umem.clone() }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: a UMEM's first socket uses the UMEM's descriptor, which is closed only with it.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

/// libxdp copies 15 bytes of an interface's name however short it is, and xsk-rs cannot put any
/// behind its end. The kernel ignores a name from its first colon on.
fn padded(interface: &str) -> String {
    let padding = (libc::IFNAMSIZ - 1).saturating_sub(interface.len());
    interface.to_owned() + &":".repeat(padding)
}

fn ring_size(entries: usize) -> io::Result<QueueSize> {
    QueueSize::new(entries as u32).map_err(io::Error::other)
}

/// Recovers the errno behind an error of xsk-rs.
fn os_error(error: impl Error) -> io::Error {
    let code = error.source().and_then(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libxdp_is_given_all_the_bytes_that_it_reads_of_a_name() {
        for name in ["a", "veth0", "éé", "fourteen-bytes", "a-name-that-fit"] {
            let padded = padded(name);
            assert_eq!((padded.len(), padded.split(':').next()), (15, Some(name)));
        }
    }
}
