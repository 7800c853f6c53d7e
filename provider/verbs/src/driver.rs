//! What libibverbs knows of this provider: how to claim a device, and the operations on it.

use std::ffi::{c_int, c_void};
use std::ptr::null;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::abi::driver::{verbs_device, verbs_device_ops, verbs_sysfs_dev};
use crate::abi::verbs::*;
use crate::races::entry;
use crate::{address, attach, context, cq, device, domain, memory, post, qp, query, srq, xrc};

/// A table with only the `verbs_match_ent` of zeros that ends it. libibverbs reads every provider's
/// for a kernel device, without a check for null.
static NO_MATCHES: [u64; 3] = [0; 3];

pub static OPERATIONS: verbs_device_ops = verbs_device_ops {
    name: c"rfx".as_ptr(),
    match_min_abi_version: 0,
    match_max_abi_version: u32::MAX,
    match_table: NO_MATCHES.as_ptr().cast(),
    static_providers: null(),
    match_device,
    alloc_context: context::alloc_context,
    import_context: null(),
    alloc_device,
    uninit_device,
};

/// The function for a member of `verbs_context_ops`. It must have that member's signature.
pub fn operation(name: &str) -> Option<*const ()> {
    Some(match name {
        "advise_mr" => memory::advise_mr as _,
        "alloc_buf" => memory::buffer::alloc_buf as _,
        "alloc_dm" => memory::device::alloc_dm as _,
        "alloc_mw" => memory::window::alloc_mw as _,
        "alloc_parent_domain" => domain::alloc_parent_domain as _,
        "alloc_pd" => domain::alloc_pd as _,
        "alloc_td" => domain::alloc_td as _,
        "async_event" => {
            entry!(context::async_event, (context: *mut ibv_context, event: *mut c_void), call)
        }
        "attach_mcast" => qp::attach_mcast as _,
        "bind_mw" => memory::window::bind_mw as _,
        "close_xrcd" => xrc::close_xrcd as _,
        "cq_event" => entry!(cq::cq_event, (cq: *mut ibv_cq), call),
        "create_ah" => address::create_ah as _,
        "create_cq" => cq::create_cq as _,
        "create_cq_ex" => cq::create_cq_ex as _,
        "create_qp" => qp::create::create_qp as _,
        "create_qp_ex" => qp::create::create_qp_ex as _,
        "create_srq" => srq::create_srq as _,
        "create_srq_ex" => srq::create_srq_ex as _,
        "dealloc_mw" => memory::window::dealloc_mw as _,
        "dealloc_pd" => domain::dealloc_pd as _,
        "dealloc_td" => domain::dealloc_td as _,
        "dereg_mr" => memory::dereg_mr as _,
        "destroy_ah" => address::destroy_ah as _,
        "destroy_cq" => cq::destroy_cq as _,
        "destroy_qp" => qp::destroy_qp as _,
        "destroy_srq" => srq::destroy_srq as _,
        "detach_mcast" => qp::detach_mcast as _,
        "free_buf" => memory::buffer::free_buf as _,
        "free_context" => context::free_context as _,
        "free_dm" => memory::device::free_dm as _,
        "get_srq_num" => srq::get_srq_num as _,
        "modify_qp" => qp::modify_qp as _,
        "modify_qp_rate_limit" => qp::modify_qp_rate_limit as _,
        "modify_srq" => srq::modify_srq as _,
        "open_qp" => qp::create::open_qp as _,
        "open_xrcd" => xrc::open_xrcd as _,
        "poll_cq" => entry!(
            cq::poll_cq,
            (cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc) -> c_int,
            poll, |&count| count > 0
        ),
        "post_recv" => entry!(
            post::post_recv,
            (qp: *mut ibv_qp, list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int,
            post
        ),
        "post_send" => entry!(
            post::post_send,
            (qp: *mut ibv_qp, list: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int,
            post
        ),
        "post_srq_recv" => entry!(
            post::post_srq_recv,
            (srq: *mut ibv_srq, list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int,
            post
        ),
        "query_device_ex" => query::query_device_ex as _,
        "query_port" => query::query_port as _,
        "query_port_speed" => query::query_port_speed as _,
        "query_qp" => qp::query_qp as _,
        "query_rt_values" => query::query_rt_values as _,
        "query_srq" => srq::query_srq as _,
        "reg_dm_mr" => memory::device::reg_dm_mr as _,
        "reg_mr" => memory::reg_mr as _,
        "reg_mr_ex" => memory::reg_mr_ex as _,
        "req_notify_cq" => cq::req_notify_cq as _,
        "rereg_mr" => memory::rereg_mr as _,
        "resize_cq" => cq::resize_cq as _,
        _ => return None,
    })
}

/// Whether libibverbs read our table as we meant it. `resize_cq` is the last operation that we
/// provide, so any that an unknown release has slipped in among ours would have moved it.
pub fn landed(public: &ibv_context_ops) -> bool {
    [
        ("poll_cq", public.poll_cq),
        ("post_recv", public.post_recv),
        ("post_send", public.post_send),
        ("req_notify_cq", public.req_notify_cq),
        ("resize_cq", public._compat_resize_cq),
    ]
    .into_iter()
    .all(|(name, found)| operation(name) == Some(found))
}

/// Whether a `dev_name` is that of an rfx device. Every release of rfx must keep this prefix.
pub fn is_ours(uverbs_name: &[u8]) -> bool {
    uverbs_name.starts_with(b"uverbs-rfx")
}

extern "C" fn match_device(found: &verbs_sysfs_dev) -> bool {
    // Programs default to the first device, and libibverbs lists first what it matched last. It
    // loads the kernel devices' providers only for a second round, so we sit out the first.
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    is_ours(&found.sysfs_name)
        && !(ASKED.fetch_add(1, Relaxed) < device::count() && attach::has_kernel_devices())
}

extern "C" fn alloc_device(_: &verbs_sysfs_dev) -> *mut verbs_device {
    Box::into_raw(Box::default())
}

unsafe extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: libibverbs is done with what `alloc_device` gave it.
    drop(unsafe { Box::from_raw(device) });
}
