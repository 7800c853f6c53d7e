/* Partial completion of UC transfers, through rfxdv.h. */
#include "rig.h"

enum {
    CHUNK = 65536,
    LENGTH = (64 << 20) - 1000,
    CHUNKS = (LENGTH + CHUNK - 1) / CHUNK,
    BITMAP = CHUNKS / 8,
    QUIET_US = 50000,
    TRACKABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
};

static struct ibv_qp *new_uc_qp(void) {
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_UC, .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, 0}};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    CHECK(qp);
    return qp;
}

static struct ibv_qp *connected_uc_qp(void) {
    struct ibv_qp *qp = new_uc_qp();
    union ibv_gid gid;
    OK(ibv_query_gid(context, 1, settings.ah_attr.grh.sgid_index, &gid));
    exchange(&gid, &settings.ah_attr.grh.dgid, sizeof gid);
    exchange(&qp->qp_num, &settings.dest_qp_num, sizeof qp->qp_num);
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_RTR, RTR_MASK & ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)));
    OK(move_to(qp, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

static struct ibv_sge large_region(void) {
    uint8_t *bytes = map(LENGTH, PROT_READ | PROT_WRITE);
    struct ibv_mr *region = ibv_reg_mr(pd, bytes, LENGTH, TRACKABLE);
    CHECK(region);
    return (struct ibv_sge){(uintptr_t)bytes, LENGTH, region->lkey};
}

static uint8_t *chunk_at(struct ibv_sge range, unsigned i, size_t *length) {
    size_t offset = (size_t)i * CHUNK;
    *length = range.length - offset < CHUNK ? range.length - offset : CHUNK;
    return (uint8_t *)(uintptr_t)range.addr + offset;
}

static bool all_set(const uint8_t *bitmap) {
    for (int i = 0; i < BITMAP; i++)
        if (bitmap[i] != 0xff)
            return false;
    return true;
}

/* The first round leaves out the first and the last chunk. The link may lose more. */
static void repaired_transfer_requester(void) {
    struct ibv_qp *qp = connected_uc_qp();
    struct ibv_sge source = large_region();
    size_t length;
    for (unsigned i = 0; i < CHUNKS; i++) {
        uint8_t *bytes = chunk_at(source, i, &length);
        fill(bytes, length, i);
    }
    exchange(&(struct remote){0}, &remote, sizeof remote);

    uint8_t arrived[BITMAP] = {[0] = 0x01, [BITMAP - 1] = 0x80}, nothing[BITMAP] = {0};
    while (!all_set(arrived)) {
        struct ibv_send_wr write = request(9, IBV_WR_RDMA_WRITE, &source);
        OK(rfxdv_post_chunks(qp, &write, CHUNK, arrived, BITMAP));
        EQUAL(COMPLETES(cq, 9, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
        meet();
        exchange(nothing, arrived, BITMAP);
    }
}

static void repaired_transfer_responder(void) {
    struct ibv_qp *qp = connected_uc_qp();
    struct ibv_sge range = large_region();
    struct rfxdv_transfer *transfer = rfxdv_create_transfer(qp, &range, CHUNK);
    CHECK(transfer && transfer->chunks == CHUNKS && transfer->bitmap_size == BITMAP);
    EQUAL(rfxdv_wait_transfer(transfer, 0, NULL, 0), CHUNKS);
    exchange(&(struct remote){transfer->remote_addr, transfer->rkey}, &remote, sizeof remote);

    for (int round = 0, missing = CHUNKS; missing > 0; round++) {
        uint8_t arrived[BITMAP], unused[BITMAP];
        meet();
        missing = rfxdv_wait_transfer(transfer, QUIET_US, arrived, BITMAP);
        if (round == 0)
            CHECK(missing >= 2 && !(arrived[0] & 0x01) && !(arrived[BITMAP - 1] & 0x80));
        printf("%d\n", missing);
        int whole = 0;
        for (unsigned i = 0; i < CHUNKS; i++) {
            size_t length;
            const uint8_t *bytes = chunk_at(range, i, &length);
            if (arrived[i / 8] >> i % 8 & 1) {
                CHECK(filled(bytes, length, i));
                whole++;
            }
        }
        EQUAL(whole + missing, CHUNKS);
        exchange(arrived, unused, BITMAP);
    }
    OK(rfxdv_destroy_transfer(transfer));
    OK(fflush(stdout));
}
PAIRED(repaired_transfer)

static void bad_transfers(void) {
    struct ibv_qp *qp = new_uc_qp();
    struct ibv_mr *region = ibv_reg_mr(pd, buffer, BUFFER, TRACKABLE);
    CHECK(region);
    struct ibv_sge range = {(uintptr_t)buffer, BUFFER, region->lkey}, unbindable = piece(0, BUFFER);
    REFUSED(rfxdv_create_transfer(NULL, &range, CHUNK), EINVAL);
    REFUSED(rfxdv_create_transfer(qp, NULL, CHUNK), EINVAL);
    REFUSED(rfxdv_create_transfer(qp, &range, 0), EINVAL);
    REFUSED(rfxdv_create_transfer(qp, &unbindable, CHUNK), EINVAL);
    REFUSED(rfxdv_create_transfer(new_qp(cq), &range, CHUNK), EINVAL);

    struct rfxdv_transfer *transfer = rfxdv_create_transfer(qp, &range, CHUNK);
    CHECK(transfer);
    uint8_t bitmap[3] = {1, 1, 1};
    EQUAL(rfxdv_wait_transfer(NULL, 0, bitmap, 2), -EINVAL);
    EQUAL(rfxdv_wait_transfer(transfer, 0, bitmap, 1), -EINVAL);
    EQUAL(rfxdv_wait_transfer(transfer, 0, NULL, 2), -EINVAL);
    EQUAL(ibv_dereg_mr(region), EBUSY);

    struct ibv_send_wr send = request(1, IBV_WR_SEND, &range);
    EQUAL(rfxdv_post_chunks(qp, &send, CHUNK, NULL, 0), EINVAL);
    EQUAL(rfxdv_post_chunks(qp, NULL, CHUNK, NULL, 0), EINVAL);

    /* It outlives its queue pair. */
    OK(ibv_destroy_qp(qp));
    EQUAL(rfxdv_wait_transfer(transfer, 1000, bitmap, 3), BUFFER / CHUNK);
    CHECK(zeroed(bitmap, 2) && bitmap[2] == 1);
    EQUAL(rfxdv_destroy_transfer(NULL), EINVAL);
    OK(rfxdv_destroy_transfer(transfer));
    OK(ibv_dereg_mr(region));
}
ALONE(bad_transfers)
