// Stands between Shardwright and NCCL or the driver, for nccl.py: it tells of their calls, and makes a fault in this
// process. It is linked against the real library, which serves every call that is not here.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))

static int has_fault(const char* name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }

#ifdef DRIVER

typedef struct { unsigned blocks[3], threads[3], shared_bytes; } Config;
int cuFuncGetParamInfo(void* kernel, size_t index, size_t* offset, size_t* bytes);

// Tells how many blocks stay to the end. A kernel that lends multiprocessors has that as its last parameter.
int cuLaunchKernelEx(const Config* config, void* kernel, void** args, void** extra) {
  // Only the kernels with a block for each multiprocessor take so much shared memory.
  if (config->shared_bytes > 200 << 10) {
    size_t count = 0, offset, bytes, last = 0;
    for (; REAL(cuFuncGetParamInfo)(kernel, count, &offset, &bytes) == 0; count++) last = bytes;
    fprintf(stderr, "interposed: %u blocks\n", last == 4 ? *(unsigned*)args[count - 1] : config->blocks[0]);
  }
  return REAL(cuLaunchKernelEx)(config, kernel, args, extra);
}

int cuDriverGetVersion(int* version) {
  if (!has_fault("driver")) return REAL(cuDriverGetVersion)(version);
  *version = 12080;
  return 0;
}

#else

typedef struct { char bytes[128]; } Id;

static atomic_int inside, sums;

// The others get two seconds to wait for this rank. It then cuts its own connection to rank 0, or else all its others,
// which are NCCL's; and stays where it is.
static void stop(int cuts_control) {
  sleep(2);
  const int control = atoi(getenv("MASTER_PORT"));
  for (int file = 3; file < 4096; file++) {
    struct sockaddr_in near, far;
    socklen_t size = sizeof near;
    if (getsockname(file, (void*)&near, &size) || near.sin_family != AF_INET || getpeername(file, (void*)&far, &size)) continue;
    if ((ntohs(far.sin_port) == control) == cuts_control) shutdown(file, SHUT_RDWR);
  }
  for (;;) pause();
}

int ncclCommInitRankConfig(void** comm, int size, Id id, int rank, void* config) {
  if (has_fault("init")) stop(1);
  inside++;
  int status = REAL(ncclCommInitRankConfig)(comm, size, id, rank, config);
  inside--;
  fprintf(stderr, "interposed: init returned %d\n", status);
  return status;
}

int ncclAllReduce(const void* x, void* out, size_t count, int type, int op, void* comm, void* stream) {
  if (has_fault("call")) stop(1);
  if (has_fault("network") && ++sums == 40) stop(0);
  inside++;
  int status = REAL(ncclAllReduce)(x, out, count, type, op, comm, stream);
  inside--;
  return status;
}

int ncclCommGetAsyncError(void* comm, int* state) {
  inside++;
  int status = REAL(ncclCommGetAsyncError)(comm, state);
  inside--;
  return status;
}

int ncclCommAbort(void* comm) {
  int state = -1;
  REAL(ncclCommGetAsyncError)(comm, &state);
  fprintf(stderr, "interposed: abort with %d inside, state %d\n", (int)inside, state);
  int status = REAL(ncclCommAbort)(comm);
  fprintf(stderr, "interposed: aborted\n");
  return status;
}

#endif
