#include <rdma/fi_atomic.h>
#include <rdma/fi_tagged.h>

@declarations@
