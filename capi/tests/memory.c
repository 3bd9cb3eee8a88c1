/* Regions, every form of RMA and atomic call, deferred work, and collectives. */

#include <complex.h>
#include <float.h>

#include "harness.h"

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_mr *expose(struct side *side, void *memory, size_t len, uint64_t key)
{
	struct fid_mr *mr;

	OK(fi_mr_reg(side->domain, memory, len, REMOTE, 0, key, 0, &mr, NULL));
	EQUAL(fi_mr_key(mr), key);
	return mr;
}

CASE(each_rma_call_reaches_its_offset)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_RMA });
	struct fid_ep *ep = pair.a.ep;
	fi_addr_t to = pair.a.peer;
	char target[13] = "............", back[13] = { 0 };
	uint64_t key = (uintptr_t) target;
	struct fid_mr *mr = expose(&pair.b, target, 12, key);
	struct iovec cd[] = { { "c", 1 }, { "d", 1 } }, ef = { "ef", 2 };
	struct iovec middle[] = { { back + 4, 1 }, { back + 5, 3 } }, end = { back + 8, 4 };

	POST(&pair, fi_write(ep, "ab", 2, NULL, to, 0, key, NULL));
	POST(&pair, fi_writev(ep, cd, NULL, 2, to, 2, key, NULL));
	POST(&pair, fi_writemsg(ep,
				    &(struct fi_msg_rma){ &ef, NULL, 1, to,
						    &(struct fi_rma_iov){ 4, 2, key }, 1, NULL, 0 },
				    0));
	POST(&pair, fi_inject_write(ep, "gh", 2, to, 6, key));
	POST(&pair, fi_writedata(ep, "ij", 2, NULL, 21, to, 8, key, NULL));
	POST(&pair, fi_inject_writedata(ep, "kl", 2, 22, to, 10, key));
	EQUAL(completion(&pair, &pair.b).data, 21);
	EQUAL(completion(&pair, &pair.b).data, 22);
	UNTIL(&pair, !strcmp(target, "abcdefghijkl"));

	POST(&pair, fi_read(ep, back, 4, NULL, to, 0, key, NULL));
	POST(&pair, fi_readv(ep, middle, NULL, 2, to, 4, key, NULL));
	POST(&pair, fi_readmsg(ep,
				    &(struct fi_msg_rma){ &end, NULL, 1, to,
						    &(struct fi_rma_iov){ 8, 4, key }, 1, NULL, 0 },
				    0));
	UNTIL(&pair, fi_cntr_read(pair.a.transmitted) == 9);
	OK(strcmp(back, target));
	CLOSE(mr);
	close_pair(&pair);
}

CASE(the_whole_address_space_is_reached_through_a_raw_key)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_RMA });
	struct fid_mr *mr = expose(&pair.b, NULL, SIZE_MAX, 0);
	uint64_t base = 1, key = 1, there = 77, here = 0;
	uint8_t raw[8];
	size_t size = 0;

	EQUAL(fi_mr_raw_attr(mr, &base, NULL, &size, 0), -FI_ETOOSMALL);
	EQUAL(size, sizeof raw);
	OK(fi_mr_raw_attr(mr, &base, raw, &size, 0));
	OK(fi_mr_map_raw(pair.a.domain, base, raw, size, &key, 0));
	POST(&pair, fi_read(pair.a.ep, &here, 8, NULL, pair.a.peer, base + (uintptr_t) &there, key,
				    &here));
	EQUAL(completion(&pair, &pair.a).op_context, &here);
	EQUAL(here, 77);
	OK(fi_mr_unmap_key(pair.a.domain, key));

	CLOSE(mr);
	POST(&pair, fi_read(pair.a.ep, &here, 8, NULL, pair.a.peer, (uintptr_t) &there, key, &key));
	EQUAL(failure(&pair, &pair.a).op_context, &key);
	close_pair(&pair);
}

static void fetch(struct pair *pair, enum fi_datatype type, enum fi_op op, const void *operand,
		void *old, uint64_t key)
{
	POST(pair, fi_fetch_atomic(pair->a.ep, operand, 1, NULL, old, NULL, pair->a.peer, 0, key,
				   type, op, NULL));
	completion(pair, &pair->a);
}

