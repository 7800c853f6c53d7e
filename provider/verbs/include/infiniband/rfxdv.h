/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * rfx's additions to libibverbs: a responder whose ACK waits for the program's verdict, so that
 * an unmodified requester's completion means "committed".
 *
 * Link with -lrfx -libverbs, and start the program with `rfx run`.
 *
 * Unless it says otherwise, a function returns 0 or a positive errno. Every function may be
 * called from any thread. Each fails with EOPNOTSUPP on an object of another vendor's device, and
 * with EINVAL if a pointer is NULL.
 *
 * Structures keep their size for ever: new members take the place of reserved ones.
 */
#ifndef INFINIBAND_RFXDV_H
#define INFINIBAND_RFXDV_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Whether the device is rfx's, so that the functions below work on its objects. */
bool rfxdv_is_supported(struct ibv_device *device);

/* When a message that a queue pair receives is committed, and so acknowledged. */
enum rfxdv_commit_mode {
    /* When it is placed: plain RoCE. */
    RFXDV_COMMIT_OFF = 0,
    /* When ibv_poll_cq returns its receive completion. A plain WRITE has none: it is committed
     * once it is placed and the messages before it are committed. */
    RFXDV_COMMIT_POLLED = 1,
    /* When the program calls rfxdv_commit. Every SEND and WRITE is reported as an arrival. */
    RFXDV_COMMIT_EXPLICIT = 2,
};

/*
 * Sets the mode, in any queue pair state. Set before RTR, no message escapes it.
 *
 * EINVAL  The mode is unknown.
 * EBUSY   A message is undecided.
 */
int rfxdv_set_commit_mode(struct ibv_qp *qp, enum rfxdv_commit_mode mode);

enum rfxdv_commit_attr_mask {
    RFXDV_COMMIT_ATTR_MODE = 1 << 0,
    RFXDV_COMMIT_ATTR_HOLD_LIMIT = 1 << 1,
    RFXDV_COMMIT_ATTR_KEEP_ALIVE = 1 << 2,
    RFXDV_COMMIT_ATTR_WINDOW = 1 << 3,
    RFXDV_COMMIT_ATTR_PEER_RETRY_CNT = 1 << 4,
    RFXDV_COMMIT_ATTR_PEER_RNR_RETRY = 1 << 5,
    /* Read-only. */
    RFXDV_COMMIT_ATTR_PEER_WAIT = 1 << 6,
    RFXDV_COMMIT_ATTR_UNDECIDED = 1 << 7,
};

struct rfxdv_commit_attr {
    /* Which members below are valid: enum rfxdv_commit_attr_mask. */
    uint64_t comp_mask;
    /* enum rfxdv_commit_mode. */
    uint32_t mode;
    /* How long a message may stay undecided before it fails, and the queue pair with it. */
    uint32_t hold_limit_ms;
    /* How often the peer is told to keep waiting. At least 100, and well below the peer's
     * timeout. 0 chooses 16 ms, or a quarter of this queue pair's own timeout if that is less. */
    uint32_t keep_alive_us;
    /* How many messages may be undecided at once, from 1 to 65536. Later ones wait at the peer. */
    uint32_t window;
    /* The retry_cnt and rnr_retry (0 to 7) of the peer's queue pair. The wire does not carry
     * them, and knowing them lets a hold recover from more loss. */
    uint32_t peer_retry_cnt;
    uint32_t peer_rnr_retry;
    /* How long any kind of peer is expected to wait for a verdict, if its timeout equals this
     * queue pair's. rxe and rfx wait longer: up to the hold limit. */
    uint32_t peer_wait_ms;
    /* How many messages await a verdict now. */
    uint32_t undecided;
    uint64_t reserved[11];
};

/*
 * Changes the members that attr->comp_mask names: all of them, or on failure none.
 *
 * EINVAL      A value is out of range, or a member is read-only.
 * EOPNOTSUPP  comp_mask has a bit that this library does not know.
 * EBUSY       The mode would change while a message is undecided.
 */
int rfxdv_modify_commit(struct ibv_qp *qp, const struct rfxdv_commit_attr *attr);

/* Fills *attr. comp_mask names what is known: the peer's counts are not, until they are set. */
int rfxdv_query_commit(struct ibv_qp *qp, struct rfxdv_commit_attr *attr);

/* A message that has been placed in full and awaits its verdict. */
struct rfxdv_arrival {
    struct ibv_qp *qp;
    /* Names the message in its verdict. Grows by one with each arrival on the queue pair. */
    uint64_t seq;
    /* Where a WRITE's bytes lie. NULL for an empty WRITE, for one whose key this program has since
     * revoked, and for a SEND, whose bytes lie in the buffers of its receive.
     * A later WRITE can overwrite them even before the verdict. */
    void *data;
    /* The wr_id of the receive that the message consumed. 0 for IBV_WR_RDMA_WRITE. */
    uint64_t wr_id;
    /* What the peer posted: IBV_WR_SEND, IBV_WR_RDMA_WRITE, or either _WITH_IMM. */
    enum ibv_wr_opcode opcode;
    uint32_t length;
    /* In network byte order. 0 unless the opcode is _WITH_IMM. */
    __be32 imm_data;
    uint32_t reserved32;
    uint64_t reserved[10];
};

/*
 * Takes up to max arrivals, oldest first, from the explicit-mode queue pairs whose receive
 * completion queue is recv_cq. Receive completions still come from ibv_poll_cq. An arrival wakes
 * an armed completion channel as a completion does; that of a plain WRITE counts as solicited.
 *
 * Returns how many it took, or a negative errno: -EINVAL if max is negative.
 *
 * A verdict must never wait for a later message: the peer may be unable to send one until then.
 */
int rfxdv_poll_arrivals(struct ibv_cq *recv_cq, int max, struct rfxdv_arrival *arrivals);

/*
 * Commits the arrival seq and all before it: their work requests complete at the peer with
 * IBV_WC_SUCCESS. The ACK is sent even if the program exits at once. Committing again succeeds.
 *
 * EINVAL     No such arrival has been polled.
 * ECANCELED  It is too late: the hold expired, an earlier arrival was rejected, or the queue pair
 *            left its connection. The peer does not see success.
 */
int rfxdv_commit(struct ibv_qp *qp, uint64_t seq);

/*
 * Rejects the oldest undecided arrival: its work request completes at the peer with
 * IBV_WC_REM_OP_ERR. Its bytes stay where they were placed. This is final: later arrivals are
 * void, and the queue pair enters the error state. The reason is the program's own code; a
 * standard NAK has no room for it, so the peer does not learn it.
 *
 * EINVAL     seq is not the oldest undecided arrival, or has not been polled.
 * ECANCELED  It is too late, as for rfxdv_commit.
 */
int rfxdv_reject(struct ibv_qp *qp, uint64_t seq, uint32_t reason);

struct rfxdv_counter {
    char name[56]; /* NUL-terminated */
    uint64_t value;
};

/*
 * Reads up to max of the device's counters, which all contexts of the process share. Find one by
 * its name: their number and order can change between releases.
 *
 * Returns how many the device has, which may exceed max, or a negative errno: -EINVAL if max is
 * negative. counters may be NULL if max is 0.
 */
int rfxdv_read_counters(struct ibv_context *context, int max, struct rfxdv_counter *counters);

#ifdef __cplusplus
}
#endif

#endif
