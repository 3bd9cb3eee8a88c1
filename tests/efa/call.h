/* What the shim and the device say to each other: one call and one answer for each connection. */
#ifndef EFA_CALL_H
#define EFA_CALL_H

#include <errno.h>
#include <rdma/ib_user_verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

static const struct sockaddr_un device_address = { AF_UNIX, "/dev/infiniband/.emulator" };

/* Beside the kernel's numbered commands. */
enum { CALL_OPEN = 0x1000, CALL_REG_DMABUF };

struct call {
	uint64_t context; /* the inode of the context's file; for CALL_OPEN, the adapter's number */
	uint64_t command;
	uint64_t core[32], driver[8];
};

/* Where to pin a new region. No socket carries an io_uring, so the answer brings the device's pidfd instead. */
struct pin {
	int ring;
	uint32_t slot;
};

struct answer {
	int error;
	struct pin pin;
	uint64_t core[48], driver[16];
};

/* Each queue has a stretch of its context's sparse file. Its doorbells come first, a page each. */
static inline uint64_t stretch_of(uint32_t handle)
{
	return (uint64_t)handle << 26;
}

/* A completion queue's doorbell, and the shim's copy of the last value that armed it. */
struct cq_doorbell {
	_Atomic uint32_t rung, armed;
};

#define CQ_ARM (1U << 31)

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

/* A descriptor goes along, unless it is -1. */
static inline bool send_with(int socket, const void *bytes, size_t len, int fd)
{
	union rights rights = { .room = { 0 } };
	struct iovec part = { (void *)bytes, len };
	struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };
	ssize_t sent;

	if (fd >= 0) {
		rights.header = (struct cmsghdr){ CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
		message.msg_control = &rights;
		message.msg_controllen = sizeof rights;
	}
	while ((sent = sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 && errno == EINTR)
		;
	return sent == (ssize_t)len;
}

static inline bool receive_with(int socket, void *bytes, size_t len, int *fd)
{
	union rights rights;
	struct iovec part = { bytes, len };
	struct msghdr message = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights
	};
	ssize_t received;

	/* The kernel looks for a message and then for the end, and both can come in between. */
	for (int ends = 0; (received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC)) <= 0;) {
		if (received < 0 ? errno != EINTR : ends++ > 0)
			break;
		message.msg_controllen = sizeof rights;
	}
	*fd = -1;
	if (received > 0 && CMSG_FIRSTHDR(&message))
		memcpy(fd, CMSG_DATA(&rights.header), sizeof *fd);
	return received == (ssize_t)len;
}

#endif
