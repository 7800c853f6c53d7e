//! The enumerations and flags of `<infiniband/verbs.h>`.

mirror! {
    const IBV_DEVICE_BAD_PKEY_CNTR: u32 = 1 << 1;
    const IBV_DEVICE_CURR_QP_STATE_MOD: u32 = 1 << 7;
    const IBV_DEVICE_SYS_IMAGE_GUID: u32 = 1 << 11;
    const IBV_DEVICE_RC_RNR_NAK_GEN: u32 = 1 << 12;
    const IBV_DEVICE_SRQ_RESIZE: u32 = 1 << 13;
    const IBV_DEVICE_MEM_WINDOW: u32 = 1 << 17;
    const IBV_DEVICE_XRC: u32 = 1 << 20;
    const IBV_DEVICE_MEM_MGT_EXTENSIONS: u32 = 1 << 21;
    const IBV_DEVICE_MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    const IBV_ATOMIC_HCA: u32 = 1;
    const IBV_VALUES_MASK_RAW_CLOCK: u32 = 1 << 0;

    const IBV_ODP_SUPPORT: u64 = 1 << 0;
    const IBV_ODP_SUPPORT_IMPLICIT: u64 = 1 << 1;
    const IBV_ODP_SUPPORT_SEND: u32 = 1 << 0;
    const IBV_ODP_SUPPORT_RECV: u32 = 1 << 1;
    const IBV_ODP_SUPPORT_WRITE: u32 = 1 << 2;
    const IBV_ODP_SUPPORT_READ: u32 = 1 << 3;
    const IBV_ODP_SUPPORT_ATOMIC: u32 = 1 << 4;
    const IBV_ODP_SUPPORT_SRQ_RECV: u32 = 1 << 5;
    const IBV_ADVISE_MR_ADVICE_PREFETCH: u32 = 0;
    const IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE: u32 = 1;
    const IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT: u32 = 2;
    const IBV_ADVISE_MR_FLAG_FLUSH: u32 = 1 << 0;

    const IBV_PORT_DOWN: u32 = 1;
    const IBV_PORT_ACTIVE: u32 = 4;
    const IBV_PORT_IP_BASED_GIDS: u32 = 1 << 26;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;

    const IBV_MTU_4096: u32 = 5;

    const IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
    const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    const IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    const IBV_ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    const IBV_ACCESS_MW_BIND: u32 = 1 << 4;
    const IBV_ACCESS_ZERO_BASED: u32 = 1 << 5;
    const IBV_ACCESS_ON_DEMAND: u32 = 1 << 6;
    const IBV_ACCESS_HUGETLB: u32 = 1 << 7;
    const IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

    const IBV_REREG_MR_CHANGE_TRANSLATION: u32 = 1 << 0;
    const IBV_REREG_MR_CHANGE_PD: u32 = 1 << 1;
    const IBV_REREG_MR_CHANGE_ACCESS: u32 = 1 << 2;
    const IBV_MW_TYPE_1: u32 = 1;
    const IBV_MW_TYPE_2: u32 = 2;

    const IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS: u32 = 1 << 0;
    const IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT: u32 = 1 << 1;
    const IBV_XRCD_INIT_ATTR_FD: u32 = 1 << 0;
    const IBV_XRCD_INIT_ATTR_OFLAGS: u32 = 1 << 1;

    const IBV_EVENT_CQ_ERR: u32 = 0;
    const IBV_EVENT_QP_FATAL: u32 = 1;
    const IBV_EVENT_QP_REQ_ERR: u32 = 2;
    const IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    const IBV_EVENT_COMM_EST: u32 = 4;
    const IBV_EVENT_SQ_DRAINED: u32 = 5;
    const IBV_EVENT_DEVICE_FATAL: u32 = 8;
    const IBV_EVENT_PORT_ACTIVE: u32 = 9;
    const IBV_EVENT_PORT_ERR: u32 = 10;
    const IBV_EVENT_SRQ_LIMIT_REACHED: u32 = 15;
    const IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;
    const IBV_EVENT_GID_CHANGE: u32 = 18;

    const IBV_WC_SEND: u32 = 0;
    const IBV_WC_RDMA_WRITE: u32 = 1;
    const IBV_WC_RDMA_READ: u32 = 2;
    const IBV_WC_COMP_SWAP: u32 = 3;
    const IBV_WC_FETCH_ADD: u32 = 4;
    const IBV_WC_BIND_MW: u32 = 5;
    const IBV_WC_LOCAL_INV: u32 = 6;
    const IBV_WC_ATOMIC_WRITE: u32 = 9;
    const IBV_WC_RECV: u32 = 128;
    const IBV_WC_RECV_RDMA_WITH_IMM: u32 = 129;
    const IBV_WC_GRH: u32 = 1 << 0;
    const IBV_WC_WITH_IMM: u32 = 1 << 1;
    const IBV_WC_WITH_INV: u32 = 1 << 3;

    const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1 << 0;
    const IBV_CQ_INIT_ATTR_MASK_PD: u32 = 1 << 1;
    const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1 << 0;
    const IBV_WC_STANDARD_FLAGS: u64 = 0x7f;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: u64 = 1 << 11;

    const IBV_SRQ_MAX_WR: u32 = 1 << 0;
    const IBV_SRQ_LIMIT: u32 = 1 << 1;
    const IBV_SRQT_BASIC: u32 = 0;
    const IBV_SRQT_XRC: u32 = 1;
    const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1 << 0;
    const IBV_SRQ_INIT_ATTR_PD: u32 = 1 << 1;
    const IBV_SRQ_INIT_ATTR_XRCD: u32 = 1 << 2;
    const IBV_SRQ_INIT_ATTR_CQ: u32 = 1 << 3;

    const IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
    const IBV_QP_INIT_ATTR_XRCD: u32 = 1 << 1;
    const IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
    const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    const IBV_QP_OPEN_ATTR_NUM: u32 = 1 << 0;
    const IBV_QP_OPEN_ATTR_XRCD: u32 = 1 << 1;
    const IBV_QP_OPEN_ATTR_CONTEXT: u32 = 1 << 2;
    const IBV_QP_OPEN_ATTR_TYPE: u32 = 1 << 3;

    const IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1 << 0;
    const IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u64 = 1 << 1;
    const IBV_QP_EX_WITH_SEND: u64 = 1 << 2;
    const IBV_QP_EX_WITH_SEND_WITH_IMM: u64 = 1 << 3;
    const IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;
    const IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP: u64 = 1 << 5;
    const IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD: u64 = 1 << 6;
    const IBV_QP_EX_WITH_LOCAL_INV: u64 = 1 << 7;
    const IBV_QP_EX_WITH_BIND_MW: u64 = 1 << 8;
    const IBV_QP_EX_WITH_SEND_WITH_INV: u64 = 1 << 9;
    const IBV_QP_EX_WITH_ATOMIC_WRITE: u64 = 1 << 12;

    const IBV_QPT_RC: u32 = 2;
    const IBV_QPT_UC: u32 = 3;
    const IBV_QPT_UD: u32 = 4;
    const IBV_QPT_XRC_SEND: u32 = 9;
    const IBV_QPT_XRC_RECV: u32 = 10;
    const IBV_QPS_RESET: u32 = 0;
    const IBV_QPS_INIT: u32 = 1;
    const IBV_QPS_RTR: u32 = 2;
    const IBV_QPS_RTS: u32 = 3;
    const IBV_QPS_SQD: u32 = 4;
    const IBV_QPS_ERR: u32 = 6;

    const IBV_QP_STATE: u32 = 1 << 0;
    const IBV_QP_CUR_STATE: u32 = 1 << 1;
    const IBV_QP_EN_SQD_ASYNC_NOTIFY: u32 = 1 << 2;
    const IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
    const IBV_QP_PKEY_INDEX: u32 = 1 << 4;
    const IBV_QP_PORT: u32 = 1 << 5;
    const IBV_QP_QKEY: u32 = 1 << 6;
    const IBV_QP_AV: u32 = 1 << 7;
    const IBV_QP_PATH_MTU: u32 = 1 << 8;
    const IBV_QP_TIMEOUT: u32 = 1 << 9;
    const IBV_QP_RETRY_CNT: u32 = 1 << 10;
    const IBV_QP_RNR_RETRY: u32 = 1 << 11;
    const IBV_QP_RQ_PSN: u32 = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
    const IBV_QP_SQ_PSN: u32 = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    const IBV_QP_DEST_QPN: u32 = 1 << 20;
    const IBV_QP_RATE_LIMIT: u32 = 1 << 25;

    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    const IBV_WR_SEND: u32 = 2;
    const IBV_WR_SEND_WITH_IMM: u32 = 3;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    const IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
    const IBV_WR_LOCAL_INV: u32 = 7;
    const IBV_WR_BIND_MW: u32 = 8;
    const IBV_WR_SEND_WITH_INV: u32 = 9;

    const IBV_SEND_FENCE: u32 = 1 << 0;
    const IBV_SEND_SIGNALED: u32 = 1 << 1;
    const IBV_SEND_SOLICITED: u32 = 1 << 2;
    const IBV_SEND_INLINE: u32 = 1 << 3;
}

// From release 45 on, so the headers that the tests compile against may lack them.
pub const IBV_WC_FLUSH: u32 = 8;
pub const IBV_ACCESS_FLUSH_GLOBAL: u32 = 1 << 8;
pub const IBV_ACCESS_FLUSH_PERSISTENT: u32 = 1 << 9;
pub const IBV_ODP_SUPPORT_FLUSH: u32 = 1 << 6;
pub const IBV_ODP_SUPPORT_ATOMIC_WRITE: u32 = 1 << 7;
pub const IBV_QP_EX_WITH_FLUSH: u64 = 1 << 11;
pub const IB_UVERBS_DEVICE_FLUSH_GLOBAL: u64 = 1 << 38;
pub const IB_UVERBS_DEVICE_ATOMIC_WRITE: u64 = 1 << 40;
pub const IBV_FLUSH_GLOBAL: u8 = 1 << 0;
pub const IBV_FLUSH_PERSISTENT: u8 = 1 << 1;
pub const IBV_FLUSH_RANGE: u8 = 0;
pub const IBV_FLUSH_MR: u8 = 1;
