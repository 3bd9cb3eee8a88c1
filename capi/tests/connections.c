/* Listeners, requests, and the events of a connection. */

#include "harness.h"

struct event {
	struct fi_eq_cm_entry entry;
	char data[32];
};

struct site {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cq *cq;
	struct fid_eq *server_events, *client_events;
	struct fid_pep *listener;
	struct fid_ep *client;
};

static struct fid_ep *open_endpoint(struct site *site, struct fi_info *info, struct fid_eq *events)
{
	struct fid_ep *ep;

	OK(fi_endpoint(site->domain, info, &ep, events));
	OK(fi_ep_bind(ep, &events->fid, 0));
	OK(fi_ep_bind(ep, &site->cq->fid, FI_TRANSMIT | FI_RECV));
	return ep;
}

/* Returns the length of the event's data. */
static ssize_t await(struct fid_eq *events, uint32_t wanted, struct event *event, uint64_t flags)
{
	uint32_t kind;
	ssize_t len = fi_eq_sread(events, &kind, event, sizeof *event, -1, flags);

	HOLDS(len > 0);
	EQUAL(kind, wanted);
	return len - sizeof event->entry;
}

/* A listener, and a client that has asked it for a connection. */
static struct site call(void)
{
	struct site site = { .info = offer_for(CURRENT, hints_for(FI_EP_MSG, FI_MSG)) };
	struct fi_eq_attr events = { .wait_obj = FI_WAIT_UNSPEC };
	struct fi_cq_attr queue = { .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC };
	char name[FI_NAME_MAX];
	size_t len = sizeof name;

	OK(fi_fabric2(site.info, &site.fabric, 0, NULL));
	OK(fi_domain(site.fabric, site.info, &site.domain, NULL));
	OK(fi_cq_open(site.domain, &queue, &site.cq, NULL));
	OK(fi_eq_open(site.fabric, &events, &site.server_events, NULL));
	OK(fi_eq_open(site.fabric, &events, &site.client_events, NULL));
	OK(fi_passive_ep(site.fabric, site.info, &site.listener, NULL));
	OK(fi_pep_bind(site.listener, &site.server_events->fid, 0));
	OK(fi_control(&site.listener->fid, FI_BACKLOG, &(int){ 4 }));
	OK(fi_listen(site.listener));
	OK(fi_getname(&site.listener->fid, name, &len));
	site.client = open_endpoint(&site, site.info, site.client_events);
	OK(fi_connect(site.client, name, "hello", 5));
	return site;
}

static void close_site(struct site *site)
{
	CLOSE(site->client);
	CLOSE(site->listener);
	CLOSE(site->server_events);
	CLOSE(site->client_events);
	CLOSE(site->cq);
	CLOSE(site->domain);
	CLOSE(site->fabric);
	fi_freeinfo(site->info);
}

CASE_ON("tcp", a_request_is_accepted_and_the_connection_ends)
{
	struct site site = call();
	struct event peeked, event;
	struct fi_cq_msg_entry entry;
	uint32_t kind;
	char room[4];

	await(site.server_events, FI_CONNREQ, &peeked, FI_PEEK);
	EQUAL(fi_eq_read(site.server_events, &kind, &event, 8, 0), -FI_ETOOSMALL);
	EQUAL(await(site.server_events, FI_CONNREQ, &event, 0), 5);
	OK(memcmp(event.data, "hello", 5));
	EQUAL(event.entry.fid, &site.listener->fid);
	EQUAL(event.entry.info->handle, peeked.entry.info->handle);
	struct fid_ep *server = open_endpoint(&site, event.entry.info, site.server_events), *second;
	EQUAL(fi_endpoint(site.domain, peeked.entry.info, &second, NULL), -FI_EINVAL);
	fi_freeinfo(peeked.entry.info);
	fi_freeinfo(event.entry.info);

	OK(fi_accept(server, "welcome", 7));
	EQUAL(await(site.client_events, FI_CONNECTED, &event, 0), 7);
	EQUAL(event.entry.fid, &site.client->fid);
	EQUAL(await(site.server_events, FI_CONNECTED, &event, 0), 0);
	OK(fi_recv(server, room, 4, NULL, 0, room));
	OK(fi_inject(site.client, "weft", 4, 0));
	EQUAL(fi_cq_sread(site.cq, &entry, 1, NULL, -1), 1);
	OK(memcmp(room, "weft", entry.len));

	OK(fi_shutdown(site.client, 0));
	await(site.server_events, FI_SHUTDOWN, &event, FI_PEEK);
	EQUAL(event.entry.fid, &server->fid);
	/* An event never names an object that has been closed. */
	CLOSE(server);
	EQUAL(fi_eq_read(site.server_events, &kind, &event, sizeof event, 0), -FI_EAGAIN);
	close_site(&site);
}

CASE_ON("tcp", a_rejection_carries_its_data_into_the_callers_buffer)
{
	struct site site = call();
	struct event event;
	char reason[4];
	struct fi_eq_err_entry lent = { 0 },
			       own = { .err_data = reason, .err_data_size = sizeof reason };
	uint32_t kind;

	await(site.server_events, FI_CONNREQ, &event, 0);
	OK(fi_reject(site.listener, event.entry.info->handle, "too late", 8));
	EQUAL(fi_reject(site.listener, event.entry.info->handle, NULL, 0), -FI_EINVAL);
	fi_freeinfo(event.entry.info);

	EQUAL(fi_eq_sread(site.client_events, &kind, &event, sizeof event, -1, 0), -FI_EAVAIL);
	EQUAL(fi_eq_readerr(site.client_events, &lent, FI_PEEK), sizeof lent);
	HOLDS(lent.err_data_size == 8 && !memcmp(lent.err_data, "too late", 8));
	EQUAL(fi_eq_readerr(site.client_events, &own, 0), sizeof own);
	HOLDS(own.err_data == reason && own.err_data_size == 4 && !memcmp(reason, "too ", 4));
	HOLDS(own.err == FI_ECONNREFUSED && own.fid == &site.client->fid &&
			own.context == site.client_events);
	close_site(&site);
}
