/* ibv_wr_*, extended completion queues, and parent domains. */
#include "rig.h"

#include <pthread.h>

#include <time.h>

enum {
    SENDS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
    OPERATIONS = SENDS | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
                 IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
                 IBV_QP_EX_WITH_ATOMIC_WRITE,
};

static struct ibv_qp *extended_qp(enum ibv_qp_type type, uint64_t operations) {
    struct ibv_qp_init_attr_ex shape = {
        .qp_type = type,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {DEPTH, DEPTH, 2, 2, 64},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = operations,
    };
    return ibv_create_qp_ex(context, &shape);
}

static struct ibv_qp_ex *connected(void) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(connect_qp(extended_qp(IBV_QPT_RC, OPERATIONS)));
    CHECK(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

static void set_piece(struct ibv_qp_ex *qp, size_t offset, uint32_t length) {
    ibv_wr_set_sge(qp, mr->lkey, (uintptr_t)buffer + offset, length);
}

static void built_requests_requester(void) {
    struct ibv_qp_ex *qp = connected();
    fill(buffer + 4096, 3000, 1);
    char text[] = "hello";
    ibv_wr_start(qp);
    qp->wr_id = 0;
    ibv_wr_rdma_write(qp, remote.rkey, remote.address + 4096);
    ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){piece(4096, 1000), piece(5096, 2000)});
    qp->wr_id++;
    ibv_wr_rdma_read(qp, remote.rkey, remote.address + 4096);
    set_piece(qp, 8192, 3000);
    qp->wr_id++;
    ibv_wr_atomic_write(qp, remote.rkey, remote.address, &(uint64_t){40});
    qp->wr_id++;
    ibv_wr_atomic_fetch_add(qp, remote.rkey, remote.address, 2);
    set_piece(qp, 0, 8);
    qp->wr_id++;
    ibv_wr_atomic_cmp_swp(qp, remote.rkey, remote.address, 42, 7);
    set_piece(qp, 8, 8);
    qp->wr_id++;
    ibv_wr_send_imm(qp, htobe32(9));
    ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{text, 2}, {text + 2, 4}});
    text[0] = 'j';
    OK(ibv_wr_complete(qp));

    const enum ibv_wc_opcode opcodes[] = {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_ATOMIC_WRITE,
                                          IBV_WC_FETCH_ADD,  IBV_WC_COMP_SWAP, IBV_WC_SEND};
    for (int i = 0; i < 6; i++)
        EQUAL(COMPLETES(cq, i, IBV_WC_SUCCESS).opcode, opcodes[i]);
    CHECK(filled(buffer + 8192, 3000, 1));
    OK(memcmp(buffer, (uint64_t[]){40, 42}, 16));
}

static void built_requests_responder(void) {
    OK(post_receive(connect_qp(new_qp(cq)), 1, piece(64, 64)));
    EQUAL(COMPLETES(cq, 1, IBV_WC_SUCCESS).imm_data, htobe32(9));
    OK(strcmp((char *)buffer + 64, "hello"));
    EQUAL(*(uint64_t *)buffer, 7);
}
PAIRED(built_requests)

/* Starts a batch with a good WRITE that must never arrive. */
static void start_doomed(struct ibv_qp_ex *qp) {
    ibv_wr_start(qp);
    ibv_wr_rdma_write(qp, remote.rkey, remote.address);
    ibv_wr_set_inline_data(qp, "x", 1);
}

static void add_empty_writes(struct ibv_qp_ex *qp, int count) {
    while (count--)
        ibv_wr_rdma_write(qp, remote.rkey, remote.address);
}

