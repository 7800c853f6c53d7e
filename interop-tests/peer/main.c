/* The command interpreter. */
#include "peer.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const char separators[] = " \n";

void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "peer: %s (errno: %s)\n", what, strerror(errno));
        exit(EXIT_FAILURE);
    }
}

void require_zero(int error, const char *what) {
    errno = error < 0 ? errno : error;
    require(error == 0, what);
}

const char *next_word(void) {
    const char *word = strtok(NULL, separators);
    require(word, "an argument is missing");
    return word;
}

uint64_t next_number(void) {
    char *end;
    uint64_t number = strtoull(next_word(), &end, 10);
    require(*end == '\0', "an argument is not a number");
    return number;
}

void reply(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
}

static uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void await_reply(bool (*attempt)(void)) {
    uint64_t deadline = now_ms() + next_number();
    for (unsigned pause_us = 50;; pause_us = pause_us < 2000 ? pause_us * 2 : pause_us) {
        bool expired = now_ms() >= deadline;
        if (attempt())
            return;
        if (expired)
            break;
        /* Spinning would starve rxe, which shares the guest's one processor. */
        usleep(pause_us);
    }
    reply("ok");
}

static const struct command *find(const struct command *commands, const char *name) {
    for (; commands && commands->name; commands++)
        if (strcmp(commands->name, name) == 0)
            return commands;
    return NULL;
}

int main(void) {
    char line[256];
    while (fgets(line, sizeof line, stdin)) {
        const char *name = strtok(line, separators);
        require(name, "empty line");
        const struct command *command = find(verbs_commands, name);
        if (!command)
            command = find(commit_commands, name);
        require(command, "no such command");
        command->run();
    }
    return EXIT_SUCCESS;
}
