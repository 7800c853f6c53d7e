/* A receiver takes a message and leaves at once, in the way that $WAY names. It has replied to
 * every message before, so the ACK is waiting for a reply. */
#include "rig.h"

#include <assert.h>
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum {
    ROUNDS = 200
};

/* This shell succeeds only if it gets all its arguments, and its environment. */
#define SHELL                                                                                      \
    "sh", "-c", "test \"$*$KEY\" = '1 2 3 4 5 6!'", "sh", "1", "2", "3", "4", "5", "6", NULL
static char *const ARGUMENTS[] = {SHELL};
static char *const ENVIRONMENT[] = {"KEY=!", NULL};

static void exit_in_handler(int signal) {
    (void)signal;
    _exit(0);
}

/* As Go's runtime does it, past any preloaded library. */
static void (*exit_unseen)(int);

#define WAYS(WAY)                                                                                  \
    WAY(exit, 0, exit(0))                                                                          \
    WAY(_exit, 0, _exit(0))                                                                        \
    WAY(_Exit, 0, _Exit(0))                                                                        \
    WAY(quick_exit, 0, quick_exit(0))                                                              \
    WAY(handler, 0, raise(SIGUSR1))                                                                \
    WAY(daemon, 0, _exit(daemon(1, 1)))                                                            \
    WAY(execl, 0, execl("/bin/sh", SHELL))                                                         \
    WAY(execlp, 0, execlp("sh", SHELL))                                                            \
    WAY(execle, 0, (unsetenv("KEY"), execle("/bin/sh", SHELL, ENVIRONMENT)))                       \
    WAY(execv, 0, execv("/bin/sh", ARGUMENTS))                                                     \
    WAY(execvp, 0, execvp("sh", ARGUMENTS))                                                        \
    WAY(execve, 0, execve("/bin/sh", ARGUMENTS, ENVIRONMENT))                                      \
    WAY(execvpe, 0, execvpe("sh", ARGUMENTS, ENVIRONMENT))                                         \
    WAY(fexecve, 0, fexecve(open("/bin/sh", O_PATH), ARGUMENTS, ENVIRONMENT))                      \
    WAY(abort, SIGABRT, abort())                                                                   \
    WAY(assert, SIGABRT, assert(!"on purpose"))                                                    \
    WAY(raise, SIGKILL, raise(SIGKILL))                                                            \
    WAY(kill, SIGTERM, kill(getpid(), SIGTERM))                                                    \
    WAY(sigqueue, SIGINT, sigqueue(getpid(), SIGINT, (union sigval){0}))                           \
    WAY(pthread_kill, SIGKILL, pthread_kill(pthread_self(), SIGKILL))                              \
    WAY(sys_exit_group, 0, syscall(SYS_exit_group, 0))                                             \
    WAY(sys_execve, 0, syscall(SYS_execve, "/bin/sh", ARGUMENTS, ENVIRONMENT))                     \
    WAY(sys_kill, SIGKILL, syscall(SYS_kill, getpid(), SIGKILL))                                   \
    WAY(sys_tgkill, SIGKILL, syscall(SYS_tgkill, getpid(), gettid(), SIGKILL))                     \
    WAY(unseen, 0, exit_unseen(0))

#define DEFINE(name, signal, call)                                                                 \
    static void leave_by_##name(void) {                                                            \
        call;                                                                                      \
    }
WAYS(DEFINE)

#define LIST(name, signal, call) {#name, signal, leave_by_##name},
static const struct way {
    const char *name;
    int signal;
    void (*leave)(void);
} ways[] = {WAYS(LIST){0}};

static const struct way *chosen_way(void) {
    const char *name = getenv("WAY");
    const struct way *way = ways;
    while (name && way->name && strcmp(way->name, name) != 0)
        way++;
    CHECK(name && way->name);
    return way;
}

static void take_message(struct ibv_qp *qp) {
    struct ibv_wc wc;
    do {
        wc = next_completion(cq);
        OK(wc.status);
    } while (wc.opcode != IBV_WC_RECV);
    OK(post_receive(qp, 0, piece(64, 64)));
}

static struct ibv_qp *start_conversation(void) {
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    OK(post_receive(qp, 0, piece(64, 64)));
    meet();
    return qp;
}

static void leaving_requester(void) {
    responder_signal = chosen_way()->signal;
    struct ibv_qp *qp = start_conversation();
    for (int round = 0; round < ROUNDS; round++) {
        OK(post_simple(qp, 1, IBV_WR_SEND, 64));
        take_message(qp);
    }
    OK(post_simple(qp, 2, IBV_WR_SEND, 64));
    struct ibv_wc wc;
    do {
        wc = next_completion(cq);
        OK(wc.status);
    } while (wc.wr_id != 2);
}

static void leaving_responder(void) {
    const struct way *way = chosen_way();
    CHECK(exit_unseen = dlsym(dlopen("libc.so.6", RTLD_LAZY), "_exit"));
    signal(SIGUSR1, exit_in_handler);
    OK(setenv("KEY", "!", 1));
    OK(prctl(PR_SET_DUMPABLE, 0));
    /* Calls that return leave the device as it was. */
    CHECK(execl("/nowhere", SHELL) == -1 && errno == ENOENT);
    OK(pthread_kill(pthread_self(), 0));

    struct ibv_qp *qp = start_conversation();
    for (int round = 0; round < ROUNDS; round++) {
        take_message(qp);
        OK(post_simple(qp, 1, IBV_WR_SEND, 64));
    }
    take_message(qp);
    way->leave();
    CHECK(!"it has left");
}
PAIRED(leaving)

/* The handler runs while rfx is in the middle of a call. */
static void exit_at_once_in_a_signal_handler(void) {
    signal(SIGSEGV, exit_in_handler);
    struct ibv_qp *qp = new_qp(cq);
    OK(move_to(qp, IBV_QPS_INIT, INIT_MASK));
    OK(move_to(qp, IBV_QPS_ERR, IBV_QP_STATE));
    post(qp, request(1, IBV_WR_SEND, (struct ibv_sge *)map(1, PROT_NONE)));
    CHECK(!"the signal arrived");
}
ALONE(exit_at_once_in_a_signal_handler)

static ssize_t exit_instead_of_writing(void *cookie, const char *bytes, size_t length) {
    (void)bytes;
    (void)length;
    stderr = cookie;
    exit(0);
}

/* As a signal handler may do. malloc_stats holds the allocator's lock while it prints. */
static void exit_inside_the_allocator(void) {
    stderr = fopencookie(stderr, "w", (cookie_io_functions_t){.write = exit_instead_of_writing});
    OK(setvbuf(stderr, NULL, _IONBF, 0));
    alarm(20);
    malloc_stats();
    CHECK(!"it has left");
}
ALONE(exit_inside_the_allocator)
