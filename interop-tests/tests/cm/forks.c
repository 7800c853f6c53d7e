/* A forked child uses the context and the protection domain that it has inherited. */
#include "rig.h"

static void in_a_child(void (*work)(void)) {
    int status = 0;
    pid_t child = fork();
    if (!child) {
        work();
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static struct rdma_cm_id *first;

static void connect_afresh(void) {
    struct rdma_cm_id *server = new_id(NULL, RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(server, address(host, 0)) && !rdma_listen(server, 1));
    CHECK(server->verbs == first->verbs && server->pd == first->pd);
    CHECK(!fcntl(server->verbs->async_fd, F_SETFL, O_NONBLOCK));

    struct rdma_cm_id *active = new_id(NULL, RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(active, NULL, rdma_get_local_addr(server), PATIENCE_MS));
    expect(active->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(active, PATIENCE_MS));
    expect(active->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    carry(active, join_up(active, server));

    /* What the child makes is its own to destroy, and what it inherits is not. */
    CHECK(ibv_destroy_cq(active->send_cq) == EBUSY && !ibv_destroy_cq(first->send_cq));
    struct ibv_qp_init_attr mixed = {
        .send_cq = first->recv_cq, .recv_cq = active->recv_cq, .qp_type = IBV_QPT_RC};
    CHECK(!ibv_create_qp(active->pd, &mixed) && errno == EBADF);
}

static void connect_and_fork(void) {
    connect_afresh();
    /* libibverbs has taken the queue off its channel. */
    first->send_cq = ibv_create_cq(first->verbs, 1, NULL, NULL, 0);
    in_a_child(connect_afresh);
}

static void a_child_connects(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    first = routed(NULL, RDMA_PS_TCP);
    struct rdma_cm_id *passive = join_up(first, server);
    carry(first, passive);
    in_a_child(connect_and_fork);
    carry(first, passive);
    CHECK(!readable(first->channel, 0) && !readable(server->channel, 0));
}

static struct ibv_context *context;
static struct ibv_pd *pd, *parent_domain;

static void use_the_context(void) {
    /* libibverbs does these two without the provider. */
    union ibv_gid gid;
    CHECK(!ibv_query_gid(context, 1, 1, &gid));
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(channel != NULL);

    /* A parent domain is still the same domain as the one that it wraps. */
    char text[2][8] = {"child"};
    struct ibv_mr *mr =
        ibv_reg_mr(pd, text, sizeof text, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, channel, 0);
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(parent_domain, &shape);
    CHECK(mr && qp);
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {gid, .sgid_index = 1, .hop_limit = 1}},
    };
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));

    struct ibv_send_wr write = {
        .sg_list = &(struct ibv_sge){(uintptr_t)text[0], sizeof text[0], mr->lkey},
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)text[1], mr->rkey},
    };
    struct ibv_send_wr *bad = NULL;
    struct ibv_wc done = {0};
    void *unused = NULL;
    CHECK(!ibv_req_notify_cq(cq, 0) && !ibv_post_send(qp, &write, &bad));
    CHECK(!ibv_get_cq_event(channel, &cq, &unused) && ibv_poll_cq(cq, 1, &done) == 1);
    CHECK(done.status == IBV_WC_SUCCESS && !strcmp(text[1], "child"));
    CHECK(!ibv_close_device(context));
}

static void open_context(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && (context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
}

static void a_child_uses_the_context(void) {
    open_context();
    parent_domain =
        ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){.pd = pd});
    CHECK(parent_domain != NULL);
    in_a_child(use_the_context);
    use_the_context();
}

static char *registered;

static void read_registered(void) {
    CHECK(!strcmp(registered, "parent"));
}

static void registered_pages_reach_a_child(void) {
    CHECK(!setenv("RDMAV_FORK_SAFE", "1", 1) && !ibv_fork_init());
    open_context();
    registered = strdup("parent");
    struct ibv_mr *mr = ibv_reg_mr(pd, registered, 7, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr && !ibv_fork_init() && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
    in_a_child(read_registered);
    CHECK(!ibv_dereg_mr(mr));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_child_connects),
        CASE(a_child_uses_the_context),
        CASE(registered_pages_reach_a_child),
        {0},
    };
    return run_case(cases, argc, argv);
}
