/* The functions of gradwire.h. Each refuses a forked child before it reaches Go, where the child would hang,
 * holds back the host's signals while Go runs, and lends Go the calling thread's message buffer. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "_cgo_export.h"
#include "blocks.h"
#include "host.h"

static pthread_key_t message_key;
static int forked;
static uint32_t *descriptor_table;
static size_t descriptor_words;
static int exit_hooked;

/* Not a __thread array: Go makes this library's TLS static, and dlopen has little of that to give.
 * If memory has run out it is NULL, and a call reports its status alone. */
static char *thread_message(void) {
  char *message = pthread_getspecific(message_key);
  if (message == NULL && (message = calloc(1, GO_MESSAGE_BYTES)) != NULL) pthread_setspecific(message_key, message);
  return message;
}

/* The child closes its copies of our sockets, which would hide its parent's death from every peer. */
static void after_fork_in_child(void) {
  forked = 1;
  blocks_after_fork_in_child();
  size_t words = __atomic_load_n(&descriptor_words, __ATOMIC_ACQUIRE);
  descriptor_words = 0; /* a grandchild's descriptors of these numbers are not ours */
  for (size_t word = 0; word < words; word++) {
    for (uint32_t bits = descriptor_table[word]; bits != 0; bits &= bits - 1) {
      close((int)word * 32 + __builtin_ctz(bits));
    }
  }
}

__attribute__((constructor)) static void on_load(void) {
  pthread_key_create(&message_key, free);
  pthread_atfork(blocks_before_fork, blocks_after_fork_in_parent, after_fork_in_child);
}

static void at_exit(int status, void *unused) {
  (void)unused;
  if (forked) return;
  host_call call;
  host_enter(&call);
  go_exit(NULL, status);
  host_leave(&call);
}

void shim_guard_process(uintptr_t table, size_t words) {
  if (__atomic_exchange_n(&exit_hooked, 1, __ATOMIC_ACQ_REL)) return;
  descriptor_table = (uint32_t *)table;
  __atomic_store_n(&descriptor_words, words, __ATOMIC_RELEASE);
  on_exit(at_exit, NULL);
}

const char *gw_last_error(void) {
  if (forked) {
    return "gradwire cannot be used in a child that was forked after its first use; "
           "use it in the parent alone, or start children with the \"spawn\" method";
  }
  const char *message = thread_message();
  return message != NULL ? message : "out of memory";
}

/* cgo cannot declare const parameters. Go does not write through those that are const in the header. */
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wdiscarded-qualifiers"
#pragma GCC diagnostic ignored "-Wincompatible-pointer-types-discards-qualifiers"

#define EXPORT(name, parameters, ...)                               \
  gw_status gw_##name parameters {                                  \
    if (forked) return GW_ERR_FORK;                                 \
    host_call call;                                                 \
    host_enter(&call);                                              \
    gw_status outcome = go_##name(thread_message(), ##__VA_ARGS__); \
    host_leave(&call);                                              \
    return outcome;                                                 \
  }

EXPORT(build_info, (char *text, size_t capacity, size_t *length), text, capacity, length)

EXPORT(wait, (gw_request request, double timeout), request, timeout)
gw_status gw_test(gw_request request) { return gw_wait(request, 0); }
EXPORT(cancel, (gw_request request), request)
EXPORT(release, (gw_request request), request)
EXPORT(queue_create, (gw_queue *queue), queue)
EXPORT(queue_destroy, (gw_queue queue), queue)
EXPORT(queue_watch, (gw_queue queue, gw_request request), queue, request)
EXPORT(queue_next, (gw_queue queue, double timeout, gw_request *request), queue, timeout, request)

EXPORT(store_open, (const char *type, const gw_options *options, gw_store *store, gw_request *request),
       type, options, store, request)
gw_status gw_store_create(const char *type, const gw_options *options, gw_store *store) {
  return gw_store_open(type, options, store, NULL);
}
EXPORT(store_close, (gw_store store), store)
EXPORT(store_leave, (gw_store store, gw_request *request), store, request)
EXPORT(store_abort, (gw_store store, const char *reason), store, reason)
EXPORT(set_timeout, (gw_store store, double timeout), store, timeout)
EXPORT(get_timeout, (gw_store store, double *timeout), store, timeout)
EXPORT(rank, (gw_store store, int32_t *rank), store, rank)
EXPORT(num_workers, (gw_store store, int32_t *count), store, count)
EXPORT(num_servers, (gw_store store, int32_t *count), store, count)
EXPORT(customer_id, (gw_store store, int64_t *customer_id), store, customer_id)
EXPORT(store_rendezvous, (gw_store store, char *text, size_t capacity, size_t *length), store, text, capacity, length)
EXPORT(join, (gw_store store, gw_request *request), store, request)
EXPORT(membership, (gw_store store, char *text, size_t capacity, size_t *length), store, text, capacity, length)
EXPORT(stats, (gw_store store, char *text, size_t capacity, size_t *length), store, text, capacity, length)

