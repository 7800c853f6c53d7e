//! Partial completion of UC transfers, on objects that this copy of the library made.

use std::ffi::c_int;
use std::time::Duration;

use rfx_rnic::{Remote, Slice, Work};

use crate::abi::rfxdv::rfxdv_transfer;
use crate::abi::verbs::*;
use crate::boundary::{EINVAL, count, ensure, pointer, status};
use crate::context::Context;
use crate::objects::Object;
use crate::post::{elements, flagged};
use crate::qp::Qp;

pub type Transfer = Object<rfxdv_transfer, rfx_rnic::Transfer>;

fn slice_of(element: &ibv_sge) -> Slice {
    Slice::new(element.addr, element.length, element.lkey)
}

pub unsafe extern "C" fn create(
    qp: *mut ibv_qp,
    range: *const ibv_sge,
    chunk_size: u32,
) -> *mut rfxdv_transfer {
    // SAFETY: the queue pair is ours, and the range is null or readable.
    let (context, qp, range) = unsafe { ((*qp).context, Qp::at(qp), range.as_ref()) };
    pointer(|| {
        let range = range.ok_or(EINVAL)?;
        let transfer = qp.pair.expect_transfer(slice_of(range), chunk_size)?;
        let (Remote { addr, key }, chunks) = (transfer.remote(), range.length.div_ceil(chunk_size));
        let public = rfxdv_transfer {
            context,
            remote_addr: addr,
            rkey: key,
            chunks,
            bitmap_size: chunks.div_ceil(8),
            ..Default::default()
        };
        // SAFETY: so is the queue pair's context.
        unsafe { Context::of(context) }.transfers.insert(|_| Ok((public, transfer)))
    })
}

pub unsafe extern "C" fn wait(
    transfer: *mut rfxdv_transfer,
    quiet_us: u32,
    bitmap: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the transfer is ours.
    let (needed, transfer) = unsafe { ((*transfer).bitmap_size as usize, Transfer::at(transfer)) };
    count(|| {
        transfer.refuse_if_inherited()?;
        ensure(size == 0 || size >= needed && !bitmap.is_null(), EINVAL)?;
        let arrived = transfer.wait(Duration::from_micros(quiet_us.into()));
        if size > 0 {
            let bytes = arrived.bitmap();
            // SAFETY: the bitmap has room for `size` bytes.
            unsafe { bitmap.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(size)) };
        }
        Ok(arrived.missing().count())
    })
}

pub unsafe extern "C" fn destroy(transfer: *mut rfxdv_transfer) -> c_int {
    // SAFETY: the transfer is ours, and the program gives it up.
    status(|| unsafe {
        Transfer::destroy(transfer, |context| {
            context.transfers.remove(transfer);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn post_chunks(
    qp: *mut ibv_qp,
    request: *const ibv_send_wr,
    chunk_size: u32,
    arrived: *const u8,
    size: usize,
) -> c_int {
    // SAFETY: the queue pair is ours, and the request is null or readable.
    let (qp, request) = unsafe { (Qp::at(qp), request.as_ref()) };
    status(|| {
        let request = request.ok_or(EINVAL)?;
        let plain =
            request.opcode == IBV_WR_RDMA_WRITE && request.send_flags & IBV_SEND_INLINE == 0;
        ensure(plain && request.next.is_null() && request.num_sge == 1, EINVAL)?;
        // SAFETY: the element and the bitmap are readable, and a WRITE has this member.
        let (from, arrived, to) = unsafe {
            (elements(request.sg_list, 1, 1)?, elements(arrived, size, u32::MAX)?, request.wr.rdma)
        };
        let to = Remote { addr: to.remote_addr, key: to.rkey };
        let work = Work::write_chunks(slice_of(&from[0]), to, chunk_size, arrived)?;
        Ok(qp.pair.post(flagged(work, request.wr_id, request.send_flags, &qp.shape))?)
    })
}
