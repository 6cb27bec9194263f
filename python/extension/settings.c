/* What a store knows of its keys: their form, tables, optimizers with their state, and compression. */
#include "extension.h"

/* None stands for every key, as NULL does to the library. */
static bool read_optional_keys(Loan *loan, PyObject *given, Keys *out) {
  *out = (Keys){0};
  return given == Py_None || read_keys(loan, given, out);
}

/* Ends a call that has no request. */
static PyObject *finish(Loan *loan, PyObject *result) {
  loan_end(loan);
  return result;
}

/* ---- Queries ---- */

static PyObject *key_info(PyObject *args, __typeof__(gw_key_info) function) {
  Loan loan = NULL;
  gw_store store;
  PyObject *given;
  gw_key key;
  if (!PyArg_ParseTuple(args, "KO", &store, &given) || !read_key(&loan, given, &key)) return finish(&loan, NULL);
  gw_dtype dtype = 0;
  int32_t ndim = 0;
  int64_t shape[GW_MAX_NDIM];
  gw_status status = WITHOUT_GIL(function(store, &key, &dtype, &ndim, shape));
  return finish(&loan, status == GW_OK ? Py_BuildValue("iN", dtype, tuple_of(shape, ndim)) : raise_status(status));
}

FUNCTION(gw_key_info) { return key_info(args, gw_key_info); }
FUNCTION(gw_reader_key_info) { return key_info(args, gw_reader_key_info); }

typedef struct KeyQuery {
  __typeof__(gw_table_info) *function;
  gw_store store;
  const gw_key *key;
} KeyQuery;

static gw_status fill_from_key(const void *context, char *text, size_t capacity, size_t *length) {
  const KeyQuery *query = context;
  return query->function(query->store, query->key, text, capacity, length);
}

static PyObject *ask_about_key(PyObject *args, __typeof__(gw_table_info) function, __typeof__(read_text) read) {
  Loan loan = NULL;
  KeyQuery query = {.function = function};
  PyObject *given;
  Keys keys;
  if (!PyArg_ParseTuple(args, "KO", &query.store, &given) || !read_optional_keys(&loan, given, &keys)) {
    return finish(&loan, NULL);
  }
  query.key = keys.items;
  return finish(&loan, read(fill_from_key, &query, TEXT_BYTES));
}

static gw_status read_residuals(gw_store store, const gw_key *key, char *data, size_t capacity, size_t *length) {
  return gw_read_residuals(store, key, data, capacity, length);
}

FUNCTION(gw_table_info) { return ask_about_key(args, gw_table_info, read_text); }
FUNCTION(gw_get_optimizer) { return ask_about_key(args, gw_get_optimizer, read_text); }
FUNCTION(gw_state_info) { return ask_about_key(args, gw_state_info, read_text); }
FUNCTION(gw_read_residuals) { return ask_about_key(args, read_residuals, read_bytes); }

/* ---- Tables ---- */

/* The options are an abi.TableOptions, whose fields are in the header's order. */
static PyObject *configure_table(PyObject *args, __typeof__(gw_init_table) start) {
  Call call = {0};
  gw_store store;
  PyObject *given;
  gw_key key;
  gw_table_options table = {.struct_size = sizeof table};
  if (!PyArg_ParseTuple(args, "KO(LLddKiiLLLLiL)|O!", &store, &given, &table.dim, &table.height, &table.mean, &table.scale,
                        &table.seed, &table.initializer, &table.evict, &table.max_rows, &table.max_bytes, &table.max_age,
                        &table.admit_after, &table.dtype, &table.max_memory, handle_type, &call.handle) ||
      !read_key(&call.loan, given, &key)) {
    return call_abandon(&call);
  }
  return RUN(&call, start(store, &key, &table, &call.request));
}

FUNCTION(gw_init_table) { return configure_table(args, gw_init_table); }
FUNCTION(gw_set_initializer) { return configure_table(args, gw_set_initializer); }

/* ---- Optimizers ---- */

FUNCTION(gw_set_optimizer) {
  Loan loan = NULL;
  gw_store store;
  const char *optimizer;
  PyObject *pairs, *given_keys;
  Keys keys;
  if (!PyArg_ParseTuple(args, "KzO!O", &store, &optimizer, &PyTuple_Type, &pairs, &given_keys)) return NULL;
  size_t count = (size_t)PyTuple_Size(pairs);
  gw_setting *settings = loan_room(&loan, NULL, count * sizeof *settings);
  if (settings == NULL || !read_optional_keys(&loan, given_keys, &keys)) return finish(&loan, NULL);
  for (size_t i = 0; i < count; i++) {
    settings[i].struct_size = sizeof *settings;
    PyObject *pair = PyTuple_GetItem(pairs, (Py_ssize_t)i);
    if (!PyArg_ParseTuple(pair, "sd", &settings[i].name, &settings[i].value)) return finish(&loan, NULL);
  }
  gw_status status = WITHOUT_GIL(gw_set_optimizer(store, optimizer, settings, count, keys.items, keys.count));
  return finish(&loan, none_or_raise(status));
}

