//! What every link offers: a queue to receive from, queues to send on, and its control.
//!
//! Any thread may call any method, and none waits for frames or for room. No method of a queue acts
//! on a `pthread_cancel`.

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::shared::Shared;
use crate::{Error, Interface, Private};

/// How many senders can have a TX queue each.
pub const MAX_TX_QUEUES: usize = 8;

/// Is given each frame that has arrived.
pub type Deliver<'a> = &'a mut dyn FnMut(&[u8]);
/// Writes a frame at the start of its buffer and returns the length, or `None` if it has no more.
pub type Build<'a> = &'a mut dyn FnMut(&mut [u8]) -> Option<usize>;

/// Frames wait, but another thread is taking them in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// The frames that a queue has taken and the kernel has not finished with, and how many there can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub frames: usize,
    pub room: usize,
}

pub trait RxQueue: Send + Sync {
    /// Whether [`receive`](Self::receive) has something to do: a peek with no locked operation. The UDP
    /// link cannot peek. It says yes, or every sixteenth time while all traffic is within the host.
    ///
    /// Of a NIC's many queues it looks only at those that lately had frames, and one more in turn. So
    /// it can take as many calls as there are queues to notice a frame. A caller that is about to
    /// sleep must call `receive`.
    fn has_frames(&self) -> bool;

    /// Hands a batch of waiting frames to `deliver`, in order, and returns how many. It returns 0 only
    /// if none waits, and then takes no lock. The UDP link does take its lock, and may have passed a batch
    /// on to other processes.
    ///
    /// `deliver` may transmit and flush.
    fn receive(&self, deliver: Deliver) -> Result<usize, Busy>;
}

pub trait TxQueue: Send + Sync {
    /// Offers `build` buffers of at least `max_len` bytes, and queues each frame that it builds, until
    /// it has no more, `limit` frames are queued, or there is no room. Returns how many were queued.
    ///
    /// The frames all go to one host, and there to the queue pair `qpn`. A frame that was built is
    /// always queued, ahead of those of any later call. `build` may run under the queue's lock, so it
    /// must not use this link.
    ///
    /// `max_len` may be up to [`MAX_FRAME`](crate::MAX_FRAME), or [`Link::max_frame`] and a VLAN tag.
    fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize;

    /// Starts the queued frames on their way. Returns false if some still need another call.
    ///
    /// An interface that is down loses frames, or keeps a few for the first call once it is up.
    fn flush(&self) -> bool {
        true
    }

    /// How full the queue is, if frames wait in it for the kernel.
    fn backlog(&self) -> Option<Backlog> {
        None
    }

    /// What the device of `qpn` has yet to read of all that was sent to it, on a link that can see
    /// that. The positions wrap.
    fn unread(&self, _qpn: u32) -> Option<Range<u32>> {
        None
    }
}

/// All that is off the data path: sleeping until frames come, the link's room, and its addresses.
pub trait Control: Send + Sync {
    /// Descriptors that poll readable while frames wait.
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// A descriptor that polls readable when the link needs [`attend`](Self::attend), even if other
    /// threads are taking its frames.
    fn attention_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// On a link that has no frame descriptors, has the next frame ask for attention. Returns false
    /// if one waits already.
    fn arm(&self) -> bool {
        true
    }

    /// Does the work that takes system calls, such as accepting peers or clearing a socket's error.
    /// Only the thread that arms the link may call it.
    fn attend(&self) {}

    /// Frames are about to come. A link that is read only while it is in use starts to be.
    fn expect_frames(&self) {}

    /// From now on, the program takes connection requests.
    fn listen(&self) {}

    /// Frames have stopped coming, and nobody polls. The link takes back any room that it has given
    /// up for speed.
    fn make_room(&self) {}

    /// From now on, a lost frame may not be sent again. So the link gives up no room for speed.
    fn keep_all_room(&self) {}

    /// The process may be about to end. Waits a moment for flushed frames that would be lost then.
    fn drain(&self) {}

    /// Takes the frames for the MAC and addresses that the interface has now.
    fn steer(&self, _: &Interface) -> Result<(), Error> {
        Ok(())
    }

    /// Frames that reached this link and were lost before `receive`, as for want of room.
    fn dropped(&self) -> u64 {
        0
    }

    /// The user whose device has `qpn`, if only [admitted](Self::admit) frames pass there. For QP1, any such user.
    fn stranger(&self, _qpn: u32) -> Option<u32> {
        None
    }

    /// Lets the frames between our queue pair and theirs pass while the result is kept, whoever's
    /// that is. Every connection within the host has to ask.
    fn admit(&self, _ours: u32, _theirs: u32) -> Result<Option<crate::Admission>, crate::Refusal> {
        Ok(None)
    }

