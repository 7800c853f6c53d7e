/* `size()` processes, half on each host, of which each WRITEs to every other. */
#include "stream.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>

enum {
    MAX_RANKS = 254,
    PIECE = BUFFER / (MAX_RANKS + 2),
    EXCHANGES = 2,
    MAX_COUNTERS = 256,
    /* How long a rank sleeps after an empty poll, in microseconds. */
    NAP = 2000
};

/* What all the processes share. */
static struct world {
    pthread_barrier_t barrier;
    atomic_long failed, frames;
    double seconds;
    struct rank {
        union ibv_gid gid;
        struct remote buffer;
        uint32_t qpns[MAX_RANKS];
    } ranks[MAX_RANKS];
} * world;

/* Before the rig starts the other side. */
__attribute__((constructor)) static void share_world(void) {
    world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(world != MAP_FAILED);
}

static void wait_for_all(void) {
    pthread_barrier_wait(&world->barrier);
}

/* The frames that this process has taken in, on any link and whether or not they were for it. */
static long frames_taken(void) {
    struct rfxdv_counter counters[MAX_COUNTERS];
    int count = rfxdv_read_counters(context, MAX_COUNTERS, counters);
    CHECK(count > 0 && count <= MAX_COUNTERS);
    long frames = 0;
    for (int i = 0; i < count; i++)
        frames += strstr(counters[i].name, "_rx_frames") ? (long)counters[i].value : 0;
    return frames;
}

static void connect_to_all(int own, struct ibv_cq *completions, struct ibv_qp **qps) {
    struct rank *ranks = world->ranks;
    OK(ibv_query_gid(context, 1, settings.ah_attr.grh.sgid_index, &ranks[own].gid));
    ranks[own].buffer = (struct remote){(uintptr_t)buffer, mr->rkey};
    for (int other = 0; other < size(); other++) {
        qps[other] = other == own ? NULL : sized_qp(completions, 1, 1);
        ranks[own].qpns[other] = qps[other] ? qps[other]->qp_num : 0;
    }
    wait_for_all();
    for (int other = 0; other < size(); other++)
        if (other != own)
            connect_to(qps[other], ranks[other].gid, ranks[other].qpns[own]);
    wait_for_all();
}

/* Each rank's bytes go from its own place in its buffer to the same place in all the others. */
static void write_to_all(int own, struct ibv_cq *completions, struct ibv_qp **qps) {
    struct ibv_sge element = piece((size_t)own * PIECE, PIECE);
    for (int step = 1; step < size(); step++) {
        int other = (own + step) % size();
        remote = world->ranks[other].buffer;
        remote.address += (size_t)own * PIECE;
        OK(post(qps[other], request(0, IBV_WR_RDMA_WRITE, &element)));
    }
    for (int done = 1; done < size(); done++) {
        struct ibv_wc wc;
        while (ibv_poll_cq(completions, 1, &wc) == 0)
            usleep(NAP);
        world->failed += wc.status != IBV_WC_SUCCESS;
    }
    wait_for_all();
}

static void be_rank(int own) {
    struct ibv_qp *qps[MAX_RANKS] = {0};
    set_up();
    struct ibv_cq *completions = new_cq(size());
    fill(buffer + (size_t)own * PIECE, PIECE, own);
    wait_for_all();
    double start = now();
    connect_to_all(own, completions, qps);
    for (int round = 0; round < EXCHANGES; round++)
        write_to_all(own, completions, qps);
    if (own == 0)
        world->seconds = now() - start;
    for (int other = 0; other < size() && !world->failed; other++)
        CHECK(filled(buffer + (size_t)other * PIECE, PIECE, other));
    world->frames += frames_taken();
    wait_for_all();
}

static void ranks(bool reports) {
    CHECK(size() <= MAX_RANKS);
    settings.timeout = 14;
    settings.retry_cnt = 7;
    if (reports) {
        pthread_barrierattr_t shared;
        OK(pthread_barrierattr_init(&shared));
        OK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
        OK(pthread_barrier_init(&world->barrier, &shared, size()));
    }
    meet();
    for (int own = reports; own < size(); own += 2) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
            be_rank(own);
            exit(0);
        }
    }
    for (int own = reports, status; own < size(); own += 2)
        CHECK(wait(&status) > 0 && status == 0);
    meet();
    if (reports)
        printf("failed=%ld seconds=%f frames=%ld\n", world->failed, world->seconds, world->frames);
}
SYMMETRIC(ranks)
