/* Staged regions and digests, through rfxdv.h. The writer to a staged region uses stock verbs. */
#include "rig.h"

enum {
    RECORD = 5000
};

static void staged_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    for (int id = 1; id <= 2; id++) {
        fill(buffer, RECORD, id);
        OK(post_simple(qp, id, IBV_WR_RDMA_WRITE, RECORD));
        COMPLETES(cq, id, id == 1 ? IBV_WC_SUCCESS : IBV_WC_REM_OP_ERR);
    }
    meet();
}

static void staged_responder(void) {
    uint8_t copy[RECORD];
    EQUAL(rfxdv_read_mr(mr, 0, copy, RECORD), EINVAL);
    REFUSED(rfxdv_open_guard(mr, 0, RECORD), EINVAL);
    EQUAL(rfxdv_stage_mr(NULL), EINVAL);
    OK(rfxdv_stage_mr(mr));
    EQUAL(rfxdv_read_mr(mr, BUFFER, copy, 1), EINVAL);
    EQUAL(rfxdv_read_mr(mr, 0, NULL, 1), EINVAL);
    REFUSED(rfxdv_open_guard(mr, 1, SIZE_MAX), EINVAL);
    CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ANY_ACCESS) != 0);

    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_commit_mode(qp, RFXDV_COMMIT_EXPLICIT));
    connect_qp(qp);
    struct rfxdv_arrival arrival = next_arrival();
    CHECK(filled(arrival.data, RECORD, 1) && zeroed(buffer, BUFFER));

    struct rfxdv_guard *guard = rfxdv_open_guard(mr, 0, RECORD);
    OK(rfxdv_commit(qp, arrival.seq));
    CHECK(filled(buffer, RECORD, 1));
    OK(rfxdv_read_guard(guard, 0, copy, RECORD));
    CHECK(zeroed(copy, RECORD));
    EQUAL(rfxdv_read_guard(guard, 1, copy, RECORD), EINVAL);
    OK(rfxdv_close_guard(guard));

    arrival = next_arrival();
    CHECK(filled(arrival.data, RECORD, 2));
    OK(rfxdv_reject(qp, arrival.seq, 0));
    OK(rfxdv_read_mr(mr, 0, copy, RECORD));
    CHECK(filled(copy, RECORD, 1));
    OK(rfxdv_write_mr(mr, RECORD, copy, RECORD));
    CHECK(filled(buffer + RECORD, RECORD, 1));
    meet();
}
PAIRED(staged)

static void shadow_outlives_failure_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    fill(buffer, BUFFER, 1);
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, BUFFER));
    COMPLETES(cq, 1, IBV_WC_REM_INV_REQ_ERR);
    meet();
}

static void shadow_outlives_failure_responder(void) {
    struct ibv_qp *qp = new_qp(cq);
    struct rfxdv_commit_attr attr = {
        .comp_mask = RFXDV_COMMIT_ATTR_MODE | RFXDV_COMMIT_ATTR_SHADOW_LIMIT,
        .mode = RFXDV_COMMIT_EXPLICIT,
        .shadow_limit = BUFFER,
    };
    OK(rfxdv_modify_commit(qp, &attr));
    OK(rfxdv_query_commit(qp, &attr));
    EQUAL(attr.shadow_limit, BUFFER);
    OK(rfxdv_stage_mr(mr));
    connect_qp(qp);
    struct rfxdv_arrival arrival = next_arrival();
    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    meet();
    EQUAL(rfxdv_commit(qp, arrival.seq), ECANCELED);
    CHECK(filled(arrival.data, BUFFER, 1) && zeroed(buffer, BUFFER));
}
PAIRED(shadow_outlives_failure)

static enum rfxdv_digest_state digest_state(struct ibv_qp *qp) {
    enum rfxdv_digest_state state;
    OK(rfxdv_query_digest(qp, &state));
    return state;
}

static struct ibv_qp *requiring_digests(void) {
    struct ibv_qp *qp = new_qp(cq);
    EQUAL(digest_state(qp), RFXDV_DIGEST_STATE_OFF);
    EQUAL(rfxdv_set_digest_mode(qp, 3), EINVAL);
    OK(rfxdv_set_digest_mode(qp, RFXDV_DIGEST_REQUIRED));
    EQUAL(digest_state(qp), RFXDV_DIGEST_STATE_PENDING);
    return connect_qp(qp);
}

static void digests_requester(void) {
    struct ibv_qp *qp = requiring_digests();
    fill(buffer, BUFFER, 1);
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, BUFFER));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    EQUAL(digest_state(qp), RFXDV_DIGEST_STATE_END_TO_END);
    fill(buffer, BUFFER, 2);
    OK(post_simple(qp, 2, IBV_WR_RDMA_READ, BUFFER));
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
    CHECK(filled(buffer, BUFFER, 1));
    meet();
}

static void digests_responder(void) {
    OK(rfxdv_stage_mr(mr));
    requiring_digests();
    meet();
    CHECK(filled(buffer, BUFFER, 1));
}
PAIRED(digests)

static void digests_missing_requester(void) {
    OK(post_simple(requiring_digests(), 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_LOC_QP_OP_ERR);
    meet();
}

static void digests_missing_responder(void) {
    connect_qp(new_qp(cq));
    meet();
}
PAIRED(digests_missing)
