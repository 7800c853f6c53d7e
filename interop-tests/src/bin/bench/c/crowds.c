/* Thousands of queue pairs at once: all starting, all without a peer, or all being destroyed. */
#include "stream.h"

enum {
    KIB = 1024,
    FLUSHED_RECEIVES = 16,
    /* How often the healthy queue pair is tried, in microseconds. */
    PING_INTERVAL = 200
};

/* Connects `size()` queue pairs, and waits until the devices have agreed on their extensions. */
static struct ibv_qp **connect_crowd(struct ibv_cq *completions, uint32_t receives) {
    /* What perftest uses: eight tries of 67 ms. */
    settings.timeout = 14;
    settings.retry_cnt = 7;
    struct ibv_qp **qps = (struct ibv_qp **)map(size() * sizeof(void *), PROT_READ | PROT_WRITE);
    for (int i = 0; i < size(); i++)
        qps[i] = connect_qp(sized_qp(completions, 1, receives));
    sleep(2);
    meet();
    return qps;
}

/* Each end makes one WRITE on each queue pair. */
static void burst(bool reports) {
    struct ibv_cq *completions = new_cq(size());
    struct ibv_qp **qps = connect_crowd(completions, 1);
    double frames = frames_sent(), start = now(), failed = 0;
    for (int i = 0; i < size(); i++)
        OK(post_simple(qps[i], 0, IBV_WR_RDMA_WRITE, KIB));
    for (int i = 0; i < size(); i++)
        failed += next_completion(completions).status != IBV_WC_SUCCESS;
    failed = at_both_ends(failed);
    double seconds = now() - start;
    frames = at_both_ends(frames_sent() - frames);
    if (reports)
        printf("failed=%f seconds=%f frames=%f\n", failed, seconds, frames);
}
SYMMETRIC(burst)

static double ping(struct ibv_qp *qp) {
    double start = now();
    OK(post_simple(qp, 0, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(qp->send_cq, 0, IBV_WC_SUCCESS);
    return now() - start;
}

/* Times WRITEs on one queue pair, while all the others wait for peers that are gone. */
static void orphans_requester(void) {
    struct ibv_cq *completions = new_cq(size());
    struct ibv_qp **qps = connect_crowd(completions, 1);
    struct ibv_qp *healthy = connect_qp(sized_qp(cq, 1, 1));
    ping(healthy);
    for (int i = 0; i < size(); i++)
        ping(qps[i]);
    meet();
    meet();

    double start = now(), slowest = 0, first = 0;
    for (int i = 0; i < size(); i++)
        OK(post_simple(qps[i], 0, IBV_WR_RDMA_WRITE, MESSAGE));
    for (int failed = 0; failed < size(); usleep(PING_INTERVAL)) {
        double took = ping(healthy);
        slowest = took > slowest ? took : slowest;
        for (struct ibv_wc wc; ibv_poll_cq(completions, 1, &wc) == 1; failed++) {
            EQUAL(wc.status, IBV_WC_RETRY_EXC_ERR);
            first = failed == 0 ? now() - start : first;
        }
    }
    printf("slowest_ms=%f first_s=%f last_s=%f\n", slowest * 1e3, first, now() - start);
}

static void orphans_responder(void) {
    struct ibv_qp **qps = connect_crowd(new_cq(1), 1);
    connect_qp(sized_qp(cq, 1, 1));
    meet();
    for (int i = 0; i < size(); i++)
        OK(ibv_destroy_qp(qps[i]));
    meet();
}
PAIRED(orphans)

/* Destroys queue pairs whose flushed receives all lie in one completion queue. */
static void teardown(bool reports) {
    struct ibv_qp **qps = connect_crowd(new_cq(size() * FLUSHED_RECEIVES), FLUSHED_RECEIVES);
    for (int i = 0; i < size(); i++) {
        for (int receive = 0; receive < FLUSHED_RECEIVES; receive++)
            OK(post_receive(qps[i], 0, piece(0, 8)));
        OK(move_to(qps[i], IBV_QPS_ERR, IBV_QP_STATE));
    }
    meet();
    double start = cpu_seconds();
    for (int i = 0; i < size(); i++)
        OK(ibv_destroy_qp(qps[i]));
    double both = at_both_ends(cpu_seconds() - start);
    if (reports)
        printf("each_us=%f\n", both / 2 / size() * 1e6);
}
SYMMETRIC(teardown)