EXPORT(alloc, (gw_store store, size_t bytes, void **out), store, bytes, out)
EXPORT(free, (void *pointer), (uintptr_t)pointer)

EXPORT(init, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *values, gw_request *request),
       store, count, keys, values, request)
EXPORT(push, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *values, int32_t priority,
              gw_request *request),
       store, count, keys, values, priority, request)
EXPORT(pull, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *outs, int32_t priority,
              gw_request *request),
       store, count, keys, outs, priority, request)
EXPORT(pushpull, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *values, const gw_tensor *outs,
                  int32_t priority, gw_request *request),
       store, count, keys, values, outs, priority, request)
EXPORT(init_table, (gw_store store, const gw_key *key, const gw_table_options *options, gw_request *request),
       store, key, options, request)
EXPORT(row_sparse_push, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *ids, const gw_tensor *rows,
                         int32_t priority, gw_request *request),
       store, count, keys, ids, rows, priority, request)
EXPORT(row_sparse_pull, (gw_store store, size_t count, const gw_key *keys, const gw_tensor *ids, const gw_tensor *outs,
                         int32_t priority, gw_request *request),
       store, count, keys, ids, outs, priority, request)
EXPORT(distinct_ids, (size_t count, const gw_tensor *ids, const gw_tensor *distinct, const gw_tensor *numbers, size_t *found),
       count, ids, distinct, numbers, found)
EXPORT(pool_bags, (size_t count, const gw_bags *bags), count, bags)
EXPORT(scatter_bags, (size_t count, const gw_bags *bags), count, bags)
EXPORT(set_rows, (gw_store store, const gw_key *key, const gw_tensor *ids, const gw_tensor *rows, gw_request *request),
       store, key, ids, rows, request)
EXPORT(delete_rows, (gw_store store, const gw_key *key, const gw_tensor *ids, gw_request *request), store, key, ids, request)
EXPORT(scan_rows, (gw_store store, const gw_key *key, int64_t *cursor, const gw_tensor *ids, const gw_tensor *rows,
                   size_t *count),
       store, key, cursor, ids, rows, count)
EXPORT(set_initializer, (gw_store store, const gw_key *key, const gw_table_options *options, gw_request *request),
       store, key, options, request)
EXPORT(key_info, (gw_store store, const gw_key *key, gw_dtype *dtype, int32_t *ndim, int64_t *shape),
       store, key, dtype, ndim, shape)
EXPORT(barrier, (gw_store store, gw_request *request), store, request)
EXPORT(send_barrier, (gw_store store, gw_request *request), store, request)
EXPORT(fetch_barrier, (gw_store store, gw_request *request), store, request)
EXPORT(check_wait, (gw_store store, size_t count, const gw_key *keys, int32_t pushes, int32_t pulls),
       store, count, keys, pushes, pulls)
EXPORT(collective, (gw_store store, const gw_collective_args *args, gw_request *request), store, args, request)
EXPORT(collective_wait, (gw_store store, const gw_collective_args *args, double timeout, gw_request *request),
       store, args, timeout, request)
EXPORT(source, (gw_request request, int32_t *source), request, source)

EXPORT(set_optimizer, (gw_store store, const char *optimizer, const gw_setting *settings, size_t num_settings,
                       const gw_key *keys, size_t count),
       store, optimizer, settings, num_settings, keys, count)
EXPORT(set_learning_rate, (gw_store store, double rate, const gw_key *keys, size_t count), store, rate, keys, count)
EXPORT(set_gradient_compression,
       (gw_store store, const gw_parameter *parameters, size_t num_parameters, const gw_key *keys, size_t count),
       store, parameters, num_parameters, keys, count)
EXPORT(undo_push, (gw_store store, const gw_key *keys, size_t count), store, keys, count)
EXPORT(residual_keys, (gw_store store, char *text, size_t capacity, size_t *length), store, text, capacity, length)
EXPORT(read_residuals, (gw_store store, const gw_key *key, void *data, size_t capacity, size_t *length),
       store, key, data, capacity, length)
EXPORT(write_residuals, (gw_store store, const gw_key *key, const void *data, size_t length), store, key, data, length)
EXPORT(get_optimizer, (gw_store store, const gw_key *key, char *text, size_t capacity, size_t *length),
       store, key, text, capacity, length)
EXPORT(state_info, (gw_store store, const gw_key *key, char *text, size_t capacity, size_t *length),
       store, key, text, capacity, length)
