/* Usage: scenarios NAME NAMESPACE, where the responder is to run in the network NAMESPACE. */
#include "rig.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_comp_channel *channel;
struct ibv_cq *cq;
struct ibv_mr *mr;
uint8_t *buffer;
int buffer_access = ANY_ACCESS;
struct remote remote;
int responder_signal;

struct ibv_qp_attr settings = {
    .port_num = 1,
    .qp_access_flags = ANY_ACCESS,
    .path_mtu = IBV_MTU_1024,
    .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 64}},
    /* Longer scenarios cross the wrap. */
    .sq_psn = 0xfffffa,
    .rq_psn = 0xfffffa,
    .max_rd_atomic = 4,
    .max_dest_rd_atomic = 4,
    .min_rnr_timer = 12,
    .timeout = 16,
    .retry_cnt = 6,
    .rnr_retry = 7,
};

static struct scenario {
    const char *name;
    void (*requester)(void), (*responder)(void);
} scenarios[256];
static int scenario_count;
static const char *role = "requester";
static int other_side;

void add_scenario(const char *name, void (*requester)(void), void (*responder)(void)) {
    scenarios[scenario_count++] = (struct scenario){name, requester, responder};
}

void expect_equal(long long got, long long wanted, const char *what, const char *file, int line) {
    if (got != wanted) {
        fprintf(stderr, "%s:%d: %s: %s is %lld, not %lld\n", file, line, role, what, got, wanted);
        _exit(1);
    }
}

void exchange(const void *ours, void *theirs, size_t length) {
    EQUAL(send(other_side, ours, length, MSG_NOSIGNAL), length);
    EQUAL(recv(other_side, theirs, length, MSG_WAITALL), length);
}

void meet(void) {
    exchange("", &(char){0}, 1);
}

struct remote trade(const struct ibv_mr *region) {
    struct remote theirs, ours = {(uintptr_t)region->addr, region->rkey};
    exchange(&ours, &theirs, sizeof ours);
    return theirs;
}

struct ibv_qp *new_qp(struct ibv_cq *completions) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {DEPTH, DEPTH, 3, 3, 64},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    CHECK(qp);
    return qp;
}

struct ibv_srq *new_srq(struct ibv_pd *domain, uint32_t capacity) {
    return ibv_create_srq(domain, &(struct ibv_srq_init_attr){.attr = {capacity, 1, 0}});
}

int move_to(struct ibv_qp *qp, enum ibv_qp_state state, int mask) {
    struct ibv_qp_attr attr = settings;
    attr.qp_state = state;
    return ibv_modify_qp(qp, &attr, mask);
}

void connect_to(struct ibv_qp *qp, union ibv_gid gid, uint32_t qpn) {
    settings.ah_attr.grh.dgid = gid;
    settings.dest_qp_num = qpn;
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_RTR, RTR_MASK));
    OK(move_to(qp, IBV_QPS_RTS, RTS_MASK));
}

struct ibv_qp *connect_qp(struct ibv_qp *qp) {
    union ibv_gid gid;
    OK(ibv_query_gid(context, 1, settings.ah_attr.grh.sgid_index, &gid));
    exchange(&gid, &settings.ah_attr.grh.dgid, sizeof gid);
    exchange(&qp->qp_num, &settings.dest_qp_num, sizeof qp->qp_num);
    connect_to(qp, settings.ah_attr.grh.dgid, settings.dest_qp_num);
    meet();
    return qp;
}

enum ibv_qp_state state_of(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attr.qp_state;
}

struct ibv_sge piece(size_t offset, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)buffer + offset, length, mr->lkey};
}

struct ibv_send_wr request(uint64_t id, enum ibv_wr_opcode opcode, struct ibv_sge *element) {
    struct ibv_send_wr wr = {
        .wr_id = id,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = element,
        .num_sge = 1,
        .imm_data = htobe32(0x01020304),
        .wr.rdma = {remote.address, remote.rkey},
    };
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic.rkey = remote.rkey;
    return wr;
}

int post(struct ibv_qp *qp, struct ibv_send_wr wr) {
    struct ibv_send_wr *bad = NULL;
    int error = ibv_post_send(qp, &wr, &bad);
    CHECK(bad == (error ? &wr : NULL));
    return error;
}

int post_simple(struct ibv_qp *qp, uint64_t id, enum ibv_wr_opcode opcode, uint32_t length) {
    struct ibv_sge element = piece(0, length);
    return post(qp, request(id, opcode, &element));
}

