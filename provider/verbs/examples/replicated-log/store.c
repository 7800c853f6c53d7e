#include "store.h"

#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A name, and the format's version as a little-endian number. */
static const char FILE_HEADER[] = {'r', 'e', 'p', 'l', '-', 'l', 'o', 'g', 1, 0, 0, 0};
enum {
    NAME_SIZE = 8,
    /* A crash can damage only what was appended since the last sync. */
    MAX_TORN = SLOTS * sizeof(struct record),
};

static void check(const struct store *store, bool succeeded) {
    if (!succeeded)
        err(1, "%s", store->path);
}

/* Returns false if the file ends within the header, as when it is new. */
static bool read_header(struct store *store) {
    char header[sizeof FILE_HEADER];
    size_t size = fread(header, 1, sizeof header, store->file);
    check(store, !ferror(store->file));
    if (memcmp(header, FILE_HEADER, size < NAME_SIZE ? size : NAME_SIZE) != 0)
        errx(1, "%s is not a replica's log", store->path);
    if (memcmp(header, FILE_HEADER, size) != 0)
        errx(1, "%s is in another version of the format", store->path);
    return size == sizeof header;
}

/* Returns false at the file's end, or where it is damaged. */
static bool read_record(struct store *store, struct record *record) {
    bool whole = fread(record, HEADER_SIZE, 1, store->file) == 1;
    size_t length = whole ? le32toh(record->length) : 0;
    whole =
        whole && length <= MAX_PAYLOAD && fread(record->payload, 1, length, store->file) == length;
    check(store, !ferror(store->file));
    if (!whole || !record_follows(record, store->last))
        return false;
    store->last = le64toh(record->number);
    return true;
}

/* Reads the log, printing it if asked. Returns where the intact part ends: 0 without a header. */
static off_t scan(struct store *store, bool print) {
    if (!read_header(store))
        return 0;
    off_t end = sizeof FILE_HEADER;
    for (struct record record; read_record(store, &record); end += (off_t)record_size(&record))
        if (print)
            printf("%" PRIu64 " %.*s\n", store->last, (int)le32toh(record.length), record.payload);

    struct stat status;
    check(store, fstat(fileno(store->file), &status) == 0);
    /* A log that is being printed may have grown since its end was met. */
    if (status.st_size - end > MAX_TORN && !feof(store->file))
        errx(1, "%s is damaged after record %" PRIu64 ", further from its end than a crash reaches",
             store->path, store->last);
    if (status.st_size > end)
        warnx("%s has a torn tail after record %" PRIu64, store->path, store->last);
    return end;
}

/* A new file's name is not durable until its directory is. */
static void sync_directory(const struct store *store) {
    char *path = strdup(store->path);
    check(store, path);
    int directory = open(dirname(path), O_RDONLY | O_DIRECTORY);
    check(store, directory >= 0 && fsync(directory) == 0);
    close(directory);
    free(path);
}

/* After a failed sync, Linux keeps the pages but takes them for written. Writing them again is the
 * only way to have the next sync cover them. */
static void rewrite_tail(const struct store *store, off_t end) {
    static char tail[MAX_TORN];
    off_t size = end < MAX_TORN ? end : MAX_TORN;
    int file = open(store->path, O_RDWR); /* the log's own descriptor can only append */
    check(store, file >= 0 && pread(file, tail, size, end - size) == size &&
                     pwrite(file, tail, size, end - size) == size && close(file) == 0);
}

void store_open(struct store *store, const char *path) {
    *store = (struct store){.path = path, .file = fopen(path, "a+")};
    check(store, store->file);
    if (flock(fileno(store->file), LOCK_EX | LOCK_NB))
        err(1, "%s is in use by another replica", path);

    off_t end = scan(store, false);
    check(store,
          ftruncate(fileno(store->file), end) == 0 && fseeko(store->file, end, SEEK_SET) == 0);
    if (end == 0)
        check(store, fwrite(FILE_HEADER, sizeof FILE_HEADER, 1, store->file) == 1);
    /* The last run may have died between writing and syncing, and we are about to vouch for it. */
    rewrite_tail(store, end);
    store_sync(store);
    sync_directory(store);
}

void store_append(struct store *store, const struct record *record) {
    check(store, fwrite(record, record_size(record), 1, store->file) == 1);
    store->last = le64toh(record->number);
}

/* A failed sync is never tried again: the kernel may have dropped the pages, and report success. */
void store_sync(struct store *store) {
    check(store, fflush(store->file) == 0 && fdatasync(fileno(store->file)) == 0);
}

void store_print(const char *path) {
    struct store store = {.path = path, .file = fopen(path, "r")};
    check(&store, store.file);
    scan(&store, true);
    fclose(store.file);
}
