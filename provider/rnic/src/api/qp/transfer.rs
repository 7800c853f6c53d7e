//! Partial completion: which chunks of a large UC transfer have arrived.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rfx_transport::{Binding, Coverage, Data, Selection};

use crate::engine::Caller;
use crate::sync::Mutex;
use crate::worker::{QpRef, Tracker};
use crate::{
    Access, Device, Error, MemoryWindow, ProtectionDomain, QpType, QueuePair, Remote, Slice,
    WindowType, Work, wait,
};

/// A range that awaits a large transfer on a UC queue pair, from [`QueuePair::expect_transfer`].
///
/// It has a key of its own, which dropping it revokes. So a late packet of one transfer can
/// neither count towards the next, nor change its bytes.
///
/// ```
/// # use std::time::Duration;
/// # use rfx_rnic::{Access, Device, QpOptions, QpType, Work};
/// # let end = |device: Device| {
/// #     let (domain, cq) = (device.protection_domain(), device.completion_queue(4).unwrap());
/// #     let mut options = QpOptions::new(&cq, &cq);
/// #     options.kind = QpType::Uc;
/// #     let memory = domain.allocate(1 << 20, Access::LOCAL_WRITE | Access::BIND).unwrap();
/// #     (domain.queue_pair(&options).unwrap(), cq, memory)
/// # };
/// # let (here, there) = Device::pair()?;
/// # let ((sender, sent, source), (receiver, _, inbox)) = (end(here), end(there));
/// # sender.connect(&receiver.endpoint())?;
/// # receiver.connect(&sender.endpoint())?;
/// let transfer = receiver.expect_transfer(inbox.slice(..), 65536)?;
/// let mut arrived = transfer.arrived();
/// while !arrived.is_complete() {
///     // The sender learns the place and the bitmap by any reliable means.
///     sender.post(Work::write_chunks(source.slice(..), transfer.remote(), 65536, arrived.bitmap())?)?;
///     sent.wait(None)?;
///     arrived = transfer.wait(Duration::from_millis(20));
/// }
/// # Ok::<(), rfx_rnic::Error>(())
/// ```
#[derive(Debug)]
pub struct Transfer {
    device: Device,
    qp: QpRef,
    tracker: Arc<Mutex<Tracker>>,
    window: MemoryWindow,
}

/// The chunks of a [`Transfer`] that had arrived whole at some moment.
///
/// ```
/// # use rfx_rnic::*;
/// fn report(transfer: &Transfer) {
///     let chunks = transfer.arrived();
///     println!("{} of {} are missing", chunks.missing().count(), chunks.total());
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Chunks {
    bitmap: Vec<u8>,
    total: usize,
}

impl Chunks {
    fn of(coverage: &Coverage) -> Self {
        let total = coverage.chunks().len();
        let mut bitmap = vec![0; total.div_ceil(8)];
        for (i, whole) in coverage.chunks().enumerate() {
            bitmap[i / 8] |= u8::from(whole) << (i % 8);
        }
        Self { bitmap, total }
    }

    /// Bit `i % 8` of byte `i / 8` is set if every byte of chunk `i` is in place.
    pub fn bitmap(&self) -> &[u8] {
        &self.bitmap
    }

    /// How many chunks the transfer has.
    pub fn total(&self) -> usize {
        self.total
    }

    /// The numbers of those that are not whole, in ascending order.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.total).filter(|i| self.bitmap[i / 8] >> (i % 8) & 1 == 0)
    }

    /// Whether none is missing.
    pub fn is_complete(&self) -> bool {
        self.missing().next().is_none()
    }
}

impl QueuePair {
    /// Lets the peer of this UC queue pair WRITE to `range`, and tracks what arrives in chunks of
    /// `chunk_size`, a multiple of 4096. The region needs [`Access::LOCAL_WRITE`] and
    /// [`Access::BIND`].
    ///
    /// The peer may use [`Work::write_chunks`], or any device's ordinary WRITEs, provided that
    /// they start at multiples of 256 bytes and end at one or with the range.
    pub fn expect_transfer(&self, range: Slice, chunk_size: u32) -> Result<Transfer, Error> {
        let nic = self.device.nic();
        nic.refuse_if_inherited()?;
        if self.kind() != QpType::Uc {
            return Err(Error::invalid("only a UC queue pair can expect a transfer in chunks"));
        }
        let coverage = Coverage::new(range.0.len, chunk_size).map_err(Error::invalid)?;
        let user = self.inspect(|qp| qp.data.user());
        let domain = ProtectionDomain { device: self.device.clone(), id: user.domain };
        let window = domain.window(WindowType::Two)?;
        let (key, access) = (window.key(), Access::REMOTE_WRITE);
        let binding = Binding { key, range: range.0, access, zero_based: true };
        let bound = self.device.workers().regions().bind(user, &binding);
        let why =
            "the range is not in a region of this domain that has local write and bind access";
        bound.map_err(|_| Error::invalid(why))?;

        let tracker =
            Arc::new(Mutex::new(Tracker { coverage, news_at: nic.now(), waiters: Vec::new() }));
        self.inspect(|qp| qp.data.transfers.add(key, tracker.clone()))?;
        Ok(Transfer { device: self.device.clone(), qp: self.qp, tracker, window })
    }
}

impl Transfer {
    /// Where the peer is to write the range's first byte.
    pub fn remote(&self) -> Remote {
        Remote { addr: 0, key: self.window.key() }
    }

    /// What has arrived so far. It never sleeps.
    pub fn arrived(&self) -> Chunks {
        self.wait(Duration::ZERO)
    }

    /// Sleeps until the transfer is complete, or until nothing new has arrived for `quiet` since
    /// the call.
    ///
    /// # Panics
    ///
    /// In a forked child.
    pub fn wait(&self, quiet: Duration) -> Chunks {
        let nic = self.device.nic();
        nic.refuse_if_inherited().expect("a transfer belongs to one process");
        let (called, waker) = (nic.now(), wait::unparker());
        loop {
            // After a stall, the news may be in the ring.
            self.device.engine().progress(Caller::Program);
            let mut tracker = self.tracker.lock();
            tracker.waiters.retain(|waiter| !waiter.will_wake(&waker));
            let left = quiet.saturating_sub(nic.now() - called.max(tracker.news_at));
            if tracker.coverage.is_complete() || left.is_zero() {
                return Chunks::of(&tracker.coverage);
            }
            tracker.waiters.push(waker.clone());
            drop(tracker);
            thread::park_timeout(left);
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.device.nic().is_inherited() {
            let key = self.window.key();
            self.device.workers().inspect(self.qp, |qp| qp.data.transfers.remove(key));
        }
    }
}

impl Work {
    /// On a UC queue pair, writes those chunks of `from` that the bitmap `arrived` lacks, each to
    /// its own offset from `to`. An empty bitmap lacks all. See [`Transfer`].
    ///
    /// Every packet is a standard WRITE of its own, so losing one voids no other.
    pub fn write_chunks(
        from: Slice,
        to: Remote,
        chunk_size: u32,
        arrived: &[u8],
    ) -> Result<Self, Error> {
        let selection = Selection::new(from.0, chunk_size, arrived).map_err(Error::invalid)?;
        let mut work = Self::write(from, to);
        work.0.data = Data::Chunks(Box::new(selection));
        Ok(work)
    }
}
