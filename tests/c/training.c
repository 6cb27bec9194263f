/* Optimizers, asynchronous mode, step barriers and checkpoints, against answers worked out here. */
#define _XOPEN_SOURCE 700
#include <ftw.h>

#include "team.h"

#define SETTING(name, value) {sizeof(gw_setting), name, value}

static void set_momentum_sgd(team *job) {
  const gw_setting settings[] = {SETTING("lr", 0.5), SETTING("momentum", 0.5), SETTING("average", 1)};
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_set_optimizer(job->workers[rank], "sgd", settings, 3, NULL, 0));
}

/* A round whose mean gradient is 2. */
static float step(team *job, const char *name) {
  push(job->workers[0], name, 1);
  push(job->workers[1], name, 3);
  float value = pull(job->workers[0], name);
  CHECK(pull(job->workers[1], name) == value);
  return value;
}

static void optimizers(team *job) {
  char text[512];
  const gw_key key = named("w"), other = named("adam");
  const gw_setting rate = SETTING("lr", 0.1);
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 10);
  OK(gw_get_optimizer(job->workers[0], &key, text, sizeof text, NULL));
  CHECK(strcmp(text, "null") == 0);

  set_momentum_sgd(job);
  CHECK(step(job, "w") == 9);    /* velocity 2 */
  CHECK(step(job, "w") == 7.5f); /* velocity 3 */
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_set_learning_rate(job->workers[rank], 1, &key, 1));
  CHECK(step(job, "w") == 4); /* velocity 3.5: the state was kept */

  team_init(job, "adam", 1);
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_set_optimizer(job->workers[rank], "adam", &rate, 1, &other, 1));
  /* Under a constant gradient, each of Adam's steps is as long as its rate. */
  for (int count = 1; count <= 5; count++) CHECK(fabs(step(job, "adam") - (1 - 0.1 * count)) < 1e-5);
  OK(gw_get_optimizer(job->workers[0], &other, text, sizeof text, NULL));
  CHECK(strstr(text, "\"adam\"") != NULL && strstr(text, "\"beta1\"") != NULL);
  OK(gw_get_optimizer(job->workers[0], NULL, text, sizeof text, NULL));
  CHECK(strstr(text, "\"sgd\"") != NULL);

  for (int rank = 0; rank < WORKERS; rank++) OK(gw_set_optimizer(job->workers[rank], NULL, NULL, 0, NULL, 0));
  CHECK(step(job, "w") == 4 && step(job, "adam") == 4); /* the sum replaces the value again */
  team_close(job);
}

static void bad_optimizers(team *job) {
  const gw_key unknown = named("unknown"), counter = named("counter");
  const gw_setting misspelt = SETTING("learning_rate", 1), negative = SETTING("lr", -1), unnamed = SETTING(NULL, 1);
  const gw_setting not_a_number = SETTING("lr", NAN), small = {4, "lr", 1};
  int32_t count = 0;
  const gw_tensor integer = {sizeof integer, &count, NULL, 0, GW_INT32};
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 10);
  set_momentum_sgd(job);
  gw_store store = job->workers[0];
  OK(gw_init(store, 1, &counter, &integer, NULL));

  FAILS(gw_set_optimizer(store, "newton", NULL, 0, NULL, 0), GW_ERR_ARGUMENT, "newton");
  FAILS(gw_set_optimizer(store, "sgd", &misspelt, 1, NULL, 0), GW_ERR_ARGUMENT, "learning_rate");
  FAILS(gw_set_optimizer(store, "sgd", &negative, 1, NULL, 0), GW_ERR_ARGUMENT, "lr");
  FAILS(gw_set_optimizer(store, "sgd", &not_a_number, 1, NULL, 0), GW_ERR_ARGUMENT, "lr");
  FAILS(gw_set_optimizer(store, "sgd", &unnamed, 1, NULL, 0), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_set_optimizer(store, "sgd", &small, 1, NULL, 0), GW_ERR_ARGUMENT, "struct_size");
  FAILS(gw_set_optimizer(store, "sgd", NULL, 1, NULL, 0), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_set_optimizer(store, "sgd", NULL, 0, &unknown, 1), GW_ERR_ARGUMENT, "unknown");
  FAILS(gw_set_optimizer(store, "sgd", NULL, 0, &counter, 1), GW_ERR_ARGUMENT, "counter");
  FAILS(gw_set_optimizer(0, "sgd", NULL, 0, NULL, 0), GW_ERR_ARGUMENT, "store");
  FAILS(gw_set_learning_rate(store, -1, NULL, 0), GW_ERR_ARGUMENT, "-1");
  FAILS(gw_set_learning_rate(store, 1, &unknown, 1), GW_ERR_ARGUMENT, "unknown");
  FAILS(gw_get_optimizer(store, &unknown, NULL, 0, NULL), GW_ERR_ARGUMENT, "unknown");
  FAILS(gw_get_optimizer(store, NULL, NULL, 8, NULL), GW_ERR_ARGUMENT, "NULL");
  CHECK(step(job, "w") == 9);
  team_close(job);
}

