#include "lockstep.h"
#include "stream.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>

enum {
    STEP_NANOS = 2000,
    SECOND = 1000 * 1000 * 1000
};

/* Nanoseconds, or 0 while the clock runs. */
static _Atomic uint64_t stopped_at;
static atomic_bool parking;
/* The other threads that are in ppoll, asleep or held there. */
static atomic_int parked;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int clock_gettime(clockid_t clock, struct timespec *time) {
    uint64_t nanos = stopped_at;
    if (clock != CLOCK_MONOTONIC || nanos == 0)
        return (int)syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){(time_t)(nanos / SECOND), (long)(nanos % SECOND)};
    return 0;
}

void stop_clock(void) {
    stopped_at = (uint64_t)(now() * SECOND);
}

void restart_clock(void) {
    stopped_at = 0;
}

int step(int news) {
    int theirs;
    exchange(&news, &theirs, sizeof news);
    stopped_at += STEP_NANOS;
    return theirs;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask) {
    /* The system call writes to its timeout. */
    struct timespec left = timeout ? *timeout : (struct timespec){0};
    bool is_other = gettid() != getpid();
    parked += is_other;
    int ready = (int)syscall(SYS_ppoll, fds, count, timeout ? &left : NULL, mask, _NSIG / 8);
    int error = errno;
    while (parking && is_other)
        usleep(10 * 1000);
    parked -= is_other;
    errno = error;
    return ready;
}

void park_other_threads(void) {
    parking = true;
}

void release_other_threads(void) {
    /* If this fails, rfx's thread sleeps in another call, and may have done uncounted work. */
    CHECK(parked > 0);
    parking = false;
}
