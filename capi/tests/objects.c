/* What all objects have in common, address vectors, and bad arguments. */

#include <netinet/in.h>

#include "harness.h"

static void filled(const void *table)
{
	const size_t *words = table;

	HOLDS(words[0] > sizeof *words);
	for (size_t i = 1; i < words[0] / sizeof *words; i++)
		HOLDS(words[i]);
}

CASE(no_slot_is_null)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct side *side = &pair.a;
	struct fid_ep *ep = side->ep;
	const void *tables[] = {
		pair.fabric->fid.ops,
		pair.fabric->ops,
		side->domain->fid.ops,
		side->domain->ops,
		side->domain->mr,
		side->av->fid.ops,
		side->av->ops,
		side->cq->fid.ops,
		side->cq->ops,
		side->transmitted->fid.ops,
		side->transmitted->ops,
		ep->fid.ops,
		ep->ops,
		ep->cm,
		ep->msg,
		ep->rma,
		ep->tagged,
		ep->atomic,
		ep->collective,
	};

	for (size_t i = 0; i < COUNT(tables); i++)
		filled(tables[i]);
	if (pair.info->nic)
		filled(pair.info->nic->fid.ops);
	close_pair(&pair);
}

CASE(an_object_in_use_stays_open)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_ep *alias;

	OK(fi_ep_alias(pair.a.ep, &alias, FI_TRANSMIT));
	struct fid *busy[] = {
		&pair.fabric->fid,
		&pair.a.domain->fid,
		&pair.a.av->fid,
		&pair.a.cq->fid,
		&pair.a.transmitted->fid,
		&pair.a.ep->fid,
	};
	for (size_t i = 0; i < COUNT(busy); i++)
		EQUAL(fi_close(busy[i]), -FI_EBUSY);
	CLOSE(alias);
	close_pair(&pair);
}

CASE(a_shared_transmit_context_may_outlive_its_domain)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_domain *domain;
	struct fid_stx *shared;
	struct fid *alias;

	OK(fi_domain(pair.fabric, pair.info, &domain, NULL));
	OK(fi_stx_context(domain, NULL, &shared, NULL));
	CLOSE(domain);
	EQUAL(fi_alias(&shared->fid, &alias, FI_TRANSMIT), -FI_ENOSYS);
	CLOSE(shared);
	close_pair(&pair);
}

CASE(bad_arguments_get_their_codes)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct side *side = &pair.a;
	struct fid_cq *cq;
	struct fid_ep *ep;
	uint64_t both = FI_TRANSMIT | FI_RECV;

	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, NULL, NULL), -FI_EINVAL);
	EQUAL(fi_fabric(NULL, &pair.fabric, NULL), -FI_EINVAL);
	EQUAL(fi_endpoint(side->domain, NULL, &ep, NULL), -FI_EINVAL);
	EQUAL(fi_cq_open(side->domain, NULL, &cq, NULL), -FI_EINVAL);
	EQUAL(fi_cq_open(side->domain, &(struct fi_cq_attr){ .format = 9 }, &cq, NULL), -FI_EINVAL);
	EQUAL(fi_cq_open(side->domain, &(struct fi_cq_attr){ .flags = 1 }, &cq, NULL),
			-FI_EBADFLAGS);
	EQUAL(fi_ep_bind(side->ep, &side->domain->fid, 0), -FI_EINVAL);
	EQUAL(fi_control(&side->ep->fid, FI_GETOPSFLAG, &both), -FI_EINVAL);
	EQUAL(fi_control(&side->ep->fid, 999, NULL), -FI_ENOSYS);
	EQUAL(fi_send(side->ep, NULL, 8, NULL, side->peer, NULL), -FI_EINVAL);
	EQUAL(fi_tsendv(side->ep, NULL, NULL, 1, side->peer, 0, NULL), -FI_EINVAL);
	EQUAL(fi_recvmsg(side->ep, NULL, 0), -FI_EINVAL);
	EQUAL(fi_cq_read(side->cq, NULL, 1), -FI_EINVAL);
	HOLDS(fi_inject(side->ep, "x", 1, 12345) < 0);
	close_pair(&pair);
}

CASE(peer_objects_are_refused_as_invalid)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid_domain *domain = pair.a.domain;
	struct fid_cntr *counter;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_eq *eq;
	struct fid_ep *ep;

	EQUAL(fi_cq_open(domain, &(struct fi_cq_attr){ .flags = FI_PEER }, &cq, NULL), -FI_EINVAL);
	EQUAL(fi_av_open(domain, &(struct fi_av_attr){ .flags = FI_PEER }, &av, NULL), -FI_EINVAL);
	EQUAL(fi_cntr_open(domain, &(struct fi_cntr_attr){ .flags = FI_PEER }, &counter, NULL),
			-FI_EINVAL);
	EQUAL(fi_srx_context(domain, &(struct fi_rx_attr){ .op_flags = FI_PEER }, &ep, NULL),
			-FI_EINVAL);
	EQUAL(fi_eq_open(pair.fabric, &(struct fi_eq_attr){ .flags = FI_PEER }, &eq, NULL),
			-FI_EINVAL);
	EQUAL(fi_domain2(pair.fabric, pair.info, &domain, FI_PEER, NULL), -FI_EINVAL);
	close_pair(&pair);
}

