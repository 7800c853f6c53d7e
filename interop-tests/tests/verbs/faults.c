/* The program's own SIGSEGV and SIGBUS, beside the faults that the device catches. */
#include "rig.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/resource.h>

enum {
    PAGE = 4096
};

static sigjmp_buf escape;
static volatile sig_atomic_t calls;
static siginfo_t last;
static sigset_t mask_in_handler;
static stack_t stack_in_handler;

static void note(int signal, siginfo_t *info, void *interrupted) {
    (void)signal, (void)interrupted;
    calls++;
    last = *info;
    pthread_sigmask(SIG_BLOCK, NULL, &mask_in_handler);
    sigaltstack(NULL, &stack_in_handler);
    if (info->si_code > 0)
        siglongjmp(escape, 1);
}

static void handle(int signal, int flags) {
    struct sigaction action = {.sa_sigaction = note, .sa_flags = SA_SIGINFO | flags};
    sigaddset(&action.sa_mask, SIGUSR1);
    OK(sigaction(signal, &action, NULL));
}

static void touch(volatile uint8_t *byte) {
    if (!sigsetjmp(escape, 1))
        *byte = 1;
}

/* A staged region whose page raises `signal`. rfxdv_write_mr reaches it from the calling thread. */
static struct ibv_mr *faulty_region(int signal) {
    int file = memfd_create("region", 0);
    OK(ftruncate(file, PAGE));
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct ibv_mr *region = ibv_reg_mr(pd, page, PAGE, ANY_ACCESS);
    OK(rfxdv_stage_mr(region));
    OK(signal == SIGBUS ? ftruncate(file, 0) : mprotect(page, PAGE, PROT_READ));
    return region;
}

static void device_faults_on(struct ibv_mr *region) {
    int before = calls;
    EQUAL(rfxdv_write_mr(region, 0, "x", 1), EFAULT);
    EQUAL(calls, before);
}

/* Runs ahead of the first registration, which is when rfx installs its handlers. */
__attribute__((constructor)) static void handle_first(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "own_faults") == 0)
        handle(SIGBUS, 0);
}

static void own_faults(void) {
    struct sigaction action;
    OK(sigaction(SIGSEGV, NULL, &action));
    CHECK(action.sa_handler == SIG_DFL && !(action.sa_flags & (SA_SIGINFO | SA_ONSTACK)));
    OK(sigaltstack(&(stack_t){map(BUFFER, PROT_READ | PROT_WRITE), 0, BUFFER}, NULL));
    handle(SIGSEGV, SA_ONSTACK | SA_NODEFER);

    for (const int *signal = (int[]){SIGSEGV, SIGBUS, 0}; *signal; signal++) {
        OK(sigaction(*signal, NULL, &action));
        CHECK(action.sa_sigaction == note && sigismember(&action.sa_mask, SIGUSR1));
        struct ibv_mr *region = faulty_region(*signal);
        device_faults_on(region);
        calls = 0;
        touch(region->addr);
        CHECK(calls == 1 && last.si_signo == *signal && last.si_addr == region->addr);
        CHECK(sigismember(&mask_in_handler, SIGUSR1));
        EQUAL(sigismember(&mask_in_handler, *signal), *signal == SIGBUS);
        EQUAL(stack_in_handler.ss_flags & SS_ONSTACK, *signal == SIGSEGV);
        OK(raise(*signal));
        CHECK(calls == 2 && last.si_code == SI_TKILL);
        device_faults_on(region);
    }

    /* The child shares our memory while it resets its handlers. */
    pid_t child;
    OK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ));
    EQUAL(waitpid(child, NULL, 0), child);
    OK(raise(SIGSEGV));
    EQUAL(calls, 3);

    handle(SIGSEGV, (int)SA_RESETHAND);
    struct ibv_mr *region = faulty_region(SIGSEGV);
    device_faults_on(region);
    touch(region->addr);
    CHECK(calls == 4 && signal(SIGSEGV, SIG_IGN) == SIG_DFL);
    OK(raise(SIGSEGV));
    device_faults_on(region);
}
ALONE(own_faults)

static void blocked_faults(void) {
    sigset_t segv, mask;
    sigemptyset(&segv);
    sigaddset(&segv, SIGSEGV);
    handle(SIGSEGV, 0);
    struct ibv_mr *region = faulty_region(SIGSEGV);
    device_faults_on(region);

    OK(pthread_sigmask(SIG_BLOCK, &segv, NULL));
    device_faults_on(region);
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGSEGV));

    /* A signal that is sent still waits. */
    device_faults_on(region);
    OK(kill(getpid(), SIGSEGV));
    EQUAL(calls, 0);
    OK(pthread_sigmask(SIG_UNBLOCK, &segv, NULL));
    while (calls == 0)
        usleep(1000);
    CHECK(calls == 1 && last.si_pid == getpid());

    /* While one waits for the thread and one for the process, the device's faults are caught. */
    OK(pthread_sigmask(SIG_BLOCK, &segv, NULL));
    OK(raise(SIGSEGV));
    OK(kill(getpid(), SIGSEGV));
    for (int i = 0; i < 3; i++)
        device_faults_on(region);
    OK(sigpending(&mask));
    CHECK(sigismember(&mask, SIGSEGV));
    OK(pthread_sigmask(SIG_UNBLOCK, &segv, NULL));
    EQUAL(calls, 3);
}
ALONE(blocked_faults)

static void fatal_faults(void) {
    enum {
        BY_DEFAULT,
        IGNORED,
        BLOCKED,
        SENT,
        WAYS
    };
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
    for (int way = 0; way < WAYS; way++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            sigset_t all;
            sigfillset(&all);
            if (way == IGNORED)
                signal(SIGSEGV, SIG_IGN);
            if (way == BLOCKED) {
                handle(SIGSEGV, 0);
                pthread_sigmask(SIG_BLOCK, &all, NULL);
            }
            CHECK(context = ibv_open_device(context->device));
            CHECK(pd = ibv_alloc_pd(context));
            struct ibv_mr *region = faulty_region(SIGSEGV);
            device_faults_on(region);
            if (way == SENT)
                kill(getpid(), SIGSEGV);
            else
                *(volatile uint8_t *)region->addr = 1;
            sleep(10);
            _exit(0);
        }
        EQUAL(waitpid(child, &status, 0), child);
        CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
    }
}
ALONE(fatal_faults)
