/* Reads keys and tensors, and keeps what they point into alive. */
#include "buffer.h"

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "a buffer's shape is passed on as it is");

struct Hold {
  struct Hold *next;
  PyObject *owner;
  /* An export, which also keeps its owner from being resized. Unused while it has no owner. */
  Buffer buffer;
  int64_t room[];
};

void *loan_room(Loan *loan, PyObject *owner, size_t bytes) {
  struct Hold *hold = PyMem_Malloc(sizeof *hold + bytes);
  if (hold == NULL) return PyErr_NoMemory();
  hold->next = *loan;
  hold->owner = Py_XNewRef(owner);
  hold->buffer.owner = NULL;
  *loan = hold;
  return hold->room;
}

void loan_end(Loan *loan) {
  /* Dropping an owner may run any code, so the loan is emptied first. */
  struct Hold *hold = *loan;
  *loan = NULL;
  while (hold != NULL) {
    struct Hold *next = hold->next;
    if (hold->buffer.owner != NULL) PyBuffer_Release(&hold->buffer);
    Py_XDECREF(hold->owner);
    PyMem_Free(hold);
    hold = next;
  }
}

/* Hands a new reference over to the loan, and returns it. */
static PyObject *adopt(Loan *loan, PyObject *owned) {
  if (owned == NULL) return NULL;
  bool kept = loan_room(loan, owned, 0) != NULL;
  Py_DECREF(owned);
  return kept ? owned : NULL;
}

PyObject *loan_items(Loan *loan, PyObject *sequence) { return adopt(loan, PySequence_Tuple(sequence)); }

/* ---- Numbers and keys ---- */

static bool plain_int64(PyObject *number, int64_t *out) {
  if (!PyLong_CheckExact(number)) return decline();
  int overflow;
  *out = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow == 0 || decline();
}

int plain_int32(PyObject *number, void *out) {
  int64_t wide = 0;
  if (!plain_int64(number, &wide)) return false;
  *(int32_t *)out = (int32_t)wide;
  return wide == (int32_t)wide || decline();
}

int optional_bytes(PyObject *given, void *out) {
  *(const char **)out = given == Py_None ? NULL : PyBytes_AsString(given);
  return !PyErr_Occurred();
}

bool read_key(Loan *loan, PyObject *key, gw_key *out) {
  *out = (gw_key){.struct_size = sizeof *out};
  if (!PyUnicode_Check(key)) return plain_int64(key, &out->number);
  PyObject *encoded = adopt(loan, PyUnicode_AsEncodedString(key, "utf-8", "surrogateescape"));
  /* With no place for the length, a NUL inside the name is refused. */
  char *name;
  if (encoded == NULL || PyBytes_AsStringAndSize(encoded, &name, NULL) != 0) return decline();
  out->name = name;
  return true;
}

bool read_keys(Loan *loan, PyObject *given, Keys *out) {
  out->listed = is_list(given);
  if (out->listed && (given = loan_items(loan, given)) == NULL) return false;
  out->count = out->listed ? (size_t)PyTuple_Size(given) : 1;
  out->items = loan_room(loan, NULL, out->count * sizeof(gw_key));
  if (out->items == NULL) return false;
  for (size_t i = 0; i < out->count; i++) {
    if (!read_key(loan, out->listed ? PyTuple_GetItem(given, (Py_ssize_t)i) : given, &out->items[i])) return false;
  }
  return true;
}

/* ---- Tensors ---- */

size_t element_bytes(gw_dtype dtype) {
  switch (dtype) {
    case GW_FLOAT64:
    case GW_INT64:
      return 8;
    case GW_FLOAT32:
    case GW_INT32:
      return 4;
    case GW_FLOAT16:
    case GW_BFLOAT16:
    case GW_INT16:
      return 2;
    default:
      return 1;
  }
}

size_t element_count(const gw_tensor *tensor) {
  size_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; axis++) count *= (size_t)tensor->shape[axis];
  return count;
}

