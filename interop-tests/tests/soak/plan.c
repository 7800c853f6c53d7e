/* What a session does, drawn from its seed. */
#include "soak.h"

enum {
    LONGEST = 1 << 20
};

uint64_t next_random(uint64_t *state) {
    uint64_t mixed = *state += 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
    return mixed ^ mixed >> 32;
}

uint32_t below(uint64_t *state, uint32_t bound) {
    return next_random(state) % bound;
}

/* No byte is zero, so that a missing or a stray one shows. */
static uint64_t next_word(uint64_t *state) {
    return next_random(state) | 0x0101010101010101u;
}

static void fill(uint8_t *bytes, const struct step *step) {
    uint64_t state = step->value;
    for (size_t at = 0; at < step->length; at += 8) {
        uint64_t word = next_word(&state);
        memcpy(bytes + at, &word, step->length - at < 8 ? step->length - at : 8);
    }
}

bool holds(const uint8_t *bytes, const struct step *step) {
    uint64_t state = step->value;
    for (size_t at = 0; at < step->length; at += 8) {
        uint64_t word = next_word(&state);
        if (memcmp(bytes + at, &word, step->length - at < 8 ? step->length - at : 8) != 0)
            return false;
    }
    return true;
}

bool is_send(const struct step *step) {
    return step->opcode == IBV_WR_SEND || step->opcode == IBV_WR_SEND_WITH_IMM;
}

bool is_write(const struct step *step) {
    return step->opcode == IBV_WR_RDMA_WRITE || step->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

bool has_immediate(const struct step *step) {
    return step->opcode == IBV_WR_SEND_WITH_IMM || step->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Every order of magnitude up to 2^`bits` is as likely, and a third lie beside a power of two. */
static uint32_t any_length(uint64_t *random, int bits) {
    uint32_t scale = 1u << below(random, bits + 1);
    return below(random, 3) ? below(random, scale + 1) : scale - 1 + below(random, 3);
}

static int sometimes(uint64_t *random, uint32_t one_in, int steps) {
    return below(random, one_in) ? NEVER : (int)below(random, steps);
}

static void make_steps(struct plan *plan, uint8_t *local, uint64_t *random) {
    static const enum ibv_wr_opcode opcodes[] = {
        IBV_WR_SEND,
        IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_WRITE,
        IBV_WR_RDMA_WRITE_WITH_IMM,
        IBV_WR_RDMA_READ,
        IBV_WR_ATOMIC_FETCH_AND_ADD,
        IBV_WR_ATOMIC_CMP_AND_SWP,
    };
    int wanted = 1 + (int)below(random, MAX_STEPS), bits = 6 + (int)below(random, 15);
    uint32_t used = sizeof(uint64_t);
    uint64_t word = 0;
    for (; plan->steps < wanted && used < ARENA - 2 * LONGEST; plan->steps++) {
        struct step *step = &plan->step[plan->steps];
        const struct step *earlier = &plan->step[below(random, plan->steps + 1)];
        step->opcode = opcodes[below(random, sizeof opcodes / sizeof *opcodes)];
        step->value = next_random(random);
        step->length = any_length(random, bits);
        step->local = step->remote = used;
        if (is_send(step) || is_write(step)) {
            fill(local + step->local, step);
        } else if (step->opcode == IBV_WR_RDMA_READ && is_write(earlier)) {
            step->remote = earlier->remote;
            step->length = earlier->length;
            step->value = earlier->value;
        } else if (step->opcode == IBV_WR_RDMA_READ) {
            fill(plan->arena + step->remote, step);
        } else {
            step->local = (used + 7) & ~7u;
            step->remote = 0;
            step->length = sizeof word;
            step->before = word;
            word = step->value + (step->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? word : 0);
        }
        /* The gap must stay zero. */
        used = step->local + step->length + 1 + below(random, 8);
    }
}

void make_plan(struct plan *plan, uint8_t *local, uint64_t seed) {
    static const enum rfxdv_commit_mode modes[] = {RFXDV_COMMIT_OFF, RFXDV_COMMIT_POLLED,
                                                   RFXDV_COMMIT_EXPLICIT, RFXDV_COMMIT_EXPLICIT};
    uint64_t random = plan->seed = seed;
    plan->mode = modes[below(&random, 4)];
    plan->staged = plan->mode == RFXDV_COMMIT_EXPLICIT && below(&random, 2);
    plan->digested = below(&random, 3) == 0;
    plan->gid_index = (int)below(&random, 2);
    plan->timeout = below(&random, 3) ? 11 + (int)below(&random, 3) : PATIENT;
    make_steps(plan, local, &random);
    plan->rejected = sometimes(&random, 3, plan->steps);
    plan->requester_leaves = sometimes(&random, 8, plan->steps);
    plan->responder_leaves = sometimes(&random, 40, plan->steps);
}
