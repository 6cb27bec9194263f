/* gradwire: a parameter server for distributed training. This header is the
 * reference for libgradwire.so.
 *
 * Order of calls:
 *
 *     gw_store_create                  once for each store
 *     gw_init                          once for each key, on every worker
 *     gw_push, gw_pull, ...            each returns a request at once
 *     gw_wait, gw_release              once for each request
 *     gw_store_close
 *
 * Rules that hold for every function:
 *
 * - Any thread may call it. It blocks only where its comment says "Blocks", and
 *   while its store is in a save, load or join.
 * - It returns a status. After a failure, gw_last_error has the message.
 * - Handles are never reused, so a stale one is GW_ERR_ARGUMENT. 0 is no handle.
 * - Structs begin with their size, so that later releases can add fields. In an
 *   array, the first element's size is the stride. A field that the library does
 *   not know is GW_ERR_ARGUMENT, unless it is zero.
 * - Structs, shapes and strings are read during the call only. Tensor data is
 *   borrowed until the request completes, which it does exactly once, after the
 *   library has stopped touching that memory.
 * - Where a function takes `gw_request *request`, NULL makes the call block and
 *   return the request's own status.
 * - It leaves the caller's signal handlers, signal mask and resource limits as they
 *   were. A signal for the calling thread is handled within 50 ms, or when the call
 *   returns. The library's own threads take none.
 * - In a child forked after the library was loaded, it returns GW_ERR_FORK.
 */
#ifndef GRADWIRE_H
#define GRADWIRE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ------------------------------------------------------------- */

typedef int32_t gw_status;
enum {
  GW_OK = 0,
  GW_PENDING = 1, /* Not a failure: the wait ended before the request did. */

  /* The caller must act. */
  GW_ERR_ARGUMENT = 2,  /* Nothing was sent and no round was used. */
  GW_ERR_FORK = 3,      /* Called in a forked child. */
  GW_ERR_CANCELLED = 4, /* Ended by gw_cancel, or by closing its store. */
  GW_ERR_MISMATCH = 5,  /* Workers disagree. The stored value is unchanged. */

  /* Whoever starts the job must act. */
  GW_ERR_CONFIG = 6,
  GW_ERR_AUTH = 7,
  GW_ERR_RESOURCE = 8, /* Out of memory, descriptors or disk. */

  /* Another process must act. The store has failed, and later calls fail too. */
  GW_ERR_PEER_LOST = 9,
  GW_ERR_TIMEOUT = 10,

  /* gradwire's maintainers must act. */
  GW_ERR_INTERNAL = 11
};

/* The message of this thread's latest failure, valid until its next call. */
const char *gw_last_error(void);

/* Functions that return text write at most `capacity` bytes, NUL included, and
 * set *length (if not NULL) to the whole text's length without the NUL. */

/* A JSON object: "version", "protocol", "kernels" and "rdma". */
gw_status gw_build_info(char *text, size_t capacity, size_t *length);

/* ---- Keys and tensors --------------------------------------------------- */

typedef int32_t gw_dtype;
enum {
  GW_FLOAT32 = 1,
  GW_FLOAT64 = 2,
  GW_FLOAT16 = 3,
  GW_BFLOAT16 = 4,
  GW_INT8 = 5,
  GW_UINT8 = 6,
  GW_INT32 = 7,
  GW_INT64 = 8,
  GW_INT16 = 9,
  GW_BOOL = 10
};

/* A contiguous row-major array in host memory, aligned to its element size. */
typedef struct gw_tensor {
  size_t struct_size;
  void *data;           /* May be NULL if there are no elements. */
  const int64_t *shape; /* May be NULL if ndim is 0. */
  int32_t ndim;         /* At most 32. */
  gw_dtype dtype;
} gw_tensor;

/* A string key if `name` is not NULL, else an integer key. 3 and "3" differ. */
typedef struct gw_key {
  size_t struct_size;
  const char *name; /* NUL-terminated, at most 1024 bytes. */
  int64_t number;
} gw_key;

/* ---- Requests ----------------------------------------------------------- */

typedef uint64_t gw_request;

/* Blocks for up to `timeout` seconds (negative: until the request completes,
 * which it does by its store's deadline at the latest). Returns the request's
 * status, or GW_PENDING, which cancels nothing. May be called again. */
gw_status gw_wait(gw_request request, double timeout);

/* The request's status, or GW_PENDING. */
gw_status gw_test(gw_request request);

/* Completes a pending request with GW_ERR_CANCELLED. Cancelling anything but a
 * read, a save or a publish also fails its store: peers may hold a part of it. */
gw_status gw_cancel(gw_request request);

/* Frees the handle. A pending request goes on, and still borrows its tensors
 * until a barrier or close completes. Those report its failure, if it fails. */
gw_status gw_release(gw_request request);

/* A completion queue lets one thread learn of many requests' completion. */
typedef uint64_t gw_queue;
gw_status gw_queue_create(gw_queue *queue);
gw_status gw_queue_destroy(gw_queue queue);

/* Puts the request's handle on the queue once it has completed. */
gw_status gw_queue_watch(gw_queue queue, gw_request request);

/* Blocks for up to `timeout` seconds (negative: no limit). Returns GW_OK with a
 * completed request, GW_PENDING, or GW_ERR_CANCELLED if the queue was destroyed
 * meanwhile. */
gw_status gw_queue_next(gw_queue queue, double timeout, gw_request *request);

/* ---- Stores ------------------------------------------------------------- */

typedef uint64_t gw_store;

#define GW_UNSET (-1)

