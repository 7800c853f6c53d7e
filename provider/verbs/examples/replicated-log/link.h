/*
 * A connection between sender and replica, in stock verbs: an RC queue pair for the records, and
 * a TCP connection that sets it up and then only shows whether the peer is alive.
 *
 * A fault on this host ends the program. A fault of the peer or the network returns false.
 */
#pragma once
#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

/* For calls that set errno, and for those that return it. */
#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))
#define MUST_OK(call) ((errno = (call)) == 0 ? (void)0 : err(1, "%s", #call))

/* What the replica tells each new sender. */
struct greeting {
    uint64_t ring_address;
    uint32_t ring_key;
    /* The newest record that is on its disk. */
    uint64_t last;
    /* The record that it refused for its content on the connection before this one, or 0. */
    uint64_t refused;
};

struct link {
    struct ibv_mr *ring;
    struct ibv_comp_channel *channel;
    /* These last for one connection. */
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    int tcp;
};

/* These return a socket. Connecting returns -1 if nobody answers. */
int tcp_listen(const char *host, const char *port);
int tcp_connect(const char *host, const char *port);

/* Opens the first RDMA device, and registers the ring. */
void link_init(struct link *link, void *ring, size_t size, unsigned access);

/* Takes over `tcp`, and creates a queue pair that is not connected yet. */
void link_open(struct link *link, int tcp);

/* The two halves of the handshake. */
bool link_accept(struct link *link, const struct greeting *greeting);
bool link_connect(struct link *link, struct greeting *greeting);

/*
 * Sleeps until the completion queue may have news; call it after finding the queue empty. Returns
 * false if instead the peer has hung up, or `rival` (a descriptor, or -1) is readable.
 */
bool link_wait(struct link *link, int rival);

/* After this, no packet of the connection can reach the ring. */
void link_close(struct link *link);
