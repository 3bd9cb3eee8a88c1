/* Each of four ranks exchanges checked messages with one partner: the rank whose number differs
 * from its own by the bits of argv[1]. argv[2] is how many mebibytes go each way. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = (1 << 20) / sizeof(int) };

int main(int argc, char **argv)
{
    static int out[WORDS], in[WORDS];
    int rank, wrong = 0, all_wrong;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int partner = rank ^ atoi(argv[1]);
    for (int round = 0; round < atoi(argv[2]); round++) {
        for (int i = 0; i < WORDS; i++) out[i] = 4 * (i + round) + rank;
        MPI_Sendrecv(out, WORDS, MPI_INT, partner, round, in, WORDS, MPI_INT, partner, round,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < WORDS; i++) wrong += in[i] != 4 * (i + round) + partner;
    }
    MPI_Allreduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (wrong) fprintf(stderr, "rank %d got %d wrong words\n", rank, wrong);
    MPI_Finalize();
    return all_wrong != 0;
}
