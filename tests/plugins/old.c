/* A provider for an API that is too old to load. Without -DSTART it is no provider at all. */
#include <rdma/providers/fi_prov.h>

static int nothing(void)
{
	return -FI_ENODATA;
}

struct fi_provider old = {
	.name = "old",
	.fi_version = FI_VERSION(1, 2),
	.getinfo = (void *)nothing,
	.fabric = (void *)nothing,
};

#ifdef START
struct fi_provider *fi_prov_ini(void)
{
	return &old;
}
#endif