/* The dtype of a format of the struct module, or 0. One with a byte order is left to Python. */
static gw_dtype dtype_of_format(const char *format) {
  if (format == NULL || format[0] == '\0' || format[1] != '\0') return 0;
  static const char letters[] = "fdebBhilq?";
  static const gw_dtype dtypes[] = {GW_FLOAT32, GW_FLOAT64, GW_FLOAT16, GW_INT8,  GW_UINT8,
                                    GW_INT16,   GW_INT32,   GW_INT64,   GW_INT64, GW_BOOL};
  const char *letter = strchr(letters, format[0]);
  return letter == NULL ? 0 : dtypes[letter - letters];
}

/* A read-only buffer is left to Python even as an input: NumPy's scalars export any dtype as such bytes. */
static bool read_buffer(Loan *loan, PyObject *value, gw_tensor *out) {
  if (loan_room(loan, NULL, 0) == NULL) return false;
  Buffer *buffer = &(*loan)->buffer;
  if (PyObject_GetBuffer(value, buffer, BUFFER_C_CONTIGUOUS | BUFFER_FORMAT) != 0) {
    buffer->owner = NULL;
    return decline();
  }
  out->data = buffer->data;
  out->shape = (const int64_t *)buffer->shape;
  out->ndim = buffer->ndim;
  out->dtype = dtype_of_format(buffer->format);
  size_t size = element_bytes(out->dtype);
  bool fits = out->dtype != 0 && (size_t)buffer->item_bytes == size && (uintptr_t)buffer->data % size == 0;
  return (fits && !buffer->read_only) || decline();
}

/* A view is an address and a Layout, for memory that Python has prepared and keeps alive. */
static bool read_view(Loan *loan, PyObject *view, gw_tensor *out) {
  if (PyTuple_Size(view) != 2 || (PyObject *)Py_TYPE(PyTuple_GetItem(view, 1)) != layout_type) return decline();
  PyObject *layout = PyTuple_GetItem(view, 1), *lengths = PyTuple_GetItem(layout, 1);
  Py_ssize_t ndim = PyTuple_Size(lengths);
  int64_t *shape = ndim < 0 ? NULL : loan_room(loan, NULL, (size_t)ndim * sizeof *shape);
  if (shape == NULL) return false;
  for (Py_ssize_t axis = 0; axis < ndim; axis++) shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(lengths, axis));
  out->data = PyLong_AsVoidPtr(PyTuple_GetItem(view, 0));
  out->shape = shape;
  out->ndim = (int32_t)ndim;
  out->dtype = (gw_dtype)PyLong_AsLong(PyTuple_GetItem(layout, 0));
  return !PyErr_Occurred();
}

bool read_tensor(Loan *loan, PyObject *value, gw_tensor *out) {
  out->struct_size = sizeof *out;
  if (PyTuple_CheckExact(value)) return read_view(loan, value, out);
  return is_torch_tensor(value) ? read_torch_tensor(loan, value, out) : read_buffer(loan, value, out);
}

bool read_tensors(Loan *loan, PyObject *list, gw_tensor **out, size_t *count) {
  if (!is_list(list)) return decline();
  PyObject *items = loan_items(loan, list);
  if (items == NULL) return false;
  *count = (size_t)PyTuple_Size(items);
  *out = loan_room(loan, NULL, *count * sizeof **out);
  if (*out == NULL) return false;
  for (size_t i = 0; i < *count; i++) {
    if (!read_tensor(loan, PyTuple_GetItem(items, (Py_ssize_t)i), *out + i)) return false;
  }
  return true;
}

bool read_keyed_tensors(Loan *loan, const Keys *keys, PyObject *given, gw_tensor **out) {
  size_t count = 0;
  if (keys->listed) return read_tensors(loan, given, out, &count) && (count == keys->count || decline());
  *out = loan_room(loan, NULL, sizeof **out);
  return *out != NULL && read_tensor(loan, given, *out);
}

bool read_keyed_ids(Loan *loan, const Keys *keys, PyObject *given, gw_tensor **out) {
  if (!read_keyed_tensors(loan, keys, given, out)) return false;
  for (size_t i = 0; i < keys->count; i++) {
    if ((*out)[i].dtype != GW_INT64) return decline();
  }
  return true;
}
