/* A forked child keeps nothing of the device, and can open it afresh. */
#include "rig.h"

#include <pthread.h>
#include <stdatomic.h>

/* Not by listing devices again: libibverbs takes a lock for that, which a fork can leave held. */
static struct ibv_device *device;

static struct ibv_context *open_device(void) {
    struct ibv_context *opened = ibv_open_device(device);
    CHECK(opened);
    return opened;
}

static void await_child(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

/* A queue pair that is its own peer. */
static struct ibv_qp *looped_qp(struct ibv_cq *completions) {
    struct ibv_qp *qp = new_qp(completions);
    OK(ibv_query_gid(context, 1, 1, &settings.ah_attr.grh.dgid));
    settings.dest_qp_num = qp->qp_num;
    remote = (struct remote){(uintptr_t)buffer + BUFFER / 2, mr->rkey};
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_RTR, RTR_MASK));
    OK(move_to(qp, IBV_QPS_RTS, RTS_MASK));
    return qp;
}

static void a_child_holds_nothing(void) {
    device = context->device;
    int alive[2];
    OK(pipe2(alive, O_CLOEXEC));
    pid_t child = fork();
    if (child == 0) {
        close(alive[1]);
        exit((int)read(alive[0], &(char){0}, 1));
    }
    OK(system("grep -q @rfx/ /proc/net/unix && ip link | grep -q xdp"));
    OK(ibv_close_device(context));
    OK(system("! grep @rfx/ /proc/net/unix && ! ip link | grep xdp"));
    OK(system("! grep -h :12B7 /proc/net/udp /proc/net/udp6"));
    OK(system("! tail -n +2 /proc/net/packet | grep ."));
    /* That needs the queue, which a mapping of its rings would keep busy. */
    OK(setenv("RFX_LINK", "xdp", 1));
    open_device();
    close(alive[1]);
    await_child(child);
}
ALONE(a_child_holds_nothing)

static atomic_bool stop;

static void *keep_writing(void *shared) {
    struct ibv_qp *qp = shared;
    while (!stop) {
        OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, 4096));
        COMPLETES(qp->send_cq, 1, IBV_WC_SUCCESS);
    }
    return NULL;
}

static void *keep_opening(void *unused) {
    while (!stop) {
        struct ibv_context *another = open_device();
        OK(ibv_destroy_comp_channel(ibv_create_comp_channel(another)));
        OK(ibv_close_device(another));
    }
    return unused;
}

static void start_over(struct ibv_qp *inherited) {
    EQUAL(post_simple(inherited, 2, IBV_WR_RDMA_WRITE, 8), EBADF);
    EQUAL(move_to(inherited, IBV_QPS_ERR, IBV_QP_STATE), EBADF);
    CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) < 0);
    EQUAL(ibv_req_notify_cq(cq, 0), EBADF);
    EQUAL(rfxdv_set_commit_mode(inherited, RFXDV_COMMIT_EXPLICIT), EBADF);
    EQUAL(rfxdv_poll_arrivals(cq, 1, &(struct rfxdv_arrival){0}), -EBADF);
    OK(ibv_destroy_qp(inherited));
    OK(ibv_dereg_mr(mr));
    OK(ibv_dealloc_pd(pd));
    OK(ibv_close_device(context));

    context = open_device();
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(cq = ibv_create_cq(context, DEPTH, NULL, ibv_create_comp_channel(context), 0));
    CHECK(mr = ibv_reg_mr(pd, buffer, BUFFER, ANY_ACCESS));
    fill(buffer, 4096, getpid());
    OK(post_simple(looped_qp(cq), 3, IBV_WR_RDMA_WRITE, 4096));
    COMPLETES(cq, 3, IBV_WC_SUCCESS);
    CHECK(filled(buffer + BUFFER / 2, 4096, getpid()));
}

/* The threads are likely to hold some lock at each fork. */
static void forks_amid_threads(void) {
    device = context->device;
    struct ibv_qp *qp = looped_qp(cq);
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        OK(pthread_create(&threads[i], NULL, i ? keep_writing : keep_opening, qp));
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        if (child == 0) {
            start_over(qp);
            exit(0);
        }
        await_child(child);
    }
    OK(system("ibv_devinfo | grep -q 'udp link'"));
    stop = true;
    for (int i = 0; i < 3; i++)
        OK(pthread_join(threads[i], NULL));
}
ALONE(forks_amid_threads)
