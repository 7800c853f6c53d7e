//! `<rdma/ib_user_verbs.h>`: what libibverbs exchanges with a kernel without asking the provider.

mirror! {
    struct ib_uverbs_cmd_hdr {
        command: u32,
        in_words: u16,
        out_words: u16,
    }

    struct ib_uverbs_create_comp_channel {
        response: u64,
    }

    struct ib_uverbs_create_comp_channel_resp {
        fd: u32,
    }

    struct ib_uverbs_comp_event_desc {
        cq_handle: u64,
    }

    struct ib_uverbs_async_event_desc {
        element: u64,
        event_type: u32,
        reserved: u32,
    }

    const IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: u32 = 17;
}
