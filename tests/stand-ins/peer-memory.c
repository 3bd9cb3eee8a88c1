/*
 * A stand-in for a peer-memory driver, to be preloaded beside the stand-in for CUDA.
 *
 * A real one lets the kernel pin device pages where it would pin the host's. This one catches the
 * request that every RDMA driver makes through libibverbs, and has the kernel pin the pages that
 * hold the imaginary device's contents, under the device address.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

char *stand_in_page(uintptr_t page, uint64_t *id, int pins, int copies);

/* The call is private to rdma-core, so no installed header has it. */
int ibv_cmd_reg_mr(void *domain, void *address, size_t len, uint64_t iova, int access, void *region,
		   void *command, size_t command_len, void *response, size_t response_len)
{
	typeof(ibv_cmd_reg_mr) *real = dlsym(RTLD_NEXT, __func__);
	uint64_t id;
	char *contents = stand_in_page((uintptr_t)address, &id, 0, 0);

	return real(domain, contents ? contents : address, len, iova, access, region, command, command_len,
		    response, response_len);
}