/* Start from GW_OPTIONS_INIT. A field left GW_UNSET or NULL comes from the
 * environment. Passing NULL for the whole struct leaves every field unset. */
typedef struct gw_options {
  size_t struct_size;
  const char *rendezvous; /* "tcp://HOST:PORT" or "file:///SHARED/PATH". */
  const char *token;
  double timeout; /* Seconds to wait for live peers. */
  int32_t rank;
  int32_t num_workers;
  int32_t num_servers;

  /* Nonzero makes a job that belongs to this store and to those made with it as
   * their `parent`: it takes no rank, size or rendezvous from the environment,
   * and ends when they have all closed. Its rank 0 may ask for port 0, and pass
   * on what gw_store_rendezvous returns. */
  int32_t private_job;
  gw_store parent; /* Nonzero: be a customer of the same node as this store. */

  int64_t customer_id;  /* By default 0, 1, ... on each node. */
  const int32_t *ranks; /* The members, in order. By default every worker. */
  size_t num_ranks;

  /* Not NULL makes a group for collectives and barriers alone. It has no keys,
   * and this name identifies it, in a space apart from customer IDs. */
  const char *group_name;

  int32_t deterministic; /* Nonzero sums pushes in rank order. */
  int32_t staleness;     /* "dist_async" only. GW_UNSET is unbounded. */

  /* Nonzero lets the store outlive any of its workers, and take replacements. It
   * needs dedicated servers, or three workers. See "Elastic stores". */
  int32_t elastic;

  /* Zeros. They leave no padding, in which a later field could go unnoticed. */
  int32_t reserved[3];
} gw_options;

#define GW_OPTIONS_INIT                                                      \
  {sizeof(gw_options), NULL, NULL, GW_UNSET, GW_UNSET, GW_UNSET, GW_UNSET, 0, \
   0, GW_UNSET, NULL, 0, NULL, 0, GW_UNSET, GW_UNSET, {0, 0, 0}}

/* `type` is "local", "dist_sync" or "dist_async". Blocks until every process of
 * the job has joined. */
gw_status gw_store_create(const char *type, const gw_options *options,
                          gw_store *store);

/* gw_store_create without the wait. The store takes data calls once the request
 * has succeeded. It must be closed even if the request fails. */
gw_status gw_store_open(const char *type, const gw_options *options,
                        gw_store *store, gw_request *request);

/* Blocks until the servers have this store's pushes, cancels its other
 * requests, and tells the members that it has left. It waits for no other
 * worker's calls. It frees the handle, even if it returns a mismatch or a failed
 * request that nobody has been told of. */
gw_status gw_store_close(gw_store store);

/* gw_store_close without the wait. Cancelling the request gives up on the pushes
 * that remain. The handle must still be closed, which returns the same status. */
gw_status gw_store_leave(gw_store store, gw_request *request);

/* Fails the store and its pending requests at once, with `reason`, which peers
 * that need this worker are also told. The store must still be closed. */
gw_status gw_store_abort(gw_store store, const char *reason);

/* Changes how long this store's requests, pending ones too, wait for live peers.
 * `timeout` is in seconds, and above 0. */
gw_status gw_set_timeout(gw_store store, double timeout);
gw_status gw_get_timeout(gw_store store, double *timeout);

/* This worker's position among the store's members, and their number. An elastic
 * store counts every rank up to GRADWIRE_MAX_WORKERS, vacant or not. */
gw_status gw_rank(gw_store store, int32_t *rank);
gw_status gw_num_workers(gw_store store, int32_t *count);
/* The dedicated servers that the job formed with: 0 when the workers embed them. */
gw_status gw_num_servers(gw_store store, int32_t *count);
gw_status gw_customer_id(gw_store store, int64_t *customer_id);

/* The job's rendezvous address, with the port that was bound. */
gw_status gw_store_rendezvous(gw_store store, char *text, size_t capacity,
                              size_t *length);

/* A JSON object of the node's counters: "bytes_sent" and "bytes_received" (wire
 * bytes to and from other nodes), "stored_bytes" (values on its embedded
 * server), "mapped_bytes", "reconnections" (data connections that replaced a
 * dropped one), "links" (each open link's transport, under its peer's name, to
 * which further links to that peer add " #2" and so on), "encrypted" (whether
 * each of those links is), "shared_bytes" (memory that it
 * shares with this host's peers), and "direct_reads" (for each such peer, whether
 * the kernel lets this process read it). Bytes count however they travelled.
 * "copies" is the fewest in-sync copies of any partition of a replicated store,
 * or 1, and "failovers" counts the times that a lost server's work was taken over. */
gw_status gw_stats(gw_store store, char *text, size_t capacity, size_t *length);

/* ---- Memory ------------------------------------------------------------- */

/* Zeroed, page-aligned memory that the job's processes on this host use where
 * it lies, which makes calls on it faster. It is ordinary memory too, and lasts
 * until gw_free, even if the store closes first.
 *
 * A process shares at most half of the host's or its cgroup's memory with a job.
 * Beyond that, or when memory is short, the result is not shared, and works the same.
 *
 * A forked child has it as it was at the fork, like any other memory. For that,
 * fork() first copies it. */
gw_status gw_alloc(gw_store store, size_t bytes, void **out);

/* Gives it back to the system. No request may still be using it. NULL does nothing. */
gw_status gw_free(void *pointer);

/* ---- Keys' values ------------------------------------------------------- */

/* These take `count` keys and as many tensors. One worker's calls on one key
 * take effect in call order. Among different keys, higher priority goes first. */

