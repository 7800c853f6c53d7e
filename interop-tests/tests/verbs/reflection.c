/* Reflection, through rfxdv.h. */
#include "rig.h"

static struct ibv_qp *reflecting_qp(enum rfxdv_commit_mode mode, uint32_t flags) {
    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_commit_mode(qp, mode));
    OK(rfxdv_set_reflection(qp, flags));
    return connect_qp(qp);
}

static struct rfxdv_reflection reflection(struct ibv_qp *qp) {
    struct rfxdv_reflection state;
    OK(rfxdv_query_reflection(qp, &state));
    return state;
}

static void await_guarantee(struct ibv_qp *qp, enum rfxdv_guarantee guarantee) {
    while (reflection(qp).guarantee != guarantee)
        usleep(1000);
}

static void reflection_settings(void) {
    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_reflection(qp, RFXDV_REQUIRE_COMMIT | RFXDV_STAGE_TIMES));
    EQUAL(rfxdv_set_reflection(qp, 1u << 20), EOPNOTSUPP);
    EQUAL(reflection(qp).flags, RFXDV_REQUIRE_COMMIT | RFXDV_STAGE_TIMES);
    EQUAL(reflection(qp).guarantee, RFXDV_GUARANTEE_UNKNOWN);
    EQUAL(rfxdv_query_reflection(qp, NULL), EINVAL);
    EQUAL(rfxdv_poll_stage_times(qp, -1, NULL), -EINVAL);
    EQUAL(rfxdv_poll_stage_times(qp, 0, NULL), 0);
    EQUAL(rfxdv_poll_replies(qp, -1, NULL), -EINVAL);
}
ALONE(reflection_settings)

static void lone_rejects_requester(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_OFF, RFXDV_LONE_REJECTS | RFXDV_STAGE_TIMES);
    await_guarantee(qp, RFXDV_GUARANTEE_COMMITTED);
    for (int id = 1; id <= 3; id++, remote.address += 4096)
        OK(post_simple(qp, id, IBV_WR_RDMA_WRITE, 3000));
    while (reflection(qp).awaiting_verdict < 3)
        usleep(1000);
    meet();
    EQUAL(COMPLETES(cq, 1, IBV_WC_SUCCESS).vendor_err, 0);
    EQUAL(COMPLETES(cq, 2, IBV_WC_REM_OP_ERR).vendor_err, 42);
    COMPLETES(cq, 3, IBV_WC_SUCCESS);
    EQUAL(state_of(qp), IBV_QPS_RTS);

    struct rfxdv_stage_times times[4];
    EQUAL(rfxdv_poll_stage_times(qp, 4, times), 3);
    for (int i = 0; i < 3; i++) {
        const struct rfxdv_stage_times *at = &times[i];
        CHECK(at->id == i + 1u && !at->received);
        CHECK(0 < at->posted_ns && at->posted_ns <= at->first_sent_ns);
        CHECK(0 < at->placed_ns && at->placed_ns < at->seen_ns && at->seen_ns < at->decided_ns);
        CHECK(at->decided_ns - at->placed_ns < at->completed_ns - at->first_sent_ns);
    }
    meet();
}

static void lone_rejects_responder(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_EXPLICIT, RFXDV_LONE_REJECTS);
    meet();
    OK(rfxdv_commit(qp, next_arrival().seq));
    uint64_t rejected = next_arrival().seq;
    OK(rfxdv_reject(qp, rejected, 42));
    EQUAL(rfxdv_reject(qp, rejected, 43), ECANCELED);
    EQUAL(rfxdv_commit(qp, rejected), ECANCELED);
    OK(rfxdv_commit(qp, next_arrival().seq));
    meet();
}
PAIRED(lone_rejects)

static void replies_requester(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_OFF, RFXDV_REPLIES);
    EQUAL(reflection(qp).flags, RFXDV_REPLIES);
    for (int id = 1; id <= 3; id++, remote.address += 4096)
        OK(post_simple(qp, id, IBV_WR_RDMA_WRITE, 3000));
    for (int id = 1; id <= 3; id++)
        COMPLETES(cq, id, IBV_WC_SUCCESS);

    struct rfxdv_reply replies[3];
    EQUAL(rfxdv_poll_replies(qp, 3, replies), 2);
    CHECK(replies[0].wr_id == 1 && replies[0].length == 5 && !memcmp(replies[0].data, "first", 5));
    CHECK(replies[1].wr_id == 3 && replies[1].length == RFXDV_MAX_REPLY);
    fill(buffer, RFXDV_MAX_REPLY, 3);
    CHECK(!memcmp(replies[1].data, buffer, RFXDV_MAX_REPLY));
    meet();
}

static void replies_responder(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_EXPLICIT, 0);
    uint64_t first = next_arrival().seq, second = next_arrival().seq, third = next_arrival().seq;
    fill(buffer, RFXDV_MAX_REPLY, 3);
    EQUAL(rfxdv_commit_reply(qp, third, buffer, RFXDV_MAX_REPLY + 1), EINVAL);
    EQUAL(rfxdv_commit_reply(qp, third, NULL, 1), EINVAL);
    OK(rfxdv_commit_reply(qp, third, buffer, RFXDV_MAX_REPLY));
    fill(buffer, RFXDV_MAX_REPLY, 4);
    EQUAL(rfxdv_commit_reply(qp, third, "again", 5), EINVAL);
    OK(rfxdv_commit_reply(qp, second, NULL, 0));
    OK(rfxdv_commit_reply(qp, first, "first", 5));
    meet();
}
PAIRED(replies)

static void required_commits_requester(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_OFF, RFXDV_REQUIRE_COMMIT);
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    await_guarantee(qp, RFXDV_GUARANTEE_PLACED);
    fill(buffer, 8, 1);
    OK(post_simple(qp, 2, IBV_WR_RDMA_WRITE, 8));
    EQUAL(COMPLETES(cq, 2, IBV_WC_REM_OP_ERR).vendor_err, RFXDV_REASON_NOT_HELD);
    meet();
}

static void required_commits_responder(void) {
    struct ibv_qp *qp = reflecting_qp(RFXDV_COMMIT_EXPLICIT, 0);
    OK(rfxdv_commit(qp, next_arrival().seq));
    OK(rfxdv_set_commit_mode(qp, RFXDV_COMMIT_OFF));
    meet();
    CHECK(zeroed(buffer, 8));
}
PAIRED(required_commits)
