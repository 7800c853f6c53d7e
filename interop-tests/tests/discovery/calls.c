/* Reaches the device's files by each of the C library's ways. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define PORT CLASS "/rfx0/ports/1"
#define HOME "/sys/devices/virtual/infiniband/rfx0"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #condition, errno);              \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))

/* Values that the compiler does not know make it call the fortified functions. */
static volatile int read_only = O_RDONLY;
static volatile size_t room = PATH_MAX;

static int holds(int fd, const char *expected) {
    char text[PATH_MAX] = {0};
    return pread(fd, text, room - 1, 0) >= 0 && strcmp(text, expected) == 0;
}

static void opening(void) {
    int port = open(PORT, read_only), state = openat(port, "../1/./state", read_only);
    CHECK(holds(state, "4: ACTIVE\n") && fcntl(state, F_GETFD) == 0 && write(state, "x", 1) == -1);
    struct stat by_name, by_fd;
    CHECK(fstatat(port, "state", &by_name, 0) == 0 && fstat(state, &by_fd) == 0);
    CHECK(by_fd.st_mode == (S_IFREG | 0444) && by_fd.st_ino == by_name.st_ino);
    struct statx extended;
    CHECK(statx(port, "", AT_EMPTY_PATH, STATX_TYPE, &extended) == 0 && S_ISDIR(extended.stx_mode));
    CHECK(statx(port, "state", 0, STATX_INO, &extended) == 0 && extended.stx_ino == by_fd.st_ino);
    CHECK(faccessat(port, "state", R_OK, 0) == 0);

    FAILS(access(PORT "/state", W_OK), EACCES);
    FAILS(open(PORT "/state", O_WRONLY), EACCES);
    FAILS(open(PORT, O_WRONLY), EISDIR);
    FAILS(open(PORT "/state", O_RDONLY | O_DIRECTORY), ENOTDIR);
    FAILS(open(CLASS "/rfx0", O_RDONLY | O_NOFOLLOW), ELOOP);
    FAILS(open(CLASS "/rfx1", O_RDONLY), ENOENT);
    FAILS(openat(port, "missing", O_RDONLY), ENOENT);
    FAILS(openat(state, "below", O_RDONLY), ENOTDIR);
    FAILS(open(PORT "/gid_attrs/types/31", O_RDONLY), EINVAL);
    CHECK(close(state) == 0 && close(port) == 0);
}

static void listing(void) {
    DIR *gids = opendir(PORT "/gids");
    CHECK(gids && readdir(gids) && readdir(gids));
    long third = telldir(gids);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(gids)); count++)
        CHECK(entry->d_type == DT_REG && faccessat(dirfd(gids), entry->d_name, R_OK, 0) == 0);
    seekdir(gids, third);
    CHECK(count == 64 && strcmp(readdir(gids)->d_name, "0") == 0);
    rewinddir(gids);
    CHECK(strcmp(readdir(gids)->d_name, ".") == 0 && closedir(gids) == 0);

    struct dirent **names;
    CHECK(scandir(CLASS, &names, NULL, alphasort) == 3);
    CHECK(strcmp(names[2]->d_name, "rfx0") == 0 && names[2]->d_type == DT_LNK);
    for (int i = 0; i < 3; i++)
        free(names[i]);
    free(names);

    glob_t found;
    CHECK(glob("/sys/class/infini*/*/ports/?/st*", 0, NULL, &found) == 0);
    CHECK(found.gl_pathc == 1 && strcmp(found.gl_pathv[0], PORT "/state") == 0);
    globfree(&found);
}

static void naming(void) {
    char path[PATH_MAX] = {0};
    CHECK(readlink(CLASS "/rfx0", path, room) > 0);
    CHECK(strcmp(path, "../../devices/virtual/infiniband/rfx0") == 0);
    FAILS(readlink(PORT, path, room), EINVAL);
    CHECK(realpath(PORT "/../..", path) && strcmp(path, HOME) == 0);
    char *outside = realpath(CLASS "/rfx0/../..", NULL);
    CHECK(outside && strcmp(outside, "/sys/devices/virtual") == 0);
    free(outside);

    int device = open(CLASS "/rfx0", O_PATH);
    CHECK(fchdir(device) == 0 && close(device) == 0 && access("node_type", R_OK) == 0);
    CHECK(getcwd(path, room) && strcmp(path, HOME) == 0);
    CHECK(!getcwd(path, 4) && errno == ERANGE);
    CHECK(chdir("../../net") == 0 && access("lo", R_OK) == 0 && access("node_type", R_OK) == -1);
}

/* A monitor keeps a file open, and reads it again from the start. */
static void rereading(void) {
    int fd = open(PORT "/phys_state", O_RDONLY);
    FILE *stream = fopen(PORT "/state", "re");
    char line[64];
    CHECK(holds(fd, "5: LinkUp\n") && stream && fgets(line, sizeof line, stream));
    CHECK(setenv("RFX_IFACE", "down0", 1) == 0);
    rewind(stream);
    CHECK(fgets(line, sizeof line, stream) && strcmp(line, "1: DOWN\n") == 0);
    CHECK(holds(fd, "3: Disabled\n") && fcntl(fileno(stream), F_GETFD) == FD_CLOEXEC);
    CHECK(fclose(stream) == 0 && close(fd) == 0);
}

int main(void) {
    opening();
    listing();
    naming();
    rereading();
    return 0;
}