/* Every worker calls it, and rank 0's value is stored. Rank 0 does not wait for
 * the others. On an existing key it checks shape and dtype, and changes nothing. */
gw_status gw_init(gw_store store, size_t count, const gw_key *keys,
                  const gw_tensor *values, gw_request *request);

/* Contributes to each key's next round. Values of a repeated key are summed
 * first. Completes once the values may be reused; that waits for other workers
 * only when this one is two rounds ahead. A push that returns GW_ERR_MISMATCH,
 * for its own round or an earlier one, has still used its round.
 *
 * "dist_async" has no rounds: each chunk is applied on arrival, by the key's
 * optimizer or else by adding it, and the request completes once all are. */
gw_status gw_push(gw_store store, size_t count, const gw_key *keys,
                  const gw_tensor *values, int32_t priority,
                  gw_request *request);

/* Reads each key's value after the round of this worker's last push. Every
 * output of a repeated key is filled. In "dist_async" it reads the present
 * value, which includes this worker's earlier pushes. */
gw_status gw_pull(gw_store store, size_t count, const gw_key *keys,
                  const gw_tensor *outs, int32_t priority, gw_request *request);

/* Push, then pull, in one round trip. NULL `outs` writes over the values. */
gw_status gw_pushpull(gw_store store, size_t count, const gw_key *keys,
                      const gw_tensor *values, const gw_tensor *outs,
                      int32_t priority, gw_request *request);

/* The dtype and shape of a key that this worker has initialized. `shape` has
 * room for GW_MAX_NDIM numbers. */
#define GW_MAX_NDIM 32
gw_status gw_key_info(gw_store store, const gw_key *key, gw_dtype *dtype,
                      int32_t *ndim, int64_t *shape);

/* Completes this worker's earlier requests, then waits for all members. */
gw_status gw_barrier(gw_store store, gw_request *request);

/* Ends this worker's step, and completes once the servers have its pushes.
 * Rounds of the step that it did not push to count it as zeros. */
gw_status gw_send_barrier(gw_store store, gw_request *request);

/* Completes once this worker's earlier pulls have, and reports a failed request
 * that nobody has been told of. */
gw_status gw_fetch_barrier(gw_store store, gw_request *request);

/* For a caller that will wait for its next push or pull of `keys` before it makes
 * another. GW_ERR_ARGUMENT means that "max_grad_norm" would hold that call until
 * a later push. A call with no request makes this check itself. */
gw_status gw_check_wait(gw_store store, size_t count, const gw_key *keys,
                        int32_t pushes, int32_t pulls);

/* ---- Rows and tables ---------------------------------------------------- */

enum {
  GW_ZEROS = 0,
  GW_UNIFORM = 1, /* From mean - scale to mean + scale. */
  GW_NORMAL = 2   /* With a standard deviation of scale. */
};

/* Start from GW_TABLE_INIT, and set `dim`. A limit of 0 is no limit. */
typedef struct gw_table_options {
  size_t struct_size;
  int64_t dim;    /* Elements in a row, from 1 to GW_MAX_ROW_ELEMENTS. */
  int64_t height; /* Ids must be from 0 to height - 1. 0 allows any int64. */

  /* A row's first value depends on these four and its id alone. Rank 0's seed is
   * used. GW_RANDOM_SEED draws one, which differs between tables, and between
   * runs unless the store is deterministic. */
  double mean;
  double scale;
  uint64_t seed;
  int32_t initializer;

  /* Nonzero makes room at the budget by dropping the rows that were pushed
   * longest ago. With 0, a push that does not fit is GW_ERR_RESOURCE. */
  int32_t evict;
  int64_t max_rows; /* The budget, of which each server gets an equal share. */
  int64_t max_bytes;
  int64_t max_age; /* A row is dropped after this many rounds without a push. */

  /* Above 1, an id reads as zeros and its gradients are dropped until it has
   * occurred this many times in pushes. */
  int64_t admit_after;

  /* What the servers store weights as: GW_FLOAT32 (or 0), GW_FLOAT16 or
   * GW_BFLOAT16. Calls take and give float32 in any case. */
  int32_t dtype;
  /* Bytes in memory, of which each server gets an equal share. The other rows go
   * under GRADWIRE_STORAGE. If a server lacks that, it is GW_ERR_CONFIG. */
  int64_t max_memory;
} gw_table_options;

#define GW_RANDOM_SEED UINT64_C(0xffffffff7fffffff)
#define GW_TABLE_INIT                                                       \
  {sizeof(gw_table_options), 0, 0, 0.0, 1.0, GW_RANDOM_SEED, GW_ZEROS, 0, 0, \
   0, 0, 0, GW_FLOAT32, 0}
#define GW_MAX_ROW_ELEMENTS 16384

/* gw_init for a hash table of rows, which is sharded over the servers by id. A
 * row takes memory from its first push, and reads as its first value until then.
 * gw_key_info gives a table's shape as {0, dim}. */
gw_status gw_init_table(gw_store store, const gw_key *key,
                        const gw_table_options *options, gw_request *request);

/* These two take tables, and 2-D keys of up to GW_MAX_ROW_ELEMENTS columns. Each
 * key has a tensor of GW_INT64 ids, of any shape and in any order, and a tensor
 * of the key's dtype whose shape is that of the ids followed by the row's width.
 * An id travels once, however often it is repeated. */

/* gw_push for some rows. Those of a repeated id are summed, and a push of no rows
 * still counts for its round. Only the rows that some worker pushed change: by
 * the key's optimizer, or else by being replaced ("dist_async": added to). All
 * the pushes of one round must be of rows, or all of whole values. */
