/* Root and another user on one host. Only queue pairs that root has connected to the user's get
 * the user's frames. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) check(condition, #condition, __LINE__)

/* Each process has one queue pair of each, which receives into the slot with that number. */
enum {
    INVITED,
    UNINVITED,
    DISMISSED,
    DATAGRAMS,
    KINDS
};

enum {
    NOBODY = 65534,
    QKEY = 7
};

static char slots[KINDS][64];
static struct ibv_qp *qps[KINDS];
static uint32_t theirs[KINDS];
static struct ibv_cq *receives;
static struct ibv_mr *mr;
static struct ibv_ah_attr here = {
    .is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}};
static int peer;

static void check(int holds, const char *text, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s (errno: %s)\n", line, text, strerror(errno));
        _exit(1);
    }
}

static void meet(void) {
    CHECK(write(peer, "", 1) == 1 && read(peer, &(char){0}, 1) == 1);
}

static void join(struct ibv_qp *qp, uint32_t qpn) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RESET,
                               .port_num = 1,
                               .qkey = QKEY,
                               .path_mtu = IBV_MTU_1024,
                               .dest_qp_num = qpn,
                               .ah_attr = here};
    int reliable = qp->qp_type == IBV_QPT_RC;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_INIT;
    int mask = reliable ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | mask));
    attr.qp_state = IBV_QPS_RTR;
    mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | (reliable ? mask : 0)));
    attr.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (reliable ? mask : 0)));
}

static void set_up(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices ? ibv_open_device(*devices) : NULL;
    CHECK(context && !ibv_query_gid(context, 1, 1, &here.grh.dgid));
    struct ibv_pd *pd = ibv_alloc_pd(context);
    mr = ibv_reg_mr(pd, slots, sizeof slots, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_cq *sends = ibv_create_cq(context, KINDS, NULL, NULL, 0);
    receives = ibv_create_cq(context, KINDS, NULL, NULL, 0);
    for (int i = 0; i < KINDS; i++) {
        struct ibv_qp_init_attr shape = {.send_cq = sends,
                                         .recv_cq = receives,
                                         .cap = {2, 1, 1, 1, 16},
                                         .qp_type = i == DATAGRAMS ? IBV_QPT_UD : IBV_QPT_RC};
        qps[i] = ibv_create_qp(pd, &shape);
        CHECK(mr && qps[i]);
        CHECK(write(peer, &qps[i]->qp_num, 4) == 4 && read(peer, &theirs[i], 4) == 4);
    }
}

static void post_receive(int kind) {
    struct ibv_sge slot = {(uintptr_t)slots[kind], sizeof slots[kind], mr->lkey};
    struct ibv_recv_wr receive = {.wr_id = kind, .sg_list = &slot, .num_sge = 1};
    CHECK(!ibv_post_recv(qps[kind], &receive, &(struct ibv_recv_wr *){0}));
}

static void join_all(int is_root) {
    for (int i = 0; i < KINDS; i++) {
        if (!is_root || i != UNINVITED)
            join(qps[i], theirs[i]);
        /* These expect just what the user will send, but from one of root's own. */
        if (is_root && (i == UNINVITED || i == DISMISSED))
            join(qps[i], qps[DATAGRAMS]->qp_num);
        post_receive(i);
    }
    meet();
}

static void send_on(int kind, uint32_t qpn, const char *text) {
    struct ibv_sge bytes = {(uintptr_t)text, strlen(text) + 1, 0};
    struct ibv_send_wr send = {.sg_list = &bytes,
                               .num_sge = 1,
                               .opcode = IBV_WR_SEND,
                               .send_flags = IBV_SEND_INLINE,
                               .wr.ud = {ibv_create_ah(qps[0]->pd, &here), qpn, QKEY}};
    CHECK(!ibv_post_send(qps[kind], &send, &(struct ibv_send_wr *){0}));
}

/* The invited one goes last, so the others have had their chance once it has arrived. */
static void send_on_all(const char *text) {
    for (int i = KINDS - 1; i >= INVITED; i--)
        send_on(i, theirs[i], text);
}

/* Whether any ring that this process shares has carried the text. */
static int is_in_a_ring(const char *text) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int memory = open("/proc/self/mem", O_RDONLY);
    static char bytes[4 << 20];
    char line[512];
    int found = 0;
    CHECK(maps && memory >= 0);
    while (fgets(line, sizeof line, maps)) {
        char *rest = NULL;
        size_t start = strtoul(line, &rest, 16);
        size_t len = strtoul(rest + 1, NULL, 16) - start;
        if (!strstr(line, "rfx-local") || len > sizeof bytes)
            continue;
        /* The read fails if the ring has just gone. */
        ssize_t got = pread(memory, bytes, len, (off_t)start);
        found |= got > 0 && memmem(bytes, got, text, strlen(text));
    }
    CHECK(!fclose(maps) && !close(memory));
    return found;
}