/* x87's values take ten of their bytes. The rest is sent along, and Valgrind wants it set. */
static void clear_padding(void *values, size_t count)
{
	for (size_t i = 0; LDBL_MANT_DIG == 64 && i < count; i++)
		memset((char *) values + i * sizeof(long double) + 10, 0, sizeof(long double) - 10);
}

CASE(long_double_is_the_compilers)
{
	/* Valgrind computes in double precision. The operands take every bit that there is. */
	volatile long double one = 1, third = one / 3, seventh = one / 7;
	if (one + LDBL_EPSILON == one) {
		third = 0.75;
		seventh = 0.125;
		printf("rounding skipped, for lack of precision; the rest ");
	}
	struct pair pair = open_pair((struct wishes){ .caps = FI_ATOMIC });
	long double real = third, step = seventh, old;
	long double complex both = CMPLXL(third, -seventh), factor = CMPLXL(2, 4), old_both;
	clear_padding(&real, 1);
	clear_padding(&step, 1);
	clear_padding(&both, 2);
	clear_padding(&factor, 2);
	struct fid_mr *mrs[] = { expose(&pair.b, &real, sizeof real, 1),
		expose(&pair.b, &both, sizeof both, 2) };

	fetch(&pair, FI_LONG_DOUBLE, FI_SUM, &step, &old, 1);
	HOLDS(old == third && real == third + seventh);
	fetch(&pair, FI_LONG_DOUBLE, FI_PROD, &step, &old, 1);
	HOLDS(real == old * seventh);
	fetch(&pair, FI_LONG_DOUBLE, FI_MAX, &step, &old, 1);
	HOLDS(real == seventh);
	/* The four products are exact, so it does not matter whether the compiler fuses them. */
	fetch(&pair, FI_LONG_DOUBLE_COMPLEX, FI_PROD, &factor, &old_both, 2);
	HOLDS(old_both == CMPLXL(third, -seventh) && both == old_both * factor);
	CLOSE(mrs[0]);
	CLOSE(mrs[1]);
	close_pair(&pair);
}

CASE(each_atomic_call_counts_in_elements)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_ATOMIC });
	struct fid_ep *ep = pair.a.ep;
	fi_addr_t to = pair.a.peer;
	uint32_t target[3] = { 0 }, step[] = { 1, 10 }, old[2], expected[2];
	struct fid_mr *mr = expose(&pair.b, target, sizeof target, 1);
	struct fi_ioc steps[] = { { step, 1 }, { step + 1, 1 } }, olds = { old, 2 },
		      tests = { expected, 2 };
	struct fi_msg_atomic msg = { steps, NULL, 2, to, &(struct fi_rma_ioc){ 4, 2, 1 }, 1,
		FI_UINT32, FI_SUM, NULL, 0 };
	struct fi_atomic_attr attr;
	size_t count;

	for (uint32_t form = 0; form < 11; form++) {
		/* The comparisons start from the values that the sums end with. */
		if (form > 7)
			memcpy(target + 1, memcpy(expected, (uint32_t[]){ 7, 70 }, 8), 8);
		msg.op = form > 7 ? FI_CSWAP : FI_SUM;
		switch (form) {
		case 0:
			POST(&pair, fi_atomic(ep, step, 2, NULL, to, 4, 1, FI_UINT32, FI_SUM,
						    NULL));
			break;
		case 1:
			POST(&pair, fi_atomicv(ep, steps, NULL, 2, to, 4, 1, FI_UINT32, FI_SUM,
						    NULL));
			break;
		case 2:
			POST(&pair, fi_atomicmsg(ep, &msg, 0));
			break;
		case 3:
			POST(&pair, fi_inject_atomic(ep, step, 2, to, 4, 1, FI_UINT32, FI_SUM));
			break;
		case 4:
			POST(&pair, fi_fetch_atomic(ep, step, 2, NULL, old, NULL, to, 4, 1,
						    FI_UINT32, FI_SUM, NULL));
			break;
		case 5:
			POST(&pair, fi_fetch_atomicv(ep, steps, NULL, 2, &olds, NULL, 1, to, 4, 1,
						    FI_UINT32, FI_SUM, NULL));
			break;
		case 6:
			POST(&pair, fi_fetch_atomicmsg(ep, &msg, &olds, NULL, 1, 0));
			break;
		case 7:
			POST(&pair, fi_fetch_atomic(ep, NULL, 2, NULL, old, NULL, to, 4, 1,
						    FI_UINT32, FI_ATOMIC_READ, NULL));
			break;
		case 8:
			POST(&pair, fi_compare_atomic(ep, step, 2, NULL, expected, NULL, old, NULL,
						    to, 4, 1, FI_UINT32, FI_CSWAP, NULL));
			break;
		case 9:
			POST(&pair, fi_compare_atomicv(ep, steps, NULL, 2, &tests, NULL, 1, &olds,
						    NULL, 1, to, 4, 1, FI_UINT32, FI_CSWAP, NULL));
			break;
		case 10:
			POST(&pair, fi_compare_atomicmsg(
						    ep, &msg, &tests, NULL, 1, &olds, NULL, 1, 0));
			break;
		}
		uint32_t before = form < 7 ? form : 7, after = form < 7    ? form + 1
							       : form == 7 ? 7
									   : 1;
		UNTIL(&pair, fi_cntr_read(pair.a.transmitted) == form + 1 &&
						target[2] == 10 * after);
		HOLDS(target[0] == 0 && target[1] == after);
		HOLDS(form < 4 || (old[0] == before && old[1] == 10 * before));
	}

	OK(fi_compare_atomicvalid(ep, FI_INT32, FI_MSWAP, &count));
	OK(fi_query_atomic(pair.a.domain, FI_INT32, FI_MSWAP, &attr, FI_COMPARE_ATOMIC));
	HOLDS(count > 0 && attr.count == count && attr.size == 4);
	EQUAL(fi_atomicvalid(ep, FI_DOUBLE, FI_BXOR, &count), -FI_EOPNOTSUPP);
	CLOSE(mr);
	close_pair(&pair);
}

