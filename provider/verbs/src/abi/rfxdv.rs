//! `<infiniband/rfxdv.h>`.

use std::ffi::c_void;

use super::verbs::{ibv_context, ibv_qp};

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
        shadow_limit: u64,
        reserved: [u64; 10],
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

    struct rfxdv_transfer {
        context: *mut ibv_context,
        remote_addr: u64,
        rkey: u32,
        chunks: u32,
        bitmap_size: u32,
        reserved32: u32,
        reserved: [u64; 4],
    }

    struct rfxdv_guard {
        context: *mut ibv_context,
    }

    struct rfxdv_reflection {
        flags: u32,
        guarantee: u32,
        awaiting_verdict: u32,
        reserved32: u32,
        reserved: [u64; 6],
    }

    struct rfxdv_reply {
        wr_id: u64,
        length: u32,
        reserved32: u32,
        data: [u8; 128],
        reserved: [u64; 2],
    }

    struct rfxdv_stage_times {
        id: u64,
        received: u32,
        reserved32: u32,
        posted_ns: u64,
        first_sent_ns: u64,
        completed_ns: u64,
        placed_ns: u64,
        seen_ns: u64,
        decided_ns: u64,
        reserved: [u64; 8],
    }

    struct rfxdv_congestion_attr {
        comp_mask: u64,
        ecn: u32,
        cnp_interval_us: u32,
        cnp_dscp: u32,
        dcqcn_line_rate_mbps: u32,
        dcqcn_min_rate_mbps: u32,
        dcqcn_cut_interval_us: u32,
        dcqcn_alpha_period_us: u32,
        dcqcn_alpha_gain: u32,
        dcqcn_increase_period_us: u32,
        dcqcn_additive_step_mbps: u32,
        dcqcn_hyper_step_mbps: u32,
        paced_rate_kbps: u32,
        reserved: [u64; 9],
    }

    struct rfxdv_counter {
        name: [u8; 56],
        value: u64,
    }

    const RFXDV_REQUIRE_COMMIT: u32 = 1 << 0;
    const RFXDV_LONE_REJECTS: u32 = 1 << 1;
    const RFXDV_STAGE_TIMES: u32 = 1 << 2;
    const RFXDV_REQUIRE_EXPLICIT: u32 = 1 << 3;
    const RFXDV_REPLIES: u32 = 1 << 4;

    const RFXDV_GUARANTEE_UNKNOWN: u32 = 0;
    const RFXDV_GUARANTEE_PLACED: u32 = 1;
    const RFXDV_GUARANTEE_POLLED: u32 = 2;
    const RFXDV_GUARANTEE_COMMITTED: u32 = 3;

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
    const RFXDV_COMMIT_ATTR_SHADOW_LIMIT: u64 = 1 << 8;

    const RFXDV_CONGESTION_ATTR_ECN: u64 = 1 << 0;
    const RFXDV_CONGESTION_ATTR_CNP: u64 = 1 << 1;
    const RFXDV_CONGESTION_ATTR_DCQCN: u64 = 1 << 2;
    const RFXDV_CONGESTION_ATTR_PACED_RATE: u64 = 1 << 3;

    const RFXDV_DIGEST_OFF: u32 = 0;
    const RFXDV_DIGEST_ON: u32 = 1;
    const RFXDV_DIGEST_REQUIRED: u32 = 2;

    const RFXDV_DIGEST_STATE_OFF: u32 = 0;
    const RFXDV_DIGEST_STATE_PENDING: u32 = 1;
    const RFXDV_DIGEST_STATE_READ_BACK: u32 = 2;
    const RFXDV_DIGEST_STATE_END_TO_END: u32 = 3;
}
