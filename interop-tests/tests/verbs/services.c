/* UD, multicast, shared receive queues and XRC. */
#include "rig.h"

enum {
    QKEY = 0x1234,
    GRH = 40,
};

static struct ibv_qp *datagram_qp_on(struct ibv_srq *srq) {
    struct ibv_qp_init_attr shape = {.qp_type = IBV_QPT_UD,
                                     .send_cq = cq,
                                     .recv_cq = cq,
                                     .srq = srq,
                                     .cap = {DEPTH, DEPTH, 1, 1, 0}};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    CHECK(qp);
    settings.qkey = QKEY;
    OK(move_to(qp, IBV_QPS_INIT, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    OK(move_to(qp, IBV_QPS_RTR, IBV_QP_STATE));
    OK(move_to(qp, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

static struct ibv_qp *datagram_qp(void) {
    return datagram_qp_on(NULL);
}

static struct ibv_ah *handle_for(union ibv_gid gid) {
    settings.ah_attr.grh.dgid = gid;
    struct ibv_ah *ah = ibv_create_ah(pd, &settings.ah_attr);
    CHECK(ah);
    return ah;
}

static int send_to(struct ibv_qp *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey, int length) {
    struct ibv_sge element = piece(4096, length);
    struct ibv_send_wr wr = request(1, IBV_WR_SEND_WITH_IMM, &element);
    wr.send_flags = 0;
    wr.wr.ud.ah = ah;
    wr.wr.ud.remote_qpn = qpn;
    wr.wr.ud.remote_qkey = qkey;
    fill(buffer + 4096, length, length);
    return post(qp, wr);
}

static struct ibv_wc expect_datagram(int length) {
    struct ibv_wc wc = COMPLETES(cq, 2, IBV_WC_SUCCESS);
    EQUAL(wc.byte_len, GRH + length);
    EQUAL(wc.wc_flags, IBV_WC_GRH | IBV_WC_WITH_IMM);
    CHECK(filled(buffer + GRH, length, length));
    return wc;
}

static union ibv_gid ipv4(uint8_t a, uint8_t b, uint8_t c, uint8_t d) {
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, a, b, c, d}};
}

static void datagrams_requester(void) {
    struct ibv_qp *qp = datagram_qp();
    struct ibv_ah *ah = handle_for(ipv4(192, 0, 2, 2));
    uint32_t qpn;
    OK(post_receive(qp, 2, piece(0, 2048)));
    exchange(&qp->qp_num, &qpn, sizeof qpn);
    EQUAL(send_to(qp, ah, qpn, QKEY, 1025), EINVAL);
    EQUAL(send_to(qp, NULL, qpn, QKEY, 1), EINVAL);
    EQUAL(post_simple(qp, 1, IBV_WR_RDMA_WRITE, 1), EINVAL);
    OK(send_to(qp, ah, qpn, QKEY + 1, 1024));
    OK(send_to(qp, ah, qpn, QKEY, 1023));
    EQUAL(expect_datagram(7).src_qp, qpn);
}

/* It learns the way back from the datagram alone. */
static void datagrams_responder(void) {
    struct ibv_qp *qp = datagram_qp();
    OK(post_receive(qp, 2, piece(0, 2048)));
    exchange(&qp->qp_num, &(uint32_t){0}, sizeof qp->qp_num);
    struct ibv_wc wc = expect_datagram(1023);
    struct ibv_ah *ah = ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)buffer, 1);
    CHECK(ah);
    OK(send_to(qp, ah, wc.src_qp, QKEY, 7));
    OK(ibv_destroy_ah(ah));
}
PAIRED(datagrams)

static void multicast_requester(void) {
    struct ibv_qp *qp = datagram_qp();
    struct ibv_ah *ah = handle_for(ipv4(239, 1, 2, 3));
    for (int length = 100; length <= 101; length++) {
        meet();
        OK(send_to(qp, ah, 0xffffff, QKEY, length));
    }
}

static void multicast_responder(void) {
    union ibv_gid group = ipv4(239, 1, 2, 3), host = ipv4(192, 0, 2, 1);
    struct ibv_qp *members[] = {datagram_qp(), datagram_qp()};
    EQUAL(ibv_attach_mcast(new_qp(cq), &group, 0), EINVAL);
    EQUAL(ibv_attach_mcast(members[0], &host, 0), EINVAL);
    for (int i = 0; i < 4; i++) {
        OK(ibv_attach_mcast(members[i % 2], &group, 0));
        OK(post_receive(members[i % 2], 2, piece(0, 2048)));
    }
    meet();
    uint32_t first = expect_datagram(100).qp_num;
    CHECK(expect_datagram(100).qp_num != first);

    EQUAL(ibv_destroy_qp(members[0]), EBUSY);
    OK(ibv_detach_mcast(members[0], &group, 0));
    EQUAL(ibv_detach_mcast(members[0], &group, 0), EINVAL);
    meet();
    EQUAL(expect_datagram(101).qp_num, members[1]->qp_num);
    CHECK(stays_empty(cq));
    OK(ibv_destroy_qp(members[0]));
}
PAIRED(multicast)

static void long_datagrams(void) {
    struct ibv_ah *ah = handle_for(ipv4(192, 0, 2, 1));
    struct ibv_qp *qp = datagram_qp();
    OK(post_receive(qp, 2, piece(0, GRH + 100)));
    OK(send_to(qp, ah, qp->qp_num, QKEY, 101));
    OK(send_to(qp, ah, qp->qp_num, QKEY, 100));
    expect_datagram(100);

    /* A shared receive stays in its queue, for any queue pair. */
    struct ibv_srq *srq = new_srq(pd, 1);
    struct ibv_qp *first = datagram_qp_on(srq), *second = datagram_qp_on(srq);
    OK(post_to_srq(srq, 2, piece(0, GRH + 50)));
    OK(send_to(qp, ah, first->qp_num, QKEY, 51));
    OK(send_to(qp, ah, second->qp_num, QKEY, 50));
    EQUAL(expect_datagram(50).qp_num, second->qp_num);
}
ALONE(long_datagrams)

static void srq_in_another_domain_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    fill(buffer, 3000, 1);
    OK(post_simple(qp, 1, IBV_WR_SEND, 3000));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    OK(post_simple(qp, 2, IBV_WR_RDMA_WRITE_WITH_IMM, 3000));
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    meet();
    OK(post_simple(qp, 3, IBV_WR_SEND, 8));
    COMPLETES(cq, 3, IBV_WC_REM_OP_ERR);
}