gw_status gw_row_sparse_push(gw_store store, size_t count, const gw_key *keys,
                             const gw_tensor *ids, const gw_tensor *rows,
                             int32_t priority, gw_request *request);

/* gw_pull for some rows, in the order asked. */
gw_status gw_row_sparse_pull(gw_store store, size_t count, const gw_key *keys,
                             const gw_tensor *ids, const gw_tensor *outs,
                             int32_t priority, gw_request *request);

/* The next three are kernels for embedding bags, and need no store. A step numbers
 * its ids, pulls the distinct ones, pools, scatters the gradient and pushes that. */

/* For each of `count` tensors of int64 ids, writes the found[i] distinct ones to
 * the start of distinct[i], in the order of their first occurrence. numbers[i],
 * of int32, gets each id's place there. All three have equally many elements. */
gw_status gw_distinct_ids(size_t count, const gw_tensor *ids,
                          const gw_tensor *distinct, const gw_tensor *numbers,
                          size_t *found);

enum {
  GW_POOL_SUM = 0,
  GW_POOL_MEAN = 1,
  GW_POOL_MAX = 2
};

/* Groups of rows, as in torch.nn.EmbeddingBag. Floats are all float32 or all float64. */
typedef struct gw_bags {
  size_t struct_size;
  int32_t mode;
  const gw_tensor *numbers; /* int32: each position's row, or below 0 for padding */
  const gw_tensor *offsets; /* int64: each bag's first position; NULL for equal bags */
  const gw_tensor *weights; /* one a position, with GW_POOL_SUM; or NULL */
  const gw_tensor *rows;    /* 2-D */
  const gw_tensor *pooled;  /* 2-D: a row for each bag */
  const gw_tensor *rows_gradient;    /* for gw_scatter_bags, or NULL */
  const gw_tensor *weights_gradient; /* likewise */
} gw_bags;

/* Fills each `pooled`. An empty bag gets zeros. */
gw_status gw_pool_bags(size_t count, const gw_bags *bags);

/* The backward pass, for which `pooled` holds its gradient. It adds to
 * `rows_gradient`, which several may share, and fills `weights_gradient`. */
gw_status gw_scatter_bags(size_t count, const gw_bags *bags);

/* One worker may call these four alone. They use no round and no optimizer, and
 * run after its earlier requests and the round of its last push. Its later calls
 * on the key take effect after them. */

/* Overwrites rows of a table or a 2-D key, and keeps their optimizer state. A
 * repeated id takes its last row. New ids skip admission. If they do not fit a
 * table that cannot evict, it is GW_ERR_RESOURCE and nothing is written. */
gw_status gw_set_rows(gw_store store, const gw_key *key, const gw_tensor *ids,
                      const gw_tensor *rows, gw_request *request);

/* Drops rows of a table with their state, as if they had never been pushed. */
gw_status gw_delete_rows(gw_store store, const gw_key *key,
                         const gw_tensor *ids, gw_request *request);

/* Blocks. Fills `ids` and `rows` with the next stored rows, in no set order, and
 * sets *count to their number, which is 0 at the end. *cursor starts as 0. */
gw_status gw_scan_rows(gw_store store, const gw_key *key, int64_t *cursor,
                       const gw_tensor *ids, const gw_tensor *rows,
                       size_t *count);

/* Changes what a table's rows read as while they are not stored. Of the options
 * it takes the initializer, mean, scale and seed. */
gw_status gw_set_initializer(gw_store store, const gw_key *key,
                             const gw_table_options *options,
                             gw_request *request);

/* Blocks until this worker's earlier requests have completed. JSON: "options"
 * (under their names above, with the initializer as "zeros", "uniform" or
 * "normal"), and over all servers: "rows", "candidates" (ids that are not yet
 * admitted), "evicted" and "bytes". */
gw_status gw_table_info(gw_store store, const gw_key *key, char *text,
                        size_t capacity, size_t *length);

/* ---- Optimizers --------------------------------------------------------- */

/* A hyperparameter. Booleans are 0 or 1. */
typedef struct gw_setting {
  size_t struct_size;
  const char *name;
  double value;
} gw_setting;

/* Every worker makes the same calls. Each push names the settings in force at its
 * caller, so a change applies from the next push. A push from a worker that has
 * not made the others' calls is GW_ERR_MISMATCH.
 *
 * NULL `keys` means every key, present and future. Other keys must have been
 * initialized. Only keys of floats can have an optimizer.
 *
 * `optimizer` is "sgd", "adam", "adamw", "sparse_adam", "adagrad",
 * "rowwise_adagrad", "rmsprop", "ftrl", or NULL for none. Settings have
 * torch.optim's names and defaults, with "beta1" and "beta2" for its betas, plus
 * "rescale_grad", "average" and "max_grad_norm". The last clips by one norm over
 * all keys that have it, so a pull waits until all are pushed, or are skipped by
 * gw_send_barrier, gw_barrier, a save or a load. See gw_check_wait.
 * New settings keep a key's state, and a new
 * optimizer resets it. The names that begin "mxnet." have MXNet's formulas and
 * settings, and are for gradwire.mxnet. */
gw_status gw_set_optimizer(gw_store store, const char *optimizer,
                           const gw_setting *settings, size_t num_settings,
                           const gw_key *keys, size_t count);
gw_status gw_set_learning_rate(gw_store store, double rate, const gw_key *keys,
                               size_t count);

