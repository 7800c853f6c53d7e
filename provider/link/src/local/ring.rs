//! Two rings of frames in memory that two devices share, one for each direction.
//!
//! The peer can write anything there at any time. So each side keeps its own position privately,
//! every offset is brought within bounds, and a frame is copied out before anyone looks at it.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::peek::{PeekEntry, PeekTable};
use crate::mapping::Mapping;
use crate::{Deliver, MAX_JUMBO_FRAME, Private};

/// Bytes in flight in one direction. A power of two, so that positions can wrap.
pub const CAPACITY: u32 = 1 << 20;
/// A record is a length and a frame, and starts on a cache line.
pub const RECORD_ALIGN: u32 = 64;
const RECORD_HEADER: usize = 8;
const MAX_RECORD: u32 = record_len(MAX_JUMBO_FRAME);

// A ring's control words have a pair of cache lines each.
pub const WRITTEN: usize = 0;
pub const READ: usize = 128;
const AWAKE: usize = 256;
const RECORDS: usize = 384;
/// A record that starts near the end runs on past it, rather than wrapping.
const RING_LEN: usize = RECORDS + CAPACITY as usize + MAX_RECORD as usize;
pub const FILE_LEN: usize = 2 * RING_LEN;
// The peek table maps one page of each ring, and no page is smaller than this.
const _: () = assert!(RING_LEN % 4096 + RECORDS <= 4096);

const fn record_len(frame_len: usize) -> u32 {
    ((RECORD_HEADER + frame_len) as u32).next_multiple_of(RECORD_ALIGN)
}

/// How many frames of `frame_len` bytes a ring holds.
pub fn capacity(frame_len: usize) -> usize {
    ((CAPACITY - MAX_RECORD) / record_len(frame_len)) as usize
}

