//! The memory in which a device counts.
//!
//! Under `rfx run --require-traffic` that is a file in memory, which the command is sent. So it
//! learns the last counts however the process ends, and counting costs no more than otherwise.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::{env, slice};

use rfx_link::{Private, check_file_limit};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use super::{Counts, NAMES};
use crate::sys;

/// Lists the Unix sockets that want the counts, with colons between.
///
/// A device sends each one packet, and hangs up when it closes. That has the counters' names with
/// spaces between, and a file of rows. A row has a `u64` for each name, and is padded to 128 bytes.
pub const TALLY: &str = "RFX_TALLY";

/// One row of a device's counts.
#[derive(Debug, Clone)]
pub(crate) struct Row {
    /// The data path goes straight here.
    counts: NonNull<Counts>,
    block: Arc<Block>,
}

impl Row {
    pub fn is_reported(&self) -> bool {
        matches!(*self.block, Block::Reported(_))
    }
}

// SAFETY: the counts are atomics, and stay in place for as long as the block.
unsafe impl Send for Row {}
// SAFETY: as for `Send`.
unsafe impl Sync for Row {}

impl Deref for Row {
    type Target = Counts;

    #[inline]
    fn deref(&self) -> &Counts {
        // SAFETY: the block is alive.
        unsafe { self.counts.as_ref() }
    }
}

/// Rows of zeros.
pub(super) fn rows(count: usize) -> Vec<Row> {
    let block = Arc::new(match Reported::new(count) {
        Some(reported) => Block::Reported(reported),
        None => Block::Private((0..count).map(|_| Counts::default()).collect()),
    });
    let all = match &*block {
        Block::Private(rows) => rows,
        Block::Reported(reported) => reported.rows(),
    };
    all.iter().map(|counts| Row { counts: counts.into(), block: block.clone() }).collect()
}

#[derive(Debug)]
enum Block {
    Private(Box<[Counts]>),
    Reported(Reported),
}

#[derive(Debug)]
struct Reported {
    address: usize,
    count: usize,
    _connections: Vec<Private<OwnedFd>>,
}

impl Reported {
    /// `None` if nobody asks. A tally that cannot be reached stays short, and so errs towards failure.
    fn new(count: usize) -> Option<Self> {
        let sockets = env::var_os(TALLY).filter(|_| !sys::is_setuid())?;
        let len = count * size_of::<Counts>();
        let file = sealed_file(len as u64).ok()?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, &file, 0) }.ok()?;
        let connections = env::split_paths(&sockets).filter_map(|path| report(&path, &file).ok());
        Some(Self {
            address: start.expose_provenance(),
            count,
            _connections: connections.collect(),
        })
    }

    fn rows(&self) -> &[Counts] {
        // SAFETY: the mapping is aligned and this long, the file cannot shrink, and any bits will do.
        unsafe {
            slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.count)
        }
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        let (start, len) = (self.rows().as_ptr(), size_of_val(self.rows()));
        // SAFETY: the mapping is ours, and no row is left.
        let _ = unsafe { munmap(start.cast_mut().cast(), len) };
    }
}

fn sealed_file(len: u64) -> io::Result<Private<OwnedFd>> {
    check_file_limit(len)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Private::open(|| memfd_create(c"rfx-counts", flags))?;
    ftruncate(&file, len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// It never waits: the packet is queued even before the command accepts the connection.
fn report(path: &Path, file: impl AsFd) -> io::Result<Private<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Private::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
    })?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let (files, mut space) =
        ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(
        &socket,
        &[IoSlice::new(NAMES.join(" ").as_bytes())],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(socket)
}
