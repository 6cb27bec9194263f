/* A store's life, its barriers and checkpoints, what it reports, and the process's roles and exit. */
#include "extension.h"

/* ---- Options ---- */

/* `given` is an abi.Options, whose fields are in the header's order. */
bool read_options(Loan *loan, PyObject *given, gw_options *out) {
  *out = (gw_options){.struct_size = sizeof *out};
  PyObject *ranks;
  if (!PyArg_ParseTuple(given, "O&O&diiiiKLO!O&iii", optional_bytes, &out->rendezvous, optional_bytes, &out->token,
                        &out->timeout, &out->rank, &out->num_workers, &out->num_servers, &out->private_job, &out->parent,
                        &out->customer_id, &PyTuple_Type, &ranks, optional_bytes, &out->group_name, &out->deterministic,
                        &out->staleness, &out->elastic)) {
    return false;
  }
  out->num_ranks = (size_t)PyTuple_Size(ranks);
  if (out->num_ranks == 0) return true;
  int32_t *members = loan_room(loan, NULL, out->num_ranks * sizeof *members);
  if (members == NULL) return false;
  for (size_t i = 0; i < out->num_ranks; i++) {
    if (!plain_int32(PyTuple_GetItem(ranks, (Py_ssize_t)i), &members[i])) return false;
  }
  out->ranks = members;
  return true;
}

/* ---- Text ---- */

PyObject *read_bytes(Filler fill, const void *context, size_t capacity) {
  for (;;) {
    char *buffer = PyMem_Malloc(capacity);
    if (buffer == NULL) return PyErr_NoMemory();
    size_t length = 0;
    gw_status status = WITHOUT_GIL(fill(context, buffer, capacity, &length));
    if (status != GW_OK || length < capacity) {
      PyObject *bytes = status == GW_OK ? PyBytes_FromStringAndSize(buffer, (Py_ssize_t)length) : raise_status(status);
      PyMem_Free(buffer);
      return bytes;
    }
    PyMem_Free(buffer);
    /* The next answer may be a little longer. */
    capacity = length + length / 8 + 1;
  }
}

PyObject *read_text(Filler fill, const void *context, size_t capacity) {
  PyObject *bytes = read_bytes(fill, context, capacity);
  PyObject *text = bytes == NULL ? NULL : PyUnicode_FromEncodedObject(bytes, "utf-8", "surrogateescape");
  Py_XDECREF(bytes);
  return text;
}

typedef struct StoreQuery {
  __typeof__(gw_stats) *function;
  gw_store store;
} StoreQuery;

static gw_status fill_from_store(const void *context, char *text, size_t capacity, size_t *length) {
  const StoreQuery *query = context;
  return query->function(query->store, text, capacity, length);
}

static PyObject *store_text(PyObject *args, __typeof__(gw_stats) function) {
  StoreQuery query = {.function = function};
  return PyArg_ParseTuple(args, "K", &query.store) ? read_text(fill_from_store, &query, TEXT_BYTES) : NULL;
}

FUNCTION(gw_store_rendezvous) { return store_text(args, gw_store_rendezvous); }
FUNCTION(gw_stats) { return store_text(args, gw_stats); }
FUNCTION(gw_reader_stats) { return store_text(args, gw_reader_stats); }
FUNCTION(gw_membership) { return store_text(args, gw_membership); }
FUNCTION(gw_residual_keys) { return store_text(args, gw_residual_keys); }

static gw_status fill_build_info(const void *Py_UNUSED(context), char *text, size_t capacity, size_t *length) {
  return gw_build_info(text, capacity, length);
}

FUNCTION(gw_build_info) { return PyArg_ParseTuple(args, "") ? read_text(fill_build_info, NULL, TEXT_BYTES) : NULL; }

static gw_status fill_survey(const void *options, char *text, size_t capacity, size_t *length) {
  return gw_survey(options, text, capacity, length);
}

static PyObject *read_about_job(PyObject *args, __typeof__(fill_survey) fill, size_t capacity) {
  Loan loan = NULL;
  PyObject *given;
  gw_options options;
  bool parsed = PyArg_ParseTuple(args, "O", &given) && read_options(&loan, given, &options);
  PyObject *text = parsed ? read_text(fill, &options, capacity) : NULL;
  loan_end(&loan);
  return text;
}

/* Text that does not fit costs a second survey. */
enum { SURVEY_BYTES = 1 << 20 };

FUNCTION(gw_survey) { return read_about_job(args, fill_survey, SURVEY_BYTES); }

static gw_status fill_location(const void *options, char *text, size_t capacity, size_t *length) {
  return gw_locate(options, text, capacity, length);
}

