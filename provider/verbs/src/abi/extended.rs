//! The extended calls of `<infiniband/verbs.h>`, whose structures start with a plain one's members.

use std::ffi::{c_int, c_void};

use super::verbs::*;

mirror! {
    struct ibv_values_ex {
        comp_mask: u32,
        raw_clock: libc::timespec,
    }

    struct ibv_td {
        context: *mut ibv_context,
    }

    struct ibv_td_init_attr {
        comp_mask: u32,
    }

    struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        _allocator: [usize; 3],
    }

    struct ibv_dm {
        context: *mut ibv_context,
        memcpy_to_dm: *const (),
        memcpy_from_dm: *const (),
        comp_mask: u32,
        handle: u32,
    }

    struct ibv_alloc_dm_attr {
        length: usize,
        log_align_req: u32,
        comp_mask: u32,
    }

    struct ibv_xrcd {
        context: *mut ibv_context,
    }

    struct ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: c_int,
        oflags: c_int,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    struct ibv_cq_ex {
        _plain: ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: *const (),
        next_poll: *const (),
        end_poll: *const (),
        read_opcode: *const (),
        read_vendor_err: *const (),
        read_byte_len: *const (),
        read_imm_data: *const (),
        read_qp_num: *const (),
        read_src_qp: *const (),
        read_wc_flags: *const (),
        read_slid: *const (),
        read_sl: *const (),
        read_dlid_path_bits: *const (),
        read_completion_ts: *const (),
        _offloads: [usize; 3],
        read_completion_wallclock_ns: *const (),
    }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        cq: *mut ibv_cq,
        _tag_matching: [u32; 2],
    }

    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        create_flags: u32,
        _offloads: [u64; 5],
        send_ops_flags: u64,
    }

    struct ibv_qp_open_attr {
        comp_mask: u32,
        qp_num: u32,
        xrcd: *mut ibv_xrcd,
        qp_context: *mut c_void,
        qp_type: u32,
    }

    /// As it is up to release 43.
    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: *const (),
        wr_atomic_fetch_add: *const (),
        wr_bind_mw: *const (),
        wr_local_inv: *const (),
        wr_rdma_read: *const (),
        wr_rdma_write: *const (),
        wr_rdma_write_imm: *const (),
        wr_send: *const (),
        wr_send_imm: *const (),
        wr_send_inv: *const (),
        wr_send_tso: *const (),
        wr_set_ud_addr: *const (),
        wr_set_xrc_srqn: *const (),
        wr_set_inline_data: *const (),
        wr_set_inline_data_list: *const (),
        wr_set_sge: *const (),
        wr_set_sge_list: *const (),
        wr_start: *const (),
        wr_complete: *const (),
        wr_abort: *const (),
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }
}
