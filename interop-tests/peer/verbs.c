/* The commands that any RoCEv2 device can serve. */
#include "peer.h"

#include <arpa/inet.h>
#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    MEMORY_SIZE = 4 << 20,
    QUEUE_DEPTH = 128,
    READS_IN_FLIGHT = 4,
    RNR_TIMER_5_MS = 18,
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

uint8_t *memory;
struct ibv_mr *whole_region;
struct ibv_qp *qp;

static struct ibv_gid_entry source;
static struct ibv_pd *pd;
static struct ibv_mr *narrow_region;
static struct ibv_cq *send_cq, *recv_cq;

static union ibv_gid next_gid(void) {
    union ibv_gid gid;
    require(inet_pton(AF_INET6, next_word(), gid.raw) == 1, "not a GID");
    return gid;
}

/* Takes an offset and a length. */
static struct ibv_sge next_span(void) {
    uint64_t offset = next_number();
    uint64_t length = next_number();
    require(offset + length <= MEMORY_SIZE, "a span lies outside memory");
    return (struct ibv_sge){(uintptr_t)memory + offset, length, whole_region->lkey};
}

/* Sets `source` if the device has the GID. */
static bool find_gid(struct ibv_context *context, union ibv_gid gid) {
    struct ibv_device_attr device;
    require_zero(ibv_query_device(context, &device), "ibv_query_device");
    for (int number = 1; number <= device.phys_port_cnt; number++) {
        struct ibv_port_attr port;
        require_zero(ibv_query_port(context, number, &port), "ibv_query_port");
        for (int index = 0; index < port.gid_tbl_len; index++)
            if (ibv_query_gid_ex(context, number, index, &source, 0) == 0 &&
                source.gid_type == IBV_GID_TYPE_ROCE_V2 &&
                memcmp(source.gid.raw, gid.raw, sizeof gid.raw) == 0)
                return true;
    }
    return false;
}

static struct ibv_context *open_owner_of(union ibv_gid gid) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    require(devices, "ibv_get_device_list");
    struct ibv_context *owner = NULL;
    for (struct ibv_device **device = devices; *device && !owner; device++) {
        struct ibv_context *context = ibv_open_device(*device);
        require(context, "ibv_open_device");
        if (find_gid(context, gid))
            owner = context;
        else
            ibv_close_device(context);
    }
    ibv_free_device_list(devices);
    require(owner, "no RDMA device has that address as a RoCEv2 GID");
    return owner;
}

/* open GID: device, port, GID index, active MTU, vendor, part, memory's address, its rkey */
static void open_device(void) {
    struct ibv_context *context = open_owner_of(next_gid());
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    require_zero(ibv_query_device(context, &device), "ibv_query_device");
    require_zero(ibv_query_port(context, source.port_num, &port), "ibv_query_port");

    pd = ibv_alloc_pd(context);
    require(pd, "ibv_alloc_pd");
    memory = aligned_alloc(4096, MEMORY_SIZE);
    require(memory, "aligned_alloc");
    whole_region = ibv_reg_mr(pd, memory, MEMORY_SIZE, IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS);
    require(whole_region, "ibv_reg_mr");
    reply("ok %s %u %u %u %u %u %" PRIuPTR " %u", ibv_get_device_name(context->device),
          source.port_num, source.gid_index, 128U << port.active_mtu, device.vendor_id,
          device.vendor_part_id, (uintptr_t)memory, whole_region->rkey);
}

/* register OFFSET LENGTH ACCESS: rkey. It replaces the region that the last call made. */
static void register_region(void) {
    struct ibv_sge span = next_span();
    int access = IBV_ACCESS_LOCAL_WRITE | (int)next_number();
    if (narrow_region)
        require_zero(ibv_dereg_mr(narrow_region), "ibv_dereg_mr");
    narrow_region = ibv_reg_mr(pd, (void *)span.addr, span.length, access);
    require(narrow_region, "ibv_reg_mr");
    reply("ok %u", narrow_region->rkey);
}

/* fill OFFSET LENGTH SEED. The tests compute the same bytes. */
static void fill(void) {
    struct ibv_sge span = next_span();
    uint64_t state = next_number();
    for (uint32_t i = 0; i < span.length; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        ((uint8_t *)span.addr)[i] = state >> 56;
    }
    reply("ok");
}

void reply_with_digest(uintptr_t address, uint64_t length) {
    uint64_t hash = 0xcbf29ce484222325;
    for (uint64_t i = 0; i < length; i++)
        hash = (hash ^ ((const uint8_t *)address)[i]) * 0x100000001b3;
    reply("ok %" PRIu64, hash);
}

/* digest OFFSET LENGTH: the hash of those bytes */
static void digest(void) {
    struct ibv_sge span = next_span();
    reply_with_digest(span.addr, span.length);
}

static struct ibv_cq *renew_cq(struct ibv_cq *old) {
    if (old)
        require_zero(ibv_destroy_cq(old), "ibv_destroy_cq");
    struct ibv_cq *cq = ibv_create_cq(pd->context, 2 * QUEUE_DEPTH, NULL, NULL, 0);
    require(cq, "ibv_create_cq");
    return cq;
}

