/* Bad arguments get a status and a message, and leave the store working. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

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

/* A program built before `elastic` passes a shorter struct. What lies after it is not read. */
static void options_of_the_first_release(void) {
  gw_store store;
  char membership[256];
  gw_options options = GW_OPTIONS_INIT;
  options.elastic = 1;
  FAILS(gw_store_create("dist_sync", &options, &store), GW_ERR_CONFIG, "server");
  options.struct_size = offsetof(gw_options, elastic);
  OK(gw_store_create("dist_sync", &options, &store));
  OK(gw_join(store, NULL));
  OK(gw_membership(store, membership, sizeof membership, NULL));
  CHECK(strstr(membership, "\"elastic\":false") != NULL);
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
  options_of_the_first_release();
  bad_tensors(store, key);
  queue_and_stale_request(store);
  messages_are_per_thread();
  forked_child_is_refused(store);
  text_is_cut_to_fit();

  OK(gw_pull(store, 1, &key, &pulled, 0, NULL));
  CHECK(memcmp(out, first, sizeof out) == 0);
  OK(gw_store_close(store));
  FAILS(gw_pull(store, 1, &key, &pulled, 0, NULL), GW_ERR_ARGUMENT, "closed");
  return 0;
}