/// Makes the memory, and returns the file to hand to the peer with this side's ends.
pub fn create(peek_table: &Arc<PeekTable>) -> io::Result<(Private<OwnedFd>, Writer, Reader)> {
    crate::check_file_limit(FILE_LEN as u64)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Private::open(|| fs::memfd_create("rfx-local", flags))?;
    fs::ftruncate(&file, FILE_LEN as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let (writer, reader) = ends(file.as_fd(), 0, RING_LEN, peek_table)?;
    Ok((file, writer, reader))
}

/// The other side's ends of `file`. It refuses a file whose pages could vanish.
pub fn adopt(file: BorrowedFd<'_>, peek_table: &Arc<PeekTable>) -> io::Result<(Writer, Reader)> {
    let sound = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
        && fs::fstat(file)?.st_size == FILE_LEN as _
        && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord;
    if sound { ends(file, RING_LEN, 0, peek_table) } else { Err(io::ErrorKind::InvalidData.into()) }
}

fn ends(
    file: BorrowedFd<'_>,
    outgoing: usize,
    incoming: usize,
    peek_table: &Arc<PeekTable>,
) -> io::Result<(Writer, Reader)> {
    let mapping = Arc::new(Mapping::at(file, 0, FILE_LEN)?);
    let ring = |base| Half { mapping: mapping.clone(), base };
    let writer = Writer { ring: ring(outgoing), written: 0, read: 0 };
    Ok((
        writer,
        Reader { ring: ring(incoming), read: 0.into(), _peek: peek_table.add(file, incoming)? },
    ))
}

/// The half of the shared memory that holds one ring.
struct Half {
    mapping: Arc<Mapping>,
    base: usize,
}

impl Half {
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU32 {
        self.mapping.word(self.base + offset)
    }

    #[inline]
    fn record(&self, position: u32) -> usize {
        self.base + RECORDS + (position % CAPACITY) as usize
    }
}

pub struct Writer {
    ring: Half,
    written: u32,
    /// The reader's position when we last looked.
    read: u32,
}

impl Writer {
    /// Where to build the next frame, unless the ring is full.
    #[inline]
    pub fn buffer(&mut self) -> Option<&mut [u8]> {
        let is_full = |read| self.written.wrapping_sub(read) > CAPACITY - MAX_RECORD;
        if is_full(self.read) {
            self.read = self.ring.word(READ).load(Acquire);
            if is_full(self.read) {
                return None;
            }
        }
        let start = self.ring.record(self.written) + RECORD_HEADER;
        // SAFETY: the ring has one writer, and the reader is done with these bytes. A peer that
        // writes here regardless spoils only a frame for itself.
        Some(unsafe { self.ring.mapping.bytes(start, MAX_JUMBO_FRAME) })
    }

    /// Makes a frame of the first `len` bytes of the last [`buffer`](Self::buffer).
    #[inline]
    pub fn push(&mut self, len: usize) {
        self.ring.mapping.word(self.ring.record(self.written)).store(len as u32, Relaxed);
        self.written = self.written.wrapping_add(record_len(len));
    }

    /// Hands over the frames that were pushed. It takes a cache line from the reader's core, which costs
    /// more than a frame does.
    #[inline]
    pub fn publish(&self) {
        self.ring.word(WRITTEN).store(self.written, Release);
    }

    #[cfg(test)]
    pub fn claim(&self, written: u32) {
        self.ring.word(WRITTEN).store(written, Release);
    }

    /// From the reader's position to ours.
    pub fn unread(&self) -> Range<u32> {
        self.ring.word(READ).load(Relaxed)..self.written
    }

    /// After publishing: whether the reader has to be woken. It says so once for each [`Reader::arm`].
    #[inline]
    pub fn must_wake(&self) -> bool {
        // With the fence in `arm`: either the reader sees the frame, or we see it go to sleep.
        fence(SeqCst);
        let awake = self.ring.word(AWAKE);
        awake.load(Relaxed) == 0 && awake.swap(1, Relaxed) == 0
    }
}

/// It starts out armed. One thread at a time may drain it.
pub struct Reader {
    ring: Half,
    read: AtomicU32,
    _peek: PeekEntry,
}

impl Reader {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ring.word(WRITTEN).load(Acquire) == self.read.load(Relaxed)
    }

    /// Hands up to `limit` frames to `deliver` by way of `buffer`, and returns how many.
    #[inline]
    pub fn drain(
        &self,
        limit: usize,
        buffer: &mut [u8; MAX_JUMBO_FRAME],
        deliver: Deliver,
    ) -> usize {
        let (written, mut count) = (self.ring.word(WRITTEN).load(Acquire), 0);
        while count < limit
            && let read = self.read.load(Relaxed)
            && read != written
        {
            let record = self.ring.record(read);
            let len = MAX_JUMBO_FRAME.min(self.ring.mapping.word(record).load(Relaxed) as usize);
            self.ring.mapping.read(record + RECORD_HEADER, &mut buffer[..len]);
            self.read.store(read.wrapping_add(record_len(len)), Relaxed);
            deliver(&buffer[..len]);
            count += 1;
        }
        if count > 0 {
            self.ring.word(READ).store(self.read.load(Relaxed), Release);
        }
        count
    }

    /// Whether the writer claims a position that no records lead to, so that draining would not end.
    #[cold]
    pub fn is_corrupt(&self) -> bool {
        let ahead = self.ring.word(WRITTEN).load(Acquire).wrapping_sub(self.read.load(Relaxed));
        !ahead.is_multiple_of(RECORD_ALIGN) || ahead > CAPACITY
    }

    /// Asks to be woken for the next frame. Returns false if one waits already.
    pub fn arm(&self) -> bool {
        self.ring.word(AWAKE).store(0, Relaxed);
        fence(SeqCst);
        self.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pop(reader: &Reader) -> Option<Vec<u8>> {
        let mut frame = None;
        reader.drain(1, &mut [0; _], &mut |it| frame = Some(it.to_vec()));
        frame
    }

    fn send(writer: &mut Writer, len: usize) {
        writer.push(len);
        writer.publish();
    }

    fn joined() -> (Private<OwnedFd>, Writer, Reader) {
        joined_in(&PeekTable::new(2).unwrap())
    }

    fn joined_in(table: &Arc<PeekTable>) -> (Private<OwnedFd>, Writer, Reader) {
        let (file, writer, _) = create(table).unwrap();
        let (_, reader) = adopt(file.as_fd(), table).unwrap();
        (file, writer, reader)
    }

    #[test]
    fn a_full_ring_gives_back_every_frame_across_the_wrap() {
        let (_, mut writer, reader) = joined();
        let frame = |number: usize| vec![number as u8; number * 37 % (MAX_JUMBO_FRAME + 1)];
        let (mut pushed, mut popped) = (0, 0);
        for _ in 0..10 {
            while let Some(buffer) = writer.buffer() {
                let frame = frame(pushed);
                buffer[..frame.len()].copy_from_slice(&frame);
                send(&mut writer, frame.len());
                pushed += 1;
            }
            while let Some(got) = pop(&reader) {
                assert!(!reader.is_corrupt());
                assert!(got == frame(popped), "frame {popped}");
                popped += 1;
            }
        }
        assert!(pushed == popped && popped > 2000);
    }

    #[test]
    fn a_peek_sees_the_frames_of_each_ring_for_as_long_as_it_has_a_reader() {
        let table = PeekTable::new(3).unwrap();
        let (_, mut kept_writer, kept_reader) = joined_in(&table);
        for _ in 0..10 {
            let (_, mut writer, reader) = joined_in(&table);
            assert!(!table.has_frames());
            send(&mut kept_writer, 60);
            assert!(table.has_frames());
            pop(&kept_reader).unwrap();
            assert!(!table.has_frames());
            send(&mut writer, 60);
            assert!(table.has_frames());
            drop(reader);
            assert!(!table.has_frames());
        }
    }

    #[test]
    fn the_reader_is_woken_once_for_each_time_it_arms() {
        let (_, mut writer, reader) = joined();
        send(&mut writer, 60);
        assert_eq!([writer.must_wake(), writer.must_wake()], [true, false]);
        assert!(!reader.arm());
        pop(&reader).unwrap();
        assert!(reader.arm() && writer.must_wake());
    }

    #[test]
    fn garbage_from_the_peer_stays_within_bounds() {
        let (file, mut writer, reader) = joined();
        rustix::io::pwrite(&file, &vec![0xff; FILE_LEN], 0).unwrap();
        for _ in 0..1000 {
            if writer.buffer().is_some() {
                send(&mut writer, MAX_JUMBO_FRAME);
            }
            assert!(pop(&reader).is_none_or(|frame| frame.len() == MAX_JUMBO_FRAME));
        }
    }

    #[test]
    fn memory_that_could_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, FILE_LEN as u64).unwrap();
        assert!(adopt(file.as_fd(), &PeekTable::new(1).unwrap()).is_err());
    }
}