/* Receives lie in the queue's domain, and all else in the queue pair's. */
static void srq_in_another_domain_responder(void) {
    struct ibv_pd *other = ibv_alloc_pd(context);
    uint8_t *inbox = map(4096, PROT_READ | PROT_WRITE);
    uint32_t key = ibv_reg_mr(other, inbox, 4096, ANY_ACCESS)->lkey;
    struct ibv_srq *srq = new_srq(other, 3);
    OK(post_to_srq(srq, 1, (struct ibv_sge){(uintptr_t)inbox, 4096, key}));
    OK(post_to_srq(srq, 2, (struct ibv_sge){(uintptr_t)inbox, 4096, key}));
    OK(post_to_srq(srq, 3, piece(0, 8)));
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {1, 0, 1, 0, 0}};
    struct ibv_qp *qp = connect_qp(ibv_create_qp(pd, &shape));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    CHECK(filled(inbox, 3000, 1) && filled(buffer, 3000, 1));
    struct ibv_sge copy = piece(4096, 3000);
    OK(post(qp, request(4, IBV_WR_RDMA_READ, &copy)));
    COMPLETES(cq, 4, IBV_WC_SUCCESS);
    CHECK(filled(buffer + 4096, 3000, 1));
    meet();
    COMPLETES(cq, 3, IBV_WC_LOC_PROT_ERR);
}
PAIRED(srq_in_another_domain)

static int post_shared(struct ibv_srq *srq, uint64_t id) {
    return post_to_srq(srq, id, piece(id * 4096, 4096));
}

static void shared_receives_requester(void) {
    struct ibv_qp *qps[2];
    for (int i = 0; i < 2; i++)
        qps[i] = connect_qp(new_qp(cq));
    for (int i = 0; i < 2; i++) {
        meet();
        OK(post_simple(qps[i], 1, IBV_WR_SEND, 3000));
        COMPLETES(cq, 1, IBV_WC_SUCCESS);
    }
}

static void shared_receives_responder(void) {
    struct ibv_srq *srq = new_srq(pd, 2);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .srq = srq};
    struct ibv_qp *qps[2];
    for (int i = 0; i < 2; i++)
        qps[i] = connect_qp(ibv_create_qp(pd, &shape));
    EQUAL(post_receive(qps[0], 1, piece(0, 1)), EINVAL);

    OK(post_shared(srq, 0));
    OK(post_shared(srq, 1));
    EQUAL(post_shared(srq, 2), ENOMEM);
    const int both = IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT;
    EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){1, 0, 0}, both), EINVAL);
    EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){3, 0, 4}, both), EINVAL);
    EQUAL(post_shared(srq, 2), ENOMEM);
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){3, 0, 2}, both));
    OK(post_shared(srq, 2));

    for (int i = 0; i < 2; i++) {
        CHECK(!readable(context->async_fd));
        meet();
        EQUAL(COMPLETES(cq, i, IBV_WC_SUCCESS).qp_num, qps[i]->qp_num);
    }
    expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    struct ibv_srq_attr now;
    OK(ibv_query_srq(srq, &now));
    CHECK(now.max_wr == 3 && now.srq_limit == 0);

    OK(move_to(qps[0], IBV_QPS_ERR, IBV_QP_STATE));
    expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, qps[0]);
    CHECK(stays_empty(cq));
    for (int i = 0; i < 2; i++) {
        EQUAL(ibv_destroy_srq(srq), EBUSY);
        OK(ibv_destroy_qp(qps[i]));
    }
    OK(ibv_destroy_srq(srq));
}
PAIRED(shared_receives)
