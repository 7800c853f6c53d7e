/* Scenarios for two processes, one on each host, that keep in step over a socket pair. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/rfxdv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    BUFFER = 1 << 20,
    DEPTH = 16,
    ANY_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
    INIT_MASK = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    RTR_MASK = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RTS_MASK = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC,
};

struct remote {
    uint64_t address;
    uint32_t rkey;
};

/* How often this thread has called malloc. */
extern _Thread_local int allocations;
/* Each side starts with these. The CQ reports to the channel, and the region covers the buffer. */
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_comp_channel *channel;
extern struct ibv_cq *cq;
extern struct ibv_mr *mr;
extern uint8_t *buffer;
/* The flags that `mr` is registered with. A constructor may change them. */
extern int buffer_access;
/* The other side's buffer. */
extern struct remote remote;
/* What connect_qp passes to ibv_modify_qp, apart from the peer's address. */
extern struct ibv_qp_attr settings;

/* The signal by which the requester expects the responder to end, or 0. */
extern int responder_signal;

/* A scenario without a responder runs in one process. */
void add_scenario(const char *name, void (*requester)(void), void (*responder)(void));
#define SCENARIO(name, requester, responder)                                                       \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_scenario(#name, requester, responder);                                                 \
    }
#define ALONE(name) SCENARIO(name, name, NULL)
#define PAIRED(name) SCENARIO(name, name##_requester, name##_responder)

void expect_equal(long long got, long long wanted, const char *what, const char *file, int line);
#define EQUAL(got, wanted) expect_equal(got, wanted, #got, __FILE__, __LINE__)
#define CHECK(condition) expect_equal(!!(condition), 1, #condition, __FILE__, __LINE__)
#define OK(call) EQUAL(call, 0)
#define REFUSED(call, error) (CHECK((call) == NULL), EQUAL(errno, error))
#define COMPLETES(queue, id, outcome)                                                              \
    ({                                                                                             \
        struct ibv_wc wc_ = next_completion(queue);                                                \
        EQUAL(wc_.status, outcome);                                                                \
        EQUAL(wc_.wr_id, id);                                                                      \
        wc_;                                                                                       \
    })

/* Opens the device, and makes what each side starts with. Only a forked child needs to call it. */
void set_up(void);
/* Swaps `length` bytes with the other side. */
void exchange(const void *ours, void *theirs, size_t length);
/* Returns once the other side has called it too. */
void meet(void);
/* Tells the other side about a region, and returns the one that it tells about. */
struct remote trade(const struct ibv_mr *region);

struct ibv_qp *new_qp(struct ibv_cq *completions);
struct ibv_srq *new_srq(struct ibv_pd *domain, uint32_t capacity);
/* Connects it to the one that the other side passes. */
struct ibv_qp *connect_qp(struct ibv_qp *qp);
void connect_to(struct ibv_qp *qp, union ibv_gid gid, uint32_t qpn);
int move_to(struct ibv_qp *qp, enum ibv_qp_state state, int mask);
enum ibv_qp_state state_of(struct ibv_qp *qp);

struct ibv_sge piece(size_t offset, uint32_t length);
/* A signalled request for one element and the start of the remote buffer. */
struct ibv_send_wr request(uint64_t id, enum ibv_wr_opcode opcode, struct ibv_sge *element);
int post(struct ibv_qp *qp, struct ibv_send_wr wr);
int post_simple(struct ibv_qp *qp, uint64_t id, enum ibv_wr_opcode opcode, uint32_t length);
int post_receive(struct ibv_qp *qp, uint64_t id, struct ibv_sge element);
int post_to_srq(struct ibv_srq *srq, uint64_t id, struct ibv_sge element);

/* These wait for ever: the harness has the deadline. */
struct ibv_wc next_completion(struct ibv_cq *queue);
struct rfxdv_arrival next_arrival(void);
/* Takes and acknowledges the next asynchronous event. */
void expect_event(enum ibv_event_type type, const void *element);

/* Whether the queue stays empty for several times as long as a message takes. */
bool stays_empty(struct ibv_cq *queue);
bool readable(int fd);
void fill(uint8_t *bytes, size_t length, unsigned seed);
bool filled(const uint8_t *bytes, size_t length, unsigned seed);
bool zeroed(const uint8_t *bytes, size_t length);
uint8_t *map(size_t length, int protection);
