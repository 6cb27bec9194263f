/* Handles, the wait of a blocking call, and completion queues. */
#include "extension.h"

#include <structmember.h>

PyTypeObject *handle_type;

static void handle_dealloc(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  loan_end(&((Handle *)self)->loan);
  PyObject_Free(self);
  Py_DECREF(type);
}

bool add_handle_type(PyObject *module) {
  static PyMemberDef members[] = {{"value", T_ULONGLONG, offsetof(Handle, value), READONLY, NULL}, {0}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, handle_dealloc}, {Py_tp_members, members}, {0}};
  static PyType_Spec spec = {"gradwire._binding.extension.Handle", sizeof(Handle), 0, Py_TPFLAGS_DEFAULT, slots};
  handle_type = (PyTypeObject *)PyType_FromSpec(&spec);
  return handle_type != NULL && PyModule_AddObjectRef(module, "Handle", (PyObject *)handle_type) == 0;
}

/* ---- Calls ---- */

gw_status call_first_wait(Call *call, gw_status started) {
  return started == GW_OK && call->handle == NULL ? gw_wait(call->request, SLICE_SECONDS) : started;
}

static gw_status cancel_and_wait(gw_request request) {
  gw_cancel(request);
  return gw_wait(request, -1);
}

bool await_request(gw_request request, gw_status status) {
  while (status == GW_PENDING) {
    if (PyErr_CheckSignals() != 0) {
      WITHOUT_GIL(cancel_and_wait(request));
      return false;
    }
    status = WITHOUT_GIL(gw_wait(request, SLICE_SECONDS));
  }
  if (status != GW_OK) raise_status(status);
  return status == GW_OK;
}

PyObject *call_finish(Call *call, gw_status status) {
  if (call->handle != NULL && status == GW_OK) {
    call->handle->value = call->request;
    call->handle->loan = call->loan;
    return Py_NewRef(Py_None);
  }
  bool succeeded = await_request(call->request, status);
  if (call->request != 0) gw_release(call->request);
  loan_end(&call->loan);
  return succeeded ? Py_NewRef(Py_None) : NULL;
}

PyObject *call_abandon(Call *call) {
  loan_end(&call->loan);
  return NULL;
}

/* ---- Requests ----
 *
 * Calls that return at once keep the GIL. Giving it up costs two thread switches whenever another thread wants it. */

FUNCTION(gw_wait) {
  Handle *handle;
  double seconds;
  if (!PyArg_ParseTuple(args, "O!d", handle_type, &handle, &seconds)) return NULL;
  gw_request request = handle->value;
  return PyLong_FromLong(seconds > 0 ? WITHOUT_GIL(gw_wait(request, seconds)) : gw_test(request));
}

/* It may have been released by another thread, which is no failure. */
FUNCTION(gw_cancel) {
  Handle *handle;
  if (!PyArg_ParseTuple(args, "O!", handle_type, &handle)) return NULL;
  gw_request request = handle->value;
  WITHOUT_GIL(gw_cancel(request));
  return Py_NewRef(Py_None);
}

FUNCTION(gw_release) {
  Handle *handle;
  if (!PyArg_ParseTuple(args, "O!", handle_type, &handle)) return NULL;
  gw_release(handle->value);
  loan_end(&handle->loan);
  return Py_NewRef(Py_None);
}

FUNCTION(gw_source) {
  Handle *handle;
  int32_t source = 0;
  if (!PyArg_ParseTuple(args, "O!", handle_type, &handle)) return NULL;
  gw_status status = gw_source(handle->value, &source);
  return number_or_raise(status, source);
}

/* ---- Queues ---- */

FUNCTION(gw_queue_create) {
  gw_queue queue = 0;
  if (!PyArg_ParseTuple(args, "")) return NULL;
  gw_status status = gw_queue_create(&queue);
  return number_or_raise(status, (long long)queue);
}

FUNCTION(gw_queue_destroy) {
  gw_queue queue;
  return PyArg_ParseTuple(args, "K", &queue) ? none_or_raise(gw_queue_destroy(queue)) : NULL;
}

FUNCTION(gw_queue_watch) {
  gw_queue queue;
  Handle *handle;
  if (!PyArg_ParseTuple(args, "KO!", &queue, handle_type, &handle)) return NULL;
  return none_or_raise(gw_queue_watch(queue, handle->value));
}

FUNCTION(gw_queue_next) {
  gw_queue queue;
  double seconds;
  gw_request request = 0;
  if (!PyArg_ParseTuple(args, "Kd", &queue, &seconds)) return NULL;
  gw_status status = gw_queue_next(queue, 0, &request);
  if (status == GW_PENDING) status = WITHOUT_GIL(gw_queue_next(queue, seconds, &request));
  return status == GW_PENDING ? Py_NewRef(Py_None) : number_or_raise(status, (long long)request);
}

FUNCTION(gw_count_interrupts) {
  uint32_t count = 0;
  if (!PyArg_ParseTuple(args, "")) return NULL;
  gw_status status = gw_count_interrupts(&count);
  return number_or_raise(status, count);
}

PyMethodDef request_functions[] = {
    ENTRY(gw_wait),          ENTRY(gw_cancel),      ENTRY(gw_release),    ENTRY(gw_source),           ENTRY(gw_queue_create),
    ENTRY(gw_queue_destroy), ENTRY(gw_queue_watch), ENTRY(gw_queue_next), ENTRY(gw_count_interrupts), {0}};
