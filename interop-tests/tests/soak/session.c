/* What both ends of a session do: make everything anew, connect, wait, and destroy it all. */
#include "soak.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <time.h>

enum {
    HANG_SECONDS = 30
};
enum {
    ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
             IBV_ACCESS_REMOTE_ATOMIC,
};

struct card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t rkey, qpn, psn;
    enum ibv_mtu mtu;
};

bool exchange(struct session *s, const void *ours, void *theirs, size_t length) {
    return TEMP_FAILURE_RETRY(send(s->control, ours, length, MSG_NOSIGNAL)) == (ssize_t)length &&
           TEMP_FAILURE_RETRY(recv(s->control, theirs, length, 0)) == (ssize_t)length;
}

bool peer_is_gone(const struct session *s) {
    return TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = s->control}, 1, 0)) == 1;
}

void open_session(struct session *s, uint8_t *memory) {
    MUST(s, s->pd = ibv_alloc_pd(context));
    MUST(s, s->mr = ibv_reg_mr(s->pd, memory, ARENA, ACCESS));
    MUST(s, s->channel = ibv_create_comp_channel(context));
    MUST(s, s->cq = ibv_create_cq(context, DEPTH, NULL, s->channel, 0));
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = s->cq,
        .recv_cq = s->cq,
        .cap = {DEPTH, DEPTH, 2, 1, 64},
        .sq_sig_all = 1,
    };
    MUST(s, s->qp = ibv_create_qp(s->pd, &shape));
    s->spins = below(&s->random, 2) ? 50 : 0;
}

static int move_to(struct session *s, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask) {
    attr->qp_state = state;
    return errno = ibv_modify_qp(s->qp, attr, IBV_QP_STATE | mask);
}

bool connect_session(struct session *s) {
    struct ibv_port_attr port;
    MUST(s, ibv_query_port(context, 1, &port) == 0);
    /* Many sessions cross the wrap of the PSNs. */
    uint32_t psn = 0xffffff - below(&s->random, 2000);
    struct card theirs,
        ours = {{{0}}, (uintptr_t)s->mr->addr, s->mr->rkey, s->qp->qp_num, psn, port.active_mtu};
    MUST(s, ibv_query_gid(context, 1, s->plan->gid_index, &ours.gid) == 0);
    if (!exchange(s, &ours, &theirs, sizeof ours))
        return false;
    s->remote = theirs.address;
    s->rkey = theirs.rkey;

    struct ibv_global_route route = {.dgid = theirs.gid, .sgid_index = s->plan->gid_index};
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = ACCESS,
        .path_mtu = ours.mtu < theirs.mtu ? ours.mtu : theirs.mtu,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = route},
        .dest_qp_num = theirs.qpn,
        .sq_psn = psn,
        .rq_psn = theirs.psn,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        .timeout = s->plan->timeout,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int sending = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                  IBV_QP_MAX_QP_RD_ATOMIC;
    MUST(s, move_to(s, &attr, IBV_QPS_INIT, init) == 0);
    MUST(s, move_to(s, &attr, IBV_QPS_RTR, receiving) == 0);
    MUST(s, move_to(s, &attr, IBV_QPS_RTS, sending) == 0);
    return exchange(s, "", &(char){0}, 1);
}

void close_session(struct session *s) {
    MUST(s, (errno = ibv_destroy_qp(s->qp)) == 0);
    MUST(s, (errno = ibv_destroy_cq(s->cq)) == 0);
    MUST(s, (errno = ibv_destroy_comp_channel(s->channel)) == 0);
    MUST(s, (errno = ibv_dereg_mr(s->mr)) == 0);
    MUST(s, (errno = ibv_dealloc_pd(s->pd)) == 0);
}

void await(struct session *s, int step, bool or_hang_up) {
    if (s->waits++ < s->spins) {
        sched_yield();
        return;
    }
    /* The caller polls once more between arming and sleeping. */
    if (s->waits == s->spins + 1) {
        MUST(s, (errno = ibv_req_notify_cq(s->cq, 0)) == 0);
        return;
    }
    s->waits = 0;
    struct pollfd watched[] = {{.fd = s->channel->fd, .events = POLLIN}, {.fd = s->control}};
    for (time_t start = time(NULL); poll(watched, 1 + or_hang_up, 1000) <= 0;)
        /* The responder waits longer, since the requester can say more. */
        if (time(NULL) - start > (time_t)HANG_SECONDS * (1 + or_hang_up))
            fail(s, step, "hang; peer gone", peer_is_gone(s));
    if (watched[0].revents) {
        struct ibv_cq *cq;
        MUST(s, ibv_get_cq_event(s->channel, &cq, &(void *){NULL}) == 0);
        ibv_ack_cq_events(cq, 1);
    }
}
