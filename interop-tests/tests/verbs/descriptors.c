/* A program closes or replaces every descriptor that it does not know, and opens files of its own.
 * The device goes on working, and leaves those files alone. */
#include "rig.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* The rig's socket lies below FIRST. All that rfx opens lies below END. */
enum {
    FIRST = 5,
    END = 900,
    FILES = 700
};

static const char CONTENTS[] = "the program's own bytes";
static int files[END], file_count;

static int new_file(void) {
    int fd = memfd_create("own", 0);
    EQUAL(pwrite(fd, CONTENTS, sizeof CONTENTS, 0), sizeof CONTENTS);
    return fd;
}

static void open_files(int count) {
    for (file_count = 0; file_count < count; file_count++)
        files[file_count] = new_file();
}

static void check_files(void) {
    for (int i = 0; i < file_count; i++) {
        char found[2 * sizeof CONTENTS];
        EQUAL(lseek(files[i], 0, SEEK_CUR), 0);
        EQUAL(pread(files[i], found, sizeof found, 0), sizeof CONTENTS);
        OK(strcmp(found, CONTENTS));
    }
}

static int count_open(void) {
    int count = 0;
    for (int fd = FIRST; fd < END; fd++)
        count += fcntl(fd, F_GETFD) != -1;
    return count;
}

enum {
    CLOSE,
    CLOSE_RANGE,
    CLOSEFROM,
    SYS_CLOSE,
    SYS_CLOSE_RANGE,
    WAYS_TO_CLOSE
};

static void close_all(int way) {
    for (int fd = FIRST; fd < END && way == CLOSE; fd++)
        close(fd);
    for (int fd = FIRST; fd < END && way == SYS_CLOSE; fd++)
        syscall(SYS_close, fd);
    if (way == CLOSE_RANGE)
        OK(close_range(FIRST, ~0u, 0));
    if (way == CLOSEFROM)
        closefrom(FIRST);
    if (way == SYS_CLOSE_RANGE)
        OK(syscall(SYS_close_range, FIRST, ~0u, 0));
}

enum {
    DUP2,
    DUP3,
    SYS_DUP3,
    WAYS_TO_REPLACE
};

static void replace_all(int way) {
    int file = new_file();
    file_count = 0;
    for (int fd = FIRST; fd < END; fd++) {
        if (fd == file)
            continue;
        long got = way == DUP2   ? dup2(file, fd)
                   : way == DUP3 ? dup3(file, fd, 0)
                                 : syscall(SYS_dup3, file, fd, 0);
        if (got == fd)
            files[file_count++] = fd;
        else
            CHECK(errno == EBADF && fd >= 512);
    }
}

/* The peer's READ needs the background thread, and its sleep needs descriptors. */
static void trade_bytes(struct ibv_qp *qp, unsigned seed) {
    fill(buffer + BUFFER / 2, BUFFER / 8, seed);
    meet();
    struct ibv_sge element = piece(0, BUFFER / 8);
    struct ibv_send_wr wr = request(seed, IBV_WR_RDMA_READ, &element);
    wr.wr.rdma.remote_addr += BUFFER / 2;
    OK(post(qp, wr));
    COMPLETES(cq, seed, IBV_WC_SUCCESS);
    CHECK(filled(buffer, BUFFER / 8, seed));
    meet();
    check_files();
}

static void descriptors_closed(void) {
    /* A channel's descriptor is the program's. */
    OK(ibv_destroy_cq(cq));
    OK(ibv_destroy_comp_channel(channel));
    CHECK(cq = ibv_create_cq(context, DEPTH, NULL, NULL, 0));
    struct ibv_qp *qp = connect_qp(new_qp(cq));
    closefrom(FIRST);
    int of_rfx = count_open();
    for (int way = 0; way < WAYS_TO_CLOSE; way++) {
        close_all(way);
        /* A device on this host can connect at any time. */
        CHECK(count_open() - of_rfx < 3);
        open_files(FILES);
        trade_bytes(qp, way);
    }
    for (int way = 0; way < WAYS_TO_REPLACE; way++) {
        closefrom(FIRST);
        replace_all(way);
        trade_bytes(qp, way);
    }
    OK(ibv_destroy_comp_channel(ibv_create_comp_channel(context)));
    CHECK(!readable(context->async_fd));
    OK(ibv_close_device(context));
    check_files();
    closefrom(FIRST);
    EQUAL(count_open(), 0);
}
SCENARIO(descriptors_closed, descriptors_closed, descriptors_closed)

static void ranges_are_closed_as_asked(void) {
    int ours = context->async_fd, below = new_file(), above = fcntl(below, F_DUPFD, END);
    OK(close_range(ours, ours, 0));
    CHECK(close_range(ours, ours, 1 << 30) == -1 && errno == EINVAL);
    CHECK(close_range(above, below, 0) == -1 && errno == EINVAL);
    OK(close_range(below, above, CLOSE_RANGE_CLOEXEC));
    CHECK(fcntl(below, F_GETFD) == FD_CLOEXEC && fcntl(above, F_GETFD) == FD_CLOEXEC);
    OK(close_range(below + 1, above - 1, 0));
    OK(close(below));
    OK(close(above));
    CHECK(close(below) == -1 && errno == EBADF);
    CHECK(fcntl(ours, F_GETFD) != -1);
}
ALONE(ranges_are_closed_as_asked)

static atomic_int lookups;

/* Each of these opens sockets for a moment. */
static void *look_up_routes(void *unused) {
    for (; lookups < 300; lookups++) {
        struct ibv_ah *ah = ibv_create_ah(pd, &settings.ah_attr);
        CHECK(ah);
        OK(ibv_destroy_ah(ah));
    }
    return unused;
}

static void descriptors_closed_amid_calls_requester(void) {
    connect_qp(new_qp(cq));
    pthread_t thread;
    OK(pthread_create(&thread, NULL, look_up_routes, NULL));
    for (int round = 0; lookups < 300; round++) {
        close_all(round % WAYS_TO_CLOSE);
        open_files(4);
        usleep(50);
        check_files();
    }
    OK(pthread_join(thread, NULL));
}

static void descriptors_closed_amid_calls_responder(void) {
    connect_qp(new_qp(cq));
}
PAIRED(descriptors_closed_amid_calls)

static void in_a_child(void) {
    closefrom(FIRST);
    EQUAL(count_open(), 0);
    open_files(FILES);
    CHECK(ibv_get_async_event(context, &(struct ibv_async_event){0}) == -1 && errno == EBADF);
    struct ibv_device *device = context->device;
    OK(ibv_destroy_cq(cq));
    OK(ibv_close_device(context));
    check_files();

    CHECK(context = ibv_open_device(device));
    closefrom(FIRST);
    open_files(FILES);
    OK(ibv_destroy_comp_channel(ibv_create_comp_channel(context)));
    OK(ibv_close_device(context));
    check_files();
}

static void descriptors_closed_by_a_child(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        in_a_child();
        exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);

    /* As after a vfork, no handler has closed them in this child, which can close them itself. */
    child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        closefrom(FIRST);
        _exit(count_open());
    }
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}
ALONE(descriptors_closed_by_a_child)
