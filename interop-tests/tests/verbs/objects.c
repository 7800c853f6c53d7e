/* Creating, changing and destroying objects, with good input and bad. */
#include "rig.h"

#include <dirent.h>
#include <dlfcn.h>
#include <net/if.h>

static void queries(void) {
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(context, NULL, &device));
    EQUAL(device.phys_port_cnt_ex, 1);
    EQUAL(device.orig_attr.node_guid, ibv_get_device_guid(context->device));
    CHECK(device.orig_attr.node_guid && device.orig_attr.vendor_id);

    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    EQUAL(port.state, IBV_PORT_ACTIVE);
    EQUAL(port.active_mtu, IBV_MTU_1024);
    EQUAL(ibv_query_port(context, 2, &(struct ibv_port_attr){0}), EINVAL);

    struct ibv_gid_entry gids[8];
    EQUAL(ibv_query_gid_table(context, gids, 8, 0), 6);
    EQUAL(gids[0].gid.raw[0], 0xfe);
    OK(memcmp(gids[1].gid.raw + 10, (uint8_t[]){0xff, 0xff, 192, 0, 2, 1}, 6));
    EQUAL(gids[1].gid_type, IBV_GID_TYPE_ROCE_V2);
    EQUAL(gids[4].gid_type, IBV_GID_TYPE_ROCE_V1);
    OK(memcmp(&gids[4].gid, &gids[1].gid, sizeof gids[1].gid));
    EQUAL(gids[1].ndev_ifindex, if_nametoindex("veth0"));
    EQUAL(ibv_query_gid(context, 1, port.gid_tbl_len, &gids[0].gid), -1);
    EQUAL(ibv_query_gid(context, 2, 0, &gids[0].gid), -1);

    __be16 pkey;
    OK(ibv_query_pkey(context, 1, 0, &pkey));
    EQUAL(pkey, 0xffff);
    EQUAL(ibv_query_pkey(context, 1, 1, &pkey), -1);

    int count;
    struct ibv_device **again = ibv_get_device_list(&count);
    CHECK(count == 1 && again[0] == context->device);
}
ALONE(queries)

static void advertised_limits(void) {
    struct ibv_device_attr device;
    OK(ibv_query_device(context, &device));
    CHECK(ibv_create_cq(context, device.max_cqe, NULL, NULL, 0));
    REFUSED(ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);

    uint32_t wrs = device.max_qp_wr, sges = device.max_sge;
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = {wrs, wrs, sges, sges, 0}};
    CHECK(ibv_create_qp(pd, &shape));
    const struct ibv_qp_cap excessive[] = {
        {wrs + 1, 1, 1, 1, 0},  {1, wrs + 1, 1, 1, 0}, {1, 1, sges + 1, 1, 0},
        {1, 1, 1, sges + 1, 0}, {1, 1, 1, 1, 1 << 20}, {-1, -1, -1, -1, -1},
    };
    for (size_t i = 0; i < sizeof excessive / sizeof *excessive; i++) {
        shape.cap = excessive[i];
        REFUSED(ibv_create_qp(pd, &shape), EINVAL);
    }
    shape = (struct ibv_qp_init_attr){.qp_type = IBV_QPT_RC, .send_cq = cq};
    REFUSED(ibv_create_qp(pd, &shape), EINVAL);
}
ALONE(advertised_limits)

/* `make` succeeds `room` times, and once more after one of its objects has been destroyed. */
#define FILLS_UP(room, make, destroy)                                                              \
    do {                                                                                           \
        void *last = NULL;                                                                         \
        for (int made = 0; made < (room); made++)                                                  \
            CHECK(last = (make));                                                                  \
        REFUSED(make, ENOMEM);                                                                     \
        OK(destroy(last));                                                                         \
        CHECK(make);                                                                               \
    } while (0)

