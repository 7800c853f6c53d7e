/* Rate limits, and the settings of congestion control. */
#include "rig.h"

#include <time.h>

static uint32_t limit_of(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr shape;
    OK(ibv_query_qp(qp, &attr, IBV_QP_RATE_LIMIT, &shape));
    return attr.rate_limit;
}

static void congestion_settings(void) {
    struct ibv_qp *qp = new_qp(cq);
    struct rfxdv_congestion_attr attr;
    OK(rfxdv_query_congestion(qp, &attr));
    CHECK(attr.ecn == 1 && attr.cnp_dscp == 48 && attr.paced_rate_kbps == 0);
    EQUAL(rfxdv_modify_congestion(qp, &attr), EINVAL);

    attr.comp_mask = RFXDV_CONGESTION_ATTR_ECN | RFXDV_CONGESTION_ATTR_DCQCN;
    attr.ecn = 0;
    attr.cnp_dscp = 1;
    attr.dcqcn_alpha_gain = 1025;
    EQUAL(rfxdv_modify_congestion(qp, &attr), EINVAL);
    attr.dcqcn_alpha_gain = 64;
    OK(rfxdv_modify_congestion(qp, &attr));
    OK(rfxdv_query_congestion(qp, &attr));
    CHECK(attr.ecn == 0 && attr.cnp_dscp == 48 && attr.dcqcn_alpha_gain == 64);

    attr.comp_mask = 1 << 20;
    EQUAL(rfxdv_modify_congestion(qp, &attr), EOPNOTSUPP);
    EQUAL(rfxdv_modify_congestion(qp, NULL), EINVAL);
    EQUAL(rfxdv_query_congestion(NULL, &attr), EINVAL);
    EQUAL(rfxdv_query_congestion(qp, NULL), EINVAL);
}
ALONE(congestion_settings)

static long long milliseconds(void) {
    struct timespec now;
    OK(clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static void rate_limit_requester(void) {
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(context, NULL, &device));
    CHECK(ibv_is_qpt_supported(device.packet_pacing_caps.supported_qpts, IBV_QPT_UC));
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    struct ibv_qp_rate_limit_attr limit = {device.packet_pacing_caps.qp_rate_limit_min - 1, 0, 0,
                                           0};
    EQUAL(ibv_modify_qp_rate_limit(qp, &limit), EINVAL);
    limit.rate_limit = 80000;
    OK(ibv_modify_qp_rate_limit(qp, &limit));
    EQUAL(limit_of(qp), 80000);

    /* 8 Mbit at 80 Mbit/s. */
    long long start = milliseconds();
    OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, BUFFER));
    COMPLETES(cq, 1, IBV_WC_SUCCESS);
    CHECK(milliseconds() - start >= 100);

    struct ibv_qp_attr attr = {.rate_limit = 0};
    OK(ibv_modify_qp(qp, &attr, IBV_QP_RATE_LIMIT));
    EQUAL(limit_of(qp), 0);
    meet();
}

static void rate_limit_responder(void) {
    connect_qp(new_qp(cq));
    meet();
}
PAIRED(rate_limit)
