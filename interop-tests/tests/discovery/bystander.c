/* Uses files that are not rfx's, between two calls that mark the stretch in a trace. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each allocation shows in the trace too. */
void *malloc(size_t size) {
    getuid();
    return calloc(1, size);
}

int main(void) {
    struct stat status;
    char text[64];
    int pair[2];
    int failures = chdir("/etc") != 0;
    /* The allocator's own first calls are not to be compared. */
    void *volatile first = malloc(1);
    free(first);

    getppid();
    int directory = open("/etc", O_RDONLY | O_DIRECTORY);
    int file = openat(directory, "passwd", O_RDONLY);
    failures += fstat(file, &status) != 0 || pread(file, text, 1, 0) != 1;
    failures += lseek(file, 0, SEEK_SET) != 0 || !getcwd(text, sizeof text);
    failures += stat("passwd", &status) != 0 || access("/sys/class/net", R_OK) != 0;
    failures += open("missing", O_RDONLY) != -1 || fstatat(directory, "missing", &status, 0) != -1;
    failures += socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) != 0 || send(pair[0], "x", 1, 0) != 1;
    DIR *entries = opendir("/etc");
    failures += !entries || !readdir(entries) || closedir(entries) != 0;
    getpgrp();
    return failures;
}
