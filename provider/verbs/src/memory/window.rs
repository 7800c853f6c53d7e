//! Memory windows.

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::{Access, MemoryWindow, ProtectionDomain, Slice, WindowType, Work};

use crate::abi::verbs::*;
use crate::boundary::{EINVAL, Result, ensure, pointer, status};
use crate::context::Context;
use crate::domain::Pd;
use crate::objects::Object;
use crate::qp::Qp;

pub type Mw = Object<ibv_mw, MwState>;

pub struct MwState {
    window: MemoryWindow,
    kind: WindowType,
    _in_use: Arc<ProtectionDomain>,
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, type_: u32) -> *mut ibv_mw {
    // SAFETY: the domain is ours.
    let (context, domain) = unsafe { ((*pd).context, &Pd::at(pd).domain) };
    pointer(|| {
        let kind = match type_ {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(EINVAL),
        };
        let window = domain.window(kind)?;
        let public = ibv_mw { context, pd, rkey: window.key(), handle: 0, r#type: type_ };
        let state = MwState { window, kind, _in_use: domain.clone() };
        // SAFETY: so is the domain's context.
        unsafe { Context::of(context) }.mws.insert(|_| Ok((public, state)))
    })
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the window is ours, and the program gives it up.
    status(|| unsafe {
        Mw::destroy(mw, |context| {
            context.mws.remove(mw);
            Ok(())
        })
    })
}

/// Binds a type 1 window, under the next of its keys.
pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the queue pair and the window are ours, and the request is readable.
    status(|| unsafe {
        let (qp, bind, tag) = (Qp::at(qp), &*bind, (*mw).rkey.wrapping_add(1));
        let work = binding(mw, WindowType::One, tag, &bind.bind_info)?;
        qp.pair.post(crate::post::flagged(work, bind.wr_id, bind.send_flags, &qp.shape))?;
        (*mw).rkey = Mw::at(mw).key(tag);
        Ok(())
    })
}

impl MwState {
    /// A program chooses only the low byte of a window's key.
    fn key(&self, tag: u32) -> u32 {
        self.window.key() & !0xff | tag & 0xff
    }
}

/// The work that binds `mw`, which must be of this `kind`.
///
/// # Safety
///
/// The window is null or ours, and the region is null or live.
pub unsafe fn binding(
    mw: *mut ibv_mw,
    kind: WindowType,
    tag: u32,
    info: &ibv_mw_bind_info,
) -> Result<Work> {
    ensure(!mw.is_null() && (!info.mr.is_null() || info.length == 0), EINVAL)?;
    // SAFETY: the caller's promise.
    let (mw, lkey) = unsafe { (Mw::at(mw), info.mr.as_ref().map_or(0, |mr| mr.lkey)) };
    ensure(mw.kind == kind, EINVAL)?;
    let range = Slice::new(info.addr, info.length.try_into().or(Err(EINVAL))?, lkey);
    // Programs pass their region's flags, though a window has only remote rights.
    let flags = info.mw_access_flags;
    let access = Access::from_bits_truncate(flags) - Access::LOCAL_WRITE - Access::BIND;
    Ok(Work::bind(mw.key(tag), range, access, flags & IBV_ACCESS_ZERO_BASED != 0))
}
