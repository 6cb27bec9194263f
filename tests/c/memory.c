/* gw_alloc and gw_free: in calls, after the job, and across a fork. */
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>

#include "team.h"

enum { LENGTH = 1 << 20, BYTES = LENGTH * sizeof(float) };
static const int64_t length = LENGTH;

static void fill(float *values, float offset) {
  for (int i = 0; i < LENGTH; i++) values[i] = (float)(i % 1000) + offset;
}

static int holds(const float *values, float times, float offset) {
  for (int i = 0; i < LENGTH; i++) {
    if (values[i] != times * (float)(i % 1000) + offset) return 0;
  }
  return 1;
}

static float *filled(gw_store store, float offset) {
  void *memory;
  OK(gw_alloc(store, BYTES, &memory));
  CHECK((uintptr_t)memory % 4096 == 0 && holds(memory, 0, 0));
  fill(memory, offset);
  return memory;
}

static long shared_bytes(gw_store store) {
  char text[4096];
  OK(gw_stats(store, text, sizeof text, NULL));
  return atol(strstr(text, "\"shared_bytes\":") + strlen("\"shared_bytes\":"));
}

static void misuse(gw_store store) {
  void *memory = &memory;
  FAILS(gw_alloc(store, 8, NULL), GW_ERR_ARGUMENT, "out is NULL");
  FAILS(gw_alloc(0, 8, &memory), GW_ERR_ARGUMENT, "store");
  FAILS(gw_alloc(store, SIZE_MAX, &memory), GW_ERR_RESOURCE, "cannot allocate");
  CHECK(memory == NULL);
  OK(gw_free(NULL));
  OK(gw_alloc(store, 0, &memory));
  CHECK(memory != NULL);
  FAILS(gw_free((char *)memory + 1), GW_ERR_ARGUMENT, "not from gw_alloc");
  OK(gw_free(memory));
  FAILS(gw_free(memory), GW_ERR_ARGUMENT, "freed");
}

/* The child writes one block, and reads another only after its parent has freed that. */
static void across_a_fork(gw_store store) {
  const long before = shared_bytes(store);
  float *written = filled(store, 1), *freed = filled(store, 2);
  CHECK(shared_bytes(store) == before + 2 * BYTES);
  int go[2], status;
  CHECK(pipe(go) == 0);
  pid_t child = fork();
  if (child == 0) {
    char signal;
    int right = close(go[1]) == 0 && read(go[0], &signal, 1) == 1 && holds(written, 1, 1) && holds(freed, 1, 2);
    fill(written, 5);
    _exit(!(right && holds(written, 1, 5) && gw_free(written) == GW_ERR_FORK));
  }
  OK(gw_free(freed));
  float *later = filled(store, 3);
  CHECK(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
  CHECK(holds(written, 1, 1) && close(go[0]) == 0 && close(go[1]) == 0);
  OK(gw_free(written));
  OK(gw_free(later));
  CHECK(shared_bytes(store) == before);
}

static float *values[WORKERS];

static void in_a_job(team *job) {
  team_open(job, "dist_sync", GW_UNSET);
  misuse(job->workers[0]);
  across_a_fork(job->workers[0]);
  gw_key key = named("weight");
  gw_request requests[WORKERS];
  for (int rank = 0; rank < WORKERS; rank++) {
    OK(gw_free(values[rank])); /* from the last job */
    values[rank] = filled(job->workers[rank], (float)rank);
    gw_tensor tensor = floats(values[rank], &length);
    OK(gw_init(job->workers[rank], 1, &key, &tensor, NULL));
    OK(gw_pushpull(job->workers[rank], 1, &key, &tensor, NULL, 0, &requests[rank]));
  }
  for (int rank = 0; rank < WORKERS; rank++) OK(finish(requests[rank]));
  team_close(job);
  for (int rank = 0; rank < WORKERS; rank++) CHECK(holds(values[rank], 2, 1));
}

int main(void) {
  on_both_layouts(in_a_job);
  for (int rank = 0; rank < WORKERS; rank++) {
    CHECK(holds(values[rank], 2, 1));
    OK(gw_free(values[rank]));
  }

  gw_store alone;
  OK(gw_store_create("local", NULL, &alone));
  misuse(alone);
  OK(gw_free(filled(alone, 0)));
  CHECK(shared_bytes(alone) == 0);
  OK(gw_store_close(alone));
  return 0;
}
