/* An adapter's files in sysfs: its address, its counters, and the controls by which a test silences it. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

/* A counter's file is mapped, so its length is fixed: spaces follow the digits. */
enum { COUNTER_LEN = 21 };

#define HARDWARE "ports/1/hw_counters/"

static const char *const counter_files[COUNTERS] = {
	[TX_BYTES] = HARDWARE "tx_bytes",
	[TX_PKTS] = HARDWARE "tx_pkts",
	[RX_BYTES] = HARDWARE "rx_bytes",
	[RX_PKTS] = HARDWARE "rx_pkts",
	[RX_DROPS] = HARDWARE "rx_drops",
	[SEND_BYTES] = HARDWARE "send_bytes",
	[SEND_WRS] = HARDWARE "send_wrs",
	[RECV_BYTES] = HARDWARE "recv_bytes",
	[RECV_WRS] = HARDWARE "recv_wrs",
	[READ_WRS] = HARDWARE "rdma_read_wrs",
	[READ_BYTES] = HARDWARE "rdma_read_bytes",
	[READ_ERRORS] = HARDWARE "rdma_read_wr_err",
	[READ_RESPONSE_BYTES] = HARDWARE "rdma_read_resp_bytes",
	[WRITE_WRS] = HARDWARE "rdma_write_wrs",
	[WRITE_BYTES] = HARDWARE "rdma_write_bytes",
	[WRITE_ERRORS] = HARDWARE "rdma_write_wr_err",
	[WRITE_RECV_BYTES] = HARDWARE "rdma_write_recv_bytes",
	[UNRESPONSIVE] = HARDWARE "unresponsive_remote_events",
	[RNRS] = "emulator/rnrs",
	[OVERRUNS] = "emulator/cq_overruns",
	[OUTSTANDING] = "emulator/outstanding",
	[REGISTRATIONS] = "emulator/registrations",
	[REGISTERED_BYTES] = "emulator/registered_bytes",
	[OBJECTS + PAIR] = "emulator/pairs",
	[OBJECTS + HANDLE] = "emulator/address_handles",
	[OBJECTS + REGION] = "emulator/regions",
	[OBJECTS + CQ] = "emulator/cqs",
	[OBJECTS + DOMAIN] = "emulator/domains",
};

struct adapter *adapters;
unsigned adapter_count;

/* The result lasts until the next call. */
static const char *file_of(const struct adapter *adapter, const char *name)
{
	static char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/%s", adapter->home, name);
	return path;
}

/* Leaves the value as it is if the file has none, as while a test rewrites it. */
static void scan(const struct adapter *adapter, const char *name, const char *format, void *value)
{
	FILE *file = fopen(file_of(adapter, name), "r");

	MUST(file);
	(void)!fscanf(file, format, value);
	fclose(file);
}

void count(struct adapter *adapter, enum counter counter, int64_t more)
{
	char text[COUNTER_LEN + 1];

	adapter->counts[counter] += more;
	snprintf(text, sizeof text, "%-*lu\n", COUNTER_LEN - 1, adapter->counts[counter]);
	memcpy(adapter->shown[counter], text, COUNTER_LEN);
}

static void show_counter(struct adapter *adapter, enum counter counter)
{
	int file = open(file_of(adapter, counter_files[counter]), O_RDWR | O_CREAT, 0444);

	MUST(file >= 0 && !ftruncate(file, COUNTER_LEN));
	adapter->shown[counter] = mmap(NULL, COUNTER_LEN, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	MUST(adapter->shown[counter] != MAP_FAILED);
	close(file);
	count(adapter, counter, 0);
}

void adapters_read_controls(void)
{
	for (struct adapter *it = adapters; it < adapters + adapter_count; it++) {
		int is_silent = it->is_silent;

		scan(it, "emulator/silent", "%d", &is_silent);
		scan(it, "emulator/silent_pair", "%d", &it->silent_pair);
		scan(it, "emulator/timeout_ms", "%u", &it->timeout_ms);
		it->is_silent = is_silent;
	}
}

void adapters_open(char **homes, unsigned count, int watcher)
{
	adapters = allocate(count * sizeof *adapters);
	for (struct adapter *it = adapters; adapter_count < count; it++) {
		char gid[INET6_ADDRSTRLEN] = "";

		it->number = adapter_count++;
		it->home = homes[it->number];
		scan(it, "device/device", "%x", &it->part);
		scan(it, "ports/1/gids/0", "%45s", gid);
		MUST(inet_pton(AF_INET6, gid, it->gid) == 1);
		for (enum counter counter = 0; counter < COUNTERS; counter++)
			show_counter(it, counter);
		MUST(inotify_add_watch(watcher, file_of(it, "emulator/silent"), IN_CLOSE_WRITE) >= 0);
		MUST(inotify_add_watch(watcher, file_of(it, "emulator/silent_pair"), IN_CLOSE_WRITE) >= 0);
		MUST(inotify_add_watch(watcher, file_of(it, "emulator/timeout_ms"), IN_CLOSE_WRITE) >= 0);
	}
	adapters_read_controls();
}

struct adapter *adapter_at(const uint8_t gid[16])
{
	for (struct adapter *it = adapters; it < adapters + adapter_count; it++)
		if (!memcmp(it->gid, gid, sizeof it->gid))
			return it;
	return NULL;
}
