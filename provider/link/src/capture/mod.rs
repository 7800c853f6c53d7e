//! Records a device's frames in a pcapng file, which other processes may be writing too.
//!
//! Nothing is buffered: each frame is appended under the file's lock before it is sent or acted on.
//! So cause precedes effect across processes, and no way of exiting loses a frame.

mod pcapng;

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rfx_wire::FrameView;
use rustix::process::geteuid;

use self::pcapng::Direction;
use crate::file_limit::{check_file_limit, file_limit};
use crate::fork::Private;
use crate::sync::Mutex;
use crate::sys::without_cancellation;
use crate::{
    Backlog, Build, Busy, Deliver, Error, Link, Links, Offload, RxQueue, TxQueue, UdpLinks,
};

/// More than any frame and the closing note take. Writers stop this far from the limit.
const MARGIN: u64 = 1 << 17;
/// A fatal signal ends a write only between pages.
const PAGE: u64 = 4096;
/// The local link's interface in a capture.
const LOCAL: u32 = 2;

#[derive(Debug)]
pub struct Capture {
    path: PathBuf,
    writer: Mutex<Writer>,
    stopped: OnceLock<String>,
}

#[derive(Debug)]
struct Writer {
    file: Private<File>,
    limit: u64,
    buffer: Vec<u8>,
}

impl Capture {
    pub const DEFAULT_LIMIT: u64 = 1 << 30;

    /// Goes on with the capture at `path`, or begins one. It never grows past `limit` bytes.
    pub fn open(path: &Path, limit: u64) -> Result<Arc<Self>, Error> {
        let limit = limit.min(file_limit());
        let file = prepare(path, false).map_err(refusal(path))?;
        let writer = Mutex::new(Writer { file, limit, buffer: Vec::new() });
        Ok(Arc::new(Self { path: path.into(), writer, stopped: OnceLock::new() }))
    }

    /// Makes `path` a capture with no frames. Whoever is writing to it goes on from there.
    pub fn restart(path: &Path) -> Result<(), Error> {
        prepare(path, true).map(drop).map_err(refusal(path))
    }

    /// Has every frame of `links` recorded.
    pub fn tap(self: &Arc<Self>, links: &mut Links) {
        self.tap_each([links.xdp.as_mut(), Some(&mut links.packet), Some(&mut links.local)]);
    }

    /// As [`Self::tap`]. Every capture has the same three interfaces, so that any can be continued. The UDP
    /// link's frames stand under that of the packet link, which is the other way through the kernel.
    pub fn tap_udp(self: &Arc<Self>, links: &mut UdpLinks) {
        self.tap_each([None, Some(&mut links.udp), Some(&mut links.local)]);
    }

    /// These frames too stand under the packet link's interface.
    pub fn tap_offload(self: &Arc<Self>, offload: &mut Offload) {
        self.tap_each([None, Some(&mut offload.link), None]);
    }

    fn tap_each(self: &Arc<Self>, links: [Option<&mut Link>; 3]) {
        for (interface, link) in (0..).zip(links) {
            let Some(link) = link else { continue };
            link.wrap_rx(|queue| Tap { queue, capture: self.clone(), interface });
            link.wrap_tx(|queue| Tap { queue, capture: self.clone(), interface });
        }
    }

    /// Why frames are no longer recorded, with the remedy.
    pub fn stopped(&self) -> Option<&str> {
        self.stopped.get().map(String::as_str)
    }

    fn record(&self, interface: u32, direction: Direction, frame: &[u8]) {
        // The local link carries no ICRC, and a reader would take that for damage.
        let sealed = (interface == LOCAL).then(|| with_icrc(frame)).flatten();
        let frame = sealed.as_deref().unwrap_or(frame);
        if self.stopped.get().is_none()
            && let Err(cause) =
                without_cancellation(|| self.writer.lock().record(interface, direction, frame))
        {
            let remedy = match cause.kind() {
                io::ErrorKind::FileTooLarge => "raise it with --capture-limit",
                _ => "choose another file",
            };
            let path = &self.path;
            let _ = self.stopped.set(format!("the capture {path:?} ends early: {cause}; {remedy}"));
        }
    }
}

fn with_icrc(frame: &[u8]) -> Option<Vec<u8>> {
    let (view, mut sealed) = (FrameView::check_envelope(frame).ok()?, frame.to_vec());
    view.envelope().seal(&mut sealed, view.packet().len());
    Some(sealed)
}

