//! Posting lists of work requests.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance;
use std::slice;

use rfx_rnic::{Buffers, Remote, Slice, Work};

use crate::abi::verbs::*;
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, ensure, status};
use crate::qp::Qp;

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    let outcome = status(|| {
        qp.pair.post_batch(|batch| {
            // SAFETY: the list, and all that it points to, is readable.
            while let Some(request) = unsafe { next.as_ref() } {
                // SAFETY: as above.
                batch.post(unsafe { work(request, &qp.shape) }?)?;
                next = request.next;
            }
            Ok(())
        })
    });
    // SAFETY: `bad` is writable.
    unsafe { blame(next, bad) };
    outcome
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    let outcome = status(|| {
        // SAFETY: the list, and all that it points to, is readable.
        while let Some(request) = unsafe { next.as_ref() } {
            let max = qp.shape.cap.max_recv_sge;
            // SAFETY: as above.
            let elements = unsafe { elements(request.sg_list, request.num_sge, max) }?;
            qp.pair.post_receive(request.wr_id, elements.iter().map(registered))?;
            next = request.next;
        }
        Ok(())
    });
    // SAFETY: `bad` is writable.
    unsafe { blame(next, bad) };
    outcome
}

/// Reports the request at which a list stopped, if it did.
///
/// # Safety
///
/// `bad` is null or writable.
#[inline]
unsafe fn blame<T>(unposted: *mut T, bad: *mut *mut T) {
    if !unposted.is_null() && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(unposted) };
    }
}

/// # Safety
///
/// `list` has `count` elements, which outlive the result.
#[inline]
unsafe fn elements<'a>(list: *const ibv_sge, count: c_int, max: u32) -> Result<&'a [ibv_sge]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure(count.cast_unsigned() <= max && !list.is_null(), EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(list, count as usize) })
}

#[inline]
fn registered(element: &ibv_sge) -> Slice {
    Slice::new(element.addr, element.length, element.lkey)
}

/// # Safety
///
/// The request's elements are readable, and so are their bytes if it is inline.
#[inline]
unsafe fn buffers(request: &ibv_send_wr, limits: &ibv_qp_cap) -> Result<Buffers> {
    // SAFETY: the caller's promise.
    let elements = unsafe { elements(request.sg_list, request.num_sge, limits.max_send_sge) }?;
    if request.send_flags & IBV_SEND_INLINE == 0 {
        return Ok(elements.iter().map(registered).collect());
    }
    let len: u64 = elements.iter().map(|element| u64::from(element.length)).sum();
    ensure(len <= limits.max_inline_data.into(), EINVAL)?;
    // SAFETY: the caller's promise.
    let bytes = |element: &ibv_sge| unsafe {
        let start = with_exposed_provenance::<u8>(element.addr as usize);
        slice::from_raw_parts(start, element.length as usize)
    };
    Ok(elements.iter().filter(|element| element.length > 0).map(bytes).collect())
}

/// # Safety
///
/// As for [`buffers`].
#[inline]
unsafe fn work(request: &ibv_send_wr, shape: &ibv_qp_init_attr) -> Result<Work> {
    // SAFETY: the caller's promise.
    let local = unsafe { buffers(request, &shape.cap) }?;
    // SAFETY: both members are plain integers, and the opcode says which one is meant.
    let (rdma, atomic) = unsafe { (&request.wr.rdma, &request.wr.atomic) };
    let place = || Remote { addr: rdma.remote_addr, key: rdma.rkey };
    let word = || Remote { addr: atomic.remote_addr, key: atomic.rkey };
    let immediate = || u32::from_be(request.imm_data);
    let work = match request.opcode {
        IBV_WR_SEND => Work::send(local),
        IBV_WR_SEND_WITH_IMM => Work::send_with_immediate(local, immediate()),
        IBV_WR_RDMA_WRITE => Work::write(local, place()),
        IBV_WR_RDMA_WRITE_WITH_IMM => Work::write_with_immediate(local, place(), immediate()),
        IBV_WR_RDMA_READ => Work::read(local, place()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Work::compare_swap(local, word(), atomic.compare_add, atomic.swap)
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => Work::fetch_add(local, word(), atomic.compare_add),
        _ => return Err(EOPNOTSUPP),
    };
    let flag = |bit| request.send_flags & bit != 0;
    Ok(work
        .id(request.wr_id)
        .signaled(flag(IBV_SEND_SIGNALED) || shape.sq_sig_all != 0)
        .fenced(flag(IBV_SEND_FENCE))
        .solicited(flag(IBV_SEND_SOLICITED)))
}