static void expect_only(const char *text) {
    struct ibv_wc done = {0};
    while (!ibv_poll_cq(receives, 1, &done))
        usleep(1000);
    CHECK(done.wr_id == INVITED && done.status == IBV_WC_SUCCESS && !strcmp(slots[INVITED], text));
    meet();
    CHECK(!ibv_poll_cq(receives, 1, &done));
}

static void root_and_a_user(int is_root) {
    const char *expected = is_root ? "from a user" : "from root";
    CHECK(is_root || (!setuid(NOBODY) && !prctl(PR_SET_DUMPABLE, 1)));
    set_up();
    /* The second round needs a new channel. */
    for (int round = 0; round < 2; round++) {
        join_all(is_root);
        if (is_root)
            send_on(DATAGRAMS, theirs[INVITED], "a datagram");
        send_on_all(is_root ? "from root" : "from a user");
        expect_only(expected);
        CHECK(is_in_a_ring(expected) && !is_in_a_ring("a datagram"));
        meet();
        struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
        for (int i = 0; i < KINDS; i++)
            CHECK(!ibv_modify_qp(qps[i], &reset, IBV_QP_STATE));
        /* The channel ends with root's last connection to the user. */
        while (is_in_a_ring(expected))
            usleep(1000);
        meet();
    }
}

/* The server opens the device as root, and has become the user before the client starts. */
static void a_daemon_and_its_user(int is_server) {
    if (is_server) {
        struct ibv_device **devices = ibv_get_device_list(NULL);
        struct ibv_context *context = devices ? ibv_open_device(*devices) : NULL;
        CHECK(context && ibv_alloc_pd(context));
    }
    CHECK(!setuid(NOBODY));
    meet();
    set_up();
    join(qps[DATAGRAMS], 0);
    post_receive(DATAGRAMS);
    meet();
    /* The client is first, or it could answer on a channel that the server has opened. */
    if (!is_server)
        send_on(DATAGRAMS, theirs[DATAGRAMS], "hello");
    struct ibv_wc done = {0};
    while (!ibv_poll_cq(receives, 1, &done))
        usleep(1000);
    CHECK(done.status == IBV_WC_SUCCESS);
    CHECK(!strcmp(slots[DATAGRAMS] + sizeof(struct ibv_grh), is_server ? "hello" : "welcome"));
    if (is_server)
        send_on(DATAGRAMS, theirs[DATAGRAMS], "welcome");
    meet();
}

int main(int argc, char **argv) {
    int ends[2];
    int status = 0;
    CHECK(argc == 2 && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int is_parent = fork() != 0;
    peer = ends[is_parent];
    CHECK(!close(ends[!is_parent]));
    alarm(60);
    (strcmp(argv[1], "daemon") ? root_and_a_user : a_daemon_and_its_user)(is_parent);
    CHECK(!is_parent || (wait(&status) > 0 && status == 0));
    return 0;
}
