//! An AF_XDP socket straight on the kernel's interface. It shares no ring code with rfx, whose cost
//! a comparison would otherwise hide. Its mappings last as long as the process.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use libc::{c_int, xdp_desc};

/// Entries in each ring, and chunks in each direction: first RX, then TX.
const RING: u32 = 512;
const CHUNK: usize = 4096;
/// What the kernel's headroom leaves of a chunk.
const RX_CHUNK_DATA: usize = CHUNK - 256;
const MEMORY: usize = 2 * RING as usize * CHUNK;
const XDP_PKT_CONTD: u32 = 1;

pub struct Socket {
    fd: OwnedFd,
    rx: Ring<xdp_desc>,
    tx: Ring<xdp_desc>,
    fill: Ring<u64>,
    completion: Ring<u64>,
}

impl Socket {
    /// Binds to queue 0, for frames that start with `headers` and have up to `bytes` bytes.
    pub fn open(interface: u32, headers: &[u8], bytes: usize) -> io::Result<Self> {
        assert!(headers.len() <= CHUNK);
        // SAFETY: the call takes no pointer, and nothing else owns a new descriptor.
        let fd =
            unsafe { OwnedFd::from_raw_fd(check(libc::socket(libc::AF_XDP, libc::SOCK_RAW, 0))?) };
        let raw = fd.as_raw_fd();

        let memory = map(MEMORY, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)?;
        for chunk in RING as usize..2 * RING as usize {
            // SAFETY: the chunk is within the new mapping, and the headers fit it.
            unsafe { memory.add(chunk * CHUNK).copy_from(headers.as_ptr(), headers.len()) };
        }
        // The oldest form of `struct xdp_umem_reg`: address, length, chunk size and headroom.
        #[repr(C)]
        struct Registration(u64, u64, u32, u32);
        set(raw, libc::XDP_UMEM_REG, Registration(memory as u64, MEMORY as u64, CHUNK as u32, 0))?;
        for ring in [
            libc::XDP_RX_RING,
            libc::XDP_TX_RING,
            libc::XDP_UMEM_FILL_RING,
            libc::XDP_UMEM_COMPLETION_RING,
        ] {
            set(raw, ring, RING)?;
        }

        let offsets = ring_offsets(raw)?;
        let socket = Self {
            rx: Ring::map(raw, offsets.rx, libc::XDP_PGOFF_RX_RING)?,
            tx: Ring::map(raw, offsets.tx, libc::XDP_PGOFF_TX_RING)?,
            fill: Ring::map(raw, offsets.fr, libc::XDP_UMEM_PGOFF_FILL_RING as libc::off_t)?,
            completion: Ring::map(raw, offsets.cr, libc::XDP_UMEM_PGOFF_COMPLETION_RING as _)?,
            fd,
        };
        for chunk in 0..RING {
            // SAFETY: the kernel reads no entry before the producer index passes it.
            unsafe { socket.fill.entry(chunk).write(u64::from(chunk) * CHUNK as u64) };
        }
        socket.fill.producer.store(RING, Release);

        let multi_buffer = if bytes > RX_CHUNK_DATA { libc::XDP_USE_SG } else { 0 };
        bind(raw, interface, libc::XDP_COPY | multi_buffer)?;
        Ok(socket)
    }

    /// Sends `count` frames of `bytes` bytes, which together must fit the ring.
    pub fn send(&mut self, count: u64, bytes: usize) -> io::Result<()> {
        let mut head = self.tx.producer.load(Relaxed);
        for _ in 0..count {
            for left in (1..=bytes).rev().step_by(CHUNK) {
                let descriptor = xdp_desc {
                    addr: u64::from(RING + head % RING) * CHUNK as u64,
                    len: left.min(CHUNK) as u32,
                    options: if left > CHUNK { XDP_PKT_CONTD } else { 0 },
                };
                // SAFETY: the last call left the ring empty, so the kernel is not reading it.
                unsafe { self.tx.entry(head).write(descriptor) };
                head = head.wrapping_add(1);
            }
        }
        self.tx.producer.store(head, Release);

        while self.tx.consumer.load(Acquire) != head {
            let fd = self.fd.as_raw_fd();
            // SAFETY: both buffers are empty.
            let sent =
                unsafe { libc::sendto(fd, ptr::null(), 0, libc::MSG_DONTWAIT, ptr::null(), 0) };
            if let Err(error) = check(sent as c_int)
                && error.raw_os_error() != Some(libc::EAGAIN)
            {
                return Err(error);
            }
            // The chunks never change, so there is nothing to reclaim.
            self.completion.consumer.store(self.completion.producer.load(Acquire), Release);
        }
        Ok(())
    }

