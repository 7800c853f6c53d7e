//! The device's regions and windows by key: every access by the device is checked here.

use std::sync::Arc;

use rfx_transport::{Atomic, Binding, Fault, Sge};
use rfx_wire::Qpn;

use super::direct::{Direct, DirectRegions};
use super::region::{Bytes, Region};
use super::spares::Spares;
use crate::id_table::IdTable;
use crate::limits::MAX_REGIONS;
use crate::sync::{Mutex, MutexGuard};
use crate::{Access, Error, sys};

/// How a window is bound and unbound.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let window = domain.window(WindowType::Two)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WindowType {
    /// Serves every queue pair of its domain. Each bind replaces the last, and an empty one
    /// unbinds it.
    One,
    /// Serves only the queue pair that bound it, and must be invalidated before its next bind.
    Two,
}

/// Who is using a key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct User {
    pub domain: u64,
    pub qpn: Qpn,
}

#[derive(Debug)]
enum Keyed {
    Region {
        key: u32,
        region: Arc<Region>,
    },
    /// The lock is held over each access, so none outlasts an invalidation.
    Window(Box<Mutex<Window>>),
}

#[derive(Debug)]
struct Window {
    domain: u64,
    kind: WindowType,
    bound: Option<Bound>,
}

#[derive(Debug)]
struct Bound {
    /// It names its region by key, so it shows nothing once that is gone.
    binding: Binding,
    qpn: Qpn,
    _counted: Arc<()>,
}

impl Bound {
    /// What peers call its first byte.
    fn start(&self) -> u64 {
        if self.binding.zero_based { 0 } else { self.binding.range.addr }
    }
}

/// It changes only while every worker is locked, so a region is out of the device's reach as soon
/// as it is removed.
///
/// A window's key changes in its low byte, so entries are found by the rest.
#[derive(Debug, Default)]
pub(crate) struct Regions {
    entries: IdTable<Keyed>,
    direct: DirectRegions,
    /// Until a region is staged, no request needs a second look at its key.
    pub any_staged: bool,
    pub spares: Spares,
    #[cfg(feature = "corruption")]
    pub corrupter: super::corruption::Corrupter,
}

impl Regions {
    pub fn insert_region(&mut self, region: Arc<Region>) -> Result<u32, Error> {
        let key = self.insert(|key| Keyed::Region { key, region: region.clone() })?;
        self.direct.insert(key, &region);
        Ok(key)
    }

    pub fn insert_window(&mut self, domain: u64, kind: WindowType) -> Result<u32, Error> {
        self.insert(|_| Keyed::Window(Box::new(Mutex::new(Window { domain, kind, bound: None }))))
    }

    /// Returns the entry's key, which is random: it is all that guards the memory from a peer.
    fn insert(&mut self, make: impl FnOnce(u32) -> Keyed) -> Result<u32, Error> {
        if self.entries.len() >= MAX_REGIONS as usize {
            return Err(Error::Exhausted("the device has its limit of regions and windows"));
        }
        loop {
            let key = sys::random();
            // Programs take 0 and all ones to mean "no key".
            if (1..=0xff_fffe).contains(&(key >> 8)) && self.entries.has_room_for(key >> 8) {
                self.entries.insert(key >> 8, make(key));
                return Ok(key);
            }
        }
    }

    pub fn replace_region(&mut self, key: u32, region: Arc<Region>) {
        self.direct.remove(key);
        self.direct.insert(key, &region);
        self.entries.remove(key >> 8);
        self.entries.insert(key >> 8, Keyed::Region { key, region });
    }

    pub fn remove(&mut self, key: u32) {
        self.direct.remove(key);
        let removed = self.entries.remove(key >> 8);
        // Or the spares would outlive their last use. Other staged regions soon make new ones.
        if matches!(removed, Some(Keyed::Region { region, .. }) if region.stage.get().is_some()) {
            self.spares = Spares::default();
        }
    }