fn refusal(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Capture { path: path.into(), cause }
}

/// Opens the file, and sees to it that it starts with our header and that only we can read it.
fn prepare(path: &Path, afresh: bool) -> io::Result<Private<File>> {
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let opened = Private::open(|| options.open(path));
    let file = opened.map_err(|error| match error.raw_os_error() {
        Some(libc::ELOOP) => io::Error::other("it is a symbolic link"),
        _ => error,
    })?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != geteuid().as_raw() {
        return Err(io::Error::other("it is not a regular file of this user's"));
    }
    locked(&file, |mut file| {
        let header = pcapng::header();
        let mut found = vec![0; header.len()];
        let len = file.read_at(&mut found, 0)?;
        if len > 0 && found != header {
            return Err(io::Error::other("it holds something other than a capture by rfx"));
        }
        // A new mode would not shut out whoever has it open already.
        if metadata.mode() & 0o077 != 0 {
            return Err(io::Error::other("its mode lets other users open it"));
        }
        check_file_limit(header.len() as u64)?;
        if len == 0 {
            file.write_all(&header)?;
        } else if afresh {
            file.set_len(header.len() as u64)?;
        }
        Ok(())
    })?;
    Ok(file)
}

fn locked(file: &File, work: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    while let Err(error) = file.lock() {
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    work(file).and(file.unlock())
}

impl Writer {
    fn record(&mut self, interface: u32, direction: Direction, frame: &[u8]) -> io::Result<()> {
        let Self { file, limit, buffer } = self;
        locked(file, |mut file| {
            let end = drop_torn_block(file)?;
            buffer.clear();
            if end + MARGIN > *limit {
                end_with_note(file, end, *limit)?;
                let why = format!("it reached its limit of {} MiB", *limit >> 20);
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
            }
            if end == 0 {
                // Someone has emptied the file.
                buffer.extend(pcapng::header());
            }
            pcapng::packet(buffer, interface, direction, frame);
            file.write_all(buffer).inspect_err(|_| _ = file.set_len(end))
        })
    }
}

/// Removes what a killed writer left of its last block, and returns the file's length.
fn drop_torn_block(file: &File) -> io::Result<u64> {
    let word = |at: u64| {
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, at).ok().map(|()| u64::from(u32::from_le_bytes(bytes)))
    };
    // A block has its length in its second word and in its last.
    let block_at =
        |at: u64| word(at + 4).filter(|&len| len >= 12 && word(at + len - 4) == Some(len));
    let len = file.metadata()?.len();
    let last = || {
        word(len.checked_sub(4)?)
            .filter(|&last| len.checked_sub(last).and_then(block_at) == Some(last))
    };
    if !len.is_multiple_of(PAGE) || last().is_some() {
        return Ok(len);
    }
    let mut end = 0;
    while let Some(block) = block_at(end) {
        end += block;
    }
    file.set_len(end)?;
    Ok(end)
}

/// Ends a full file with a note that says so, unless another writer has or there is no room.
fn end_with_note(mut file: &File, end: u64, limit: u64) -> io::Result<()> {
    let note = pcapng::note("rfx stopped capturing here, at the size limit");
    let mut tail = note.clone();
    let read = file.read_exact_at(&mut tail, end.saturating_sub(note.len() as u64));
    let is_closed = read.is_ok() && tail == note;
    if is_closed || end + note.len() as u64 > limit { Ok(()) } else { file.write_all(&note) }
}

/// Records the frames that pass through `queue`.
struct Tap<Q: ?Sized> {
    queue: Arc<Q>,
    capture: Arc<Capture>,
    interface: u32,
}

impl RxQueue for Tap<dyn RxQueue> {
    fn has_frames(&self) -> bool {
        self.queue.has_frames()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        self.queue.receive(&mut |frame| {
            self.capture.record(self.interface, Direction::In, frame);
            deliver(frame);
        })
    }
}

impl TxQueue for Tap<dyn TxQueue> {
    fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize {
        self.queue.transmit(qpn, max_len, limit, &mut |buffer| {
            build(buffer)
                .inspect(|&len| self.capture.record(self.interface, Direction::Out, &buffer[..len]))
        })
    }

    fn flush(&self) -> bool {
        self.queue.flush()
    }

    fn backlog(&self) -> Option<Backlog> {
        self.queue.backlog()
    }

    fn unread(&self, qpn: u32) -> Option<Range<u32>> {
        self.queue.unread(qpn)
    }
}
