#include <stdbool.h>
#include <rdma/fi_endpoint.h>
#include <rdma/providers/fi_log.h>

struct fi_peer_rx_entry;
typedef fi_addr_t (*fi_peer_get_addr)(struct fi_peer_rx_entry *entry);

@declarations@
