/* librdmacm on rfx0 and the kernel's rxe0 in one process. ADDRESS is that of rfx0. */
#include "../cm/rig.h"

#include <sys/stat.h>

static const char KERNELS[] = "192.0.2.2";

static int is_on(struct rdma_cm_id *id, const char *device) {
    return id->verbs && !strcmp(ibv_get_device_name(id->verbs->device), device);
}

/* From `id` to a listener on the same channel. */
static void converse(struct rdma_cm_id *id, struct rdma_cm_id *server, const char *ip,
                     const char *device) {
    uint8_t timeout = 19;
    CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    CHECK(!rdma_resolve_addr(id, NULL, address(ip, PORT), PATIENCE_MS));
    CHECK(expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED).id == id && is_on(id, device));
    CHECK(!rdma_resolve_route(id, PATIENCE_MS));
    expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    struct rdma_cm_id *passive = join_up(id, server);
    CHECK(is_on(passive, device) && rdma_get_dst_port(passive) == rdma_get_src_port(id));
    carry(id, passive);
    carry(passive, id);

    struct ibv_qp_attr attr;
    CHECK(!ibv_query_qp(id->qp, &attr, IBV_QP_TIMEOUT, &(struct ibv_qp_init_attr){0}));
    CHECK(attr.timeout == timeout);
    rdma_destroy_qp(id);
    CHECK(!rdma_destroy_id(id));
    CHECK(expect(server->channel, RDMA_CM_EVENT_DISCONNECTED).id == passive);
    rdma_destroy_qp(passive);
    CHECK(!rdma_destroy_id(passive));
}

static void a_wildcard_hears_both(void) {
    struct rdma_cm_id *server = new_id(NULL, RDMA_PS_TCP);
    struct rdma_event_channel *channel = server->channel;
    CHECK(!rdma_bind_addr(server, address("0.0.0.0", PORT)) && !rdma_listen(server, 1));
    FAILS(rdma_bind_addr(new_id(channel, RDMA_PS_TCP), address(KERNELS, PORT)), EADDRNOTAVAIL);
    converse(new_id(channel, RDMA_PS_TCP), server, host, "rfx0");
    converse(new_id(channel, RDMA_PS_TCP), server, KERNELS, "rxe0");

    /* A client that is bound to a wildcard keeps its port. */
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(id, address("0.0.0.0", PORT + 1)));
    converse(id, server, KERNELS, "rxe0");
    CHECK(!rdma_destroy_id(server));
}

static void an_address_chooses(void) {
    struct rdma_cm_id *server = new_id(NULL, RDMA_PS_TCP);
    struct rdma_event_channel *channel = server->channel;
    FAILS(rdma_bind_addr(server, address("192.0.2.99", PORT)), EADDRNOTAVAIL);
    CHECK(!rdma_bind_addr(server, address(KERNELS, PORT)) && !rdma_listen(server, 1));
    FAILS(rdma_bind_addr(new_id(channel, RDMA_PS_TCP), address("0.0.0.0", PORT)), EADDRINUSE);
    CHECK(is_on(server, "rxe0") && is_on(listener(RDMA_PS_TCP), "rfx0"));
    converse(new_id(channel, RDMA_PS_TCP), server, KERNELS, "rxe0");

    /* A request beyond the backlog is rejected, and one that was never taken goes with its
     * listener. */
    host = KERNELS;
    struct rdma_cm_id *waiting = with_qp(routed(NULL, RDMA_PS_TCP));
    struct rdma_cm_id *too_many = with_qp(routed(NULL, RDMA_PS_TCP));
    CHECK(!rdma_connect(waiting, NULL) && readable(channel, PATIENCE_MS) &&
          !rdma_connect(too_many, NULL));
    expect(too_many->channel, RDMA_CM_EVENT_REJECTED);
    CHECK(!rdma_migrate_id(server, too_many->channel) && !readable(channel, 0));
    CHECK(readable(server->channel, 0) && !rdma_destroy_id(server) &&
          !readable(too_many->channel, 0));
    expect(waiting->channel, RDMA_CM_EVENT_REJECTED);
}

static void a_group_is_joined(void) {
    struct rdma_cm_id *member = new_id(NULL, RDMA_PS_UDP);
    CHECK(!rdma_bind_addr(member, address(KERNELS, 0)));
    CHECK(!rdma_join_multicast(member, address("239.1.2.3", 0), NULL));
    struct rdma_cm_event event = expect(member->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
    CHECK(event.id == member && event.param.ud.ah_attr.grh.dgid.raw[15] == 3);
    CHECK(!rdma_leave_multicast(member, address("239.1.2.3", 0)) && !rdma_destroy_id(member));
}

static long threads(void) {
    struct stat tasks;
    CHECK(!stat("/proc/self/task", &tasks));
    return (long)tasks.st_nlink;
}

/* The kernel refuses a node after each change of credentials, so rfx opens another. */
static void a_replaced_node_leaves_no_thread(void) {
    long before = threads();
    for (int round = 0; round < 4; round++) {
        CHECK(!setgid(getgid()));
        struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
        CHECK(!rdma_bind_addr(id, address(KERNELS, 0)) && !rdma_destroy_id(id));
    }
    for (int waited = 0; threads() > before + 1; waited++)
        CHECK(waited < PATIENCE_MS && !usleep(1000));
}

/* In one process, since each start is slow under emulation. */
static void all(void) {
    a_wildcard_hears_both();
    a_group_is_joined();
    an_address_chooses();
    a_replaced_node_leaves_no_thread();
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(all), {0}};
    return run_case(cases, argc, argv);
}
