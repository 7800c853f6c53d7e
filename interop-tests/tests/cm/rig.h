/* What the programs that test librdmacm's calls share. Usage: PROGRAM CASE ADDRESS, where the
 * server has ADDRESS. */
#pragma once

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define FAILS(call, code) CHECK((call) == -1 && errno == (code))

enum {
    PORT = 7174,
    PATIENCE_MS = 30000,
    BACKLOG = 50
};

static const char *host;

static inline _Noreturn void fail(const char *text, int line) {
    fprintf(stderr, "line %d: %s (errno: %s)\n", line, text, strerror(errno));
    _exit(1);
}

static inline struct sockaddr *address(const char *ip, int port) {
    static struct sockaddr_in result;
    result = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    CHECK(inet_pton(AF_INET, ip, &result.sin_addr) == 1);
    return (struct sockaddr *)&result;
}

static inline struct rdma_cm_id *new_id(struct rdma_event_channel *channel,
                                        enum rdma_port_space space) {
    struct rdma_cm_id *id = NULL;
    CHECK(!rdma_create_id(channel ? channel : rdma_create_event_channel(), &id, NULL, space));
    return id;
}

static inline int readable(struct rdma_event_channel *channel, int wait_ms) {
    return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, wait_ms) == 1;
}

/* The next event, acknowledged. Its private data lasts until the next call. */
static inline struct rdma_cm_event expect(struct rdma_event_channel *channel,
                                          enum rdma_cm_event_type type) {
    static char data[256];
    struct rdma_cm_event *event = NULL;
    CHECK(readable(channel, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
    struct rdma_cm_event copy = *event;
    if (copy.event != type)
        fprintf(stderr, "%s (%d) for %s\n", rdma_event_str(copy.event), copy.status,
                rdma_event_str(type));
    CHECK(copy.event == type);
    if (copy.param.conn.private_data_len)
        copy.param.conn.private_data =
            memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
    CHECK(!rdma_ack_cm_event(event));
    return copy;
}

static inline struct rdma_cm_id *listener(enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(NULL, space);
    CHECK(!rdma_bind_addr(id, address(host, PORT)) && !rdma_listen(id, BACKLOG));
    return id;
}

static inline struct rdma_cm_id *routed(struct rdma_event_channel *channel,
                                        enum rdma_port_space space) {
    struct rdma_cm_id *id = new_id(channel, space);
    CHECK(!rdma_resolve_addr(id, NULL, address(host, PORT), PATIENCE_MS));
    expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(id, PATIENCE_MS));
    expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

static inline struct rdma_cm_id *with_qp(struct rdma_cm_id *id) {
    struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = id->qp_type};
    CHECK(!rdma_create_qp(id, NULL, &attr));
    return id;
}

/* Connects two IDs of this process. */
static inline struct rdma_cm_id *join_up(struct rdma_cm_id *active, struct rdma_cm_id *server) {
    CHECK(!rdma_connect(with_qp(active), NULL));
    struct rdma_cm_id *passive = expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    CHECK(!rdma_accept(with_qp(passive), NULL));
    CHECK(expect(active->channel, RDMA_CM_EVENT_ESTABLISHED).id == active);
    CHECK(expect(server->channel, RDMA_CM_EVENT_ESTABLISHED).id == passive);
    return passive;
}

/* Sends a message from one end of a connection to the other, and checks it. */
static inline void carry(struct rdma_cm_id *from, struct rdma_cm_id *to) {
    char sent[64] = {0};
    char received[sizeof sent] = {0};
    snprintf(sent, sizeof sent, "from %u of process %d", from->qp->qp_num, getpid());
    struct ibv_mr *source = rdma_reg_msgs(from, sent, sizeof sent);
    struct ibv_mr *sink = rdma_reg_msgs(to, received, sizeof received);
    CHECK(source && sink && !rdma_post_recv(to, NULL, received, sizeof received, sink));
    CHECK(!rdma_post_send(from, NULL, sent, sizeof sent, source, IBV_SEND_SIGNALED));
    struct ibv_wc done = {0};
    CHECK(rdma_get_recv_comp(to, &done) == 1 && done.status == IBV_WC_SUCCESS);
    CHECK(rdma_get_send_comp(from, &done) == 1 && done.status == IBV_WC_SUCCESS);
    CHECK(!strcmp(sent, received) && !rdma_dereg_mr(source) && !rdma_dereg_mr(sink));
}

struct test_case {
    const char *name;
    void (*run)(void);
};

#define CASE(function)                                                                             \
    { #function, function }

/* The list ends with a case that has no name. */
static inline int run_case(const struct test_case *cases, int argc, char **argv) {
    for (; argc == 3 && cases->name; cases++) {
        if (!strcmp(argv[1], cases->name)) {
            host = argv[2];
            cases->run();
            return 0;
        }
    }
    return 2;
}
