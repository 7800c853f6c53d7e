//! The attributes of the device and its port, and its clock.

use std::ffi::{c_int, c_void};

use rfx_rnic::{CongestionSettings, Port, limits};

use crate::abi::verbs::*;
use crate::attach::Library;
use crate::boundary::{EINVAL, ensure, status};
use crate::context::Context;
use crate::memory;
use crate::objects::quota;
use crate::post::builder;

/// A locally administered OUI, so that no program takes us for a vendor that it knows.
const VENDOR_ID: u32 = 0x02_7266;
/// The READs and atomics in flight that a device advertises, each way. A queue pair takes more, but
/// older perftest sets its own to the peer's figure, and mlx5 refuses more than this.
pub const ADVERTISED_RD_ATOMIC: u8 = 16;
pub const CAPABILITIES: u32 = IBV_DEVICE_BAD_PKEY_CNTR
    | IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC;

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const c_void,
    attr: *mut u8,
    attr_size: usize,
) -> c_int {
    status(|| {
        ensure(attr_size >= size_of::<ibv_device_attr>(), EINVAL)?;
        // SAFETY: the context is ours.
        let Context { device, library, .. } = unsafe { Context::of(context) };
        let ours = extended_attributes(device_attributes(&device.port()?), library);
        // SAFETY: the program's structure, older or newer than ours, has `attr_size` bytes.
        unsafe {
            attr.write_bytes(0, attr_size);
            attr.copy_from((&raw const ours).cast(), attr_size.min(size_of_val(&ours)));
        }
        Ok(())
    })
}

fn extended_attributes(orig_attr: ibv_device_attr, library: &Library) -> ibv_device_attr_ex {
    const UD: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    const UC: u32 = UD | IBV_ODP_SUPPORT_WRITE;
    let mut rc = UC | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    let mut flags = orig_attr.device_cap_flags.into();
    for (operation, flag, on_demand) in [
        (IBV_QP_EX_WITH_ATOMIC_WRITE, IB_UVERBS_DEVICE_ATOMIC_WRITE, IBV_ODP_SUPPORT_ATOMIC_WRITE),
        (IBV_QP_EX_WITH_FLUSH, IB_UVERBS_DEVICE_FLUSH_GLOBAL, IBV_ODP_SUPPORT_FLUSH),
    ] {
        if builder::operations(IBV_QPT_RC, library) & operation != 0 {
            flags |= flag;
            rc |= on_demand;
        }
    }
    let general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
    ibv_device_attr_ex {
        orig_attr,
        odp_caps: ibv_odp_caps { general_caps, per_transport_caps: [rc, UC, UD] },
        xrc_odp_caps: rc & !IBV_ODP_SUPPORT_RECV,
        completion_timestamp_mask: u64::MAX,
        // In kHz: the clock counts nanoseconds.
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: flags,
        packet_pacing_caps: ibv_packet_pacing_caps {
            qp_rate_limit_min: CongestionSettings::MIN_RATE_LIMIT_KBPS,
            qp_rate_limit_max: u32::MAX,
            supported_qpts: 1 << IBV_QPT_RC | 1 << IBV_QPT_UC | 1 << IBV_QPT_UD,
        },
        max_dm_size: memory::device::MAX_LEN as u64,
        phys_port_cnt_ex: 1,
        ..Default::default()
    }
}