static void asynchronous(team *job) {
  team_open(job, "dist_async", GW_UNSET);
  team_init(job, "w", 10);
  for (int count = 1; count <= 5; count++) {
    push(job->workers[1], "w", 2);
    CHECK(pull(job->workers[1], "w") == 10 + 2 * count);
  }
  set_momentum_sgd(job);
  push(job->workers[0], "w", 2);
  CHECK(pull(job->workers[1], "w") == 19);
  team_close(job);
}

static void bounded_staleness(team *job) {
  float value = 0;
  const gw_key key = named("w");
  const gw_tensor out = floats(&value, &one);
  gw_request ahead;
  team_open(job, "dist_async", 1);
  team_init(job, "w", 0);
  push(job->workers[0], "w", 1);
  CHECK(pull(job->workers[0], "w") == 1);
  push(job->workers[0], "w", 1);
  OK(gw_pull(job->workers[0], 1, &key, &out, 0, &ahead));
  CHECK(gw_wait(ahead, 0.2) == GW_PENDING);
  push(job->workers[1], "w", 10);
  OK(finish(ahead));
  CHECK(value == 12);
  team_close(job);
}

static void step_barriers(team *job) {
  float value = 0;
  const gw_key key = named("pushed");
  const gw_tensor out = floats(&value, &one);
  gw_request pulled, fetched;
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "pushed", 1);
  team_init(job, "idle", 7);
  push(job->workers[0], "pushed", 5);
  OK(gw_send_barrier(job->workers[0], NULL));
  OK(gw_pull(job->workers[0], 1, &key, &out, 0, &pulled));
  OK(gw_release(pulled));
  OK(gw_fetch_barrier(job->workers[0], &fetched));
  CHECK(gw_wait(fetched, 0.2) == GW_PENDING);
  OK(gw_send_barrier(job->workers[1], NULL));
  OK(finish(fetched));
  CHECK(value == 5 && pull(job->workers[1], "pushed") == 5 && pull(job->workers[1], "idle") == 7);
  team_close(job);
  FAILS(gw_send_barrier(job->workers[0], NULL), GW_ERR_ARGUMENT, "closed");
  FAILS(gw_fetch_barrier(job->workers[0], NULL), GW_ERR_ARGUMENT, "closed");
}

static gw_status together(team *job, gw_status (*call)(gw_store, const char *, gw_request *), const char *directory) {
  gw_request requests[WORKERS];
  for (int rank = 0; rank < WORKERS; rank++) OK(call(job->workers[rank], directory, &requests[rank]));
  gw_status status = finish(requests[0]);
  CHECK(finish(requests[1]) == status);
  return status;
}

static int remove_entry(const char *path, const struct stat *entry, int type, struct FTW *place) {
  (void)entry, (void)type, (void)place;
  return remove(path);
}

static void checkpoints(team *job) {
  char directory[64];
  snprintf(directory, sizeof directory, "%s/checkpoint", job->folder);
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 10);
  set_momentum_sgd(job);
  FAILS(gw_save(job->workers[0], NULL, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_load(job->workers[0], NULL, NULL), GW_ERR_ARGUMENT, "NULL");
  CHECK(together(job, gw_load, directory) != GW_OK && strstr(gw_last_error(), directory) != NULL);
  CHECK(step(job, "w") == 9);
  OK(together(job, gw_save, directory));
  CHECK(step(job, "w") == 7.5f);
  team_close(job);

  /* An empty store gets the key, its optimizer and its momentum. */
  team_open(job, "dist_sync", GW_UNSET);
  OK(together(job, gw_load, directory));
  CHECK(pull(job->workers[1], "w") == 9 && step(job, "w") == 7.5f);
  team_close(job);
  CHECK(nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

static void check_all(team *job) {
  optimizers(job);
  bad_optimizers(job);
  asynchronous(job);
  bounded_staleness(job);
  step_barriers(job);
  checkpoints(job);
}

int main(void) {
  on_both_layouts(check_all);
  return 0;
}
