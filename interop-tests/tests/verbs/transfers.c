/* Work requests between two hosts: those that succeed, and every way in which they fail. */
#include "rig.h"

static const uint32_t lengths[] = {0, 1, 1023, 1024, 1025, 5000};
enum {
    LENGTHS = sizeof lengths / sizeof *lengths
};

static void every_operation_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    for (int i = 0; i < LENGTHS; i++) {
        for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode < IBV_WR_RDMA_READ; opcode++) {
            fill(buffer, lengths[i], i + opcode);
            meet();
            OK(post_simple(qp, 1, opcode, lengths[i]));
            struct ibv_wc wc = COMPLETES(cq, 1, IBV_WC_SUCCESS);
            EQUAL(wc.opcode, opcode < IBV_WR_SEND ? IBV_WC_RDMA_WRITE : IBV_WC_SEND);
            EQUAL(wc.qp_num, qp->qp_num);
            meet();
        }
        memset(buffer, 0, BUFFER);
        OK(post_simple(qp, 2, IBV_WR_RDMA_READ, lengths[i]));
        struct ibv_wc wc = COMPLETES(cq, 2, IBV_WC_SUCCESS);
        CHECK(wc.opcode == IBV_WC_RDMA_READ && wc.byte_len == lengths[i]);
        CHECK(filled(buffer, lengths[i], i + IBV_WR_SEND_WITH_IMM));
    }

    const struct {
        enum ibv_wr_opcode opcode;
        uint64_t compare_add, swap, before;
    } atomics[] = {
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0, 0},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 4, 8, 5},
        {IBV_WR_ATOMIC_CMP_AND_SWP, 5, 9, 5},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 0, 9},
    };
    for (int i = 0; i < 4; i++) {
        struct ibv_sge element = piece(0, 8);
        struct ibv_send_wr wr = request(3, atomics[i].opcode, &element);
        wr.wr.atomic.remote_addr += BUFFER - 8;
        wr.wr.atomic.compare_add = atomics[i].compare_add;
        wr.wr.atomic.swap = atomics[i].swap;
        OK(post(qp, wr));
        EQUAL(COMPLETES(cq, 3, IBV_WC_SUCCESS).opcode,
              wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
        EQUAL(*(uint64_t *)buffer, atomics[i].before);
    }
}

static void every_operation_responder(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    for (int i = 0; i < LENGTHS; i++) {
        for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE; opcode < IBV_WR_RDMA_READ; opcode++) {
            if (opcode != IBV_WR_RDMA_WRITE)
                OK(post_receive(qp, 7, piece(0, 8192)));
            meet();
            meet();
            CHECK(filled(buffer, lengths[i], i + opcode) && zeroed(buffer + lengths[i], 64));
            if (opcode == IBV_WR_RDMA_WRITE)
                continue;
            struct ibv_wc wc = COMPLETES(cq, 7, IBV_WC_SUCCESS);
            EQUAL(wc.opcode, opcode < IBV_WR_SEND ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
            EQUAL(wc.byte_len, lengths[i]);
            EQUAL(wc.wc_flags, opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM);
            CHECK(opcode == IBV_WR_SEND || be32toh(wc.imm_data) == 0x01020304);
        }
    }
}
PAIRED(every_operation)

static void every_operation_over_ipv6_requester(void) {
    settings.ah_attr.grh.sgid_index = 2;
    every_operation_requester();
}

static void every_operation_over_ipv6_responder(void) {
    settings.ah_attr.grh.sgid_index = 2;
    every_operation_responder();
}
PAIRED(every_operation_over_ipv6)

