//! A host with real bytes: one staged region, whose addresses are offsets.

use std::collections::VecDeque;
use std::ops::Range;

use rfx_transport::{
    Access, Arrival, Atomic, Completion, Counter, Event, Fault, Host, Overrun, Snapshot,
    SnapshotError, Snapshots, Time,
};

pub const KEY: u32 = 7;

#[derive(Default)]
pub struct Memory {
    pub bytes: Vec<u8>,
    pub now: Time,
    snapshots: Snapshots,
    pub completions: VecDeque<Completion>,
    pub arrivals: VecDeque<Arrival>,
    pub events: Vec<Event>,
    /// Where each WRITE went, and its first byte.
    pub published: Vec<(Range<usize>, u8)>,
    pub lost_snapshot: bool,
}

fn reader(bytes: &[u8]) -> impl FnMut(usize, &mut [u8]) -> Result<(), Fault> {
    |offset, into| {
        into.copy_from_slice(&bytes[offset..][..into.len()]);
        Ok(())
    }
}

impl Memory {
    pub fn new(len: usize) -> Self {
        Self { bytes: vec![0; len], ..Self::default() }
    }

    pub fn change(&mut self, range: Range<usize>, bytes: &[u8]) {
        self.snapshots.preserve(self.now, range.clone(), reader(&self.bytes));
        self.bytes[range].copy_from_slice(bytes);
    }

    fn find(&self, key: u32, addr: u64, len: usize) -> Result<Range<usize>, Fault> {
        let end = (addr as usize).checked_add(len).filter(|&end| end <= self.bytes.len());
        end.filter(|_| key == KEY).map(|end| addr as usize..end).ok_or(Fault)
    }
}

impl Host for Memory {
    fn check(&mut self, key: u32, addr: u64, len: u32, _: Access) -> Result<(), Fault> {
        self.find(key, addr, len as usize).map(drop)
    }

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], _: Access) -> Result<(), Fault> {
        reader(&self.bytes)(self.find(key, addr, into.len())?.start, into)
    }

    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        assert_eq!(access, Access::LOCAL_WRITE, "a WRITE went past its shadow");
        self.find(key, addr, bytes.len()).map(|range| self.change(range, bytes))
    }

    fn atomic(&mut self, _: u32, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }

    fn store(&mut self, _: u32, _: u64, _: [u8; 8]) -> Result<(), Fault> {
        Err(Fault)
    }

    fn is_staged(&mut self, _: u32, _: u64) -> bool {
        true
    }

    fn publish(
        &mut self,
        key: u32,
        addr: u64,
        bytes: &[u8],
        inspect: Option<rfx_transport::Inspector>,
    ) -> Result<(), Fault> {
        let range = self.find(key, addr, bytes.len())?;
        self.change(range.clone(), bytes);
        inspect.into_iter().for_each(|inspect| inspect(&self.bytes[range.clone()]));
        self.published.push((range, bytes[0]));
        Ok(())
    }

    fn snapshot(&mut self, key: u32, addr: u64, len: u32) -> Option<Snapshot> {
        Some(self.snapshots.open(self.now, self.find(key, addr, len as usize).ok()?, true))
    }

    fn read_snapshot(
        &mut self,
        snapshot: &Snapshot,
        key: u32,
        addr: u64,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        let offset = self.find(key, addr, into.len())?.start;
        self.snapshots.read(self.now, snapshot, offset, into, reader(&self.bytes))
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        self.completions.push_back(completion);
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.arrivals.push_back(arrival);
    }

    fn raise(&mut self, event: Event) {
        self.events.push(event);
    }

    fn count(&mut self, counter: Counter) {
        self.lost_snapshot |= counter == Counter::SnapshotLost;
    }
}
