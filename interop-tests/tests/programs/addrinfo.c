/* The events that a newer librdmacm writes to a channel itself. */
#include "../cm/rig.h"

/* The installed headers are older than these. */
enum {
    ADDRINFO_RESOLVED = 16,
    USER = 18
};

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
                          const struct rdma_addrinfo *hints);
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);
int rdma_write_cm_event(struct rdma_cm_id *id, int event, int status, uint64_t argument);

static void resolving(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP};
    struct rdma_addrinfo *found = NULL;
    CHECK(!rdma_resolve_addrinfo(id, host, "7174", &hints));
    CHECK(expect(id->channel, (int)ADDRINFO_RESOLVED).id == id && !rdma_query_addrinfo(id, &found));
    CHECK(!rdma_resolve_addr(id, NULL, found->ai_dst_addr, PATIENCE_MS));
    expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(id, PATIENCE_MS));
    expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    carry(id, join_up(id, server));
}

static void expect_own(struct rdma_cm_id *id, int status, uint64_t argument) {
    struct rdma_cm_event *event = NULL;
    CHECK(readable(id->channel, 0) && !rdma_get_cm_event(id->channel, &event));
    CHECK((int)event->event == USER && event->id == id && event->status == status);
    CHECK(!memcmp((char *)&event->param, &argument, sizeof argument) && !rdma_ack_cm_event(event));
}

static void writing(void) {
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    struct rdma_event_channel *old = id->channel;
    struct rdma_cm_id *other = new_id(old, RDMA_PS_TCP);
    CHECK(!rdma_write_cm_event(id, USER, -1, UINT64_MAX - 1) &&
          !rdma_write_cm_event(other, USER, 2, 2));
    CHECK(!rdma_resolve_addr(id, NULL, address(host, PORT), PATIENCE_MS));
    CHECK(!rdma_write_cm_event(id, USER, 3, 3));

    /* They follow their ID in order, and go when it does. */
    CHECK(!rdma_migrate_id(id, rdma_create_event_channel()));
    expect_own(id, -1, UINT64_MAX - 1);
    expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    expect_own(id, 3, 3);
    CHECK(readable(old, 0) && !rdma_destroy_id(other) && !readable(old, 0) && !rdma_destroy_id(id));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(resolving), CASE(writing), {0}};
    return run_case(cases, argc, argv);
}
