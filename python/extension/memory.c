/* Memory by its address: the arena's, and that of the copies which Python makes. */
#include "buffer.h"

FUNCTION(gw_alloc) {
  gw_store store;
  Py_ssize_t bytes;
  void *memory = NULL;
  if (!PyArg_ParseTuple(args, "Kn", &store, &bytes)) return NULL;
  gw_status status = WITHOUT_GIL(gw_alloc(store, (size_t)bytes, &memory));
  return status == GW_OK ? PyLong_FromVoidPtr(memory) : raise_status(status);
}

FUNCTION(gw_free) {
  unsigned long long address;
  if (!PyArg_ParseTuple(args, "K", &address)) return NULL;
  return none_or_raise(WITHOUT_GIL(gw_free((void *)(uintptr_t)address)));
}

FUNCTION(address_of) {
  PyObject *array;
  Buffer buffer;
  /* NumPy exports any dtype as long as no format is asked for. */
  if (!PyArg_ParseTuple(args, "O", &array) || PyObject_GetBuffer(array, &buffer, BUFFER_STRIDES) != 0) return NULL;
  void *address = buffer.data;
  PyBuffer_Release(&buffer);
  return PyLong_FromVoidPtr(address);
}

FUNCTION(copy_memory) {
  unsigned long long target, source, bytes;
  if (!PyArg_ParseTuple(args, "KKK", &target, &source, &bytes)) return NULL;
  PyThreadState *saved = PyEval_SaveThread();
  if (bytes > 0) memmove((void *)(uintptr_t)target, (const void *)(uintptr_t)source, bytes);
  PyEval_RestoreThread(saved);
  return Py_NewRef(Py_None);
}

PyMethodDef memory_functions[] = {ENTRY(gw_alloc), ENTRY(gw_free), ENTRY(address_of), ENTRY(copy_memory), {0}};
