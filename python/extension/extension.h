/* The C half of the Python package: gradwire.h for Python's objects. gradwire/_binding/extension.pyi is its reference.
 *
 * It uses Python 3.10's stable ABI, so one build serves every later release, and it links against nothing but
 * libgradwire. It takes only "plain" arguments, which the library can use as they are. For any other it raises NotPlain
 * before it has started anything, and Python then converts the argument or explains what is wrong with it. */
#ifndef GRADWIRE_EXTENSION_H
#define GRADWIRE_EXTENSION_H

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "gradwire.h"

/* From 3.13 on, the headers no longer rename these for PY_SSIZE_T_CLEAN, and older releases refuse a "#" without that.
 * Every release exports the new names, since they are in the stable ABI. */
#if PY_VERSION_HEX >= 0x030D0000
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define PyObject_CallFunction _PyObject_CallFunction_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT
PyAPI_FUNC(int) PyArg_ParseTuple(PyObject *args, const char *format, ...);
PyAPI_FUNC(PyObject *) PyObject_CallFunction(PyObject *callable, const char *format, ...);
PyAPI_FUNC(PyObject *) Py_BuildValue(const char *format, ...);
#endif

/* Python runs signal handlers only between calls, so no wait stays in the library for longer than this. */
#define SLICE_SECONDS 0.1

/* Evaluates a call of the library that may block, while other threads run. */
#define WITHOUT_GIL(call)                       \
  __extension__({                               \
    PyThreadState *saved = PyEval_SaveThread(); \
    gw_status outcome = (call);                 \
    PyEval_RestoreThread(saved);                \
    outcome;                                    \
  })

/* Defines a function of the module. Its table lists it with ENTRY. */
#define FUNCTION(name) static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *args)
#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

extern PyMethodDef bag_functions[], data_functions[], dlpack_functions[], memory_functions[], mxnet_functions[],
    reader_functions[], request_functions[], server_functions[], setting_functions[], store_functions[];

/* ---- module.c ---- */

/* abi.Layout, the second item of a view. */
extern PyObject *layout_type;

/* The exception for a status that this thread's latest call returned. */
PyObject *new_error(gw_status status);
/* These return NULL, with the exception set, for any status but GW_OK. */
PyObject *raise_status(gw_status status);
PyObject *none_or_raise(gw_status status);
PyObject *number_or_raise(gw_status status, long long number);

PyObject *tuple_of(const int64_t *numbers, int32_t count);

/* Raises NotPlain, in place of whatever an object raised to refuse its export. Returns false. */
bool decline(void);

/* ---- loan.c ---- */

/* The memory and the references that a call's arguments point into. Zero is an empty loan. */
typedef struct Hold *Loan;

/* Returns `bytes` of room that last until the loan ends, and keeps `owner`, which may be NULL, as long. */
void *loan_room(Loan *loan, PyObject *owner, size_t bytes);
void loan_end(Loan *loan);
/* A list or a tuple as a tuple that the loan owns, since another thread may change a list. */
PyObject *loan_items(Loan *loan, PyObject *sequence);

static inline bool is_list(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

/* Converters for "O&". The second gives NULL for None. */
int plain_int32(PyObject *number, void *out);
int optional_bytes(PyObject *given, void *out);

bool read_key(Loan *loan, PyObject *key, gw_key *out);
bool read_tensor(Loan *loan, PyObject *value, gw_tensor *out);

/* One key, or a list of them. The tensors that go with them are given in the same way. */
typedef struct Keys {
  gw_key *items;
  size_t count;
  bool listed;
} Keys;

bool read_keys(Loan *loan, PyObject *given, Keys *out);
bool read_keyed_tensors(Loan *loan, const Keys *keys, PyObject *given, gw_tensor **out);
/* Ids that are not int64 are left to Python, which widens or refuses them. */
bool read_keyed_ids(Loan *loan, const Keys *keys, PyObject *given, gw_tensor **out);
bool read_tensors(Loan *loan, PyObject *list, gw_tensor **out, size_t *count);

size_t element_bytes(gw_dtype dtype);
size_t element_count(const gw_tensor *tensor);

/* ---- dlpack.c ---- */

bool is_torch_tensor(PyObject *value);
bool read_torch_tensor(Loan *loan, PyObject *value, gw_tensor *out);

/* ---- requests.c ---- */

/* A handle of the library's, with what its request borrows. */
typedef struct Handle {
  PyObject_HEAD
  uint64_t value;
  Loan loan;
} Handle;

extern PyTypeObject *handle_type;
bool add_handle_type(PyObject *module);

/* A call that starts a request. Python passes a Handle to receive it, or none to wait for it. */
typedef struct Call {
  Handle *handle;
  gw_request request;
  Loan loan;
} Call;

/* Each of these ends the call. RUN evaluates `start`, which sets the call's request, and returns None or NULL. */
#define RUN(call, start) call_finish(call, WITHOUT_GIL(call_first_wait(call, start)))
PyObject *call_abandon(Call *call);

gw_status call_first_wait(Call *call, gw_status started);
PyObject *call_finish(Call *call, gw_status status);
/* Waits in slices while `status` is GW_PENDING. However that ends, the request has completed. */
bool await_request(gw_request request, gw_status status);

/* ---- stores.c ---- */

bool read_options(Loan *loan, PyObject *given, gw_options *out);

/* The room that is offered first. */
enum { TEXT_BYTES = 1024 };

/* Calls a function that fills a buffer until one is large enough. `context` holds its other arguments. */
typedef gw_status (*Filler)(const void *context, char *buffer, size_t capacity, size_t *length);
PyObject *read_bytes(Filler fill, const void *context, size_t capacity);
PyObject *read_text(Filler fill, const void *context, size_t capacity);

#endif
