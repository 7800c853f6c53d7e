//! Protection domains, and the parent and thread domains that wrap them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_int;
use std::sync::Arc;

use rfx_link::sync::Mutex;
use rfx_rnic::ProtectionDomain;

use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, EOPNOTSUPP, Result, ensure, guard, pointer, status};
use crate::context::Context;
use crate::objects::{InUse, Object, quota};

pub type PdObject = Object<ibv_pd, Pd>;
/// A promise that lets a provider skip locks. We keep ours, for the background thread.
pub type Td = Object<ibv_td, Arc<()>>;

pub struct Pd {
    /// Whatever uses the domain holds a clone, so the count tells whether it is busy.
    pub domain: Arc<ProtectionDomain>,
    /// The plain domain that the program allocated, which a parent domain shares.
    root: *mut ibv_pd,
    _in_use: InUse,
}

/// A forked child's own domains, by the root of the inherited ones that they stand in for.
#[derive(Default)]
pub struct Successors(Mutex<BTreeMap<*mut ibv_pd, *mut ibv_pd>>);

impl Pd {
    /// The domain in which this process makes objects. It is the parent's only if a child could
    /// not get its own, and then it makes nothing.
    ///
    /// # Safety
    ///
    /// `pd` is ours, and outlives the result.
    pub unsafe fn at<'a>(pd: *mut ibv_pd) -> &'a Self {
        // SAFETY: the caller's promise. A successor lives as long as the context.
        unsafe {
            let found = PdObject::at(pd);
            if !found.is_inherited() {
                return found;
            }
            PdObject::at(guard(|| successor(Context::of((*pd).context), found.root)).unwrap_or(pd))
        }
    }

    /// As [`Self::at`], for a pointer that may be null, or another context's or vendor's.
    ///
    /// # Safety
    ///
    /// `context` is ours. `pd` is null, or outlives the result.
    pub unsafe fn within<'a>(context: *mut ibv_context, pd: *mut ibv_pd) -> Result<&'a Self> {
        // SAFETY: the caller's promise, and what a context of ours has made is ours.
        unsafe {
            ensure(!pd.is_null() && (*pd).context == context, EINVAL)?;
            Ok(Self::at(pd))
        }
    }
}

#[cold]
fn successor(context: &Context, root: *mut ibv_pd) -> Result<*mut ibv_pd> {
    // This fails for a context that is still the parent's, whose lock may be held for ever.
    context.device.open()?;
    match context.successors.0.lock().entry(root) {
        Entry::Occupied(known) => Ok(*known.get()),
        Entry::Vacant(place) => Ok(*place.insert(allocate(context, Some(root))?)),
    }
}

fn allocate(context: &Context, root: Option<*mut ibv_pd>) -> Result<*mut ibv_pd> {
    let device = context.device.open()?;
    let _in_use: InUse = vec![Arc::new(quota::PDS.take(device)?)];
    let domain = device.protection_domain().into();
    context
        .pds
        .insert(|pd| Ok((ibv_pd::default(), Pd { domain, root: root.unwrap_or(pd), _in_use })))
}

pub unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the context is ours.
    pointer(|| allocate(unsafe { Context::of(context) }, None))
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
        let &Pd { domain: ref inner, root, .. } = Pd::within(context, (*attr).pd)?;
        let mut _in_use: InUse = vec![inner.clone()];
        if !(*attr).td.is_null() {
            _in_use.push(Arc::<()>::clone(Td::within(context, (*attr).td)?));
        }
        let state = Pd { domain: ProtectionDomain::clone(inner).into(), root, _in_use };
        Context::of(context).pds.insert(|_| Ok((ibv_pd { context, handle: 0 }, state)))
    })
}

pub unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the domain is ours, and is not touched once removed.
    status(|| unsafe {
        PdObject::destroy(pd, |context| {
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
