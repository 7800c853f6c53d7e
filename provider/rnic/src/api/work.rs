//! Describing work for a send queue.

use rfx_transport::{Atomic, Binding, Data, SendFlags, SendOp, SendRequest, SgList, Sge};

use crate::{Access, Remote};

/// A range of registered memory, from [`MemoryRegion::slice`](crate::MemoryRegion::slice).
///
/// It only names the range. The device checks it each time it is used.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let region = domain.allocate(4096, Access::LOCAL_WRITE)?;
/// let header = Work::send(region.slice(..64));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slice(pub(crate) Sge);

impl Slice {
    /// `len` bytes at `addr` of the region that has `key`.
    #[inline]
    pub fn new(addr: u64, len: u32, key: u32) -> Self {
        Self(Sge { addr, len, key })
    }

    #[inline(always)]
    pub(crate) fn list(slices: impl IntoIterator<Item = Self>) -> SgList {
        slices.into_iter().map(|slice| slice.0).collect()
    }
}

/// The local bytes of a send: slices of registered memory, or plain bytes that are copied at once
/// and sent inline.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let region = domain.allocate(4096, Access::LOCAL_WRITE)?;
/// let gathered = Buffers::from([region.slice(..16), region.slice(1024..)]);
/// let inline = Buffers::from(b"copied at once");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Buffers(Data);

impl FromIterator<Slice> for Buffers {
    #[inline(always)]
    fn from_iter<T: IntoIterator<Item = Slice>>(slices: T) -> Self {
        Self(Data::Registered(Slice::list(slices)))
    }
}

/// Inline bytes, gathered from several pieces.
impl<'a> FromIterator<&'a [u8]> for Buffers {
    #[inline]
    fn from_iter<T: IntoIterator<Item = &'a [u8]>>(pieces: T) -> Self {
        let mut bytes = smallvec::SmallVec::new();
        pieces.into_iter().for_each(|piece| bytes.extend_from_slice(piece));
        rfx_usermem::checkers::memcheck::accept(&bytes);
        Self(Data::Inline(bytes))
    }
}

impl From<Slice> for Buffers {
    #[inline(always)]
    fn from(slice: Slice) -> Self {
        Self::from_iter([slice])
    }
}

impl<const N: usize> From<[Slice; N]> for Buffers {
    fn from(slices: [Slice; N]) -> Self {
        Self::from_iter(slices)
    }
}

impl From<&[u8]> for Buffers {
    fn from(bytes: &[u8]) -> Self {
        Self::from_iter([bytes])
    }
}

impl<const N: usize> From<&[u8; N]> for Buffers {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

/// A request for a send queue. It reports its completion unless told otherwise.
///
/// ```
/// # use rfx_rnic::*;
/// fn write_then_tell(qp: &QueuePair, data: Slice, to: Remote) -> Result<(), Error> {
///     qp.post(Work::write(data, to).signaled(false))?;
///     qp.post(Work::send(b"done").id(7))
/// }
/// ```
#[derive(Debug, Clone)]
#[must_use = "work does nothing until it is posted"]
pub struct Work(pub(crate) SendRequest);

impl Work {
    /// Sends `from` into the peer's next receive.
    pub fn send(from: impl Into<Buffers>) -> Self {
        Self::new(SendOp::Send { immediate: None }, from)
    }

    /// As [`Self::send`], and the receive's completion carries `immediate`.
    pub fn send_with_immediate(from: impl Into<Buffers>, immediate: u32) -> Self {
        Self::new(SendOp::Send { immediate: Some(immediate) }, from)
    }

    /// Writes `from` to the peer's memory.
    pub fn write(from: impl Into<Buffers>, to: Remote) -> Self {
        Self::new(SendOp::Write { to, immediate: None }, from)
    }

    /// As [`Self::write`], and completes the peer's next receive with `immediate`.
    pub fn write_with_immediate(from: impl Into<Buffers>, to: Remote, immediate: u32) -> Self {
        Self::new(SendOp::Write { to, immediate: Some(immediate) }, from)
    }