static void all_or_nothing_requester(void) {
    struct ibv_qp_ex *qp = connected();
    start_doomed(qp);
    ibv_wr_abort(qp);

    start_doomed(qp);
    ibv_wr_send(qp);
    ibv_wr_set_inline_data(qp, buffer, 65);
    EQUAL(ibv_wr_complete(qp), EINVAL);

    start_doomed(qp);
    ibv_wr_atomic_fetch_add(qp, remote.rkey, remote.address, 1);
    set_piece(qp, 0, 4);
    EQUAL(ibv_wr_complete(qp), EINVAL);

    start_doomed(qp);
    add_empty_writes(qp, DEPTH);
    EQUAL(ibv_wr_complete(qp), ENOMEM);

    /* A drained queue keeps what is posted, so one request too many fits the batch but not it. */
    OK(move_to(&qp->qp_base, IBV_QPS_SQD, IBV_QP_STATE));
    ibv_wr_start(qp);
    add_empty_writes(qp, 1);
    OK(ibv_wr_complete(qp));
    start_doomed(qp);
    add_empty_writes(qp, DEPTH - 1);
    EQUAL(ibv_wr_complete(qp), ENOMEM);
    OK(move_to(&qp->qp_base, IBV_QPS_RTS, IBV_QP_STATE));
    COMPLETES(cq, 0, IBV_WC_SUCCESS);
    CHECK(stays_empty(cq));
    meet();
}

static void all_or_nothing_responder(void) {
    connect_qp(new_qp(cq));
    meet();
    CHECK(zeroed(buffer, BUFFER));
}
PAIRED(all_or_nothing)

