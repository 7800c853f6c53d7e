/* What the benchmark's own scenarios share. They run on the rig of the verbs tests. */
#pragma once
#include "../../../../tests/verbs/rig.h"

enum {
    MESSAGE = 65536,
    PIPELINE = 64
};

/* Work that was timed. Adding up short turns evens out the machine's drift. */
struct account {
    double messages, seconds, cpu_seconds;
};

/* A scenario whose sides run one function, which is told whether it is the requester. */
#define SYMMETRIC(name)                                                                            \
    static void name##_requester(void) {                                                           \
        name(true);                                                                                \
    }                                                                                              \
    static void name##_responder(void) {                                                           \
        name(false);                                                                               \
    }                                                                                              \
    PAIRED(name)

double now(void);
double cpu_seconds(void);
/* How many queue pairs, processes or threads the benchmark asks for. */
int size(void);
/* The sum of `ours` and what the other side passes. */
double at_both_ends(double ours);
/* How many frames this host's interface has sent. */
unsigned frames_sent(void);

struct ibv_cq *new_cq(int capacity);
/* A queue pair at the largest path MTU. It is not yet connected. */
struct ibv_qp *sized_qp(struct ibv_cq *completions, uint32_t sends, uint32_t receives);
/* Takes one completion, which must be a success. It spins without yielding, as perftest does. */
struct ibv_wc spin_for(struct ibv_cq *completions);

/* Makes `total` WRITEs of `bytes` to `target`, with `depth` outstanding on each queue pair. The
 * responder must be in `serve` with the first of them. */
void stream(struct ibv_qp **qps, int count, int depth, uint32_t bytes, int total,
            struct remote target, struct account *account);
/* Lets the responder's `serve` return, and returns the CPU time that it used. */
double end_turn(struct ibv_qp *qp);
/* Polls until the requester ends the turn. It commits any arrivals if `commits`, and answers each
 * WRITE that has an immediate with a SEND. */
void serve(struct ibv_qp *qp, bool commits);
/* Prints NAME_per_s and NAME_cores. */
void print_account(const char *name, struct account account);
