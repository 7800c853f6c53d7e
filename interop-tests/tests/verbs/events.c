/* Completion channels and asynchronous events. */
#include "rig.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

/* A receive posted to it completes at once, as flushed. */
static struct ibv_qp *failed_qp(struct ibv_cq *completions) {
    struct ibv_qp *qp = new_qp(completions);
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    return qp;
}

static void notify(struct ibv_qp *failed) {
    OK(ibv_req_notify_cq(failed->recv_cq, 0));
    OK(post_receive(failed, 1, piece(0, 1)));
    COMPLETES(failed->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
}

static struct ibv_cq *next_notified(void) {
    struct ibv_cq *notified;
    void *cookie;
    OK(ibv_get_cq_event(channel, &notified, &cookie));
    CHECK(cookie == notified->cq_context);
    ibv_ack_cq_events(notified, 1);
    return notified;
}

static void shared_channel(void) {
    struct ibv_cq *second = ibv_create_cq(context, 4, NULL, channel, 0), *none;
    struct ibv_qp *a = failed_qp(cq), *b = failed_qp(second);
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    EQUAL(ibv_get_cq_event(channel, &none, &(void *){0}), -1);
    EQUAL(errno, EAGAIN);

    /* Far more than a socket holds, and nobody is reading. */
    enum {
        ROUNDS = 2000
    };
    for (int i = 0; i < ROUNDS; i++) {
        notify(a);
        notify(b);
    }
    for (int i = 0; i < ROUNDS / 2; i++)
        CHECK(next_notified() == cq && next_notified() == second);

    OK(ibv_destroy_qp(b));
    OK(ibv_destroy_cq(second));
    for (int i = 0; i < ROUNDS / 2; i++)
        CHECK(readable(channel->fd) && next_notified() == cq);
    CHECK(!readable(channel->fd));

    /* One event for each arming. */
    OK(post_receive(a, 1, piece(0, 1)));
    CHECK(!readable(channel->fd));
}
ALONE(shared_channel)

/* Arms the queue, and returns how many events there are then. */
static int events_on_arming(bool solicited_only) {
    int events = 0;
    OK(ibv_req_notify_cq(cq, solicited_only));
    for (; readable(channel->fd); events++)
        CHECK(next_notified() == cq);
    return events;
}

static void arming_a_queue_with_entries(void) {
    struct ibv_qp *qp = failed_qp(cq);
    OK(post_receive(qp, 1, piece(0, 1)));
    OK(post_receive(qp, 2, piece(0, 1)));
    EQUAL(events_on_arming(false), 1);
    /* A poll has left one behind. */
    COMPLETES(cq, 1, IBV_WC_WR_FLUSH_ERR);
    EQUAL(events_on_arming(false), 1);
    /* One has come since the event, and a failure counts as solicited. */
    OK(post_receive(qp, 3, piece(0, 1)));
    EQUAL(events_on_arming(true), 1);
    /* The usual order is to take the event, arm, and only then poll. That costs no second event. */
    EQUAL(events_on_arming(false), 0);
    COMPLETES(cq, 2, IBV_WC_WR_FLUSH_ERR);
    COMPLETES(cq, 3, IBV_WC_WR_FLUSH_ERR);
    EQUAL(events_on_arming(false), 0);
    OK(post_receive(qp, 4, piece(0, 1)));
    CHECK(next_notified() == cq && !readable(channel->fd));
}
ALONE(arming_a_queue_with_entries)

static void channel_closed_by_the_program(void) {
    struct ibv_qp *qp = failed_qp(cq);
    OK(close(channel->fd));
    notify(qp);
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(cq));
}
ALONE(channel_closed_by_the_program)

static void *notify_while_cancelled(void *failed) {
    pthread_cancel(pthread_self());
    notify(failed);
    pthread_testcancel();
    return NULL;
}

static void cancelled_thread(void) {
    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, NULL, notify_while_cancelled, failed_qp(cq)));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && next_notified() == cq);
}
ALONE(cancelled_thread)

static atomic_bool finished;

/* Bulk, a failure with its event and its flight record, and flushed work. */
static void *transfer_while_cancelled(void *qp) {
    pthread_cancel(pthread_self());
    struct ibv_sge unregistered = {.length = 8, .lkey = 1};
    for (uint64_t id = 0; id < 20; id++) {
        OK(post_simple(qp, id, id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 50000));
        COMPLETES(cq, id, IBV_WC_SUCCESS);
    }
    OK(post_receive(qp, 21, piece(0, 8)));
    OK(post(qp, request(20, IBV_WR_SEND, &unregistered)));
    COMPLETES(cq, 20, IBV_WC_LOC_PROT_ERR);
    COMPLETES(cq, 21, IBV_WC_WR_FLUSH_ERR);
    finished = true;
    pthread_testcancel();
    return NULL;
}

static void no_verb_is_a_cancellation_point_requester(void) {
    pthread_t thread;
    void *result;
    OK(ibv_req_notify_cq(cq, 0));
    OK(pthread_create(&thread, NULL, transfer_while_cancelled, connect_qp(new_qp(cq))));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && finished);
    meet();
}

static void no_verb_is_a_cancellation_point_responder(void) {
    connect_qp(new_qp(cq));
    meet();
}
PAIRED(no_verb_is_a_cancellation_point)

static atomic_bool destroyed;

static void *destroy_cq(void *queue) {
    OK(ibv_destroy_cq(queue));
    destroyed = true;
    return NULL;
}

