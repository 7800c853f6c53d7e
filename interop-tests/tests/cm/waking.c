/* A channel's descriptor wakes a waiter as the kernel's does. */
#include "rig.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>

/* Adds an event to the channel, for a new ID. */
static struct rdma_cm_id *raise_event(struct rdma_event_channel *channel) {
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(id, NULL, address(host, PORT), PATIENCE_MS));
    return id;
}

static int watch(struct rdma_event_channel *channel, uint32_t events) {
    int epoll = epoll_create1(0);
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &(struct epoll_event){.events = events}));
    return epoll;
}

static int wakes(int epoll, int wait_ms) {
    return epoll_wait(epoll, &(struct epoll_event){0}, 1, wait_ms) == 1;
}

static void each_event_is_an_edge(void) {
    enum {
        /* More than a socket has room for. */
        EVENTS = 600
    };
    struct rdma_event_channel *channel = rdma_create_event_channel();
    int edges = watch(channel, EPOLLIN | EPOLLET);
    int level = watch(channel, EPOLLIN);
    for (int i = 0; i < EVENTS; i++) {
        raise_event(channel);
        CHECK(wakes(edges, PATIENCE_MS) && !wakes(edges, 0));
    }
    /* So is one that comes along with its ID. */
    struct rdma_cm_id *id = raise_event(NULL);
    CHECK(readable(id->channel, PATIENCE_MS) && !rdma_migrate_id(id, channel) && wakes(edges, 0));

    for (int i = 0; i <= EVENTS; i++) {
        CHECK(wakes(level, 0) && !wakes(edges, 0));
        expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    }
    CHECK(!wakes(level, 0));
}

static void only_events_make_it_ready(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct pollfd any = {.fd = channel->fd, .events = POLLIN | POLLOUT | POLLPRI | POLLRDHUP};
    CHECK(poll(&any, 1, 0) == 0);
    raise_event(channel);
    CHECK(poll(&any, 1, PATIENCE_MS) == 1 && any.revents == POLLIN);

    fd_set reading = {0};
    FD_SET(channel->fd, &reading);
    fd_set writing = reading;
    CHECK(select(channel->fd + 1, &reading, &writing, NULL, NULL) == 1);
    CHECK(FD_ISSET(channel->fd, &reading));
    expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(poll(&any, 1, 0) == 0);
}

struct waiter {
    struct rdma_event_channel *channel;
    pthread_t thread;
    atomic_long tid;
    int error;
};

static void *take_one(void *argument) {
    struct waiter *waiter = argument;
    struct rdma_cm_event *event = NULL;
    waiter->tid = syscall(SYS_gettid);
    waiter->error = rdma_get_cm_event(waiter->channel, &event) ? errno : rdma_ack_cm_event(event);
    return NULL;
}

/* Returns once the waiter's thread sleeps. */
static void start_waiting(struct waiter *waiter, struct rdma_event_channel *channel) {
    *waiter = (struct waiter){.channel = channel};
    CHECK(!pthread_create(&waiter->thread, NULL, take_one, waiter));
    for (char state = 0; state != 'S'; usleep(1000)) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%ld/stat", (long)waiter->tid);
        FILE *file = fopen(path, "r");
        CHECK(!file || (fscanf(file, "%*s %*s %c", &state) == 1 && !fclose(file)));
    }
}

static int outcome(struct waiter *waiter) {
    CHECK(!pthread_join(waiter->thread, NULL));
    return waiter->error;
}

static atomic_int signals;

static void count_signal(int number) {
    signals += number == SIGUSR1;
}

static void signals_interrupt_a_wait(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct sigaction action = {.sa_handler = count_signal};
    struct waiter waiter;
    CHECK(!sigaction(SIGUSR1, &action, NULL));
    start_waiting(&waiter, channel);
    CHECK(!pthread_kill(waiter.thread, SIGUSR1) && outcome(&waiter) == EINTR);

    action.sa_flags = SA_RESTART;
    CHECK(!sigaction(SIGUSR1, &action, NULL));
    start_waiting(&waiter, channel);
    CHECK(!pthread_kill(waiter.thread, SIGUSR1));
    while (signals < 2)
        usleep(1000);
    raise_event(channel);
    CHECK(outcome(&waiter) == 0);
}

static void each_waiter_gets_an_event(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_event *event = NULL;
    struct waiter waiters[4];
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(channel, &event), EAGAIN);
    CHECK(!fcntl(channel->fd, F_SETFL, 0));
    for (int i = 0; i < 4; i++)
        start_waiting(&waiters[i], channel);
    for (int i = 0; i < 4; i++)
        raise_event(channel);
    for (int i = 0; i < 4; i++)
        CHECK(outcome(&waiters[i]) == 0);
    CHECK(!readable(channel, 0));
}

static void a_duplicate_serves(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    int first = server->channel->fd;
    server->channel->fd = fcntl(first, F_DUPFD, 100);
    CHECK(!close(first));
    struct rdma_cm_id *active = routed(NULL, RDMA_PS_TCP);
    CHECK(active->channel->fd == first);
    struct rdma_cm_id *passive = join_up(active, server);
    CHECK(!rdma_migrate_id(passive, active->channel));
    carry(active, passive);
}

static void closing_by_hand_ends_the_ids(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    CHECK(!close(server->channel->fd));
    listener(RDMA_PS_TCP);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(each_event_is_an_edge),
        CASE(only_events_make_it_ready),
        CASE(signals_interrupt_a_wait),
        CASE(each_waiter_gets_an_event),
        CASE(a_duplicate_serves),
        CASE(closing_by_hand_ends_the_ids),
        {0},
    };
    return run_case(cases, argc, argv);
}
