//! Work requests, and what becomes of them.

use std::hint::cold_path;
use std::ops::Range;

use rfx_wire::{Qpn, Service};
use smallvec::SmallVec;

use crate::{Access, Atomic, Fault, Host, Selection};

/// A range of local registered memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sge {
    pub addr: u64,
    pub len: u32,
    pub key: u32,
}

/// A scatter-gather list: ranges that together hold one message.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct SgList(Entries);

/// Nearly every list has one entry, which a single comparison then finds.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
enum Entries {
    One(Sge),
    Two([Sge; 2]),
    More(Box<[Sge]>),
    #[default]
    None,
}

impl FromIterator<Sge> for SgList {
    #[inline(always)]
    fn from_iter<T: IntoIterator<Item = Sge>>(sges: T) -> Self {
        let mut sges = sges.into_iter();
        let Some(first) = sges.next() else { return Self::default() };
        let Some(second) = sges.next() else { return Self(Entries::One(first)) };
        cold_path();
        Self(match sges.next() {
            None => Entries::Two([first, second]),
            Some(third) => Entries::More([first, second, third].into_iter().chain(sges).collect()),
        })
    }
}

impl SgList {
    #[inline(always)]
    pub fn entries(&self) -> &[Sge] {
        if let Entries::One(only) = &self.0 {
            return std::slice::from_ref(only);
        }
        cold_path();
        match &self.0 {
            Entries::Two(both) => both,
            Entries::More(all) => all,
            _ => &[],
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> u64 {
        #[inline(never)]
        fn sum(entries: &[Sge]) -> u64 {
            entries.iter().map(|sge| u64::from(sge.len)).sum()
        }

        match &self.0 {
            Entries::One(only) => only.len.into(),
            _ => sum(self.entries()),
        }
    }

    /// The ranges that hold the first `len` bytes.
    #[inline]
    pub(crate) fn prefix(&self, mut len: u32) -> impl Iterator<Item = Sge> {
        self.entries().iter().map(move |&sge| {
            let taken = sge.len.min(len);
            len -= taken;
            Sge { len: taken, ..sge }
        })
    }

    /// The `len` bytes at `offset` of the message, if one entry holds them all.
    #[inline]
    pub(crate) fn contiguous(&self, mut offset: u32, len: u32) -> Option<Sge> {
        for sge in self.entries() {
            if offset < sge.len {
                let addr =
                    sge.addr.checked_add(u64::from(offset) + u64::from(len))? - u64::from(len);
                return (len <= sge.len - offset).then_some(Sge { addr, len, key: sge.key });
            }
            offset -= sge.len;
        }
        None
    }

    /// Checks the whole list. The key of an empty entry is never looked at.
    pub(crate) fn check(&self, host: &mut impl Host, access: Access) -> Result<(), Fault> {
        let mut entries = self.entries().iter().filter(|sge| sge.len > 0);
        entries.try_for_each(|sge| host.check(sge.key, sge.addr, sge.len, access))
    }

    #[inline(always)]
    pub(crate) fn gather(
        &self,
        host: &mut impl Host,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), Fault> {
        match self.only_place(offset, into.len()) {
            Some((key, addr)) => host.read(key, addr, into, Access::empty()),
            None => self.walk(offset, into.len(), |key, addr, part| {
                host.read(key, addr, &mut into[part], Access::empty())
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn scatter(
        &self,
        host: &mut impl Host,
        offset: u32,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        match self.only_place(offset, bytes.len()) {
            Some((key, addr)) => host.write(key, addr, bytes, Access::LOCAL_WRITE),
            None => self.walk(offset, bytes.len(), |key, addr, part| {
                host.write(key, addr, &bytes[part], Access::LOCAL_WRITE)
            }),
        }
    }

    /// As [`Self::scatter`], for the list of a receive.
    #[inline(always)]
    pub(crate) fn receive(
        &self,
        host: &mut impl Host,
        offset: u32,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        match self.only_place(offset, bytes.len()) {
            Some((key, addr)) => host.write_receive(key, addr, bytes),
            None => self.walk(offset, bytes.len(), |key, addr, part| {
                host.write_receive(key, addr, &bytes[part])
            }),
        }
    }

    /// Reads back what [`Self::receive`] has placed.
    pub(crate) fn read_received(
        &self,
        host: &mut impl Host,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), Fault> {
        self.walk(offset, into.len(), |key, addr, part| {
            host.read_receive(key, addr, &mut into[part])
        })
    }

    /// The key and address of the `len` bytes at `offset`, if the list is one entry that has them.
    #[inline(always)]
    fn only_place(&self, offset: u32, len: usize) -> Option<(u32, u64)> {
        match &self.0 {
            Entries::One(only) if len > 0 && offset as usize + len <= only.len as usize => {
                Some((only.key, only.addr.checked_add(offset.into())?))
            }
            _ => None,
        }
    }

    /// Visits the `len` bytes at `offset` of the message, an entry at a time.
    #[cold]
    #[inline(never)]
    pub fn walk(
        &self,
        mut offset: u32,
        len: usize,
        mut visit: impl FnMut(u32, u64, Range<usize>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut done = 0;
        for sge in self.entries() {
            let skip = offset.min(sge.len);
            let take = (len - done).min((sge.len - skip) as usize);
            offset -= skip;
            if take > 0 {
                let addr = sge.addr.checked_add(skip.into()).ok_or(Fault)?;
                visit(sge.key, addr, done..done + take)?;
                done += take;
            }
        }
        if done == len { Ok(()) } else { Err(Fault) }
    }
}

/// A place in the peer's registered memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer registered it.
    pub addr: u64,
    /// The region's key.
    pub key: u32,
}

/// What a send request does. An immediate is the number that its four bytes spell on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SendOp {
    Send {
        immediate: Option<u32>,
    },
    Write {
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        from: Remote,
    },
    Atomic {
        at: Remote,
        op: Atomic,
    },
    /// A SEND that also invalidates one of the peer's keys.
    SendInvalidate {
        key: u32,
    },
    /// Stores eight inline bytes whole.
    AtomicWrite {
        at: Remote,
    },
    /// Completes once the WRITEs before it are visible in this range, or for `None` in its region.
    Flush {
        at: Remote,
        len: Option<u32>,
        /// How far the bytes are to get, in the bits of [`rfx_wire::feth`].
        placement: u8,
    },
    Bind(Binding),
    Invalidate {
        key: u32,
    },
}

/// What a memory window is to show. An empty range unbinds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    /// The window's next key. Only its low byte differs from the last.
    pub key: u32,
    pub range: Sge,
    pub access: Access,
    /// Peers address the window from 0.
    pub zero_based: bool,
}

/// Whom a send is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The connected queue pair.
    Peer,
    /// One of the shared queues behind the connected XRC queue pair.
    Srq(u32),
    /// A Q_Key with its top bit set stands for the sender's own.
    Datagram { source: Qpn, destination: Qpn, qkey: u32 },
}

impl SendOp {
    /// Whether only its own response can complete it, where any later one would do for the rest.
    #[inline]
    pub(crate) fn fetches(&self) -> bool {
        matches!(
            self,
            Self::Read { .. } | Self::Atomic { .. } | Self::AtomicWrite { .. } | Self::Flush { .. }
        )
    }

    /// Whether its local buffers are written rather than sent.
    #[inline]
    pub(crate) fn has_result(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. })
    }

    /// Whether it sends no packet.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate { .. })
    }