/* The limits are the device's, so the first context's objects count in the second. */
static void advertised_counts(void) {
    struct ibv_device_attr device;
    OK(ibv_query_device(context, &device));
    OK(ibv_query_gid(context, 1, 1, &settings.ah_attr.grh.dgid));
    struct ibv_context *second = ibv_open_device(context->device);
    FILLS_UP(device.max_pd - 1, ibv_alloc_pd(second), ibv_dealloc_pd);
    OK(ibv_close_device(second));
    second = ibv_open_device(context->device);
    FILLS_UP(device.max_cq - 1, ibv_create_cq(second, 1, NULL, NULL, 0), ibv_destroy_cq);
    OK(ibv_close_device(second));
    FILLS_UP(device.max_srq, new_srq(pd, 1), ibv_destroy_srq);
    FILLS_UP(device.max_ah, ibv_create_ah(pd, &settings.ah_attr), ibv_destroy_ah);
    FILLS_UP(device.max_mw - 1, ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
}
ALONE(advertised_counts)

static void unsupported_features(void) {
    struct ibv_qp_init_attr raw = {.qp_type = IBV_QPT_RAW_PACKET, .send_cq = cq, .recv_cq = cq};
    REFUSED(ibv_create_qp(pd, &raw), EOPNOTSUPP);
    REFUSED(ibv_alloc_null_mr(pd), EOPNOTSUPP);
    struct ibv_cq_init_attr_ex tagged = {.cqe = 1, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG};
    REFUSED(ibv_create_cq_ex(context, &tagged), EOPNOTSUPP);
    struct ibv_srq_init_attr_ex matching = {
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TM,
        .srq_type = IBV_SRQT_TM,
        .pd = pd,
    };
    REFUSED(ibv_create_srq_ex(context, &matching), EOPNOTSUPP);
    CHECK(ibv_qp_to_qp_ex(new_qp(cq)) == NULL);
}
ALONE(unsupported_features)

static void bad_memory(void) {
    size_t page = getpagesize();
    uint8_t *holed = map(3 * page, PROT_READ | PROT_WRITE);
    uint8_t *read_only = map(page, PROT_READ), *forbidden = map(page, PROT_NONE);
    OK(munmap(holed + page, page));

    REFUSED(ibv_reg_mr(pd, holed, 3 * page, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, holed, page + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    REFUSED(ibv_reg_mr(pd, NULL, page, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, forbidden, page, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, read_only, page, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    CHECK(ibv_reg_mr(pd, buffer, SIZE_MAX, 0) == NULL);
    REFUSED(ibv_reg_mr(pd, buffer, page, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(pd, buffer, page, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    REFUSED(ibv_reg_mr(pd, buffer, page, 1 << 15), EINVAL);

    CHECK(ibv_reg_mr(pd, holed, page, ANY_ACCESS | IBV_ACCESS_RELAXED_ORDERING));
    CHECK(ibv_reg_mr(pd, read_only, page, IBV_ACCESS_REMOTE_READ));
}
ALONE(bad_memory)

static void objects_in_use(void) {
    struct ibv_qp *qp = new_qp(cq);
    EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
    EQUAL(ibv_destroy_cq(cq), EBUSY);
    OK(ibv_dereg_mr(mr));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    CHECK(mr = ibv_reg_mr(pd, buffer, 1, 0));
    OK(ibv_destroy_qp(qp));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_dereg_mr(mr));
    OK(ibv_dealloc_pd(pd));
    OK(ibv_destroy_cq(cq));
    OK(ibv_destroy_comp_channel(channel));
    OK(ibv_close_device(context));
}
ALONE(objects_in_use)

static int entries_in(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static bool xdp_attached(void) {
    return system("ip link show veth0 | grep -q xdp") == 0;
}

static void contexts_share_the_device(void) {
    struct ibv_device *device = context->device;
    struct ibv_context *second = ibv_open_device(device);
    CHECK(second);
    struct ibv_qp_init_attr mixed = {.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq};
    REFUSED(ibv_create_qp(ibv_alloc_pd(second), &mixed), EINVAL);

    /* Closing a context takes along what the program has left in it. */
    new_qp(cq);
    OK(ibv_close_device(context));
    CHECK(xdp_attached());
    OK(ibv_close_device(second));
    CHECK(!xdp_attached());

    int descriptors = entries_in("/proc/self/fd");
    for (int i = 0; i < 3; i++) {
        CHECK(context = ibv_open_device(device));
        OK(ibv_destroy_comp_channel(ibv_create_comp_channel(context)));
        OK(ibv_close_device(context));
    }
    EQUAL(entries_in("/proc/self/fd"), descriptors);
}
ALONE(contexts_share_the_device)

static void illegal_transitions(void) {
    struct ibv_qp *qp = new_qp(cq);
    OK(ibv_query_gid(context, 1, 1, &settings.ah_attr.grh.dgid));
    settings.ah_attr.grh.dgid.raw[15] = 2;
    settings.dest_qp_num = 0x1234;
    const struct ibv_qp_attr good = settings;

#define REFUSES(change, state, mask)                                                               \
    (settings.change, EQUAL(move_to(qp, state, mask), EINVAL), settings = good)

    EQUAL(post_receive(qp, 1, piece(0, 1)), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_RTR, RTR_MASK), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_RTS, RTS_MASK), EINVAL);
    EQUAL(move_to(qp, 99, IBV_QP_STATE), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_INIT, INIT_MASK & ~IBV_QP_ACCESS_FLAGS), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_INIT, INIT_MASK & ~IBV_QP_PORT), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_INIT, INIT_MASK | IBV_QP_SQ_PSN), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_INIT, INIT_MASK | IBV_QP_QKEY), EINVAL);
    REFUSES(port_num = 2, IBV_QPS_INIT, INIT_MASK);
    REFUSES(pkey_index = 1, IBV_QPS_INIT, INIT_MASK);
    EQUAL(state_of(qp), IBV_QPS_RESET);
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));

    EQUAL(post_simple(qp, 1, IBV_WR_SEND, 1), EINVAL);
    EQUAL(move_to(qp, IBV_QPS_RTR, RTR_MASK & ~IBV_QP_AV), EINVAL);
    REFUSES(ah_attr.is_global = 0, IBV_QPS_RTR, RTR_MASK);
    REFUSES(ah_attr.grh.sgid_index = 200, IBV_QPS_RTR, RTR_MASK);
    REFUSES(ah_attr.grh.sgid_index = 0, IBV_QPS_RTR, RTR_MASK);
    REFUSES(path_mtu = 0, IBV_QPS_RTR, RTR_MASK);
    REFUSES(path_mtu = IBV_MTU_4096, IBV_QPS_RTR, RTR_MASK);
    REFUSES(min_rnr_timer = 32, IBV_QPS_RTR, RTR_MASK);
    REFUSES(max_dest_rd_atomic = 255, IBV_QPS_RTR, RTR_MASK);
    OK(move_to(qp, IBV_QPS_RTR, RTR_MASK));

    EQUAL(post_simple(qp, 1, IBV_WR_SEND, 1), EINVAL);
    REFUSES(timeout = 32, IBV_QPS_RTS, RTS_MASK);
    REFUSES(retry_cnt = 8, IBV_QPS_RTS, RTS_MASK);
    REFUSES(cur_qp_state = IBV_QPS_INIT, IBV_QPS_RTS, RTS_MASK | IBV_QP_CUR_STATE);
    OK(move_to(qp, IBV_QPS_RTS, RTS_MASK));
    EQUAL(move_to(qp, IBV_QPS_INIT, INIT_MASK), EINVAL);

    struct ibv_qp_attr now;
    struct ibv_qp_init_attr shape;
    OK(ibv_query_qp(qp, &now, INIT_MASK | RTR_MASK | RTS_MASK | IBV_QP_CAP, &shape));
    EQUAL(now.qp_state, IBV_QPS_RTS);
    EQUAL(now.dest_qp_num, good.dest_qp_num);
    EQUAL(now.path_mtu, good.path_mtu);
    EQUAL(now.sq_psn, good.sq_psn);
    EQUAL(now.timeout, good.timeout);
    EQUAL(now.qp_access_flags, good.qp_access_flags);
    OK(memcmp(&now.ah_attr.grh.dgid, &good.ah_attr.grh.dgid, sizeof(union ibv_gid)));
    CHECK(shape.send_cq == cq && shape.qp_type == IBV_QPT_RC && now.cap.max_send_wr >= DEPTH);

    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    EQUAL(move_to(qp, IBV_QPS_RTS, IBV_QP_STATE), EINVAL);
    OK(move_to(qp, IBV_QPS_RESET, IBV_QP_STATE));
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
}
ALONE(illegal_transitions)

