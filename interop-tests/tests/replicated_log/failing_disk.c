/* The example's replica, on a disk whose syncs fail once the log is open. */
/* NOLINTNEXTLINE(bugprone-suspicious-include) */
#include "../../../provider/verbs/examples/replicated-log/replica.c"

#include <unistd.h>

int fdatasync(int fildes) {
    static int calls;
    if (calls++ == 0)
        return fsync(fildes);
    /* An ACK that did not wait for the sync has time to arrive. */
    usleep(100000);
    errno = EIO;
    return -1;
}