    /// Frames that the kernel has refused to send.
    fn unsent(&self) -> u64 {
        0
    }

    /// How many frames of this length can always wait for `receive` without loss: even if all come
    /// at once, on one queue, after a lull.
    fn capacity(&self, _frame_len: usize) -> usize {
        0
    }
}

/// A way to carry Ethernet frames. In a forked child it is closed, and carries nothing.
pub struct Link {
    parts: Private<Parts>,
    max_frame: usize,
}

struct Parts {
    rx: Shared<dyn RxQueue>,
    /// One for each sender. Where the link has fewer queues, they repeat.
    tx: [Shared<dyn TxQueue>; MAX_TX_QUEUES],
    /// Last, so that whatever it has claimed is given up only once the queues have gone.
    control: Arc<dyn Control>,
}

impl Link {
    pub(crate) fn new(
        rx: Arc<dyn RxQueue>,
        tx: &[Arc<impl TxQueue + 'static>],
        control: Arc<dyn Control>,
        max_frame: usize,
    ) -> Self {
        let tx = std::array::from_fn(|sender| Shared::new(tx[sender % tx.len()].clone() as _));
        let rx = Shared::new(rx);
        Self { parts: Private::composite(Parts { rx, tx, control }), max_frame }
    }

    #[inline]
    pub fn rx(&self) -> &dyn RxQueue {
        self.parts.own().map_or_else(|| closed(), |parts| &*parts.rx)
    }

    /// The queue of the sender with this index. Two senders share a lock only if the link has too few
    /// queues. Frames keep their order only within a queue.
    #[inline]
    pub fn tx(&self, sender: u8) -> &dyn TxQueue {
        self.parts.own().map_or(&Closed, |parts| &*parts.tx[usize::from(sender) % MAX_TX_QUEUES])
    }

    pub fn control(&self) -> &dyn Control {
        self.parts.own().map_or(&Closed, |parts| &*parts.control)
    }

    /// The longest frame that crosses in either direction, from its Ethernet header on. A VLAN tag
    /// may come on top.
    #[inline]
    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    /// A link that is only for flushing: first this one's queue, and then that of `other`.
    pub fn and_then(&self, other: &Self) -> Self {
        let both =
            |sender: usize| Arc::new(Both([self, other].map(|it| it.parts.tx[sender].clone())));
        let tx: [_; MAX_TX_QUEUES] = std::array::from_fn(both);
        Self::new(Arc::new(Closed), &tx, Arc::new(Closed), 0)
    }

    /// Puts something between the RX queue and its callers.
    pub fn wrap_rx<Q: RxQueue + 'static>(&mut self, wrap: impl FnOnce(Arc<dyn RxQueue>) -> Q) {
        self.parts.rx = Shared::new(Arc::new(wrap(self.parts.rx.to_arc())));
    }

    /// Puts something between each TX queue and its sender.
    pub fn wrap_tx<Q: TxQueue + 'static>(&mut self, wrap: impl Fn(Arc<dyn TxQueue>) -> Q) {
        self.parts
            .tx
            .iter_mut()
            .for_each(|queue| *queue = Shared::new(Arc::new(wrap(queue.to_arc()))));
    }
}

/// Another handle to the same queues.
impl Clone for Link {
    fn clone(&self) -> Self {
        let Parts { rx, tx, control } = &*self.parts;
        let parts = Parts { rx: rx.clone(), tx: tx.clone(), control: control.clone() };
        Self { parts: Private::composite(parts), max_frame: self.max_frame }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("max_frame", &self.max_frame).finish_non_exhaustive()
    }
}

struct Both([Shared<dyn TxQueue>; 2]);

impl TxQueue for Both {
    fn transmit(&self, _: u32, _: usize, _: usize, _: Build) -> usize {
        0
    }

    fn flush(&self) -> bool {
        self.0[0].flush() & self.0[1].flush()
    }
}

/// Has no frames, and no room for any.
pub(crate) struct Closed;

/// It is a call, so that the compiler branches to it and does not select it.
#[cold]
#[inline(never)]
fn closed() -> &'static dyn RxQueue {
    std::hint::black_box(&Closed)
}

impl RxQueue for Closed {
    fn has_frames(&self) -> bool {
        false
    }

    fn receive(&self, _: Deliver) -> Result<usize, Busy> {
        Ok(0)
    }
}

impl TxQueue for Closed {
    fn transmit(&self, _: u32, _: usize, _: usize, _: Build) -> usize {
        0
    }
}

impl Control for Closed {}