/* JSON: {"class": NAME, "settings": {...}} for a key, or null if it has no
 * optimizer. A NULL key asks what future keys will get. */
gw_status gw_get_optimizer(gw_store store, const gw_key *key, char *text,
                           size_t capacity, size_t *length);

/* The servers keep planes of a key's shape: "value", "master" (the float32
 * weights of a 16-bit key) and the optimizer's state under torch.optim's names,
 * which is float32 for a 16-bit key. Row-wise state lacks the last dimension, and
 * tables have no planes. One worker may call these three alone. They run after
 * its earlier requests and the round of its last push, and its later calls on the
 * key take effect after them. In "dist_async" other workers' updates go on. */

/* Blocks. JSON: {"class": the optimizer that made the state or "", "steps": its
 * number of updates, "planes": [names]}. */
gw_status gw_state_info(gw_store store, const gw_key *key, char *text,
                        size_t capacity, size_t *length);

/* The plane "steps", a GW_INT64 of no dimensions, is the count that goes with the
 * planes of the same call. */
gw_status gw_read_state(gw_store store, const gw_key *key, size_t count,
                        const char *const *planes, const gw_tensor *outs,
                        gw_request *request);

/* Drops every plane but "value", then writes the planes given. `optimizer`
 * names the state's class, and is NULL if there is none. */
gw_status gw_write_state(gw_store store, const gw_key *key,
                         const char *optimizer, int64_t steps, size_t count,
                         const char *const *planes, const gw_tensor *values,
                         gw_request *request);

/* ---- Compression -------------------------------------------------------- */

/* A parameter as text, such as {"type", "topk"} or {"k", "0.01"}. */
typedef struct gw_parameter {
  size_t struct_size;
  const char *name;
  const char *value;
} gw_parameter;

/* Every worker makes the same calls. They apply from the next push.
 * docs/compression.md lists the codecs and their parameters. No parameters, or a
 * "type" of "none", turns compression off.
 *
 * A string key also stands for the GW_ALLREDUCE of that name, and may be given
 * before it is used. NULL `keys` means every key, present and future, and every
 * named all-reduce that is a sum or a mean of the types that can be compressed:
 * float32, float16 and bfloat16. Rows are never compressed.
 *
 * What a codec leaves out of a push is kept, and added to that key's next. New
 * parameters keep those residuals. Another codec drops them, and so does turning
 * compression off, at once if the key has no call pending. */
gw_status gw_set_gradient_compression(gw_store store,
                                      const gw_parameter *parameters,
                                      size_t num_parameters, const gw_key *keys,
                                      size_t count);

/* In the calls below, a string key also stands for the GW_ALLREDUCE of that
 * name, and a key that has a call pending is refused. */

/* For a step that is skipped. Residuals and momentum become what they were
 * before each key's last push, if that had the parameter "undo", and else zero.
 * Every worker calls it, once it has the result of that push. */
gw_status gw_undo_push(gw_store store, const gw_key *keys, size_t count);

/* JSON, in no order: [{"key": a string or an integer, "shape": [...]}] for what
 * has been compressed, in this run or in a checkpoint that was loaded. */
gw_status gw_residual_keys(gw_store store, char *text, size_t capacity,
                           size_t *length);

/* Blocks, and one worker may call it alone. Copies this worker's residual and
 * momentum, and the servers' residual, as `*length` opaque bytes. If `*length`
 * is above `capacity`, nothing was copied: call again with that much room. */
gw_status gw_read_residuals(gw_store store, const gw_key *key, void *data,
                            size_t capacity, size_t *length);

/* Restores them at the key's next push. Only the rank that read them takes the
 * worker's part. Another keeps its own if they are from the same push, and else
 * starts from zero. No bytes stand for zeros. */
gw_status gw_write_residuals(gw_store store, const gw_key *key,
                             const void *data, size_t length);

/* ---- Checkpoints -------------------------------------------------------- */

/* Every member calls these, and all get the same status. They are barriers, and
 * the store's other calls block until they complete. Rank 0's folder counts, and
 * only rank 0 needs to reach it. They cover values, tables, optimizers with their
 * state, and compression with its residuals. One that reports an earlier request's
 * failure does nothing else. They may outlast the timeout while they make progress.
 *
 * gw_save replaces an earlier checkpoint atomically. One that is cancelled counts
 * as not called, so the other members wait for this one's next.
 * gw_save_incremental writes only what has changed since this store's last save
 * to the folder, or everything where that is unknown or no smaller. gw_load verifies
 * everything before it changes anything, creates the keys that are missing, and
 * discards the rounds of its keys that only some members have pushed to. It
 * refuses a checkpoint that seems to have one of the store's keys under another
 * name. */
gw_status gw_save(gw_store store, const char *directory, gw_request *request);
gw_status gw_save_incremental(gw_store store, const char *directory,
                              gw_request *request);
gw_status gw_load(gw_store store, const char *directory, gw_request *request);

/* A save in two steps, and so with two requests. `fixed` completes once the servers
 * hold a snapshot, and the store's other calls then go on. `request` completes once
 * that is on disk. Either may be NULL, to wait for that step. The next save or load
 * waits for this one, and so does closing the store. */
gw_status gw_save_async(gw_store store, const char *directory, int32_t incremental,
                        gw_request *fixed, gw_request *request);

/* Verifies every byte of a checkpoint, with no job, and describes it in the JSON of
 * docs/checkpoints.md. It blocks meanwhile. */
gw_status gw_inspect(const char *directory, char *text, size_t capacity,
                     size_t *length);

