#include <stdbool.h>
#include <rdma/fi_endpoint.h>
#include <rdma/providers/fi_log.h>

@declarations@
static inline int
fi_export_fid(struct fid *fid, uint64_t flags, struct fid **expfid, void *context)
{
	struct fi_fid_export request = { expfid, flags, context };
	return fi_control(fid, FI_EXPORT_FID, &request);
}

static inline int fi_import_fid(struct fid *fid, struct fid *expfid, uint64_t flags)
{
	return fid->ops->bind(fid, expfid, flags);
}

/* Lends fid to the named service, until the application closes fid. */
static inline int
fi_import(uint32_t version, const char *name, void *attr, size_t attr_len, uint64_t flags,
		struct fid *fid, void *context)
{
	struct fid *service = NULL;
	int status = fi_open(version, name, attr, attr_len, flags, &service, context);

	if (status == FI_SUCCESS) {
		status = fi_import_fid(service, fid, flags);
		fi_close(service);
	}
	return status;
}

static inline int fi_import_log(uint32_t version, uint64_t flags, struct fid_logging *log_fid)
{
	log_fid->ops->size = sizeof *log_fid->ops;
	log_fid->fid.fclass = FI_CLASS_LOG;
	return fi_import(version, "logging", NULL, 0, flags, &log_fid->fid, log_fid);
}
