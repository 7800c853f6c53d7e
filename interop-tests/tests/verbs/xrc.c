/* XRC: domains, within one process and across several. */
#include "rig.h"

#include <signal.h>

static struct ibv_xrcd *open_domain(struct ibv_context *in, int fd, int flags) {
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(in, &attr);
}

static struct ibv_qp *new_target(struct ibv_xrcd *xrcd) {
    struct ibv_qp_init_attr_ex shape = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    struct ibv_qp *qp = ibv_create_qp_ex(context, &shape);
    CHECK(qp);
    return qp;
}

static struct ibv_qp *open_target(struct ibv_xrcd *xrcd, uint32_t qpn) {
    int mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    struct ibv_qp_open_attr attr = {mask, qpn, xrcd, NULL, IBV_QPT_XRC_RECV};
    return ibv_open_qp(xrcd->context, &attr);
}

static struct ibv_qp *new_sender(void) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_XRC_SEND, .send_cq = cq, .cap = {DEPTH, 0, 1, 0, 0}};
    return ibv_create_qp(pd, &shape);
}

static struct ibv_srq *new_xrc_queue(struct ibv_xrcd *xrcd, struct ibv_cq *completions) {
    struct ibv_srq_init_attr_ex shape = {
        .attr = {DEPTH, 2, 0},
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = pd,
        .xrcd = xrcd,
        .cq = completions,
    };
    return ibv_create_srq_ex(context, &shape);
}

static uint32_t number_of(struct ibv_srq *srq) {
    uint32_t number;
    OK(ibv_get_srq_num(srq, &number));
    return number;
}

static void xrc_domains(void) {
    int file = memfd_create("domain", 0);
    struct ibv_context *second = ibv_open_device(context->device);
    REFUSED(open_domain(context, file, 0), EAGAIN);
    REFUSED(open_domain(context, 999, O_CREAT), EBADF);
    struct ibv_xrcd *first = open_domain(context, file, O_CREAT | O_EXCL);
    REFUSED(open_domain(second, file, O_CREAT | O_EXCL), EINVAL);
    struct ibv_xrcd *again = open_domain(second, file, 0);
    CHECK(first && again);

    struct ibv_qp *target = new_target(first);
    uint32_t qpn = target->qp_num;
    REFUSED(open_target(open_domain(context, -1, O_CREAT), qpn), EINVAL);
    struct ibv_qp *opened = open_target(again, qpn);
    CHECK(opened);
    OK(move_to(target, IBV_QPS_INIT, INIT_MASK));
    EQUAL(ibv_close_xrcd(first), EBUSY);
    OK(ibv_destroy_qp(target));
    OK(ibv_close_xrcd(first));
    EQUAL(state_of(opened), IBV_QPS_INIT);
    OK(ibv_destroy_qp(opened));
    REFUSED(open_target(again, qpn), EINVAL);
    OK(ibv_close_xrcd(again));
    REFUSED(open_domain(context, file, 0), EAGAIN);
}
ALONE(xrc_domains)

static void xrc_domains_of_two_devices(void) {
    int file = memfd_create("domain", 0);
    struct ibv_context *other = ibv_open_device(ibv_get_device_list(NULL)[1]);
    CHECK(other && other->device != context->device);
    CHECK(open_domain(context, file, O_CREAT | O_EXCL));
    REFUSED(open_domain(other, file, 0), EAGAIN);
    CHECK(open_domain(other, file, O_CREAT | O_EXCL));
}
ALONE(xrc_domains_of_two_devices)

