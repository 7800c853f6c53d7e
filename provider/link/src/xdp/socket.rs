//! Sets up one AF_XDP socket: its packet memory, its four rings, and the queue that it is bound to.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_PGOFF_TX_RING,
    XDP_UMEM_PGOFF_COMPLETION_RING, XDP_UMEM_PGOFF_FILL_RING, XdpOptionsFlags, XdpUmemReg,
    XdpUmemRegFlags,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::huge;
use super::plan::{CHUNK, CHUNK_DATA, Plan};
use super::ring::{Descriptor, Ring};
use crate::Private;
use crate::mapping::Mapping;

/// What the two halves of a socket share.
pub struct Socket {
    fd: Private<OwnedFd>,
    /// The TX chunks, then the RX chunks.
    pub memory: Mapping,
    pub zero_copy: bool,
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The receiving half of a socket. Only it uses its chunks, which are all on the fill ring.
pub struct RxHalf {
    pub ring: Ring<Descriptor>,
    pub fill: Ring<AtomicU64>,
    /// How many of the chunks `ring` has an entry for, and how many more there are.
    pub chunks: usize,
    pub spare_chunks: usize,
    pub socket: Arc<Socket>,
}

/// The transmitting half of a socket. Only it uses the first `chunks` chunks of the memory.
pub struct TxHalf {
    pub ring: Ring<Descriptor>,
    pub completions: Ring<AtomicU64>,
    pub chunks: usize,
    pub socket: Arc<Socket>,
}

/// A socket whose packet memory the kernel has locked, and which carries no frames yet.
pub struct NewSocket {
    socket: Socket,
    rx: Ring<Descriptor>,
    fill: Ring<AtomicU64>,
    tx: Ring<Descriptor>,
    completions: Ring<AtomicU64>,
    rx_chunks: usize,
    spare_chunks: usize,
    tx_chunks: usize,
}

impl NewSocket {
    /// Fails with `ENOBUFS` at the locked-memory limit.
    pub fn new(plan: &Plan, queue: u32, multi_buffer: bool) -> io::Result<Self> {
        let (spare_chunks, tx_chunks) = (plan.spare_chunks, plan.tx_chunks(queue));
        let rx_chunks = plan.rx_chunks + spare_chunks;
        let open =
            || net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let fd = Private::open(open)?;
        let memory = register_memory(fd.as_fd(), tx_chunks + rx_chunks, multi_buffer)?;

        let (rx_size, fill_size) =
            (plan.rx_chunks as u32, (2 * rx_chunks as u32).next_power_of_two());
        // Twice the chunks, because the kernel may complete a batch before it frees the batch's
        // entries in the TX ring. Some drivers refuse tiny rings, even unused ones.
        let tx_size = (2 * tx_chunks as u32).next_power_of_two().max(64);
        sockopt::set_xdp_rx_ring_size(&fd, rx_size)?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, fill_size)?;
        sockopt::set_xdp_tx_ring_size(&fd, tx_size)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, tx_size)?;

        let (file, layout) = (fd.as_fd(), sockopt::xdp_mmap_offsets(&fd)?);
        let fill: Ring<AtomicU64> =
            Ring::map(file, XDP_UMEM_PGOFF_FILL_RING, layout.fr, fill_size)?;
        // In copy mode the kernel leaves a chunk's headroom alone. So that can overlap the end of the
        // chunk before, and a frame in neighbouring chunks then arrives in one piece.
        let stride = if multi_buffer && spare_chunks == 0 { CHUNK_DATA } else { CHUNK };
        // A zero-copy driver looks for chunks as soon as the socket is bound.
        for index in 0..rx_chunks {
            fill.entry(index as u32).store((tx_chunks * CHUNK + index * stride) as u64, Relaxed);
        }
        fill.set_produced(rx_chunks as u32);
        Ok(Self {
            rx: Ring::map(file, XDP_PGOFF_RX_RING, layout.rx, rx_size)?,
            fill,
            tx: Ring::map(file, XDP_PGOFF_TX_RING, layout.tx, tx_size)?,
            completions: Ring::map(file, XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, tx_size)?,
            socket: Socket { fd, memory, zero_copy: false },
            rx_chunks: plan.rx_chunks,
            spare_chunks,
            tx_chunks,
        })
    }

    /// Binds to a queue. It may be tried again after a failure.
    pub fn bind(&self, interface: u32, queue: u32, flags: SocketAddrXdpFlags) -> io::Result<()> {
        Ok(net::bind(&self.socket, &SocketAddrXdp::new(flags, interface, queue))?)
    }

    /// Divides a socket that has been bound.
    pub fn split(self) -> io::Result<(RxHalf, TxHalf)> {
        let Self { socket, rx, fill, tx, completions, rx_chunks, spare_chunks, tx_chunks } = self;
        let zero_copy =
            sockopt::xdp_options(&socket)?.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY);
        let socket = Arc::new(Socket { zero_copy, ..socket });
        Ok((
            RxHalf { ring: rx, fill, chunks: rx_chunks, spare_chunks, socket: socket.clone() },
            TxHalf { ring: tx, completions, chunks: tx_chunks, socket },
        ))
    }
}

/// Maps at least `chunks` chunks, and has the kernel lock them. They may overlap if `unaligned`.
fn register_memory(socket: BorrowedFd<'_>, chunks: usize, unaligned: bool) -> io::Result<Mapping> {
    let on_huge_pages = huge::rounded(chunks).and_then(|chunks| Mapping::huge(chunks * CHUNK).ok());
    let memory = on_huge_pages.map_or_else(|| Mapping::anonymous(chunks * CHUNK), Ok)?;
    let mut flags = XdpUmemRegFlags::empty();
    flags.set(XdpUmemRegFlags::XDP_UMEM_UNALIGNED_CHUNK_FLAG, unaligned);
    let registration = XdpUmemReg {
        addr: memory.start().expose_provenance() as u64,
        len: memory.len() as u64,
        chunk_size: CHUNK as u32,
        headroom: 0,
        flags,
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(socket, registration)?;
    Ok(memory)
}
