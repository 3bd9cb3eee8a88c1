#include <rdma/fi_rma.h>

@declarations@
