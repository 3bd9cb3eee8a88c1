#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <rdma/fi_errno.h>

#define FI_DEPRECATED_FUNC __attribute__((deprecated))
#define FI_DEPRECATED_FIELD __attribute__((deprecated))
#define FI_FORMAT_PRINTF(format_at, first_at) \
	__attribute__((__format__(__printf__, format_at, first_at)))
#ifdef __clang__
#define EXTERNALLY_VISIBLE
#else
#define EXTERNALLY_VISIBLE externally_visible
#endif

/* These also work in #if. */
#define FI_VERSION(major, minor) (((major) << 16) | (minor))
#define FI_MAJOR(version) ((version) >> 16)
#define FI_MINOR(version) ((version) & 0xFFFF)
#define FI_VERSION_GE(left, right) ((left) >= (right))
#define FI_VERSION_LT(left, right) ((left) < (right))

/* Whether a provider's table is long enough to have a slot, and has filled it. */
#define FI_CHECK_OP(table, type, slot) \
	((table) && (table)->size > offsetof(type, slot) && (table)->slot)

typedef struct fid *fid_t;
typedef uint64_t fi_addr_t;

#define FI_ADDR_UNSPEC UINT64_MAX
#define FI_ADDR_NOTAVAIL UINT64_MAX
#define FI_KEY_NOTAVAIL UINT64_MAX
#define FI_SHARED_CONTEXT SIZE_MAX
#define FI_AV_AUTH_KEY SIZE_MAX

/* Second names. */
#define FI_ATOMICS FI_ATOMIC
#define FI_TRANSMIT FI_SEND
#define FI_EVENT FI_COMPLETION

/* Names that only older programs use. */
#define FI_MR_UNSPEC 0
#define FI_ORDER_NONE 0ULL
#define FI_ORDER_STRICT 0x1FF
#define FI_VARIABLE_MSG 0ULL
#define FI_NOTIFY_FLAGS_ONLY 0ULL
#define FI_RESTRICTED_COMP 0ULL
#define FI_EP_SOCK_STREAM FI_EP_UNSPEC

struct fid_av;
struct fid_cntr;
struct fid_cq;
struct fid_mr;
struct fid_poll;
struct fid_stx;

@declarations@
uint32_t fi_version(void);

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		const struct fi_info *hints, struct fi_info **info);
struct fi_info *fi_dupinfo(const struct fi_info *info);
void fi_freeinfo(struct fi_info *info);

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
int fi_fabric2(struct fi_info *info, struct fid_fabric **fabric, uint64_t flags,
		void *context);
int fi_open(uint32_t version, const char *name, void *attr, size_t attr_len,
		uint64_t flags, struct fid **fid, void *context);

char *fi_tostr(const void *data, enum fi_type datatype);
char *fi_tostr_r(char *buf, size_t len, const void *data, enum fi_type datatype);

int fi_getparams(struct fi_param **params, int *count);
void fi_freeparams(struct fi_param *params);

static inline struct fi_info *fi_allocinfo(void)
{
	return fi_dupinfo(NULL);
}

static inline int fi_alias(struct fid *fid, struct fid **alias_fid, uint64_t flags)
{
	struct fi_alias request = { alias_fid, flags };
	return fi_control(fid, FI_ALIAS, &request);
}

static inline int fi_get_val(struct fid *fid, int name, void *val)
{
	struct fi_fid_var request = { name, val };
	return fi_control(fid, FI_GET_VAL, &request);
}

static inline int fi_set_val(struct fid *fid, int name, void *val)
{
	struct fi_fid_var request = { name, val };
	return fi_control(fid, FI_SET_VAL, &request);
}

static inline uint32_t fi_tc_dscp_set(uint8_t dscp)
{
	return FI_TC_DSCP + dscp;
}

static inline uint8_t fi_tc_dscp_get(uint32_t tclass)
{
	return (uint8_t) ((tclass & FI_TC_DSCP) ? tclass : 0);
}