int post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge element) {
    struct ibv_recv_wr *bad = NULL, wr = {.wr_id = id, .sg_list = &element, .num_sge = 1};
    int error = ibv_post_recv(qp, &wr, &bad);
    CHECK(bad == (error ? &wr : NULL));
    return error;
}

int post_to_srq(struct ibv_srq *srq, uint64_t id, struct ibv_sge element) {
    struct ibv_recv_wr *bad, wr = {.wr_id = id, .sg_list = &element, .num_sge = 1};
    return ibv_post_srq_recv(srq, &wr, &bad);
}

struct ibv_wc next_completion(struct ibv_cq *queue) {
    struct ibv_wc wc;
    int polled;
    while ((polled = ibv_poll_cq(queue, 1, &wc)) == 0)
        sched_yield();
    EQUAL(polled, 1);
    return wc;
}

struct rfxdv_arrival next_arrival(void) {
    struct rfxdv_arrival arrival;
    int polled;
    while ((polled = rfxdv_poll_arrivals(cq, 1, &arrival)) == 0)
        sched_yield();
    EQUAL(polled, 1);
    return arrival;
}

void expect_event(enum ibv_event_type type, const void *element) {
    struct ibv_async_event event;
    OK(ibv_get_async_event(context, &event));
    EQUAL(event.event_type, type);
    CHECK(event.element.qp == element);
    ibv_ack_async_event(&event);
}

bool stays_empty(struct ibv_cq *queue) {
    usleep(100 * 1000);
    return ibv_poll_cq(queue, 1, &(struct ibv_wc){0}) == 0;
}

bool readable(int fd) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}

static uint8_t pattern(size_t index, unsigned seed) {
    return (index + seed) * 0x9e3779b1u >> 24;
}

void fill(uint8_t *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++)
        bytes[i] = pattern(i, seed);
}

bool filled(const uint8_t *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != pattern(i, seed))
            return false;
    return true;
}

bool zeroed(const uint8_t *bytes, size_t length) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, length - 1) == 0;
}

uint8_t *map(size_t length, int protection) {
    void *start = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

void set_up(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    CHECK(context = ibv_open_device(devices[0]));
    ibv_free_device_list(devices);
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(channel = ibv_create_comp_channel(context));
    CHECK(cq = ibv_create_cq(context, 8 * DEPTH, &cq, channel, 0));
    buffer = map(BUFFER, PROT_READ | PROT_WRITE);
    CHECK(mr = ibv_reg_mr(pd, buffer, BUFFER, buffer_access));
}

static void play(void (*part)(void)) {
    set_up();
    remote = trade(mr);
    part();
    /* Keeps answering until the other side has finished too, or has left early on purpose. */
    shutdown(other_side, SHUT_WR);
    OK(recv(other_side, &(char){0}, 1, 0));
}

static void play_both(const struct scenario *scenario, const char *namespace) {
    int ends[2], status;
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    pid_t responder = fork();
    CHECK(responder >= 0);
    other_side = ends[responder == 0];
    close(ends[responder != 0]);
    if (responder == 0) {
        role = "responder";
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        OK(setns(open(namespace, O_RDONLY), CLONE_NEWNET));
        play(scenario->responder);
        exit(0);
    }
    play(scenario->requester);
    EQUAL(waitpid(responder, &status, 0), responder);
    EQUAL(status, responder_signal);
}

static void *run(void *arguments) {
    char **argv = arguments;
    const struct scenario *scenario = scenarios;
    while (scenario->name && strcmp(scenario->name, argv[1]) != 0)
        scenario++;
    CHECK(scenario->name);
    if (scenario->responder) {
        play_both(scenario, argv[2]);
    } else {
        set_up();
        scenario->requester();
    }
    return NULL;
}

int main(int argc, char **argv) {
    EQUAL(argc, 3);
    const char *stack_kib = getenv("STACK_KIB");
    if (!stack_kib) {
        run(argv);
        return 0;
    }
    pthread_attr_t attributes;
    pthread_t thread;
    OK(pthread_attr_init(&attributes));
    OK(pthread_attr_setstacksize(&attributes, strtoul(stack_kib, NULL, 10) << 10));
    /* No frame can reach past a guard of this size. */
    OK(pthread_attr_setguardsize(&attributes, 1 << 20));
    OK(pthread_create(&thread, &attributes, run, argv));
    OK(pthread_join(thread, NULL));
    return 0;
}