CASE(deferred_work_waits_for_its_counter)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_MSG | FI_RMA | FI_TRIGGER });
	struct fid *domain = &pair.a.domain->fid;
	struct fid_cntr *gate, *done;
	char target[2] = "-", room[2] = "-";
	struct fid_mr *mr = expose(&pair.b, target, 1, 1);
	struct iovec x = { "x", 1 };

	OK(fi_cntr_open(pair.a.domain, &(struct fi_cntr_attr){ 0 }, &gate, NULL));
	OK(fi_cntr_open(pair.a.domain, &(struct fi_cntr_attr){ 0 }, &done, NULL));
	struct fi_triggered_context when = { FI_TRIGGER_THRESHOLD, { .threshold = { gate, 1 } } };
	struct fi_op_rma write = { pair.a.ep,
		{ &x, NULL, 1, pair.a.peer, &(struct fi_rma_iov){ 0, 1, 1 }, 1, NULL, 0 }, 0 };
	struct fi_op_cntr bump = { done, 100 };
	struct fi_deferred_work work[] = {
		{ .threshold = 2, gate, done, FI_OP_WRITE, { .rma = &write } },
		{ .threshold = 2, gate, NULL, FI_OP_CNTR_ADD, { .cntr = &bump } },
		{ .threshold = 3, gate, NULL, FI_OP_CNTR_ADD, { .cntr = &bump } },
	};
	OK(fi_recv(pair.b.ep, room, 1, NULL, FI_ADDR_UNSPEC, room));
	OK(fi_sendmsg(pair.a.ep, &(struct fi_msg){ &x, NULL, 1, pair.a.peer, &when, 0 },
			FI_TRIGGER));
	for (size_t i = 0; i < COUNT(work); i++)
		OK(fi_control(domain, FI_QUEUE_WORK, &work[i]));
	OK(fi_control(domain, FI_CANCEL_WORK, &work[1]));
	drive(&pair);
	EQUAL(*room, '-');

	OK(fi_cntr_add(gate, 1));
	EQUAL(completion(&pair, &pair.a).op_context, &when);
	completion(&pair, &pair.b);
	HOLDS(*room == 'x' && *target == '-');
	OK(fi_cntr_add(gate, 1));
	UNTIL(&pair, fi_cntr_read(done) > 0 && *target == 'x');
	OK(fi_control(domain, FI_FLUSH_WORK, NULL));
	OK(fi_cntr_add(gate, 1));
	EQUAL(fi_cntr_read(done), 1);
	CLOSE(gate);
	CLOSE(done);
	CLOSE(mr);
	close_pair(&pair);
}