/* ---- Collectives -------------------------------------------------------- */

/* With n members. In place means that a member's output is exactly the input that
 * it has for itself; no other overlap is allowed.
 *                            inputs              outputs                      */
enum {
  GW_ALLREDUCE = 1,      /*   1                   1                            */
  GW_BROADCAST = 2,      /*   1 at root, else 0   1                            */
  GW_ALLGATHER = 3,      /*   1                   n, which may differ in shape */
  GW_REDUCE = 4,         /*   1                   1 at root, else 0            */
  GW_REDUCE_SCATTER = 5, /*   n, which may differ 1                            */
  GW_GATHER = 6,         /*   1                   n at root, else 0            */
  GW_SCATTER = 7,        /*   n at root, else 0   1                            */
  GW_ALLTOALL = 8,       /*   n of any sizes      n of the matching sizes      */

  /* These two involve only the caller and `root`. They match by name, then by
   * order, need the same dtype and number of elements, and complete only once
   * matched. Barriers do not wait for them. */
  GW_SEND = 9,           /*   1                   0                            */
  GW_RECV = 10,          /*   0                   1; root may be GW_UNSET: any */

  /* Horovod's join: a GW_ALLREDUCE for a member that has run out of work. Until
   * all have called it, the member gives zeros to the others' uncompressed
   * all-reduces, and their other collectives are GW_ERR_MISMATCH. Each of those
   * calls renews its deadline. It has no name. */
  GW_STAND_IN = 11       /*   1                   1                            */
};

enum {
  GW_SUM = 0,
  GW_MEAN = 1, /* Rounds toward zero for integers. */
  GW_MIN = 2,
  GW_MAX = 3,
  GW_PROD = 4,
  GW_BAND = 5, /* The bitwise three take integers and bool only. */
  GW_BOR = 6,
  GW_BXOR = 7
};

typedef struct gw_collective_args {
  size_t struct_size;
  int32_t kind;
  int32_t op;   /* Ignored by kinds that do not reduce. */
  int32_t root; /* A position among the members. Ignored by kinds without one. */
  int32_t priority;
  const char *name; /* Calls match by name, then by order. May be NULL. */
  const gw_tensor *inputs;
  size_t num_inputs;
  const gw_tensor *outputs;
  size_t num_outputs;
} gw_collective_args;

/* Every member calls it. Reductions run in a fixed order (on one host, rank
 * order), so every member gets the same bytes, in every run on the same hosts.
 * If members disagree on anything but priority, all get GW_ERR_MISMATCH, no
 * output is written, and the store stays usable.
 *
 * A store's calls that share memory, which one of them writes, take effect in call
 * order. If their names differ, every member must make them in that order, or the
 * store fails. A send, a receive or an elastic store's all-reduce that shares
 * memory so with a pending call is GW_ERR_ARGUMENT, and so is the reverse. */
gw_status gw_collective(gw_store store, const gw_collective_args *args,
                        gw_request *request);

/* Blocks. It is gw_collective, gw_wait and gw_release in one cheaper call, for a
 * caller that must not block for long. If the collective ends within `timeout`
 * seconds, this returns its status and sets *request to 0. Otherwise it returns
 * GW_PENDING, and *request is the collective's, to wait for and release. A GW_RECV
 * whose source you need must use gw_collective. */
gw_status gw_collective_wait(gw_store store, const gw_collective_args *args,
                             double timeout, gw_request *request);

/* The position of the member that a GW_RECV came from, once it has succeeded. */
gw_status gw_source(gw_request request, int32_t *source);

/* ---- Elastic stores ----------------------------------------------------- */

/* When a worker of an elastic store dies or leaves, rounds, barriers, all-reduces,
 * inits, saves and loads go on with the others, who see no error. Its last push
 * is in all of its key or in none. The lowest rank that remains stands
 * in for rank 0. GW_ALLREDUCE is the only collective, and "dist_async" has none.
 *
 * A process that starts with a departed worker's rank is its replacement. Until
 * it joins, nobody waits for it: it may init, and pull chunks as they are at
 * that moment, and its barriers, saves and loads do nothing. The same holds for
 * a process with a new rank, below GRADWIRE_MAX_WORKERS.
 *
 * A worker that makes no call while at least half of the members wait for
 * GRADWIRE_STEP_TIMEOUT seconds is dropped, and its calls then fail with
 * GW_ERR_PEER_LOST. The default is shortly before the store's time-out. */

/* Makes a replacement a member from the others' next step, which begins when they
 * call gw_send_barrier. From there it makes the same calls as they do, and its
 * first pull gives that step's values. Its first push, all-reduce or
 * gw_send_barrier blocks to do this, if need be. For any other worker, and the
 * second time, it does nothing. */
gw_status gw_join(gw_store store, gw_request *request);

/* JSON, for any store: "elastic", "replacement" and "joined" (booleans), "step"
 * (the job's count of gw_send_barrier calls, in "dist_sync") and "present" (the
 * positions of the members that this worker has not heard to have departed). */
gw_status gw_membership(gw_store store, char *text, size_t capacity,
                        size_t *length);

/* ---- Dedicated roles ---------------------------------------------------- */

enum { GW_ROLE_WORKER = 1, GW_ROLE_SERVER = 2, GW_ROLE_SCHEDULER = 4 };

/* The role that GRADWIRE_SERVER_RANKS, GRADWIRE_ROLE or DMLC_ROLE gives this
 * process. By default it is a worker. Under the first, no process is the
 * scheduler: the lowest serving rank's server embeds it. */
gw_status gw_role(int32_t *role);

