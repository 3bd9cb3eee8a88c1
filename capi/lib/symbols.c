/* The exports that Rust cannot define: names with several versions, and variadic functions. */

#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <rdma/providers/fi_log.h>

/* A layout is the minor number of a symbol version, and gives the size of the caller's structures. */
int weft_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
		const struct fi_info *hints, struct fi_info **info, uint32_t layout);
struct fi_info *weft_dupinfo(const struct fi_info *info, uint32_t layout);
void weft_freeinfo(struct fi_info *info, uint32_t layout);
int weft_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context,
		uint32_t layout);
void weft_log(const struct fi_provider *provider, enum fi_log_level level,
		enum fi_log_subsys subsystem, const char *function, int line, const char *message);
int weft_param_define(const struct fi_provider *provider, const char *name,
		enum fi_param_type type, const char *help);

/* "@@" marks the version that new programs bind. */
#define VERSIONED(name, layout, mark) \
	__asm__(".symver " #name "_" #layout ", fi_" #name mark "FABRIC_1." #layout)

#define INFO_CALLS(layout, mark) \
	int getinfo_##layout(uint32_t version, const char *node, const char *service, \
			uint64_t flags, const struct fi_info *hints, struct fi_info **info) \
	{ \
		return weft_getinfo(version, node, service, flags, hints, info, layout); \
	} \
	struct fi_info *dupinfo_##layout(const struct fi_info *info) \
	{ \
		return weft_dupinfo(info, layout); \
	} \
	void freeinfo_##layout(struct fi_info *info) \
	{ \
		weft_freeinfo(info, layout); \
	} \
	VERSIONED(getinfo, layout, mark); \
	VERSIONED(dupinfo, layout, mark); \
	VERSIONED(freeinfo, layout, mark)

#define FABRIC_CALL(layout, mark) \
	int fabric_##layout(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) \
	{ \
		return weft_fabric(attr, fabric, context, layout); \
	} \
	VERSIONED(fabric, layout, mark)

INFO_CALLS(0, "@");
INFO_CALLS(1, "@");
INFO_CALLS(2, "@");
INFO_CALLS(3, "@");
INFO_CALLS(7, "@");
INFO_CALLS(8, "@");
INFO_CALLS(9, "@");
INFO_CALLS(10, "@@");
FABRIC_CALL(0, "@");
FABRIC_CALL(1, "@@");

/* NULL if there is no format, or no memory. */
static char *formatted(const char *format, va_list arguments)
{
	char *text;
	return format && vasprintf(&text, format, arguments) >= 0 ? text : NULL;
}

void fi_log(const struct fi_provider *provider, enum fi_log_level level,
		enum fi_log_subsys subsystem, const char *function, int line, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	char *message = formatted(format, arguments);
	va_end(arguments);

	weft_log(provider, level, subsystem, function, line, message);
	free(message);
}

int fi_param_define(const struct fi_provider *provider, const char *name,
		enum fi_param_type type, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	char *help = formatted(format, arguments);
	va_end(arguments);

	int status = weft_param_define(provider, name, type, help);
	free(help);
	return status;
}
