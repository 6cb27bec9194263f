/* A job whose every role lives in this process, so that one thread can order what its members do. */
#ifndef GRADWIRE_TESTS_TEAM_H
#define GRADWIRE_TESTS_TEAM_H

#include <math.h>
#include <unistd.h>

#include "check.h"

enum { WORKERS = 2 };

typedef struct team {
  char folder[32], rendezvous[64];
  gw_options options;
  gw_request scheduler;
  gw_store workers[WORKERS];
} team;

static inline gw_status finish(gw_request request) {
  gw_status status = gw_wait(request, -1);
  /* Releasing a failed request would come between it and its message. */
  if (status == GW_OK) OK(gw_release(request));
  return status;
}

/* Starts the scheduler, if the job has one of its own. The caller starts the servers, with `options`. */
static inline void team_plan(team *job, int servers) {
  gw_options options = GW_OPTIONS_INIT;
  strcpy(job->folder, "/tmp/gradwire-c-XXXXXX");
  CHECK(mkdtemp(job->folder) != NULL);
  snprintf(job->rendezvous, sizeof job->rendezvous, "file://%s/job", job->folder);
  options.rendezvous = job->rendezvous, options.token = job->folder, options.timeout = 60;
  options.num_workers = WORKERS, options.num_servers = servers;
  job->options = options, job->scheduler = 0;
  if (servers) OK(gw_run_scheduler(&options, &job->scheduler));
}

static inline void team_open(team *job, const char *type, int32_t staleness) {
  gw_request joined[WORKERS];
  for (int rank = 0; rank < WORKERS; rank++) {
    gw_options options = job->options;
    options.rank = rank, options.staleness = staleness;
    OK(gw_store_open(type, &options, &job->workers[rank], &joined[rank]));
  }
  for (int rank = 0; rank < WORKERS; rank++) OK(finish(joined[rank]));
}

static inline void team_close(team *job) {
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_store_close(job->workers[rank]));
}

static inline void team_end(team *job) {
  OK(gw_shutdown(NULL));
  if (job->scheduler) OK(finish(job->scheduler));
  CHECK(rmdir(job->folder) == 0);
}

/* Runs the checks in a job with embedded servers, and then in one with a dedicated server. */
static inline void on_both_layouts(void (*checks)(team *)) {
  for (int servers = 0; servers < 2; servers++) {
    team job;
    gw_request server = 0;
    team_plan(&job, servers);
    if (servers) OK(gw_run_server(&job.options, &server));
    checks(&job);
    team_end(&job);
    if (servers) OK(finish(server));
  }
}

/* Keys of one float keep the expected answers short. */
static const int64_t one = 1;

static inline void team_init(team *job, const char *name, float value) {
  gw_key key = named(name);
  gw_tensor tensor = floats(&value, &one);
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_init(job->workers[rank], 1, &key, &tensor, NULL));
}

static inline void push(gw_store store, const char *name, float value) {
  gw_key key = named(name);
  gw_tensor tensor = floats(&value, &one);
  OK(gw_push(store, 1, &key, &tensor, 0, NULL));
}

static inline float pull(gw_store store, const char *name) {
  float value = NAN;
  gw_key key = named(name);
  gw_tensor tensor = floats(&value, &one);
  OK(gw_pull(store, 1, &key, &tensor, 0, NULL));
  return value;
}

#endif
