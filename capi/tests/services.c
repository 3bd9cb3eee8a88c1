/* What the library does apart from providers: logging, settings, text and the memory monitor. */

#include "harness.h"

static struct fi_provider vendor = { .name = "vendor" };
static char last_line[512];

static int wanted(const struct fi_provider *, enum fi_log_level level, enum fi_log_subsys, uint64_t)
{
	return level == FI_LOG_WARN;
}

static void keep(const struct fi_provider *source, enum fi_log_level, enum fi_log_subsys,
		const char *, int, const char *message)
{
	snprintf(last_line, sizeof last_line, "%s: %s", source->name, message);
}

static struct fi_ops_log logger_ops = { .enabled = wanted, .log = keep };
static struct fid_logging logger = { .ops = &logger_ops };

/* As Mercury does. It also keeps the warnings that other cases provoke off the terminal. */
__attribute__((constructor)) static void import_logger_before_main(void)
{
	OK(fi_import_log(CURRENT, 0, &logger));
}

CASE_ON("shm", an_imported_logger_gets_lines_until_it_is_closed)
{
	uint64_t due = 0;

	FI_WARN(&vendor, FI_LOG_CQ, "%d %s\n", 7, "dwarfs");
	FI_INFO(&vendor, FI_LOG_CQ, "unwanted\n");
	OK(strcmp(last_line, "vendor: 7 dwarfs\n"));
	EQUAL(fi_log_ready(&vendor, FI_LOG_WARN, FI_LOG_CQ, &due), 1);
	EQUAL(fi_log_ready(&vendor, FI_LOG_WARN, FI_LOG_CQ, &due), 0);

	EQUAL(fi_fabric2(NULL, NULL, 0, NULL), -FI_EINVAL);
	OK(strcmp(last_line, "core: fi_fabric2: info is NULL (FI_EINVAL)\n"));

	CLOSE(&logger);
	*last_line = 0;
	FI_WARN(&vendor, FI_LOG_CQ, "this line belongs on standard error\n");
	EQUAL(*last_line, 0);
	OK(fi_import_log(CURRENT, 0, &logger));
}

CASE_ON("shm", a_refused_close_names_the_users)
{
	struct pair pair = open_pair((struct wishes){ 0 });
	char wanted[100];

	EQUAL(fi_close(&pair.a.cq->fid), -FI_EBUSY);
	snprintf(wanted, sizeof wanted, "still used by: endpoint %p (FI_EBUSY)", (void *) pair.a.ep);
	HOLDS(strstr(last_line, wanted));
	close_pair(&pair);
}

CASE_ON("shm", a_providers_settings_are_typed_and_listed)
{
	struct fi_param *list;
	size_t size = 1;
	int yes = 0, count, found = 0;
	char *text;

	EQUAL(fi_param_get_size_t(&vendor, "depth", &size), -FI_ENOENT);
	OK(fi_param_define(&vendor, "depth", FI_PARAM_SIZE_T, "At most %d.", 99));
	OK(fi_param_define(&vendor, "fast", FI_PARAM_BOOL, "Whether to hurry."));
	OK(fi_param_define(&vendor, "port", FI_PARAM_STRING, "Which port."));
	EQUAL(fi_param_get_size_t(&vendor, "depth", &size), -FI_ENODATA);
	EQUAL(size, 1);

	setenv("FI_VENDOR_DEPTH", " 42\r\n", 1);
	setenv("FI_VENDOR_FAST", "Yes", 1);
	setenv("FI_VENDOR_PORT", "left", 1);
	OK(fi_param_get_size_t(&vendor, "depth", &size));
	OK(fi_param_get_bool(&vendor, "fast", &yes));
	OK(fi_param_get_str(&vendor, "port", &text));
	HOLDS(size == 42 && yes == 1 && !strcmp(text, "left"));
	setenv("FI_VENDOR_FAST", "perhaps", 1);
	EQUAL(fi_param_get_bool(&vendor, "fast", &yes), -FI_EINVAL);
	HOLDS(strstr(last_line, "FI_VENDOR_FAST"));

	OK(fi_getparams(&list, &count));
	for (struct fi_param *entry = list; entry < list + count; entry++)
		found += !strcmp(entry->name, "FI_VENDOR_DEPTH") &&
			 entry->type == FI_PARAM_SIZE_T &&
			 !strcmp(entry->help_string, "At most 99.") && !strcmp(entry->value, "42");
	EQUAL(found, 1);
	fi_freeparams(list);
}

CASE_ON("shm", values_are_printed_by_name)
{
	static const uint64_t zeros[64];
	char cut[7];

	OK(strcmp(fi_tostr(&(uint64_t){ FI_MSG | FI_RMA }, FI_TYPE_CAPS), "FI_MSG, FI_RMA"));
	OK(strcmp(fi_tostr(&(uint32_t){ FI_SHUTDOWN }, FI_TYPE_EQ_EVENT), "FI_SHUTDOWN"));
	OK(strcmp(fi_tostr(&(int){ 77 }, FI_TYPE_EP_TYPE), "Unknown"));
	OK(strcmp(fi_tostr_r(cut, sizeof cut, &(int){ FI_THREAD_SAFE }, FI_TYPE_THREADING),
			"FI_THR"));
	EQUAL(fi_tostr(NULL, FI_TYPE_INFO), NULL);
	for (int type = FI_TYPE_INFO; type <= FI_TYPE_WAIT_OBJ; type++)
		HOLDS(strcmp(fi_tostr(zeros, type), "Unknown type"));

	OK(strcmp(fi_strerror(FI_ENOMEM), strerror(ENOMEM)));
	HOLDS(strstr(fi_strerror(FI_ETRUNC), "truncated"));
	HOLDS(fi_strerror(FI_ERRNO_MAX));
}

static int monitors_running;

static int start(struct fid_mem_monitor *)
{
	monitors_running++;
	return 0;
}

static void stop(struct fid_mem_monitor *)
{
	monitors_running--;
}

CASE_ON("shm", a_memory_monitor_is_lent_as_open_mpi_lends_it)
{
	struct fi_ops_mem_monitor calls = { sizeof calls, .start = start, .stop = stop };
	struct fid_mem_monitor monitor = { .fid.fclass = FI_CLASS_MEM_MONITOR,
		.export_ops = &calls };
	struct fid_mem_monitor second = monitor;
	struct fid *cache;

	EQUAL(fi_open(CURRENT, "no such thing", NULL, 0, 0, &cache, NULL), -FI_ENOSYS);
	OK(fi_open(FI_VERSION(1, 13), "mr_cache", NULL, 0, 0, &cache, NULL));
	EQUAL(fi_import_fid(cache, &logger.fid, 0), -FI_EINVAL);
	OK(fi_import_fid(cache, &monitor.fid, 0));
	EQUAL(fi_import_fid(cache, &second.fid, 0), -FI_EBUSY);
	OK(fi_close(cache));
	EQUAL(monitors_running, 1);
	monitor.import_ops->notify(&monitor, &calls, sizeof calls);
	CLOSE(&monitor);
	EQUAL(monitors_running, 0);
}