static void xrc_between_hosts_requester(void) {
    struct ibv_qp *qp = connect_qp(new_sender());
    uint32_t numbers[3];
    exchange(&(uint32_t[3]){0}, numbers, sizeof numbers);
    for (int i = 0; i < 3; i++) {
        struct ibv_sge element = piece(0, 3000);
        struct ibv_send_wr wr = request(i, IBV_WR_SEND, &element);
        wr.qp_type.xrc.remote_srqn = numbers[i];
        fill(buffer, 3000, i);
        OK(post(qp, wr));
        COMPLETES(cq, i, i < 2 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    }
}

/* The third queue is in another domain, and so out of the sender's reach. */
static void xrc_between_hosts_responder(void) {
    struct ibv_xrcd *xrcd = open_domain(context, -1, O_CREAT);
    struct ibv_qp *target = connect_qp(new_target(xrcd));
    struct ibv_qp *opened = open_target(xrcd, target->qp_num);
    struct ibv_cq *queues[3];
    uint32_t numbers[3];
    for (int i = 0; i < 3; i++) {
        queues[i] = ibv_create_cq(context, 1, NULL, NULL, 0);
        struct ibv_srq *srq =
            new_xrc_queue(i < 2 ? xrcd : open_domain(context, -1, O_CREAT), queues[i]);
        numbers[i] = number_of(srq);
        OK(post_to_srq(srq, i, piece((size_t)i * 4096, 4096)));
        EQUAL(ibv_destroy_cq(queues[i]), EBUSY);
    }
    exchange(numbers, &(uint32_t[3]){0}, sizeof numbers);
    for (size_t i = 0; i < 2; i++) {
        EQUAL(COMPLETES(queues[i], i, IBV_WC_SUCCESS).qp_num, target->qp_num);
        CHECK(filled(buffer + i * 4096, 3000, i));
    }
    expect_event(IBV_EVENT_QP_ACCESS_ERR, target);
    expect_event(IBV_EVENT_QP_ACCESS_ERR, opened);
    CHECK(stays_empty(queues[2]));
}
PAIRED(xrc_between_hosts)

/* In the scenarios below, both sides are processes of one host, and share a domain by this file.
 * The requester has the sender and the target, and the responder has the queue. */
static int shared_file(void) {
    return open("/proc/self/exe", O_RDONLY);
}

static uint32_t trade_number(uint32_t ours) {
    uint32_t theirs;
    exchange(&ours, &theirs, sizeof ours);
    return theirs;
}

static union ibv_gid own_gid(void) {
    union ibv_gid gid;
    OK(ibv_query_gid(context, 1, 1, &gid));
    return gid;
}

static struct ibv_qp *sender_to(struct ibv_qp *target) {
    struct ibv_qp *sender = new_sender();
    connect_to(target, own_gid(), sender->qp_num);
    connect_to(sender, own_gid(), target->qp_num);
    return sender;
}

static void post_for(struct ibv_qp *sender, uint32_t srq, struct ibv_send_wr wr) {
    wr.qp_type.xrc.remote_srqn = srq;
    OK(post(sender, wr));
}

static void run_for(struct ibv_qp *sender, uint32_t srq, enum ibv_wr_opcode opcode,
                    struct ibv_sge element, enum ibv_wc_status outcome) {
    struct ibv_send_wr wr = request(opcode, opcode, &element);
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic.compare_add = 5;
    post_for(sender, srq, wr);
    COMPLETES(cq, opcode, outcome);
}

enum {
    LONG = 100001,
    INBOX = BUFFER / 2,
};

static void xrc_across_processes_requester(void) {
    struct ibv_xrcd *xrcd = open_domain(context, shared_file(), O_CREAT | O_EXCL);
    meet();
    struct ibv_qp *target = new_target(xrcd), *sender = sender_to(target);
    struct ibv_cq *own_cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0);
    struct ibv_srq *own = new_xrc_queue(xrcd, own_cq);
    uint32_t srq = trade_number(target->qp_num);

    /* One connection serves both processes in order, and waits for a receive. */
    struct ibv_sge all = piece(0, LONG), few = piece(0, 10);
    fill(buffer, LONG, 1);
    OK(post_to_srq(own, 9, piece(INBOX, 10)));
    post_for(sender, srq, request(1, IBV_WR_SEND_WITH_IMM, &all));
    post_for(sender, number_of(own), request(2, IBV_WR_SEND, &few));
    CHECK(stays_empty(cq) && stays_empty(own_cq));
    meet();
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    COMPLETES(own_cq, 9, IBV_WC_SUCCESS);
    CHECK(filled(buffer + INBOX, 10, 1));

    fill(buffer, LONG, 2);
    run_for(sender, srq, IBV_WR_RDMA_WRITE_WITH_IMM, all, IBV_WC_SUCCESS);
    meet();
    /* The first two are in flight together. */
    struct ibv_sge copy = piece(INBOX, LONG), again = piece(INBOX + LONG, LONG);
    post_for(sender, srq, request(3, IBV_WR_RDMA_READ, &copy));
    post_for(sender, srq, request(4, IBV_WR_RDMA_READ, &again));
    COMPLETES(cq, 3, IBV_WC_SUCCESS);
    COMPLETES(cq, 4, IBV_WC_SUCCESS);
    CHECK(filled(buffer + INBOX, LONG, 2) && filled(buffer + INBOX + LONG, LONG, 2));
    const uint64_t *words = (uint64_t *)buffer;
    for (uint64_t added = 0; added < 15; added += 5) {
        run_for(sender, srq, IBV_WR_ATOMIC_FETCH_AND_ADD, piece(8, 8), IBV_WC_SUCCESS);
        EQUAL(words[1], words[0] + added);
    }

    /* Each failure takes a connection. */
    run_for(sender, srq, IBV_WR_SEND, few, IBV_WC_REM_INV_REQ_ERR);
    run_for(sender_to(new_target(xrcd)), srq ^ 1, IBV_WR_RDMA_WRITE, piece(0, 0),
            IBV_WC_REM_ACCESS_ERR);
    run_for(sender_to(new_target(open_domain(context, -1, O_CREAT))), srq, IBV_WR_SEND, few,
            IBV_WC_REM_ACCESS_ERR);
    remote = (struct remote){(uintptr_t)buffer, mr->rkey};
    run_for(sender_to(new_target(xrcd)), srq, IBV_WR_RDMA_WRITE, few, IBV_WC_REM_ACCESS_ERR);
    run_for(sender_to(new_target(xrcd)), srq, IBV_WR_RDMA_READ, few, IBV_WC_REM_ACCESS_ERR);
}