    #[inline]
    pub(crate) fn is_offered_by(&self, service: Service) -> bool {
        match service {
            Service::Ud => matches!(self, Self::Send { .. }),
            Service::Uc => {
                self.is_local() || matches!(self, Self::Send { .. } | Self::Write { .. })
            }
            _ => true,
        }
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        match self {
            Self::Send { .. } | Self::SendInvalidate { .. } => Kind::Send,
            Self::AtomicWrite { .. } => Kind::AtomicWrite,
            Self::Flush { .. } => Kind::Flush,
            Self::Bind(_) => Kind::Bind,
            Self::Invalidate { .. } => Kind::Invalidate,
            Self::Write { .. } => Kind::Write,
            Self::Read { .. } => Kind::Read,
            Self::Atomic { op: Atomic::CompareSwap { .. }, .. } => Kind::CompareSwap,
            Self::Atomic { op: Atomic::FetchAdd(_), .. } => Kind::FetchAdd,
        }
    }
}

bitflags::bitflags! {
    #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// Starts only when earlier READs and atomics have completed.
        const FENCE = 1;
        /// Reports success too. Failure is always reported.
        const SIGNALED = 2;
        /// Wakes a receiver that asked for solicited events only.
        const SOLICITED = 4;
    }
}

/// The local side of a send request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Data {
    Registered(SgList),
    /// Bytes that were copied when the request was posted.
    Inline(SmallVec<[u8; 64]>),
    /// For a UC WRITE whose packets each stand alone.
    Chunks(Box<Selection>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SendRequest {
    pub id: u64,
    pub op: SendOp,
    pub flags: SendFlags,
    pub data: Data,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReceiveRequest {
    pub id: u64,
    pub buffers: SgList,
}

/// Which work a completion is for. The values are those of `enum ibv_wc_opcode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Kind {
    /// A SEND that we posted.
    Send = 0,
    /// A WRITE that we posted.
    Write = 1,
    /// A READ that we posted.
    Read = 2,
    /// A compare-and-swap that we posted.
    CompareSwap = 3,
    /// A fetch-and-add that we posted.
    FetchAdd = 4,
    /// A receive, filled by the peer's SEND.
    Receive = 128,
    /// A receive, consumed by the peer's WRITE with immediate.
    ReceiveWrite = 129,
    /// An ATOMIC WRITE that we posted.
    AtomicWrite = 9,
    /// A FLUSH that we posted.
    Flush = 8,
    /// The binding of a memory window.
    Bind = 5,
    /// The invalidation of one of our keys.
    Invalidate = 6,
}

/// How work ended. The values are those of `enum ibv_wc_status`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Status {
    /// Done. If the responder holds its ACKs, the receiving program committed the message.
    Success = 0,
    /// The message did not fit the receive.
    LocalLength = 1,
    /// The connection lacks something that the queue pair requires. Nothing was sent.
    LocalOperation = 2,
    /// A local buffer is not registered, or not for this use.
    LocalProtection = 4,
    /// The queue pair failed first. The work may or may not have reached the peer.
    Flushed = 5,
    /// The memory window could not be bound or invalidated.
    Bind = 6,
    /// The peer's response did not fit the request.
    BadResponse = 7,
    /// The peer found the request invalid, or its program saw the message and gave no verdict.
    /// The outcome is unknown.
    RemoteInvalidRequest = 9,
    /// The remote key, range or access right is wrong.
    RemoteAccess = 10,
    /// The message was not committed and never will be.
    RemoteOperation = 11,
    /// The peer stopped answering. The outcome is unknown.
    RetryExceeded = 12,
    /// The peer had no receive posted.
    RnrRetryExceeded = 13,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub kind: Kind,
    /// Whether it is for the receive queue. The kind tells too, but only this is known to the
    /// compiler where a requester completes work.
    pub is_receive: bool,
    pub status: Status,
    pub len: u32,
    pub immediate: Option<u32>,
    pub solicited: bool,
    /// The key that a received SEND invalidated.
    pub invalidated: Option<u32>,
    /// The sender of a datagram, whose receive starts with the network header.
    pub source: Option<Qpn>,
    /// The number of the undecided message that this receive holds. Such a completion must pass
    /// [`QueuePair::hand_over_receive`](crate::QueuePair::hand_over_receive) on its way out.
    pub held: Option<u64>,
    /// The [`Reason::code`](crate::Reason::code) of a send that failed, or 0.
    pub reason: u32,
}

