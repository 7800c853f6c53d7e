//! The device around the queue pair. It keeps no bytes, only a log of what it was asked to do.

use rfx_transport::{
    Access, Arrival, Atomic, Completion, Counter, Event, Fault, Host, Overrun, Sge,
};

use super::input::Spot;

/// An access to memory that the device let through.
#[derive(Debug, Clone, Copy)]
pub struct Touch {
    pub range: Sge,
    pub writes: bool,
    /// The right that the queue pair asked the device to check.
    pub access: Access,
}

impl Touch {
    pub fn is_within(&self, outer: &Sge) -> bool {
        let Sge { key, addr, len } = self.range;
        let offset = addr.checked_sub(outer.addr).map(u128::from);
        key == outer.key && offset.is_some_and(|at| at + u128::from(len) <= outer.len.into())
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Call {
    Touch(Touch),
    Complete { completion: Completion, lost: bool },
    Arrive(Arrival),
    Raise(Event),
    Count(Counter),
}

struct Region {
    range: Sge,
    access: Access,
    registered: bool,
}

pub struct Device {
    regions: [Region; 4],
    /// How many more completions fit, once an overrun is planned.
    pub room: Option<u8>,
    pub log: Vec<Call>,
}

impl Device {
    /// The region that a receive of any length fits in.
    pub const AMPLE: Spot = Spot::Start { region: 1 };

    pub fn new() -> Self {
        let region = |key, addr, len, access| Region {
            range: Sge { key, addr, len },
            access,
            registered: true,
        };
        let regions = [
            region(0, 0x1000, 16 << 10, Access::all()),
            // Not readable, or one READ would take minutes to answer.
            region(1, 1 << 40, u32::MAX, Access::all() - Access::REMOTE_READ),
            region(2, 0x8001, 1000, Access::REMOTE_READ),
            region(3, u64::MAX - 4095, 4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE),
        ];
        Self { regions, room: None, log: Vec::new() }
    }

    pub fn range(&self, spot: Spot, len: u32) -> Sge {
        let region = |n: u8| self.regions[usize::from(n % 4)].range;
        let (Sge { key, addr, .. }, offset) = match spot {
            Spot::Start { region: n } => (region(n), 0),
            Spot::Inside { region: n, offset } => (region(n), i64::from(offset / 4)),
            Spot::NearEnd { region: n, offset } => {
                (region(n), i64::from(region(n).len) - i64::from(len) + i64::from(offset))
            }
            Spot::Anywhere { key, addr } => return Sge { key: key.into(), addr, len },
        };
        Sge { key, addr: addr.wrapping_add_signed(offset), len }
    }

    pub fn deregister(&mut self, region: u8) {
        self.regions[usize::from(region % 4)].registered = false;
    }

    /// Registers the region anew, under a new key.
    pub fn register(&mut self, region: u8) {
        let region = &mut self.regions[usize::from(region % 4)];
        region.range.key += 4;
        region.registered = true;
    }

    fn touch(&mut self, range: Sge, writes: bool, access: Access) -> Result<(), Fault> {
        self.check(range.key, range.addr, range.len, access)?;
        self.note(Call::Touch(Touch { range, writes, access }));
        Ok(())
    }

    fn note(&mut self, call: Call) {
        allocation_counter::opt_out(|| self.log.push(call));
    }
}

impl Host for Device {
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        assert_ne!(len, 0, "the host was given an empty range");
        let touch = Touch { range: Sge { key, addr, len }, writes: false, access };
        let mut regions = self.regions.iter().filter(|region| region.registered);
        let allowed = regions.any(|r| r.access.contains(access) && touch.is_within(&r.range));
        allowed.then_some(()).ok_or(Fault)
    }

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        self.touch(Sge { key, addr, len: into.len() as u32 }, false, access)
    }

    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        self.touch(Sge { key, addr, len: bytes.len() as u32 }, true, access)
    }

    fn atomic(&mut self, key: u32, addr: u64, _: Atomic) -> Result<u64, Fault> {
        assert!(addr.is_multiple_of(8), "an atomic at {addr:#x} is not aligned");
        self.touch(Sge { key, addr, len: 8 }, true, Access::REMOTE_ATOMIC).map(|()| 0)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        let lost = self.room == Some(0);
        self.room = self.room.map(|room| room.saturating_sub(1));
        self.note(Call::Complete { completion, lost });
        if lost { Err(Overrun) } else { Ok(()) }
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.note(Call::Arrive(arrival));
    }

    fn raise(&mut self, event: Event) {
        self.note(Call::Raise(event));
    }

    fn count(&mut self, counter: Counter) {
        self.note(Call::Count(counter));
    }
}