    /// Fills `into` from the peer's memory.
    pub fn read(into: impl Into<Buffers>, from: Remote) -> Self {
        Self::new(SendOp::Read { from }, into)
    }

    /// Replaces the aligned word `at` with `swap` if it equals `compare`. The eight bytes of
    /// `original` get what it was.
    pub fn compare_swap(original: impl Into<Buffers>, at: Remote, compare: u64, swap: u64) -> Self {
        Self::new(SendOp::Atomic { at, op: Atomic::CompareSwap { compare, swap } }, original)
    }

    /// Adds to the aligned word `at`. The eight bytes of `original` get what it was.
    pub fn fetch_add(original: impl Into<Buffers>, at: Remote, add: u64) -> Self {
        Self::new(SendOp::Atomic { at, op: Atomic::FetchAdd(add) }, original)
    }

    /// As [`Self::send`], and invalidates the peer's type 2 window that has `key`.
    pub fn send_with_invalidate(from: impl Into<Buffers>, key: u32) -> Self {
        Self::new(SendOp::SendInvalidate { key }, from)
    }

    /// Stores `value` in the aligned word `at`, whole, once all work before it has taken effect.
    pub fn atomic_write(value: [u8; 8], at: Remote) -> Self {
        Self::new(SendOp::AtomicWrite { at }, &value)
    }

    /// Completes once earlier WRITEs to the `len` bytes `at`, or for `None` to their region, are
    /// visible to every reader. It does not make them persistent.
    pub fn flush(at: Remote, len: Option<u32>) -> Self {
        Self::flush_to(at, len, rfx_wire::feth::GLOBAL as u8)
    }

    /// As [`Self::flush`], with the bits of `ibv_placement_type`. An rfx peer refuses persistence.
    #[doc(hidden)]
    pub fn flush_to(at: Remote, len: Option<u32>, placement: u8) -> Self {
        Self::new(SendOp::Flush { at, len, placement }, &[])
    }

    /// Lets peers reach `range` with `access` through a window, once the work before it has
    /// completed. `key` is the window's, with any low byte. The region needs [`Access::BIND`].
    ///
    /// With `zero_based`, peers call the range's first byte 0.
    pub fn bind(key: u32, range: Slice, access: Access, zero_based: bool) -> Self {
        Self::new(SendOp::Bind(Binding { key, range: range.0, access, zero_based }), &[])
    }

    /// Unbinds our type 2 window that has `key`, once the work before it has completed.
    pub fn invalidate(key: u32) -> Self {
        Self::new(SendOp::Invalidate { key }, &[])
    }

    #[inline]
    fn new(op: SendOp, buffers: impl Into<Buffers>) -> Self {
        Self(SendRequest { id: 0, op, flags: SendFlags::SIGNALED, data: buffers.into().0 })
    }

    /// Replaces its local bytes.
    #[inline]
    pub fn set_buffers(&mut self, buffers: impl Into<Buffers>) {
        self.0.data = buffers.into().0;
    }

    /// Whether it sends nothing, and so needs no destination.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.0.op.is_local()
    }

    /// Sets the number that comes back in the completion.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.0.id = id;
        self
    }

    /// Whether success is reported. Failure always is.
    #[inline]
    pub fn signaled(self, on: bool) -> Self {
        self.flag(SendFlags::SIGNALED, on)
    }

    /// Whether it starts only after earlier READs and atomics have completed.
    #[inline]
    pub fn fenced(self, on: bool) -> Self {
        self.flag(SendFlags::FENCE, on)
    }

    /// Whether it wakes a receiver that asked for solicited events only.
    #[inline]
    pub fn solicited(self, on: bool) -> Self {
        self.flag(SendFlags::SOLICITED, on)
    }

    #[inline]
    fn flag(mut self, flag: SendFlags, on: bool) -> Self {
        self.0.flags.set(flag, on);
        self
    }
}