static void destroy_waits_for_acks(void) {
    struct ibv_qp *qp = failed_qp(cq);
    notify(qp);
    OK(ibv_destroy_qp(qp));
    struct ibv_cq *notified;
    OK(ibv_get_cq_event(channel, &notified, &(void *){0}));

    pthread_t thread;
    OK(pthread_create(&thread, NULL, destroy_cq, cq));
    usleep(100 * 1000);
    CHECK(!destroyed);
    ibv_ack_cq_events(cq, 1);
    OK(pthread_join(thread, NULL));
}
ALONE(destroy_waits_for_acks)

static struct ibv_qp *overrun(void) {
    struct ibv_cq *small = ibv_create_cq(context, 2, NULL, NULL, 0);
    struct ibv_qp *qp = failed_qp(small);
    for (int i = 0; i <= small->cqe; i++)
        OK(post_receive(qp, i, piece(0, 1)));
    return qp;
}

static void cq_overrun(void) {
    struct ibv_cq *overrun_cq = overrun()->recv_cq;
    expect_event(IBV_EVENT_CQ_ERR, overrun_cq);
    int polled;
    while ((polled = ibv_poll_cq(overrun_cq, 1, &(struct ibv_wc){0})) > 0)
        ;
    CHECK(polled < 0);
}
ALONE(cq_overrun)

static void no_event_outlives_its_object(void) {
    struct ibv_qp *qp = overrun();
    struct ibv_cq *overrun_cq = qp->recv_cq;
    CHECK(readable(context->async_fd));
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(overrun_cq));
    CHECK(!readable(context->async_fd));
}
ALONE(no_event_outlives_its_object)

static void solicited_only_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    meet();
    OK(post_simple(qp, 1, IBV_WR_SEND, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    meet();
    meet();
    struct ibv_sge element = piece(0, 8);
    struct ibv_send_wr wr = request(2, IBV_WR_SEND, &element);
    wr.send_flags |= IBV_SEND_SOLICITED;
    OK(post(qp, wr));
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
}

static void solicited_only_responder(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(post_receive(qp, 1, piece(0, 8)));
    OK(post_receive(qp, 2, piece(0, 8)));
    OK(ibv_req_notify_cq(cq, 1));
    meet();
    meet();
    CHECK(!readable(channel->fd));
    meet();
    CHECK(next_notified() == cq);
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    COMPLETES(cq, 2, IBV_WC_SUCCESS);
}
PAIRED(solicited_only)

static void arming_after_messages_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    for (int id = 1; id <= 2; id++) {
        meet();
        struct ibv_sge element = piece(0, 8);
        struct ibv_send_wr wr = request(id, IBV_WR_SEND, &element);
        wr.send_flags |= id == 2 ? IBV_SEND_SOLICITED : 0;
        OK(post(qp, wr));
        COMPLETES(cq, id, IBV_WC_SUCCESS);
        meet();
    }
}

static void arming_after_messages_responder(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(post_receive(qp, 1, piece(0, 8)));
    OK(post_receive(qp, 2, piece(0, 8)));
    meet();
    meet();
    EQUAL(events_on_arming(true), 0);
    EQUAL(events_on_arming(false), 1);
    meet();
    meet();
    EQUAL(events_on_arming(true), 1);
}
PAIRED(arming_after_messages)

static void connection_events_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    meet();
    /* Work that is sent before we hear of the responder's reset would fail as unknown. */
    CHECK(stays_empty(cq));
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, 8));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    settings.en_sqd_async_notify = 1;
    OK(move_to(qp, IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    expect_event(IBV_EVENT_SQ_DRAINED, qp);

    remote.address++;
    OK(post_simple(qp, 2, IBV_WR_ATOMIC_FETCH_AND_ADD, 8));
    CHECK(stays_empty(cq));
    OK(move_to(qp, IBV_QPS_RTS, IBV_QP_STATE));
    COMPLETES(cq, 2, IBV_WC_REM_INV_REQ_ERR);
}

static void connection_events_responder(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(move_to(qp, IBV_QPS_RESET, IBV_QP_STATE));
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_RTR, RTR_MASK));
    meet();
    expect_event(IBV_EVENT_COMM_EST, qp);
    expect_event(IBV_EVENT_QP_REQ_ERR, qp);
}
PAIRED(connection_events)

static void leave(int signal) {
    exit(signal != SIGSEGV); /* NOLINT(bugprone-signal-handler): unsafe, yet common. */
}

/* The bad pointer makes the signal arrive while this thread holds the queue pair's lock. */
static void exit_in_a_signal_handler(void) {
    signal(SIGSEGV, leave);
    struct ibv_send_wr wr = request(1, IBV_WR_SEND, (struct ibv_sge *)map(1, PROT_NONE));
    post(failed_qp(cq), wr);
    CHECK(!"the signal arrived");
}
ALONE(exit_in_a_signal_handler)

static void forked_child_requester(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    notify(failed_qp(cq));
    for (int tidy = 0; tidy < 2; tidy++) {
        pid_t child = fork();
        if (child == 0) {
            if (tidy) {
                OK(ibv_destroy_qp(qp));
                OK(ibv_dereg_mr(mr));
                OK(ibv_close_device(context));
            }
            exit(0);
        }
        int status;
        EQUAL(waitpid(child, &status, 0), child);
        OK(status);
    }
    CHECK(readable(channel->fd) && next_notified() == cq);
    OK(post_simple(qp, 1, IBV_WR_RDMA_READ, BUFFER));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    CHECK(filled(buffer, BUFFER, 1));
}

static void forked_child_responder(void) {
    fill(buffer, BUFFER, 1);
    connect_qp(new_qp(cq));
}
PAIRED(forked_child)
