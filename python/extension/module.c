/* The module, and the exceptions that it raises. */
#include "extension.h"

PyObject *layout_type;
static PyObject *errors_by_status, *not_plain;

PyObject *new_error(gw_status status) {
  /* The message comes first: any allocation may run a finalizer that calls the library again. */
  const char *text = gw_last_error();
  PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
  if (message == NULL) return NULL;
  PyObject *number = PyLong_FromLong(status >= GW_ERR_ARGUMENT && status <= GW_ERR_INTERNAL ? status : GW_ERR_INTERNAL);
  PyObject *kind = number == NULL ? NULL : PyObject_GetItem(errors_by_status, number);
  PyObject *error = kind == NULL ? NULL : PyObject_CallFunctionObjArgs(kind, message, NULL);
  Py_XDECREF(kind);
  Py_XDECREF(number);
  Py_DECREF(message);
  return error;
}

PyObject *raise_status(gw_status status) {
  PyObject *error = new_error(status);
  if (error == NULL) return NULL;
  PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_DECREF(error);
  return NULL;
}

/* Not Py_RETURN_NONE: in some headers from 3.12 on it takes no reference, which older releases need. */
PyObject *none_or_raise(gw_status status) { return status == GW_OK ? Py_NewRef(Py_None) : raise_status(status); }

PyObject *number_or_raise(gw_status status, long long number) {
  return status == GW_OK ? PyLong_FromLongLong(number) : raise_status(status);
}

PyObject *tuple_of(const int64_t *numbers, int32_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int32_t i = 0; tuple != NULL && i < count; i++) {
    PyObject *number = PyLong_FromLongLong(numbers[i]);
    if (number == NULL || PyTuple_SetItem(tuple, i, number) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

bool decline(void) {
  PyObject *refusals[] = {PyExc_BufferError, PyExc_OverflowError, PyExc_RuntimeError, PyExc_TypeError, PyExc_ValueError};
  for (size_t i = 0; i < sizeof refusals / sizeof *refusals; i++) {
    if (PyErr_Occurred() && PyErr_ExceptionMatches(refusals[i])) PyErr_Clear();
  }
  if (!PyErr_Occurred()) PyErr_SetNone(not_plain);
  return false;
}

FUNCTION(bind) {
  PyObject *errors, *refusal, *layout;
  if (!PyArg_ParseTuple(args, "OOO", &errors, &refusal, &layout)) return NULL;
  errors_by_status = Py_NewRef(errors);
  not_plain = Py_NewRef(refusal);
  layout_type = Py_NewRef(layout);
  return Py_NewRef(Py_None);
}

FUNCTION(error) {
  int status;
  return PyArg_ParseTuple(args, "i", &status) ? new_error(status) : NULL;
}

static PyMethodDef functions[] = {ENTRY(bind), ENTRY(error), {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "extension", .m_size = -1, .m_methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit_extension(void) {
  PyMethodDef *tables[] = {bag_functions,    data_functions,    dlpack_functions, memory_functions,  mxnet_functions,
                           reader_functions, request_functions, server_functions, setting_functions, store_functions};
  PyObject *module = PyModule_Create(&definition);
  bool complete = module != NULL && add_handle_type(module);
  for (size_t i = 0; complete && i < sizeof tables / sizeof *tables; i++) {
    complete = PyModule_AddFunctions(module, tables[i]) == 0;
  }
  if (!complete) Py_CLEAR(module);
  return module;
}
