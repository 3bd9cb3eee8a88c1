/* fi_getinfo as real clients call it, and the life of an fi_info. */

#include "harness.h"

CASE(version_zero_is_answered_and_a_future_one_is_not)
{
	struct fi_info *info;

	OK(fi_getinfo(0, NULL, NULL, 0, NULL, &info));
	fi_freeinfo(info);
	EQUAL(fi_getinfo(fi_version() + 1, NULL, NULL, 0, NULL, &info), -FI_ENOSYS);
	EQUAL(info, NULL);

	info = offer_for(FI_VERSION(1, 4), hints_for(FI_EP_RDM, FI_RMA));
	HOLDS(info->domain_attr->mr_mode == FI_MR_BASIC ||
			info->domain_attr->mr_mode == FI_MR_SCALABLE);
	fi_freeinfo(info);
}

CASE(capabilities_offered_without_hints_are_accepted_as_hints)
{
	struct fi_info *all;
	int seen = 0;

	OK(fi_getinfo(CURRENT, NULL, NULL, 0, NULL, &all));
	for (struct fi_info *info = all; info; info = info->next) {
		if (info->nic)
			HOLDS(info->nic->link_attr && info->nic->device_attr);
		if (strcmp(info->fabric_attr->prov_name, provider))
			continue;
		struct fi_info *again =
				offer_for(CURRENT, hints_for(info->ep_attr->type, info->caps));
		EQUAL(again->caps & info->caps, info->caps);
		OK(strcmp(again->fabric_attr->prov_name, provider));
		fi_freeinfo(again);
		seen++;
	}
	HOLDS(seen > 0);
	fi_freeinfo(all);
}

CASE(choices_are_echoed_and_unknown_registration_modes_are_harmless)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | FI_RMA);

	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->av_type = FI_AV_MAP;
	hints->domain_attr->mr_mode = ~3;
	struct fi_info *info = offer_for(FI_VERSION(1, 18), hints);
	EQUAL(info->domain_attr->threading, FI_THREAD_DOMAIN);
	EQUAL(info->domain_attr->av_type, FI_AV_MAP);
	EQUAL(info->domain_attr->mr_mode & (FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_RAW | ~0xFFF), 0);
	EQUAL(info->fabric_attr->api_version, FI_VERSION(1, 18));
	EQUAL(info->fabric_attr->prov_version, FI_VERSION(207, 0));
	EQUAL(info->ep_attr->protocol, strcmp(provider, "tcp") ? FI_PROTO_SHM : FI_PROTO_XNET);
	/* More would send Open MPI and OpenSHMEM down paths that they did not ask for. */
	EQUAL(info->domain_attr->max_ep_tx_ctx, 1);
	EQUAL(info->domain_attr->max_ep_stx_ctx, 0);
	fi_freeinfo(info);
}

CASE(a_setting_chooses_the_format_of_address)
{
	struct fi_info *all, *hints = hints_for(FI_EP_RDM, FI_MSG);

	setenv("FI_ADDR_FORMAT", " fi_sockaddr_in ", 1);
	OK(fi_getinfo(CURRENT, NULL, NULL, 0, NULL, &all));
	for (struct fi_info *info = all; info; info = info->next)
		EQUAL(info->addr_format, FI_SOCKADDR_IN);
	fi_freeinfo(all);
	setenv("FI_ADDR_FORMAT", "FI_ADDR_EFA", 1);
	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, hints, &all), -FI_ENODATA);
	unsetenv("FI_ADDR_FORMAT");
	fi_freeinfo(hints);
}