/* create: the number of a QP in INIT, which replaces the last one */
static void create(void) {
    if (qp)
        require_zero(ibv_destroy_qp(qp), "ibv_destroy_qp");
    send_cq = renew_cq(send_cq);
    recv_cq = renew_cq(recv_cq);
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = send_cq,
        .recv_cq = recv_cq,
        .cap = {QUEUE_DEPTH, QUEUE_DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
        .sq_sig_all = 1,
    };
    qp = ibv_create_qp(pd, &shape);
    require(qp, "ibv_create_qp");

    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = source.port_num, .qp_access_flags = REMOTE_ACCESS};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    require_zero(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp to INIT");
    reply("ok %u", qp->qp_num);
}

/* connect GID QPN PSN MTU TIMEOUT RETRY_CNT RNR_RETRY. Both directions start at PSN. */
static void connect_qp(void) {
    struct ibv_qp_attr attr = {
        .ah_attr = {.is_global = 1,
                    .port_num = source.port_num,
                    .grh = {.sgid_index = source.gid_index, .hop_limit = 64}},
        .max_rd_atomic = READS_IN_FLIGHT,
        .max_dest_rd_atomic = READS_IN_FLIGHT,
        .min_rnr_timer = RNR_TIMER_5_MS,
    };
    attr.ah_attr.grh.dgid = next_gid();
    attr.dest_qp_num = next_number();
    attr.sq_psn = attr.rq_psn = next_number();
    attr.path_mtu = __builtin_ctzll(next_number() / 128);
    attr.timeout = next_number();
    attr.retry_cnt = next_number();
    attr.rnr_retry = next_number();

    attr.qp_state = IBV_QPS_RTR;
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    require_zero(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp to RTR");
    attr.qp_state = IBV_QPS_RTS;
    mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
    require_zero(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp to RTS");
    reply("ok");
}

/* state: the QP's enum ibv_qp_state */
static void state(void) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr shape;
    require_zero(ibv_query_qp(qp, &attr, IBV_QP_STATE, &shape), "ibv_query_qp");
    reply("ok %u", attr.qp_state);
}

/* move STATE: to an enum ibv_qp_state that needs no other attribute */
static void move(void) {
    struct ibv_qp_attr attr = {.qp_state = next_number()};
    require_zero(ibv_modify_qp(qp, &attr, IBV_QP_STATE), "ibv_modify_qp");
    reply("ok");
}

/* post_recv ID OFFSET LENGTH */
static void post_recv(void) {
    uint64_t id = next_number();
    struct ibv_sge span = next_span();
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &span, .num_sge = span.length > 0}, *refused;
    require_zero(ibv_post_recv(qp, &wr, &refused), "ibv_post_recv");
    reply("ok");
}

/* post_send ID OPCODE OFFSET LENGTH ADDRESS RKEY OPERAND SWAP. OPERAND is the immediate, or what
 * an atomic compares or adds. */
static void post_send(void) {
    struct ibv_send_wr wr = {0}, *refused;
    wr.wr_id = next_number();
    wr.opcode = next_number();
    struct ibv_sge span = next_span();
    wr.sg_list = &span;
    wr.num_sge = span.length > 0;
    if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        wr.wr.atomic.remote_addr = next_number();
        wr.wr.atomic.rkey = next_number();
        wr.wr.atomic.compare_add = next_number();
        wr.wr.atomic.swap = next_number();
    } else {
        wr.wr.rdma.remote_addr = next_number();
        wr.wr.rdma.rkey = next_number();
        wr.imm_data = htobe32(next_number());
    }
    require_zero(ibv_post_send(qp, &wr, &refused), "ibv_post_send");
    reply("ok");
}

static bool reply_with_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int count = ibv_poll_cq(cq, 1, &wc);
    require(count >= 0, "ibv_poll_cq");
    if (count == 0)
        return false;
    if (wc.status != IBV_WC_SUCCESS)
        wc = (struct ibv_wc){.wr_id = wc.wr_id, .status = wc.status};
    reply("ok %" PRIu64 " %u %u %u %u", (uint64_t)wc.wr_id, wc.status, wc.opcode, wc.byte_len,
          wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : 0);
    return true;
}

static bool try_send_cq(void) {
    return reply_with_completion(send_cq);
}

static bool try_recv_cq(void) {
    return reply_with_completion(recv_cq);
}

/* poll_send MILLISECONDS: nothing, or id, status, opcode, length, immediate */
static void poll_send(void) {
    await_reply(try_send_cq);
}

/* poll_recv MILLISECONDS: the same for receives */
static void poll_recv(void) {
    await_reply(try_recv_cq);
}

const struct command verbs_commands[] = {
    {"open", open_device},
    {"register", register_region},
    {"fill", fill},
    {"digest", digest},
    {"create", create},
    {"connect", connect_qp},
    {"state", state},
    {"move", move},
    {"post_recv", post_recv},
    {"post_send", post_send},
    {"poll_send", poll_send},
    {"poll_recv", poll_recv},
    {NULL, NULL},
};
