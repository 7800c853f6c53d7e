//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rfx_rnic::{Access, MemoryRegion, ProtectionDomain};

use crate::abi::driver::verbs_mr;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, pointer, status};
use crate::context::Context;
use crate::objects::Object;

/// Whatever uses the domain holds a clone, so the count tells whether it is busy.
pub type Pd = Object<ibv_pd, Arc<ProtectionDomain>>;
pub type Mr = Object<verbs_mr, (MemoryRegion, Arc<ProtectionDomain>)>;

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is ours.
    let context = unsafe { Context::of(context) };
    let domain = || Arc::new(context.device.protection_domain());
    pointer(|| context.pds.insert(|_| Ok((ibv_pd::default(), domain()))))
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is ours, and is not touched once removed.
    status(|| unsafe {
        let context = Context::of((*pd).context);
        context.destroy(|| {
            ensure(Arc::strong_count(Pd::at(pd)) == 1, EBUSY)?;
            context.pds.remove(pd);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    iova: u64,
    flags: u32,
) -> *mut verbs_mr {
    // SAFETY: the domain is ours.
    let (context, domain) = unsafe { (Context::of((*pd).context), Pd::at(pd)) };
    pointer(|| {
        // SAFETY: by registering it, the program lends the memory to the device.
        let region = unsafe { domain.register(start.cast(), len, iova, region_access(flags)?) }?;
        let mut mr = verbs_mr::default();
        (mr.mr.lkey, mr.mr.rkey) = (region.key(), region.key());
        context.mrs.insert(|_| Ok((mr, (region, Arc::clone(domain)))))
    })
}

pub unsafe extern "C" fn dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the region is ours, and the program gives it up.
    status(|| unsafe {
        let context = Context::of((*mr).context);
        context.destroy(|| {
            context.mrs.remove(mr);
            Ok(())
        })
    })
}

const _: () = assert!(
    Access::LOCAL_WRITE.bits() == IBV_ACCESS_LOCAL_WRITE
        && Access::REMOTE_WRITE.bits() == IBV_ACCESS_REMOTE_WRITE
        && Access::REMOTE_READ.bits() == IBV_ACCESS_REMOTE_READ
        && Access::REMOTE_ATOMIC.bits() == IBV_ACCESS_REMOTE_ATOMIC
);

fn region_access(flags: u32) -> Result<Access> {
    // A hint, and a right that nothing can use.
    const HARMLESS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_MW_BIND;
    ensure(flags & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) == 0, EOPNOTSUPP)?;
    Access::from_bits(flags & !HARMLESS).ok_or(EINVAL)
}
