/* The entries of the three rings that libefa shares with the adapter. No installed header has them. */
#ifndef EFA_RINGS_H
#define EFA_RINGS_H

#include <stdint.h>

enum operation { SEND, READ, WRITE };

/* What a completion reports, and libefa hands on as `vendor_err`. */
enum status {
	DONE = 0,
	FLUSHED = 1,
	BAD_OPERATION = 3,
	BAD_PATH = 4,
	BAD_LOCAL_KEY = 5,
	TOO_LONG = 6,
	BAD_REMOTE_KEY = 7,
	NO_SUCH_PAIR = 9,
	NOT_READY = 10,
	RECEIVE_TOO_SHORT = 11,
	RECEIVER_FAILED = 12,
	FELL_SILENT = 13,
	NO_PATH_BACK = 14,
	NEVER_ANSWERED = 15,
	FEATURES_DIFFER = 18,
};

struct segment {
	uint32_t len, key;
	uint64_t address;
};

struct send_entry {
	uint16_t id;
	uint8_t operation : 4, has_immediate : 1, is_inline : 1, : 2;
	uint8_t : 8;
	uint16_t pair;
	uint16_t count; /* of segments, or of inline bytes */
	uint32_t immediate;
	uint16_t path;
	uint16_t : 16;
	uint32_t queue_key;
	uint32_t unused[3];
	union {
		struct segment segments[2];
		char bytes[32];
		struct {
			struct segment remote, local;
		};
	};
};

/* One segment of a receive. The first has the id. */
struct receive_entry {
	uint64_t address;
	uint16_t id, len;
	uint32_t key : 24, : 7, is_last : 1;
};

enum side { SEND_SIDE = 1, RECEIVE_SIDE = 2 };
enum { NO_PATH = 0xFFFF };

struct completion {
	uint16_t id;
	uint8_t status;
	/* `lap` is 1 on the first way round the ring, and then alternates. It makes the entry visible. */
	uint8_t lap : 1, side : 2, has_immediate : 1, operation : 3, is_unsolicited : 1;
	uint16_t pair;
	/* The rest is for receives. */
	uint16_t len, source_path, source_pair;
	uint32_t immediate;
	union {
		uint16_t len_high; /* of a write */
		uint8_t source_gid[16]; /* of a send with NO_PATH */
	};
};

_Static_assert(sizeof(struct send_entry) == 64 && sizeof(struct receive_entry) == 16 && sizeof(struct completion) == 32,
	       "libefa's sizes");

#endif
