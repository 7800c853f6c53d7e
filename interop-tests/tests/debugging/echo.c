/* An echo service over rdma_cm, with several threads, that makes one mistake or none.
 * Usage: echo server|client ADDRESS MISTAKE
 *
 * Nothing but RDMA orders its threads: a request is allocated by the thread that posts it, and is
 * freed by the one that polls its completion. No buffer is initialised further than it has to be.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) check(condition, #condition, __LINE__)

enum {
    PORT = 7175,
    SENDERS = 3,
    MESSAGES_EACH = 20,
    MESSAGES = SENDERS * MESSAGES_EACH,
    ROOM = 6000,
    INLINE = 64,
};

/* It is sent with its padding, and with more of its text than has been written. */
struct message {
    uint8_t letter;
    uint32_t written;
    uint8_t text[ROOM];
};

struct request {
    struct message *message;
    struct ibv_mr *region;
};

/* The server's, for the client to READ. */
struct notice {
    uint64_t address, rkey;
};

static const char *mistake;
static bool is_server;
static struct rdma_event_channel *events;
static struct rdma_cm_id *listener, *connection;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct notice notice;
static struct request *board;
static volatile int unguarded;
static int *volatile nowhere;

static void check(bool holds, const char *text, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s (errno: %s)\n", line, text, strerror(errno));
        _exit(1);
    }
}

static bool makes(const char *name) {
    return strcmp(mistake, name) == 0;
}

/* Every third is registered on demand. */
static struct request *new_request(int number) {
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
    struct request *request = malloc(sizeof *request);
    request->message = malloc(sizeof *request->message);
    request->region = ibv_reg_mr(pd, request->message, sizeof *request->message,
                                 access | (number % 3 == 2 ? IBV_ACCESS_ON_DEMAND : 0));
    CHECK(request->region);
    return request;
}

static void free_request(struct request *request) {
    CHECK(!ibv_dereg_mr(request->region));
    free(request->message);
    free(request);
}

static void write_text(struct message *message, uint8_t letter, uint32_t length) {
    message->letter = letter;
    message->written = length;
    memset(message->text, letter, length);
}

static void check_text(const struct message *message) {
    for (uint32_t i = 0; i < message->written; i++)
        CHECK(message->text[i] == message->letter);
}

static void send_message(struct request *request, size_t length) {
    int flags = IBV_SEND_SIGNALED | (length <= INLINE ? IBV_SEND_INLINE : 0);
    CHECK(!rdma_post_send(connection, request, request->message, length, request->region, flags));
}

static void *send_messages(void *unused) {
    const uint32_t lengths[] = {1, 30, 90, 5000};
    struct request *requests[MESSAGES_EACH];
    for (int i = 0; i < MESSAGES_EACH; i++)
        requests[i] = new_request(i);
    for (int i = 0; i < MESSAGES_EACH; i++) {
        write_text(requests[i]->message, 'a' + i, lengths[i % 4]);
        send_message(requests[i], offsetof(struct message, text) + lengths[i % 4] + 8);
    }
    if (makes("race"))
        unguarded++;
    return unused;
}

static struct ibv_wc next_completion(void) {
    struct ibv_wc wc;
    struct ibv_cq *notified;
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
        CHECK(!ibv_req_notify_cq(cq, 0) && !ibv_get_cq_event(channel, &notified, &(void *){0}));
        ibv_ack_cq_events(notified, 1);
    }
    return wc;
}

static void *take_completions(void *unused) {
    for (int left = 2 * MESSAGES + !is_server, echoed = 0; left > 0; left--) {
        struct ibv_wc wc = next_completion();
        /* The client hangs up once it has every echo, and its last ACKs may have been lost. */
        check(wc.status == IBV_WC_SUCCESS || echoed == MESSAGES, ibv_wc_status_str(wc.status),
              __LINE__);
        bool is_receive = wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV;
        struct request *request = (struct request *)wc.wr_id;
        check_text(request->message);
        if (is_receive && makes("unreceived") && request->message->text[ROOM - 1])
            unguarded = 1;
        if (is_receive && is_server) {
            send_message(request, wc.byte_len);
            echoed++;
        } else {
            free_request(request);
        }
    }
    return unused;
}

