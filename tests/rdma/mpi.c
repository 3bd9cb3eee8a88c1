/* mpi LIBRARY: two ranks exchange checked messages, in buffers that are freed and allocated anew. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
	int rank, sum, round = 0;
	Dl_info loaded;

	/* So that the long buffers come back at the same addresses, with other pages. */
	mallopt(M_MMAP_THRESHOLD, 64 << 10);
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	assert(dladdr(dlsym(RTLD_DEFAULT, "fi_getinfo"), &loaded) && !strcmp(loaded.dli_fname, argv[1]));

	for (int len = 1; len <= 1 << 20; len *= 32) {
		for (int repeat = 0; repeat < 3; repeat++, round += 2) {
			char *out = malloc(len), *in = calloc(len, 1);

			memset(out, 1 + round + rank, len);
			MPI_Sendrecv(out, len, MPI_CHAR, !rank, round, in, len, MPI_CHAR, !rank, round,
				     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			memset(out, 1 + round + !rank, len);
			assert(!memcmp(in, out, len));
			free(in);
			free(out);
		}
	}
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	assert(sum == 1);
	MPI_Finalize();
	printf("ok rank %d\n", rank);
}
