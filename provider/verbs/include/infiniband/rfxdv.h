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

/* For the calls whose failure changes what a completion means. */
#define RFXDV_MUST_CHECK __attribute__((warn_unused_result))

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
RFXDV_MUST_CHECK int rfxdv_set_commit_mode(struct ibv_qp *qp, enum rfxdv_commit_mode mode);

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
    /* Writable. */
    RFXDV_COMMIT_ATTR_SHADOW_LIMIT = 1 << 8,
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
    /* How many bytes of staged WRITEs may be undecided at once: 64 MiB unless set, and less than
     * 4 GiB. Later ones wait at the peer, and one that is larger by itself fails. */
    uint64_t shadow_limit;
    uint64_t reserved[10];
};

/*
 * Changes the members that attr->comp_mask names: all of them, or on failure none.
 *
 * EINVAL      A value is out of range, or a member is read-only.
 * EOPNOTSUPP  comp_mask has a bit that this library does not know.
 * EBUSY       The mode would change while a message is undecided.
 */
RFXDV_MUST_CHECK int rfxdv_modify_commit(struct ibv_qp *qp, const struct rfxdv_commit_attr *attr);

/* Fills *attr. comp_mask names what is known: the peer's counts are not, until they are set. */
int rfxdv_query_commit(struct ibv_qp *qp, struct rfxdv_commit_attr *attr);

