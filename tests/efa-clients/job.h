/* A job of two processes with a GPU each: its cases, its checks, and its side channel. */

#pragma once

#include <stdbool.h>
#include <stddef.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* 0 or 1. Both ranks run each case, in fresh processes. */
extern int rank;

void add_case(const char *name, void (*run)(void));

#define CASE(name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) \
	{ \
		add_case(#name, name); \
	} \
	static void name(void)

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void check_equal(long long got, long long wanted, const char *text, const char *file, int line);

#define EQUAL(got, wanted) \
	check_equal((long long) (got), (long long) (wanted), #got, __FILE__, __LINE__)
#define OK(...) check_equal((__VA_ARGS__), 0, #__VA_ARGS__, __FILE__, __LINE__)
#define HOLDS(condition) check_equal(!!(condition), 1, #condition, __FILE__, __LINE__)

/* Gives the other rank `mine` and takes its counterpart, calling `idle`, if any, meanwhile. */
void swap(const void *mine, void *theirs, size_t len, void (*idle)(void));

/* Rank 0 stops rank 1 with all its threads, and lets it go on. */
void stop_other(void);
void continue_other(void);
