/* An MPI job that checks every word of an allreduce and an all-to-all, from inline sizes up. */

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    RANKS = 4,
    MOST_WORDS = 32768
};

static uint64_t sent[RANKS * MOST_WORDS], received[RANKS * MOST_WORDS];
static int rank;

/* Differs for every sender, place and length of message. */
static uint64_t word(int sender, int index, int words) {
    return ((uint64_t)words << 40 | (uint64_t)sender << 32 | (uint64_t)index) * 0x9e3779b97f4a7c15;
}

static void expect(const char *collective, int index, uint64_t wanted) {
    if (received[index] != wanted) {
        fprintf(stderr, "rank %d: word %d of %s is %" PRIx64 ", not %" PRIx64 "\n", rank, index,
                collective, received[index], wanted);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

static void allreduce(int words) {
    for (int i = 0; i < words; i++)
        sent[i] = word(rank, i, words);
    MPI_Allreduce(sent, received, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < words; i++) {
        uint64_t sum = 0;
        for (int sender = 0; sender < RANKS; sender++)
            sum += word(sender, i, words);
        expect("allreduce", i, sum);
    }
}

static void all_to_all(int words) {
    for (int i = 0; i < RANKS * words; i++)
        sent[i] = word(rank, i, words);
    MPI_Alltoall(sent, words, MPI_UINT64_T, received, words, MPI_UINT64_T, MPI_COMM_WORLD);
    for (int i = 0; i < RANKS * words; i++)
        expect("all-to-all", i, word(i / words, rank * words + i % words, words));
}

int main(void) {
    alarm(100); /* A rank must not spin on after a failed test has killed mpirun. */
    int ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != RANKS)
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);

    for (int words = 1; words <= MOST_WORDS; words *= 8) {
        allreduce(words);
        all_to_all(words);
    }
    printf("rank %d of %d: correct\n", rank, ranks);
    return MPI_Finalize();
}
