/* Rows of 2-D keys and of tables, against answers worked out here. */
#define _XOPEN_SOURCE 700
#include "team.h"

enum { WIDTH = 2, MOST_IDS = 8 };

#define IDS(...) (const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)
#define ROWS(...) (float[]){__VA_ARGS__}

typedef gw_status (*row_call)(gw_store, size_t, const gw_key *, const gw_tensor *, const gw_tensor *, int32_t,
                              gw_request *);

static gw_status on_rows(row_call call, gw_store store, const char *name, const int64_t *ids, size_t count,
                         float *rows) {
  const gw_key key = named(name);
  const int64_t shape[] = {(int64_t)count, WIDTH};
  const gw_tensor id_tensor = {sizeof(gw_tensor), (void *)ids, shape, 1, GW_INT64};
  const gw_tensor row_tensor = {sizeof(gw_tensor), rows, shape, 2, GW_FLOAT32};
  return call(store, 1, &key, &id_tensor, &row_tensor, 0, NULL);
}

static int holds(gw_store store, const char *name, const int64_t *ids, size_t count, const float *expected) {
  float rows[MOST_IDS * WIDTH];
  OK(on_rows(gw_row_sparse_pull, store, name, ids, count, rows));
  for (size_t i = 0; i < count * WIDTH; i++) {
    if (rows[i] != expected[i]) return 0;
  }
  return 1;
}

static void init_matrix(team *job) {
  const gw_key key = named("matrix");
  const int64_t shape[] = {4, WIDTH};
  const gw_tensor value = {sizeof value, ROWS(0, 1, 2, 3, 4, 5, 6, 7), shape, 2, GW_FLOAT32};
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_init(job->workers[rank], 1, &key, &value, NULL));
}

static void init_table(team *job, const char *name, gw_table_options options) {
  const gw_key key = named(name);
  options.dim = WIDTH;
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_init_table(job->workers[rank], &key, &options, NULL));
}

static void rounds_replace_the_pushed_rows(team *job) {
  team_open(job, "dist_sync", GW_UNSET);
  init_matrix(job);
  OK(on_rows(gw_row_sparse_push, job->workers[0], "matrix", IDS(3, 1, 3), ROWS(1, 2, 10, 20, 100, 200)));
  OK(on_rows(gw_row_sparse_push, job->workers[1], "matrix", IDS(1), ROWS(5, 5)));
  CHECK(holds(job->workers[1], "matrix", IDS(3, 0, 1, 3), ROWS(101, 202, 0, 1, 15, 25, 101, 202)));

  OK(on_rows(gw_row_sparse_push, job->workers[0], "matrix", NULL, 0, NULL));
  OK(on_rows(gw_row_sparse_push, job->workers[1], "matrix", IDS(0), ROWS(8, 9)));
  CHECK(holds(job->workers[0], "matrix", IDS(0, 1, 2), ROWS(8, 9, 15, 25, 4, 5)));
  team_close(job);
}

static void tables_take_any_id(team *job) {
  char text[1024];
  gw_dtype dtype;
  int32_t ndim;
  int64_t shape[GW_MAX_NDIM];
  const gw_key key = named("table");
  const gw_setting rate = {sizeof rate, "lr", 0.5};
  gw_table_options options = GW_TABLE_INIT;
  options.initializer = GW_NORMAL, options.mean = 10, options.scale = 0;
  team_open(job, "dist_async", GW_UNSET);
  init_table(job, "table", options);
  OK(gw_key_info(job->workers[1], &key, &dtype, &ndim, shape));
  CHECK(dtype == GW_FLOAT32 && ndim == 2 && shape[0] == 0 && shape[1] == WIDTH);

  OK(on_rows(gw_row_sparse_push, job->workers[0], "table", IDS(INT64_MIN, INT64_MAX), ROWS(1, 2, 3, 4)));
  OK(gw_set_optimizer(job->workers[1], "sgd", &rate, 1, NULL, 0));
  OK(on_rows(gw_row_sparse_push, job->workers[1], "table", IDS(INT64_MAX), ROWS(2, 2)));
  CHECK(holds(job->workers[0], "table", IDS(INT64_MAX, -1, INT64_MIN), ROWS(12, 13, 10, 10, 11, 12)));
  OK(gw_table_info(job->workers[0], &key, text, sizeof text, NULL));
  CHECK(strstr(text, "\"rows\":2") != NULL && strstr(text, "\"normal\"") != NULL);
  team_close(job);
}

static void rows_are_stored_in_16_bits_unless_the_header_lacked_dtype(team *job) {
  team_open(job, "dist_sync", GW_UNSET);
  gw_table_options options = GW_TABLE_INIT;
  options.dim = WIDTH;
  options.dtype = GW_BFLOAT16;
  init_table(job, "narrow", options);
  options.struct_size = offsetof(gw_table_options, dtype);
  init_table(job, "wide", options);
  for (int rank = 0; rank < WORKERS; rank++) {
    OK(on_rows(gw_row_sparse_push, job->workers[rank], "narrow", IDS(rank), ROWS(257, 3)));
    OK(on_rows(gw_row_sparse_push, job->workers[rank], "wide", IDS(rank), ROWS(257, 3)));
  }
  CHECK(holds(job->workers[0], "narrow", IDS(1), ROWS(256, 3)));
  CHECK(holds(job->workers[0], "wide", IDS(1), ROWS(257, 3)));
  team_close(job);
}

