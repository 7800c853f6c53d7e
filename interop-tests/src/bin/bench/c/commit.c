/* What the commit costs. The variants each have a queue pair, and take turns of some 20 ms. */
#include "stream.h"

enum {
    TURNS = 8,
    TRIPS = 1000,
    SMALL = 64,
    MESSAGES = 300
};
enum {
    PLAIN,
    COMMITTED,
    ANSWERED,
    STAGED = ANSWERED,
    VARIANTS
};

static struct ibv_qp *qps[VARIANTS];

static void make_qps(void) {
    for (int variant = 0; variant < VARIANTS; variant++)
        qps[variant] = sized_qp(new_cq(4 * PIPELINE), PIPELINE, 1);
}

static void connect_qps(void) {
    for (int variant = 0; variant < VARIANTS; variant++)
        connect_qp(qps[variant]);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* From the post until the requester knows that the responder's program has the bytes. */
static double trip(int variant) {
    struct ibv_qp *qp = qps[variant];
    bool answered = variant == ANSWERED;
    if (answered)
        OK(post_receive(qp, 0, piece(0, 0)));
    double start = now(), end = 0;
    OK(post_simple(qp, 0, answered ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE, SMALL));
    /* The answer can overtake the WRITE's own completion, whose wait then does not count. */
    for (int awaited = 1 + answered; awaited > 0; awaited--)
        if (spin_for(qp->send_cq).opcode == (answered ? IBV_WC_RECV : IBV_WC_RDMA_WRITE))
            end = now();
    return end - start;
}

static void commit_latency_requester(void) {
    static const char *names[] = {"plain", "committed", "answered"};
    static double seconds[VARIANTS][TURNS * TRIPS];
    make_qps();
    connect_qps();
    for (int turn = 0; turn < TURNS * VARIANTS; turn++) {
        int variant = turn % VARIANTS;
        meet();
        for (int i = 0; i < TRIPS; i++)
            seconds[variant][turn / VARIANTS * TRIPS + i] = trip(variant);
        end_turn(qps[variant]);
    }
    for (int variant = 0; variant < VARIANTS; variant++) {
        qsort(seconds[variant], (size_t)TURNS * TRIPS, sizeof(double), ascending);
        printf("%s_us=%f\n", names[variant], seconds[variant][TURNS * TRIPS / 2] * 1e6);
    }
}

static void commit_latency_responder(void) {
    make_qps();
    OK(rfxdv_set_commit_mode(qps[COMMITTED], RFXDV_COMMIT_EXPLICIT));
    connect_qps();
    for (int turn = 0; turn < TURNS * VARIANTS; turn++)
        serve(qps[turn % VARIANTS], turn % VARIANTS == COMMITTED);
}
PAIRED(commit_latency)

static void commit_stream_requester(void) {
    struct account accounts[VARIANTS] = {0};
    fill(buffer, MESSAGE, 1);
    make_qps();
    OK(rfxdv_set_digest_mode(qps[STAGED], RFXDV_DIGEST_REQUIRED));
    connect_qps();
    struct remote staged = trade(mr);
    for (int turn = 0; turn < TURNS * VARIANTS; turn++) {
        int variant = turn % VARIANTS;
        struct remote target = variant == STAGED ? staged : remote;
        stream(&qps[variant], 1, PIPELINE, MESSAGE, MESSAGES, target, &accounts[variant]);
    }
    print_account("plain", accounts[PLAIN]);
    print_account("committed", accounts[COMMITTED]);
    print_account("staged", accounts[STAGED]);
}

static void commit_stream_responder(void) {
    make_qps();
    OK(rfxdv_set_commit_mode(qps[COMMITTED], RFXDV_COMMIT_EXPLICIT));
    OK(rfxdv_set_commit_mode(qps[STAGED], RFXDV_COMMIT_EXPLICIT));
    connect_qps();
    uint8_t *bytes = map(MESSAGE, PROT_READ | PROT_WRITE);
    struct ibv_mr *staged = ibv_reg_mr(pd, bytes, MESSAGE, ANY_ACCESS);
    CHECK(staged);
    OK(rfxdv_stage_mr(staged));
    trade(staged);
    for (int turn = 0; turn < TURNS * VARIANTS; turn++)
        serve(qps[turn % VARIANTS], turn % VARIANTS != PLAIN);
    CHECK(filled(buffer, MESSAGE, 1) && filled(bytes, MESSAGE, 1));
}
PAIRED(commit_stream)
