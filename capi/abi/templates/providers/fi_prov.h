#include <rdma/fabric.h>

/* A provider is a file lib<name>-fi.so that defines FI_EXT_INI. */
#define FI_LIB_EXTENSION "fi"
#define FI_LIB_SUFFIX "fi.so"
#define FI_EXT_INI \
	__attribute__((visibility("default"), EXTERNALLY_VISIBLE)) \
	struct fi_provider *fi_prov_ini(void)

@declarations@
/* Declares the setting FI_<PROVIDER>_<NAME>. */
int fi_param_define(const struct fi_provider *provider, const char *param_name,
		enum fi_param_type type, const char *help_string_fmt, ...);

/* Reads a declared setting; -FI_ENODATA, with the value untouched, if it is not set. */
int fi_param_get(struct fi_provider *provider, const char *param_name, void *value);

#define FI_PARAM_READER(reader, type) \
	static inline int reader(struct fi_provider *provider, const char *name, type *value) \
	{ \
		return fi_param_get(provider, name, value); \
	}
FI_PARAM_READER(fi_param_get_str, char *)
FI_PARAM_READER(fi_param_get_int, int)
FI_PARAM_READER(fi_param_get_bool, int)
FI_PARAM_READER(fi_param_get_size_t, size_t)
#undef FI_PARAM_READER