CASE(a_counter_has_no_default_flags)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fid *counter = &pair.a.transmitted->fid;
	uint64_t flags = FI_INJECT;

	EQUAL(fi_control(counter, FI_SETOPSFLAG, &flags), -FI_EBADFLAGS);
	OK(fi_control(counter, FI_GETOPSFLAG, &flags));
	EQUAL(flags, 0);
	OK(fi_control(counter, FI_SETOPSFLAG, &flags));
	close_pair(&pair);
}

CASE(options_have_their_sizes_and_unknown_ones_their_code)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_MSG | FI_MULTI_RECV });
	struct fid *ep = &pair.a.ep->fid;
	size_t value = 16384, len = 1;

	OK(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, sizeof value));
	value = 0;
	EQUAL(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &len), -FI_ETOOSMALL);
	OK(fi_getopt(ep, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &len));
	EQUAL(value, 16384);
	EQUAL(fi_setopt(ep, FI_OPT_ENDPOINT, FI_OPT_EFA_RNR_RETRY, &value, len), -FI_ENOPROTOOPT);
	EQUAL(fi_getopt(ep, 7, FI_OPT_MIN_MULTI_RECV, &value, &len), -FI_ENOPROTOOPT);
	close_pair(&pair);
}

CASE(names_have_one_short_length_and_can_be_inserted_together)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	char names[2 * 56], found[56], text[8];
	size_t len = 0, other = 56, room = sizeof text;
	fi_addr_t numbers[2];
	struct fid_av *av;

	EQUAL(fi_getname(&pair.a.ep->fid, NULL, &len), -FI_ETOOSMALL);
	HOLDS(len > 0 && len <= 56);
	OK(fi_getname(&pair.a.ep->fid, names, &len));
	OK(fi_getname(&pair.b.ep->fid, names + len, &other));
	EQUAL(other, len);

	OK(fi_av_open(pair.a.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	EQUAL(fi_av_insert(av, names, 2, numbers, 0, NULL), 2);
	EQUAL(numbers[1], 1);
	OK(fi_av_lookup(av, 1, found, &other));
	OK(memcmp(found, names + len, len));
	OK(fi_av_lookup2(av, 0, found, &other, 0, NULL));
	OK(memcmp(found, names, len));
	EQUAL(fi_av_straddr(av, found, text, &room), text);
	EQUAL(strlen(text), sizeof text - 1);
	HOLDS(room > sizeof text);
	OK(fi_av_remove(av, numbers, 2, 0));
	EQUAL(fi_av_lookup(av, 1, found, &other), -FI_EINVAL);
	CLOSE(av);
	close_pair(&pair);
}

CASE(an_address_is_inserted_by_its_text)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	char name[FI_NAME_MAX], found[FI_NAME_MAX], text[128];
	size_t len = sizeof name;
	fi_addr_t number;

	OK(fi_getname(&pair.b.ep->fid, name, &len));
	fi_av_straddr(pair.a.av, name, text, &(size_t){ sizeof text });
	EQUAL(fi_av_insertsvc(pair.a.av, text, NULL, &number, 0, NULL), 1);
	OK(fi_av_lookup(pair.a.av, number, found, &len));
	OK(memcmp(found, name, len));
	if (!strcmp(provider, "tcp"))
		EQUAL(fi_av_insertsvc(pair.a.av, "fi_addr_efa://7", NULL, &number, 0, NULL), 0);
	close_pair(&pair);
}

CASE_ON("tcp", ranges_are_inserted_in_order_and_failures_reported_singly)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct sockaddr_in found[2] = { 0 };
	size_t len = sizeof *found;
	fi_addr_t numbers[4];
	int errors[2];

	EQUAL(fi_av_insertsym(pair.a.av, "127.0.0.1", 2, "5000", 2, numbers, 0, NULL), 4);
	OK(fi_av_lookup(pair.a.av, numbers[2], &found[1], &len));
	EQUAL(ntohl(found[1].sin_addr.s_addr), INADDR_LOOPBACK + 1);
	EQUAL(ntohs(found[1].sin_port), 5000);

	EQUAL(fi_av_insert(pair.b.av, found, 2, numbers, FI_SYNC_ERR, errors), 1);
	EQUAL(numbers[0], FI_ADDR_NOTAVAIL);
	HOLDS(errors[0] > 0 && errors[1] == 0);
	close_pair(&pair);
}
