/* The commands that hold ACKs, which only rfx can serve. */
#include "peer.h"

#include <infiniband/rfxdv.h>
#include <inttypes.h>
#include <stdlib.h>

/* hold MODE LIMIT_MS WINDOW */
static void hold(void) {
    struct rfxdv_commit_attr attr = {
        .comp_mask = RFXDV_COMMIT_ATTR_HOLD_LIMIT | RFXDV_COMMIT_ATTR_WINDOW,
    };
    require_zero(rfxdv_set_commit_mode(qp, next_number()), "rfxdv_set_commit_mode");
    attr.hold_limit_ms = next_number();
    attr.window = next_number();
    require_zero(rfxdv_modify_commit(qp, &attr), "rfxdv_modify_commit");
    reply("ok");
}

/* peer_retries RETRY_CNT RNR_RETRY */
static void peer_retries(void) {
    struct rfxdv_commit_attr attr = {
        .comp_mask = RFXDV_COMMIT_ATTR_PEER_RETRY_CNT | RFXDV_COMMIT_ATTR_PEER_RNR_RETRY,
    };
    attr.peer_retry_cnt = next_number();
    attr.peer_rnr_retry = next_number();
    require_zero(rfxdv_modify_commit(qp, &attr), "rfxdv_modify_commit");
    reply("ok");
}

static bool try_arrival(void) {
    struct rfxdv_arrival arrival;
    int count = rfxdv_poll_arrivals(qp->recv_cq, 1, &arrival);
    require(count >= 0, "rfxdv_poll_arrivals");
    if (count == 0)
        return false;
    require(arrival.qp == qp, "an arrival names another QP");
    reply("ok %" PRIu64 " %u %u %" PRIuPTR, arrival.seq, arrival.opcode, arrival.length,
          (uintptr_t)arrival.data);
    return true;
}

/* poll_arrival MILLISECONDS: nothing, or seq, opcode, length, address */
static void poll_arrival(void) {
    await_reply(try_arrival);
}

/* commit SEQ: errno */
static void commit(void) {
    reply("ok %d", rfxdv_commit(qp, next_number()));
}

/* commit_and_exit SEQ: no reply */
static void commit_and_exit(void) {
    exit(rfxdv_commit(qp, next_number()));
}

/* reject SEQ: errno */
static void reject(void) {
    reply("ok %d", rfxdv_reject(qp, next_number(), 0));
}

/* stage SHADOW_LIMIT: stages all of memory */
static void stage(void) {
    struct rfxdv_commit_attr attr = {.comp_mask = RFXDV_COMMIT_ATTR_SHADOW_LIMIT};
    attr.shadow_limit = next_number();
    require_zero(rfxdv_modify_commit(qp, &attr), "rfxdv_modify_commit");
    require_zero(rfxdv_stage_mr(whole_region), "rfxdv_stage_mr");
    reply("ok");
}

/* digest_at ADDRESS LENGTH: the hash of an arrival's bytes */
static void digest_at(void) {
    uintptr_t address = next_number();
    reply_with_digest(address, next_number());
}

/* digests MODE */
static void digests(void) {
    require_zero(rfxdv_set_digest_mode(qp, next_number()), "rfxdv_set_digest_mode");
    reply("ok");
}

const struct command commit_commands[] = {
    {"hold", hold},
    {"peer_retries", peer_retries},
    {"poll_arrival", poll_arrival},
    {"commit", commit},
    {"commit_and_exit", commit_and_exit},
    {"reject", reject},
    {"stage", stage},
    {"digest_at", digest_at},
    {"digests", digests},
    {NULL, NULL},
};
