//! `ibv_wr_*`: requests built call by call, then posted all together or not at all.

use std::ffi::c_int;

use rfx_rnic::{Buffers, Remote, Slice, WindowType, Work};

use super::{Destination, elements, flagged, inline, registered};
use crate::abi::driver::verbs_qp;
use crate::abi::verbs::*;
use crate::attach::Library;
use crate::boundary::{
    EINVAL, EOPNOTSUPP, Errno, Result, data_path_status, ensure, guard_data_path,
};
use crate::memory::window::binding;
use crate::qp::Qp;
use crate::races::entry;

/// A request has no buffers until a later call gives it some.
const NOTHING: [Slice; 0] = [];

/// The requests since `ibv_wr_start`.
pub struct Drafts {
    list: Vec<Draft>,
    /// The building calls return nothing, so the first failure waits here for `ibv_wr_complete`.
    failure: Option<Errno>,
}

struct Draft {
    work: Work,
    destination: Destination,
    takes_buffers: bool,
}

impl Drafts {
    pub fn with_capacity(sends: u32) -> Self {
        Self { list: Vec::with_capacity(sends as usize), failure: None }
    }
}

/// The `IBV_QP_EX_WITH_*` that a type of queue pair offers, under this libibverbs.
pub fn operations(qp_type: u32, library: &Library) -> u64 {
    const UD: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const UC: u64 = UD
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_BIND_MW
        | IBV_QP_EX_WITH_LOCAL_INV;
    const RC: u64 = UC
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_SEND_WITH_INV;
    const LATER: [u64; 2] = [IBV_QP_EX_WITH_ATOMIC_WRITE, IBV_QP_EX_WITH_FLUSH];
    let Some(later) = library.later_builders else { return 0 };
    match qp_type {
        IBV_QPT_UD => UD,
        IBV_QPT_UC => UC,
        IBV_QPT_RC | IBV_QPT_XRC_SEND => RC | LATER.iter().take(later).sum::<u64>(),
        _ => 0,
    }
}

/// A queue pair that `ibv_qp_to_qp_ex` accepts.
pub fn extend(qp_base: ibv_qp, library: &Library) -> Result<verbs_qp> {
    let later = library.later_builders.ok_or(EOPNOTSUPP)?;
    let qp = ibv_qp_ex {
        qp_base,
        wr_atomic_cmp_swp: atomic_cmp_swp as _,
        wr_atomic_fetch_add: atomic_fetch_add as _,
        wr_bind_mw: bind_mw as _,
        wr_local_inv: local_inv as _,
        wr_rdma_read: rdma_read as _,
        wr_rdma_write: rdma_write as _,
        wr_rdma_write_imm: rdma_write_imm as _,
        wr_send: send as _,
        wr_send_imm: send_imm as _,
        wr_send_inv: send_inv as _,
        wr_send_tso: send_tso as _,
        wr_set_ud_addr: set_ud_addr as _,
        wr_set_xrc_srqn: set_xrc_srqn as _,
        wr_set_inline_data: set_inline_data as _,
        wr_set_inline_data_list: set_inline_data_list as _,
        wr_set_sge: set_sge as _,
        wr_set_sge_list: set_sge_list as _,
        wr_start: start as _,
        wr_complete: entry!(complete, (qp: *mut ibv_qp_ex) -> c_int, post),
        wr_abort: abort as _,
        ..Default::default()
    };
    Ok(verbs_qp::extended(qp, &[atomic_write as _, flush as _], later))
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the queue pair is ours.
    unsafe { Qp::at(qp) }.drafts.acquire();
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the queue pair is ours.
    let state = unsafe { Qp::at(qp) };
    let post = |Drafts { list, failure }: &mut Drafts| {
        failure.map_or(Ok(()), Err)?;
        let addressed = matches!(state.shape.qp_type, IBV_QPT_UD | IBV_QPT_XRC_SEND);
        let is_lost = |draft: &Draft| {
            addressed && matches!(draft.destination, Destination::Peer) && !draft.work.is_local()
        };
        ensure(!list.iter().any(is_lost), EINVAL)?;
        state.pair.post_locked(|queue| {
            queue.admits(list.iter().map(|draft| &draft.work))?;
            // SAFETY: the program keeps an address handle until its request completes.
            list.drain(..)
                .try_for_each(|draft| unsafe { draft.destination.post(queue, draft.work) })
        })
    };
    // SAFETY: this thread has called `start`.
    unsafe {
        let outcome = data_path_status(|| state.drafts.with(post));
        abort(qp);
        outcome
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the queue pair is ours, and this thread has called `start`.
    unsafe {
        let drafts = &Qp::at(qp).drafts;
        drafts.with(|drafts| {
            drafts.list.clear();
            drafts.failure = None;
        });
        drafts.release();
    }
}

/// Runs one building call, unless an earlier one has failed.
///
/// # Safety
///
/// The queue pair is ours, and this thread has called `start`.
#[inline]
unsafe fn build(
    qp: *mut ibv_qp_ex,
    step: impl FnOnce(&mut Vec<Draft>, &ibv_qp_init_attr) -> Result<()>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let qp = Qp::at(qp);
        qp.drafts.with(|Drafts { list, failure }| {
            *failure = failure.or_else(|| guard_data_path(|| step(list, &qp.shape)).err());
        });
    }
}

