/* Gradient compression, against answers worked out here. */
#define _XOPEN_SOURCE 700
#include "team.h"

#define PARAMETER(name, value) {sizeof(gw_parameter), name, value}

static const gw_parameter two_bit[] = {PARAMETER("type", "2bit"), PARAMETER("threshold", "2")};

static void set_everywhere(team *job, const gw_parameter *parameters, size_t count, const gw_key *key) {
  for (int rank = 0; rank < WORKERS; rank++) {
    OK(gw_set_gradient_compression(job->workers[rank], parameters, count, key, key != NULL));
  }
}

static float step(team *job, const char *name, float first, float second) {
  push(job->workers[0], name, first);
  push(job->workers[1], name, second);
  float value = pull(job->workers[0], name);
  CHECK(pull(job->workers[1], name) == value);
  return value;
}

static void residuals(team *job) {
  const gw_key key = named("w");
  const gw_parameter finer[] = {PARAMETER("type", "2bit"), PARAMETER("threshold", "1")};
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 10);
  team_init(job, "plain", 10);
  set_everywhere(job, two_bit, 2, &key);
  CHECK(pull(job->workers[1], "w") == 10 && step(job, "plain", 1, 2.5f) == 3.5f);
  CHECK(step(job, "w", 1, 2.5f) == 2); /* residuals 1 and 0.5 */
  CHECK(step(job, "w", 1, 2.5f) == 4); /* 0 and 1 */
  CHECK(step(job, "w", INFINITY, 0) == INFINITY);
  set_everywhere(job, finer, 2, &key);
  CHECK(step(job, "w", 0, 0) == 1); /* the residuals were kept */
  set_everywhere(job, NULL, 0, NULL);
  CHECK(step(job, "w", 1, 2.5f) == 3.5f);
  team_close(job);
}

static void named_allreduce(team *job) {
  const gw_key name = named("bucket");
  const gw_parameter largest[] = {PARAMETER("type", "topk"), PARAMETER("k", "1")};
  const int64_t four = 4;
  /* The servers hold back the first sum's 3, and send it with the second. */
  float values[2][WORKERS][4] = {{{3, 0, 0, 0}, {0, -4, 0, 0}}, {{0}}}, means[2][4] = {{0, -2, 0, 0}, {1.5f, 0, 0, 0}};
  team_open(job, "dist_sync", GW_UNSET);
  set_everywhere(job, largest, 2, &name);
  for (int round = 0; round < 2; round++) {
    gw_request requests[WORKERS];
    for (int rank = 0; rank < WORKERS; rank++) {
      gw_tensor tensor = floats(values[round][rank], &four);
      gw_collective_args args = {sizeof args, GW_ALLREDUCE, GW_MEAN, 0, 0, "bucket", &tensor, 1, &tensor, 1};
      OK(gw_collective(job->workers[rank], &args, &requests[rank]));
    }
    for (int rank = 0; rank < WORKERS; rank++) {
      OK(finish(requests[rank]));
      for (int i = 0; i < 4; i++) CHECK(values[round][rank][i] == means[round][i]);
    }
  }
  team_close(job);
}

static void bad_parameters(team *job) {
  const gw_parameter unknown = PARAMETER("type", "zip"), unnamed = PARAMETER(NULL, "2bit");
  const gw_parameter empty = PARAMETER("type", NULL), small = {4, "type", "2bit"};
  const gw_parameter wordy[] = {PARAMETER("type", "2bit"), PARAMETER("threshold", "high")};
  const gw_key counter = named("counter");
  int32_t count = 0;
  const gw_tensor integer = {sizeof integer, &count, NULL, 0, GW_INT32};
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 10);
  set_everywhere(job, two_bit, 2, NULL);
  gw_store store = job->workers[0];
  OK(gw_init(store, 1, &counter, &integer, NULL));

  FAILS(gw_set_gradient_compression(store, &unknown, 1, NULL, 0), GW_ERR_ARGUMENT, "zip");
  FAILS(gw_set_gradient_compression(store, wordy, 2, NULL, 0), GW_ERR_ARGUMENT, "threshold");
  FAILS(gw_set_gradient_compression(store, &unnamed, 1, NULL, 0), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_set_gradient_compression(store, &empty, 1, NULL, 0), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_set_gradient_compression(store, NULL, 1, NULL, 0), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_set_gradient_compression(store, &small, 1, NULL, 0), GW_ERR_ARGUMENT, "struct_size");
  FAILS(gw_set_gradient_compression(store, two_bit, 2, &counter, 1), GW_ERR_ARGUMENT, "int32");
  FAILS(gw_set_gradient_compression(0, two_bit, 2, NULL, 0), GW_ERR_ARGUMENT, "store");
  FAILS(gw_push(store, 1, &counter, &integer, 0, NULL), GW_ERR_ARGUMENT, "int32");
  CHECK(step(job, "w", 1, 2.5f) == 2);
  team_close(job);
}

static void check_all(team *job) {
  residuals(job);
  named_allreduce(job);
  bad_parameters(job);
}

int main(void) {
  on_both_layouts(check_all);
  return 0;
}
