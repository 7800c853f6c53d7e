//! libibverbs' private interface to providers. No header for it is installed; these parts are the
//! same in every release from 36 to 65.

use std::ffi::{c_char, c_int, c_void};

use super::verbs::{ibv_context, ibv_device, ibv_mr, ibv_qp};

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
    /// libibverbs' own: six words, and room to spare.
    _private: [usize; 32],
}

#[repr(C)]
#[derive(Default)]
pub struct verbs_mr {
    pub mr: ibv_mr,
    /// Read on deregistration. Zero means an ordinary region.
    _type_and_access: [u32; 2],
}

#[repr(C)]
#[derive(Default)]
pub struct verbs_qp {
    pub qp: ibv_qp,
    /// `ibv_qp_to_qp_ex` looks for a flag beyond the `ibv_qp_ex` that overlays `qp`, whose size
    /// depends on the release. Zeros make the answer "not extended" wherever it looks.
    _extended: [[usize; 32]; 2],
}

/// Room for the `verbs_context` of any release: it has grown from 648 bytes to 696.
pub const VERBS_CONTEXT_ROOM: usize = 2048;

const _: () = assert!(size_of::<ibv_context>() < VERBS_CONTEXT_ROOM);
