#include "stream.h"

#include <ifaddrs.h>
#include <linux/if_link.h>
#include <time.h>

enum {
    BATCH = 16
};

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

double now(void) {
    return seconds_on(CLOCK_MONOTONIC);
}

double cpu_seconds(void) {
    return seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}

int size(void) {
    static int known;
    if (!known) {
        const char *text = getenv("BENCH_SIZE");
        known = text ? (int)strtol(text, NULL, 10) : 0;
        CHECK(known > 0);
    }
    return known;
}

double at_both_ends(double ours) {
    double theirs;
    exchange(&ours, &theirs, sizeof ours);
    return ours + theirs;
}

unsigned frames_sent(void) {
    struct ifaddrs *all;
    unsigned frames = 0;
    OK(getifaddrs(&all));
    for (struct ifaddrs *each = all; each; each = each->ifa_next)
        if (each->ifa_data && strcmp(each->ifa_name, "lo") != 0)
            frames += ((struct rtnl_link_stats *)each->ifa_data)->tx_packets;
    freeifaddrs(all);
    return frames;
}

struct ibv_cq *new_cq(int capacity) {
    struct ibv_cq *completions = ibv_create_cq(context, capacity, NULL, NULL, 0);
    CHECK(completions);
    return completions;
}

struct ibv_qp *sized_qp(struct ibv_cq *completions, uint32_t sends, uint32_t receives) {
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    settings.path_mtu = port.active_mtu;
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_RC,
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {sends, receives, 1, 1, 0},
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    CHECK(qp);
    return qp;
}

struct ibv_wc spin_for(struct ibv_cq *completions) {
    struct ibv_wc wc;
    int polled;
    while ((polled = ibv_poll_cq(completions, 1, &wc)) == 0)
        continue;
    EQUAL(polled, 1);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    return wc;
}

void stream(struct ibv_qp **qps, int count, int depth, uint32_t bytes, int total,
            struct remote target, struct account *account) {
    struct ibv_sge element = piece(0, bytes);
    struct ibv_send_wr write = request(0, IBV_WR_RDMA_WRITE, &element);
    write.wr.rdma.remote_addr = target.address;
    write.wr.rdma.rkey = target.rkey;
    meet();
    double start = now(), cpu = cpu_seconds();
    for (int posted = 0, done = 0; done < total;) {
        if (posted < count * depth && posted < total) {
            write.wr_id = posted % count;
        } else {
            write.wr_id = spin_for(qps[0]->send_cq).wr_id;
            done++;
        }
        if (posted < total) {
            OK(post(qps[write.wr_id], write));
            posted++;
        }
    }
    account->messages += total;
    account->seconds += now() - start;
    account->cpu_seconds += cpu_seconds() - cpu;
    account->cpu_seconds += end_turn(qps[0]);
}

double end_turn(struct ibv_qp *qp) {
    double theirs;
    OK(post_simple(qp, 0, IBV_WR_SEND, 0));
    spin_for(qp->send_cq);
    exchange(&(double){0}, &theirs, sizeof theirs);
    return theirs;
}

/* Returns whether the SEND that ends the turn was among them. */
static bool commit_arrivals(struct ibv_qp *qp) {
    struct rfxdv_arrival arrivals[BATCH];
    int count = rfxdv_poll_arrivals(qp->recv_cq, BATCH, arrivals);
    CHECK(count >= 0);
    for (int i = 0; i < count; i++)
        OK(rfxdv_commit(qp, arrivals[i].seq));
    return count > 0 && arrivals[count - 1].opcode == IBV_WR_SEND;
}

void serve(struct ibv_qp *qp, bool commits) {
    OK(post_receive(qp, 0, piece(0, 0)));
    meet();
    double cpu = cpu_seconds();
    while (commits && !commit_arrivals(qp))
        continue;
    for (struct ibv_wc wc; (wc = spin_for(qp->recv_cq)).opcode != IBV_WC_RECV;) {
        if (wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
            OK(post_receive(qp, 0, piece(0, 0)));
            OK(post_simple(qp, 0, IBV_WR_SEND, 0));
        }
    }
    cpu = cpu_seconds() - cpu;
    exchange(&cpu, &(double){0}, sizeof cpu);
}

void print_account(const char *name, struct account account) {
    printf("%s_per_s=%f %s_cores=%f\n", name, account.messages / account.seconds, name,
           account.cpu_seconds / account.seconds);
}
