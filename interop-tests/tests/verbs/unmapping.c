/* Memory that the responder frees, unmaps or changes while it is still registered. */
#include "rig.h"

#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum {
    PAGE = 4096,
    /* The length of each region. */
    SPAN = 4 * PAGE,
    /* malloc gives a block of this size a mapping of its own. */
    MAPPED_BLOCK = 64 << 20,
    READ_WRITE = PROT_READ | PROT_WRITE,
    ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS,
    /* Seeds for the first contents of a region, a later mapping's, and the requester's. */
    OLD = 1,
    LATER = 2,
    SENT = 3,
};

/* A way to get SPAN bytes, and something to do to them once they are registered. */
struct change {
    const char *name;
    uint8_t *(*get)(void);
    void (*make)(uint8_t *start);
    /* Whether the addresses can then hold other bytes, which must stay untouched. */
    bool reusable;
};

static void *block;
static int file;
static pthread_t thread;
static pthread_barrier_t barrier;

static uint8_t *first_page_of(void *bytes) {
    return (uint8_t *)bytes + (-(uintptr_t)bytes & (PAGE - 1));
}

static uint8_t *mapped(void) {
    return map(SPAN, READ_WRITE);
}

/* With a mapping behind it, it can grow only by moving. */
static uint8_t *hemmed_in(void) {
    return map(SPAN + PAGE, READ_WRITE);
}

static uint8_t *second_half(void) {
    return map(2 * (size_t)SPAN, READ_WRITE) + SPAN;
}

/* Not malloc, which this program replaces: the allocator of UCX would not free its blocks. */
static void allocate(size_t length) {
    CHECK(block = memalign(_Alignof(max_align_t), length));
}

static uint8_t *large_block(void) {
    allocate(MAPPED_BLOCK);
    return first_page_of((uint8_t *)block + MAPPED_BLOCK / 2);
}

/* UCX's allocator trims only the top of its heap, so later blocks get room below this one. */
static uint8_t *heap_block(void) {
    void *room[8];
    for (size_t i = 0; i < sizeof room / sizeof *room; i++) {
        allocate(6 * (size_t)SPAN);
        room[i] = block;
    }
    allocate(6 * (size_t)SPAN);
    for (size_t i = 0; i < sizeof room / sizeof *room; i++)
        free(room[i]);
    return first_page_of((uint8_t *)block + SPAN);
}

static uint8_t *top_of_the_heap(void) {
    uint8_t *old_break = sbrk(SPAN + PAGE);
    block = old_break;
    return first_page_of(old_break);
}

static uint8_t *attach(void *at, int flags) {
    int id = shmget(IPC_PRIVATE, SPAN, 0600);
    uint8_t *start = shmat(id, at, flags);
    CHECK((intptr_t)start != -1);
    OK(shmctl(id, IPC_RMID, NULL));
    return start;
}

static uint8_t *segment(void) {
    return attach(NULL, 0);
}

static uint8_t *shared_file(void) {
    file = memfd_create("region", 0);
    OK(ftruncate(file, SPAN));
    return mmap(NULL, SPAN, READ_WRITE, MAP_SHARED, file, 0);
}

static void *lend_the_stack(void *unused) {
    uint8_t bytes[SPAN + PAGE];
    block = bytes;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    block = NULL;
    return unused;
}

/* The stack is too large for the C library to keep it for another thread. */
static uint8_t *thread_stack(void) {
    pthread_attr_t attributes;
    OK(pthread_attr_init(&attributes));
    OK(pthread_attr_setstacksize(&attributes, MAPPED_BLOCK));
    OK(pthread_barrier_init(&barrier, NULL, 2));
    OK(pthread_create(&thread, &attributes, lend_the_stack, NULL));
    pthread_barrier_wait(&barrier);
    return first_page_of(block);
}

static void unmap(uint8_t *start) {
    OK(munmap(start, SPAN));
}

