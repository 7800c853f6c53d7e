#include "link.h"

#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "record.h"

enum {
    PROTOCOL = 0x31474f4c, /* "LOG1" */
    PORT = 1,
    HANDSHAKE_SECONDS = 5,
    /* 268 ms a try. An rfx replica keeps the sender waiting for as long as its disk takes. */
    ACK_TIMEOUT = 16,
};

/* Each side sends one, the sender first. Numbers are little-endian. */
struct hello {
    uint32_t protocol, qp_num, psn, mtu;
    union ibv_gid gid;
    /* The greeting. The sender leaves it zero. */
    uint64_t ring_address, last, refused;
    uint32_t ring_key, unused;
};

static struct addrinfo *resolve(const char *host, const char *port) {
    struct addrinfo *found;
    int error = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        errx(1, "%s, port %s: %s", host, port, gai_strerror(error));
    return found;
}

static void limit_waits(int tcp) {
    const struct timeval limit = {.tv_sec = HANDSHAKE_SECONDS};
    MUST(setsockopt(tcp, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    MUST(setsockopt(tcp, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0);
}

int tcp_listen(const char *host, const char *port) {
    struct addrinfo *address = resolve(host, port);
    int tcp = socket(address->ai_family, SOCK_STREAM, 0);
    MUST(tcp >= 0 && setsockopt(tcp, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    if (bind(tcp, address->ai_addr, address->ai_addrlen) || listen(tcp, SOMAXCONN))
        err(1, "cannot listen on %s, port %s", host, port);
    freeaddrinfo(address);
    return tcp;
}

int tcp_connect(const char *host, const char *port) {
    struct addrinfo *address = resolve(host, port);
    int tcp = socket(address->ai_family, SOCK_STREAM, 0);
    MUST(tcp >= 0);
    limit_waits(tcp);
    if (connect(tcp, address->ai_addr, address->ai_addrlen)) {
        close(tcp);
        tcp = -1;
    }
    freeaddrinfo(address);
    return tcp;
}

void link_init(struct link *link, void *ring, size_t size, unsigned access) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices || !devices[0])
        errx(1, "no RDMA device; `rfx run` provides one");
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    ibv_free_device_list(devices);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    MUST(pd);
    *link = (struct link){
        .ring = ibv_reg_mr(pd, ring, size, access),
        .channel = ibv_create_comp_channel(context),
    };
    MUST(link->ring && link->channel);
}

void link_open(struct link *link, int tcp) {
    limit_waits(tcp);
    link->tcp = tcp;
    /* A queue of its own, so that no completion outlives its connection. */
    link->cq = ibv_create_cq(link->ring->context, SLOTS, NULL, link->channel, 0);
    MUST(link->cq);
    MUST_OK(ibv_req_notify_cq(link->cq, 0));
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = link->cq,
        .recv_cq = link->cq,
        .cap = {.max_send_wr = SLOTS, .max_send_sge = 1},
        .sq_sig_all = 1,
    };
    link->qp = ibv_create_qp(link->ring->pd, &shape);
    MUST(link->qp);
}

/* The address of our end of `tcp`, as a GID. */
static union ibv_gid local_gid(int tcp) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } local = {0};
    MUST(getsockname(tcp, &local.any, &(socklen_t){sizeof local}) == 0);
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    if (local.any.sa_family == AF_INET)
        memcpy(&gid.raw[12], &local.v4.sin_addr, sizeof local.v4.sin_addr);
    else
        memcpy(gid.raw, &local.v6.sin6_addr, sizeof gid);
    return gid;
}

/* Describes our queue pair, and returns the index of its GID. */
static int introduce(const struct link *link, struct hello *own) {
    struct ibv_context *context = link->ring->context;
    struct ibv_port_attr port;
    MUST_OK(ibv_query_port(context, PORT, &port));
    /* Queue pair numbers get reused. A random PSN keeps an old connection's packets out. */
    uint32_t psn;
    MUST(getrandom(&psn, sizeof psn, 0) == sizeof psn);
    *own = (struct hello){
        .protocol = htole32(PROTOCOL),
        .qp_num = htole32(link->qp->qp_num),
        .psn = htole32(psn >> 8),
        .mtu = htole32(port.active_mtu),
        .gid = local_gid(link->tcp),
    };
    for (int index = 0; index < port.gid_tbl_len; index++) {
        struct ibv_gid_entry entry;
        if (ibv_query_gid_ex(context, PORT, index, &entry, 0) == 0 &&
            entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
            !memcmp(&entry.gid, &own->gid, sizeof own->gid))
            return index;
    }
    errx(1, "%s is not on the interface that leads to the peer",
         ibv_get_device_name(context->device));
}

