/* The held ACK, through rfxdv.h. The requesters use stock verbs only. */
#include "rig.h"

static struct ibv_qp *qp_in_mode(enum rfxdv_commit_mode mode) {
    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_commit_mode(qp, mode));
    return qp;
}

static struct rfxdv_commit_attr commit_attr(struct ibv_qp *qp) {
    struct rfxdv_commit_attr attr;
    OK(rfxdv_query_commit(qp, &attr));
    return attr;
}

static void await_undecided(struct ibv_qp *qp, uint32_t count) {
    while (commit_attr(qp).undecided < count)
        usleep(1000);
}

static void commit_settings(void) {
    struct ibv_qp *qp = new_qp(cq);
    struct rfxdv_commit_attr attr = commit_attr(qp);
    CHECK(attr.mode == RFXDV_COMMIT_OFF && attr.hold_limit_ms == 30000 && attr.undecided == 0);
    CHECK(
        !(attr.comp_mask & (RFXDV_COMMIT_ATTR_PEER_RETRY_CNT | RFXDV_COMMIT_ATTR_PEER_RNR_RETRY)));

    const uint64_t writable = RFXDV_COMMIT_ATTR_PEER_WAIT - 1;
    const struct rfxdv_commit_attr wanted = {
        writable, RFXDV_COMMIT_POLLED, 500, 2000, 8, 3, 7, 0, 0, 0, {0}};
    OK(rfxdv_modify_commit(qp, &wanted));

#define REFUSES(change, error)                                                                     \
    (attr = wanted, attr.hold_limit_ms++, attr.change, EQUAL(rfxdv_modify_commit(qp, &attr), error))

    REFUSES(mode = 3, EINVAL);
    REFUSES(window = 0, EINVAL);
    REFUSES(window = -1, EINVAL);
    REFUSES(hold_limit_ms = 0, EINVAL);
    REFUSES(peer_retry_cnt = 8, EINVAL);
    REFUSES(peer_rnr_retry = 263, EINVAL);
    REFUSES(comp_mask |= RFXDV_COMMIT_ATTR_UNDECIDED, EINVAL);
    REFUSES(comp_mask |= 1ull << 40, EOPNOTSUPP);

    attr = commit_attr(qp);
    EQUAL(attr.comp_mask & writable, writable);
    OK(memcmp(&attr.mode, &wanted.mode, 6 * sizeof(uint32_t)));
    EQUAL(rfxdv_commit(qp, 0), EINVAL);
}
ALONE(commit_settings)

static void polled_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    OK(post_simple(qp, 2, IBV_WR_SEND, 3000));
    OK(post_simple(qp, 3, IBV_WR_SEND, 8));
    for (int id = 2; id <= 3; id++) {
        meet();
        CHECK(stays_empty(cq));
        meet();
        COMPLETES(cq, id, IBV_WC_SUCCESS);
    }
}

static void polled_responder(void) {
    struct ibv_qp *qp = connect_qp(qp_in_mode(RFXDV_COMMIT_POLLED));
    OK(post_receive(qp, 2, piece(0, 4096)));
    OK(post_receive(qp, 3, piece(0, 4096)));
    await_undecided(qp, 2);
    for (int id = 2; id <= 3; id++) {
        meet();
        meet();
        COMPLETES(cq, id, IBV_WC_SUCCESS);
    }
}
PAIRED(polled)

static void explicit_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    fill(buffer, 3000, 1);
    meet();
    /* Each message has a page of its own, or it would wait for the verdict on the one before. */
    for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_READ; opcode++) {
        OK(post_simple(qp, opcode, opcode, 3000));
        remote.address += 4096;
    }
    meet();
    CHECK(stays_empty(cq));
    meet();
    COMPLETES(cq, IBV_WR_RDMA_WRITE, IBV_WC_SUCCESS);
    COMPLETES(cq, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_SUCCESS);
    CHECK(stays_empty(cq));
    meet();
    COMPLETES(cq, IBV_WR_SEND, IBV_WC_REM_OP_ERR);
    COMPLETES(cq, IBV_WR_SEND_WITH_IMM, IBV_WC_WR_FLUSH_ERR);
    COMPLETES(cq, IBV_WR_RDMA_READ, IBV_WC_WR_FLUSH_ERR);
}

static void explicit_responder(void) {
    struct ibv_qp *qp = connect_qp(qp_in_mode(RFXDV_COMMIT_EXPLICIT));
    for (int id = 1; id <= 3; id++)
        OK(post_receive(qp, id, piece((size_t)id * 4096, 4096)));
    OK(ibv_req_notify_cq(cq, 0));
    meet();
    OK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}));
    ibv_ack_cq_events(cq, 1);

    uint64_t first = 0;
    for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode < IBV_WR_RDMA_READ; opcode++) {
        struct rfxdv_arrival arrival = next_arrival();
        first = opcode == IBV_WR_RDMA_WRITE ? arrival.seq : first;
        CHECK(arrival.qp == qp && arrival.seq == first + opcode && arrival.length == 3000);
        EQUAL(arrival.opcode, opcode);
        EQUAL(arrival.wr_id, opcode);
        EQUAL(be32toh(arrival.imm_data), opcode % 2 ? 0x01020304 : 0);
        uint8_t *page = buffer + (size_t)opcode * 4096;
        CHECK(arrival.data == (opcode < IBV_WR_SEND ? page : NULL) && filled(page, 3000, 1));
    }
    EQUAL(commit_attr(qp).undecided, 4);
    EQUAL(rfxdv_set_commit_mode(qp, RFXDV_COMMIT_OFF), EBUSY);
    EQUAL(rfxdv_commit(qp, first + 4), EINVAL);
    EQUAL(rfxdv_reject(qp, first + 4, 0), EINVAL);
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    meet();
    meet();
    OK(rfxdv_commit(qp, first + 1));
    meet();
    OK(rfxdv_reject(qp, first + 2, 42));
    EQUAL(rfxdv_commit(qp, first + 3), ECANCELED);
    COMPLETES(cq, 3, IBV_WC_WR_FLUSH_ERR);
    EQUAL(state_of(qp), IBV_QPS_ERR);
}
PAIRED(explicit)

