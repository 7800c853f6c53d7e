/* A client that connects, and then goes away as it is told to.
 * Usage: absentee ADDRESS CONNECTIONS, and then one word on each line of its input. */
#include "../cm/rig.h"

enum {
    LEN = 1 << 20,
    /* 67 ms, so that the peer's retries last for about half a second. */
    ACK_TIMEOUT = 14,
    MOST = 4096
};

static char memory[LEN];
static struct rdma_cm_id *ids[MOST];

/* Each request tells the peer of `memory`. */
static struct ibv_cq *connect_all(int count) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct ibv_cq *cq = NULL;
    struct ibv_mr *mr = NULL;
    uint8_t timeout = ACK_TIMEOUT;
    for (int i = 0; i < count; i++) {
        struct rdma_cm_id *id = ids[i] = routed(channel, RDMA_PS_TCP);
        cq = cq ? cq : ibv_create_cq(id->verbs, MOST, NULL, NULL, 0);
        struct ibv_qp_init_attr attr = {
            .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
        CHECK(!rdma_create_qp(id, NULL, &attr));
        int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        mr = mr ? mr : ibv_reg_mr(id->pd, memory, LEN, access);
        CHECK(mr && !rdma_post_recv(id, NULL, memory, 8, mr));
        CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
        uint64_t place[] = {(uintptr_t)memory, mr->rkey};
        struct rdma_conn_param param = {place, sizeof place,     1,
                                        1,     .retry_count = 7, .rnr_retry_count = 7};
        CHECK(!rdma_connect(id, &param));
        expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    }
    return cq;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    host = argv[1];
    int count = (int)strtol(argv[2], NULL, 10);
    CHECK(count > 0 && count <= MOST);
    struct ibv_cq *cq = connect_all(count);
    for (char word[16]; puts("ready") > 0 && !fflush(stdout) && fgets(word, sizeof word, stdin);) {
        if (!strcmp(word, "exit\n"))
            return 0;
        if (!strcmp(word, "_exit\n"))
            _exit(0);
        if (!strcmp(word, "destroy\n")) {
            for (int i = 0; i < count; i++)
                rdma_destroy_ep(ids[i]);
            return 0;
        }
        if (!strcmp(word, "fail\n")) {
            struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RESET};
            CHECK(!ibv_modify_qp(ids[0]->qp, &attr, IBV_QP_STATE));
        } else {
            struct ibv_wc done = {0};
            CHECK(!strcmp(word, "receive\n"));
            while (!ibv_poll_cq(cq, 1, &done))
                usleep(1000);
            CHECK(done.status == IBV_WC_SUCCESS);
        }
    }
    return 1;
}
