#include <rdma/fi_endpoint.h>

@declarations@
static inline uint64_t fi_tag_mpi(int tag, uint8_t payload_id)
{
	return (uint32_t) tag | ((uint64_t) payload_id << 32);
}
