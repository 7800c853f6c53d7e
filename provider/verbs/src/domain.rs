//! Protection domains, and the parent and thread domains that wrap them.

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::ProtectionDomain;

use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, ensure, pointer, status};
use crate::context::Context;
use crate::objects::{InUse, Object};

pub type Pd = Object<ibv_pd, PdState>;
/// A promise that lets a provider skip locks. We keep ours, for the background thread.
pub type Td = Object<ibv_td, Arc<()>>;

pub struct PdState {
    /// Whatever uses the domain holds a clone, so the count tells whether it is busy.
    pub domain: Arc<ProtectionDomain>,
    _in_use: InUse,
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is ours.
    let context = unsafe { Context::of(context) };
    pointer(|| {
        let domain = context.device.open()?.protection_domain().into();
        context.pds.insert(|_| Ok((ibv_pd::default(), PdState { domain, _in_use: Vec::new() })))
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // An allocator is for the buffers that a provider shares with its hardware, and we have none.
    const KNOWN: u32 =
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    // SAFETY: the context is ours, the attributes are readable, and what they name is live.
    pointer(|| unsafe {
        ensure((*attr).comp_mask & !KNOWN == 0, EOPNOTSUPP)?;
        let inner = &Pd::within(context, (*attr).pd)?.domain;
        let mut _in_use: InUse = vec![inner.clone()];
        if !(*attr).td.is_null() {
            _in_use.push(Arc::<()>::clone(Td::within(context, (*attr).td)?));
        }
        let state = PdState { domain: ProtectionDomain::clone(inner).into(), _in_use };
        Context::of(context).pds.insert(|_| Ok((ibv_pd { context, handle: 0 }, state)))
    })
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is ours, and is not touched once removed.
    status(|| unsafe {
        Pd::destroy(pd, |context| {
            ensure(Arc::strong_count(&Pd::at(pd).domain) == 1, EBUSY)?;
            context.pds.remove(pd);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: the context is ours, and the attributes are readable.
    pointer(|| unsafe {
        ensure((*attr).comp_mask == 0, EINVAL)?;
        Context::of(context).tds.insert(|_| Ok((ibv_td { context }, Arc::default())))
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the domain is ours, and is not touched once removed.
    status(|| unsafe {
        Td::destroy(td, |context| {
            ensure(Arc::strong_count(Td::at(td)) == 1, EBUSY)?;
            context.tds.remove(td);
            Ok(())
        })
    })
}