CASE(a_set_of_addresses_becomes_a_group)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_MSG | FI_COLLECTIVE });
	struct side *sides[] = { &pair.a, &pair.b };
	struct fid_mc *groups[2];
	int32_t parts[2][2] = { { 1, 2 }, { 10, 20 } }, sums[2][2], all[2][4];

	for (int i = 0; i < 2; i++) {
		struct fi_av_set_attr first = { .start_addr = 0, .end_addr = 0, .stride = 1 };
		struct fid_av_set *set, *everyone;
		fi_addr_t address;

		OK(fi_av_set(sides[i]->av, &first, &set, NULL));
		OK(fi_av_set(sides[i]->av, &(struct fi_av_set_attr){ .flags = FI_UNIVERSE },
				&everyone, NULL));
		EQUAL(fi_av_set_insert(set, 0), -FI_EINVAL);
		OK(fi_av_set_diff(everyone, set));
		EQUAL(fi_av_set_remove(everyone, 0), -FI_EINVAL);
		OK(fi_av_set_union(set, everyone));
		OK(fi_av_set_addr(set, &address));
		OK(fi_join_collective(sides[i]->ep, address, set, 0, &groups[i], &groups[i]));
		CLOSE(set);
		CLOSE(everyone);
	}
	for (int i = 0; i < 2; i++) {
		struct fi_eq_entry entry;
		uint32_t event;

		UNTIL(&pair, fi_eq_read(sides[i]->eq, &event, &entry, sizeof entry, 0) ==
						sizeof entry);
		HOLDS(event == FI_JOIN_COMPLETE && entry.fid == &groups[i]->fid &&
				entry.context == &groups[i]);
	}
	for (int i = 0; i < 2; i++) {
		fi_addr_t group = fi_mc_addr(groups[i]);
		POST(&pair, fi_allreduce(sides[i]->ep, parts[i], 2, NULL, sums[i], NULL, group,
					    FI_INT32, FI_SUM, 0, NULL));
		POST(&pair, fi_allgather(sides[i]->ep, parts[i], 2, NULL, all[i], NULL, group,
					    FI_INT32, 0, NULL));
		POST(&pair, fi_barrier(sides[i]->ep, group, NULL));
	}
	for (int i = 0; i < 6; i++)
		HOLDS(completion(&pair, sides[i % 2]).flags & FI_COLLECTIVE);
	for (int i = 0; i < 2; i++) {
		HOLDS(sums[i][0] == 11 && sums[i][1] == 22);
		OK(memcmp(all[i], parts, sizeof parts));
		CLOSE(groups[i]);
	}
	close_pair(&pair);
}

CASE(a_sub_region_lies_in_its_base_and_keeps_it_open)
{
	struct pair pair = open_pair((struct wishes){ .caps = FI_RMA });
	static char memory[64];
	struct iovec part = { memory + 16, 17 };
	struct fi_mr_attr attr = { .mr_iov = &part, .iov_count = 1, .access = FI_REMOTE_READ };
	struct fid_mr *base, *region;

	OK(fi_mr_reg(pair.a.domain, memory, 32, FI_REMOTE_WRITE, 0, 1, 0, &base, NULL));
	attr.base_mr = base;
	EQUAL(fi_mr_regattr(pair.a.domain, &attr, 0, &region), -FI_EINVAL);
	part.iov_len = 16;
	OK(fi_mr_regattr(pair.a.domain, &attr, 0, &region));
	EQUAL(fi_close(&base->fid), -FI_EBUSY);
	CLOSE(region);
	CLOSE(base);

	/* As in a program that never sets the field. */
	attr.base_mr = (struct fid_mr *) 8;
	OK(fi_mr_regattr(pair.a.domain, &attr, 0, &region));
	CLOSE(region);
	close_pair(&pair);
}