    #[inline]
    pub fn region(&self, domain: u64, wanted: u32) -> Result<&Region, Fault> {
        match self.entries.get(wanted >> 8) {
            Some(Keyed::Region { key, region }) if *key == wanted && region.domain == domain => {
                Ok(region)
            }
            _ => Err(Fault),
        }
    }

    fn window(&self, key: u32) -> Result<&Mutex<Window>, Fault> {
        match self.entries.get(key >> 8) {
            Some(Keyed::Window(window)) => Ok(window),
            _ => Err(Fault),
        }
    }

    /// Runs `work` on the region and offset that `range` names, if `user` has `access` to it.
    #[inline(always)]
    pub(super) fn reach<T>(
        &self,
        user: User,
        range: Sge,
        access: Access,
        work: impl FnOnce(&Region, usize) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let _window;
        let (region, offset) = match self.region(user.domain, range.key) {
            Ok(region) => (region, region.offset(range.addr, range.len as usize, access)?),
            Err(Fault) => {
                let found;
                (_window, found) = self.look_through_window(user, range, access)?;
                found
            }
        };
        work(region, offset)
    }

    /// The region and offset that a window shows, for as long as the window stays locked.
    #[inline(never)]
    fn look_through_window(
        &self,
        user: User,
        range: Sge,
        access: Access,
    ) -> Result<(MutexGuard<'_, Window>, (&Region, usize)), Fault> {
        let window = self.window(range.key)?.lock();
        let bound @ Bound { binding, qpn, .. } = window.bound.as_ref().ok_or(Fault)?;
        let offset = range.addr.checked_sub(bound.start()).ok_or(Fault)?;
        let allowed = binding.key == range.key
            && (window.kind == WindowType::One || *qpn == user.qpn)
            // A window's key is no local key, and its rights are all remote.
            && !access.is_empty()
            && binding.access.contains(access)
            && offset.saturating_add(range.len.into()) <= binding.range.len.into();
        if !allowed {
            return Err(Fault);
        }
        let region = self.region(user.domain, binding.range.key)?;
        let offset =
            region.offset(binding.range.addr + offset, range.len as usize, Access::BIND)?;
        Ok((window, (region, offset)))
    }

    #[inline(always)]
    pub fn check(&self, user: User, range: Sge, access: Access) -> Result<(), Fault> {
        let Sge { addr, len, key } = range;
        match self.direct.get(user.domain, key, access) {
            Some(direct) => direct.memory.at(direct.offset(addr), len as usize).map(drop),
            None => self.check_indirectly(user, Place { key, addr }, len, access),
        }
    }

    #[inline(always)]
    pub fn read(
        &self,
        user: User,
        at: Place,
        into: &mut [u8],
        access: Access,
    ) -> Result<(), Fault> {
        match self.unstaged(user, at.key, access) {
            Some(direct) => direct.memory.read(direct.offset(at.addr), into),
            None => self.read_indirectly(user, at, into, access),
        }
    }

    #[inline(always)]
    pub fn write(&self, user: User, at: Place, bytes: &[u8], access: Access) -> Result<(), Fault> {
        // Without that right, the program's memory may be a read-only mapping.
        match self.unstaged(user, at.key, access | Access::LOCAL_WRITE) {
            Some(direct) => direct.memory.write(direct.offset(at.addr), bytes),
            None => self.write_indirectly(user, at, bytes, access),
        }
    }

    #[inline(always)]
    fn unstaged(&self, user: User, key: u32, access: Access) -> Option<&Direct> {
        let get = || self.direct.get(user.domain, key, access);
        if self.any_staged && get()?.region.stage.get().is_some() { None } else { get() }
    }

    #[cold]
    #[inline(never)]
    fn check_indirectly(
        &self,
        user: User,
        at: Place,
        len: u32,
        access: Access,
    ) -> Result<(), Fault> {
        self.reach(user, at.range(len as usize)?, access, |_, _| Ok(()))
    }

    #[cold]
    #[inline(never)]
    fn read_indirectly(
        &self,
        user: User,
        at: Place,
        into: &mut [u8],
        access: Access,
    ) -> Result<(), Fault> {
        self.reach(user, at.range(into.len())?, access, |region, offset| region.read(offset, into))
    }

