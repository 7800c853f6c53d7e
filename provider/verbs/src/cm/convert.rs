//! Addresses, routes and attributes, to and from the kernel's structures.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::sockaddr_in6;
use rfx_rnic::cm::{Info, Offer, Service};
use rfx_rnic::{Address, Attributes, Port};

use crate::abi::rdma_cm::*;
use crate::abi::verbs::*;
use crate::boundary::{EINVAL, Errno, Result};

/// The service of an `enum ibv_qp_type`. 0 leaves the choice to us.
pub fn transport(qp_type: u8) -> Result<Service> {
    match qp_type {
        0 | 2 => Ok(Service::Rc),
        3 => Ok(Service::Uc),
        4 => Ok(Service::Ud),
        9 | 10 => Ok(Service::Xrc),
        _ => Err(EINVAL),
    }
}

/// The kernel's rdma_cm only tells datagrams, XRC and the rest apart, and takes either XRC type.
pub fn qp_type(transport: Service) -> u8 {
    match transport {
        Service::Uc => 3,
        Service::Ud => 4,
        Service::Xrc => 9,
        _ => 2,
    }
}

/// The structure may hold a `sockaddr_in`, whose address lies where the flow label would.
pub fn from_sockaddr(raw: &sockaddr_in6) -> Result<Option<SocketAddr>> {
    let port = u16::from_be(raw.sin6_port);
    match raw.sin6_family.into() {
        libc::AF_UNSPEC => Ok(None),
        libc::AF_INET => Ok(Some((Ipv4Addr::from(raw.sin6_flowinfo.to_ne_bytes()), port).into())),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(raw.sin6_addr.s6_addr);
            let scope = if ip.is_unicast_link_local() { raw.sin6_scope_id } else { 0 };
            Ok(Some(SocketAddrV6::new(ip, port, 0, scope).into()))
        }
        _ => Err(Errno(libc::EAFNOSUPPORT)),
    }
}

pub fn to_sockaddr(address: SocketAddr) -> sockaddr_in6 {
    let mut raw = rdma_ucm_bind_ip::default().addr;
    raw.sin6_port = address.port().to_be();
    match address {
        SocketAddr::V4(at) => {
            (raw.sin6_family, raw.sin6_flowinfo) =
                (libc::AF_INET as _, u32::from_ne_bytes(at.ip().octets()));
        }
        SocketAddr::V6(at) => {
            (raw.sin6_family, raw.sin6_addr.s6_addr) = (libc::AF_INET6 as _, at.ip().octets());
            raw.sin6_scope_id = at.scope_id();
        }
    }
    raw
}

fn fill_sockaddr(raw: &mut sockaddr_in6, address: Option<SocketAddr>, port: &Port) {
    let Some(mut address) = address else { return };
    if let SocketAddr::V6(at) = &mut address {
        at.set_scope_id(if at.ip().is_unicast_link_local() { port.index } else { 0 });
    }
    *raw = to_sockaddr(address);
}

pub fn route(info: &Info, port: &Port) -> rdma_ucm_query_route_resp {
    // Without an index, librdmacm finds the device by its GUID.
    let mut route = rdma_ucm_query_route_resp { ibdev_index: u32::MAX, ..Default::default() };
    fill_sockaddr(&mut route.src_addr, info.local, port);
    fill_sockaddr(&mut route.dst_addr, info.peer, port);
    // As with a kernel, a wildcard or loopback address leaves an ID without a device.
    let Some(gid) = info.local_gid else { return route };
    (route.node_guid, route.port_num) = (u64::from_ne_bytes(port.guid), 1);

    let path = &mut route.ib_route[0];
    let peer = info.address.map_or(Ipv6Addr::UNSPECIFIED, |address| address.gid);
    (path.sgid, path.dgid, path.pkey) = (gid.octets(), peer.octets(), 0xffff);
    if let Some((address, (mtu, ack_timeout))) = info.address.zip(info.path) {
        const EXACTLY: u8 = 2;
        const TEN_GIGABITS: u8 = 3;
        route.num_paths = 1;
        *path = ib_user_path_rec {
            flow_label: address.flow_label.to_be(),
            hop_limit: address.hop_limit,
            traffic_class: address.traffic_class,
            sl: address.service_level,
            reversible: 1,
            numb_path: 1,
            mtu: mtu as u32,
            rate: TEN_GIGABITS,
            packet_life_time: ack_timeout.saturating_sub(1),
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            ..*path
        };
    }
    route
}

pub fn ah_attr(address: Address) -> ib_uverbs_ah_attr {
    let grh = ib_uverbs_global_route {
        dgid: address.gid.octets(),
        flow_label: address.flow_label,
        sgid_index: address.source_gid_index,
        hop_limit: address.hop_limit,
        traffic_class: address.traffic_class,
        reserved: 0,
    };
    ib_uverbs_ah_attr {
        grh,
        sl: address.service_level,
        is_global: 1,
        port_num: 1,
        ..Default::default()
    }
}

pub fn qp_attr(set: &Attributes) -> ib_uverbs_qp_attr {
    let mut raw = ib_uverbs_qp_attr::default();
    macro_rules! copy {
        ($($flag:ident: $field:ident = $value:expr;)*) => {$(
            if let Some(value) = $value {
                raw.qp_attr_mask |= $flag;
                raw.$field = value;
            }
        )*};
    }
    copy! {
        IBV_QP_STATE: qp_state = set.state.map(|state| state as u32);
        IBV_QP_ACCESS_FLAGS: qp_access_flags = set.access.map(|access| access.bits());
        IBV_QP_PKEY_INDEX: pkey_index = set.pkey_index;
        IBV_QP_PORT: port_num = set.port;
        IBV_QP_QKEY: qkey = set.qkey;
        IBV_QP_AV: ah_attr = set.address.map(ah_attr);
        IBV_QP_PATH_MTU: path_mtu = set.path_mtu.map(|mtu| mtu as u32);
        IBV_QP_DEST_QPN: dest_qp_num = set.dest_qpn;
        IBV_QP_RQ_PSN: rq_psn = set.rq_psn;
        IBV_QP_SQ_PSN: sq_psn = set.sq_psn;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = set.max_rd_atomic;
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = set.max_dest_rd_atomic;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer = set.min_rnr_timer;
        IBV_QP_TIMEOUT: timeout = set.timeout;
        IBV_QP_RETRY_CNT: retry_cnt = set.retry_cnt;
        IBV_QP_RNR_RETRY: rnr_retry = set.rnr_retry;
    }
    raw
}

pub fn offer(raw: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Offer {
    Offer {
        qpn: raw.qp_num,
        qkey: raw.qkey,
        responder_resources: raw.responder_resources,
        initiator_depth: raw.initiator_depth,
        flow_control: raw.flow_control != 0,
        srq: raw.srq != 0,
        retry_count: raw.retry_count,
        rnr_retry: raw.rnr_retry_count,
        options: ece.attr_mod,
        vendor: ece.vendor_id,
        private_data: raw.private_data[..raw.private_data_len.into()].into(),
    }
}
