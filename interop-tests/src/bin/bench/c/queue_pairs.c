/* Many queue pairs beside one, which runs before they are made and after they are destroyed. */
#include "stream.h"

#include <malloc.h>

enum {
    BUSY = 1000,
    IDLE = 10000,
    MESSAGES = 2000,
    GREETING = 4096
};

static struct ibv_qp *one, *many[IDLE];

/* Long enough for a queue pair to have run its last timer. */
static void rest(void) {
    usleep(600 * 1000);
}

static double heap_in_use(void) {
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd);
}

/* At whichever end it is larger. */
static double growth_since(double before) {
    double theirs, ours = heap_in_use() - before;
    exchange(&ours, &theirs, sizeof ours);
    return ours > theirs ? ours : theirs;
}

/* A turn of WRITEs if there is an `account`, and otherwise the responder's part in it. */
static void turn(struct ibv_qp **qps, int count, uint32_t bytes, int total,
                 struct account *account) {
    if (account)
        stream(qps, count, count == 1 ? PIPELINE : 1, bytes, total, remote, account);
    else
        serve(qps[0], false);
}

static void play(bool requests, int count) {
    struct account accounts[3] = {0}, *warming = requests ? &accounts[0] : NULL;
    struct account *alone = requests ? &accounts[1] : NULL, *crowd = requests ? &accounts[2] : NULL;
    struct ibv_cq *completions = new_cq(count + PIPELINE);
    one = connect_qp(sized_qp(completions, PIPELINE, 1));
    turn(&one, 1, MESSAGE, PIPELINE, warming);
    turn(&one, 1, MESSAGE, MESSAGES, alone);

    rest();
    double before = heap_in_use();
    for (int i = 0; i < count; i++)
        many[i] = connect_qp(sized_qp(completions, 1, 1));
    turn(many, count, GREETING, count, warming);
    if (count == BUSY)
        turn(many, count, MESSAGE, 2 * MESSAGES, crowd);
    double active = growth_since(before) / count;
    rest();
    double resting = growth_since(before) / count;
    if (count == IDLE)
        turn(&one, 1, MESSAGE, 2 * MESSAGES, crowd);
    for (int i = 0; i < count; i++)
        OK(ibv_destroy_qp(many[i]));

    turn(&one, 1, MESSAGE, MESSAGES, alone);
    if (requests) {
        print_account("one", *alone);
        print_account("many", *crowd);
        printf("active_bytes=%f resting_bytes=%f\n", active, resting);
    }
}

static void busy_requester(void) {
    play(true, BUSY);
}

static void busy_responder(void) {
    play(false, BUSY);
}
PAIRED(busy)

static void idle_requester(void) {
    play(true, IDLE);
}

static void idle_responder(void) {
    play(false, IDLE);
}
PAIRED(idle)