static void a_full_table_refuses_new_rows(team *job) {
  float rows[MOST_IDS * WIDTH] = {0};
  gw_table_options options = GW_TABLE_INIT;
  options.max_rows = 2;
  team_open(job, "dist_async", GW_UNSET);
  init_table(job, "small", options);
  gw_store store = job->workers[0];
  OK(on_rows(gw_row_sparse_push, store, "small", IDS(0), ROWS(1, 2)));
  FAILS(on_rows(gw_row_sparse_push, store, "small", IDS(1, 2, 3, 4, 5, 6), rows), GW_ERR_RESOURCE, "small");
  OK(on_rows(gw_row_sparse_push, store, "small", IDS(0), ROWS(1, 2)));
  CHECK(holds(store, "small", IDS(0), ROWS(2, 4)));
  team_close(job);
}

static void bad_tables(gw_store store) {
  const gw_key key = named("bad"), matrix = named("matrix");
  gw_table_options options = GW_TABLE_INIT;
  FAILS(gw_init_table(store, &key, &options, NULL), GW_ERR_ARGUMENT, "dim");
  options.dim = GW_MAX_ROW_ELEMENTS + 1;
  FAILS(gw_init_table(store, &key, &options, NULL), GW_ERR_ARGUMENT, "dim");
  options.dim = WIDTH, options.initializer = 3;
  FAILS(gw_init_table(store, &key, &options, NULL), GW_ERR_ARGUMENT, "initializer");
  options.initializer = GW_ZEROS, options.max_rows = -1;
  FAILS(gw_init_table(store, &key, &options, NULL), GW_ERR_ARGUMENT, "max_rows");
  options.max_rows = 0;
  FAILS(gw_init_table(store, NULL, &options, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_init_table(store, &key, NULL, NULL), GW_ERR_ARGUMENT, "NULL");
  options.struct_size = 8;
  FAILS(gw_init_table(store, &key, &options, NULL), GW_ERR_ARGUMENT, "struct_size");
  FAILS(gw_table_info(store, &key, NULL, 0, NULL), GW_ERR_ARGUMENT, "bad");
  FAILS(gw_table_info(store, &matrix, NULL, 0, NULL), GW_ERR_ARGUMENT, "matrix");
}

static void bad_rows(gw_store store, row_call call) {
  float data[3] = {9, 9, 9};
  int64_t id = 0;
  const gw_key key = named("matrix");
  const int64_t fitting[] = {1, WIDTH}, too_wide[] = {1, WIDTH + 1};
  const gw_tensor ids = {sizeof ids, &id, &one, 1, GW_INT64}, narrow_ids = {sizeof ids, &id, &one, 1, GW_INT32};
  const gw_tensor rows = {sizeof rows, data, fitting, 2, GW_FLOAT32}, wide = {sizeof rows, data, too_wide, 2, GW_FLOAT32};
  FAILS(on_rows(call, store, "matrix", IDS(4), data), GW_ERR_ARGUMENT, "matrix");
  FAILS(on_rows(call, store, "matrix", IDS(-1), data), GW_ERR_ARGUMENT, "-1");
  FAILS(on_rows(call, store, "unknown", IDS(0), data), GW_ERR_ARGUMENT, "unknown");
  FAILS(on_rows(call, store, "matrix", NULL, 1, data), GW_ERR_ARGUMENT, "NULL");
  FAILS(call(store, 1, &key, &ids, &wide, 0, NULL), GW_ERR_ARGUMENT, "matrix");
  FAILS(call(store, 1, &key, &narrow_ids, &rows, 0, NULL), GW_ERR_ARGUMENT, "int32");
  FAILS(call(store, 1, &key, NULL, &rows, 0, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(call(store, 1, &key, &ids, NULL, 0, NULL), GW_ERR_ARGUMENT, "NULL");
  CHECK(data[0] == 9 && data[1] == 9 && data[2] == 9);
}

static void bad_arguments_use_no_round(team *job) {
  team_open(job, "dist_sync", GW_UNSET);
  init_matrix(job);
  bad_tables(job->workers[0]);
  bad_rows(job->workers[0], gw_row_sparse_push);
  bad_rows(job->workers[0], gw_row_sparse_pull);
  for (int rank = 0; rank < WORKERS; rank++) {
    OK(on_rows(gw_row_sparse_push, job->workers[rank], "matrix", IDS(2), ROWS(1, 3)));
  }
  CHECK(holds(job->workers[0], "matrix", IDS(0, 1, 2, 3), ROWS(0, 1, 2, 3, 2, 6, 6, 7)));
  team_close(job);
}

static void check_all(team *job) {
  rounds_replace_the_pushed_rows(job);
  tables_take_any_id(job);
  rows_are_stored_in_16_bits_unless_the_header_lacked_dtype(job);
  a_full_table_refuses_new_rows(job);
  bad_arguments_use_no_round(job);
}

int main(void) {
  on_both_layouts(check_all);
  return 0;
}