    /// Discards the frames that have arrived, and returns how many.
    pub fn receive(&mut self) -> u64 {
        let (mut at, end) = (self.rx.consumer.load(Relaxed), self.rx.producer.load(Acquire));
        if at == end {
            return 0;
        }
        let (mut refill, mut frames) = (self.fill.producer.load(Relaxed), 0);
        while at != end {
            // SAFETY: the kernel has published the RX entry, and has taken a fill entry for it.
            unsafe {
                let descriptor = self.rx.entry(at).read();
                self.fill.entry(refill).write(descriptor.addr & !(CHUNK as u64 - 1));
                frames += u64::from(descriptor.options & XDP_PKT_CONTD == 0);
            }
            (at, refill) = (at.wrapping_add(1), refill.wrapping_add(1));
        }
        self.rx.consumer.store(at, Release);
        self.fill.producer.store(refill, Release);
        frames
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

struct Ring<T> {
    producer: &'static AtomicU32,
    consumer: &'static AtomicU32,
    entries: *mut T,
}

impl<T> Ring<T> {
    fn map(socket: RawFd, offsets: libc::xdp_ring_offset, page: libc::off_t) -> io::Result<Self> {
        let len = offsets.desc as usize + RING as usize * size_of::<T>();
        let base = map(len, libc::MAP_SHARED, socket, page)?;
        // SAFETY: the kernel gave these offsets into a mapping that is never removed, and treats
        // both indices as atomics.
        unsafe {
            Ok(Self {
                producer: AtomicU32::from_ptr(base.add(offsets.producer as usize).cast()),
                consumer: AtomicU32::from_ptr(base.add(offsets.consumer as usize).cast()),
                entries: base.add(offsets.desc as usize).cast(),
            })
        }
    }

    fn entry(&self, index: u32) -> *mut T {
        self.entries.wrapping_add((index % RING) as usize)
    }
}

pub fn interface_index(name: &str) -> io::Result<u32> {
    let name = CString::new(name)?;
    // SAFETY: the name is terminated.
    match unsafe { libc::if_nametoindex(name.as_ptr()) } {
        0 => Err(io::Error::last_os_error()),
        index => Ok(index),
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn map(len: usize, flags: c_int, fd: RawFd, offset: libc::off_t) -> io::Result<*mut u8> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_POPULATE);
    // SAFETY: the kernel picks the address, so no existing memory is affected.
    match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, fd, offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address.cast()),
    }
}

fn set<T>(socket: RawFd, option: c_int, value: T) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: `value` is readable for `len` bytes.
    check(unsafe { libc::setsockopt(socket, libc::SOL_XDP, option, value, len) }).map(drop)
}

fn ring_offsets(socket: RawFd) -> io::Result<libc::xdp_mmap_offsets> {
    let mut len = size_of::<libc::xdp_mmap_offsets>() as libc::socklen_t;
    // SAFETY: the struct holds only integers, and is writable for `len` bytes.
    unsafe {
        let mut offsets: libc::xdp_mmap_offsets = mem::zeroed();
        let value = (&raw mut offsets).cast();
        check(libc::getsockopt(socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS, value, &mut len))?;
        Ok(offsets)
    }
}

/// Waits up to a few seconds for the kernel to free the queue's previous socket.
fn bind(socket: RawFd, interface: u32, flags: u16) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags,
        sxdp_ifindex: interface,
        sxdp_queue_id: 0,
        sxdp_shared_umem_fd: 0,
    };
    let len = size_of_val(&address) as libc::socklen_t;
    for _ in 0..300 {
        // SAFETY: `address` is readable for `len` bytes.
        match check(unsafe { libc::bind(socket, (&raw const address).cast(), len) }) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                thread::sleep(Duration::from_millis(10));
            }
            result => return result.map(drop),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EBUSY))
}