    #[cold]
    #[inline(never)]
    fn write_indirectly(
        &self,
        user: User,
        at: Place,
        bytes: &[u8],
        access: Access,
    ) -> Result<(), Fault> {
        self.reach(user, at.range(bytes.len())?, access, |region, offset| {
            region.write(offset, bytes)
        })
    }

    pub fn atomic(&self, user: User, at: Place, op: Atomic) -> Result<u64, Fault> {
        let work = |region: &Region, offset| region.update(offset, |original| op.apply(original));
        self.reach(user, at.range(8)?, Access::REMOTE_ATOMIC, work)
    }

    pub fn store(&self, user: User, at: Place, word: [u8; 8]) -> Result<(), Fault> {
        let work = |region: &Region, offset| region.update(offset, |_| u64::from_ne_bytes(word));
        self.reach(user, at.range(8)?, Access::REMOTE_WRITE, work).map(drop)
    }

    /// Checks a key's rights at the start of whatever it shows.
    pub fn check_key(&self, user: User, key: u32, access: Access) -> Result<(), Fault> {
        let addr = match self.region(user.domain, key) {
            Ok(region) => region.iova,
            Err(Fault) => self.window(key)?.lock().bound.as_ref().ok_or(Fault)?.start(),
        };
        self.check(user, Sge { addr, len: 0, key }, access)
    }

    /// Where the bytes of a peer's WRITE lie in the program's own memory.
    pub fn pointer(&self, user: User, range: Sge) -> Result<*mut u8, Fault> {
        self.reach(user, range, Access::REMOTE_WRITE, |region, offset| match &region.bytes {
            Bytes::Foreign(foreign) => foreign.at(offset, 0),
            Bytes::Owned(_) | Bytes::Parcels(_) => Err(Fault),
        })
    }

    /// Where a place lies in the process, which is the same under every key that shows it.
    pub fn locate(&self, user: User, at: Place, access: Access) -> Result<u64, Fault> {
        self.reach(user, at.range(0)?, access, |region, offset| match &region.bytes {
            Bytes::Foreign(foreign) => Ok(foreign.at(offset, 0)?.addr() as u64),
            Bytes::Owned(bytes) => Ok((bytes.lock().as_ptr().addr() + offset) as u64),
            // A parcel is one request's alone, so no other message could overwrite it.
            Bytes::Parcels(_) => Err(Fault),
        })
    }

    pub fn prefetch(&self, domain: u64, range: Sge, access: Access) -> Result<(), Fault> {
        let region = self.region(domain, range.key)?;
        let offset = region.offset(range.addr, range.len as usize, access)?;
        match &region.bytes {
            Bytes::Foreign(foreign) => foreign.prefetch(offset, range.len as usize, access),
            Bytes::Owned(_) | Bytes::Parcels(_) => Ok(()),
        }
    }

    pub fn bind(&self, user: User, binding: &Binding) -> Result<(), Fault> {
        let mut window = self.window(binding.key)?.lock();
        let Binding { range, access, .. } = *binding;
        let allowed = window.domain == user.domain
            && !access.intersects(Access::LOCAL_WRITE | Access::BIND)
            && match window.kind {
                WindowType::One => !binding.zero_based,
                WindowType::Two => window.bound.is_none() && range.len > 0,
            };
        if !allowed {
            return Err(Fault);
        }
        if range.len == 0 {
            window.bound = None;
            return Ok(());
        }
        let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let needed = if writes { Access::BIND | Access::LOCAL_WRITE } else { Access::BIND };
        let region = self.region(user.domain, range.key)?;
        region.offset(range.addr, range.len as usize, needed)?;
        let _counted = region.windows.clone();
        window.bound = Some(Bound { binding: *binding, qpn: user.qpn, _counted });
        Ok(())
    }

