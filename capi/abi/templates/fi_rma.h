#include <rdma/fi_endpoint.h>

@declarations@
