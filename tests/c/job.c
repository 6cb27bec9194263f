/* A job of real processes that all run this program: 3 workers, with embedded servers and then with 2 dedicated. */
#define _POSIX_C_SOURCE 200809L
#include "processes.h"

enum { WORKERS = 3, LENGTH = 1000003 };

static float value[LENGTH], out[LENGTH], gathered[WORKERS][LENGTH];

static void fill(int rank) {
  for (int i = 0; i < LENGTH; i++) value[i] = (float)(i % 1000 + rank);
}

static void check_sum(const float *sum, int64_t length) {
  for (int i = 0; i < length; i++) CHECK(sum[i] == (float)(WORKERS * (i % 1000) + 0 + 1 + 2));
}

static void collectives(gw_store store, int rank, int64_t length) {
  gw_tensor tensor = floats(value, &length), all[WORKERS];
  gw_collective_args args = {sizeof args, GW_ALLREDUCE, GW_SUM, 0, 0, NULL, &tensor, 1, &tensor, 1};
  fill(rank);
  OK(gw_collective(store, &args, NULL));
  check_sum(value, length);

  fill(rank);
  args.kind = GW_BROADCAST, args.root = 2, args.num_inputs = rank == 2;
  OK(gw_collective(store, &args, NULL));
  for (int i = 0; i < length; i++) CHECK(value[i] == (float)(i % 1000 + 2));

  fill(rank);
  for (int member = 0; member < WORKERS; member++) all[member] = floats(gathered[member], &length);
  args.kind = GW_ALLGATHER, args.num_inputs = 1, args.outputs = all, args.num_outputs = WORKERS;
  OK(gw_collective(store, &args, NULL));
  for (int member = 0; member < WORKERS; member++) {
    for (int i = 0; i < length; i++) CHECK(gathered[member][i] == (float)(i % 1000 + member));
  }
}

static void work(void) {
  gw_store store;
  int32_t rank;
  OK(gw_store_create("dist_sync", NULL, &store));
  OK(gw_rank(store, &rank));

  int64_t length = LENGTH;
  gw_key key = named("weight");
  gw_tensor pushed = floats(value, &length), pulled = floats(out, &length);
  fill(rank);
  OK(gw_init(store, 1, &key, &pushed, NULL));
  OK(gw_pull(store, 1, &key, &pulled, 0, NULL));
  for (int i = 0; i < LENGTH; i++) CHECK(out[i] == (float)(i % 1000));
  for (int round = 0; round < 3; round++) {
    gw_request request;
    OK(gw_pushpull(store, 1, &key, &pushed, &pulled, 0, &request));
    OK(gw_wait(request, -1));
    OK(gw_release(request));
    check_sum(out, LENGTH);
  }
  OK(gw_barrier(store, NULL));
  collectives(store, rank, 7);
  collectives(store, rank, LENGTH);
  /* The store stays open: a clean exit closes it, and serves on until the others are done. */
}

static void run_job(const char *program, int servers) {
  set_number("GRADWIRE_NUM_SERVERS", servers);
  for (int rank = 0; rank < WORKERS; rank++) start(program, "worker", rank);
  for (int rank = 0; rank < servers; rank++) start(program, "server", rank);
  if (servers) start(program, "scheduler", 0);
  int status, ended = 0;
  for (; wait(&status) > 0; ended++) CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 0);
  CHECK(ended == WORKERS + (servers ? servers + 1 : 0));
}

int main(int count, char **arguments) {
  if (count == 2) {
    if (!serve_as(arguments[1])) work();
    return 0;
  }
  job_files files;
  plan_job(&files, WORKERS);
  for (int tcp = 0; tcp < 2; tcp++) {
    setenv("GRADWIRE_TRANSPORT", tcp ? "tcp" : "auto", 1);
    run_job(arguments[0], 0);
    run_job(arguments[0], 2);
  }
  CHECK(rmdir(files.folder) == 0); /* each scheduler has removed its file */
  return 0;
}
