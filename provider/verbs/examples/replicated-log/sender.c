/*
 * Replicates the lines of a file: line n is record n, and is sent as one plain RDMA WRITE. This
 * program knows nothing of rfx, and runs on any RoCEv2 device.
 *
 *     sender REPLICA PORT FILE
 *
 * It prints each outcome as soon as it is certain:
 *
 *     N stored     The WRITE succeeded: the replica has validated and fsynced the record.
 *     N found      The connection broke first, and the replica turned out to have it.
 *     N rejected   The replica refuses its content. It is not in the log.
 *
 * It keeps no state of its own. Started again, it goes on where the replica's log ends, so the
 * file may only ever be appended to.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "link.h"
#include "record.h"

enum {
    RETRY_PAUSE_US = 10000,
    /* How long it goes on trying while no record gets an outcome. */
    PATIENCE_SECONDS = 60,
};

struct sender {
    struct link link;
    FILE *input;
    /* Holds every record from settled + 1 to loaded. */
    struct record ring[SLOTS];
    /* The newest record that has been read, has been posted, has an outcome, and is stored. */
    uint64_t loaded, posted, settled, stored;
    /* The record whose WRITE the last connection ended on with a definite "not committed". */
    uint64_t uncommitted;
};

/* Reads on to record `number`. Returns false if the file ends first. */
static bool load(struct sender *sender, uint64_t number) {
    static char *line;
    static size_t room;
    while (sender->loaded < number) {
        ssize_t length = getline(&line, &room, sender->input);
        MUST(!ferror(sender->input));
        if (length < 0)
            return false;
        /* Its writer may be in the middle of it, and a record that is stored is never replaced. */
        if (line[--length] != '\n') {
            warnx("line %" PRIu64 " has no end yet, and is not sent", sender->loaded + 1);
            return false;
        }
        if (length > MAX_PAYLOAD)
            errx(1, "line %" PRIu64 " is longer than %d bytes", sender->loaded + 1, MAX_PAYLOAD);
        struct record *record = &sender->ring[++sender->loaded % SLOTS];
        record->number = htole64(sender->loaded);
        record->length = htole32(length);
        memcpy(record->payload, line, length);
    }
    return true;
}

static void post(struct sender *sender, const struct greeting *replica, uint64_t number,
                 uint64_t previous) {
    struct record *record = &sender->ring[number % SLOTS];
    record->previous = htole64(previous);
    record->checksum = htole32(record_checksum(record));
    struct ibv_sge bytes = {(uintptr_t)record, record_size(record), sender->link.ring->lkey};
    struct ibv_send_wr *refused;
    struct ibv_send_wr write = {
        .wr_id = number,
        .opcode = IBV_WR_RDMA_WRITE,
        .sg_list = &bytes,
        .num_sge = 1,
        .wr.rdma = {replica->ring_address + number % SLOTS * sizeof *record, replica->ring_key},
    };
    MUST_OK(ibv_post_send(sender->link.qp, &write, &refused));
    if (number > sender->posted)
        sender->posted = number;
}

static void settle_next(struct sender *sender, const char *outcome) {
    MUST(printf("%" PRIu64 " %s\n", ++sender->settled, outcome) > 0);
}

/* Learns from the greeting what became of the WRITEs that had no certain outcome. */
static void reconcile(struct sender *sender, const struct greeting *replica) {
    if (replica->last < sender->stored)
        errx(1, "the replica has lost records %" PRIu64 " to %" PRIu64, replica->last + 1,
             sender->stored);
    while (sender->settled < replica->last && sender->settled < sender->posted)
        settle_next(sender, "found");
    if (sender->settled < replica->last) /* an earlier run sent these */
        sender->settled = replica->last;
    if (!load(sender, sender->settled))
        errx(1, "the replica has more records than the file has lines");
    sender->stored = replica->last;

    /* If it failed for another reason, such as a bad checksum, it is simply sent again. */
    if (sender->uncommitted == sender->settled + 1 && replica->refused == sender->uncommitted)
        settle_next(sender, "rejected");
    sender->uncommitted = 0;
}

/* Returns true once every line has an outcome, and false if the connection ends first. */
static bool replicate(struct sender *sender, const struct greeting *replica) {
    uint64_t next = sender->settled + 1, previous = replica->last;
    for (;;) {
        for (; next <= sender->settled + SLOTS && load(sender, next); previous = next++)
            post(sender, replica, next, previous);
        if (next == sender->settled + 1)
            return true;

        struct ibv_wc completion;
        int count;
        while ((count = ibv_poll_cq(sender->link.cq, 1, &completion)) == 0)
            if (!link_wait(&sender->link, -1))
                return false;
        MUST(count == 1);
        /* Any other error means "unknown": the record may be stored, and its ACK lost. */
        if (completion.status == IBV_WC_REM_OP_ERR)
            sender->uncommitted = completion.wr_id;
        if (completion.status != IBV_WC_SUCCESS)
            return false;
        sender->stored = completion.wr_id;
        settle_next(sender, "stored");
    }
}

static bool try_connection(struct sender *sender, const char *host, const char *port) {
    int tcp = tcp_connect(host, port);
    if (tcp < 0)
        return false;
    struct greeting replica;
    bool done = false;
    link_open(&sender->link, tcp);
    if (link_connect(&sender->link, &replica)) {
        reconcile(sender, &replica);
        done = replicate(sender, &replica);
    }
    link_close(&sender->link);
    return done;
}

static time_t seconds(void) {
    struct timespec now;
    MUST(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return now.tv_sec;
}

int main(int argc, char **argv) {
    static struct sender sender;
    if (argc != 4)
        errx(2, "usage: sender REPLICA PORT FILE");
    sender.input = fopen(argv[3], "r");
    if (!sender.input)
        err(1, "%s", argv[3]);
    setlinebuf(stdout);
    link_init(&sender.link, sender.ring, sizeof sender.ring, 0);

    for (time_t progress = seconds(); seconds() - progress < PATIENCE_SECONDS;) {
        uint64_t before = sender.settled;
        if (try_connection(&sender, argv[1], argv[2]))
            return 0;
        if (sender.settled > before)
            progress = seconds();
        else
            usleep(RETRY_PAUSE_US);
    }
    errx(1, "no progress for %d s; the outcome is unknown from record %" PRIu64 " on",
         PATIENCE_SECONDS, sender.settled + 1);
}