static void lists_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    fill(buffer + 5000, 1500, 1);
    fill(buffer, 700, 1501);
    uint8_t unregistered[48];
    fill(unregistered, sizeof unregistered, 2);
    struct ibv_sge gathered[] = {piece(5000, 1500), piece(9000, 0), piece(0, 700)};
    struct ibv_sge halves[] = {{(uintptr_t)unregistered, 8, 0},
                               {(uintptr_t)unregistered + 8, 40, 0}};

    struct ibv_send_wr *bad,
        list[] = {request(1, IBV_WR_SEND, gathered), request(2, IBV_WR_SEND, halves),
                  request(3, IBV_WR_TSO, gathered)};
    list[0].num_sge = 3, list[0].send_flags = 0, list[0].next = &list[1];
    list[1].num_sge = 2, list[1].send_flags |= IBV_SEND_INLINE | IBV_SEND_FENCE;
    list[1].next = &list[2];
    EQUAL(ibv_post_send(qp, list, &bad), EOPNOTSUPP);
    CHECK(bad == &list[2]);
    memset(unregistered, 0, sizeof unregistered);
    meet();
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    CHECK(stays_empty(cq));
}

static void lists_responder(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    meet();
    struct ibv_sge scattered[] = {piece(8000, 100), piece(0, 3000)}, whole = piece(4000, 64);
    struct ibv_recv_wr *bad, third = {3, NULL, &whole, -1}, second = {2, &third, &whole, 1};
    EQUAL(ibv_post_recv(qp, &(struct ibv_recv_wr){1, &second, scattered, 2}, &bad), EINVAL);
    CHECK(bad == &third);
    EQUAL(COMPLETES(cq, 1, IBV_WC_SUCCESS).byte_len, 2200);
    EQUAL(COMPLETES(cq, 2, IBV_WC_SUCCESS).byte_len, 48);
    CHECK(filled(buffer + 8000, 100, 1) && filled(buffer, 2100, 101));
    CHECK(filled(buffer + 4000, 48, 2));
}
PAIRED(lists)

static void only_connect(void) {
    connect_qp(new_qp(cq));
}

static void full_queues_and_flushes(void) {
    struct ibv_cq *receives = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = receives, .cap = {5, 5, 2, 2, 16}};
    struct ibv_qp *qp = connect_qp(ibv_create_qp(pd, &shape));

    struct ibv_sge many[256] = {piece(0, shape.cap.max_inline_data + 1)};
    struct ibv_send_wr wr = request(0, IBV_WR_SEND, many);
    wr.send_flags = IBV_SEND_INLINE;
    EQUAL(post(qp, wr), EINVAL);
    wr.send_flags = 0, wr.num_sge = (int)shape.cap.max_send_sge + 1;
    EQUAL(post(qp, wr), EINVAL);
    wr.num_sge = 256;
    EQUAL(post(qp, wr), EINVAL);
    wr.num_sge = -1;
    EQUAL(post(qp, wr), EINVAL);

    /* The peer has no receives, so these stay. */
    uint32_t sends = shape.cap.max_send_wr, recvs = shape.cap.max_recv_wr;
    for (uint32_t i = 0; i <= sends; i++)
        EQUAL(post_simple(qp, i, IBV_WR_SEND, 1), i < sends ? 0 : ENOMEM);
    for (uint32_t i = 0; i <= recvs; i++)
        EQUAL(post_receive(qp, i, piece(0, 1)), i < recvs ? 0 : ENOMEM);

    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    for (uint32_t i = 0; i < sends; i++)
        COMPLETES(cq, i, IBV_WC_WR_FLUSH_ERR);
    for (uint32_t i = 0; i < recvs; i++)
        COMPLETES(receives, i, IBV_WC_WR_FLUSH_ERR);
    OK(post_simple(qp, 99, IBV_WR_SEND, 1));
    COMPLETES(cq, 99, IBV_WC_WR_FLUSH_ERR);
}
SCENARIO(full_queues_and_flushes, full_queues_and_flushes, only_connect)

enum fault {
    WRONG_KEY,
    PAST_THE_END,
    BEFORE_THE_START,
    NO_RIGHT,
    OTHER_PD,
    DEREGISTERED,
    FAULTS
};
static const enum ibv_wr_opcode one_sided[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                               IBV_WR_ATOMIC_FETCH_AND_ADD};

