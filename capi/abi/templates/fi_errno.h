#include <errno.h>

#define FI_SUCCESS 0
#define FI_EWOULDBLOCK EWOULDBLOCK

@declarations@
const char *fi_strerror(int errnum);
