/*
 * A stock UC sender: uc_writer PEER_IPV4 PEER_QPN. It prints its own QPN. Then, for each line
 * "RKEY OFFSET LENGTH", it WRITEs that part of its buffer to address OFFSET and prints the status.
 */
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static uint8_t buffer[1 << 20];

int main(int argc, char **argv) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(argc == 3 && devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    MUST(pd && cq);
    for (size_t i = 0; i < sizeof buffer; i++)
        buffer[i] = 1 + i % 251;
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, 0);
    struct ibv_qp_init_attr shape = {.qp_type = IBV_QPT_UC,
                                     .send_cq = cq,
                                     .recv_cq = cq,
                                     .cap = {1, 1, 1, 1, 0},
                                     .sq_sig_all = 1};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    MUST(mr && qp);

    struct ibv_qp_attr attr = {
        .port_num = 1,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = strtoul(argv[2], NULL, 10),
        .ah_attr = {.is_global = 1,
                    .port_num = 1,
                    .grh = {.dgid.raw = {[10] = 0xff, 0xff}, .sgid_index = 1, .hop_limit = 64}},
    };
    MUST(inet_pton(AF_INET, argv[1], &attr.ah_attr.grh.dgid.raw[12]) == 1);
    const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]) == 0);
    setlinebuf(stdout);
    printf("%u\n", qp->qp_num);

    for (unsigned rkey, offset, length; scanf("%u %u %u", &rkey, &offset, &length) == 3;) {
        struct ibv_send_wr *bad;
        struct ibv_send_wr write = {
            .opcode = IBV_WR_RDMA_WRITE,
            .sg_list = &(struct ibv_sge){(uintptr_t)buffer + offset, length, mr->lkey},
            .num_sge = 1,
            .wr.rdma = {offset, rkey},
        };
        MUST(ibv_post_send(qp, &write, &bad) == 0);
        struct ibv_wc completion;
        while (ibv_poll_cq(cq, 1, &completion) == 0)
            ;
        puts(ibv_wc_status_str(completion.status));
    }
    return 0;
}