static void xrc_across_processes_responder(void) {
    int file = shared_file();
    meet();
    REFUSED(open_domain(context, file, O_CREAT | O_EXCL), EINVAL);
    struct ibv_srq *srq = new_xrc_queue(open_domain(context, file, 0), cq);
    uint32_t target = trade_number(number_of(srq));
    meet();
    struct ibv_sge halves[] = {piece(INBOX, 1500), piece(INBOX + 1500, LONG)};
    struct ibv_recv_wr *bad, wr = {.wr_id = 1, .sg_list = halves, .num_sge = 2};
    OK(ibv_post_srq_recv(srq, &wr, &bad));
    OK(post_to_srq(srq, 2, piece(0, 0)));
    OK(post_to_srq(srq, 3, piece(INBOX, 9)));

    struct ibv_wc wc = COMPLETES(cq, 1, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == LONG && wc.qp_num == target);
    CHECK(wc.imm_data == htobe32(0x01020304) && filled(buffer + INBOX, LONG, 1));
    EQUAL(COMPLETES(cq, 2, IBV_WC_SUCCESS).opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK(filled(buffer, LONG, 2));
    meet();
    COMPLETES(cq, 3, IBV_WC_LOC_LEN_ERR);
}
PAIRED(xrc_across_processes)

static void xrc_queue_stops_and_leaves_requester(void) {
    struct ibv_xrcd *xrcd = open_domain(context, shared_file(), O_CREAT);
    struct ibv_qp *sender = sender_to(new_target(xrcd));
    pid_t other = (pid_t)trade_number(0);
    uint32_t srq = trade_number(0);
    OK(kill(other, SIGSTOP));
    OK(waitid(P_PID, other, &(siginfo_t){0}, WSTOPPED));
    struct ibv_sge element = piece(0, 3000);
    fill(buffer, 3000, 1);
    post_for(sender, srq, request(1, IBV_WR_SEND, &element));
    /* Longer than both the hold limit and all of the sender's retries. */
    sleep(3);
    CHECK(stays_empty(cq));
    OK(kill(other, SIGCONT));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    OK(waitid(P_PID, other, &(siginfo_t){0}, WEXITED | WNOWAIT));
    run_for(sender, srq, IBV_WR_SEND, element, IBV_WC_REM_ACCESS_ERR);
}

static void xrc_queue_stops_and_leaves_responder(void) {
    struct ibv_srq *srq = new_xrc_queue(open_domain(context, shared_file(), O_CREAT), cq);
    OK(post_to_srq(srq, 1, piece(0, 3000)));
    OK(post_to_srq(srq, 2, piece(0, 3000)));
    trade_number(getpid());
    trade_number(number_of(srq));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    _exit(!filled(buffer, 3000, 1));
}
PAIRED(xrc_queue_stops_and_leaves)

static void xrc_target_of_another_process_requester(void) {
    struct ibv_xrcd *xrcd = open_domain(context, shared_file(), O_CREAT);
    uint32_t qpn = trade_number(0);
    REFUSED(open_target(xrcd, qpn ^ 1), EINVAL);
    struct ibv_qp *target = open_target(xrcd, qpn);
    CHECK(target && target->qp_num == qpn);
    meet();
    meet();

    /* Our handle alone keeps it alive, and its packets go round by its own process. */
    struct ibv_qp *sender = sender_to(target);
    struct ibv_qp_attr now;
    OK(ibv_query_qp(target, &now, IBV_QP_STATE | IBV_QP_DEST_QPN, &(struct ibv_qp_init_attr){0}));
    CHECK(now.qp_state == IBV_QPS_RTS && now.dest_qp_num == sender->qp_num);
    EQUAL(ibv_modify_qp(target, &now, IBV_QP_ALT_PATH), EOPNOTSUPP);
    struct ibv_cq *own_cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    struct ibv_srq *srq = new_xrc_queue(xrcd, own_cq);
    OK(post_to_srq(srq, 1, piece(INBOX, 3000)));
    fill(buffer, 3000, 1);
    run_for(sender, number_of(srq), IBV_WR_SEND, piece(0, 3000), IBV_WC_SUCCESS);
    EQUAL(COMPLETES(own_cq, 1, IBV_WC_SUCCESS).qp_num, qpn);
    CHECK(filled(buffer + INBOX, 3000, 1));
    run_for(sender, number_of(srq) ^ 1, IBV_WR_SEND, piece(0, 1), IBV_WC_REM_ACCESS_ERR);
    expect_event(IBV_EVENT_QP_ACCESS_ERR, target);
    OK(move_to(target, IBV_QPS_RESET, IBV_QP_STATE));

    meet();
    expect_event(IBV_EVENT_QP_FATAL, target);
    EQUAL(state_of(target), IBV_QPS_ERR);
    EQUAL(move_to(target, IBV_QPS_INIT, INIT_MASK), EIO);
    OK(ibv_destroy_qp(target));
}

static void xrc_target_of_another_process_responder(void) {
    struct ibv_xrcd *xrcd = open_domain(context, shared_file(), O_CREAT);
    struct ibv_qp *target = new_target(xrcd);
    trade_number(target->qp_num);
    meet();
    OK(ibv_destroy_qp(target));
    meet();
    meet();
    OK(ibv_close_xrcd(xrcd));
}
PAIRED(xrc_target_of_another_process)
