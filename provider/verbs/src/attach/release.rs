//! Where each release of rdma-core expects a provider's operations.
//!
//! `verbs_context_ops` is sorted by name, so every new operation moves those after it, at times
//! without a new private ABI number.

use std::ffi::CStr;

/// Consecutive releases with the same `verbs_context_ops`.
#[derive(Debug)]
pub struct Layout {
    /// The first of them.
    pub release: u32,
    /// The number in `IBVERBS_PRIVATE_NN`.
    pub abi: u32,
    /// An export that earlier releases with the same number lack.
    pub marker: Option<&'static CStr>,
}

/// Newest first.
pub const LAYOUTS: [Layout; 6] = [
    Layout { release: 65, abi: 65, marker: None },
    Layout { release: 64, abi: 64, marker: None },
    Layout { release: 62, abi: 59, marker: Some(c"ibv_query_port_speed") },
    Layout { release: 59, abi: 59, marker: None },
    Layout { release: 57, abi: 57, marker: None },
    Layout { release: 36, abi: 34, marker: Some(c"ibv_query_qp_data_in_order") },
];

/// More slots than any release reads.
pub const SLOTS: usize = 256;

/// Every operation in slot order. One that release 36 lacks carries the release that added it.
const OPERATIONS: &str = "\
    advise_mr alloc_buf@64 alloc_dm alloc_dmah@59 alloc_mw alloc_null_mr alloc_parent_domain \
    alloc_pd alloc_td async_event attach_counters_point_flow attach_mcast bind_mw close_xrcd \
    cq_event create_ah create_comp_cntr@65 create_counters create_cq create_cq_ex create_flow \
    create_flow_action_esp create_qp create_qp_ex create_rwq_ind_table create_srq create_srq_ex \
    create_wq dealloc_dmah@59 dealloc_mw dealloc_pd dealloc_td dereg_mr destroy_ah \
    destroy_comp_cntr@65 destroy_counters destroy_cq destroy_flow destroy_flow_action destroy_qp \
    destroy_rwq_ind_table destroy_srq destroy_wq detach_mcast dm_export_dmabuf_fd@62 free_buf@64 \
    free_context free_dm get_srq_num import_dm import_mr import_pd inc_comp_cntr@65 \
    inc_err_comp_cntr@65 modify_cq modify_flow_action_esp modify_qp modify_qp_rate_limit \
    modify_srq modify_wq open_qp open_xrcd poll_cq post_recv post_send post_srq_ops \
    post_srq_recv qp_attach_comp_cntr@65 query_comp_cntr_caps@65 query_device_ex query_ece \
    query_port query_port_speed@62 query_qp query_qp_data_in_order query_rt_values query_srq \
    read_comp_cntr@65 read_counters read_err_comp_cntr@65 reg_dm_mr reg_dmabuf_mr reg_mr \
    reg_mr_ex@59 req_notify_cq rereg_mr resize_cq set_comp_cntr@65 set_ece set_err_comp_cntr@65 \
    unimport_dm unimport_mr unimport_pd";

impl Layout {
    /// The table for `verbs_set_ops`. Slots left null keep libibverbs' `EOPNOTSUPP`.
    pub fn table(&self, provided: impl Fn(&str) -> Option<*const ()>) -> [*const (); SLOTS] {
        let mut table = [std::ptr::null(); SLOTS];
        for (slot, name) in table.iter_mut().zip(self.operations()) {
            *slot = provided(name).unwrap_or_default();
        }
        table
    }

    fn operations(&self) -> impl Iterator<Item = &'static str> {
        OPERATIONS.split(' ').filter_map(|entry| match entry.split_once('@') {
            Some((name, since)) => (since.parse::<u32>().ok()? <= self.release).then_some(name),
            None => Some(entry),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_those_of_each_release() {
        let slots = LAYOUTS.map(|layout| {
            let slot = |wanted| layout.operations().position(|name| name == wanted).unwrap();
            (layout.release, layout.operations().count(), slot("poll_cq"), slot("req_notify_cq"))
        });
        let expected = [
            (65, 93, 62, 84),
            (64, 83, 58, 76),
            (62, 81, 56, 74),
            (59, 79, 55, 72),
            (57, 76, 53, 69),
            (36, 76, 53, 69),
        ];
        assert_eq!(slots, expected);
    }
}
