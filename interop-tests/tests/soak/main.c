/*
 * Usage: soak SEED NAME PEER...
 *
 * Serves sessions on the Unix socket NAME, and has a thread request sessions of each PEER, under
 * 1000 signals a second. It takes lines on standard input: "pause" ends the requests, "report"
 * waits until no session is left and prints the tallies, and "resume" goes on.
 */
#include "soak.h"

#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>

struct tally tally;
struct ibv_context *context;

static const char *own_name;
static atomic_ullong seeds;
static atomic_bool paused;
static atomic_int requesting, responding;

void fail(const struct session *s, int index, const char *what, long long detail) {
    fprintf(stderr, "%s, %s: %s (%lld)\n", own_name, s ? s->role : "main", what, detail);
    if (s && s->plan) {
        const struct plan *plan = s->plan;
        struct sockaddr_un peer = {0};
        getpeername(s->control, (struct sockaddr *)&peer, &(socklen_t){sizeof peer - 1});
        fprintf(stderr, "peer \"%s\", seed %llu, mode %d, staged %d, digested %d, broken off %d\n",
                peer.sun_path, (unsigned long long)plan->seed, plan->mode, plan->staged,
                plan->digested, plan->broken_off);
        if (index >= 0 && index < plan->steps)
            fprintf(stderr, "step %d of %d (reject from %d): opcode %d, %u bytes\n", index,
                    plan->steps, plan->rejected, plan->step[index].opcode,
                    plan->step[index].length);
    }
    _exit(1);
}

static void count_signal(int number) {
    (void)number;
    tally.signals++;
}

static void mask_storm(int how) {
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(how, &alarm, NULL);
}

static void start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    MUST(NULL, (errno = pthread_create(&thread, NULL, run, argument)) == 0);
    pthread_detach(thread);
}

/* Returns -1 if `attach`, which is bind or connect, fails. */
static int socket_at(const char *name, __typeof__(bind) *attach) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, name, sizeof address.sun_path - 1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    MUST(NULL, fd >= 0);
    if (attach(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return fd;
    close(fd);
    return -1;
}

static void *keep_requesting(void *peer) {
    for (;;) {
        requesting++;
        int control = paused ? -1 : socket_at(peer, connect);
        if (control >= 0) {
            mask_storm(SIG_UNBLOCK);
            request(control, next_random(&(uint64_t){seeds++}));
            mask_storm(SIG_BLOCK);
            close(control);
        }
        requesting--;
        if (control < 0)
            usleep(20 * 1000);
    }
    return NULL;
}

static void *respond_once(void *control) {
    mask_storm(SIG_UNBLOCK);
    respond((int)(intptr_t)control);
    close((int)(intptr_t)control);
    responding--;
    return NULL;
}

static void *keep_accepting(void *listener) {
    for (;;) {
        intptr_t control = accept((int)(intptr_t)listener, NULL, NULL);
        MUST(NULL, control >= 0);
        responding++;
        start_thread(respond_once, (void *)control);
    }
    return NULL;
}

/* Events that nobody takes would count as growth. */
static void *keep_taking_events(void *unused) {
    for (struct ibv_async_event event;; ibv_ack_async_event(&event))
        MUST(NULL, ibv_get_async_event(context, &event) == 0);
    return unused;
}

static void wait_for_none(const atomic_int *sessions) {
    while (*sessions > 0)
        usleep(5 * 1000);
}

static void report(void) {
    malloc_trim(0);
    struct mallinfo2 heap = mallinfo2();
#define PRINT_TALLY(name) printf(#name "=%llu ", tally.name);
    TALLIES(PRINT_TALLY)
    printf("heap=%zu\n", heap.uordblks + heap.hblkhd);
}

int main(int argc, char **argv) {
    MUST(NULL, argc > 3);
    seeds = strtoull(argv[1], NULL, 10);
    own_name = argv[2];
    setvbuf(stdout, NULL, _IOLBF, 0);

    /* Without SA_RESTART. */
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(NULL, devices && devices[0] && (context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    /* From here on, the signals fall on threads that are in a session. */
    mask_storm(SIG_BLOCK);

    unlink(own_name);
    intptr_t listener = socket_at(own_name, bind);
    MUST(NULL, listener >= 0 && listen((int)listener, 64) == 0);
    start_thread(keep_accepting, (void *)listener);
    start_thread(keep_taking_events, NULL);
    for (int peer = 3; peer < argc; peer++)
        start_thread(keep_requesting, argv[peer]);
    puts("ready");

    for (char line[16]; fgets(line, sizeof line, stdin);) {
        paused = strcmp(line, "resume\n") != 0;
        if (strcmp(line, "pause\n") == 0) {
            wait_for_none(&requesting);
            puts("paused");
        } else if (strcmp(line, "report\n") == 0) {
            wait_for_none(&responding);
            report();
        }
    }
    return 0;
}