EXPORT(table_info, (gw_store store, const gw_key *key, char *text, size_t capacity, size_t *length),
       store, key, text, capacity, length)
EXPORT(read_state, (gw_store store, const gw_key *key, size_t count, const char *const *planes, const gw_tensor *outs,
                    gw_request *request),
       store, key, count, (char **)planes, outs, request)
EXPORT(write_state, (gw_store store, const gw_key *key, const char *optimizer, int64_t steps, size_t count,
                     const char *const *planes, const gw_tensor *values, gw_request *request),
       store, key, optimizer, steps, count, (char **)planes, values, request)
EXPORT(save, (gw_store store, const char *directory, gw_request *request), store, directory, request)
EXPORT(save_incremental, (gw_store store, const char *directory, gw_request *request), store, directory, request)
EXPORT(save_async, (gw_store store, const char *directory, int32_t incremental, gw_request *fixed, gw_request *request),
       store, directory, incremental, fixed, request)
EXPORT(inspect, (const char *directory, char *text, size_t capacity, size_t *length), directory, text, capacity, length)
EXPORT(load, (gw_store store, const char *directory, gw_request *request), store, directory, request)

EXPORT(server_open, (const gw_options *options, int32_t events, gw_server *server), options, events, server)
EXPORT(server_next, (gw_server server, double timeout, gw_event *event), server, timeout, event)
EXPORT(server_answer, (gw_server server, uint64_t event_id, const void *reply, size_t reply_size, const char *failure),
       server, event_id, reply, reply_size, failure)
EXPORT(server_rank, (gw_server server, int32_t *rank), server, rank)
EXPORT(server_close, (gw_server server), server)
EXPORT(send_command, (gw_store store, int32_t server, int32_t head, const void *body, size_t body_size,
                      gw_request *request),
       store, server, head, body, body_size, request)
EXPORT(command_reply, (gw_request request, int32_t server, void *reply, size_t capacity, size_t *size),
       request, server, reply, capacity, size)

EXPORT(role, (int32_t *role), role)
EXPORT(num_dead_nodes, (gw_store store, int32_t roles, int32_t *count), store, roles, count)
EXPORT(survey, (const gw_options *options, char *text, size_t capacity, size_t *length), options, text, capacity, length)
EXPORT(publish, (gw_store store, size_t count, const gw_array *arrays, int64_t *version, gw_request *request), store, count, arrays, version, request)
EXPORT(connect, (const gw_options *options, gw_reader *reader, gw_request *request), options, reader, request)
EXPORT(reader_keys, (gw_reader reader, char *text, size_t capacity, size_t *length), reader, text, capacity, length)
EXPORT(reader_key_info, (gw_reader reader, const gw_key *key, gw_dtype *dtype, int32_t *ndim, int64_t *shape),
       reader, key, dtype, ndim, shape)
EXPORT(reader_pull, (gw_reader reader, size_t count, const gw_key *keys, const gw_tensor *outs, gw_request *request),
       reader, count, keys, outs, request)
EXPORT(reader_row_sparse_pull, (gw_reader reader, size_t count, const gw_key *keys, const gw_tensor *ids, const gw_tensor *outs,
                                gw_request *request),
       reader, count, keys, ids, outs, request)
EXPORT(reader_close, (gw_reader reader), reader)
EXPORT(reader_fetch, (gw_reader reader, size_t count, const gw_array *arrays, int64_t newer_than, double timeout, int64_t *version, gw_request *request), reader, count, arrays, newer_than, timeout, version, request)
EXPORT(reader_describe, (gw_reader reader, int64_t newer_than, double timeout, char *text, size_t capacity, size_t *length), reader, newer_than, timeout, text, capacity, length)
EXPORT(reader_stats, (gw_reader reader, char *text, size_t capacity, size_t *length), reader, text, capacity, length)
EXPORT(reader_token, (const gw_options *options, char *text, size_t capacity, size_t *length), options, text, capacity, length)
EXPORT(serve, (const char *checkpoint, const gw_options *options, gw_request *request), checkpoint, options, request)
EXPORT(locate, (const gw_options *options, char *text, size_t capacity, size_t *length), options, text, capacity, length)
EXPORT(key_exchange, (const char *private_key, const char *peer_key, char *text, size_t capacity, size_t *length),
       private_key, peer_key, text, capacity, length)
EXPORT(run_scheduler, (const gw_options *options, gw_request *request), options, request)
EXPORT(run_server, (const gw_options *options, gw_request *request), options, request)
EXPORT(drain, (void))
EXPORT(shutdown, (gw_request *request), request)
EXPORT(quiesce, (int32_t flush), flush)
