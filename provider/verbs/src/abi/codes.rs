//! The enumerations and flags of `<infiniband/verbs.h>`.

mirror! {
    const IBV_DEVICE_BAD_PKEY_CNTR: u32 = 1 << 1;
    const IBV_DEVICE_CURR_QP_STATE_MOD: u32 = 1 << 7;
    const IBV_DEVICE_SYS_IMAGE_GUID: u32 = 1 << 11;
    const IBV_DEVICE_RC_RNR_NAK_GEN: u32 = 1 << 12;
    const IBV_DEVICE_SRQ_RESIZE: u32 = 1 << 13;
    const IBV_ATOMIC_HCA: u32 = 1;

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

    const IBV_EVENT_CQ_ERR: u32 = 0;
    const IBV_EVENT_QP_FATAL: u32 = 1;
    const IBV_EVENT_QP_REQ_ERR: u32 = 2;
    const IBV_EVENT_QP_ACCESS_ERR: u32 = 3;
    const IBV_EVENT_COMM_EST: u32 = 4;
    const IBV_EVENT_SQ_DRAINED: u32 = 5;
    const IBV_EVENT_SRQ_LIMIT_REACHED: u32 = 15;
    const IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;

    const IBV_WC_SUCCESS: u32 = 0;
    const IBV_WC_LOC_LEN_ERR: u32 = 1;
    const IBV_WC_LOC_PROT_ERR: u32 = 4;
    const IBV_WC_WR_FLUSH_ERR: u32 = 5;
    const IBV_WC_MW_BIND_ERR: u32 = 6;
    const IBV_WC_BAD_RESP_ERR: u32 = 7;
    const IBV_WC_REM_INV_REQ_ERR: u32 = 9;
    const IBV_WC_REM_ACCESS_ERR: u32 = 10;
    const IBV_WC_REM_OP_ERR: u32 = 11;
    const IBV_WC_RETRY_EXC_ERR: u32 = 12;
    const IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    const IBV_WC_GENERAL_ERR: u32 = 21;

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

    const IBV_SRQ_MAX_WR: u32 = 1 << 0;
    const IBV_SRQ_LIMIT: u32 = 1 << 1;

    const IBV_QPT_RC: u32 = 2;
    const IBV_QPT_UC: u32 = 3;
    const IBV_QPT_UD: u32 = 4;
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

    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    const IBV_WR_SEND: u32 = 2;
    const IBV_WR_SEND_WITH_IMM: u32 = 3;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
    const IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;

    const IBV_SEND_FENCE: u32 = 1 << 0;
    const IBV_SEND_SIGNALED: u32 = 1 << 1;
    const IBV_SEND_SOLICITED: u32 = 1 << 2;
    const IBV_SEND_INLINE: u32 = 1 << 3;
}

// Since release 45, which is newer than the oldest headers that the tests compile against.
pub const IBV_WC_FLUSH: u32 = 8;
