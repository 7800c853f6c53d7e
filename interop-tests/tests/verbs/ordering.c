/* A request's send completion comes before the receive completion of its reply. That is the
 * order on rxe, and programs such as iSER's rely on it. */
#include "rig.h"

enum {
    REQUESTS = 200,
    BYTES = 32,
    REQUEST = 1,
    REPLY = 2
};

/* How a program waits, and how it spaces its requests. rfx may hold an ACK back for the reply,
 * and whether it does depends on both. */
static const struct habit {
    bool sleeps;
    int pause_us;
} habits[] = {{false, 0}, {false, 2000}, {true, 0}, {true, 2000}};
static const struct habit *const last_habit = &habits[sizeof habits / sizeof *habits - 1];

static uint64_t next_id(const struct habit *habit) {
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
        if (!habit->sleeps)
            continue;
        OK(ibv_req_notify_cq(cq, 0));
        if (ibv_poll_cq(cq, 1, &wc) != 0)
            break;
        struct ibv_cq *notified;
        OK(ibv_get_cq_event(channel, &notified, &(void *){NULL}));
        ibv_ack_cq_events(notified, 1);
    }
    EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc.wr_id;
}

static void completion_order_requester(void) {
    for (const struct habit *habit = habits; habit <= last_habit; habit++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        int in_order = 0;
        meet();
        for (int i = 0; i < REQUESTS; i++) {
            if (habit->pause_us)
                usleep(habit->pause_us);
            OK(post_receive(qp, REPLY, piece(BYTES, BYTES)));
            OK(post_simple(qp, REQUEST, IBV_WR_SEND, BYTES));
            uint64_t first = next_id(habit);
            EQUAL(first + next_id(habit), REQUEST + REPLY);
            in_order += first == REQUEST;
        }
        printf("%d\n", in_order);
    }
}

static void completion_order_responder(void) {
    for (const struct habit *habit = habits; habit <= last_habit; habit++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        OK(post_receive(qp, REQUEST, piece(BYTES, BYTES)));
        meet();
        for (int requests = 0, replies = 0; replies < REQUESTS;) {
            if (next_id(habit) == REPLY) {
                replies++;
                continue;
            }
            if (++requests < REQUESTS)
                OK(post_receive(qp, REQUEST, piece(BYTES, BYTES)));
            OK(post_simple(qp, REPLY, IBV_WR_SEND, BYTES));
        }
    }
}
PAIRED(completion_order)