FUNCTION(gw_locate) { return read_about_job(args, fill_location, TEXT_BYTES); }

static gw_status fill_reader_token(const void *options, char *text, size_t capacity, size_t *length) {
  return gw_reader_token(options, text, capacity, length);
}

FUNCTION(gw_reader_token) { return read_about_job(args, fill_reader_token, TEXT_BYTES); }

static gw_status fill_key(const void *context, char *text, size_t capacity, size_t *length) {
  const char *const *keys = context;
  return gw_key_exchange(keys[0], keys[1], text, capacity, length);
}

FUNCTION(gw_key_exchange) {
  const char *keys[2];
  return PyArg_ParseTuple(args, "sz", &keys[0], &keys[1]) ? read_text(fill_key, keys, TEXT_BYTES) : NULL;
}

/* ---- Life ---- */

FUNCTION(gw_store_open) {
  Call call = {0};
  const char *type;
  PyObject *given;
  Handle *store;
  gw_options options;
  if (!PyArg_ParseTuple(args, "yOO!|O!", &type, &given, handle_type, &store, handle_type, &call.handle) ||
      !read_options(&call.loan, given, &options)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_store_open(type, &options, &store->value, &call.request));
}

/* Leaving has reported whatever these two would. */
FUNCTION(gw_store_close) {
  gw_store store;
  if (!PyArg_ParseTuple(args, "K", &store)) return NULL;
  WITHOUT_GIL(gw_store_close(store));
  return Py_NewRef(Py_None);
}

FUNCTION(gw_store_abort) {
  gw_store store;
  const char *reason;
  Py_ssize_t length;
  if (!PyArg_ParseTuple(args, "Ky#", &store, &reason, &length)) return NULL;
  WITHOUT_GIL(gw_store_abort(store, reason));
  return Py_NewRef(Py_None);
}

static PyObject *store_request(PyObject *args, __typeof__(gw_barrier) start) {
  Call call = {0};
  gw_store store;
  if (!PyArg_ParseTuple(args, "K|O!", &store, handle_type, &call.handle)) return NULL;
  return RUN(&call, start(store, &call.request));
}

FUNCTION(gw_store_leave) { return store_request(args, gw_store_leave); }
FUNCTION(gw_join) { return store_request(args, gw_join); }
FUNCTION(gw_barrier) { return store_request(args, gw_barrier); }
FUNCTION(gw_send_barrier) { return store_request(args, gw_send_barrier); }
FUNCTION(gw_fetch_barrier) { return store_request(args, gw_fetch_barrier); }

static PyObject *checkpoint(PyObject *args, __typeof__(gw_save) start) {
  Call call = {0};
  gw_store store;
  const char *directory;
  if (!PyArg_ParseTuple(args, "Ky|O!", &store, &directory, handle_type, &call.handle)) return NULL;
  return RUN(&call, start(store, directory, &call.request));
}

FUNCTION(gw_save) { return checkpoint(args, gw_save); }
FUNCTION(gw_save_incremental) { return checkpoint(args, gw_save_incremental); }
FUNCTION(gw_load) { return checkpoint(args, gw_load); }

/* It waits until the snapshot is fixed. The handle is for the rest. */
FUNCTION(gw_save_async) {
  Call fixed = {0};
  Handle *handle;
  gw_store store;
  gw_request written = 0;
  const char *directory;
  int incremental;
  if (!PyArg_ParseTuple(args, "KypO!", &store, &directory, &incremental, handle_type, &handle)) return NULL;
  PyObject *result = RUN(&fixed, gw_save_async(store, directory, incremental, &fixed.request, &written));
  if (result != NULL) {
    handle->value = written;
  } else if (written != 0) {
    gw_release(written);
  }
  return result;
}

static gw_status fill_inspection(const void *directory, char *text, size_t capacity, size_t *length) {
  return gw_inspect(directory, text, capacity, length);
}

/* Text that does not fit costs a second pass over the checkpoint. */
enum { INSPECTION_BYTES = 16 << 20 };

FUNCTION(gw_inspect) {
  const char *directory;
  return PyArg_ParseTuple(args, "y", &directory) ? read_text(fill_inspection, directory, INSPECTION_BYTES) : NULL;
}

/* ---- Numbers ---- */

static PyObject *store_number(PyObject *args, __typeof__(gw_rank) function) {
  gw_store store;
  int32_t number = 0;
  if (!PyArg_ParseTuple(args, "K", &store)) return NULL;
  gw_status status = WITHOUT_GIL(function(store, &number));
  return number_or_raise(status, number);
}

