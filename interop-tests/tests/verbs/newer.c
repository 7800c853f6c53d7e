/* Calls that rdma-core has from release 64 on. The installed header may lack them. */
#include "rig.h"

#include <dlfcn.h>

struct registration {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *addr;
    int fd;
    uint64_t fd_offset;
    void *dmah, *buf;
};

enum {
    WITH_IOVA = 1,
    WITH_ADDR = 2,
    WITH_FD = 4,
    SIZE = 10000,
    IOVA = 0x5000,
};

static void *find(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    CHECK(function);
    return function;
}

static void newer_calls_requester(void) {
    void *(*alloc_buf)(struct ibv_pd *, size_t, void **) = find("ibv_alloc_buf");
    struct ibv_mr *(*reg_buf_mr)(struct ibv_pd *, void *, void *, size_t, int) =
        find("ibv_reg_buf_mr");
    void (*free_buf)(void *) = find("ibv_free_buf");
    int (*query_port_speed)(struct ibv_context *, uint32_t, uint64_t *) =
        find("ibv_query_port_speed");

    /* A veth claims 10 Gbit/s. */
    uint64_t speed;
    OK(query_port_speed(context, 1, &speed));
    EQUAL(speed, 100);
    EQUAL(query_port_speed(context, 2, &speed), EINVAL);

    void *handle;
    REFUSED(alloc_buf(pd, 0, &handle), EINVAL);
    uint8_t *bytes = alloc_buf(pd, SIZE, &handle);
    CHECK(bytes);
    REFUSED(reg_buf_mr(pd, handle, bytes, SIZE + 1, 0), EINVAL);
    struct ibv_mr *region = reg_buf_mr(pd, handle, bytes, SIZE, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    remote = (struct remote){IOVA, trade(region).rkey};
    struct ibv_sge all = {(uintptr_t)bytes, SIZE, region->lkey};
    OK(post(qp, request(1, IBV_WR_RDMA_READ, &all)));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    CHECK(filled(bytes, SIZE, 1));
    OK(ibv_dereg_mr(region));
    free_buf(handle);
}

static void newer_calls_responder(void) {
    struct ibv_mr *(*reg_mr_ex)(struct ibv_pd *, struct registration *) = find("ibv_reg_mr_ex");
    struct registration wanted = {
        .length = SIZE, .access = ANY_ACCESS, .iova = IOVA, .addr = buffer};
    REFUSED(reg_mr_ex(pd, &wanted), EINVAL);
    wanted.comp_mask = WITH_FD;
    REFUSED(reg_mr_ex(pd, &wanted), EOPNOTSUPP);
    wanted.comp_mask = WITH_ADDR | WITH_IOVA;
    struct ibv_mr *region = reg_mr_ex(pd, &wanted);
    CHECK(region);
    fill(buffer, SIZE, 1);
    connect_qp(new_qp(cq));
    trade(region);
}
PAIRED(newer_calls)
