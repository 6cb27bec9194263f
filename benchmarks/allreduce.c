/* A worker of the allreduce_c section, for gradwire or, with -DWITH_MPI, for MPI. Given "gw_alloc", it uses that memory.
 * It speaks the protocol of jobs.py, and does the work of gradwire.bench.Workload. */
#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { PATTERN_PERIOD = 251 };

static int rank, num_workers, uses_gw_alloc;

static void require(int holds, const char *problem) {
  if (!holds) {
    fprintf(stderr, "rank %d: %s\n", rank, problem);
    exit(1);
  }
}

static void *allocate_ordinary(size_t size) {
  void *values;
  require(posix_memalign(&values, 4096, size) == 0, "out of memory");
  return values;
}

#ifdef WITH_MPI
#include <mpi.h>

/* MPI ends the job on any error. */
static void join(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &num_workers);
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void allreduce(float *values, int64_t count) {
  MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void leave(void) { MPI_Finalize(); }

static void *allocate(size_t size) { return allocate_ordinary(size); }

static void release(void *values) { free(values); }

#else
#include <gradwire.h>

static gw_store store;

static void check(gw_status status) {
  if (status != GW_OK) require(0, gw_last_error());
}

static void join(void) {
  check(gw_store_create("dist_sync", NULL, &store));
  check(gw_rank(store, &rank));
  check(gw_num_workers(store, &num_workers));
}

static void barrier(void) { check(gw_barrier(store, NULL)); }

static void allreduce(float *values, int64_t count) {
  gw_tensor tensor = {sizeof tensor, values, &count, 1, GW_FLOAT32};
  gw_collective_args args = {.struct_size = sizeof args, .kind = GW_ALLREDUCE, .op = GW_SUM,
                             .inputs = &tensor, .num_inputs = 1, .outputs = &tensor, .num_outputs = 1};
  check(gw_collective(store, &args, NULL));
}

static void leave(void) { check(gw_store_close(store)); }

static void *allocate(size_t size) {
  void *values;
  if (!uses_gw_alloc) return allocate_ordinary(size);
  check(gw_alloc(store, size, &values));
  return values;
}

static void release(void *values) {
  if (uses_gw_alloc) {
    check(gw_free(values));
  } else {
    free(values);
  }
}
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void verify(const float *values, int64_t count, int calls) {
  /* Sums of a power of two of equal values are exact. */
  double tolerance = (num_workers & (num_workers - 1)) == 0 ? 0 : 1e-4;
  double growth = pow(num_workers, calls);
  for (int64_t i = 0; i < count; i++) {
    double expected = ((double)(i % PATTERN_PERIOD) + (num_workers + 1) / 2.0) * growth;
    require(fabs(values[i] - expected) <= tolerance * expected, "the sum is wrong");
  }
}

/* Returns the mean seconds of back-to-back calls. */
static double measure(float *values, int64_t count, int calls) {
  for (int64_t i = 0; i < count; i++) values[i] = (float)(i % PATTERN_PERIOD + rank + 1);
  barrier();
  double started = now();
  for (int call = 0; call < calls; call++) allreduce(values, count);
  double seconds = now() - started;
  barrier();
  verify(values, count, calls);
  return seconds / calls;
}

static int connect_to_driver(void) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char *path = getenv("BENCHMARK_SOCKET");
  require(path != NULL && strlen(path) < sizeof address.sun_path, "start this through python -m benchmarks");
  strcpy(address.sun_path, path);
  int driver = socket(AF_UNIX, SOCK_STREAM, 0);
  require(connect(driver, (struct sockaddr *)&address, sizeof address) == 0, "cannot reach the driver");
  return driver;
}

int main(int argc, char **argv) {
  uses_gw_alloc = argc > 1 && strcmp(argv[1], "gw_alloc") == 0;
  join();
  int driver = connect_to_driver();
  FILE *requests = fdopen(driver, "r");
  require(requests != NULL, "cannot read from the driver");

  void *values = NULL;
  size_t allocated = 0, size;
  int calls;
  while (fscanf(requests, " [%zu, %d]", &size, &calls) == 2) {
    if (size != allocated) {
      release(values);
      values = allocate(size);
      allocated = size;
    }
    dprintf(driver, "%.9e\n", measure(values, (int64_t)(size / sizeof(float)), calls));
  }
  release(values);
  leave();
  return 0;
}
