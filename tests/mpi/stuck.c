/* A job of four ranks that hangs: 0 and 2 disagree about a tag, and 1 waits for 3, which stops. */
#include <mpi.h>
#include <signal.h>

int main(int argc, char **argv)
{
	int rank, value = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	int partner = (rank + 2) % 4;

	MPI_Sendrecv_replace(&value, 1, MPI_INT, partner, 1, partner, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 2)
		MPI_Send(&value, 1, MPI_INT, partner, 8, MPI_COMM_WORLD);
	if (rank == 3)
		raise(SIGSTOP);
	MPI_Recv(&value, 1, MPI_INT, partner, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	return MPI_Finalize();
}
