/* Publishing, and the calls of a reader. */
#include "extension.h"

/* ---- Versions ---- */

/* `given` is a tuple of arrays.Array. Python has prepared their memory, and keeps it alive. */
static bool read_arrays(Loan *loan, PyObject *given, gw_array **out, size_t *count) {
  *count = (size_t)PyTuple_Size(given);
  *out = loan_room(loan, given, *count * sizeof **out);
  if (*out == NULL) return false;
  for (size_t i = 0; i < *count; i++) {
    gw_array *array = *out + i;
    unsigned long long address, bytes;
    PyObject *lengths;
    *array = (gw_array){.struct_size = sizeof *array};
    if (!PyArg_ParseTuple(PyTuple_GetItem(given, (Py_ssize_t)i), "yyKKO!", &array->name, &array->dtype, &address, &bytes,
                          &PyTuple_Type, &lengths)) {
      return false;
    }
    array->data = (void *)(uintptr_t)address;
    array->bytes = bytes;
    array->ndim = PyTuple_Size(lengths);
    int64_t *shape = loan_room(loan, NULL, (size_t)array->ndim * sizeof *shape);
    if (shape == NULL) return false;
    for (Py_ssize_t axis = 0; axis < array->ndim; axis++) shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(lengths, axis));
    array->shape = shape;
  }
  return !PyErr_Occurred();
}

/* The library writes a version's number into a Handle, which the loan keeps for as long as the request. */
static int64_t *lend_version(Loan *loan, Handle *version) {
  return loan_room(loan, (PyObject *)version, 0) == NULL ? NULL : (int64_t *)&version->value;
}

FUNCTION(gw_publish) {
  Call call = {0};
  gw_store store;
  PyObject *given;
  Handle *version;
  gw_array *arrays;
  size_t count;
  int64_t *number;
  if (!PyArg_ParseTuple(args, "KO!O!|O!", &store, &PyTuple_Type, &given, handle_type, &version, handle_type, &call.handle) ||
      !read_arrays(&call.loan, given, &arrays, &count) || (number = lend_version(&call.loan, version)) == NULL) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_publish(store, count, arrays, number, &call.request));
}

FUNCTION(gw_reader_fetch) {
  Call call = {0};
  gw_reader reader;
  PyObject *given;
  int64_t newer_than, *number;
  double timeout;
  Handle *version;
  gw_array *arrays;
  size_t count;
  if (!PyArg_ParseTuple(args, "KO!LdO!", &reader, &PyTuple_Type, &given, &newer_than, &timeout, handle_type, &version) ||
      !read_arrays(&call.loan, given, &arrays, &count) || (number = lend_version(&call.loan, version)) == NULL) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_reader_fetch(reader, count, arrays, newer_than, timeout, number, &call.request));
}

typedef struct VersionQuery {
  gw_reader reader;
  int64_t newer_than;
  double timeout;
} VersionQuery;

static gw_status fill_description(const void *context, char *text, size_t capacity, size_t *length) {
  const VersionQuery *query = context;
  return gw_reader_describe(query->reader, query->newer_than, query->timeout, text, capacity, length);
}

/* Text that does not fit is asked for again. */
enum { LISTING_BYTES = 1 << 20 };

FUNCTION(gw_reader_describe) {
  VersionQuery query;
  if (!PyArg_ParseTuple(args, "KLd", &query.reader, &query.newer_than, &query.timeout)) return NULL;
  return read_text(fill_description, &query, LISTING_BYTES);
}

/* ---- Keys and rows ---- */

static gw_status fill_keys(const void *reader, char *text, size_t capacity, size_t *length) {
  return gw_reader_keys(*(const gw_reader *)reader, text, capacity, length);
}

FUNCTION(gw_reader_keys) {
  gw_reader reader;
  return PyArg_ParseTuple(args, "K", &reader) ? read_text(fill_keys, &reader, LISTING_BYTES) : NULL;
}

FUNCTION(gw_reader_pull) {
  Call call = {0};
  gw_reader reader;
  PyObject *given_keys, *given_outs;
  Keys keys;
  gw_tensor *outs;
  if (!PyArg_ParseTuple(args, "KOO", &reader, &given_keys, &given_outs) || !read_keys(&call.loan, given_keys, &keys) ||
      !read_keyed_tensors(&call.loan, &keys, given_outs, &outs)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_reader_pull(reader, keys.count, keys.items, outs, &call.request));
}

FUNCTION(gw_reader_row_sparse_pull) {
  Call call = {0};
  gw_reader reader;
  PyObject *given_keys, *given_ids, *given_outs;
  Keys keys;
  gw_tensor *ids, *outs;
  if (!PyArg_ParseTuple(args, "KOOO", &reader, &given_keys, &given_ids, &given_outs) ||
      !read_keys(&call.loan, given_keys, &keys) || !read_keyed_ids(&call.loan, &keys, given_ids, &ids) ||
      !read_keyed_tensors(&call.loan, &keys, given_outs, &outs)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_reader_row_sparse_pull(reader, keys.count, keys.items, ids, outs, &call.request));
}

/* ---- Life ---- */

FUNCTION(gw_connect) {
  Call call = {0};
  PyObject *given;
  Handle *reader;
  gw_options options;
  if (!PyArg_ParseTuple(args, "OO!", &given, handle_type, &reader) || !read_options(&call.loan, given, &options)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_connect(&options, &reader->value, &call.request));
}

/* It fails only for a reader that is closed already. */
FUNCTION(gw_reader_close) {
  gw_reader reader;
  if (!PyArg_ParseTuple(args, "K", &reader)) return NULL;
  WITHOUT_GIL(gw_reader_close(reader));
  return Py_NewRef(Py_None);
}

PyMethodDef reader_functions[] = {
    ENTRY(gw_publish),     ENTRY(gw_reader_fetch),           ENTRY(gw_reader_describe), ENTRY(gw_reader_keys),
    ENTRY(gw_reader_pull), ENTRY(gw_reader_row_sparse_pull), ENTRY(gw_connect),         ENTRY(gw_reader_close),
    {0}};