static void another_vendors_objects(void) {
    struct ibv_device device = {.name = "mlx5_0", .dev_name = "uverbs0"};
    struct ibv_context other = {.device = &device};
    struct ibv_qp qp = {.context = &other};
    struct rfxdv_commit_attr attr = {0};
    CHECK(rfxdv_is_supported(context->device));
    CHECK(!rfxdv_is_supported(&device) && !rfxdv_is_supported(NULL));
    EQUAL(rfxdv_set_commit_mode(&qp, RFXDV_COMMIT_POLLED), EOPNOTSUPP);
    EQUAL(rfxdv_modify_commit(&qp, &attr), EOPNOTSUPP);
    EQUAL(rfxdv_query_commit(&qp, &attr), EOPNOTSUPP);
    EQUAL(rfxdv_commit(&qp, 0), EOPNOTSUPP);
    EQUAL(rfxdv_reject(&qp, 0, 0), EOPNOTSUPP);
    EQUAL(rfxdv_poll_arrivals(&(struct ibv_cq){.context = &other}, 0, NULL), -EOPNOTSUPP);
    EQUAL(rfxdv_read_counters(&other, 0, NULL), -EOPNOTSUPP);
    EQUAL(rfxdv_commit(NULL, 0), EINVAL);
    EQUAL(rfxdv_query_commit(new_qp(cq), NULL), EINVAL);
    EQUAL(rfxdv_poll_arrivals(cq, 1, NULL), -EINVAL);
    EQUAL(rfxdv_poll_arrivals(cq, -1, &(struct rfxdv_arrival){0}), -EINVAL);
}
ALONE(another_vendors_objects)

static void second_copy_of_the_library(void) {
    void *copy = dlopen(getenv("SECOND_COPY"), RTLD_NOW | RTLD_DEEPBIND);
    CHECK(copy);
    typeof(&rfxdv_set_commit_mode) set_mode = dlsym(copy, "rfxdv_set_commit_mode");
    CHECK(set_mode && set_mode != rfxdv_set_commit_mode);

    struct ibv_qp *qp = new_qp(cq);
    struct rfxdv_commit_attr attr;
    OK(set_mode(qp, RFXDV_COMMIT_EXPLICIT));
    OK(rfxdv_query_commit(qp, &attr));
    EQUAL(attr.mode, RFXDV_COMMIT_EXPLICIT);
}
ALONE(second_copy_of_the_library)