static void create_queues(void) {
    CHECK((pd = ibv_alloc_pd(connection->verbs)));
    CHECK((channel = ibv_create_comp_channel(connection->verbs)));
    CHECK((cq = ibv_create_cq(connection->verbs, 4 * MESSAGES, NULL, channel, 0)));
    struct ibv_qp_init_attr shape = {.qp_type = IBV_QPT_RC,
                                     .send_cq = cq,
                                     .recv_cq = cq,
                                     .cap = {MESSAGES + 1, MESSAGES, 1, 1, INLINE}};
    CHECK(!rdma_create_qp(connection, pd, &shape));
    for (int i = 0; i < MESSAGES; i++) {
        struct request *request = new_request(i);
        struct message *message = request->message;
        CHECK(!rdma_post_recv(connection, request, message, sizeof *message, request->region));
        if (i == 0 && makes("freed"))
            free(message);
    }
}

static void expect(enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(events, &event) && event->event == type);
    connection = event->id;
    if (type == RDMA_CM_EVENT_ESTABLISHED && !is_server)
        memcpy(&notice, event->param.conn.private_data, sizeof notice);
    CHECK(!rdma_ack_cm_event(event));
}

static void *establish(void *address) {
    struct rdma_conn_param terms = {
        .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};
    if (is_server) {
        CHECK(!rdma_create_id(events, &listener, NULL, RDMA_PS_TCP));
        CHECK(!rdma_bind_addr(listener, address) && !rdma_listen(listener, 1));
        CHECK(puts("listening") > 0 && !fflush(stdout));
        expect(RDMA_CM_EVENT_CONNECT_REQUEST);
        create_queues();
        board = new_request(0);
        write_text(board->message, 'B', ROOM / 2);
        notice = (struct notice){(uintptr_t)board->message, board->region->rkey};
        terms.private_data = &notice;
        terms.private_data_len = sizeof notice;
        CHECK(!rdma_accept(connection, &terms));
    } else {
        CHECK(!rdma_create_id(events, &connection, NULL, RDMA_PS_TCP));
        CHECK(!rdma_resolve_addr(connection, NULL, address, 30000));
        expect(RDMA_CM_EVENT_ADDR_RESOLVED);
        CHECK(!rdma_resolve_route(connection, 30000));
        expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        create_queues();
        CHECK(!rdma_connect(connection, &terms));
    }
    expect(RDMA_CM_EVENT_ESTABLISHED);
    return NULL;
}

static pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, work, argument));
    return thread;
}

static void be_the_client(void) {
    struct request *copy = new_request(0);
    CHECK(!rdma_post_read(connection, copy, copy->message, sizeof *copy->message, copy->region,
                          IBV_SEND_SIGNALED, notice.address, notice.rkey));
    pthread_t senders[SENDERS];
    for (int i = 0; i < SENDERS; i++)
        senders[i] = start(send_messages, NULL);
    if (makes("race"))
        unguarded++;
    for (int i = 0; i < SENDERS; i++)
        CHECK(!pthread_join(senders[i], NULL));
}

static void tidy_up(void) {
    if (board)
        free_request(board);
    rdma_destroy_qp(connection);
    CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(pd));
    CHECK(!rdma_destroy_id(connection) && !(listener && rdma_destroy_id(listener)));
    rdma_destroy_event_channel(events);
}

static void *leak(void *unused) {
    CHECK(new_request(0)); /* NOLINT(clang-analyzer-unix.Malloc): on purpose. */
    return unused;         /* NOLINT(clang-analyzer-unix.Malloc) */
}

/* It is no mistake: the child only runs the leak check, and lacks the device's threads. Older
 * sanitizers hang in a child that was forked while another thread allocated, so that is tried
 * again. */
static void fork_a_child(void) {
    int status;
    do {
        if (fork() == 0) {
            alarm(30);
            exit(0);
        }
        CHECK(wait(&status) > 0);
    } while (status == SIGALRM);
    CHECK(status == 0);
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    CHECK(argc == 4 && inet_pton(AF_INET, argv[2], &address.sin_addr) == 1);
    is_server = strcmp(argv[1], "server") == 0;
    mistake = argv[3];
    CHECK((events = rdma_create_event_channel()));
    CHECK(!pthread_join(start(establish, &address), NULL));

    pthread_t poller = start(take_completions, NULL);
    if (!is_server)
        be_the_client();
    CHECK(!pthread_join(poller, NULL));
    if (makes("leak"))
        CHECK(!pthread_join(start(leak, NULL), NULL));
    if (makes("fork"))
        fork_a_child();
    if (makes("fault"))
        unguarded = *nowhere;

    if (!is_server)
        CHECK(!rdma_disconnect(connection));
    expect(RDMA_CM_EVENT_DISCONNECTED);
    if (!makes("untidy") && !makes("leak"))
        tidy_up();
    puts("echoed");
}