FUNCTION(gw_set_learning_rate) {
  Loan loan = NULL;
  gw_store store;
  double rate;
  PyObject *given;
  Keys keys;
  if (!PyArg_ParseTuple(args, "KdO", &store, &rate, &given) || !read_optional_keys(&loan, given, &keys)) {
    return finish(&loan, NULL);
  }
  return finish(&loan, none_or_raise(WITHOUT_GIL(gw_set_learning_rate(store, rate, keys.items, keys.count))));
}

/* A key, and some of its planes. */
typedef struct State {
  gw_key key;
  const char **names;
  gw_tensor *planes;
  size_t count;
} State;

static bool read_state(Loan *loan, PyObject *key, PyObject *names, PyObject *planes, State *out) {
  if (!read_key(loan, key, &out->key) || !read_tensors(loan, planes, &out->planes, &out->count)) return false;
  out->names = loan_room(loan, NULL, out->count * sizeof *out->names);
  if (out->names == NULL) return false;
  for (size_t i = 0; i < out->count; i++) {
    PyObject *name = PyTuple_GetItem(names, (Py_ssize_t)i);
    out->names[i] = name == NULL ? NULL : PyBytes_AsString(name);
    if (out->names[i] == NULL) return false;
  }
  return true;
}

FUNCTION(gw_read_state) {
  Call call = {0};
  gw_store store;
  PyObject *key, *names, *planes;
  State state;
  if (!PyArg_ParseTuple(args, "KOOO|O!", &store, &key, &names, &planes, handle_type, &call.handle) ||
      !read_state(&call.loan, key, names, planes, &state)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_read_state(store, &state.key, state.count, state.names, state.planes, &call.request));
}

FUNCTION(gw_write_state) {
  Call call = {0};
  gw_store store;
  PyObject *key, *names, *planes;
  const char *optimizer;
  int64_t steps;
  State state;
  if (!PyArg_ParseTuple(args, "KOO&LOO|O!", &store, &key, optional_bytes, &optimizer, &steps, &names, &planes, handle_type,
                        &call.handle) ||
      !read_state(&call.loan, key, names, planes, &state)) {
    return call_abandon(&call);
  }
  return RUN(&call,
             gw_write_state(store, &state.key, optimizer, steps, state.count, state.names, state.planes, &call.request));
}

/* ---- Compression ---- */

FUNCTION(gw_set_gradient_compression) {
  Loan loan = NULL;
  gw_store store;
  PyObject *pairs, *given_keys;
  Keys keys;
  if (!PyArg_ParseTuple(args, "KO!O", &store, &PyTuple_Type, &pairs, &given_keys)) return NULL;
  size_t count = (size_t)PyTuple_Size(pairs);
  gw_parameter *parameters = loan_room(&loan, NULL, count * sizeof *parameters);
  if (parameters == NULL || !read_optional_keys(&loan, given_keys, &keys)) return finish(&loan, NULL);
  for (size_t i = 0; i < count; i++) {
    parameters[i].struct_size = sizeof *parameters;
    PyObject *pair = PyTuple_GetItem(pairs, (Py_ssize_t)i);
    if (!PyArg_ParseTuple(pair, "yy", &parameters[i].name, &parameters[i].value)) return finish(&loan, NULL);
  }
  gw_status status = WITHOUT_GIL(gw_set_gradient_compression(store, parameters, count, keys.items, keys.count));
  return finish(&loan, none_or_raise(status));
}

FUNCTION(gw_undo_push) {
  Loan loan = NULL;
  gw_store store;
  PyObject *given;
  Keys keys;
  if (!PyArg_ParseTuple(args, "KO", &store, &given) || !read_optional_keys(&loan, given, &keys)) return finish(&loan, NULL);
  return finish(&loan, none_or_raise(WITHOUT_GIL(gw_undo_push(store, keys.items, keys.count))));
}

FUNCTION(gw_write_residuals) {
  Loan loan = NULL;
  gw_store store;
  PyObject *given;
  const char *data;
  Py_ssize_t length;
  gw_key key;
  if (!PyArg_ParseTuple(args, "KOy#", &store, &given, &data, &length) || !read_key(&loan, given, &key)) {
    return finish(&loan, NULL);
  }
  return finish(&loan, none_or_raise(WITHOUT_GIL(gw_write_residuals(store, &key, data, (size_t)length))));
}

PyMethodDef setting_functions[] = {
    ENTRY(gw_key_info),        ENTRY(gw_table_info),        ENTRY(gw_get_optimizer), ENTRY(gw_state_info),
    ENTRY(gw_read_residuals),  ENTRY(gw_init_table),        ENTRY(gw_set_initializer),
    ENTRY(gw_set_optimizer),   ENTRY(gw_set_learning_rate), ENTRY(gw_read_state),    ENTRY(gw_write_state),
    ENTRY(gw_set_gradient_compression), ENTRY(gw_undo_push), ENTRY(gw_write_residuals),
    ENTRY(gw_reader_key_info), {0}};
