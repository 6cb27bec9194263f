/* Bad arguments get a status and a message, and leave the store working. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "team.h"

static const int64_t three = 3, four = 4;

static void bad_stores(void) {
  gw_store store;
  gw_options options = GW_OPTIONS_INIT;
  FAILS(gw_store_create(NULL, NULL, &store), GW_ERR_ARGUMENT, "type is NULL");
  FAILS(gw_store_create("local", NULL, NULL), GW_ERR_ARGUMENT, "store is NULL");
  FAILS(gw_store_create("dist_fast", NULL, &store), GW_ERR_ARGUMENT, "dist_fast");
  options.rendezvous = "http://nowhere";
  FAILS(gw_store_create("dist_sync", &options, &store), GW_ERR_CONFIG, "http://nowhere");
  options.struct_size = 8;
  FAILS(gw_store_create("local", &options, &store), GW_ERR_ARGUMENT, "struct_size");
  FAILS(gw_barrier(0, NULL), GW_ERR_ARGUMENT, "not the handle of a store");
}

/* A later header's field is never ignored, whether it follows the last field directly or makes the struct larger. */
static void fields_of_a_later_release(void) {
  gw_store store;
  struct {
    gw_options known;
    int64_t later;
  } options = {GW_OPTIONS_INIT, 0};
  struct {
    gw_key known;
    int64_t later;
  } keys[2] = {{{sizeof keys[0], "a", 0}, 0}, {{sizeof keys[0], "b", 0}, 1}};
  float data[3] = {0};
  gw_tensor values[2];
  values[0] = values[1] = floats(data, &three);

  *(&options.known.elastic + 1) = 1;
  FAILS(gw_store_create("local", &options.known, &store), GW_ERR_ARGUMENT, "does not know");
  *(&options.known.elastic + 1) = 0;
  options.known.struct_size = offsetof(gw_options, elastic);
  FAILS(gw_store_create("local", &options.known, &store), GW_ERR_ARGUMENT, "struct_size");
  options.known.struct_size = sizeof options;
  options.later = 1;
  FAILS(gw_store_create("local", &options.known, &store), GW_ERR_ARGUMENT, "does not know");
  options.later = 0;
  OK(gw_store_create("local", &options.known, &store));

  FAILS(gw_init(store, 2, &keys[0].known, values, NULL), GW_ERR_ARGUMENT, "does not know");
  keys[1].later = 0;
  OK(gw_init(store, 2, &keys[0].known, values, NULL));
  OK(gw_store_close(store));
}

static void bad_tensors(gw_store store, gw_key key) {
  float data[4] = {0};
  const int64_t negative = -1, huge[2] = {INT64_MAX, 2};
  gw_key unknown = named("3");
  gw_tensor good = floats(data, &three), bad = floats(NULL, &three);
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "data is NULL");
  FAILS(gw_push(store, 1, NULL, &good, 0, NULL), GW_ERR_ARGUMENT, "keys is NULL");
  FAILS(gw_push(store, 1, &key, NULL, 0, NULL), GW_ERR_ARGUMENT, "values is NULL");
  FAILS(gw_push(store, (size_t)-1, &key, &good, 0, NULL), GW_ERR_ARGUMENT, "limit");
  FAILS(gw_push(store, 1, &unknown, &good, 0, NULL), GW_ERR_ARGUMENT, "key \"3\" is unknown");
  bad = floats(data, NULL);
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "shape is NULL");
  bad = floats(data, &negative);
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "negative");
  bad = floats(data, huge), bad.ndim = 2;
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "limit");
  bad = good, bad.dtype = 257;
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "dtype");
  bad = good, bad.data = (char *)data + 1;
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "aligned");
  bad = floats(data, &four);
  FAILS(gw_pull(store, 1, &key, &bad, 0, NULL), GW_ERR_ARGUMENT, "out for key 3");
  FAILS(gw_push(store, 1, &key, &bad, 0, NULL), GW_ERR_MISMATCH, "float32 (4,)");

  gw_collective_args args = {sizeof args, 99, GW_SUM, 0, 0, NULL, &good, 1, &good, 1};
  FAILS(gw_collective(store, NULL, NULL), GW_ERR_ARGUMENT, "args is NULL");
  FAILS(gw_collective(store, &args, NULL), GW_ERR_ARGUMENT, "kind");
  args.kind = GW_ALLREDUCE, args.op = GW_BXOR;
  FAILS(gw_collective(store, &args, NULL), GW_ERR_ARGUMENT, "bitwise");
  args.kind = GW_BROADCAST, args.root = 1;
  FAILS(gw_collective(store, &args, NULL), GW_ERR_ARGUMENT, "root 1");
}