static void built_datagrams(void) {
    REFUSED(extended_qp(IBV_QPT_UD, OPERATIONS), EOPNOTSUPP);
    REFUSED(extended_qp(IBV_QPT_UC, IBV_QP_EX_WITH_RDMA_READ), EOPNOTSUPP);
    REFUSED(extended_qp(IBV_QPT_RC, IBV_QP_EX_WITH_TSO), EOPNOTSUPP);
    struct ibv_qp *plain = extended_qp(IBV_QPT_UD, SENDS);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(plain);
    OK(move_to(plain, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    OK(move_to(plain, IBV_QPS_RTR, IBV_QP_STATE));
    OK(move_to(plain, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    OK(ibv_query_gid(context, 1, 1, &settings.ah_attr.grh.dgid));
    struct ibv_ah *ah = ibv_create_ah(pd, &settings.ah_attr);

    allocations = 0;
    for (int round = 0; round < 1000; round++) {
        OK(post_receive(plain, round, piece(4096, 2048)));
        ibv_wr_start(qp);
        ibv_wr_send(qp);
        ibv_wr_set_ud_addr(qp, ah, plain->qp_num, 0);
        set_piece(qp, 0, round);
        OK(ibv_wr_complete(qp));
        EQUAL(COMPLETES(cq, round, IBV_WC_SUCCESS).byte_len, 40 + round);
    }
    /* Queues grow to their working size once. */
    CHECK(allocations < 50);

    OK(post_receive(plain, 0, piece(4096, 2048)));
    ibv_wr_start(qp);
    ibv_wr_send(qp);
    ibv_wr_set_ud_addr(qp, ah, plain->qp_num, 0);
    ibv_wr_send(qp);
    EQUAL(ibv_wr_complete(qp), EINVAL);
    CHECK(stays_empty(cq));
}
ALONE(built_datagrams)

static uint64_t device_clock(void) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(context, &values));
    return values.raw_clock.tv_nsec;
}

static void timestamps_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    meet();
    for (int i = 1; i <= 2; i++)
        OK(post_simple(qp, i, IBV_WR_SEND_WITH_IMM, i));
    for (int i = 1; i <= 2; i++)
        COMPLETES(cq, i, IBV_WC_SUCCESS);
    meet();
}

static void timestamps_responder(void) {
    struct ibv_cq_init_attr_ex shape = {
        .cqe = 1,
        .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_cq_ex *queue = ibv_create_cq_ex(context, &shape);
    struct ibv_qp *qp = connect_qp(new_qp(ibv_cq_ex_to_cq(queue)));
    struct ibv_poll_cq_attr poll = {0};
    OK(ibv_resize_cq(qp->recv_cq, 2));
    EQUAL(queue->cqe, 2);
    for (int i = 1; i <= 2; i++) {
        OK(post_receive(qp, i, piece(0, 8)));
        EQUAL(ibv_start_poll(queue, &poll), ENOENT);
    }
    uint64_t earliest = device_clock();
    time_t start = time(NULL);
    meet();
    meet();
    uint64_t latest = device_clock();
    EQUAL(ibv_resize_cq(qp->recv_cq, 1), EINVAL);

    for (int i = 1; i <= 2; i++) {
        OK(i == 1 ? ibv_start_poll(queue, &poll) : ibv_next_poll(queue));
        EQUAL(queue->wr_id, i);
        EQUAL(queue->status, IBV_WC_SUCCESS);
        EQUAL(ibv_wc_read_opcode(queue), IBV_WC_RECV);
        EQUAL(ibv_wc_read_byte_len(queue), i);
        EQUAL(ibv_wc_read_imm_data(queue), htobe32(0x01020304));
        EQUAL(ibv_wc_read_qp_num(queue), qp->qp_num);
        uint64_t stamp = ibv_wc_read_completion_ts(queue);
        CHECK(earliest <= stamp && stamp <= latest);
        time_t wall = (time_t)(ibv_wc_read_completion_wallclock_ns(queue) / 1000000000);
        CHECK(start - 1 <= wall && wall <= time(NULL) + 1);
    }
    EQUAL(ibv_next_poll(queue), ENOENT);
    ibv_end_poll(queue);
}
PAIRED(timestamps)

enum {
    STAMPERS = 4,
    STAMPS = 10000,
};

/* Each receive completes at once, as flushed. */
static void *flush_receives(void *queue) {
    struct ibv_qp *qp = new_qp(queue);
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    for (int i = 0; i < STAMPS; i++)
        OK(post_receive(qp, i, piece(0, 1)));
    return NULL;
}

static void timestamps_are_stable_and_ordered(void) {
    struct ibv_cq_init_attr_ex shape = {
        .cqe = STAMPERS * STAMPS,
        .wc_flags =
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    struct ibv_cq_ex *queue = ibv_create_cq_ex(context, &shape);
    pthread_t threads[STAMPERS];
    for (int i = 0; i < STAMPERS; i++)
        OK(pthread_create(&threads[i], NULL, flush_receives, ibv_cq_ex_to_cq(queue)));
    for (int i = 0; i < STAMPERS; i++)
        OK(pthread_join(threads[i], NULL));

    OK(ibv_start_poll(queue, &(struct ibv_poll_cq_attr){0}));
    uint64_t previous = ibv_wc_read_completion_ts(queue);
    uint64_t offset = ibv_wc_read_completion_wallclock_ns(queue) - previous;
    for (int i = 1; i < STAMPERS * STAMPS; i++) {
        OK(ibv_next_poll(queue));
        uint64_t stamp = ibv_wc_read_completion_ts(queue);
        CHECK(previous <= stamp);
        EQUAL(ibv_wc_read_completion_wallclock_ns(queue) - stamp, offset);
        previous = stamp;
    }
    ibv_end_poll(queue);
}
ALONE(timestamps_are_stable_and_ordered)

static void parent_domains(void) {
    struct ibv_pd *inner = ibv_alloc_pd(context);
    struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0});
    CHECK(td);
    struct ibv_parent_domain_init_attr attr = {.td = td};
    REFUSED(ibv_alloc_parent_domain(context, &attr), EINVAL);
    attr.pd = inner;
    CHECK(pd = ibv_alloc_parent_domain(context, &attr));
    struct ibv_qp *qp = new_qp(cq);
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_qp(qp));
    EQUAL(ibv_dealloc_td(td), EBUSY);
    EQUAL(ibv_dealloc_pd(inner), EBUSY);
    OK(ibv_dealloc_pd(pd));
    OK(ibv_dealloc_td(td));
    OK(ibv_dealloc_pd(inner));
}
ALONE(parent_domains)
