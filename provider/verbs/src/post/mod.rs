//! Posting lists of work requests.

pub mod builder;

use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;
use std::slice;

use rfx_rnic::{Buffers, Remote, SendQueue, Slice, WindowType, Work};

use crate::abi::verbs::*;
use crate::address::Ah;
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, data_path_status, ensure};
use crate::memory::window::binding;
use crate::qp::Qp;
use crate::srq::Srq;

/// Whom a request is for.
#[derive(Clone, Copy)]
enum Destination {
    Peer,
    Datagram(Datagram),
    Srq(u32),
}

impl Destination {
    #[inline]
    fn datagram(to: Datagram) -> Result<Self> {
        ensure(!to.ah.is_null(), EINVAL).map(|()| Self::Datagram(to))
    }

    #[inline]
    fn of(request: &ibv_send_wr, qp_type: u32) -> Result<Self> {
        match (qp_type, request.opcode) {
            (IBV_QPT_UD, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) => {
                // SAFETY: a datagram's request has this member.
                Self::datagram(unsafe { request.wr.ud })
            }
            (IBV_QPT_XRC_SEND, _) => Ok(Self::Srq(request.qp_type.xrc.remote_srqn)),
            _ => Ok(Self::Peer),
        }
    }

    /// # Safety
    ///
    /// A datagram's address handle is ours.
    #[inline(always)]
    unsafe fn post(self, queue: &mut SendQueue, work: Work) -> Result<()> {
        Ok(match self {
            Self::Peer => queue.post(work),
            Self::Srq(number) => queue.post_xrc(work, number),
            Self::Datagram(Datagram { ah, remote_qpn, remote_qkey }) => {
                // SAFETY: the caller's promise.
                queue.post_datagram(work, &unsafe { Ah::at(ah) }.handle, remote_qpn, remote_qkey)
            }
        }?)
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    let outcome = data_path_status(|| {
        qp.pair.post_locked(|queue| {
            // SAFETY: the list, and all that it points to, is readable.
            while let Some(request) = unsafe { next.as_ref() } {
                // SAFETY: as above.
                unsafe { post_request(queue, request, &qp.shape) }?;
                next = request.next;
            }
            Ok(())
        })
    });
    // SAFETY: `bad` is writable.
    unsafe { blame(next, bad) };
    outcome
}

/// Has the compiler make a copy of the same steps for each of the commonest kinds of request. With
/// the opcode and the form of the buffers known, most checks fold away, and so does all copying.
///
/// # Safety
///
/// As for [`post_any`].
#[inline(always)]
unsafe fn post_request(
    queue: &mut SendQueue,
    request: &ibv_send_wr,
    shape: &ibv_qp_init_attr,
) -> Result<()> {
    if matches!(shape.qp_type, IBV_QPT_RC | IBV_QPT_UC)
        && request.send_flags & IBV_SEND_INLINE == 0
        && request.num_sge == 1
        // SAFETY: the caller's promise.
        && let Some(only) = unsafe { request.sg_list.as_ref() }
    {
        macro_rules! post_if {
            ($($opcode:ident),*) => {$(
                if request.opcode == $opcode {
                    // SAFETY: the caller's promise.
                    let work = unsafe { work(request, $opcode, || Ok(registered(only).into())) }?;
                    return Ok(queue.post(flagged(work, request.wr_id, request.send_flags, shape))?);
                }
            )*};
        }
        post_if!(IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM);
    }
    // SAFETY: the caller's promise.
    unsafe { post_any(queue, request, shape) }
}

/// # Safety
///
/// As for [`buffers`], [`work`] and [`Destination::post`].
#[inline(never)]
unsafe fn post_any(
    queue: &mut SendQueue,
    request: &ibv_send_wr,
    shape: &ibv_qp_init_attr,
) -> Result<()> {
    let destination = Destination::of(request, shape.qp_type)?;
    // SAFETY: the caller's promise.
    unsafe {
        let work = work(request, request.opcode, || buffers(request, &shape.cap))?;
        destination.post(queue, flagged(work, request.wr_id, request.send_flags, shape))
    }
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue pair is ours, and the rest is the program's promise.
    unsafe {
        let qp = Qp::at(qp);
        post_receives(
            list,
            bad,
            qp.shape.cap.max_recv_sge,
            #[inline(always)]
            |id, elements| {
                match elements {
                    // The same call, with a length that the compiler knows.
                    [only] => Ok(qp.pair.post_receive(id, [registered(only)])?),
                    _ => post_any_receive(qp, id, elements),
                }
            },
        )
    }
}

#[inline(never)]
fn post_any_receive(qp: &Qp, id: u64, elements: &[ibv_sge]) -> Result<()> {
    Ok(qp.pair.post_receive(id, elements.iter().map(registered))?)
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
#[inline(always)]
unsafe fn post_receives(
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    max_sge: u32,
    post: impl Fn(u64, &[ibv_sge]) -> Result<()>,
) -> c_int {
    let outcome = data_path_status(|| {
        // SAFETY: the caller's promise.
        while let Some(request) = unsafe { next.as_ref() } {
            // SAFETY: the caller's promise.
            post(request.wr_id, unsafe {
                elements(request.sg_list, request.num_sge as usize, max_sge)
            }?)?;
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
pub unsafe fn elements<'a, T>(list: *const T, count: usize, max: u32) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure(count <= max as usize && !list.is_null(), EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(list, count) })
}

#[inline]
fn registered(element: &ibv_sge) -> Slice {
    Slice::new(element.addr, element.length, element.lkey)
}

/// # Safety
///
/// The pieces are readable.
#[inline(always)]
unsafe fn inline(
    pieces: impl Iterator<Item = ibv_data_buf> + Clone,
    limits: &ibv_qp_cap,
) -> Result<Buffers> {
    let len = pieces.clone().map(|piece| piece.length).fold(0, usize::saturating_add);
    ensure(len <= limits.max_inline_data as usize, EINVAL)?;
    // SAFETY: the caller's promise.
    let bytes = |piece: ibv_data_buf| unsafe {
        slice::from_raw_parts(piece.addr.cast::<u8>(), piece.length)
    };
    Ok(pieces.filter(|piece| piece.length > 0).map(bytes).collect())
}

/// # Safety
///
/// The request's elements are readable, and so are their bytes if it is inline.
#[inline(always)]
unsafe fn buffers(request: &ibv_send_wr, limits: &ibv_qp_cap) -> Result<Buffers> {
    // SAFETY: the caller's promise.
    let elements =
        unsafe { elements(request.sg_list, request.num_sge as usize, limits.max_send_sge) }?;
    if request.send_flags & IBV_SEND_INLINE == 0 {
        return Ok(elements.iter().map(registered).collect());
    }
    let piece = |element: &ibv_sge| ibv_data_buf {
        addr: with_exposed_provenance_mut(element.addr as usize),
        length: element.length as usize,
    };
    // SAFETY: the caller's promise.
    unsafe { inline(elements.iter().map(piece), limits) }
}

/// # Safety
///
/// `opcode` is the request's, and a window and region that it names are live.
#[inline(always)]
unsafe fn work(
    request: &ibv_send_wr,
    opcode: u32,
    buffers: impl FnOnce() -> Result<Buffers>,
) -> Result<Work> {
    // SAFETY: both members are plain integers, and the opcode says which one is meant.
    let (rdma, atomic) = unsafe { (&request.wr.rdma, &request.wr.atomic) };
    let place = || Remote { addr: rdma.remote_addr, key: rdma.rkey };
    let word = || Remote { addr: atomic.remote_addr, key: atomic.rkey };
    // The key to invalidate shares this member.
    let (immediate, key) = (|| u32::from_be(request.imm_data), || request.imm_data);
    let local = match opcode {
        IBV_WR_LOCAL_INV => return Ok(Work::invalidate(key())),
        IBV_WR_BIND_MW => {
            let Bind { mw, rkey, bind_info } = &request.bind_mw;
            // SAFETY: the caller's promise.
            return unsafe { binding(*mw, WindowType::Two, *rkey, bind_info) };
        }
        IBV_WR_RDMA_WRITE..=IBV_WR_SEND_WITH_INV => buffers()?,
        _ => return Err(EOPNOTSUPP),
    };
    Ok(match opcode {
        IBV_WR_SEND => Work::send(local),
        IBV_WR_SEND_WITH_IMM => Work::send_with_immediate(local, immediate()),
        IBV_WR_SEND_WITH_INV => Work::send_with_invalidate(local, key()),
        IBV_WR_RDMA_WRITE => Work::write(local, place()),
        IBV_WR_RDMA_WRITE_WITH_IMM => Work::write_with_immediate(local, place(), immediate()),
        IBV_WR_RDMA_READ => Work::read(local, place()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Work::compare_swap(local, word(), atomic.compare_add, atomic.swap)
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => Work::fetch_add(local, word(), atomic.compare_add),
        _ => return Err(EOPNOTSUPP),
    })
}

/// Gives `work` its number and its `ibv_send_flags`.
#[inline(always)]
pub fn flagged(work: Work, id: u64, flags: u32, shape: &ibv_qp_init_attr) -> Work {
    work.id(id)
        .signaled(flags & IBV_SEND_SIGNALED != 0 || shape.sq_sig_all != 0)
        .fenced(flags & IBV_SEND_FENCE != 0)
        .solicited(flags & IBV_SEND_SOLICITED != 0)
}