static void queue_and_stale_request(gw_store store) {
  gw_queue queue;
  gw_request request, completed;
  OK(gw_queue_create(&queue));
  CHECK(gw_queue_next(queue, 0.01, &completed) == GW_PENDING);
  OK(gw_barrier(store, &request));
  OK(gw_queue_watch(queue, request));
  OK(gw_queue_next(queue, -1, &completed));
  CHECK(completed == request);
  OK(gw_test(request));
  FAILS(gw_wait(store, 0), GW_ERR_ARGUMENT, "not the handle of a request");
  OK(gw_release(request));
  FAILS(gw_wait(request, 0), GW_ERR_ARGUMENT, "released");
  FAILS(gw_release(request), GW_ERR_ARGUMENT, "released");
  OK(gw_queue_destroy(queue));
  FAILS(gw_queue_next(queue, 0, &completed), GW_ERR_ARGUMENT, "queue");
}

/* Rank 0's call must outlast its wait, since rank 1 has yet to make its own. Later calls reuse what earlier ones held. */
static void collective_with_a_short_wait(void) {
  team job;
  gw_request requests[WORKERS];
  team_plan(&job, 0);
  team_open(&job, "dist_sync", GW_UNSET);
  for (int call = 0; call < 6; call++) {
    float data[WORKERS][4] = {{1, 2, (float)call}, {10, 20, 30}};
    gw_tensor values[WORKERS];
    gw_collective_args args = {sizeof args, GW_ALLREDUCE, GW_SUM, 0, 0, call % 2 ? "odd" : NULL, NULL, 1, NULL, 1};
    values[0] = floats(data[0], &three), values[1] = floats(data[1], call == 4 ? &four : &three);
    args.inputs = args.outputs = &values[0];
    FAILS(gw_collective_wait(job.workers[0], &args, 0, NULL), GW_ERR_ARGUMENT, "request is NULL");
    FAILS(gw_collective_wait(job.workers[0], &args, NAN, &requests[0]), GW_ERR_ARGUMENT, "not a number");
    CHECK(gw_collective_wait(job.workers[0], &args, 0.001, &requests[0]) == GW_PENDING);
    args.inputs = args.outputs = &values[1];
    requests[1] = 7;
    gw_status expected = call == 4 ? GW_ERR_MISMATCH : GW_OK;
    CHECK(gw_collective_wait(job.workers[1], &args, 60, &requests[1]) == expected && requests[1] == 0);
    CHECK(gw_wait(requests[0], -1) == expected);
    OK(gw_release(requests[0]));
    CHECK(call == 4 || (data[0][0] == 11 && data[0][2] == (float)(30 + call) && data[1][2] == data[0][2]));
  }
  team_close(&job);
  team_end(&job);
}

static void *fail_elsewhere(void *unused) {
  FAILS(gw_release(0), GW_ERR_ARGUMENT, "request");
  return unused;
}

static void messages_are_per_thread(void) {
  pthread_t thread;
  FAILS(gw_store_close(0), GW_ERR_ARGUMENT, "store");
  CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(strstr(gw_last_error(), "store") != NULL);
}

static void forked_child_is_refused(gw_store store) {
  int status;
  pid_t child = fork();
  if (child == 0) {
    FAILS(gw_barrier(store, NULL), GW_ERR_FORK, "forked");
    exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void text_is_cut_to_fit(void) {
  char text[4];
  size_t length;
  OK(gw_build_info(text, sizeof text, &length));
  CHECK(strlen(text) == 3 && text[0] == '{' && length > 3);
  FAILS(gw_build_info(NULL, 4, NULL), GW_ERR_ARGUMENT, "NULL");
}

int main(void) {
  gw_store store;
  float first[3] = {1, 2, 3}, out[3] = {0};
  gw_key key = numbered(3);
  gw_tensor value = floats(first, &three), pulled = floats(out, &three);
  OK(gw_store_create("local", NULL, &store));
  OK(gw_init(store, 1, &key, &value, NULL));

  bad_stores();
  fields_of_a_later_release();
  bad_tensors(store, key);
  queue_and_stale_request(store);
  messages_are_per_thread();
  forked_child_is_refused(store);
  text_is_cut_to_fit();

  OK(gw_pull(store, 1, &key, &pulled, 0, NULL));
  CHECK(memcmp(out, first, sizeof out) == 0);
  OK(gw_store_close(store));
  FAILS(gw_pull(store, 1, &key, &pulled, 0, NULL), GW_ERR_ARGUMENT, "closed");
  collective_with_a_short_wait();
  return 0;
}
