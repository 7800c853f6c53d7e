//! A queue pair's congestion settings, for C.

use std::ffi::c_int;

use crate::abi::rfxdv::*;
use crate::abi::verbs::ibv_qp;
use crate::boundary::{EINVAL, EOPNOTSUPP, ensure, status};
use crate::qp::Qp;

const SETTABLE: u64 =
    RFXDV_CONGESTION_ATTR_ECN | RFXDV_CONGESTION_ATTR_CNP | RFXDV_CONGESTION_ATTR_DCQCN;
const READ_ONLY: u64 = RFXDV_CONGESTION_ATTR_PACED_RATE;

/// Copies the numeric members that `$mask` names. They have the same names in C and in Rust.
macro_rules! copy {
    ($from:ident => $to:ident, $mask:expr) => {
        copy!($from, $to, $mask & RFXDV_CONGESTION_ATTR_CNP; cnp_interval_us cnp_dscp);
        copy!($from, $to, $mask & RFXDV_CONGESTION_ATTR_DCQCN;
            dcqcn_line_rate_mbps dcqcn_min_rate_mbps dcqcn_cut_interval_us dcqcn_alpha_period_us
            dcqcn_alpha_gain dcqcn_increase_period_us dcqcn_additive_step_mbps
            dcqcn_hyper_step_mbps);
    };
    ($from:ident, $to:ident, $bit:expr; $($member:ident)*) => {
        if $bit != 0 {
            $($to.$member = $from.$member;)*
        }
    };
}

pub unsafe extern "C" fn modify(qp: *mut ibv_qp, attr: *const rfxdv_congestion_attr) -> c_int {
    // SAFETY: the queue pair is ours, and the attributes are null or readable.
    let (qp, attr) = unsafe { (Qp::at(qp), attr.as_ref()) };
    status(|| {
        let attr = attr.ok_or(EINVAL)?;
        ensure(attr.comp_mask & !(SETTABLE | READ_ONLY) == 0, EOPNOTSUPP)?;
        let ecn = (attr.comp_mask & RFXDV_CONGESTION_ATTR_ECN != 0).then_some(attr.ecn);
        ensure(attr.comp_mask & READ_ONLY == 0 && ecn.is_none_or(|ecn| ecn <= 1), EINVAL)?;
        Ok(qp.own_pair()?.change_congestion_settings(|settings| {
            settings.ecn = ecn.map_or(settings.ecn, |ecn| ecn == 1);
            copy!(attr => settings, attr.comp_mask);
        })?)
    })
}

pub unsafe extern "C" fn query(qp: *mut ibv_qp, into: *mut rfxdv_congestion_attr) -> c_int {
    // SAFETY: the queue pair is ours.
    let qp = unsafe { Qp::at(qp) };
    status(|| {
        ensure(!into.is_null(), EINVAL)?;
        let pair = qp.own_pair()?;
        let settings = pair.congestion_settings();
        let mut attr = rfxdv_congestion_attr {
            comp_mask: SETTABLE | READ_ONLY,
            ecn: settings.ecn.into(),
            paced_rate_kbps: pair.paced_rate_kbps().unwrap_or(0),
            ..Default::default()
        };
        copy!(settings => attr, attr.comp_mask);
        // SAFETY: it is writable.
        unsafe { into.write(attr) };
        Ok(())
    })
}