/* A message that has been placed in full and awaits its verdict. */
struct rfxdv_arrival {
    struct ibv_qp *qp;
    /* Names the message in its verdict. Grows by one with each arrival on the queue pair. */
    uint64_t seq;
    /* Where a WRITE's bytes lie. NULL for an empty WRITE, for one whose key this program has since
     * revoked, and for a SEND, whose bytes lie in the buffers of its receive.
     * No later message on this queue pair or its SRQ overwrites them before the verdict.
     * For a staged region it is the WRITE's own shadow buffer, which must not be written. That
     * lasts until a commit or reject of the message, or the queue pair's reset or destruction. */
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
 * Commits the arrival seq, and all before it that have no verdict yet: their work requests complete
 * at the peer with IBV_WC_SUCCESS. The ACK is sent even if the program exits at once. Committing
 * again succeeds.
 *
 * EINVAL     No such arrival has been polled.
 * ECANCELED  It is too late: it or an earlier arrival was rejected, the hold expired, or the queue
 *            pair left its connection. The peer does not see success. Earlier arrivals may have
 *            been committed all the same, and their staged data freed.
 */
RFXDV_MUST_CHECK int rfxdv_commit(struct ibv_qp *qp, uint64_t seq);

/*
 * As rfxdv_commit, for the arrival seq alone: use it where several threads decide. Verdicts take
 * effect in order, so the peer sees this one once all earlier arrivals have theirs, unless one of
 * those ends the connection.
 */
RFXDV_MUST_CHECK int rfxdv_commit_one(struct ibv_qp *qp, uint64_t seq);

/* The longest reply, in bytes. */
#define RFXDV_MAX_REPLY 128

/*
 * As rfxdv_commit_one, with a reply for a peer that has set RFXDV_REPLIES. Any other peer sees a
 * plain commit, and an empty reply is none. The bytes are copied.
 *
 * EINVAL  As for rfxdv_commit. Or the arrival is committed already, so the reply cannot be sent. Or
 *         length is above RFXDV_MAX_REPLY: the arrival then stays undecided.
 */
RFXDV_MUST_CHECK int rfxdv_commit_reply(struct ibv_qp *qp, uint64_t seq, const void *reply,
                                        size_t length);

/*
 * Rejects the arrival seq, so that no commit covers it. Once all earlier arrivals have their
 * verdicts, its work request completes at the peer with IBV_WC_REM_OP_ERR. Unless staged, its bytes
 * stay where they were placed. Later arrivals are void and the queue pair enters the error state,
 * unless both ends set RFXDV_LONE_REJECTS. The reason is the program's own code. An rfx peer finds
 * it in ibv_wc.vendor_err; a stock peer does not.
 *
 * EINVAL     No such message has arrived, or it is committed already. Or the reason is above
 *            RFXDV_REASON_MAX: the arrival is then rejected all the same, with reason 0.
 * ECANCELED  It is too late, as for rfxdv_commit.
 */
RFXDV_MUST_CHECK int rfxdv_reject(struct ibv_qp *qp, uint64_t seq, uint32_t reason);

/* ibv_wc.vendor_err of a SEND or WRITE that failed. 0 is no reason, and the codes up to
 * RFXDV_REASON_MAX are those that the peer's program gave rfxdv_reject. */
#define RFXDV_REASON_MAX 0xfffffeffu
/* The peer's program dropped the arrival without a verdict. The outcome is unknown. */
#define RFXDV_REASON_DROPPED 0xffffff00u
/* It had no verdict within the peer's hold limit. */
#define RFXDV_REASON_EXPIRED 0xffffff01u
/* It required a commit, and the peer's mode would have acknowledged it without one. */
#define RFXDV_REASON_NOT_HELD 0xffffff02u
/* It required a commit, and the peer is a stock device, has reflection off, or does not answer. */
#define RFXDV_REASON_NO_REFLECTION 0xffffff03u
/* Its bytes changed on the way. */
#define RFXDV_REASON_DIGEST_MISMATCH 0xffffff04u

enum rfxdv_reflection_flags {
    /* A SEND or WRITE fails with IBV_WC_REM_OP_ERR unless the peer's program commits it. */
    RFXDV_REQUIRE_COMMIT = 1 << 0,
    /* Where both ends set it, a reject fails only its own work request, signalled or not, and both
     * queue pairs carry on. The message's receive, if not yet polled, completes as flushed. */
    RFXDV_LONE_REJECTS = 1 << 1,
    /* Keep times for rfxdv_poll_stage_times. */
    RFXDV_STAGE_TIMES = 1 << 2,
    /* As RFXDV_REQUIRE_COMMIT, and the peer's mode must be explicit: a poll is not enough. */
    RFXDV_REQUIRE_EXPLICIT = 1 << 3,
    /* Keep replies for rfxdv_poll_replies. None is ever dropped: while as many are untaken as the
     * send queue has room for work, ibv_post_send fails with ENOMEM. */
    RFXDV_REPLIES = 1 << 4,
};

/*
 * Replaces the flags of an RC queue pair, in any state. Work keeps those that it was posted under.
 * With any flag, it is sent only once the peer has answered, or has been silent for about 6 s.
 * What `rfx run --require-commit` requires stays required, whatever the flags.
 *
 * EINVAL      The queue pair is not RC.
 * EOPNOTSUPP  A flag is unknown.
 */
RFXDV_MUST_CHECK int rfxdv_set_reflection(struct ibv_qp *qp, uint32_t flags);

/* What the success of a SEND or WRITE means. */
enum rfxdv_guarantee {
    /* The peer has not told, and a stock peer never does. Rely only on "placed". */
    RFXDV_GUARANTEE_UNKNOWN = 0,
    RFXDV_GUARANTEE_PLACED = 1,
    /* The peer's program polled its receive completion. A plain WRITE was only placed. */
    RFXDV_GUARANTEE_POLLED = 2,
    RFXDV_GUARANTEE_COMMITTED = 3,
};

struct rfxdv_reflection {
    /* enum rfxdv_reflection_flags. */
    uint32_t flags;
    /* enum rfxdv_guarantee, by the mode that the peer last told. The peer can change its mode, and
     * that news can be late or lost: only RFXDV_REQUIRE_COMMIT is binding. */
    uint32_t guarantee;
    /* How many of our messages the peer has reported as placed and not yet decided. */
    uint32_t awaiting_verdict;
    uint32_t reserved32;
    uint64_t reserved[6];
};

int rfxdv_query_reflection(struct ibv_qp *qp, struct rfxdv_reflection *reflection);

/* What the peer's program gave rfxdv_commit_reply. */
struct rfxdv_reply {
    /* Of the SEND or WRITE that it answers. */
    uint64_t wr_id;
    uint32_t length;
    uint32_t reserved32;
    uint8_t data[RFXDV_MAX_REPLY];
    uint64_t reserved[2];
};

/*
 * Takes up to max replies, in the order of their work requests. A reply is here before its work
 * completes, signalled or not. So under RFXDV_REQUIRE_COMMIT, work that has succeeded and left none
 * was committed without one.
 * Replies outlast an error of the queue pair, but not its reset.
 *
 * Returns how many it took, or a negative errno: -EINVAL if max is negative.
 */
int rfxdv_poll_replies(struct ibv_qp *qp, int max, struct rfxdv_reply *replies);

/* When a SEND or WRITE passed each stage; 0 if it skipped one, or that is not known. Subtract only
 * times of one clock. */
struct rfxdv_stage_times {
    /* The wr_id of a message that was sent, or the seq of one that was received and held. */
    uint64_t id;
    uint32_t received;
    uint32_t reserved32;
    /* On the sending device's clock. */
    uint64_t posted_ns;
    uint64_t first_sent_ns;
    uint64_t completed_ns;
    /* On the receiving device's clock. A sender learns them only from an rfx peer. */
    uint64_t placed_ns;
    uint64_t seen_ns;
    uint64_t decided_ns;
    uint64_t reserved[8];
};

/*
 * Takes the times of up to max messages that have ended: those that were sent first, and each kind
 * oldest first. The queue pair keeps the newest 4096 of each kind.
 *
 * Returns how many it took, or a negative errno: -EINVAL if max is negative.
 */
int rfxdv_poll_stage_times(struct ibv_qp *qp, int max, struct rfxdv_stage_times *times);

/*
 * A range that awaits a large transfer on a UC queue pair, and knows which chunks have arrived.
 * In its bitmaps, bit i % 8 of byte i / 8 is set if every byte of chunk i is in place.
 */
struct rfxdv_transfer {
    struct ibv_context *context;
    /* Where the peer is to WRITE the range's first byte. The key is this transfer's alone, so a
     * late packet of an earlier transfer can neither count nor change a byte. */
    uint64_t remote_addr;
    uint32_t rkey;
    uint32_t chunks;
    /* In bytes. */
    uint32_t bitmap_size;
    uint32_t reserved32;
    uint64_t reserved[4];
};

/*
 * Lets the peer of qp WRITE to range, which is from 1 byte to 2 GiB long, and tracks it in chunks
 * of chunk_size, a multiple of 4096. The region needs IBV_ACCESS_LOCAL_WRITE and
 * IBV_ACCESS_MW_BIND, and cannot be deregistered until the transfer is destroyed.
 *
 * The peer may use rfxdv_post_chunks, or any device's ordinary WRITEs, provided that they start
 * at multiples of 256 bytes and end at one or with the range.
 *
 * Returns NULL on failure, and sets errno:
 * EINVAL  qp is not UC, or the range or chunk_size is not as above.
 * ENOMEM  The queue pair has 64 transfers already.
 */
struct rfxdv_transfer *rfxdv_create_transfer(struct ibv_qp *qp, const struct ibv_sge *range,
                                             uint32_t chunk_size);

/*
 * Sleeps until the transfer is complete, or until nothing new has arrived for quiet_us since the
 * call; with 0 it never sleeps. Then fills in the bitmap, unless size is 0.
 *
 * Returns how many chunks are missing, or a negative errno: -EINVAL if size is too small.
 */
int rfxdv_wait_transfer(struct rfxdv_transfer *transfer, uint32_t quiet_us, uint8_t *bitmap,
                        size_t size);

/* Revokes the key. Until then, a repeated packet is placed again. No thread may be waiting. */
int rfxdv_destroy_transfer(struct rfxdv_transfer *transfer);

/*
 * Posts wr, an IBV_WR_RDMA_WRITE of one element on a UC queue pair, but sends only the chunks that
 * the bitmap `arrived` lacks: all of them if size is 0. Every packet is a standard WRITE of its
 * own, so losing one voids no other. The request completes once, when the last has been sent.
 *
 * EINVAL  wr is anything else, is inline or has a next; or size is neither 0 nor the transfer's
 *         bitmap_size.
 * ENOMEM  The send queue is full.
 */
int rfxdv_post_chunks(struct ibv_qp *qp, const struct ibv_send_wr *wr, uint32_t chunk_size,
                      const uint8_t *arrived, size_t size);

/*
 * Makes every WRITE to the region, and to windows on it, appear whole or not at all. Call it before
 * a peer has the key. It lasts until the region is deregistered, and ibv_rereg_mr then fails.
 *
 * A WRITE lands in a shadow buffer. In explicit mode the program reads it through its arrival, and
 * only rfxdv_commit publishes it. In the other modes it is published when its last packet arrives.
 * A peer's READ sees the region as it was at one moment, and so do the calls below. Plain loads
 * from the region are whole only while nothing is being published, and plain stores never are.
 */
RFXDV_MUST_CHECK int rfxdv_stage_mr(struct ibv_mr *mr);

/*
 * Copy length bytes out of or into a staged region, in one step. offset counts from the region's
 * first byte, and the buffer must lie outside the region.
 *
 * EINVAL  The region is not staged, or the range is not inside it.
 * EFAULT  A page there is unmapped or protected, or a region that is written lacks local write.
 */
int rfxdv_read_mr(struct ibv_mr *mr, size_t offset, void *into, size_t length);
int rfxdv_write_mr(struct ibv_mr *mr, size_t offset, const void *from, size_t length);

/* Part of a staged region, as it was when the guard was opened. */
struct rfxdv_guard {
    struct ibv_context *context;
};

/*
 * Holds a range of a staged region still, for a reader that needs several looks at it. A guard is
 * no lock: commits go on, also from this thread, and the bytes that they replace are kept for it.
 *
 * Returns NULL and sets errno on failure: EINVAL as for rfxdv_read_mr.
 */
struct rfxdv_guard *rfxdv_open_guard(struct ibv_mr *mr, size_t offset, size_t length);

/*
 * As rfxdv_read_mr. offset still counts from the region's first byte.
 *
 * EINVAL  The range is not inside the guard's.
 * ESTALE  The region would have had to keep more than 64 MiB of old bytes. Open a new guard.
 * EFAULT  The region has been deregistered.
 */
int rfxdv_read_guard(struct rfxdv_guard *guard, size_t offset, void *into, size_t length);
int rfxdv_close_guard(struct rfxdv_guard *guard);

/* Whether an RC queue pair's messages are checked from one memory to the other. */
enum rfxdv_digest_mode {
    /* It sends no digests. Those that the peer sends are still checked. */
    RFXDV_DIGEST_OFF = 0,
    /* Its requests carry digests if the peer can check them, and wait until that is known. What it
     * receives without a digest is read back and compared with the packet. */
    RFXDV_DIGEST_ON = 1,
    /* As ON, but a request without a digest fails: its own with IBV_WC_LOC_QP_OP_ERR, and the
     * peer's with IBV_WC_REM_OP_ERR. */
    RFXDV_DIGEST_REQUIRED = 2,
};

/*
 * Sets the mode, in any queue pair state. Set before RTR, no message escapes it. A mismatch fails
 * the work request and the queue pair, and the end that finds it gets IBV_EVENT_QP_FATAL.
 * Under `rfx run --digest required` the mode stays REQUIRED.
 *
 * EINVAL  The mode is unknown, or the queue pair is not RC.
 */
RFXDV_MUST_CHECK int rfxdv_set_digest_mode(struct ibv_qp *qp, enum rfxdv_digest_mode mode);

/* What protects a queue pair's requests now. */
enum rfxdv_digest_state {
    /* Only the ICRC: the mode is off. */
    RFXDV_DIGEST_STATE_OFF = 0,
    /* The peer has not answered yet. Requests wait. */
    RFXDV_DIGEST_STATE_PENDING = 1,
    /* The peer checks no digests, so all that is left is to read back what is received. */
    RFXDV_DIGEST_STATE_READ_BACK = 2,
    /* Each carries a digest, and the peer checks it. */
    RFXDV_DIGEST_STATE_END_TO_END = 3,
};

int rfxdv_query_digest(struct ibv_qp *qp, enum rfxdv_digest_state *state);

enum rfxdv_congestion_attr_mask {
    RFXDV_CONGESTION_ATTR_ECN = 1 << 0,
    /* The members that start with cnp_, and those that start with dcqcn_. */
    RFXDV_CONGESTION_ATTR_CNP = 1 << 1,
    RFXDV_CONGESTION_ATTR_DCQCN = 1 << 2,
    /* Read-only. */
    RFXDV_CONGESTION_ATTR_PACED_RATE = 1 << 3,
};

/* How a queue pair answers congestion. For a fixed limit, use ibv_modify_qp_rate_limit. */
struct rfxdv_congestion_attr {
    /* Which members below are valid: enum rfxdv_congestion_attr_mask. */
    uint64_t comp_mask;
    /* 1 if frames are sent ECN-capable and CNPs lower the rate, or else 0. */
    uint32_t ecn;
    /* The least time between two CNPs to the peer, and their DSCP. */
    uint32_t cnp_interval_us;
    uint32_t cnp_dscp;
    /* The rate that the first CNP cuts from, and the least that cuts leave. */
    uint32_t dcqcn_line_rate_mbps;
    uint32_t dcqcn_min_rate_mbps;
    /* The least time between two cuts. Each takes alpha / 2 of the rate. */
    uint32_t dcqcn_cut_interval_us;
    /* How often alpha is updated, and the weight of each update in 1024ths. */
    uint32_t dcqcn_alpha_period_us;
    uint32_t dcqcn_alpha_gain;
    /* How often the rate rises while no CNP comes, and its first and later steps. */
    uint32_t dcqcn_increase_period_us;
    uint32_t dcqcn_additive_step_mbps;
    uint32_t dcqcn_hyper_step_mbps;
    /* The rate that a limit or congestion holds the queue pair to now. 0 at full rate. */
    uint32_t paced_rate_kbps;
    uint64_t reserved[9];
};

/*
 * Changes the members that attr->comp_mask names, in any queue pair state: all of them, or on
 * failure none. They outlast a reset. To change one of a group, query the rest first.
 *
 * EINVAL      A value is out of range, or a member is read-only.
 * EOPNOTSUPP  comp_mask has a bit that this library does not know.
 */
int rfxdv_modify_congestion(struct ibv_qp *qp, const struct rfxdv_congestion_attr *attr);

/* Fills *attr. */
int rfxdv_query_congestion(struct ibv_qp *qp, struct rfxdv_congestion_attr *attr);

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
