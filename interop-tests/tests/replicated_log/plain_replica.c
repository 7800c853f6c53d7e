/*
 * The control: the example's replica with commit off. As on any plain RoCE device, it has to find
 * records by watching its ring, and their WRITEs have long succeeded by then.
 */
#include <infiniband/rfxdv.h>
#include <poll.h>

static int watch_ring(int max, struct rfxdv_arrival *arrivals);

#define rfxdv_set_commit_mode(qp, mode) rfxdv_set_commit_mode(qp, RFXDV_COMMIT_OFF)
#define rfxdv_poll_arrivals(cq, max, arrivals) (watched = replica, watch_ring(max, arrivals))
#define rfxdv_commit(qp, seq) 0
#define rfxdv_reject(qp, seq, reason) 0
#define link_wait nap
static struct replica *watched;
/* NOLINTNEXTLINE(bugprone-suspicious-include) */
#include "../../../provider/verbs/examples/replicated-log/replica.c"

static int watch_ring(int max, struct rfxdv_arrival *arrivals) {
    int count = 0;
    for (uint64_t last = watched->store.last; count < max; last++) {
        struct record *record = &watched->ring[(last + 1) % SLOTS];
        if (!record_follows(record, last))
            break;
        arrivals[count++] = (struct rfxdv_arrival){.data = record, .length = record_size(record)};
    }
    return count;
}

bool nap(struct link *link, int rival) {
    (void)link;
    return poll(&(struct pollfd){.fd = rival, .events = POLLIN}, 1, 1) == 0;
}