/* How many nodes have been lost, of the roles in a mask of GW_ROLE_*. It also
 * answers for a store that has failed. */
gw_status gw_num_dead_nodes(gw_store store, int32_t roles, int32_t *count);

/* Each runs its role in this process. The request completes when every worker
 * has finished, and fails if the job does. Cancelling it stops the role. */
gw_status gw_run_scheduler(const gw_options *options, gw_request *request);
gw_status gw_run_server(const gw_options *options, gw_request *request);

/* With GRADWIRE_JOIN=1, gw_run_server adds its server to a running job that is
 * replicated. gw_drain asks every server of this process to hand its copies
 * over and leave, and returns at once. Each server's request then completes:
 * with GW_OK once it has handed over, with GW_ERR_CANCELLED if its job is not
 * replicated or has yet to form, or with GW_ERR_RESOURCE if no other server can
 * take its keys. It may be called again, but not from a signal handler. */
gw_status gw_drain(void);

/* ---- Server programs ---------------------------------------------------- */

/* A server program is a dedicated server with its own updater, command handler
 * or both. The library calls no code of yours: your threads take events from a
 * queue, and answer each exactly once. A slow answer holds up only its own
 * chunk or command. */
typedef uint64_t gw_server;

enum {
  GW_EVENT_UPDATE = 1,
  GW_EVENT_COMMAND = 2
};

#define GW_MAX_COMMAND_BYTES 262144

/* What an event points to is yours until you answer it or close the server. */
typedef struct gw_event {
  size_t struct_size; /* Set it before gw_server_next. */
  uint64_t id;
  int64_t customer_id;
  int32_t kind;
  int32_t sender; /* A worker's rank in the job. GW_UNSET for a round's sum. */

  /* An update: change `value` in place. Both are 1-D slices of the flattened
   * key, from element `offset`. For a 16-bit key they are float32, and `value`
   * is a master copy. One chunk's updates come one at a time, in order. */
  gw_key key;
  int64_t offset;
  gw_tensor gradient;
  gw_tensor value;

  /* A command. */
  int32_t head;
  const void *body;
  size_t body_size;
} gw_event;

/* Starts the server. `events` is a mask of the GW_EVENT_* that you will take.
 * With GW_EVENT_UPDATE, your updater replaces the default (replace, or add) for
 * keys that have no optimizer. */
gw_status gw_server_open(const gw_options *options, int32_t events,
                         gw_server *server);

/* Blocks for up to `timeout` seconds (negative: no limit). Returns GW_OK with an
 * event, GW_PENDING, or GW_ERR_CANCELLED once the server has stopped, after
 * which gw_server_close tells why. */
gw_status gw_server_next(gw_server server, double timeout, gw_event *event);

/* Answers an event. `reply` is for a command, and is copied. A `failure` that
 * is not NULL fails that command alone with GW_ERR_ARGUMENT; for an update it
 * fails the store on every worker. */
gw_status gw_server_answer(gw_server server, uint64_t event_id,
                           const void *reply, size_t reply_size,
                           const char *failure);

/* The server's rank, or GW_PENDING until the job has formed. */
gw_status gw_server_rank(gw_server server, int32_t *rank);

/* Stops the server if it still runs, and frees the handle and every event.
 * Returns GW_OK if every worker had finished, and else the job's failure. */
gw_status gw_server_close(gw_server server);

#define GW_ALL_SERVERS (-1)

/* Sends a command to one dedicated server, or to all, and completes when they
 * have answered. `body` is copied. */
gw_status gw_send_command(gw_store store, int32_t server, int32_t head,
                          const void *body, size_t body_size,
                          gw_request *request);

/* Copies up to `capacity` bytes of a server's reply to a command that has
 * succeeded, and sets *size to the whole reply's. */
gw_status gw_command_reply(gw_request request, int32_t server, void *reply,
                           size_t capacity, size_t *size);

/* ---- Readers ------------------------------------------------------------ */

/* A named, contiguous array of any element type. Only its bytes are moved. */
typedef struct gw_array {
  size_t struct_size;
  const char *name;  /* UTF-8, at most 1024 bytes. */
  const char *dtype; /* Any name, such as "bfloat16". */
  void *data;        /* May be NULL if bytes is 0. */
  size_t bytes;
  const int64_t *shape; /* May be NULL if ndim is 0. */
  int64_t ndim;         /* At most 32. */
} gw_array;

/* Makes the arrays the store's next version, which readers fetch. Any one worker
 * calls it, and no other takes part. Versions count from 1. `*version` is set when
 * the request completes, and until then the arrays must not change. If a server
 * has no room, it returns GW_ERR_RESOURCE and readers still get the last version.
 * Cancelling it makes no version, unless it is too late and the request succeeds.
 * That fails the store only if a server does not answer within 2 s. */
gw_status gw_publish(gw_store store, size_t count, const gw_array *arrays,
                     int64_t *version, gw_request *request);

/* A reader reads one store from outside its job, and holds nobody up. Its
 * requests may be cancelled, and it stays usable after any failure. */
typedef uint64_t gw_reader;

/* Of the options it reads the rendezvous, the token, the timeout and the
 * customer ID (by default 0). It finds a job on this host as gw_survey does. The
 * request completes once the job has opened the store. With a request, the
 * reader must be closed even if that fails. */
gw_status gw_connect(const gw_options *options, gw_reader *reader,
                     gw_request *request);

/* Blocks until its requests have been cancelled, and frees the handle. */
gw_status gw_reader_close(gw_reader reader);