static bool connect_qp(struct ibv_qp *qp, int gid_index, const struct hello *own,
                       const struct hello *peer) {
    struct ibv_qp_attr attr = {
        .port_num = PORT,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = le32toh(le32toh(own->mtu) < le32toh(peer->mtu) ? own->mtu : peer->mtu),
        .dest_qp_num = le32toh(peer->qp_num),
        .rq_psn = le32toh(peer->psn),
        .sq_psn = le32toh(own->psn),
        .ah_attr = {.is_global = 1,
                    .port_num = PORT,
                    .grh = {.dgid = peer->gid, .sgid_index = gid_index, .hop_limit = 64}},
        .min_rnr_timer = 12,
        .timeout = ACK_TIMEOUT,
        .retry_cnt = 7,
        .rnr_retry = 7,
    };
    const struct {
        enum ibv_qp_state state;
        int mask;
    } steps[] = {
        {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MAX_QP_RD_ATOMIC},
    };
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        attr.qp_state = steps[i].state;
        errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | steps[i].mask);
        if (errno) {
            warn("cannot connect to the peer's queue pair");
            return false;
        }
    }
    return true;
}

static bool send_hello(int tcp, const struct hello *own) {
    return send(tcp, own, sizeof *own, MSG_NOSIGNAL) == sizeof *own;
}

static bool receive_hello(int tcp, struct hello *peer) {
    if (recv(tcp, peer, sizeof *peer, MSG_WAITALL) != sizeof *peer)
        return false;
    if (le32toh(peer->protocol) != PROTOCOL) {
        warnx("the peer speaks another protocol");
        return false;
    }
    return true;
}

bool link_accept(struct link *link, const struct greeting *greeting) {
    struct hello own, peer;
    int gid_index = introduce(link, &own);
    own.ring_address = htole64(greeting->ring_address);
    own.ring_key = htole32(greeting->ring_key);
    own.last = htole64(greeting->last);
    own.refused = htole64(greeting->refused);
    /* We answer last, so the sender's first WRITE finds the queue pair ready. */
    return receive_hello(link->tcp, &peer) && connect_qp(link->qp, gid_index, &own, &peer) &&
           send_hello(link->tcp, &own);
}

bool link_connect(struct link *link, struct greeting *greeting) {
    struct hello own, peer;
    int gid_index = introduce(link, &own);
    if (!send_hello(link->tcp, &own) || !receive_hello(link->tcp, &peer))
        return false;
    *greeting = (struct greeting){
        .ring_address = le64toh(peer.ring_address),
        .ring_key = le32toh(peer.ring_key),
        .last = le64toh(peer.last),
        .refused = le64toh(peer.refused),
    };
    return connect_qp(link->qp, gid_index, &own, &peer);
}

bool link_wait(struct link *link, int rival) {
    struct pollfd watched[] = {
        {.fd = link->channel->fd, .events = POLLIN},
        {.fd = link->tcp, .events = POLLIN},
        {.fd = rival, .events = POLLIN},
    };
    while (poll(watched, sizeof watched / sizeof *watched, -1) < 0)
        MUST(errno == EINTR);
    if (!watched[0].revents)
        return false;

    /* The queue is armed again before the caller polls it, so no news falls in between. */
    struct ibv_cq *cq;
    void *unused;
    MUST(ibv_get_cq_event(link->channel, &cq, &unused) == 0);
    ibv_ack_cq_events(cq, 1);
    MUST_OK(ibv_req_notify_cq(cq, 0));
    return true;
}

void link_close(struct link *link) {
    MUST_OK(ibv_destroy_qp(link->qp));
    MUST_OK(ibv_destroy_cq(link->cq));
    close(link->tcp);
}