fn device_attributes(port: &Port) -> ibv_device_attr {
    let rd_atomic = ADVERTISED_RD_ATOMIC.into();
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: u64::from_ne_bytes(port.guid),
        sys_image_guid: u64::from_ne_bytes(port.guid),
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        vendor_id: VENDOR_ID,
        vendor_part_id: 1,
        max_qp: limits::MAX_QUEUE_PAIRS,
        max_qp_wr: limits::MAX_WORK_REQUESTS,
        device_cap_flags: CAPABILITIES,
        max_sge: limits::MAX_SGES,
        max_sge_rd: limits::MAX_SGES,
        max_cq: quota::CQS.limit,
        max_cqe: limits::MAX_COMPLETIONS,
        max_mr: limits::MAX_REGIONS,
        max_mw: limits::MAX_REGIONS,
        max_pd: quota::PDS.limit,
        max_qp_rd_atom: rd_atomic,
        max_res_rd_atom: rd_atomic * limits::MAX_QUEUE_PAIRS,
        max_qp_init_rd_atom: rd_atomic,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mcast_grp: limits::MAX_GROUPS,
        max_mcast_qp_attach: limits::MAX_GROUP_MEMBERS,
        max_total_mcast_qp_attach: limits::MAX_GROUPS * limits::MAX_GROUP_MEMBERS,
        max_ah: quota::AHS.limit,
        max_srq: quota::SRQS.limit,
        max_srq_wr: limits::MAX_WORK_REQUESTS,
        max_srq_sge: limits::MAX_SGES,
        max_pkeys: 1,
        // 4.096 µs × 2^12, or 16 ms: a program's core can be taken away for that long.
        local_ca_ack_delay: 12,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub unsafe extern "C" fn query_rt_values(
    context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    // SAFETY: the context is ours, and the values are writable.
    status(|| unsafe {
        ensure((*values).comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0, EINVAL)?;
        // As with ConnectX, all the ticks are in one member, to be compared with timestamps.
        let ticks = Context::of(context).device.open()?.clock().as_nanos();
        (*values).raw_clock = libc::timespec { tv_sec: 0, tv_nsec: ticks as _ };
        Ok(())
    })
}

/// `text` as a C string, cut to fit.
pub fn c_text<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
    bytes
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    number: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    const PHYSICALLY_DISABLED: u8 = 3;
    const PHYSICALLY_UP: u8 = 5;
    status(|| {
        ensure(number == 1, EINVAL)?;
        // SAFETY: the context is ours.
        let device = &unsafe { Context::of(context) }.device;
        let port = device.port()?;
        // The carrier comes and goes, not least when an XDP program is attached or detached.
        let up = Port::find(Some(&port.interface)).map_or(port.up, |now| now.up);
        let bad_pkeys = device.if_open().map_or(0, |it| it.bad_pkeys());
        let (active_width, active_speed) = lanes(port.speed.unwrap_or(0));
        let ours = ibv_port_attr {
            state: if up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: port.active_mtu as u32,
            gid_tbl_len: port.gids.len() as u32,
            port_cap_flags: IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: limits::MAX_MESSAGE,
            bad_pkey_cntr: bad_pkeys.try_into().unwrap_or(u32::MAX),
            pkey_tbl_len: 1,
            max_vl_num: 1,
            active_width,
            active_speed,
            phys_state: if up { PHYSICALLY_UP } else { PHYSICALLY_DISABLED },
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..Default::default()
        };
        // SAFETY: libibverbs passes a whole structure.
        unsafe { attr.write(ours) };
        Ok(())
    })
}

/// In units of 100 Mbit/s, or 0 if the driver does not tell.
pub unsafe extern "C" fn query_port_speed(
    context: *mut ibv_context,
    number: u32,
    speed: *mut u64,
) -> c_int {
    // SAFETY: the context is ours, and the speed is writable.
    status(|| unsafe {
        ensure(number == 1, EINVAL)?;
        speed.write(Context::of(context).device.port()?.speed.map_or(0, |it| it / 100).into());
        Ok(())
    })
}

/// InfiniBand's codes for a width and a lane speed that come close to `mbit_per_second`.
pub fn lanes(mbit_per_second: u32) -> (u8, u8) {
    let (one_lane, four_lanes) = (1, 2);
    let (sdr, qdr, edr, hdr, ndr) = (1, 4, 32, 64, 128);
    match mbit_per_second / 1000 {
        0..10 => (one_lane, sdr),
        10..25 => (one_lane, qdr),
        25..40 => (one_lane, edr),
        40..50 => (four_lanes, qdr),
        50..100 => (one_lane, hdr),
        100..200 => (four_lanes, edr),
        200..400 => (four_lanes, hdr),
        400.. => (four_lanes, ndr),
    }
}