    pub fn invalidate(&self, user: User, key: u32) -> Result<(), Fault> {
        let mut window = self.window(key)?.lock();
        let allowed = window.domain == user.domain && window.kind == WindowType::Two;
        window.bound.take_if(|bound| allowed && bound.binding.key == key).map(drop).ok_or(Fault)
    }
}

/// An address under a key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub key: u32,
    pub addr: u64,
}

impl Place {
    #[inline]
    pub(super) fn range(self, len: usize) -> Result<Sge, Fault> {
        Ok(Sge { addr: self.addr, len: len.try_into().or(Err(Fault))?, key: self.key })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::super::{Foreign, Stage};
    use super::*;

    const LEN: usize = 64;

    #[allow(unsafe_code)]
    fn region(rng: &mut fastrand::Rng) -> Arc<Region> {
        let access = Access::from_bits_truncate(rng.u32(..));
        let base = Box::leak(Box::new([rng.u8(..); LEN])).as_mut_ptr();
        // SAFETY: the memory is never freed, and nothing else uses it.
        let bytes = Bytes::Foreign(unsafe { Foreign::pages(base, LEN, access) }.unwrap());
        let iova = rng.choice([0, 4096, u64::MAX - LEN as u64]).unwrap();
        let (domain, windows, stage) = (rng.u64(..2), Arc::default(), Default::default());
        Arc::new(Region { domain, windows, stage, bytes, iova, len: LEN, access })
    }

    #[test]
    fn a_direct_access_ends_as_an_indirect_one_does() {
        let (mut rng, mut regions) = (fastrand::Rng::with_seed(1), Regions::default());
        let (mut known, mut allowed) = (Vec::new(), 0);
        for _ in 0..300 {
            let new = region(&mut rng);
            known.push((regions.insert_region(new.clone()).unwrap(), new));
        }
        for (key, old) in &mut known[..100] {
            *old = region(&mut rng);
            regions.replace_region(*key, old.clone());
        }
        known[50..150].iter().for_each(|&(key, _)| regions.remove(key));

        for _ in 0..100_000 {
            let (key, region) = rng.choice(&known).unwrap();
            let key = key ^ rng.choice([0, 0, 0, 1, 1 << 31]).unwrap();
            let addr = region.iova.wrapping_add_signed(rng.i64(-8..LEN as i64 + 8));
            let (at, len) = (Place { key, addr }, rng.usize(..16));
            let user = User { domain: rng.u64(..2), qpn: Qpn::new(2) };
            let access =
                rng.choice([Access::empty(), Access::REMOTE_READ, Access::REMOTE_WRITE]).unwrap();

            let checked = regions.check(user, at.range(len).unwrap(), access);
            assert_eq!(checked, regions.check_indirectly(user, at, len as u32, access));
            let bytes = &rng.u128(..).to_ne_bytes()[..len];
            let written = regions.write(user, at, bytes, access);
            let (mut read, mut expected) = (vec![0; len], vec![0; len]);
            assert_eq!(regions.read(user, at, &mut read, access), checked);
            assert_eq!(regions.read_indirectly(user, at, &mut expected, access), checked);
            assert!(read == expected && (written.is_err() || read == bytes));
            assert_eq!(written, regions.write_indirectly(user, at, bytes, access));
            allowed += usize::from(written.is_ok());
        }
        assert!(allowed > 1000, "{allowed}");
    }

    #[test]
    fn a_region_that_is_staged_later_is_no_longer_reached_directly() {
        let (mut rng, mut regions) = (fastrand::Rng::with_seed(1), Regions::default());
        let both = [region(&mut rng), region(&mut rng)];
        let keys = both.clone().map(|region| regions.insert_region(region).unwrap());
        regions.any_staged = true;
        both[0].stage.get_or_init(|| Box::new(Stage::new()));
        let is_direct = [0, 1].map(|index| {
            let user = User { domain: both[index].domain, qpn: Qpn::new(2) };
            regions.unstaged(user, keys[index], Access::empty()).is_some()
        });
        assert_eq!(is_direct, [false, true]);
    }
}
