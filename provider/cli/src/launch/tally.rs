//! Sums up the counters of every device that the program and its descendants open.
//!
//! They report to a socket in the file system, which they can reach from another network namespace
//! and as another user. Only they know its name. [`rfx_rnic::stat::TALLY`] has the protocol.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rfx_rnic::stat::TALLY;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Debug, Default)]
pub struct Totals {
    /// How many times a device was opened.
    pub devices: usize,
    counters: BTreeMap<String, u64>,
}

impl Totals {
    /// The sum of the counters whose names end like this.
    pub fn ending_in(&self, suffix: &str) -> u64 {
        let matching = self.counters.iter().filter(|(name, _)| name.ends_with(suffix));
        matching.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    fn add(&mut self, device: &Device) {
        let Some((names, file)) = &device.report else { return };
        let mut rows = vec![0; 1 << 16];
        let len = file.read_at(&mut rows, 0).unwrap_or(0);
        let row_len = (names.split(' ').count() * size_of::<u64>()).next_multiple_of(128);
        for row in rows[..len].chunks(row_len) {
            for (name, count) in names.split(' ').zip(row.as_chunks().0) {
                let total = self.counters.entry(name.into()).or_default();
                *total = total.saturating_add(u64::from_ne_bytes(*count));
            }
        }
        self.devices += 1;
    }
}

struct Device {
    connection: OwnedFd,
    /// Keeps a descriptor's number free until the report comes.
    room: Option<OwnedFd>,
    /// The counters' names, and the file that holds them.
    report: Option<(String, File)>,
}

impl Device {
    /// Takes in what it has sent, and returns whether it is still open.
    fn listen(&mut self) -> bool {
        if net::recv(&self.connection, &mut [0u8; 1], RecvFlags::PEEK) == Err(Errno::AGAIN) {
            return true;
        }
        self.room = None;
        let (mut names, mut space) =
            ([0; 1 << 14], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut names)];
        let len = match net::recvmsg(&self.connection, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
        {
            Ok(message) => message.bytes,
            Err(error) => return error == Errno::AGAIN,
        };
        if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() {
            self.report = files
                .next()
                .map(|file| (String::from_utf8_lossy(&names[..len]).into(), file.into()));
        }
        len > 0
    }
}

/// Removed when dropped.
struct Directory(PathBuf);

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub struct Tally {
    listener: OwnedFd,
    socket: PathBuf,
    _directory: Directory,
    open: Vec<Device>,
    closed: Totals,
}

impl Tally {
    pub fn new() -> io::Result<Self> {
        // `TMPDIR` may be closed to a child that becomes another user.
        Self::within(Path::new("/tmp")).or_else(|error| {
            let others = [env::temp_dir(), "/dev/shm".into()];
            others.iter().find_map(|place| Self::within(place).ok()).ok_or(error)
        })
    }

    fn within(place: &Path) -> io::Result<Self> {
        let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        let path = std::path::absolute(place)?.join(format!("rfx-{:016x}", random()?));
        let (public, socket) =
            (path.join("tally"), path.join(format!("{:016x}{:016x}", random()?, random()?)));
        SocketAddrUnix::new(&socket)?;
        env::join_paths([&socket]).map_err(io::Error::other)?;

        DirBuilder::new().mode(0o700).create(&path)?;
        let directory = Directory(path);
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        // Every user can read the name that a socket was bound to, in `/proc/net/unix`.
        net::bind(&listener, &SocketAddrUnix::new(&public)?)?;
        fs::rename(public, &socket)?;
        net::listen(&listener, i32::MAX)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        fs::set_permissions(&directory.0, Permissions::from_mode(0o711))?;
        Ok(Self {
            listener,
            socket,
            _directory: directory,
            open: Vec::new(),
            closed: Totals::default(),
        })
    }

    /// The variable that has devices report here, and to any `rfx run` around this one.
    pub fn variable(&self) -> (&'static str, OsString) {
        let mut value = self.socket.clone().into_os_string();
        env::var_os(TALLY).inspect(|outer| value.extend([":".as_ref(), outer.as_os_str()]));
        (TALLY, value)
    }

    /// Takes reports until `other` is readable. Nothing that goes wrong here may end the program.
    pub fn serve_until(&mut self, other: BorrowedFd) {
        const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
        loop {
            let is_stuck = !self.catch_up();
            let connections = self.open.iter().map(|device| device.connection.as_fd());
            let listener = (!is_stuck).then(|| self.listener.as_fd());
            let all = [other].into_iter().chain(listener).chain(connections);
            let mut all: Vec<_> =
                all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            if poll(&mut all, is_stuck.then_some(&RETRY)).is_err() {
                let _ = rustix::thread::nanosleep(&RETRY);
            }
            if !all[0].revents().is_empty() {
                return;
            }
        }
    }

    /// Returns false if devices may be waiting for want of descriptors. Their reports keep.
    fn catch_up(&mut self) -> bool {
        loop {
            for closed in self.open.extract_if(.., |device| !device.listen()) {
                self.closed.add(&closed);
            }
            // The kernel would drop a report's file that found no number free.
            let Ok(room) = self.listener.try_clone() else { return false };
            match net::accept_with(&self.listener, FLAGS) {
                Ok(connection) => {
                    self.open.push(Device { connection, room: Some(room), report: None })
                }
                Err(error) => return error == Errno::AGAIN,
            }
        }
    }

    /// A device that is still open counts as it is now.
    pub fn finish(mut self) -> Totals {
        loop {
            let is_complete = self.catch_up() || self.open.is_empty();
            self.open.drain(..).for_each(|device| self.closed.add(&device));
            if is_complete {
                return self.closed;
            }
        }
    }
}