static void remote_access_errors_requester(void) {
    fill(buffer, 8, 1);
    for (int i = 0; i < 3 * FAULTS; i++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        remote = trade(mr);
        OK(post_simple(qp, 1, one_sided[i % 3], 8));
        OK(post_simple(qp, 2, IBV_WR_SEND, 8));
        COMPLETES(cq, 1, IBV_WC_REM_ACCESS_ERR);
        COMPLETES(cq, 2, IBV_WC_WR_FLUSH_ERR);
        EQUAL(state_of(qp), IBV_QPS_ERR);
        CHECK(filled(buffer, 8, 1));
    }
}

static void remote_access_errors_responder(void) {
    for (int i = 0; i < 3 * FAULTS; i++) {
        enum fault fault = i / 3;
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        struct ibv_mr *region = ibv_reg_mr(fault == OTHER_PD ? ibv_alloc_pd(context) : pd,
                                           buffer + 64, 60, fault == NO_RIGHT ? 0 : ANY_ACCESS);
        struct ibv_mr told = *region;
        told.rkey ^= fault == WRONG_KEY;
        told.addr += fault == PAST_THE_END ? 56 : fault == BEFORE_THE_START ? -8 : 0;
        if (fault == DEREGISTERED)
            OK(ibv_dereg_mr(region));
        trade(&told);
        expect_event(IBV_EVENT_QP_ACCESS_ERR, qp);
        EQUAL(state_of(qp), IBV_QPS_ERR);
        CHECK(zeroed(buffer, 256));
    }
}
PAIRED(remote_access_errors)

static void local_access_errors_requester(void) {
    struct ibv_mr *read_only = ibv_reg_mr(pd, buffer, BUFFER, 0);
    struct ibv_sge bad[] = {piece(0, 8), piece(BUFFER - 4, 8), piece(0, 8)};
    bad[0].lkey ^= 1;
    bad[2].lkey = read_only->lkey;
    for (int i = 0; i < 3; i++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        OK(post(qp, request(1, i < 2 ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, &bad[i])));
        COMPLETES(cq, 1, IBV_WC_LOC_PROT_ERR);
        EQUAL(state_of(qp), IBV_QPS_ERR);
    }
    CHECK(zeroed(buffer, BUFFER));
    meet();
}

static void local_access_errors_responder(void) {
    fill(buffer, BUFFER, 1);
    for (int i = 0; i < 3; i++)
        only_connect();
    meet();
    CHECK(filled(buffer, BUFFER, 1));
}
PAIRED(local_access_errors)

static void atomic_buffers_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    EQUAL(post_simple(qp, 1, IBV_WR_ATOMIC_FETCH_AND_ADD, 7), EINVAL);
    OK(post_simple(qp, 2, IBV_WR_ATOMIC_FETCH_AND_ADD, 3000));
    EQUAL(COMPLETES(cq, 2, IBV_WC_SUCCESS).byte_len, 8);
    CHECK(filled(buffer, 8, 1) && zeroed(buffer + 8, 3000));
}

static void atomic_buffers_responder(void) {
    fill(buffer, 3000, 1);
    only_connect();
}
PAIRED(atomic_buffers)

static void bad_receives_requester(void) {
    const enum ibv_wc_status outcomes[] = {IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR};
    fill(buffer, 64, 1);
    for (int i = 0; i < 2; i++) {
        OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_SEND, 64));
        COMPLETES(cq, 1, outcomes[i]);
    }
    remote.address += 4;
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_ATOMIC_FETCH_AND_ADD, 8));
    COMPLETES(cq, 1, IBV_WC_REM_INV_REQ_ERR);
}

