/*
 * A session is one queue pair's life: a requester works through a random plan, and a responder in
 * another process serves it. The two share the plan and the responder's memory, so the requester
 * can check each completion against the truth at once, even if the responder has been killed.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/rfxdv.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MAX_STEPS = 200,
    DEPTH = 32,
    ARENA = 6 << 20,
    NEVER = MAX_STEPS + 1
};

/* With this timeout of 268 ms, a live peer must answer in time. Shorter ones recover from loss
 * sooner and repeat more, but a busy machine can exhaust them. */
enum {
    PATIENT = 16
};

/* One work request. No two use the same bytes, except that a READ may fetch an earlier WRITE's. */
struct step {
    enum ibv_wr_opcode opcode;
    uint32_t length, local, remote;
    /* The seed of the bytes, the immediate, or an atomic's operand. */
    uint64_t value;
    /* What an atomic must find. */
    uint64_t before;
    /* Set just before rfxdv_commit. */
    atomic_bool committed;
};

struct plan {
    uint64_t seed;
    enum rfxdv_commit_mode mode;
    bool staged, digested;
    int gid_index, steps, timeout;
    /* The steps at which these happen, or NEVER. */
    int rejected, requester_leaves, responder_leaves;
    /* The responder has rejected or is leaving, which excuses any failure. */
    atomic_bool broken_off;
    struct step step[MAX_STEPS];
    /* The responder's region. Atomics work on its first word. */
    _Alignas(4096) uint8_t arena[ARENA];
};

struct session {
    const char *role;
    /* A socket to the other end, which closes when that is done or dead. */
    int control;
    uint64_t random;
    struct plan *plan;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint32_t rkey;
    uint64_t remote;
    /* How often to yield before sleeping, and how often it has since the last progress. */
    int spins, waits;
};

#define TALLIES(X)                                                                                 \
    X(sessions)                                                                                    \
    X(bytes)                                                                                       \
    X(sends)                                                                                       \
    X(writes)                                                                                      \
    X(reads) X(atomics) X(commits) X(rejects) X(staged) X(peers_lost) X(impatient) X(signals)
#define DECLARE_TALLY(name) atomic_ullong name;
extern struct tally { TALLIES(DECLARE_TALLY) } tally;

extern struct ibv_context *context;

/* Ends the process, saying what went wrong in `s`, which may be NULL. */
_Noreturn void fail(const struct session *s, int index, const char *what, long long detail);
#define MUST(session, condition) ((condition) ? (void)0 : fail(session, -1, #condition, errno))

/* plan.c */
uint64_t next_random(uint64_t *state);
uint32_t below(uint64_t *state, uint32_t bound);
/* Also fills in the bytes that are to be sent from `local`, and to be read from the arena. */
void make_plan(struct plan *plan, uint8_t *local, uint64_t seed);
/* Whether `bytes` are those of `step`. */
bool holds(const uint8_t *bytes, const struct step *step);
bool is_send(const struct step *step);
bool is_write(const struct step *step);
bool has_immediate(const struct step *step);

/* session.c */
bool exchange(struct session *s, const void *ours, void *theirs, size_t length);
/* Registers `memory`, and makes a queue pair. */
void open_session(struct session *s, uint8_t *memory);
/* Returns false if the other end has gone. */
bool connect_session(struct session *s);
void close_session(struct session *s);
bool peer_is_gone(const struct session *s);
/* Call it when a poll found nothing. It returns on a completion, an arrival, or if `or_hang_up`
 * when the other end goes. A wait that no peer could excuse fails. */
void await(struct session *s, int step, bool or_hang_up);

void request(int control, uint64_t seed);
void respond(int control);
