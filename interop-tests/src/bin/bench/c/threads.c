/* `size()` threads at each end. Each streams WRITEs through a queue pair and a queue of its own. */
#include "stream.h"

#include <pthread.h>

enum {
    SECONDS = 3
};

struct streamer {
    pthread_t thread;
    struct ibv_qp *qp;
    double messages, longest_gap;
};

static pthread_barrier_t ready;
static bool yields;

static void *stream_for_a_while(void *argument) {
    struct streamer *streamer = argument;
    pthread_barrier_wait(&ready);
    double start = now(), last = start;
    for (int i = 0; i < DEPTH; i++)
        OK(post_simple(streamer->qp, 0, IBV_WR_RDMA_WRITE, MESSAGE));
    for (int outstanding = DEPTH; outstanding > 0; streamer->messages++) {
        struct ibv_cq *completions = streamer->qp->send_cq;
        EQUAL((yields ? next_completion : spin_for)(completions).status, IBV_WC_SUCCESS);
        double time = now();
        if (time - last > streamer->longest_gap)
            streamer->longest_gap = time - last;
        last = time;
        if (time - start < SECONDS)
            OK(post_simple(streamer->qp, 0, IBV_WR_RDMA_WRITE, MESSAGE));
        else
            outstanding--;
    }
    return NULL;
}

static void spinning(bool reports) {
    /* A thread may wait a second for its next turn on a core. */
    settings.timeout = 18;
    struct streamer *streamers = calloc(size(), sizeof *streamers);
    CHECK(streamers);
    OK(pthread_barrier_init(&ready, NULL, size() + 1));
    for (struct streamer *each = streamers; each < streamers + size(); each++) {
        each->qp = connect_qp(sized_qp(new_cq(DEPTH), DEPTH, 1));
        OK(pthread_create(&each->thread, NULL, stream_for_a_while, each));
    }
    meet();
    double start = now(), messages = 0, gap = 0;
    pthread_barrier_wait(&ready);
    for (struct streamer *each = streamers; each < streamers + size(); each++) {
        OK(pthread_join(each->thread, NULL));
        messages += each->messages;
        gap = each->longest_gap > gap ? each->longest_gap : gap;
    }
    free(streamers);
    messages = at_both_ends(messages);
    if (reports)
        printf("per_s=%f gap_s=%f\n", messages / (now() - start), gap);
}
SYMMETRIC(spinning)

static void yielding(bool reports) {
    yields = true;
    spinning(reports);
}
SYMMETRIC(yielding)
