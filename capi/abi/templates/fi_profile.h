#include <stdbool.h>
#include <stdlib.h>
#include <rdma/fi_domain.h>

struct fid_profile;
struct fi_profile_desc;
typedef int (*fi_profile_callback)(struct fid_profile *prof_fid,
		struct fi_profile_desc *event, void *param, size_t size, void *context);

@declarations@
static inline int
fi_profile_open(struct fid *fid, uint64_t flags, struct fid_profile **prof_fid, void *context)
{
	/* The provider answers with the address of its profile's ops field. */
	void *field = NULL;
	int status = fi_open_ops(fid, "fi_profile_ops", flags, &field, context);

	if (status == FI_SUCCESS)
		*prof_fid = (struct fid_profile *) ((char *) field - offsetof(struct fid_profile, ops));
	return status;
}

static inline ssize_t
fi_profile_read_u64(struct fid_profile *prof_fid, uint32_t var_id, uint64_t *data)
{
	size_t room = sizeof *data;
	ssize_t status = prof_fid->ops->read_var(prof_fid, var_id, data, &room);

	return status < 0 ? status : FI_SUCCESS;
}

static inline int fi_profile_close(struct fid_profile *prof_fid)
{
	return fi_close(&prof_fid->fid);
}
