/* Works through a plan, and checks that each completion tells the truth. */
#include "soak.h"

#include <endian.h>

static void post(struct session *s, int index) {
    const struct step *step = &s->plan->step[index];
    bool atomic = !is_send(step) && !is_write(step) && step->opcode != IBV_WR_RDMA_READ;
    uint64_t start = (uintptr_t)s->mr->addr + step->local;
    uint32_t cut = atomic || step->length < 2 ? 0 : below(&s->random, step->length);
    struct ibv_sge parts[] = {{start, cut, s->mr->lkey},
                              {start + cut, step->length - cut, s->mr->lkey}};
    struct ibv_send_wr *bad, wr = {
                                 .wr_id = index,
                                 .opcode = step->opcode,
                                 .sg_list = cut ? parts : parts + 1,
                                 .num_sge = cut ? 2 : step->length > 0,
                                 .imm_data = htobe32(step->value),
                                 .wr.rdma = {s->remote + step->remote, s->rkey},
                             };
    if (atomic) {
        bool adds = step->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        wr.wr.atomic.compare_add = adds ? step->value : step->before;
        wr.wr.atomic.swap = step->value;
        wr.wr.atomic.rkey = s->rkey;
    } else if (step->opcode != IBV_WR_RDMA_READ && step->length <= 64 && below(&s->random, 2)) {
        wr.send_flags = IBV_SEND_INLINE;
    }
    MUST(s, (errno = ibv_post_send(s->qp, &wr, &bad)) == 0);
}

static void check_success(struct session *s, int index) {
    const struct plan *plan = s->plan;
    const struct step *step = &plan->step[index];
    const uint8_t *local = (uint8_t *)s->mr->addr + step->local;
    const uint8_t *placed = local;
    if (is_send(step) || is_write(step)) {
        if (plan->mode == RFXDV_COMMIT_EXPLICIT && !step->committed)
            fail(s, index, "false success: not committed", 0);
        placed = plan->arena + step->remote;
        ++*(is_send(step) ? &tally.sends : &tally.writes);
        tally.commits += plan->mode == RFXDV_COMMIT_EXPLICIT;
        tally.staged += plan->staged && is_write(step);
    } else if (step->opcode == IBV_WR_RDMA_READ) {
        tally.reads++;
    } else {
        if (*(const uint64_t *)local != step->before)
            fail(s, index, "wrong bytes from an atomic", 0);
        tally.atomics++;
        return;
    }
    if (!holds(placed, step) || placed[step->length] != 0)
        fail(s, index, "wrong bytes at a successful completion", 0);
    tally.bytes += step->length;
}

/* For the first work request that fails. */
static void check_failure(struct session *s, int index, enum ibv_wc_status status) {
    const struct plan *plan = s->plan;
    const struct step *step = &plan->step[index];
    /* The responder left with a message that it had seen, or said nothing more. */
    bool undecided = status == IBV_WC_REM_INV_REQ_ERR && plan->broken_off;
    bool unanswered = status == IBV_WC_RETRY_EXC_ERR && (plan->broken_off || peer_is_gone(s));
    if (status == IBV_WC_REM_OP_ERR && plan->broken_off && !step->committed) {
        tally.rejects += index >= plan->rejected;
    } else if (undecided || unanswered) {
        tally.peers_lost++;
    } else if (status == IBV_WC_RETRY_EXC_ERR && plan->timeout < PATIENT) {
        tally.impatient++;
    } else {
        fail(s, index, ibv_wc_status_str(status), status);
    }
}

static void work(struct session *s) {
    const struct plan *plan = s->plan;
    int posted = 0, done = 0, depth = 1 + (int)below(&s->random, DEPTH);
    bool failed = false;
    while (done < plan->steps && done < plan->requester_leaves) {
        while (posted < plan->steps && posted - done < depth)
            post(s, posted++);
        struct ibv_wc wc;
        int polled = ibv_poll_cq(s->cq, 1, &wc);
        MUST(s, polled >= 0);
        if (polled == 0) {
            await(s, done, false);
            continue;
        }
        if (wc.wr_id != (uint64_t)done)
            fail(s, done, "a completion out of order", (long long)wc.wr_id);
        if (failed && wc.status != IBV_WC_WR_FLUSH_ERR)
            fail(s, done, "not flushed after a failure", wc.status);
        if (wc.status == IBV_WC_SUCCESS)
            check_success(s, done);
        else if (!failed)
            check_failure(s, done, wc.status);
        failed = wc.status != IBV_WC_SUCCESS;
        done++;
    }
}

void request(int control, uint64_t seed) {
    struct session session = {.role = "requester", .control = control, .random = ~seed};
    struct session *s = &session;
    int access = PROT_READ | PROT_WRITE, file = memfd_create("plan", 0);
    MUST(s, file >= 0 && ftruncate(file, sizeof *s->plan) == 0);
    uint8_t *local = mmap(NULL, ARENA, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct plan *plan = mmap(NULL, sizeof *plan, access, MAP_SHARED, file, 0);
    MUST(s, local != MAP_FAILED && plan != MAP_FAILED);
    make_plan(s->plan = plan, local, seed);

    open_session(s, local);
    if (plan->digested)
        MUST(s, (errno = rfxdv_set_digest_mode(s->qp, RFXDV_DIGEST_ON)) == 0);
    int where[] = {getpid(), file};
    if (exchange(s, where, (int[2]){0}, sizeof where) && connect_session(s)) {
        work(s);
        tally.sessions++;
    }
    close_session(s);
    munmap(local, ARENA);
    munmap(plan, sizeof *plan);
    close(file);
}
