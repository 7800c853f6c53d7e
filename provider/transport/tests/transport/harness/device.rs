//! A host that records all that a queue pair does to it.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use rfx_transport::{
    Access, Arrival, Atomic, Claim, Claims, Completion, Counter, Event, Fault, Host, Kind, Overrun,
    ReceiveRequest, Sge, Snapshot, SnapshotError, Snapshots, Time,
};

/// All of [`Device::memory`], with every right. An address is an index.
pub const KEY: u32 = 0x11;
/// The same memory, for reading only.
pub const READ_ONLY: u32 = 0x22;
/// Endless memory that costs nothing: each piece read starts with its own address, and each piece
/// written must do so too.
pub const VAST: u32 = 0x33;
pub const NO_KEY: u32 = 0x44;

#[derive(Debug, Default)]
pub struct Device {
    pub memory: Vec<u8>,
    pub now: Time,
    pub deregistered: bool,
    pub queues_are_full: bool,
    pub sends: VecDeque<Completion>,
    pub receives: VecDeque<Completion>,
    /// The kind of each completion on either queue, in order.
    pub order: Vec<Kind>,
    pub arrivals: VecDeque<Arrival>,
    pub events: Vec<Event>,
    pub writes: Vec<Range<usize>>,
    pub atomics: Vec<Atomic>,
    /// How much of [`VAST`] was written, from address 0 on and with no gap.
    pub vast_written: u64,
    /// Some if all of the memory is staged.
    pub stage: Option<Snapshots>,
    pub published: Vec<Range<usize>>,
    /// The ranges that READs have taken snapshots of.
    pub snapshots: Vec<Range<usize>>,
    /// Some if undecided messages keep their bytes. Most tests send many to one place.
    pub claims: Option<Claims>,
    pub claims_are_shared: bool,
    pub claims_are_awaited: bool,
    /// How many more calls it takes before one panics.
    pub calls_until_panic: Cell<Option<u32>>,
    counts: [u64; 32],
}

fn reader(memory: &[u8]) -> impl FnMut(usize, &mut [u8]) -> Result<(), Fault> {
    |offset, into| {
        into.copy_from_slice(&memory[offset..][..into.len()]);
        Ok(())
    }
}

impl Device {
    /// The bytes of `range`, for a change that no snapshot may show.
    pub fn change(&mut self, range: Range<usize>) -> &mut [u8] {
        if let Some(stage) = &mut self.stage {
            stage.preserve(self.now, range.clone(), reader(&self.memory));
        }
        &mut self.memory[range]
    }

    /// Counts without being a call that can panic.
    pub fn note(&mut self, counter: Counter) {
        self.counts[counter as usize] += 1;
    }

    pub fn counted(&self, counter: Counter) -> u64 {
        self.counts[counter as usize]
    }

    pub fn word(&self, addr: usize) -> u64 {
        u64::from_ne_bytes(*self.memory[addr..].first_chunk().unwrap())
    }

    fn called(&self) {
        let left = self.calls_until_panic.take();
        self.calls_until_panic.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("injected"));
        }
    }

    fn find(&self, key: u32, addr: u64, len: usize, access: Access) -> Result<Range<usize>, Fault> {
        self.called();
        assert_ne!(len, 0, "a host is never asked about an empty range");
        let (rights, size) = match key {
            KEY => (Access::all(), self.memory.len()),
            READ_ONLY => (Access::REMOTE_READ, self.memory.len()),
            VAST => (Access::all(), usize::MAX),
            _ => return Err(Fault),
        };
        let start = addr as usize;
        let end = start.checked_add(len).filter(|&end| end <= size).ok_or(Fault)?;
        if rights.contains(access) && !self.deregistered { Ok(start..end) } else { Err(Fault) }
    }
}

