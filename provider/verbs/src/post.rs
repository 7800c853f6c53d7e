//! Posting lists of work requests.

use std::ffi::c_int;
use std::ptr::with_exposed_provenance;
use std::slice;

use rfx_rnic::{Buffers, Remote, Slice, Work};

use crate::abi::verbs::*;
use crate::address::Ah;
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, ensure, status};
use crate::qp::Qp;
use crate::srq::Srq;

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
                let work = unsafe { work(request, &qp.shape) }?;
                if qp.shape.qp_type == IBV_QPT_UD {
                    // SAFETY: any bytes make this member.
                    let Datagram { ah, remote_qpn, remote_qkey } = unsafe { request.wr.ud };
                    ensure(
                        matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
                            && !ah.is_null(),
                        EINVAL,
                    )?;
                    // SAFETY: a datagram names a live handle of ours.
                    batch.post_datagram(
                        work,
                        &unsafe { Ah::at(ah) }.handle,
                        remote_qpn,
                        remote_qkey,
                    )?;
                } else {
                    batch.post(work)?;
                }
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
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is ours, and the rest is the program's promise.
    unsafe {
        let qp = Qp::at(qp);
        post_receives(list, bad, qp.shape.cap.max_recv_sge, |id, elements| {
            Ok(qp.pair.post_receive(id, elements.iter().map(registered))?)
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue is ours, and the rest is the program's promise.
    unsafe {
        let srq = Srq::at(srq);
        post_receives(list, bad, srq.max_sge, |id, elements| {
            Ok(srq.queue.post(id, elements.iter().map(registered))?)
        })
    }
}

/// # Safety
///
/// The list, and all that it points to, is readable. `bad` is null or writable.
#[inline]
unsafe fn post_receives(
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    max_sge: u32,
    post: impl Fn(u64, &[ibv_sge]) -> Result<()>,
) -> c_int {
    let outcome = status(|| {
        // SAFETY: the caller's promise.
        while let Some(request) = unsafe { next.as_ref() } {
            // SAFETY: the caller's promise.
            post(request.wr_id, unsafe { elements(request.sg_list, request.num_sge, max_sge) }?)?;
            next = request.next;
        }
        Ok(())
    });
    // SAFETY: the caller's promise.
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
