//! libibverbs' private interface to providers. No header for it is installed; these parts are the
//! same in every release from 36 to 65.

use std::ffi::{c_char, c_int, c_void};

use super::verbs::{ibv_context, ibv_device, ibv_mr, ibv_qp, ibv_qp_ex};

/// Only ever the address of one: its size depends on the release, and `ibv_context` ends it.
#[repr(C)]
pub struct verbs_context([u8; 0]);

/// The start of a device as libibverbs found it in sysfs.
#[repr(C)]
pub struct verbs_sysfs_dev {
    _links_and_match: [usize; 4],
    _flags: u32,
    pub sysfs_name: [u8; 64],
}

#[repr(C)]
pub struct verbs_device_ops {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: *const c_void,
    pub static_providers: *const c_void,
    pub match_device: extern "C" fn(&verbs_sysfs_dev) -> bool,
    pub alloc_context:
        unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut verbs_context,
    pub import_context: *const c_void,
    pub alloc_device: extern "C" fn(&verbs_sysfs_dev) -> *mut verbs_device,
    pub uninit_device: unsafe extern "C" fn(*mut verbs_device),
}

// SAFETY: its pointers are null or lead to constants.
unsafe impl Sync for verbs_device_ops {}

#[repr(C)]
#[derive(Default)]
pub struct verbs_device {
    device: ibv_device,
    pub ops: *const verbs_device_ops,
    /// libibverbs' own: five words, and room to spare.
    _private: [usize; 32],
}

/// libibverbs reads its last two members on deregistration.
#[repr(C)]
pub struct verbs_mr {
    pub mr: ibv_mr,
    _type: u32,
    _access: u32,
}

impl verbs_mr {
    pub fn new(mr: ibv_mr, access: u32) -> Self {
        const ORDINARY: u32 = 0;
        Self { mr, _type: ORDINARY, _access: access }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct verbs_qp {
    qp: ibv_qp_ex,
    /// The builders that later releases have appended to `ibv_qp_ex`, and then the flags in which
    /// `ibv_qp_to_qp_ex` looks. Zeros make its answer "not extended" wherever that is.
    tail: [*const (); Self::TAIL],
}

impl verbs_qp {
    pub const TAIL: usize = 32;

    pub fn plain(qp_base: ibv_qp) -> Self {
        Self { qp: ibv_qp_ex { qp_base, ..Default::default() }, ..Default::default() }
    }

    /// For a release that has appended `count` builders, which start with `later`.
    pub fn extended(qp: ibv_qp_ex, later: &[*const ()], count: usize) -> Self {
        const VERBS_QP_EX: u32 = 1 << 1;
        let mut this = Self { qp, ..Default::default() };
        this.tail[..count].iter_mut().zip(later).for_each(|(slot, builder)| *slot = *builder);
        // SAFETY: a pointer has the room and the alignment for the flags.
        unsafe { (&raw mut this.tail[count]).cast::<u32>().write(VERBS_QP_EX) };
        this
    }
}

/// Room for the `verbs_context` of any release: it has grown from 648 bytes to 696.
pub const VERBS_CONTEXT_ROOM: usize = 2048;

const _: () = assert!(size_of::<ibv_context>() < VERBS_CONTEXT_ROOM);
