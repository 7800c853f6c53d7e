//! What the program holds when it has opened one of our nodes, or made it its working directory.
//!
//! That is a real file with no name, whose time of modification says which node it stands for. So
//! the kernel does all the bookkeeping through `dup`, `fork`, `exec` and `close`.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;
use std::{env, mem, process};

use rfx_link::check_file_limit;
use rfx_link::descriptors::briefly;
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags, Stat, Timespec, Timestamps};
use rustix::io::{DupFlags, FdFlags, fcntl_getfd, fcntl_setfd};

use super::tree::{Kind, Node, Tree};
use crate::boundary::{Errno, Result, ensure};
use crate::interpose::FdSet;

/// The nanoseconds of a stand-in's time. Its seconds are the node's id.
const MARK: i64 = 0x0072_6678;

/// The descriptors under which an attribute has been opened.
pub static ATTRIBUTES: FdSet = FdSet::new();
/// Whether the working directory has ever been a stand-in. It is never cleared, since the child of
/// a `vfork` would clear its parent's.
static ENTERED: AtomicBool = AtomicBool::new(false);

#[used]
// SAFETY: the section holds functions of this type.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn look_around() {
        ENTERED.fetch_or(fs::stat(c".").is_ok_and(|status| id_in(&status).is_some()), Relaxed);
    }
    look_around
};

/// The node that a file with this many links and this time of modification stands for.
#[inline]
pub fn id(links: u64, seconds: i64, nanoseconds: i64) -> Option<u32> {
    (links == 0 && nanoseconds == MARK).then_some(seconds as u32)
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between architectures")]
fn id_in(status: &Stat) -> Option<u32> {
    id(status.st_nlink as u64, status.st_mtime as i64, status.st_mtime_nsec as i64)
}

pub fn id_of(fd: c_int) -> Option<u32> {
    // SAFETY: it is the caller's for this call, and the kernel refuses a bad one.
    let fd = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
    id_in(&fs::fstat(fd).ok()?)
}

#[inline]
pub fn working_directory() -> Option<u32> {
    ENTERED.load(Relaxed).then(|| id_in(&fs::stat(c".").ok()?))?
}

fn mark(fd: impl AsFd, node: &Node) -> io::Result<()> {
    let time = Timespec { tv_sec: node.id().into(), tv_nsec: MARK };
    Ok(fs::futimens(fd, &Timestamps { last_access: time, last_modification: time })?)
}

/// As `open` with these flags.
pub fn open(node: &Node, flags: c_int) -> Result<c_int> {
    let has = |flag| flags & flag == flag;
    let only_reads = flags & (libc::O_ACCMODE | libc::O_TRUNC) == libc::O_RDONLY;
    ensure(!has(libc::O_CREAT | libc::O_EXCL), Errno(libc::EEXIST))?;
    ensure(!has(libc::O_DIRECTORY) || node.is_directory(), Errno(libc::ENOTDIR))?;
    let text = match node.kind {
        _ if has(libc::O_PATH) => String::new(),
        Kind::Directory | Kind::Root if only_reads => String::new(),
        Kind::Directory | Kind::Root => return Err(Errno(libc::EISDIR)),
        Kind::Link(_) => return Err(Errno(libc::ELOOP)),
        Kind::Attribute(attribute) if only_reads => attribute.read()? + "\n",
        Kind::Attribute(_) => return Err(Errno(libc::EACCES)),
        Kind::Verbs => {
            let flags = OFlags::from_bits_retain(flags.cast_unsigned());
            return Ok(fs::open(c"/dev/null", flags, Mode::empty())
                .map_err(io::Error::from)?
                .into_raw_fd());
        }
        // Whatever we gave would swallow its commands.
        Kind::ConnectionManager => return Err(Errno(libc::ENODEV)),
    };
    let fd = briefly(|| -> io::Result<_> {
        let fd = file_holding(&text, node)?;
        if !has(libc::O_CLOEXEC) {
            fcntl_setfd(&fd, FdFlags::empty())?;
        }
        Ok(fd.into_raw_fd())
    })?;
    if !text.is_empty() {
        ATTRIBUTES.insert(fd);
    }
    Ok(fd)
}

fn file_holding(text: &str, node: &Node) -> io::Result<OwnedFd> {
    let in_memory = || -> io::Result<_> {
        check_file_limit(text.len() as u64)?;
        let mut fd = fs::memfd_create(c"rfx", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        if !text.is_empty() {
            rustix::io::pwrite(&fd, text.as_bytes(), 0)?;
        }
        fs::fcntl_add_seals(&fd, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
        mark(&fd, node)?;
        // Even a write that the seals refuse would change its time.
        let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
        // Reading a directory must fail, rather than find it empty.
        let flags = OFlags::CLOEXEC | if text.is_empty() { OFlags::PATH } else { OFlags::RDONLY };
        if let Ok(read_only) = fs::open(path, flags, Mode::empty()) {
            // The number stays the lowest that was free, as `open` promises.
            rustix::io::dup3(read_only, &mut fd, DupFlags::CLOEXEC)?;
        }
        Ok(fd)
    };
    // `ulimit -f` applies even to a file in memory. Every text is far shorter than a pipe.
    in_memory().or_else(|_| {
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(text.as_bytes())?;
        Ok(reader.into())
    })
}

/// If `fd` is an attribute, gives it the present value, as sysfs does for a read from the start.
pub fn refresh(fd: c_int) -> Result<()> {
    let node = id_of(fd).and_then(|id| Tree::current().with_id(id));
    let Some(node @ Node { kind: Kind::Attribute(attribute), .. }) = node else {
        ATTRIBUTES.remove(fd);
        return Ok(());
    };
    let text = attribute.read()? + "\n";
    // SAFETY: it is the caller's for this call, and is not closed here.
    let mut old = mem::ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    Ok(briefly(|| -> io::Result<()> {
        let mut flags = DupFlags::empty();
        flags.set(DupFlags::CLOEXEC, fcntl_getfd(&*old)?.contains(FdFlags::CLOEXEC));
        Ok(rustix::io::dup3(file_holding(&text, &node)?, &mut old, flags)?)
    })?)
}

/// As `chdir`. Only a real directory will do for that, so this makes one and removes it at once.
pub fn enter(node: &Node) -> Result<c_int> {
    ensure(node.is_directory(), Errno(libc::ENOTDIR))?;
    let variables = ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(env::var_os);
    let mut places = ["/dev/shm".into()].into_iter().chain(variables).chain(["/tmp".into()]);
    let directory = places.find_map(|place| removed_directory(&PathBuf::from(place), node).ok());
    ENTERED.store(true, Relaxed);
    rustix::process::fchdir(directory.ok_or(Errno(libc::EROFS))?).map_err(io::Error::from)?;
    Ok(0)
}

fn removed_directory(place: &Path, node: &Node) -> io::Result<File> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let path = place.join(format!("rfx-{}-{}", process::id(), now.as_nanos()));
    fs::mkdir(&path, Mode::from_raw_mode(0o755))?;
    let opened =
        fs::open(&path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    fs::rmdir(&path)?;
    let directory = opened?;
    mark(&directory, node)?;
    // Not every file system keeps nanoseconds, or counts the links of a directory.
    match id_in(&fs::fstat(&directory)?) {
        Some(_) => Ok(directory.into()),
        None => Err(io::ErrorKind::Unsupported.into()),
    }
}