CASE_ON("tcp", sockets_has_its_own_protocol_and_interfaces)
{
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_ep *ep;

	free(hints->fabric_attr->prov_name);
	hints->fabric_attr->prov_name = strdup("sockets");
	hints->ep_attr->protocol = FI_PROTO_SOCK_TCP;
	setenv("FI_SOCKETS_IFACE", "nowhere0", 1);
	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	OK(fi_getinfo(CURRENT, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
	fi_freeinfo(info);
	setenv("FI_SOCKETS_IFACE", "127.0.0.1", 1);
	info = offer_for(CURRENT, hints);
	unsetenv("FI_SOCKETS_IFACE");
	EQUAL(info->ep_attr->protocol, FI_PROTO_SOCK_TCP);
	EQUAL(info->addr_format, FI_SOCKADDR_IN);
	EQUAL(info->next, NULL);
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	CLOSE(ep);
	CLOSE(domain);
	CLOSE(fabric);
	fi_freeinfo(info);
}

CASE(an_application_may_free_and_replace_any_field)
{
	struct fi_info *list = offer_for(CURRENT, hints_for(FI_EP_RDM, FI_MSG));

	list->domain_attr->auth_key = (uint8_t *) strdup("secret");
	list->domain_attr->auth_key_size = 6;
	struct fi_info *copy = fi_dupinfo(list);
	EQUAL(copy->next, NULL);
	OK(strcmp(fi_tostr(list, FI_TYPE_INFO), fi_tostr(copy, FI_TYPE_INFO)));
	fi_freeinfo(list);

	OK(memcmp(copy->domain_attr->auth_key, "secret", 6));
	free(copy->fabric_attr->name);
	copy->fabric_attr->name = NULL;
	free(copy->tx_attr);
	copy->tx_attr = NULL;
	copy->next = fi_dupinfo(copy);
	EQUAL(copy->next->tx_attr, NULL);
	fi_freeinfo(copy);
}

int getinfo_1_0(uint32_t, const char *, const char *, uint64_t, const void *, struct fi_info **);
struct fi_info *dupinfo_1_0(const void *);
void freeinfo_1_0(void *);
__asm__(".symver getinfo_1_0, fi_getinfo@FABRIC_1.0");
__asm__(".symver dupinfo_1_0, fi_dupinfo@FABRIC_1.0");
__asm__(".symver freeinfo_1_0, fi_freeinfo@FABRIC_1.0");

/* Memory that ends where the structure did in 1.0, so that valgrind sees any access beyond. */
static void *cut(const void *whole, size_t size)
{
	return memcpy(malloc(size), whole, size);
}

CASE(the_first_symbol_version_reads_only_the_first_structures)
{
	struct fi_ep_attr endpoint = { .type = FI_EP_RDM };
	struct fi_domain_attr domain = { .threading = FI_THREAD_SAFE };
	struct fi_fabric_attr fabric = { .prov_name = strdup(provider) };
	struct fi_info whole = {
		.caps = FI_TAGGED,
		.ep_attr = cut(&endpoint, offsetof(struct fi_ep_attr, auth_key_size)),
		.domain_attr = cut(&domain, offsetof(struct fi_domain_attr, cntr_cnt)),
		.fabric_attr = cut(&fabric, offsetof(struct fi_fabric_attr, api_version)),
	}, *info;
	void *hints = cut(&whole, offsetof(struct fi_info, nic));

	OK(getinfo_1_0(FI_VERSION(1, 0), NULL, NULL, 0, hints, &info));
	HOLDS(info->caps & FI_TAGGED);
	fi_freeinfo(info);
	info = dupinfo_1_0(hints);
	EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
	freeinfo_1_0(info);
	freeinfo_1_0(hints);
}

int getinfo_1_9(uint32_t, const char *, const char *, uint64_t, const void *, struct fi_info **);
void freeinfo_1_9(void *);
__asm__(".symver getinfo_1_9, fi_getinfo@FABRIC_1.9");
__asm__(".symver freeinfo_1_9, fi_freeinfo@FABRIC_1.9");

CASE(a_program_built_for_2_6_has_no_xpu_fields)
{
	struct fi_ep_attr endpoint = { .type = FI_EP_RDM };
	struct fi_domain_attr attr = { 0 };
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cntr *counter;
	struct fid_cq *cq;

	free(hints->ep_attr), free(hints->domain_attr);
	hints->ep_attr = cut(&endpoint, offsetof(struct fi_ep_attr, xpu_ctx));
	hints->domain_attr = cut(&attr, offsetof(struct fi_domain_attr, max_xpu_ctx_cnt));
	void *queue = calloc(1, offsetof(struct fi_cq_attr, xpu_ctx));
	void *count = calloc(1, offsetof(struct fi_cntr_attr, xpu_ctx));
	HOLDS(fi_tostr(hints, FI_TYPE_INFO) && fi_tostr(hints->domain_attr, FI_TYPE_DOMAIN_ATTR));
	OK(getinfo_1_9(FI_VERSION(2, 6), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_cq_open(domain, queue, &cq, NULL));
	OK(fi_cntr_open(domain, count, &counter, NULL));
	CLOSE(counter);
	CLOSE(cq);
	CLOSE(domain);
	CLOSE(fabric);
	free(queue), free(count), freeinfo_1_9(info), freeinfo_1_9(hints);
}

CASE(xpu_is_not_offered)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | FI_XPU), *info;
	struct side *side = &pair.a;
	struct fid_xpu_ctx *context;
	struct fid_mr *region;
	char room[64];
	size_t len = sizeof room;

	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	hints->caps = FI_MSG;
	hints->domain_attr->max_xpu_ctx_cnt = 1;
	EQUAL(fi_getinfo(CURRENT, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	fi_freeinfo(hints);
	EQUAL(fi_xpu_ctx(side->domain, &(struct fi_xpu_attr){ 0 }, &context, NULL), -FI_ENOSYS);
	EQUAL(fi_ep_export_xpu(side->ep, 0, &(struct fid_xpu_ep){ 0 }), -FI_ENOSYS);
	EQUAL(fi_cq_export_xpu(side->cq, 0, &(struct fid_xpu_cq){ 0 }), -FI_ENOSYS);
	EQUAL(fi_cntr_export_xpu(side->transmitted, 0, &(struct fid_xpu_cntr){ 0 }), -FI_ENOSYS);
	EQUAL(fi_av_lookup2(side->av, side->peer, room, &len, FI_XPU, NULL), -FI_ENOSYS);
	OK(fi_mr_reg(side->domain, room, len, FI_SEND, 0, 0, 0, &region, NULL));
	EQUAL(fi_mr_get_xpu_desc(region, room, &len, 0, NULL), -FI_ENOSYS);
	CLOSE(region);
	close_pair(&pair);
}

CASE(an_offer_is_freed_whole_under_any_symbol_version)
{
	struct fi_info *info;

	OK(getinfo_1_0(FI_VERSION(1, 0), NULL, NULL, 0, NULL, &info));
	HOLDS(info->fabric_attr->prov_name);
	freeinfo_1_0(info);
}

CASE(an_open_domain_is_reported_and_selects_its_offers)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	struct fi_info *info = offer_for(CURRENT, hints_for(FI_EP_RDM, FI_MSG));

	EQUAL(info->fabric_attr->fabric, pair.fabric);
	EQUAL(info->domain_attr->domain, pair.a.domain);
	fi_freeinfo(info);

	struct fi_info *hints = fi_allocinfo();
	hints->domain_attr->domain = pair.b.domain;
	info = offer_for(CURRENT, hints);
	OK(strcmp(info->fabric_attr->prov_name, provider));
	EQUAL(info->domain_attr->domain, pair.b.domain);
	fi_freeinfo(info);
	close_pair(&pair);
}