impl Host for Device {
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.find(key, addr, len as usize, access).map(drop)
    }

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        let range = self.find(key, addr, into.len(), access)?;
        match key {
            VAST => into[..8].copy_from_slice(&addr.to_ne_bytes()),
            _ => into.copy_from_slice(&self.memory[range]),
        }
        Ok(())
    }

    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        let range = self.find(key, addr, bytes.len(), access)?;
        if key == VAST {
            assert_eq!((addr, bytes.first_chunk()), (self.vast_written, Some(&addr.to_ne_bytes())));
            self.vast_written = range.end as u64;
        } else {
            assert!(
                self.stage.is_none() || access != Access::REMOTE_WRITE,
                "a WRITE has no shadow"
            );
            self.change(range.clone()).copy_from_slice(bytes);
            self.writes.push(range);
        }
        Ok(())
    }

    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        let range = self.find(key, addr, 8, Access::REMOTE_ATOMIC)?;
        let original = self.word(range.start);
        self.memory[range].copy_from_slice(&op.apply(original).to_ne_bytes());
        self.atomics.push(op);
        Ok(original)
    }

    fn is_staged(&mut self, _: u32, _: u64) -> bool {
        self.called();
        self.stage.is_some()
    }

    fn publish(
        &mut self,
        key: u32,
        addr: u64,
        bytes: &[u8],
        inspect: Option<rfx_transport::Inspector>,
    ) -> Result<(), Fault> {
        let range = self.find(key, addr, bytes.len(), Access::REMOTE_WRITE)?;
        self.change(range.clone()).copy_from_slice(bytes);
        inspect.into_iter().for_each(|inspect| inspect(&self.memory[range.clone()]));
        self.writes.push(range.clone());
        self.published.push(range);
        Ok(())
    }

    fn snapshot(&mut self, _: u32, addr: u64, len: u32) -> Option<Snapshot> {
        self.called();
        let range = addr as usize..addr as usize + len as usize;
        let snapshot = self.stage.as_mut()?.open(self.now, range.clone(), true);
        self.snapshots.push(range);
        Some(snapshot)
    }

    fn read_snapshot(
        &mut self,
        snapshot: &Snapshot,
        key: u32,
        addr: u64,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        let offset = self.find(key, addr, into.len(), Access::REMOTE_READ)?.start;
        self.stage.as_mut().unwrap().read(self.now, snapshot, offset, into, reader(&self.memory))
    }

    fn claim(
        &mut self,
        claim: &mut Claim,
        ranges: impl Iterator<Item = Sge>,
        _: Access,
        is_staged: bool,
    ) -> bool {
        self.called();
        let wanted = ranges
            .map(|sge| sge.addr..sge.addr + u64::from(sge.len))
            .collect::<Claim>()
            .staged(is_staged);
        self.claims.as_mut().is_none_or(|claims| claims.exchange(claim, wanted).is_ok())
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.called();
        if self.queues_are_full {
            return Err(Overrun);
        }
        let queue = if completion.is_receive { &mut self.receives } else { &mut self.sends };
        queue.push_back(completion);
        self.order.push(completion.kind);
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.called();
        self.arrivals.push_back(arrival);
    }

    fn raise(&mut self, event: Event) {
        self.called();
        self.events.push(event);
    }

    fn clock(&self) -> Time {
        self.called();
        self.now
    }

    fn count(&mut self, counter: Counter) {
        self.called();
        self.note(counter);
    }

    // The rest do what the trait's own do, and are here so that they can panic too.

    fn committed_after(&mut self, _: Duration) {
        self.called();
    }

    fn tracks(&mut self, _: u32) -> bool {
        self.called();
        false
    }

    fn carried(&mut self, _: bool, _: &[u8]) {
        self.called();
    }

    fn shares_receives(&self) -> bool {
        self.called();
        false
    }

    fn shares_claims(&self) -> bool {
        self.called();
        self.claims_are_shared
    }

    fn is_awaited(&self, _: &Claim) -> bool {
        self.called();
        self.claims_are_awaited
    }

    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        self.called();
        None
    }

    fn spare_buffer(&mut self, _: usize) -> Vec<u8> {
        self.called();
        Vec::new()
    }

    fn recycle(&mut self, _: Vec<u8>) {
        self.called();
    }

    fn invalidate(&mut self, _: u32) -> Result<(), Fault> {
        self.called();
        Err(Fault)
    }
}