/// Declares the calls that begin a request.
macro_rules! operations {
    ($takes_buffers:literal: $(fn $name:ident($($argument:ident: $type:ty),*) $work:block)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            let work = || -> Result<Work> { $work };
            // SAFETY: the queue pair is ours, and this thread has called `start`.
            unsafe {
                let (id, flags) = ((*qp).wr_id, (*qp).wr_flags);
                build(qp, |list, shape| {
                    ensure(list.len() < shape.cap.max_send_wr as usize, Errno(libc::ENOMEM))?;
                    let (work, destination) = (flagged(work()?, id, flags, shape), Destination::Peer);
                    list.push(Draft { work, destination, takes_buffers: $takes_buffers });
                    Ok(())
                });
            }
        }
    )*};
}

operations! { true:
    fn send() {
        Ok(Work::send(NOTHING))
    }
    fn send_imm(immediate: u32) {
        Ok(Work::send_with_immediate(NOTHING, u32::from_be(immediate)))
    }
    fn send_inv(key: u32) {
        Ok(Work::send_with_invalidate(NOTHING, key))
    }
    fn send_tso(_header: *const u8, _header_len: u16, _segment_len: u16) {
        Err(EOPNOTSUPP)
    }
    fn rdma_write(key: u32, addr: u64) {
        Ok(Work::write(NOTHING, Remote { addr, key }))
    }
    fn rdma_write_imm(key: u32, addr: u64, immediate: u32) {
        Ok(Work::write_with_immediate(NOTHING, Remote { addr, key }, u32::from_be(immediate)))
    }
    fn rdma_read(key: u32, addr: u64) {
        Ok(Work::read(NOTHING, Remote { addr, key }))
    }
    fn atomic_cmp_swp(key: u32, addr: u64, compare: u64, swap: u64) {
        Ok(Work::compare_swap(NOTHING, Remote { addr, key }, compare, swap))
    }
    fn atomic_fetch_add(key: u32, addr: u64, add: u64) {
        Ok(Work::fetch_add(NOTHING, Remote { addr, key }, add))
    }
}

operations! { false:
    fn atomic_write(key: u32, addr: u64, value: *const [u8; 8]) {
        // SAFETY: the value is null or readable.
        Ok(Work::atomic_write(*unsafe { value.as_ref() }.ok_or(EINVAL)?, Remote { addr, key }))
    }
    fn flush(key: u32, addr: u64, len: usize, placement: u8, level: u8) {
        ensure(placement != 0 && placement & !(IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT) == 0, EINVAL)?;
        let len = match level {
            IBV_FLUSH_RANGE => Some(len.try_into().or(Err(EINVAL))?),
            IBV_FLUSH_MR => None,
            _ => return Err(EINVAL),
        };
        Ok(Work::flush_to(Remote { addr, key }, len, placement))
    }
    fn bind_mw(mw: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) {
        // SAFETY: the window is ours, and the range is readable and names a live region.
        unsafe { binding(mw, WindowType::Two, key, &*info) }
    }
    fn local_inv(key: u32) {
        Ok(Work::invalidate(key))
    }
}

/// # Safety
///
/// As for [`build`].
#[inline]
unsafe fn set_buffers(qp: *mut ibv_qp_ex, buffers: impl FnOnce(&ibv_qp_cap) -> Result<Buffers>) {
    let step = |list: &mut Vec<Draft>, shape: &ibv_qp_init_attr| {
        let draft = list.last_mut().ok_or(EINVAL)?;
        if draft.takes_buffers {
            draft.work.set_buffers(buffers(&shape.cap)?);
        }
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { build(qp, step) }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the same call, with a list of one.
    unsafe { set_sge_list(qp, 1, &ibv_sge { addr, length, lkey }) }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: this thread has called `start`, and the list is readable.
    unsafe {
        set_buffers(qp, |cap| {
            Ok(elements(list, count, cap.max_send_sge)?.iter().map(registered).collect())
        });
    }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut u8, length: usize) {
    // SAFETY: the same call, with a list of one.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr: addr.cast(), length }) }
}

unsafe extern "C" fn set_inline_data_list(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_data_buf,
) {
    // SAFETY: this thread has called `start`, and the list and its bytes are readable.
    unsafe {
        set_buffers(qp, |cap| inline(elements(list, count, u32::MAX)?.iter().copied(), cap));
    }
}

/// # Safety
///
/// As for [`build`].
#[inline]
unsafe fn set_destination(qp: *mut ibv_qp_ex, qp_type: u32, destination: Result<Destination>) {
    let step = |list: &mut Vec<Draft>, shape: &ibv_qp_init_attr| {
        ensure(shape.qp_type == qp_type, EINVAL)?;
        list.last_mut().ok_or(EINVAL)?.destination = destination?;
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { build(qp, step) }
}

unsafe extern "C" fn set_ud_addr(
    qp: *mut ibv_qp_ex,
    ah: *mut ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    let destination = Destination::datagram(Datagram { ah, remote_qpn, remote_qkey });
    // SAFETY: the queue pair is ours, and this thread has called `start`.
    unsafe { set_destination(qp, IBV_QPT_UD, destination) }
}

unsafe extern "C" fn set_xrc_srqn(qp: *mut ibv_qp_ex, number: u32) {
    // SAFETY: the queue pair is ours, and this thread has called `start`.
    unsafe { set_destination(qp, IBV_QPT_XRC_SEND, Ok(Destination::Srq(number))) }
}
