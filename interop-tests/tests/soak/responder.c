/* Serves a plan: checks all that the program is shown, and gives the verdicts. */
#include "soak.h"

#include <endian.h>
#include <fcntl.h>

/* The next step to post a receive for, to see complete, and to see arrive. */
struct progress {
    int posted, received, arrived;
    int receives;
};

static bool takes_receive(const struct step *step) {
    return is_send(step) || has_immediate(step);
}

static bool arrives(const struct step *step) {
    return is_send(step) || is_write(step);
}

/* Moves `*index` to the next step that is `wanted`. Returns NULL if there is none. */
static struct step *seek(struct plan *plan, int *index, bool (*wanted)(const struct step *)) {
    while (*index < plan->steps && !wanted(&plan->step[*index]))
        ++*index;
    return *index < plan->steps ? &plan->step[*index] : NULL;
}

static void post_receives(struct session *s, struct progress *at, int ahead) {
    const struct step *step;
    while (at->receives < ahead && (step = seek(s->plan, &at->posted, takes_receive))) {
        /* It covers the gap, which a SEND must still leave alone. */
        struct ibv_sge part = {(uintptr_t)s->mr->addr + step->remote, step->length + 1,
                               s->mr->lkey};
        struct ibv_recv_wr *bad, wr = {.wr_id = at->posted++, .sg_list = &part, .num_sge = 1};
        MUST(s, (errno = ibv_post_recv(s->qp, &wr, &bad)) == 0);
        at->receives++;
    }
}

static void check_receive(struct session *s, struct progress *at, const struct ibv_wc *wc) {
    const struct step *step = seek(s->plan, &at->received, takes_receive);
    int index = at->received++;
    at->receives--;
    if (wc->status != IBV_WC_SUCCESS)
        fail(s, index, ibv_wc_status_str(wc->status), wc->status);
    if (!step || wc->wr_id != (uint64_t)index || wc->byte_len != step->length ||
        !(wc->wc_flags & IBV_WC_WITH_IMM) == has_immediate(step) ||
        (has_immediate(step) && wc->imm_data != htobe32(step->value)))
        fail(s, index, "a wrong receive completion", (long long)wc->wr_id);
    /* A staged WRITE is not in the region before its commit. */
    if (!(s->plan->staged && is_write(step)) && !holds(s->plan->arena + step->remote, step))
        fail(s, index, "wrong bytes at a receive completion", 0);
}

/* Returns false once it has rejected. */
static bool decide(struct session *s, struct progress *at, const struct rfxdv_arrival *arrival) {
    struct plan *plan = s->plan;
    struct step *step = seek(plan, &at->arrived, arrives);
    int index = at->arrived++;
    if (!step || arrival->opcode != step->opcode || arrival->length != step->length)
        fail(s, index, "a wrong arrival", arrival->length);
    const uint8_t *target = plan->arena + step->remote;
    if (!holds(is_write(step) ? arrival->data : target, step))
        fail(s, index, "wrong bytes at an arrival", 0);

    /* Now and then for longer than the peer's timeout. */
    uint32_t hold_ms = below(&s->random, 2000) ? below(&s->random, 20) == 0 : 400;
    for (struct timespec left = {.tv_nsec = hold_ms * 1000000L};
         hold_ms && nanosleep(&left, &left);)
        continue;
    if (plan->staged && is_write(step) && target[0] != 0)
        fail(s, index, "a staged WRITE was placed before its commit", 0);
    if (index >= plan->rejected) {
        plan->broken_off = true;
        MUST(s, (errno = rfxdv_reject(s->qp, arrival->seq, index)) == 0);
        return false;
    }
    step->committed = true;
    /* With the requester gone, a verdict can come too late. */
    MUST(s, (errno = rfxdv_commit(s->qp, arrival->seq)) == 0 || peer_is_gone(s));
    return true;
}

static void serve(struct session *s) {
    struct plan *plan = s->plan;
    struct progress at = {0};
    /* With few receives, the requester meets RNR NAKs. */
    int ahead = 1 + (int)below(&s->random, DEPTH);
    while (at.posted < plan->responder_leaves) {
        post_receives(s, &at, ahead);
        struct ibv_wc wc;
        struct rfxdv_arrival arrival;
        int completions = ibv_poll_cq(s->cq, 1, &wc);
        int arrivals = rfxdv_poll_arrivals(s->cq, 1, &arrival);
        MUST(s, completions >= 0 && arrivals >= 0);
        if (completions)
            check_receive(s, &at, &wc);
        /* After a reject the queue pair stays, in error, until the requester closes. */
        if (arrivals && !decide(s, &at, &arrival)) {
            exchange(s, "", &(char){0}, 1);
            return;
        }
        if (completions + arrivals > 0)
            continue;
        if (peer_is_gone(s))
            return;
        await(s, at.received, true);
    }
    plan->broken_off = true;
}

void respond(int control) {
    struct session session = {.role = "responder", .control = control}, *s = &session;
    char path[64];
    int where[2];
    if (!exchange(s, (int[2]){0}, where, sizeof where))
        return;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", where[0], where[1]);
    int file = open(path, O_RDWR);
    /* It fails if the requester has just been killed. */
    if (file < 0)
        return;
    struct plan *plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    MUST(s, plan != MAP_FAILED);
    close(file);
    s->plan = plan;
    s->random = plan->seed + 1;

    open_session(s, plan->arena);
    MUST(s, (errno = rfxdv_set_commit_mode(s->qp, plan->mode)) == 0);
    if (plan->staged)
        MUST(s, (errno = rfxdv_stage_mr(s->mr)) == 0);
    if (connect_session(s))
        serve(s);
    close_session(s);
    munmap(plan, sizeof *plan);
}
