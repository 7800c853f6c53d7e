//! `ibv_qp_attr` and its mask, to and from [`Attributes`].

use rfx_rnic::{Access, Attributes, Mtu, State};

use crate::abi::verbs::*;
use crate::address;
use crate::boundary::{EINVAL, EOPNOTSUPP, Result, ensure};

const STATES: [(u32, State); 6] = [
    (IBV_QPS_RESET, State::Reset),
    (IBV_QPS_INIT, State::Init),
    (IBV_QPS_RTR, State::Rtr),
    (IBV_QPS_RTS, State::Rts),
    (IBV_QPS_SQD, State::Sqd),
    (IBV_QPS_ERR, State::Error),
];

const _: () = assert!(Mtu::B4096 as u32 == IBV_MTU_4096);

pub fn from_c(attr: &ibv_qp_attr, mask: u32) -> Result<Attributes> {
    let mut unused = mask;
    let mut has = |bit: u32| {
        unused &= !bit;
        mask & bit != 0
    };
    let mut to = Attributes::default();
    to.state = has(IBV_QP_STATE).then(|| state(attr.qp_state)).transpose()?;
    to.current_state = has(IBV_QP_CUR_STATE).then(|| state(attr.cur_qp_state)).transpose()?;
    to.report_drained = has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(attr.en_sqd_async_notify != 0);
    to.access = has(IBV_QP_ACCESS_FLAGS).then(|| Access::from_bits_truncate(attr.qp_access_flags));
    to.pkey_index = has(IBV_QP_PKEY_INDEX).then_some(attr.pkey_index);
    to.port = has(IBV_QP_PORT).then_some(attr.port_num);
    to.address = has(IBV_QP_AV).then(|| address::from_c(&attr.ah_attr)).transpose()?;
    to.path_mtu = has(IBV_QP_PATH_MTU).then(|| mtu(attr.path_mtu)).transpose()?;
    to.dest_qpn = has(IBV_QP_DEST_QPN).then_some(attr.dest_qp_num);
    to.rq_psn = has(IBV_QP_RQ_PSN).then_some(attr.rq_psn);
    to.sq_psn = has(IBV_QP_SQ_PSN).then_some(attr.sq_psn);
    to.max_rd_atomic = has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(attr.max_rd_atomic);
    to.max_dest_rd_atomic = has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(attr.max_dest_rd_atomic);
    to.min_rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(attr.min_rnr_timer);
    to.timeout = has(IBV_QP_TIMEOUT).then_some(attr.timeout);
    to.retry_cnt = has(IBV_QP_RETRY_CNT).then_some(attr.retry_cnt);
    to.rnr_retry = has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry);
    to.qkey = has(IBV_QP_QKEY).then_some(attr.qkey);
    // Alternate paths and resizing.
    ensure(unused == 0, EOPNOTSUPP)?;
    Ok(to)
}

fn state(code: u32) -> Result<State> {
    STATES.into_iter().find_map(|(known, state)| (known == code).then_some(state)).ok_or(EINVAL)
}

fn mtu(code: u32) -> Result<Mtu> {
    Mtu::ALL.into_iter().find(|&mtu| mtu as u32 == code).ok_or(EINVAL)
}

pub fn to_c(from: &Attributes) -> ibv_qp_attr {
    let state = STATES.into_iter().find(|(_, state)| from.state == Some(*state));
    let state = state.map_or(IBV_QPS_ERR, |(code, _)| code);
    ibv_qp_attr {
        qp_state: state,
        cur_qp_state: state,
        en_sqd_async_notify: from.report_drained.unwrap_or_default().into(),
        qp_access_flags: from.access.unwrap_or_default().bits(),
        pkey_index: from.pkey_index.unwrap_or_default(),
        qkey: from.qkey.unwrap_or_default(),
        port_num: from.port.unwrap_or_default(),
        ah_attr: from.address.map(address::to_c).unwrap_or_default(),
        path_mtu: from.path_mtu.map_or(0, |mtu| mtu as u32),
        dest_qp_num: from.dest_qpn.unwrap_or_default(),
        rq_psn: from.rq_psn.unwrap_or_default(),
        sq_psn: from.sq_psn.unwrap_or_default(),
        max_rd_atomic: from.max_rd_atomic.unwrap_or_default(),
        max_dest_rd_atomic: from.max_dest_rd_atomic.unwrap_or_default(),
        min_rnr_timer: from.min_rnr_timer.unwrap_or_default(),
        timeout: from.timeout.unwrap_or_default(),
        retry_cnt: from.retry_cnt.unwrap_or_default(),
        rnr_retry: from.rnr_retry.unwrap_or_default(),
        ..Default::default()
    }
}