impl Completion {
    pub fn flushed_receive(id: u64) -> Self {
        Self::new(id, Kind::Receive, Status::Flushed, 0)
    }

    #[inline]
    pub(crate) fn new(id: u64, kind: Kind, status: Status, len: u32) -> Self {
        Self {
            id,
            kind,
            is_receive: matches!(kind, Kind::Receive | Kind::ReceiveWrite),
            status,
            len,
            immediate: None,
            solicited: false,
            invalidated: None,
            source: None,
            held: None,
            reason: 0,
        }
    }

    /// What a receive becomes when its message is void.
    pub fn flushed(&self) -> Self {
        Self::new(self.id, Kind::Receive, Status::Flushed, 0)
    }
}

/// A placed message that awaits the program's verdict. It must pass
/// [`QueuePair::hand_over_arrival`](crate::QueuePair::hand_over_arrival) on its way out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Arrival {
    /// Counts from 1 for the life of the queue pair.
    pub seq: u64,
    pub len: u32,
    /// Where a WRITE went. `None` for a SEND.
    pub written: Option<Remote>,
    /// The id of the receive that it consumed.
    pub receive: Option<u64>,
    pub immediate: Option<u32>,
    pub solicited: bool,
}

/// What the peer's program answered when it committed a SEND or WRITE.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reply {
    /// The id that the work was posted with.
    pub id: u64,
    /// From 1 to [`MAX_REPLY`](crate::limits::MAX_REPLY) bytes.
    pub bytes: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_any_length_keeps_its_entries() {
        for count in 0..5 {
            let sges: Vec<_> = (1..=count).map(|n| Sge { addr: 0, len: n, key: n }).collect();
            let list: SgList = sges.iter().copied().collect();
            assert_eq!(list.entries(), sges);
            assert_eq!(list.bytes(), (1..=count).sum::<u32>().into());
        }
    }
}