FUNCTION(gw_rank) { return store_number(args, gw_rank); }
FUNCTION(gw_num_workers) { return store_number(args, gw_num_workers); }
FUNCTION(gw_num_servers) { return store_number(args, gw_num_servers); }

FUNCTION(gw_customer_id) {
  gw_store store;
  int64_t id = 0;
  if (!PyArg_ParseTuple(args, "K", &store)) return NULL;
  gw_status status = WITHOUT_GIL(gw_customer_id(store, &id));
  return number_or_raise(status, id);
}

FUNCTION(gw_num_dead_nodes) {
  gw_store store;
  int32_t roles, count = 0;
  if (!PyArg_ParseTuple(args, "Ki", &store, &roles)) return NULL;
  gw_status status = WITHOUT_GIL(gw_num_dead_nodes(store, roles, &count));
  return number_or_raise(status, count);
}

FUNCTION(gw_set_timeout) {
  gw_store store;
  double seconds;
  if (!PyArg_ParseTuple(args, "Kd", &store, &seconds)) return NULL;
  return none_or_raise(WITHOUT_GIL(gw_set_timeout(store, seconds)));
}

FUNCTION(gw_get_timeout) {
  gw_store store;
  double seconds = 0;
  if (!PyArg_ParseTuple(args, "K", &store)) return NULL;
  gw_status status = WITHOUT_GIL(gw_get_timeout(store, &seconds));
  return status == GW_OK ? PyFloat_FromDouble(seconds) : raise_status(status);
}

/* ---- The process ---- */

FUNCTION(gw_role) {
  int32_t role = 0;
  if (!PyArg_ParseTuple(args, "")) return NULL;
  gw_status status = WITHOUT_GIL(gw_role(&role));
  return number_or_raise(status, role);
}

static PyObject *run_role(PyObject *args, __typeof__(gw_run_server) start) {
  Call call = {0};
  PyObject *given;
  gw_options options;
  if (!PyArg_ParseTuple(args, "O", &given) || !read_options(&call.loan, given, &options)) return call_abandon(&call);
  return RUN(&call, start(&options, &call.request));
}

FUNCTION(gw_run_server) { return run_role(args, gw_run_server); }
FUNCTION(gw_run_scheduler) { return run_role(args, gw_run_scheduler); }

FUNCTION(gw_serve) {
  Call call = {0};
  const char *checkpoint;
  PyObject *given;
  gw_options options;
  if (!PyArg_ParseTuple(args, "yO", &checkpoint, &given) || !read_options(&call.loan, given, &options)) return call_abandon(&call);
  return RUN(&call, gw_serve(checkpoint, &options, &call.request));
}

FUNCTION(gw_drain) { return PyArg_ParseTuple(args, "") ? none_or_raise(WITHOUT_GIL(gw_drain())) : NULL; }

FUNCTION(gw_shutdown) {
  Call call = {0};
  return PyArg_ParseTuple(args, "") ? RUN(&call, gw_shutdown(&call.request)) : NULL;
}

/* It runs at exit, where nobody could handle a failure. */
FUNCTION(gw_quiesce) {
  int flush;
  if (!PyArg_ParseTuple(args, "p", &flush)) return NULL;
  WITHOUT_GIL(gw_quiesce(flush));
  return Py_NewRef(Py_None);
}

PyMethodDef store_functions[] = {
    ENTRY(gw_store_rendezvous), ENTRY(gw_stats),         ENTRY(gw_membership),     ENTRY(gw_residual_keys),
    ENTRY(gw_build_info),       ENTRY(gw_survey),        ENTRY(gw_store_open),     ENTRY(gw_store_close),
    ENTRY(gw_store_abort),      ENTRY(gw_store_leave),   ENTRY(gw_join),           ENTRY(gw_barrier),
    ENTRY(gw_send_barrier),     ENTRY(gw_fetch_barrier), ENTRY(gw_save),           ENTRY(gw_load),
    ENTRY(gw_save_incremental), ENTRY(gw_save_async),    ENTRY(gw_inspect),
    ENTRY(gw_rank),             ENTRY(gw_num_workers),   ENTRY(gw_num_servers),    ENTRY(gw_customer_id),
    ENTRY(gw_num_dead_nodes),   ENTRY(gw_set_timeout),   ENTRY(gw_get_timeout),    ENTRY(gw_role),
    ENTRY(gw_run_server),       ENTRY(gw_run_scheduler), ENTRY(gw_shutdown),       ENTRY(gw_quiesce),
    ENTRY(gw_key_exchange),     ENTRY(gw_locate),        ENTRY(gw_drain),          ENTRY(gw_serve),
    ENTRY(gw_reader_stats),     ENTRY(gw_reader_token),  {0}};
