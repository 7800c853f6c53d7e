/*
 * Explicit commit. The sender WRITEs three numbers with stock verbs. The receiver commits those
 * that are even and rejects the first that is not, and the sender's completions say which.
 *
 *     cc commit.c -o commit -lrfx -libverbs
 *     rfx run -- ./commit                 # on the receiver
 *     rfx run -- ./commit RECEIVER_IPV4   # on the sender
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <infiniband/rfxdv.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

enum {
    TCP_PORT = 18516,
    IPV4_GID = 1
};

/* What each side tells the other over TCP. Both are assumed to have the same byte order. */
struct endpoint {
    union ibv_gid gid;
    uint64_t address;
    uint32_t qp_num, rkey, psn;
};

static uint64_t number;

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))
#define OK(call) MUST((errno = (call)) == 0)

static int meet(const char *receiver) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(TCP_PORT)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (receiver) {
        MUST(inet_pton(AF_INET, receiver, &address.sin_addr) == 1);
        MUST(connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
        return fd;
    }
    MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    MUST(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 1) == 0);
    return accept(fd, NULL, NULL);
}

static void connect_qp(struct ibv_qp *qp, const struct endpoint *own, const struct endpoint *peer) {
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .ah_attr = {.is_global = 1,
                    .port_num = 1,
                    .grh = {.dgid = peer->gid, .sgid_index = IPV4_GID, .hop_limit = 64}},
        .rq_psn = peer->psn,
        .sq_psn = own->psn,
        .min_rnr_timer = 12,
        .timeout = 14,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    attr.qp_state = IBV_QPS_INIT;
    OK(ibv_modify_qp(qp, &attr,
                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    OK(ibv_modify_qp(qp, &attr,
                     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(qp, &attr,
                     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                         IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void send_numbers(struct ibv_qp *qp, uint32_t lkey, const struct endpoint *peer) {
    const uint64_t numbers[] = {2, 4, 7};
    for (int i = 0; i < 3; i++) {
        number = numbers[i];
        struct ibv_send_wr *bad;
        struct ibv_send_wr write = {
            .opcode = IBV_WR_RDMA_WRITE,
            .send_flags = IBV_SEND_SIGNALED,
            .sg_list = &(struct ibv_sge){(uintptr_t)&number, sizeof number, lkey},
            .num_sge = 1,
            .wr.rdma = {peer->address, peer->rkey},
        };
        OK(ibv_post_send(qp, &write, &bad));

        struct ibv_wc completion;
        int polled;
        while ((polled = ibv_poll_cq(qp->send_cq, 1, &completion)) == 0)
            ;
        MUST(polled == 1);
        printf("%lu: %s\n", number, ibv_wc_status_str(completion.status));
    }
}

static void judge_numbers(struct ibv_cq *cq) {
    for (;;) {
        struct rfxdv_arrival arrival;
        int polled;
        while ((polled = rfxdv_poll_arrivals(cq, 1, &arrival)) == 0)
            ;
        MUST(polled == 1);

        /* The bytes are here, and the sender is still waiting. */
        if (arrival.data != &number || arrival.length != sizeof number || number % 2) {
            printf("%lu: rejected\n", number);
            OK(rfxdv_reject(arrival.qp, arrival.seq, EDOM));
            return;
        }
        printf("%lu: committed\n", number);
        OK(rfxdv_commit(arrival.qp, arrival.seq));
    }
}

int main(int argc, char **argv) {
    const char *receiver = argc > 1 ? argv[1] : NULL;

    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0] || !rfxdv_is_supported(devices[0]))
        errx(1, "no rfx device: start this program with `rfx run`");
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    MUST(pd && cq);
    struct ibv_mr *mr =
        ibv_reg_mr(pd, &number, sizeof number, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    MUST(mr && qp);
    if (!receiver)
        OK(rfxdv_set_commit_mode(qp, RFXDV_COMMIT_EXPLICIT));

    struct endpoint peer,
        own = {.address = (uintptr_t)&number, .qp_num = qp->qp_num, .rkey = mr->rkey};
    MUST(ibv_query_gid(context, 1, IPV4_GID, &own.gid) == 0);
    /* Queue pair numbers get reused. A random PSN keeps an old connection's packets out. */
    MUST(getrandom(&own.psn, sizeof own.psn, 0) == sizeof own.psn);
    own.psn >>= 8;
    int tcp = meet(receiver);
    MUST(write(tcp, &own, sizeof own) == sizeof own);
    MUST(recv(tcp, &peer, sizeof peer, MSG_WAITALL) == sizeof peer);
    connect_qp(qp, &own, &peer);

    char signal = 0;
    if (receiver) {
        MUST(read(tcp, &signal, 1) == 1);
        send_numbers(qp, mr->lkey, &peer);
    } else {
        MUST(write(tcp, &signal, 1) == 1);
        judge_numbers(cq);
        /* Stay until the sender has its answer: a lost verdict must be repeated. */
        MUST(read(tcp, &signal, 1) == 0);
    }
    ibv_free_device_list(devices);
    return ibv_close_device(context);
}
