/* Every way to give a peer memory. The requester is the same for all, and does as it is told. */
#include "rig.h"

enum {
    LENGTH = 2000,
    PAGE = 1 << 16,
};

struct order {
    struct remote place;
    enum ibv_wr_opcode opcode;
    bool last;
};

/* Sends one patterned message for each order, on a new connection after each failure. */
static void obey(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    fill(buffer, LENGTH, 1);
    for (;;) {
        struct order order;
        exchange(&(struct order){0}, &order, sizeof order);
        if (order.last)
            return;
        remote = order.place;
        struct ibv_sge element = piece(0, LENGTH);
        struct ibv_send_wr wr = request(1, order.opcode, &element);
        wr.invalidate_rkey = remote.rkey;
        OK(post(qp, wr));
        enum ibv_wc_status status = next_completion(cq).status;
        exchange(&status, &(enum ibv_wc_status){0}, sizeof status);
        if (status != IBV_WC_SUCCESS)
            qp = connect_qp(new_qp(cq));
    }
}

static struct ibv_qp *connection;

static enum ibv_wc_status command(enum ibv_wr_opcode opcode, uint64_t address, uint32_t rkey) {
    struct order order = {{address, rkey}, opcode, false};
    enum ibv_wc_status status;
    exchange(&order, &(struct order){0}, sizeof order);
    exchange(&(enum ibv_wc_status){0}, &status, sizeof status);
    if (status != IBV_WC_SUCCESS)
        connection = connect_qp(new_qp(cq));
    return status;
}

#define LANDS(address, rkey, bytes)                                                                \
    (OK(command(IBV_WR_RDMA_WRITE, (uintptr_t)(address), rkey)), CHECK(filled(bytes, LENGTH, 1)))
#define BOUNCES(address, rkey)                                                                     \
    EQUAL(command(IBV_WR_RDMA_WRITE, (uintptr_t)(address), rkey), IBV_WC_REM_ACCESS_ERR)

#define OWNER(name)                                                                                \
    static void name##_responder(void) {                                                           \
        connection = connect_qp(new_qp(cq));                                                       \
        name();                                                                                    \
        exchange(&(struct order){.last = true}, &(struct order){0}, sizeof(struct order));         \
    }                                                                                              \
    SCENARIO(name, obey, name##_responder)

static void offset_regions(void) {
    struct ibv_mr *zero = ibv_reg_mr(pd, buffer, PAGE, ANY_ACCESS | IBV_ACCESS_ZERO_BASED);
    LANDS(5, zero->rkey, buffer + 5);
    BOUNCES(buffer, zero->rkey);
    struct ibv_mr *moved = ibv_reg_mr_iova(pd, buffer + PAGE, LENGTH, 1ul << 60, ANY_ACCESS);
    BOUNCES((1ul << 60) + 1, moved->rkey);
    LANDS(1ul << 60, moved->rkey, buffer + PAGE);
}
OWNER(offset_regions)

static void reregistration(void) {
    const int move = IBV_REREG_MR_CHANGE_TRANSLATION;
    EQUAL(ibv_rereg_mr(mr, move, NULL, map(PAGE, PROT_NONE), PAGE, 0), IBV_REREG_MR_ERR_CMD);
    LANDS(buffer, mr->rkey, buffer);

    uint8_t *other = map(PAGE, PROT_READ | PROT_WRITE);
    OK(ibv_rereg_mr(mr, move, NULL, other, PAGE, 0));
    BOUNCES(buffer, mr->rkey);
    LANDS(other, mr->rkey, other);

    struct ibv_pd *elsewhere = ibv_alloc_pd(context);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, elsewhere, NULL, 0, 0));
    BOUNCES(other, mr->rkey);
    EQUAL(ibv_dealloc_pd(elsewhere), EBUSY);
    const int both = IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    OK(ibv_rereg_mr(mr, both, pd, NULL, 0, IBV_ACCESS_REMOTE_READ));
    BOUNCES(other, mr->rkey);
    OK(ibv_dealloc_pd(elsewhere));
}
OWNER(reregistration)

