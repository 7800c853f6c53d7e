/* What `rfx run` was told to require holds for all work, whatever the program sets. */
#include "rig.h"

/* Both sides run under --require-commit=explicit. */
static void commit_floor_requester(void) {
    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_reflection(qp, RFXDV_STAGE_TIMES));
    struct rfxdv_reflection state;
    OK(rfxdv_query_reflection(qp, &state));
    EQUAL(state.flags, RFXDV_STAGE_TIMES | RFXDV_REQUIRE_COMMIT | RFXDV_REQUIRE_EXPLICIT);
    connect_qp(qp);
    meet();
    OK(post_simple(qp, 1, IBV_WR_SEND, 8));
    EQUAL(COMPLETES(cq, 1, IBV_WC_REM_OP_ERR).vendor_err, RFXDV_REASON_NOT_HELD);
    meet();
}

static void commit_floor_responder(void) {
    struct ibv_qp *qp = new_qp(cq);
    OK(rfxdv_set_commit_mode(qp, RFXDV_COMMIT_POLLED));
    OK(post_receive(connect_qp(qp), 1, piece(0, 8)));
    meet();
    COMPLETES(cq, 1, IBV_WC_WR_FLUSH_ERR);
    meet();
}
PAIRED(commit_floor)

/* Under --digest required. */
static void digest_floor(void) {
    struct ibv_qp *qp = new_qp(cq);
    enum rfxdv_digest_state state;
    OK(rfxdv_set_digest_mode(qp, RFXDV_DIGEST_OFF));
    OK(rfxdv_query_digest(qp, &state));
    EQUAL(state, RFXDV_DIGEST_STATE_PENDING);
}
ALONE(digest_floor)
