/* A log record. It has the same bytes in the sender's ring, the replica's ring and the file. */
#pragma once
#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <zlib.h>

enum {
    /* Record n lies in slot n % SLOTS of both rings. The sender has at most this many WRITEs
     * without a completion, so it never overwrites a record that awaits its verdict. */
    SLOTS = 64,
    HEADER_SIZE = 24,
    MAX_PAYLOAD = 4096 - HEADER_SIZE,
};

/* Numbers are little-endian. */
struct record {
    /* CRC-32 of all that follows, to the payload's end. */
    uint32_t checksum;
    uint32_t length;
    /* Counts from 1. A rejected record leaves its number unused. */
    uint64_t number;
    /* The number of the record before it in the log, or 0. This exposes a gap or a duplicate. */
    uint64_t previous;
    char payload[MAX_PAYLOAD];
};
_Static_assert(offsetof(struct record, payload) == HEADER_SIZE, "the header has no padding");

static inline size_t record_size(const struct record *record) {
    return HEADER_SIZE + (size_t)le32toh(record->length);
}

static inline uint32_t record_checksum(const struct record *record) {
    const size_t skip = sizeof record->checksum;
    return crc32(0, (const Bytef *)record + skip, record_size(record) - skip);
}

/* Whether the record is intact, and comes next in a log whose newest record is `last`. */
static inline bool record_follows(const struct record *record, uint64_t last) {
    return le32toh(record->length) <= MAX_PAYLOAD &&
           le32toh(record->checksum) == record_checksum(record) &&
           le64toh(record->previous) == last && le64toh(record->number) > last;
}
