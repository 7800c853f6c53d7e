/*
 * Stores the records that a sender WRITEs, and lets each WRITE complete only once its record is
 * validated and fsynced.
 *
 *     rfx run -- replica ADDRESS PORT LOG
 *     replica --print LOG
 */
#include <ctype.h>
#include <infiniband/rfxdv.h>
#include <string.h>
#include <sys/socket.h>

#include "link.h"
#include "store.h"

struct replica {
    struct link link;
    struct store store;
    struct record ring[SLOTS];
    /* For the next greeting. */
    uint64_t refused;
};

enum verdict {
    ACCEPTED,
    /* Not an intact record that continues the log. */
    MALFORMED,
    UNACCEPTABLE,
};

/* The application's own rule goes here. This one takes KEY=VALUE in printable ASCII. */
static bool is_acceptable(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (!isprint((unsigned char)text[i]))
            return false;
    const char *equals = memchr(text, '=', length);
    return equals && equals != text;
}

/* Appends the arrival's record to the store, if it is acceptable. */
static enum verdict take(struct replica *replica, const struct rfxdv_arrival *arrival) {
    struct record record;
    if (!arrival->data || arrival->length < HEADER_SIZE || arrival->length > sizeof record)
        return MALFORMED;
    /* The peer can write the ring at any time, so it is a copy that gets checked and stored. */
    memcpy(&record, arrival->data, arrival->length);
    if (record_size(&record) != arrival->length || !record_follows(&record, replica->store.last))
        return MALFORMED;
    if (!is_acceptable(record.payload, le32toh(record.length))) {
        replica->refused = le64toh(record.number);
        return UNACCEPTABLE;
    }
    store_append(&replica->store, &record);
    return ACCEPTED;
}

/* A verdict that comes too late does no harm: the sender sees "unknown", and asks. */
static void check_verdict(int error) {
    errno = error;
    MUST(error == 0 || error == ECANCELED);
}

/*
 * Group commit: whatever has arrived shares one fsync and one ACK. It never waits for a fuller
 * group, since the sender may be unable to send more until it hears of these.
 */
static void judge(struct replica *replica, const struct rfxdv_arrival *arrivals, int count) {
    enum verdict verdict = ACCEPTED;
    int accepted = 0;
    while (accepted < count && (verdict = take(replica, &arrivals[accepted])) == ACCEPTED)
        accepted++;
    if (accepted > 0) {
        store_sync(&replica->store);
        check_verdict(rfxdv_commit(replica->link.qp, arrivals[accepted - 1].seq));
    }
    /* This voids the arrivals behind it. The sender connects again, and resends those. */
    if (verdict != ACCEPTED)
        check_verdict(rfxdv_reject(replica->link.qp, arrivals[accepted].seq, verdict));
}

/*
 * Serves a sender until it hangs up, even after a reject, whose NAK may need repeating. A new
 * sender also ends it: the old one's host may have died without a word.
 */
static void serve(struct replica *replica, int listener) {
    const struct greeting greeting = {
        .ring_address = (uintptr_t)replica->ring,
        .ring_key = replica->link.ring->rkey,
        .last = replica->store.last,
        .refused = replica->refused,
    };
    replica->refused = 0;
    /* Set before the queue pair is connected, so that no WRITE escapes it. */
    errno = rfxdv_set_commit_mode(replica->link.qp, RFXDV_COMMIT_EXPLICIT);
    if (errno)
        err(1, "cannot hold ACKs; start the replica with `rfx run`");
    if (!link_accept(&replica->link, &greeting))
        return;
    for (;;) {
        struct rfxdv_arrival arrivals[SLOTS];
        int count = rfxdv_poll_arrivals(replica->link.cq, SLOTS, arrivals);
        MUST(count >= 0);
        if (count > 0)
            judge(replica, arrivals, count);
        else if (!link_wait(&replica->link, listener))
            return;
    }
}

int main(int argc, char **argv) {
    static struct replica replica;
    if (argc == 3 && strcmp(argv[1], "--print") == 0) {
        store_print(argv[2]);
        MUST(fflush(stdout) == 0);
        return 0;
    }
    if (argc != 4)
        errx(2, "usage: replica ADDRESS PORT LOG, or replica --print LOG");
    link_init(&replica.link, replica.ring, sizeof replica.ring,
              IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    store_open(&replica.store, argv[3]);
    int listener = tcp_listen(argv[1], argv[2]);
    for (;;) {
        int tcp = accept(listener, NULL, NULL);
        MUST(tcp >= 0 || errno == ECONNABORTED);
        if (tcp < 0)
            continue;
        /* The last queue pair is gone by now, so the greeting's `last` is final. */
        link_open(&replica.link, tcp);
        serve(&replica, listener);
        link_close(&replica.link);
    }
}