static void bad_receives_responder(void) {
    OK(post_receive(connect_qp(new_qp(cq)), 1, piece(0, 63)));
    COMPLETES(cq, 1, IBV_WC_LOC_LEN_ERR);
    CHECK(zeroed(buffer + 63, 64));
    OK(post_receive(connect_qp(new_qp(cq)), 2, piece(BUFFER - 8, 64)));
    COMPLETES(cq, 2, IBV_WC_LOC_PROT_ERR);

    struct ibv_qp *misaligned = connect_qp(new_qp(cq));
    while (state_of(misaligned) != IBV_QPS_ERR)
        usleep(1000);
}
PAIRED(bad_receives)

static void retries_run_out_requester(void) {
    settings.rnr_retry = 2;
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_SEND, 8));
    COMPLETES(cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);

    settings.timeout = 8;
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    meet();
    OK(post_simple(qp, 2, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 2, IBV_WC_RETRY_EXC_ERR);
}

static void retries_run_out_responder(void) {
    only_connect();
    OK(ibv_destroy_qp(connect_qp(new_qp(cq))));
    meet();
}
PAIRED(retries_run_out)

/* The peer expects an earlier PSN than we send, so it answers with a sequence NAK. */
static void out_of_sequence(void) {
    settings.sq_psn += 3;
    settings.timeout = 12;
    OK(post_simple(connect_qp(new_qp(cq)), 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_RETRY_EXC_ERR);
}
SCENARIO(out_of_sequence, out_of_sequence, only_connect)

_Thread_local int allocations;

void *malloc(size_t size) {
    allocations++;
    return aligned_alloc(_Alignof(max_align_t), size);
}

static void bounce_messages(void) {
    enum {
        ROUNDS = 1000
    };
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    /* The path is allocated when the hellos arrive, which is no message's cost. */
    CHECK(stays_empty(cq));
    meet();
    CHECK(allocations > 0);
    allocations = 0;
    for (int i = 0; i < ROUNDS; i++) {
        struct ibv_sge element = piece(0, i % 2 ? 64 : 3000);
        struct ibv_send_wr wr = request(1, IBV_WR_SEND, &element);
        wr.send_flags |= i % 2 ? IBV_SEND_INLINE : 0;
        OK(post_receive(qp, 1, piece(4096, 4096)));
        OK(post(qp, wr));
        COMPLETES(cq, 1, IBV_WC_SUCCESS);
        COMPLETES(cq, 1, IBV_WC_SUCCESS);
    }
    /* Queues grow to their working size once. */
    CHECK(allocations < ROUNDS / 50);
}
SCENARIO(no_allocation_per_message, bounce_messages, bounce_messages)

static const size_t largest = 1ul << 31;

static struct ibv_mr *largest_region(void) {
    settings.path_mtu = IBV_MTU_4096;
    uint8_t *bytes = map(largest + 1, PROT_READ | PROT_WRITE);
    struct ibv_mr *region = ibv_reg_mr(pd, bytes, largest + 1, ANY_ACCESS);
    CHECK(region);
    return region;
}

static void largest_message_requester(void) {
    struct ibv_mr *region = largest_region();
    fill(region->addr, largest, 1);
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    struct ibv_sge all = {(uintptr_t)region->addr, largest, region->lkey};
    OK(post(qp, request(1, IBV_WR_SEND, &all)));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);

    /* The architecture lets a device refuse at either moment. */
    all.length++;
    if (post(qp, request(2, IBV_WR_SEND, &all)) != EINVAL)
        COMPLETES(cq, 2, IBV_WC_LOC_LEN_ERR);
}

static void largest_message_responder(void) {
    struct ibv_mr *region = largest_region();
    struct ibv_sge all = {(uintptr_t)region->addr, largest, region->lkey};
    OK(post_receive(connect_qp(new_qp(cq)), 1, all));
    EQUAL(COMPLETES(cq, 1, IBV_WC_SUCCESS).byte_len, largest);
    CHECK(filled(region->addr, largest, 1));
}
PAIRED(largest_message)
