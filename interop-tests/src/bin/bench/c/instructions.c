/* Work for callgrind to count. Each dump is one round, and is named after its kind of work. */
#include "lockstep.h"
#include "stream.h"

#include <valgrind/callgrind.h>

enum {
    SEND_BYTES = 64,
    WRITE_BYTES = 32,
    LIST = 32,
    LISTS = 16,
    RECEIVES = 512,
    EMPTY_POLLS = 64,
    /* Long enough for the devices to agree on extensions, and to start delaying ACKs. */
    WARM_UP = 64,
    ROUNDS = 31
};

/* Only the calling thread is counted. */
#define COUNTED(work)                                                                              \
    do {                                                                                           \
        CALLGRIND_TOGGLE_COLLECT;                                                                  \
        work;                                                                                      \
        CALLGRIND_TOGGLE_COLLECT;                                                                  \
    } while (0)

/* Reports what was counted since the last round, or forgets it unless `keep`. */
static void end_round(const char *work, bool keep) {
    if (keep)
        CALLGRIND_DUMP_STATS_AT(work);
    else
        CALLGRIND_ZERO_STATS;
}

/* The checks here and in try_reply call nothing unless they fail, since they are counted too. */
static int poll_one(struct ibv_cq *completions) {
    struct ibv_wc wc;
    int polled = ibv_poll_cq(completions, 1, &wc);
    if (polled != 0 && (polled != 1 || wc.status != IBV_WC_SUCCESS))
        EQUAL(polled == 1 ? (int)wc.status : polled, IBV_WC_SUCCESS);
    return polled;
}

/* Shaped like perftest's, which has a queue for each kind of completion. */
static struct ibv_qp *connected_qp(void) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = new_cq(LISTS * LIST),
        .recv_cq = new_cq(RECEIVES),
        .cap = {LISTS * LIST, RECEIVES, 1, 1, 0},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    CHECK(qp);
    return connect_qp(qp);
}

/* One end of a ping-pong. */
struct player {
    struct ibv_qp *qp;
    struct ibv_send_wr send;
    struct ibv_recv_wr receive;
    /* Its last SEND has yet to complete. */
    bool sending;
};

/* The loop of ib_send_lat, as far as it gets without waiting. Returns whether it replied. */
static bool try_reply(struct player *player) {
    struct ibv_qp *qp = player->qp;
    struct ibv_recv_wr *bad_receive;
    struct ibv_send_wr *bad_send;
    if (player->sending && !poll_one(qp->send_cq))
        return false;
    player->sending = false;
    if (!poll_one(qp->recv_cq))
        return false;
    int refused = ibv_post_recv(qp, &player->receive, &bad_receive);
    refused |= ibv_post_send(qp, &player->send, &bad_send);
    if (refused)
        OK(refused);
    return player->sending = true;
}

/* A round is kept if both completions were first seen in it, so that no work is missing. */
static void ping_pong(struct player *player, bool first, int replies, bool counts) {
    for (int ours = 0, theirs = 0; ours < replies || theirs < replies;) {
        for (int turn = 0; turn < 2; turn++) {
            if (turn != first && ours < replies) {
                bool replied, fresh = player->sending;
                COUNTED(replied = try_reply(player));
                end_round("reply", counts && fresh && replied);
                ours += replied;
            }
            theirs = step(ours);
        }
    }
}

static void count_replies(bool requests) {
    struct ibv_sge out = piece(0, SEND_BYTES), in = piece(4096, SEND_BYTES);
    struct player player = {
        .qp = connected_qp(),
        .send = request(0, IBV_WR_SEND, &out),
        .receive = {.sg_list = &in, .num_sge = 1},
        .sending = requests,
    };
    fill(buffer, SEND_BYTES, requests);
    for (int i = 0; i < RECEIVES; i++)
        OK(post_receive(player.qp, 0, in));
    meet();
    if (requests)
        OK(post(player.qp, player.send));
    ping_pong(&player, !requests, WARM_UP, false);
    park_other_threads();
    ping_pong(&player, !requests, WARM_UP, false);
    unsigned before = frames_sent();
    ping_pong(&player, !requests, ROUNDS, !requests);
    if (!requests)
        printf("reply_frames=%f\n", (double)(frames_sent() - before) / ROUNDS);
    CHECK(filled(buffer + 4096, SEND_BYTES, !requests));

    /* The requester polls in vain, as it does while it waits for each reply. */
    for (int round = 0; requests && round < ROUNDS; round++) {
        int polled = 0;
        COUNTED(for (int i = 0; i < EMPTY_POLLS; i++) polled += poll_one(player.qp->send_cq));
        end_round("empty", polled == 0);
    }
    if (requests)
        printf("empty_polls=%d\n", EMPTY_POLLS);
    meet();
    release_other_threads();
}

/* As many lists as `ib_write_bw -l 32 -Q 32 -t 512` has outstanding, until all have completed. */
static void write_lists(struct ibv_qp *qp, struct ibv_send_wr *list) {
    struct ibv_send_wr *bad;
    struct ibv_wc wcs[LISTS];
    for (int i = 0, error; i < LISTS; i++) {
        COUNTED(error = ibv_post_send(qp, list, &bad));
        OK(error);
    }
    for (int left = LISTS, polled; step(left), left > 0; left -= polled) {
        step(left);
        COUNTED(polled = ibv_poll_cq(qp->send_cq, LISTS, wcs));
        CHECK(polled >= 0);
        for (int i = 0; i < polled; i++)
            EQUAL(wcs[i].status, IBV_WC_SUCCESS);
    }
}

static void take_lists(struct ibv_qp *qp) {
    for (int polled; step(0) > 0; step(0)) {
        COUNTED(polled = poll_one(qp->recv_cq));
        EQUAL(polled, 0);
    }
}

static void count_writes(bool requests) {
    struct ibv_qp *qp = connected_qp();
    struct ibv_sge elements[LIST];
    struct ibv_send_wr list[LIST];
    for (int i = 0; i < LIST; i++) {
        elements[i] = piece((size_t)i * WRITE_BYTES, WRITE_BYTES);
        list[i] = request(0, IBV_WR_RDMA_WRITE, &elements[i]);
        list[i].wr.rdma.remote_addr += (size_t)i * WRITE_BYTES;
        list[i].next = i + 1 < LIST ? &list[i + 1] : NULL;
        list[i].send_flags = list[i].next ? 0 : IBV_SEND_SIGNALED;
    }
    if (requests)
        fill(buffer, (size_t)LIST * WRITE_BYTES, 2);
    unsigned before = 0;
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        if (round == -WARM_UP / 2)
            park_other_threads();
        if (round == 0)
            before = frames_sent();
        if (requests)
            write_lists(qp, list);
        else
            take_lists(qp);
        end_round(requests ? "requester" : "responder", round >= 0);
    }
    release_other_threads();
    CHECK(filled(buffer, (size_t)LIST * WRITE_BYTES, 2));
    if (requests)
        printf("writes=%d list_frames=%f\n", LISTS * LIST,
               (double)(frames_sent() - before) / (ROUNDS * LISTS));
}

static void instructions(bool requests) {
    stop_clock();
    count_replies(requests);
    count_writes(requests);
    restart_clock();
}
SYMMETRIC(instructions)
