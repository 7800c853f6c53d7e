/*
 * One end of an RC connection, driven by the tests. It reads one command a line and answers each
 * with one line that starts with "ok". Whatever else happens ends it with a message.
 *
 * main.c and verbs.c need only stock libibverbs. commit.c is added where the device is rfx.
 */
#ifndef PEER_H
#define PEER_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>

struct command {
    const char *name;
    void (*run)(void);
};

/* Each ends with a NULL name. The second is NULL itself without commit.c. */
extern const struct command verbs_commands[];
extern const struct command commit_commands[] __attribute__((weak));

/* What the test may send from and into; commands name its bytes by offset. */
extern uint8_t *memory;
extern struct ibv_mr *whole_region;
extern struct ibv_qp *qp;

/* Replies with the FNV-1a hash of some bytes. */
void reply_with_digest(uintptr_t address, uint64_t length);

/* The current command's next argument. */
const char *next_word(void);
uint64_t next_number(void);

void reply(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require(bool condition, const char *what);
void require_zero(int error, const char *what);

/* Calls attempt until it replies and returns true; after the next argument's milliseconds,
 * replies with nothing. */
void await_reply(bool (*attempt)(void));

#endif