static void verdicts_in_any_order_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    for (int id = 1; id <= 4; id++, remote.address += 8)
        OK(post_simple(qp, id, IBV_WR_RDMA_WRITE, 8));
    meet();
    CHECK(stays_empty(cq));
    meet();
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    EQUAL(COMPLETES(cq, 3, IBV_WC_REM_OP_ERR).vendor_err, 0);
    COMPLETES(cq, 4, IBV_WC_WR_FLUSH_ERR);
    meet();
}

static void verdicts_in_any_order_responder(void) {
    struct ibv_qp *qp = connect_qp(qp_in_mode(RFXDV_COMMIT_EXPLICIT));
    uint64_t seqs[4];
    for (int i = 0; i < 4; i++)
        seqs[i] = next_arrival().seq;
    EQUAL(rfxdv_reject(qp, seqs[2], (uint32_t)-EINVAL), EINVAL);
    OK(rfxdv_commit_one(qp, seqs[1]));
    meet();
    meet();
    EQUAL(rfxdv_commit(qp, seqs[3]), ECANCELED);
    meet();
}
PAIRED(verdicts_in_any_order)

static void write_succeeds(void) {
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
}

static void commit_and_vanish(void) {
    struct ibv_qp *qp = connect_qp(qp_in_mode(RFXDV_COMMIT_EXPLICIT));
    _exit(rfxdv_commit(qp, next_arrival().seq));
}
SCENARIO(commit_then_exit_at_once, write_succeeds, commit_and_vanish)

static void send_succeeds(void) {
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_SEND, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
}

static void poll_and_exit(void) {
    OK(post_receive(connect_qp(qp_in_mode(RFXDV_COMMIT_POLLED)), 1, piece(0, 8)));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    exit(0);
}
SCENARIO(poll_then_exit, send_succeeds, poll_and_exit)

static void dying_commits_nothing_requester(void) {
    settings.timeout = 14;
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_RDMA_WRITE, 8));
    CHECK(next_completion(cq).status != IBV_WC_SUCCESS);
}

static void dying_commits_nothing_responder(void) {
    connect_qp(qp_in_mode(RFXDV_COMMIT_EXPLICIT));
    next_arrival();
    exit(0);
}
PAIRED(dying_commits_nothing)

static void hold_expires_requester(void) {
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_SEND, 8));
    COMPLETES(cq, 1, IBV_WC_REM_OP_ERR);
    meet();
    OK(post_simple(connect_qp(new_qp(cq)), 2, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 2, IBV_WC_REM_INV_REQ_ERR);
    meet();
}

static struct ibv_qp *impatient_qp(enum rfxdv_commit_mode mode, uint32_t limit_ms) {
    struct ibv_qp *qp = qp_in_mode(mode);
    struct rfxdv_commit_attr attr = {.comp_mask = RFXDV_COMMIT_ATTR_HOLD_LIMIT,
                                     .hold_limit_ms = limit_ms};
    OK(rfxdv_modify_commit(qp, &attr));
    return connect_qp(qp);
}

static void hold_expires_responder(void) {
    OK(post_receive(impatient_qp(RFXDV_COMMIT_POLLED, 50), 1, piece(0, 8)));
    meet();
    COMPLETES(cq, 1, IBV_WC_WR_FLUSH_ERR);

    struct ibv_qp *qp = impatient_qp(RFXDV_COMMIT_EXPLICIT, 1000);
    uint64_t seen = next_arrival().seq;
    meet();
    EQUAL(rfxdv_commit(qp, seen), ECANCELED);
}
PAIRED(hold_expires)

static void await_own_send(void) {
    struct ibv_cq *sends = ibv_create_cq(context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = sends, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    struct rfxdv_commit_attr attr = {
        .comp_mask = RFXDV_COMMIT_ATTR_MODE | RFXDV_COMMIT_ATTR_HOLD_LIMIT,
        .mode = RFXDV_COMMIT_POLLED,
        .hold_limit_ms = 1000,
    };
    OK(rfxdv_modify_commit(qp, &attr));
    OK(post_receive(connect_qp(qp), 1, piece(8, 8)));
    OK(post_simple(qp, 2, IBV_WR_SEND, 8));
    CHECK(next_completion(sends).status != IBV_WC_SUCCESS);
}
SCENARIO(each_awaits_its_own_send, await_own_send, await_own_send)

static void named_counters(void) {
    send_succeeds();
    struct rfxdv_counter counters[256] = {0};
    int count = rfxdv_read_counters(context, 0, NULL);
    CHECK(count > 1 && count < 256);
    EQUAL(rfxdv_read_counters(context, 1, counters), count);
    CHECK(counters[0].name[0] && !counters[1].name[0]);
    EQUAL(rfxdv_read_counters(context, 256, counters), count);
    uint64_t sent = 0;
    for (int i = 0; i < count; i++)
        sent += strcmp(counters[i].name, "xdp_tx_frames") == 0 ? counters[i].value : 0;
    CHECK(sent >= 1);
}
SCENARIO(named_counters, named_counters, poll_and_exit)
