/* The test removes the interface after the first line, and makes it anew after the second. */
#include "../verbs/rig.h"

#include <rdma/rdma_cma.h>

static void say(const char *line) {
    CHECK(puts(line) > 0 && !fflush(stdout));
}

static void await_failure(struct ibv_qp *qp) {
    struct ibv_async_event event;
    do {
        OK(ibv_get_async_event(context, &event));
        ibv_ack_async_event(&event);
    } while (event.event_type != IBV_EVENT_DEVICE_FATAL);
    COMPLETES(cq, 1, IBV_WC_WR_FLUSH_ERR);
    EQUAL(state_of(qp), IBV_QPS_ERR);
    meet();
}

static struct ibv_qp *receiving_qp(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(post_receive(qp, 1, piece(0, BUFFER)));
    meet();
    return qp;
}

/* It still has the failed device, through a context and an ID, when it opens the new one. */
static void removal_requester(void) {
    struct rdma_cm_id *listener;
    OK(rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    OK(rdma_listen(listener, 1));
    struct ibv_qp *qp = receiving_qp();
    say("connected");
    await_failure(qp);
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(listener->channel, &event));
    EQUAL(event->event, RDMA_CM_EVENT_DEVICE_REMOVAL);
    OK(rdma_ack_cm_event(event));
    say("failed");
    EQUAL(getchar(), '\n');
    meet();

    struct ibv_context *failed = context;
    set_up();
    OK(rdma_destroy_id(listener));
    OK(ibv_close_device(failed));
    qp = receiving_qp();
    fill(buffer, 5000, 7);
    OK(post_simple(qp, 2, IBV_WR_SEND, 5000));
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
}

static void removal_responder(void) {
    await_failure(receiving_qp());
    OK(ibv_close_device(context));
    meet();

    set_up();
    receiving_qp();
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    CHECK(filled(buffer, 5000, 7));
}
PAIRED(removal)
