#include <stdbool.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

/* Names for fi_open_ops. Weft offers only the last. */
#define FI_EFA_DOMAIN_OPS "efa domain ops"
#define FI_EFA_GDA_OPS "efa gda ops"
#define FI_EFA_FEATURE_OPS "efa feature ops"

@declarations@
