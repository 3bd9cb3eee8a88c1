/* Buffers in host memory and in the stand-in GPU's, their contents, and a watch on calls of CUDA. */

#pragma once

#include <stdbool.h>
#include <stddef.h>

enum place { HOST, GPU };

struct buffer {
	char *base;
	size_t len;
	enum place place;
};

void open_gpu(int device);

/* Holds the pattern of this seed. Each byte of a pattern depends on its offset. */
struct buffer allocate(enum place place, size_t len, unsigned seed);
void release(struct buffer buffer);
/* The caller closes the descriptor. */
int export_dmabuf(struct buffer buffer);

void store(struct buffer buffer, size_t at, const void *bytes, size_t len);
void load(struct buffer buffer, size_t at, void *bytes, size_t len);

/* Fails unless `len` bytes at `at` are those that the pattern of `seed` has at `from`. */
void check_pattern(struct buffer buffer, size_t at, size_t len, unsigned seed, size_t from);

/* While calls are forbidden, one from any thread fails the case. */
void forbid_cuda(void);
void permit_cuda(void);
