/* The replica's file: a header with the format's version, then records without padding. */
#pragma once
#include <stdio.h>

#include "record.h"

struct store {
    const char *path;
    FILE *file;
    /* The newest record that has been appended. */
    uint64_t last;
};

/* Opens or creates the log, and cuts off a torn tail. All that is left is then on the disk. */
void store_open(struct store *store, const char *path);

/* At most SLOTS records may be appended between two syncs. A failure ends the program. */
void store_append(struct store *store, const struct record *record);
void store_sync(struct store *store);

/* Prints each record as "NUMBER PAYLOAD", and changes nothing. */
void store_print(const char *path);
