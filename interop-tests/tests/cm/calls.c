/* Cases for librdmacm's calls. */
#include "rig.h"

#include <dirent.h>
#include <malloc.h>

enum {
    CYCLES = 20000,
    /* Enough for the tables to grow to the most connections that are in time-wait at once. */
    WARM_UP = 3000,
    AT_ONCE = BACKLOG
};

static struct ibv_qp_attr query(struct rdma_cm_id *id) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(!ibv_query_qp(id->qp, &attr, IBV_QP_DEST_QPN * 2 - 1, &init));
    return attr;
}

static void binding(void) {
    int yes = 1;
    struct rdma_cm_id *any = new_id(NULL, RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(any, address("0.0.0.0", 0)) && !any->verbs);
    int port = ntohs(rdma_get_src_port(any));
    FAILS(rdma_bind_addr(any, address(host, 0)), EINVAL);

    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    FAILS(rdma_bind_addr(id, address(host, port)), EADDRINUSE);
    FAILS(rdma_bind_addr(id, address("192.0.2.99", 0)), EADDRNOTAVAIL);
    CHECK(!rdma_bind_addr(new_id(NULL, RDMA_PS_UDP), address(host, port)));
    struct rdma_cm_id *six = new_id(NULL, RDMA_PS_TCP);
    struct sockaddr_in6 any6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    FAILS(rdma_bind_addr(six, (struct sockaddr *)&any6), EADDRINUSE);
    CHECK(!rdma_set_option(six, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &yes, sizeof yes));
    CHECK(!rdma_bind_addr(six, (struct sockaddr *)&any6));
    CHECK(!rdma_destroy_id(any) && !rdma_bind_addr(id, address(host, port)));
    CHECK(id->verbs && id->port_num == 1);
    CHECK(!rdma_bind_addr(new_id(NULL, RDMA_PS_TCP), address("127.0.0.1", port)));

    struct rdma_cm_id *sharers[] = {new_id(NULL, RDMA_PS_IB), new_id(NULL, RDMA_PS_IB)};
    for (int i = 0; i < 2; i++) {
        FAILS(rdma_set_option(sharers[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, 1),
              EINVAL);
        CHECK(!rdma_set_option(sharers[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, 4));
        CHECK(!rdma_bind_addr(sharers[i], address(host, PORT)));
    }
    FAILS(rdma_listen(sharers[0], 1), EADDRINUSE);
    /* Closing a channel ends its IDs. */
    rdma_destroy_event_channel(sharers[1]->channel);
    CHECK(!rdma_listen(sharers[0], 1));

    struct rdma_cm_id *lost = new_id(NULL, RDMA_PS_TCP);
    CHECK(!rdma_resolve_addr(lost, NULL, address("192.0.2.99", PORT), 1000));
    CHECK(expect(lost->channel, RDMA_CM_EVENT_ADDR_ERROR).status == -ETIMEDOUT);
}

static void *await_event(void *channel) {
    struct rdma_cm_event *event = NULL;
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void channels(void) {
    struct rdma_cm_event *event = NULL;
    struct rdma_cm_id *id = new_id(NULL, RDMA_PS_TCP);
    struct rdma_event_channel *old = id->channel;
    CHECK(!fcntl(old->fd, F_SETFL, O_NONBLOCK) && !readable(old, 0));
    FAILS(rdma_get_cm_event(old, &event), EAGAIN);

    /* An event follows its ID to another channel, and goes when the ID does. */
    CHECK(!rdma_resolve_addr(id, NULL, address(host, PORT), PATIENCE_MS));
    CHECK(readable(old, PATIENCE_MS) && !rdma_migrate_id(id, rdma_create_event_channel()));
    CHECK(!readable(old, 0) && expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED).id == id);
    struct rdma_event_channel *channel = id->channel;
    CHECK(!rdma_resolve_route(id, PATIENCE_MS) && readable(channel, PATIENCE_MS));
    CHECK(!rdma_destroy_id(id) && !readable(channel, 0));

    pthread_t thread = 0;
    void *result = NULL;
    CHECK(!pthread_create(&thread, NULL, await_event, channel) && !pthread_cancel(thread));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    routed(channel, RDMA_PS_TCP);
}

static void handshake(void) {
    char data[197] = "request";
    uint8_t tos = 32;
    uint8_t timeout = 12;
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    struct rdma_cm_id *active = with_qp(routed(NULL, RDMA_PS_TCP));
    CHECK(active->route.num_paths == 1 && active->route.path_rec->mtu == IBV_MTU_1024);
    CHECK(!rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
    CHECK(!rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
    struct rdma_conn_param param = {data, 57, 2, 3, .retry_count = 5, .rnr_retry_count = 4};
    FAILS(rdma_connect(active, &param), EINVAL);
    param.private_data_len = 56;
    CHECK(!rdma_connect(active, &param));

    struct rdma_cm_event event = expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_conn_param got = event.param.conn;
    CHECK(event.listen_id == server && got.qp_num == active->qp->qp_num);
    CHECK(got.private_data_len == 56 && !strcmp(got.private_data, "request"));
    CHECK(got.responder_resources == 3 && got.initiator_depth == 2 && got.retry_count == 5);
    struct rdma_cm_id *passive = with_qp(event.id);
    CHECK(rdma_get_dst_port(passive) == rdma_get_src_port(active));
    param = (struct rdma_conn_param){"reply", 6, 3, 1, .rnr_retry_count = 6};
    CHECK(!rdma_accept(passive, &param));

    /* The other side has not taken its event, so it has not confirmed. */
    CHECK(!rdma_notify(passive, IBV_EVENT_COMM_EST));
    CHECK(expect(server->channel, RDMA_CM_EVENT_ESTABLISHED).id == passive);
    FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EISCONN);
    got = expect(active->channel, RDMA_CM_EVENT_ESTABLISHED).param.conn;
    CHECK(got.private_data_len == 196 && !strcmp(got.private_data, "reply"));

    struct ibv_qp_attr near = query(active);
    struct ibv_qp_attr far = query(passive);
    CHECK(near.rnr_retry == 6 && far.rnr_retry == 4 && near.retry_cnt == 5 && far.retry_cnt == 5);
    CHECK(near.max_rd_atomic == 3 && near.max_dest_rd_atomic == 1 && far.timeout == 12);
    CHECK(near.ah_attr.grh.traffic_class == 32 && far.ah_attr.grh.traffic_class == 32);

    CHECK(!rdma_disconnect(passive));
    expect(active->channel, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(!rdma_disconnect(active));
    expect(server->channel, RDMA_CM_EVENT_DISCONNECTED);
    expect(active->channel, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

static void echoed_depths(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    struct rdma_cm_id *active = with_qp(routed(NULL, RDMA_PS_TCP));
    CHECK(!rdma_connect(active, NULL));
    struct rdma_cm_event event = expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(!rdma_accept(with_qp(event.id), &event.param.conn));
    expect(active->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(query(active).max_rd_atomic == 16 && query(event.id).max_dest_rd_atomic == 16);
    CHECK(query(active).max_dest_rd_atomic == 16 && query(event.id).max_rd_atomic == 16);
}

static void extra_depth(void) {
    struct rdma_cm_id *id = with_qp(routed(NULL, RDMA_PS_TCP));
    struct ibv_device_attr device;
    CHECK(!ibv_query_device(id->verbs, &device));
    CHECK(device.max_qp_rd_atom == 16 && device.max_qp_init_rd_atom == 16);

    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = id->qp->qp_num,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}},
        .max_rd_atomic = 128,
        .max_dest_rd_atomic = 32,
    };
    CHECK(!ibv_query_gid(id->verbs, 1, 1, &attr.ah_attr.grh.dgid));
    CHECK(!ibv_modify_qp(id->qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(id->qp, &attr,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    CHECK(query(id).max_rd_atomic == 128 && query(id).max_dest_rd_atomic == 32);
}

static void refusal(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    struct rdma_cm_id *active = with_qp(routed(NULL, RDMA_PS_TCP));
    CHECK(!rdma_connect(active, NULL));
    CHECK(!rdma_reject(expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id, "no", 3));
    struct rdma_cm_event event = expect(active->channel, RDMA_CM_EVENT_REJECTED);
    CHECK(event.status == 28 && !strcmp(event.param.conn.private_data, "no"));

    /* A request that was never taken goes with its listener. */
    active = with_qp(routed(NULL, RDMA_PS_TCP));
    CHECK(!rdma_connect(active, NULL) && readable(server->channel, PATIENCE_MS));
    CHECK(!rdma_destroy_id(server));
    CHECK(expect(active->channel, RDMA_CM_EVENT_REJECTED).status == 28);
}

static struct rdma_cm_id *endpoint(enum ibv_qp_type type, int flags) {
    struct rdma_addrinfo hints = {
        .ai_flags = flags, .ai_qp_type = (int)type, .ai_port_space = RDMA_PS_IB};
    struct rdma_addrinfo *found = NULL;
    struct rdma_cm_id *id = NULL;
    CHECK(!rdma_getaddrinfo(host, "7174", &hints, &found));
    CHECK(!rdma_create_ep(&id, found, NULL, NULL));
    CHECK(!rdma_migrate_id(id, rdma_create_event_channel()));
    rdma_freeaddrinfo(found);
    return id;
}

static void send_over(enum ibv_qp_type sender, enum ibv_qp_type receiver) {
    struct rdma_cm_id *server = endpoint(receiver, RAI_PASSIVE);
    struct rdma_cm_id *active = with_qp(endpoint(sender, 0));
    CHECK(!rdma_listen(server, 1) && !rdma_connect(active, NULL));
    struct rdma_cm_id *passive = with_qp(expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id);
    struct ibv_recv_wr receive = {.wr_id = 9};
    struct ibv_send_wr send = {.opcode = IBV_WR_SEND};
    struct ibv_recv_wr *bad_receive = NULL;
    struct ibv_send_wr *bad_send = NULL;
    if (receiver == IBV_QPT_XRC_RECV) {
        CHECK(!rdma_create_srq(passive, NULL, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}}));
        CHECK(!ibv_get_srq_num(passive->srq, &send.qp_type.xrc.remote_srqn));
        CHECK(!ibv_post_srq_recv(passive->srq, &receive, &bad_receive));
    } else {
        CHECK(!ibv_post_recv(passive->qp, &receive, &bad_receive));
    }
    CHECK(!rdma_accept(passive, NULL));
    expect(active->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!ibv_post_send(active->qp, &send, &bad_send));
    struct ibv_wc done = {0};
    for (int i = 0; i < PATIENCE_MS && !ibv_poll_cq(passive->recv_cq, 1, &done); i++)
        usleep(1000);
    CHECK(done.wr_id == 9 && done.status == IBV_WC_SUCCESS && !rdma_destroy_id(server));
}

static void transports(void) {
    send_over(IBV_QPT_UC, IBV_QPT_UC);
    send_over(IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV);
}

static void datagrams(void) {
    struct rdma_conn_param param = {.private_data = "where", .private_data_len = 6, .qp_num = 77};
    struct rdma_cm_id *client = routed(NULL, RDMA_PS_UDP);
    CHECK(!rdma_connect(client, &param));
    CHECK(expect(client->channel, RDMA_CM_EVENT_UNREACHABLE).status == 1);

    struct rdma_cm_id *server = listener(RDMA_PS_UDP);
    client = routed(NULL, RDMA_PS_UDP);
    CHECK(!rdma_connect(client, &param));
    struct rdma_cm_event event = expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(event.param.ud.private_data_len == 180 && !strcmp(event.param.ud.private_data, "where"));
    CHECK(!rdma_accept(event.id, &param));
    struct rdma_ud_param found = expect(client->channel, RDMA_CM_EVENT_ESTABLISHED).param.ud;
    CHECK(found.qp_num == 77 && found.qkey == RDMA_UDP_QKEY && found.ah_attr.grh.sgid_index == 1);

    struct rdma_cm_id *member = new_id(NULL, RDMA_PS_UDP);
    CHECK(!rdma_bind_addr(member, address(host, 0)));
    FAILS(rdma_join_multicast(member, address(host, 0), NULL), EINVAL);
    CHECK(!rdma_join_multicast(member, address("239.1.2.3", 0), NULL));
    CHECK(!rdma_join_multicast(member, address("239.1.2.4", 0), NULL));
    CHECK(!rdma_leave_multicast(member, address("239.1.2.3", 0)));
    found = expect(member->channel, RDMA_CM_EVENT_MULTICAST_JOIN).param.ud;
    CHECK(found.qp_num == 0xffffff && found.ah_attr.grh.dgid.raw[15] == 4);
    CHECK(!rdma_leave_multicast(member, address("239.1.2.4", 0)) && !rdma_destroy_id(member));
}

/* A client exits without a word, and its own child's exit ends nothing. */
static void departure(void) {
    int go[2];
    int status = 0;
    char byte = 0;
    CHECK(!pipe(go));
    if (!fork()) {
        CHECK(!close(go[1]) && read(go[0], &byte, 1) == 1);
        struct rdma_cm_id *id = with_qp(routed(NULL, RDMA_PS_TCP));
        CHECK(!rdma_connect(id, NULL));
        expect(id->channel, RDMA_CM_EVENT_ESTABLISHED);
        if (!fork()) {
            FAILS(rdma_destroy_id(id), EACCES);
            exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0 && read(go[0], &byte, 1) == 1);
        exit(0);
    }
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    CHECK(write(go[1], "", 1) == 1);
    CHECK(!rdma_accept(with_qp(expect(server->channel, RDMA_CM_EVENT_CONNECT_REQUEST).id), NULL));
    expect(server->channel, RDMA_CM_EVENT_ESTABLISHED);
    CHECK(!readable(server->channel, 500) && write(go[1], "", 1) == 1);
    expect(server->channel, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(wait(&status) > 0 && status == 0);
}

static int descriptors(void) {
    int count = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (listing && readdir(listing))
        count++;
    CHECK(listing && !closedir(listing));
    return count;
}

/* Measured once time-wait is over. A queue pair that kept its number would keep its memory. */
static long heap(void) {
    sleep(2);
    struct mallinfo2 info = mallinfo2();
    return (long)(info.uordblks + info.hblkhd);
}

static void start(struct rdma_event_channel *channel) {
    CHECK(!rdma_resolve_addr(new_id(channel, RDMA_PS_TCP), NULL, address(host, PORT), PATIENCE_MS));
}

/* Takes `count` connections from start to end, AT_ONCE at a time. */
static void converse(struct rdma_event_channel *channel, int serves, int count) {
    for (int i = 0; i < AT_ONCE && !serves; i++)
        start(channel);
    while (count) {
        struct rdma_cm_event *event = NULL;
        CHECK(readable(channel, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
        struct rdma_cm_id *id = event->id;
        enum rdma_cm_event_type type = event->event;
        CHECK(!event->status && !rdma_ack_cm_event(event));
        if (type == RDMA_CM_EVENT_ADDR_RESOLVED) {
            CHECK(!rdma_resolve_route(id, PATIENCE_MS));
        } else if (type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
            CHECK(!rdma_connect(with_qp(id), NULL));
        } else if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            CHECK(!rdma_accept(with_qp(id), NULL));
        } else if (type == RDMA_CM_EVENT_ESTABLISHED) {
            CHECK(serves || !rdma_disconnect(id));
        } else {
            CHECK(type == RDMA_CM_EVENT_DISCONNECTED);
            rdma_destroy_qp(id);
            CHECK(!rdma_destroy_id(id));
            rdma_destroy_event_channel(rdma_create_event_channel());
            if (--count >= AT_ONCE && !serves)
                start(channel);
        }
    }
}

static void cycles(struct rdma_event_channel *channel, int serves) {
    converse(channel, serves, WARM_UP);
    long bytes = heap();
    int open = descriptors();
    converse(channel, serves, CYCLES);
    bytes = heap() - bytes;
    open = descriptors() - open;
    fprintf(stdout, "grew by %ld bytes and %d descriptors\n", bytes, open);
    CHECK(!fflush(stdout) && bytes < 4L * CYCLES && open == 0);
}

static void serve_cycles(void) {
    struct rdma_cm_id *server = listener(RDMA_PS_TCP);
    CHECK(puts("listening") > 0 && !fflush(stdout));
    cycles(server->channel, 1);
}

static void run_cycles(void) {
    cycles(rdma_create_event_channel(), 0);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(binding),    CASE(channels),      CASE(handshake),   CASE(refusal),
        CASE(datagrams),  CASE(departure),     CASE(transports),  CASE(serve_cycles),
        CASE(run_cycles), CASE(echoed_depths), CASE(extra_depth), {0},
    };
    return run_case(cases, argc, argv);
}
