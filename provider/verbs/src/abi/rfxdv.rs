//! `<infiniband/rfxdv.h>`.

use std::ffi::c_void;

use super::verbs::ibv_qp;

mirror! {
    struct rfxdv_commit_attr {
        comp_mask: u64,
        mode: u32,
        hold_limit_ms: u32,
        keep_alive_us: u32,
        window: u32,
        peer_retry_cnt: u32,
        peer_rnr_retry: u32,
        peer_wait_ms: u32,
        undecided: u32,
        reserved: [u64; 11],
    }

    struct rfxdv_arrival {
        qp: *mut ibv_qp,
        seq: u64,
        data: *mut c_void,
        wr_id: u64,
        opcode: u32,
        length: u32,
        imm_data: u32,
        reserved32: u32,
        reserved: [u64; 10],
    }

    struct rfxdv_counter {
        name: [u8; 56],
        value: u64,
    }

    const RFXDV_COMMIT_OFF: u32 = 0;
    const RFXDV_COMMIT_POLLED: u32 = 1;
    const RFXDV_COMMIT_EXPLICIT: u32 = 2;

    const RFXDV_COMMIT_ATTR_MODE: u64 = 1 << 0;
    const RFXDV_COMMIT_ATTR_HOLD_LIMIT: u64 = 1 << 1;
    const RFXDV_COMMIT_ATTR_KEEP_ALIVE: u64 = 1 << 2;
    const RFXDV_COMMIT_ATTR_WINDOW: u64 = 1 << 3;
    const RFXDV_COMMIT_ATTR_PEER_RETRY_CNT: u64 = 1 << 4;
    const RFXDV_COMMIT_ATTR_PEER_RNR_RETRY: u64 = 1 << 5;
    const RFXDV_COMMIT_ATTR_PEER_WAIT: u64 = 1 << 6;
    const RFXDV_COMMIT_ATTR_UNDECIDED: u64 = 1 << 7;
}
