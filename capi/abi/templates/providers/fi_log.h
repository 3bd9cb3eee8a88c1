#include <rdma/providers/fi_prov.h>

@declarations@
int fi_log_enabled(const struct fi_provider *prov, enum fi_log_level level,
		enum fi_log_subsys subsys);
int fi_log_ready(const struct fi_provider *prov, enum fi_log_level level,
		enum fi_log_subsys subsys, uint64_t *showtime);
void fi_log(const struct fi_provider *prov, enum fi_log_level level,
		enum fi_log_subsys subsys, const char *func, int line, const char *fmt, ...)
		FI_FORMAT_PRINTF(6, 7);

/* Logs if the condition holds, and leaves errno alone. */
#define FI_LOG_IF(condition, prov, level, subsys, ...) \
	do { \
		int fi_log_errno = errno; \
		if (condition) \
			fi_log(prov, level, subsys, __func__, __LINE__, __VA_ARGS__); \
		errno = fi_log_errno; \
	} while (0)

#define FI_LOG(prov, level, subsys, ...) \
	FI_LOG_IF(fi_log_enabled(prov, level, subsys), prov, level, subsys, __VA_ARGS__)

/* At most once in each FI_LOG_INTERVAL. */
#define FI_LOG_SPARSE(prov, level, subsys, ...) \
	do { \
		static uint64_t fi_log_due; \
		FI_LOG_IF(fi_log_ready(prov, level, subsys, &fi_log_due), prov, level, subsys, \
			__VA_ARGS__); \
	} while (0)

#define FI_WARN_ONCE(prov, subsys, ...) \
	do { \
		static int fi_log_done; \
		FI_LOG_IF(!fi_log_done && (fi_log_done = fi_log_enabled(prov, FI_LOG_WARN, subsys)), \
			prov, FI_LOG_WARN, subsys, __VA_ARGS__); \
	} while (0)

#define FI_WARN(prov, subsys, ...) FI_LOG(prov, FI_LOG_WARN, subsys, __VA_ARGS__)
#define FI_WARN_SPARSE(prov, subsys, ...) FI_LOG_SPARSE(prov, FI_LOG_WARN, subsys, __VA_ARGS__)
#define FI_TRACE(prov, subsys, ...) FI_LOG(prov, FI_LOG_TRACE, subsys, __VA_ARGS__)
#define FI_INFO(prov, subsys, ...) FI_LOG(prov, FI_LOG_INFO, subsys, __VA_ARGS__)

#if defined(ENABLE_DEBUG) && ENABLE_DEBUG
#define FI_DBG(prov, subsys, ...) FI_LOG(prov, FI_LOG_DEBUG, subsys, __VA_ARGS__)
#define FI_DBG_TRACE(prov, subsys, ...) FI_TRACE(prov, subsys, __VA_ARGS__)
#else
#define FI_DBG(prov, subsys, ...) do {} while (0)
#define FI_DBG_TRACE(prov, subsys, ...) do {} while (0)
#endif