static void unmap_by_number(uint8_t *start) {
    OK(syscall(SYS_munmap, start, SPAN));
}

static void map_over(uint8_t *start) {
    CHECK(mmap(start, SPAN, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == start);
}

static void map_over_by_number(uint8_t *start) {
    EQUAL(syscall(SYS_mmap, start, SPAN, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0), (long)start);
}

static void move_away(uint8_t *start) {
    void *moved = mremap(start, SPAN, 2 * (size_t)SPAN, MREMAP_MAYMOVE);
    CHECK(moved != MAP_FAILED && moved != start);
}

/* Through syscall, because the mremap of UCX 1.13 drops the last argument. */
static void move_over(uint8_t *start) {
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    EQUAL(syscall(SYS_mremap, mapped(), SPAN, SPAN, flags, start), (long)start);
}

static void shrink(uint8_t *start) {
    CHECK(mremap(start - SPAN, 2 * (size_t)SPAN, SPAN, 0) == start - SPAN);
}

static void free_block(uint8_t *start) {
    (void)start;
    free(block);
}

static void shrink_block(uint8_t *start) {
    (void)start;
    CHECK(block = realloc(block, PAGE));
}

static void free_and_trim(uint8_t *start) {
    free_block(start);
    malloc_trim(0);
}

static void lower_the_break(uint8_t *start) {
    CHECK(sbrk(0) == (uint8_t *)block + SPAN + PAGE);
    OK(brk(start));
    OK(brk(start + SPAN));
}

static void detach(uint8_t *start) {
    OK(shmdt(start));
}

static void attach_over(uint8_t *start) {
    CHECK(attach(start, SHM_REMAP) == start);
}

static void discard(uint8_t *start) {
    OK(madvise(start, SPAN, MADV_DONTNEED));
}

static void discard_lazily(uint8_t *start) {
    OK(madvise(start, SPAN, MADV_FREE));
    /* This would drop the pages. */
    madvise(start, SPAN, MADV_PAGEOUT);
}

static void punch_a_hole(uint8_t *start) {
    OK(madvise(start, SPAN, MADV_REMOVE));
}

static void protect(uint8_t *start) {
    OK(mprotect(start, SPAN, PROT_NONE));
}

static void protect_for_a_while(uint8_t *start) {
    protect(start);
    OK(mprotect(start, SPAN, READ_WRITE));
}

static void truncate_the_file(uint8_t *start) {
    (void)start;
    OK(ftruncate(file, 0));
}

static void close_the_file(uint8_t *start) {
    (void)start;
    OK(close(file));
}

static void join(uint8_t *start) {
    (void)start;
    pthread_barrier_wait(&barrier);
    OK(pthread_join(thread, NULL));
}

static void grow_in_place(uint8_t *start) {
    OK(munmap(start + SPAN, PAGE));
    CHECK(mremap(start, SPAN, SPAN + PAGE, MREMAP_MAYMOVE) == start);
}

static void make_calls_that_fail(uint8_t *start) {
    EQUAL(munmap(start + 1, PAGE), -1);
    EQUAL(errno, EINVAL);
    CHECK(mmap(start, SPAN, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED);
    CHECK(mremap(start, SPAN, 2 * (size_t)SPAN, 0) == MAP_FAILED);
    EQUAL(shmdt(start), -1);
}

static void unmap_in_a_child(uint8_t *start) {
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(munmap(start, SPAN));
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

static const struct change losses[] = {
    {"munmap", mapped, unmap, true},
    {"munmap through syscall", mapped, unmap_by_number, true},
    {"MAP_FIXED", mapped, map_over, true},
    {"MAP_FIXED through syscall", mapped, map_over_by_number, true},
    {"mremap away", hemmed_in, move_away, true},
    {"mremap over", mapped, move_over, true},
    {"mremap shorter", second_half, shrink, true},
    {"free", large_block, free_block, true},
    {"realloc", large_block, shrink_block, true},
    {"malloc_trim", heap_block, free_and_trim, false},
    {"brk", top_of_the_heap, lower_the_break, true},
    {"shmdt", segment, detach, true},
    {"SHM_REMAP", mapped, attach_over, true},
    {"MADV_DONTNEED", mapped, discard, true},
    {"MADV_REMOVE", shared_file, punch_a_hole, true},
    {"mprotect", mapped, protect, false},
    {"ftruncate", shared_file, truncate_the_file, false},
    {"pthread_join", thread_stack, join, true},
    {0},
};

/* After each of these, hardware reaches the same pages as the program. */
static const struct change harmless[] = {
    {"MADV_FREE", mapped, discard_lazily, false},
    {"MADV_DONTNEED on a shared mapping", shared_file, discard, false},
    {"mprotect and back", mapped, protect_for_a_while, false},
    {"mremap in place", hemmed_in, grow_in_place, false},
    {"close", shared_file, close_the_file, false},
    {"calls that fail", hemmed_in, make_calls_that_fail, false},
    {"munmap in a child", mapped, unmap_in_a_child, false},
    {0},
};

/* The first four reach the region from the requester. The responder posts the rest itself. */
static const struct use {
    enum ibv_wr_opcode opcode;
    bool local;
    enum ibv_wc_status failure;
} uses[] = {
    {IBV_WR_RDMA_READ, false, IBV_WC_REM_ACCESS_ERR},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, false, IBV_WC_REM_ACCESS_ERR},
    {IBV_WR_RDMA_WRITE, false, IBV_WC_REM_ACCESS_ERR},
    {IBV_WR_SEND, false, IBV_WC_REM_OP_ERR},
    {IBV_WR_RDMA_WRITE, true, IBV_WC_LOC_PROT_ERR},
    {IBV_WR_RDMA_READ, true, IBV_WC_LOC_PROT_ERR},
};
enum {
    USES = sizeof uses / sizeof *uses
};

static struct ibv_mr *registered(uint8_t *start) {
    fill(start, SPAN, OLD);
    struct ibv_mr *region = ibv_reg_mr(pd, start, SPAN, ANY_ACCESS);
    CHECK(region);
    return region;
}

/* Goes through `uses`, on a connection each, since a failure ends it. */
static void use_from_afar(const char *name, bool lost) {
    remote = trade(mr);
    for (const struct use *use = uses; use < uses + USES; use++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        fill(buffer, SPAN, SENT);
        meet();
        if (!use->local) {
            bool atomic = use->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
            OK(post_simple(qp, 1, use->opcode, atomic ? 8 : SPAN));
            expect_equal(next_completion(cq).status, lost ? use->failure : IBV_WC_SUCCESS, name,
                         __FILE__, __LINE__);
        }
        meet();
        if (lost || use->opcode == IBV_WR_RDMA_READ)
            CHECK(filled(buffer, SPAN, lost || use->local ? SENT : OLD));
        OK(ibv_destroy_qp(qp));
    }
}

static void be_used(const char *name, const struct ibv_mr *region, bool lost) {
    struct ibv_sge whole = {(uintptr_t)region->addr, SPAN, region->lkey};
    remote = trade(region);
    for (const struct use *use = uses; use < uses + USES; use++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        if (use->opcode == IBV_WR_SEND)
            OK(post_receive(qp, 1, whole));
        meet();
        if (use->local)
            OK(post(qp, request(1, use->opcode, &whole)));
        if (use->local || use->opcode == IBV_WR_SEND)
            expect_equal(next_completion(cq).status, lost ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS,
                         name, __FILE__, __LINE__);
        meet();
        OK(ibv_destroy_qp(qp));
    }
}

static void expect_losses(void) {
    for (const struct change *change = losses; change->name; change++)
        use_from_afar(change->name, true);
}

static void suffer_losses(void) {
    for (const struct change *change = losses; change->name; change++) {
        uint8_t *start = change->get();
        struct ibv_mr *region = registered(start);
        change->make(start);
        if (change->reusable) {
            /* This fails where something is mapped already. */
            (void)mmap(start, SPAN, READ_WRITE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
            fill(start, SPAN, LATER);
        }
        be_used(change->name, region, true);
        CHECK(!change->reusable || filled(start, SPAN, LATER));
        OK(ibv_dereg_mr(region));
        /* malloc_trim keeps the heap's top for as long as the break is not where malloc left it. */
        if (change->get == top_of_the_heap && sbrk(0) == start + SPAN)
            OK(brk(block));
    }
}

/* The calling thread does the device's work too, and like many workers it takes no signals. */
static void memory_taken_away_responder(void) {
    sigset_t all;
    sigfillset(&all);
    OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
    suffer_losses();
}
SCENARIO(memory_taken_away, expect_losses, memory_taken_away_responder)

static void memory_that_stays_requester(void) {
    for (const struct change *change = harmless; change->name; change++)
        use_from_afar(change->name, false);
    use_from_afar("a later region", false);
    use_from_afar("free", false);
}

static void memory_that_stays_responder(void) {
    for (const struct change *change = harmless; change->name; change++) {
        uint8_t *start = change->get();
        struct ibv_mr *region = registered(start);
        change->make(start);
        be_used(change->name, region, false);
        CHECK(filled(start, SPAN, SENT));
    }

    uint8_t *start = mapped();
    registered(start);
    map_over(start);
    be_used("a later region", registered(start), false);

    /* The block joins the one before it, so that what malloc hands out next lies ahead of it. */
    CHECK(mallopt(M_TRIM_THRESHOLD, MAPPED_BLOCK) && mallopt(M_MMAP_THRESHOLD, 16 * BUFFER));
    allocate(8 * (size_t)BUFFER);
    struct ibv_mr *region = registered(first_page_of((uint8_t *)block + 7 * (size_t)BUFFER));
    free(block);
    be_used("free", region, false);
}
PAIRED(memory_that_stays)

enum {
    RACES = 100
};

static void unmapping_amid_writes_requester(void) {
    fill(buffer, BUFFER, SENT);
    for (int race = 0; race < RACES; race++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        remote = trade(mr);
        enum ibv_wc_status status;
        do {
            OK(post_simple(qp, 1, IBV_WR_RDMA_WRITE, BUFFER));
        } while ((status = next_completion(cq).status) == IBV_WC_SUCCESS);
        EQUAL(status, IBV_WC_REM_ACCESS_ERR);
        meet();
        OK(ibv_destroy_qp(qp));
    }
}

static void unmapping_amid_writes_responder(void) {
    for (int race = 0; race < RACES; race++) {
        struct ibv_qp *qp = connect_qp(new_qp(cq));
        uint8_t *start = map(BUFFER, READ_WRITE);
        struct ibv_mr *region = ibv_reg_mr(pd, start, BUFFER, ANY_ACCESS);
        trade(region);
        while (zeroed(start + (size_t)race * PAGE, PAGE))
            usleep(20);
        CHECK(mmap(start, BUFFER, READ_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == start);
        meet();
        CHECK(zeroed(start, BUFFER));
        OK(ibv_destroy_qp(qp));
        OK(ibv_dereg_mr(region));
        OK(munmap(start, BUFFER));
    }
}
PAIRED(unmapping_amid_writes)

/* How often another library's hooks have told of memory that goes away. */
static int reports;

static void count_report(void) {
    reports++;
}

static void *symbol(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    CHECK(handle);
    void *address = dlsym(handle, name);
    CHECK(address);
    return address;
}

/* UCX tests its hooks when it is given a handler, and fails if they miss a call. */
static void start_ucx(void) {
    enum {
        UCM_EVENT_VM_UNMAPPED = 1 << 17
    };
    int8_t (*set_handler)(int, int, void (*)(void), void *) =
        symbol("libucs.so.0", "ucm_set_event_handler");
    OK(set_handler(UCM_EVENT_VM_UNMAPPED, 1000, count_report, NULL));
}

static void start_open_mpi(void) {
    const char *opal = "libopen-pal.so.40";
    int (*init)(int *, char ***) = symbol(opal, "opal_init");
    int (*open_framework)(void *, int) = symbol(opal, "mca_base_framework_open");
    int (*set_handler)(void (*)(void), void *) = symbol(opal, "opal_mem_hooks_register_release");
    OK(init(NULL, NULL));
    OK(open_framework(symbol(opal, "opal_memory_base_framework"), 0));
    OK(set_handler(count_report, NULL));
}

static void both_hooks_run(void) {
    suffer_losses();
    uint8_t *start = mapped();
    int before = reports;
    unmap(start);
    EQUAL(reports, before + 1);
}

/* Runs ahead of the first registration, which is when rfx puts its hooks in. */
__attribute__((constructor)) static void hook_first(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "hooks_of_ucx_come_first") == 0)
        start_ucx();
    if (argc > 1 && strcmp(argv[1], "hooks_of_open_mpi_come_and_go") == 0)
        start_open_mpi();
}
SCENARIO(hooks_of_ucx_come_first, expect_losses, both_hooks_run)

static void hooks_of_ucx_come_later_responder(void) {
    start_ucx();
    both_hooks_run();
}
SCENARIO(hooks_of_ucx_come_later, expect_losses, hooks_of_ucx_come_later_responder)

static void hooks_of_ucx_in_import_tables_responder(void) {
    OK(setenv("UCX_MEM_MMAP_HOOK_MODE", "reloc", 1));
    hooks_of_ucx_come_later_responder();
}
SCENARIO(hooks_of_ucx_in_import_tables, expect_losses, hooks_of_ucx_in_import_tables_responder)

static void hooks_of_open_mpi_come_and_go_requester(void) {
    expect_losses();
    expect_losses();
}

/* As it ends, Open MPI puts back the C library's code as it was before rfx came. */
static void hooks_of_open_mpi_come_and_go_responder(void) {
    const char *opal = "libopen-pal.so.40";
    int (*close_framework)(void *) = symbol(opal, "mca_base_framework_close");
    both_hooks_run();
    OK(close_framework(symbol(opal, "opal_patcher_base_framework")));
    reports = 0;
    suffer_losses();
    EQUAL(reports, 0);
}
PAIRED(hooks_of_open_mpi_come_and_go)

/* Makes a system call fail, if its third argument has all of `bits`. */
static void forbid(uint32_t number, uint32_t bits) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

__attribute__((constructor)) static void confine_first(int argc, char **argv) {
    const int calls[] = {SYS_userfaultfd,    SYS_process_vm_readv, SYS_process_vm_writev,
                         SYS_io_uring_setup, SYS_membarrier,       SYS_ptrace};
    if (argc > 1 && strcmp(argv[1], "memory_taken_away_in_a_sandbox") == 0)
        for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
            forbid(calls[i], 0);
    /* As systemd's MemoryDenyWriteExecute does. */
    if (argc > 1 && strcmp(argv[1], "hooks_forbidden") == 0) {
        forbid(SYS_mprotect, PROT_EXEC);
        buffer_access |= IBV_ACCESS_ON_DEMAND;
    }
}
SCENARIO(memory_taken_away_in_a_sandbox, expect_losses, suffer_losses)

static void hooks_forbidden(void) {
    uint8_t *start = mapped();
    for (int attempt = 0; attempt < 2; attempt++)
        CHECK(!ibv_reg_mr(pd, start, SPAN, ANY_ACCESS) && errno == EPERM);
    EQUAL(mr->length, BUFFER);
}
ALONE(hooks_forbidden)