/* Fills the arrays with the newest version, and sets `*version`, which is
 * borrowed as they are. It reads them too, and gets only what differs.
 *
 * It returns GW_ERR_TIMEOUT if no version after `newer_than` appears within
 * `timeout` seconds (if negative, the reader's), and GW_ERR_MISMATCH if the
 * names, dtypes or shapes differ. Arrays may share all of their memory or none.
 * A failure leaves `*version` alone if nothing was written. Otherwise it sets it
 * to -1, and the arrays hold a mix of versions until a fetch succeeds. A timeout
 * or a mismatch that late is GW_ERR_PEER_LOST. */
gw_status gw_reader_fetch(gw_reader reader, size_t count, const gw_array *arrays,
                          int64_t newer_than, double timeout, int64_t *version,
                          gw_request *request);

/* Blocks as a fetch waits. The JSON has the newest "version", and its "arrays",
 * each with a "name", "dtype" and "shape". Each call may find a newer one. */
gw_status gw_reader_describe(gw_reader reader, int64_t newer_than, double timeout,
                             char *text, size_t capacity, size_t *length);

/* A JSON object: "bytes_sent", "bytes_received" (which is "bytes_from_servers"
 * and "bytes_from_readers"), "bytes_relayed", and "links", each with its "peer",
 * "address" and whether it is "encrypted". */
gw_status gw_reader_stats(gw_reader reader, char *text, size_t capacity,
                          size_t *length);

/* A JSON list of the store's keys and tables: integers in order, and then
 * strings in order. It blocks, and each call's length may differ. */
gw_status gw_reader_keys(gw_reader reader, char *text, size_t capacity,
                         size_t *length);

/* gw_key_info for a reader. It blocks unless the reader has lately used the key. */
gw_status gw_reader_key_info(gw_reader reader, const gw_key *key, gw_dtype *dtype,
                             int32_t *ndim, int64_t *shape);

/* gw_pull and gw_row_sparse_pull of what the servers hold now. In dist_sync a
 * pulled key is the value after one round, unless rows of it are written by id.
 * Every row is whole, and reading one neither admits nor ages it. The ids are
 * borrowed like the outputs, which are undefined after a failure. An argument
 * that does not fit its key fails the request before anything is written. */
gw_status gw_reader_pull(gw_reader reader, size_t count, const gw_key *keys,
                         const gw_tensor *outs, gw_request *request);
gw_status gw_reader_row_sparse_pull(gw_reader reader, size_t count,
                                    const gw_key *keys, const gw_tensor *ids,
                                    const gw_tensor *outs, gw_request *request);

/* The token that can only read. It is derived from the token of the options or
 * of GRADWIRE_TOKEN, or else from that of the job which gw_locate finds. */
gw_status gw_reader_token(const gw_options *options, char *text, size_t capacity,
                          size_t *length);

/* Serves a checkpoint to readers, with no job, and moves to each newer save in
 * its folder. Of the options it reads the token and the rendezvous, which is by
 * default a free port of loopback. It ends only if it is cancelled, or cannot begin. */
gw_status gw_serve(const char *checkpoint, const gw_options *options,
                   gw_request *request);

/* ---- Passing a token ---------------------------------------------------- */

/* X25519, for an adapter that must pass a token through a channel which others
 * can read. Every key is 64 hexadecimal digits, and `private_key` is random. With
 * a NULL `peer_key` it gives the public key. With a peer's public key, it gives
 * a key that only that peer can also derive. It does not prove who the peer is. */
gw_status gw_key_exchange(const char *private_key, const char *peer_key,
                          char *text, size_t capacity, size_t *length);

/* ---- Monitoring --------------------------------------------------------- */

/* Asks a running job what it is doing, without joining it. docs/monitoring.md
 * describes the JSON. Of the options it reads the rendezvous, the token and the
 * timeout (by default 5 s), and blocks for at most that long. With no rendezvous
 * here or in GRADWIRE_RENDEZVOUS, it asks the only job of this user whose
 * scheduler is on this host. Returns GW_ERR_PEER_LOST if no job is at the
 * rendezvous. Each call is a new survey, whose length may differ. */
gw_status gw_survey(const gw_options *options, char *text, size_t capacity,
                    size_t *length);

/* Finds a job as gw_survey does, and asks it nothing. The JSON has the
 * "rendezvous" and the "token" with which a process can join it. */
gw_status gw_locate(const gw_options *options, char *text, size_t capacity,
                    size_t *length);

/* For runtimes whose SIGINT handler only sets a flag, which a waiting main thread
 * never reads. It puts a counter in front of that handler, which still gets every
 * signal, and gives the count so far unless `count` is NULL. Call it again once
 * the handler may have been reinstalled. It leaves SIG_DFL and SIG_IGN alone, and
 * cannot fail, even in a forked child. */
gw_status gw_count_interrupts(uint32_t *count);

/* ---- Exit --------------------------------------------------------------- */

/* Closes every store and leaves every job. The request completes once no live
 * peer needs this process's servers or schedulers; cancelling it leaves at once.
 * An exit with status 0 does this by itself, and a failing exit waits for
 * nobody. New stores may be created afterwards. */
gw_status gw_shutdown(gw_request *request);

/* Blocks until no store or reader borrows the caller's memory: pushes are
 * delivered if `flush` is nonzero, and every other request is cancelled. They take
 * no more data calls. For runtimes that free their heap before the process exits. */
gw_status gw_quiesce(int32_t flush);

#ifdef __cplusplus
}
#endif

#endif /* GRADWIRE_H */
