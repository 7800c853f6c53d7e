//! `<rdma/rdma_user_cm.h>`: what librdmacm exchanges with a kernel.

use libc::sockaddr_in6;

#[repr(C)]
#[derive(Clone, Copy)]
pub union event_param {
    pub conn: rdma_ucm_conn_param,
    pub ud: rdma_ucm_ud_param,
    pub arg32: [u32; 2],
}

/// The start of a command that is newer than the headers which the others are checked against.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct rdma_ucm_write_cm_event {
    pub id: u32,
    pub reserved: u32,
    pub event: u32,
    pub status: i32,
    pub arg32: [u32; 2],
}

pub const RDMA_USER_CM_CMD_WRITE_CM_EVENT: u32 = 24;

mirror! {
    struct rdma_ucm_cmd_hdr {
        cmd: u32,
        _in: u16,
        out: u16,
    }

    struct rdma_ucm_create_id {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }

    /// Also the command that leaves a multicast group.
    struct rdma_ucm_destroy_id {
        response: u64,
        id: u32,
        reserved: u32,
    }

    struct rdma_ucm_bind_ip {
        response: u64,
        addr: sockaddr_in6,
        id: u32,
    }

    struct rdma_ucm_resolve_ip {
        src_addr: sockaddr_in6,
        dst_addr: sockaddr_in6,
        id: u32,
        timeout_ms: u32,
    }

    struct rdma_ucm_resolve_route {
        id: u32,
        timeout_ms: u32,
    }

    struct rdma_ucm_query {
        response: u64,
        id: u32,
        option: u32,
    }

    struct ib_user_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct rdma_ucm_query_route_resp {
        node_guid: u64,
        ib_route: [ib_user_path_rec; 2],
        src_addr: sockaddr_in6,
        dst_addr: sockaddr_in6,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }

    struct rdma_ucm_conn_param {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; 256],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    struct ib_uverbs_global_route {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }

    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    struct rdma_ucm_ud_param {
        qp_num: u32,
        qkey: u32,
        ah_attr: ib_uverbs_ah_attr,
        private_data: [u8; 256],
        private_data_len: u8,
        reserved: [u8; 7],
    }

    struct rdma_ucm_ece {
        vendor_id: u32,
        attr_mod: u32,
    }

    struct rdma_ucm_connect {
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_listen {
        id: u32,
        backlog: u32,
    }

    struct rdma_ucm_accept {
        uid: u64,
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_reject {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; 256],
    }

    struct rdma_ucm_disconnect {
        id: u32,
    }

    struct rdma_ucm_init_qp_attr {
        response: u64,
        id: u32,
        qp_state: u32,
    }

    struct ib_uverbs_qp_attr {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: ib_uverbs_ah_attr,
        alt_ah_attr: ib_uverbs_ah_attr,
        _capacity: [u32; 5],
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }

    struct rdma_ucm_notify {
        id: u32,
        event: u32,
    }

    struct rdma_ucm_join_ip_mcast {
        response: u64,
        uid: u64,
        addr: sockaddr_in6,
        id: u32,
    }

    struct rdma_ucm_get_event {
        response: u64,
    }

    struct rdma_ucm_event_resp {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: event_param,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_set_option {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }

    struct rdma_ucm_migrate_id {
        response: u64,
        id: u32,
        fd: u32,
    }

    const RDMA_USER_CM_CMD_CREATE_ID: u32 = 0;
    const RDMA_USER_CM_CMD_DESTROY_ID: u32 = 1;
    const RDMA_USER_CM_CMD_BIND_IP: u32 = 2;
    const RDMA_USER_CM_CMD_RESOLVE_IP: u32 = 3;
    const RDMA_USER_CM_CMD_RESOLVE_ROUTE: u32 = 4;
    const RDMA_USER_CM_CMD_QUERY_ROUTE: u32 = 5;
    const RDMA_USER_CM_CMD_CONNECT: u32 = 6;
    const RDMA_USER_CM_CMD_LISTEN: u32 = 7;
    const RDMA_USER_CM_CMD_ACCEPT: u32 = 8;
    const RDMA_USER_CM_CMD_REJECT: u32 = 9;
    const RDMA_USER_CM_CMD_DISCONNECT: u32 = 10;
    const RDMA_USER_CM_CMD_INIT_QP_ATTR: u32 = 11;
    const RDMA_USER_CM_CMD_GET_EVENT: u32 = 12;
    const RDMA_USER_CM_CMD_SET_OPTION: u32 = 14;
    const RDMA_USER_CM_CMD_NOTIFY: u32 = 15;
    const RDMA_USER_CM_CMD_JOIN_IP_MCAST: u32 = 16;
    const RDMA_USER_CM_CMD_LEAVE_MCAST: u32 = 17;
    const RDMA_USER_CM_CMD_MIGRATE_ID: u32 = 18;
    const RDMA_USER_CM_CMD_BIND: u32 = 20;

    const RDMA_OPTION_ID: u32 = 0;
    const RDMA_OPTION_ID_TOS: u32 = 0;
    const RDMA_OPTION_ID_REUSEADDR: u32 = 1;
    const RDMA_OPTION_ID_AFONLY: u32 = 2;
    const RDMA_OPTION_ID_ACK_TIMEOUT: u32 = 3;
}

/// `enum rdma_cm_event_type`, whose header cannot be included beside the kernel's.
#[derive(Clone, Copy)]
pub enum EventType {
    AddrResolved = 0,
    AddrError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    TimewaitExit = 15,
    User = 18,
    /// librdmacm sends it to itself, to end `rdma_resolve_addrinfo`.
    Internal = 19,
}
