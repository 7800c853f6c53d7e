//! Memory regions.

pub mod buffer;
pub mod device;
pub mod window;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_link::sync::Mutex;
use rfx_rnic::{Access, Error, MemoryRegion, ProtectionDomain, Slice};

use self::device::DeviceMemory;
use crate::abi::driver::verbs_mr;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, pointer, status, warn};
use crate::context::Context;
use crate::domain::Pd;
use crate::objects::Object;
use crate::post::elements;

pub type Mr = Object<verbs_mr, Mutex<Registration>>;

/// Fields drop in order, so the region is gone before its memory.
pub struct Registration {
    pub region: MemoryRegion,
    request: Request,
}

/// What the program asked to register.
#[derive(Clone)]
struct Request {
    domain: Arc<ProtectionDomain>,
    start: *mut u8,
    len: usize,
    iova: u64,
    flags: u32,
    /// What `start` points into, unless that is the program's own memory.
    memory: Option<Arc<DeviceMemory>>,
}

const _: () = assert!(
    Access::LOCAL_WRITE.bits() == IBV_ACCESS_LOCAL_WRITE
        && Access::REMOTE_WRITE.bits() == IBV_ACCESS_REMOTE_WRITE
        && Access::REMOTE_READ.bits() == IBV_ACCESS_REMOTE_READ
        && Access::REMOTE_ATOMIC.bits() == IBV_ACCESS_REMOTE_ATOMIC
        && Access::BIND.bits() == IBV_ACCESS_MW_BIND
        && Access::REMOTE_FLUSH.bits() == IBV_ACCESS_FLUSH_GLOBAL
);

impl Request {
    /// # Safety
    ///
    /// The memory is lent to the device for as long as the region lives.
    unsafe fn register(&self) -> Result<MemoryRegion> {
        const NOT_RIGHTS: u32 = IBV_ACCESS_HUGETLB
            | IBV_ACCESS_RELAXED_ORDERING
            | IBV_ACCESS_ZERO_BASED
            | IBV_ACCESS_ON_DEMAND;
        let Self { ref domain, start, len, iova, flags, .. } = *self;
        ensure(flags & IBV_ACCESS_FLUSH_PERSISTENT == 0, EOPNOTSUPP)?;
        let access = Access::from_bits(flags & !NOT_RIGHTS).ok_or(EINVAL)?;
        let iova = if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 };
        // SAFETY: the caller's promise.
        Ok(unsafe {
            if flags & IBV_ACCESS_ON_DEMAND == 0 {
                domain.register(start, len, iova, access).inspect_err(explain_missing_hooks)
            } else {
                domain.register_on_demand(start, len, iova, access)
            }
        }?)
    }

    /// # Safety
    ///
    /// As for [`Self::register`], and `pd` is ours.
    unsafe fn fulfil(self, pd: *mut ibv_pd) -> Result<*mut verbs_mr> {
        // SAFETY: the caller's promise.
        let (region, context) = unsafe { (self.register()?, (*pd).context) };
        let (key, length) = (region.key(), self.len);
        let mr = ibv_mr { context, pd, length, lkey: key, rkey: key, ..Default::default() };
        // libibverbs has not marked device memory for `fork`, and this keeps it from undoing that.
        let access = self.flags | self.memory.as_ref().map_or(0, |_| IBV_ACCESS_ON_DEMAND);
        let state = Mutex::new(Registration { region, request: self });
        // SAFETY: the domain's context is ours too.
        unsafe { Context::of(context) }.mrs.insert(|_| Ok((verbs_mr::new(mr, access), state)))
    }
}

/// An errno alone would not tell anyone why no memory can be registered, so that is said once.
fn explain_missing_hooks(error: &Error) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if matches!(error, Error::Unhooked(_)) && !WARNED.swap(true, Relaxed) {
        warn(error);
    }
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    flags: u32,
) -> *mut verbs_mr {
    // SAFETY: the domain is ours, and by registering it, the program lends the memory.
    pointer(|| unsafe {
        let domain = Pd::at(pd).domain.clone();
        Request { domain, start: start.cast(), len, iova, flags, memory: None }.fulfil(pd)
    })
}

/// The start of `ibv_mr_init_attr`, which rdma-core has from release 59 on.
#[repr(C)]
pub struct MrInitAttr {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
}

pub unsafe extern "C" fn reg_mr_ex(pd: *mut ibv_pd, attr: *const MrInitAttr) -> *mut verbs_mr {
    const IOVA: u64 = 1;
    const ADDR: u64 = 2;
    const FD_AND_OFFSET: u64 = 4 | 8;
    // SAFETY: the attributes have the members that their mask names, and the rest is as for `reg_mr`.
    pointer(|| unsafe {
        let has = |bits| (*attr).comp_mask & bits != 0;
        ensure(has(ADDR) != has(FD_AND_OFFSET), EINVAL)?;
        // A dma-buf, or a handle for hints to the PCIe bus.
        ensure(!has(!(IOVA | ADDR)), EOPNOTSUPP)?;
        let (start, len, flags) = ((*attr).addr.cast::<u8>(), (*attr).length, (*attr).access);
        let iova = if has(IOVA) { (*attr).iova } else { start.addr() as u64 };
        Request { domain: Pd::at(pd).domain.clone(), start, len, iova, flags, memory: None }
            .fulfil(pd)
    })
}

/// A failure leaves the region as it was, and a success leaves it its key.
pub unsafe extern "C" fn rereg_mr(
    mr: *mut verbs_mr,
    changes: u32,
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    flags: u32,
) -> c_int {
    status(|| {
        // SAFETY: the region is ours.
        let (context, mr) = unsafe { ((*mr).mr.context, Mr::at(mr)) };
        mr.refuse_if_inherited()?;
        let mut current = mr.lock();
        let mut request = current.request.clone();
        ensure(changes != 0 && request.memory.is_none(), EINVAL)?;
        if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            (request.start, request.len, request.iova) = (start.cast(), len, start.addr() as u64);
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            // SAFETY: a domain is live if there is one.
            request.domain = unsafe { Pd::within(context, pd) }?.domain.clone();
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            // libibverbs treats the two kinds differently around `fork`, and would lose count.
            ensure((request.flags ^ flags) & IBV_ACCESS_ON_DEMAND == 0, EOPNOTSUPP)?;
            request.flags = flags;
        }
        // SAFETY: by registering it, the program lends the memory.
        current.region.replace(unsafe { request.register() }?)?;
        current.request = request;
        Ok(())
    })
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the region is ours, and is not touched once removed.
    status(|| unsafe {
        Mr::destroy(mr, |context| {
            ensure(!Mr::at(mr).lock().region.has_windows(), EBUSY)?;
            context.mrs.remove(mr);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    list: *const ibv_sge,
    count: u32,
) -> c_int {
    status(|| {
        // SAFETY: the domain is ours, and the list is readable.
        let (pd, ranges) = unsafe { (Pd::at(pd), elements(list, count as usize, u32::MAX)?) };
        ensure(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, EINVAL)?;
        let (fault, write) = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => (true, false),
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => (true, true),
            // The device has no page table to fill, so only the key and address are checked.
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => (false, false),
            _ => return Err(EOPNOTSUPP),
        };
        ranges.iter().try_for_each(|range| {
            let len = if fault { range.length } else { 0 };
            Ok(pd.domain.prefetch(Slice::new(range.addr, len, range.lkey), write)?)
        })
    })
}
