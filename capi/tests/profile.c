/* fi_profile_open and its variables. */

#include <rdma/fi_profile.h>

#include "harness.h"

static uint64_t value(struct fid_profile *profile, uint32_t variable)
{
	uint64_t found = -1;

	OK(fi_profile_read_u64(profile, variable, &found));
	return found;
}

CASE(a_profile_counts_links_and_unexpected_messages)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_profile *sender, *receiver;
	struct fi_cq_err_entry entries[2];
	size_t size = sizeof entries;
	char text[4];

	OK(fi_profile_open(&pair.a.ep->fid, 0, &sender, &pair));
	OK(fi_profile_open(&pair.b.ep->fid, 0, &receiver, NULL));
	HOLDS(sender->fid.fclass == FI_CLASS_PROFILE && sender->fid.context == &pair);
	EQUAL(value(sender, FI_VAR_CONNECTION_CNT), 0);
	for (uint64_t tag = 5; tag < 8; tag++)
		POST(&pair, fi_tinject(pair.a.ep, "abc", 3, pair.a.peer, tag));
	UNTIL(&pair, value(receiver, FI_VAR_UNEXP_MSG_CNT) == 3);
	HOLDS(value(sender, FI_VAR_CONN_REQUEST) == 1 && value(sender, FI_VAR_CONN_ACCEPT) == 0);
	HOLDS(value(receiver, FI_VAR_CONN_REQUEST) == 0 && value(receiver, FI_VAR_CONN_ACCEPT) == 1);
	HOLDS(value(sender, FI_VAR_CONNECTION_CNT) == 1 && value(sender, FI_VAR_MSG_QUEUE_CNT) == 1);
	EQUAL(value(sender, FI_VAR_CONN_REJECT), 0);

	EQUAL(receiver->ops->read_var(receiver, FI_VAR_UNEXP_MSG_QUEUE, entries, &size), sizeof entries);
	EQUAL(size, 3 * sizeof *entries);
	HOLDS(entries[1].tag == 6 && entries[1].len == 3 && entries[1].flags & FI_TAGGED);

	fi_profile_start_reads(receiver, 0);
	OK(fi_trecv(pair.b.ep, text, sizeof text, NULL, FI_ADDR_UNSPEC, 6, 0, NULL));
	completion(&pair, &pair.b);
	EQUAL(value(receiver, FI_VAR_UNEXP_MSG_CNT), 3);
	fi_profile_end_reads(receiver, 0);
	EQUAL(value(receiver, FI_VAR_UNEXP_MSG_CNT), 2);

	OK(fi_profile_close(sender));
	close_pair(&pair);
	EQUAL(fi_profile_read_u64(receiver, FI_VAR_UNEXP_MSG_CNT, &size), -FI_EOPBADSTATE);
	OK(fi_profile_close(receiver));
}

CASE_ON("shm", a_profile_lists_what_it_has_and_refuses_the_rest)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_profile_desc listed[2];
	struct fid_profile *profile;
	size_t count = 0;
	uint64_t found;

	EQUAL(fi_profile_open(&pair.a.cq->fid, 0, &profile, NULL), -FI_ENOSYS);
	OK(fi_profile_open(&pair.a.ep->fid, 0, &profile, NULL));
	OK(fi_profile_query_vars(profile, NULL, &count));
	EQUAL(count, 7);
	count = COUNT(listed);
	EQUAL(fi_profile_query_vars(profile, listed, &count), 2);
	HOLDS(count == 7 && !strcmp(listed[0].name, "pvar_unexp_msg_cnt"));
	HOLDS(listed[0].datatype_sel == fi_primitive_type && listed[0].datatype.primitive == FI_UINT64);
	HOLDS(listed[1].datatype_sel == fi_defined_type && listed[1].size == sizeof(struct fi_cq_err_entry));
	EQUAL(fi_profile_read_u64(profile, FI_VAR_OFI_MEM, &found), -FI_EINVAL);
	OK(fi_profile_query_events(profile, listed, &count));
	EQUAL(count, 0);
	EQUAL(fi_profile_register_callback(profile, FI_EVENT_UNEXP_MSG_RECVD, NULL, NULL), -FI_EINVAL);
	OK(fi_profile_close(profile));
	close_pair(&pair);
}