static int prefetch(uint8_t *start, struct ibv_mr *region) {
    struct ibv_sge range = {(uintptr_t)start, PAGE, region->lkey};
    return ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &range,
                         1);
}

static void on_demand(void) {
    const int access = ANY_ACCESS | IBV_ACCESS_ON_DEMAND;
    uint8_t *late = map(PAGE, PROT_NONE), resident = 0;
    struct ibv_mr *region = ibv_reg_mr(pd, late, PAGE, access);
    CHECK(region);
    BOUNCES(late, region->rkey);
    EQUAL(prefetch(late, region), EFAULT);

    OK(mprotect(late, PAGE, PROT_READ | PROT_WRITE));
    OK(prefetch(late, region));
    OK(mincore(late, 1, &resident));
    CHECK(resident & 1);
    LANDS(late, region->rkey, late);

    struct ibv_mr *everything = ibv_reg_mr(pd, NULL, SIZE_MAX, access);
    CHECK(everything);
    LANDS(buffer, everything->rkey, buffer);
    BOUNCES(8, everything->rkey);
}
OWNER(on_demand)

static void windows(void) {
    struct ibv_mr *closed =
        ibv_reg_mr(pd, buffer, BUFFER, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw_bind_info range = {closed, (uintptr_t)buffer, LENGTH, IBV_ACCESS_REMOTE_WRITE};
    struct ibv_mw *one = ibv_alloc_mw(pd, IBV_MW_TYPE_1), *two = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
    uint32_t stale = 0;
    for (int i = 0; i < 2; i++) {
        stale = one->rkey;
        OK(ibv_bind_mw(connection, one, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, range}));
        EQUAL(COMPLETES(cq, 1, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    }
    BOUNCES(buffer, stale);
    BOUNCES(buffer + 1, one->rkey);
    LANDS(buffer, one->rkey, buffer);
    EQUAL(ibv_dereg_mr(closed), EBUSY);
    EQUAL(ibv_rereg_mr(closed, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
    OK(ibv_dealloc_mw(one));

    range.addr += PAGE;
    range.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
    uint32_t key = ibv_inc_rkey(two->rkey);
    struct ibv_send_wr bind = {
        .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED, .bind_mw = {two, key, range}};
    OK(post(connection, bind));
    COMPLETES(cq, 0, IBV_WC_SUCCESS);
    LANDS(0, key, buffer + PAGE);
    OK(post_receive(connection, 2, piece(0, LENGTH)));
    OK(command(IBV_WR_SEND_WITH_INV, 0, key));
    struct ibv_wc wc = COMPLETES(cq, 2, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == key);
    BOUNCES(0, key);
    OK(ibv_dereg_mr(closed));

    bind.bind_mw.bind_info.mr = mr;
    OK(post(connection, bind));
    COMPLETES(cq, 0, IBV_WC_MW_BIND_ERR);
}
OWNER(windows)

static void device_memory(void) {
    struct ibv_dm *dm = ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 4096});
    CHECK(dm);
    REFUSED(ibv_reg_dm_mr(pd, dm, 0, 4096, ANY_ACCESS), EINVAL);
    REFUSED(ibv_reg_dm_mr(pd, dm, -1, 2, IBV_ACCESS_ZERO_BASED), EINVAL);
    struct ibv_mr *region = ibv_reg_dm_mr(pd, dm, 64, LENGTH, ANY_ACCESS | IBV_ACCESS_ZERO_BASED);
    CHECK(region);
    BOUNCES(1, region->rkey);
    OK(command(IBV_WR_RDMA_WRITE, 0, region->rkey));
    OK(ibv_memcpy_from_dm(buffer, dm, 0, 4096));
    CHECK(zeroed(buffer, 64) && filled(buffer + 64, LENGTH, 1));
    EQUAL(ibv_memcpy_to_dm(dm, 4, buffer, 4096), EFAULT);
    EQUAL(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(region));
    OK(ibv_free_dm(dm));
}
OWNER(device_memory)
