/* The buffer protocol, which joined the stable ABI in Python 3.11. Python 3.10 exports the same two functions over the
 * same struct, and its ABI is final. Only its headers hide them, so they are declared here. */
#ifndef GRADWIRE_BUFFER_H
#define GRADWIRE_BUFFER_H

#include "extension.h"

typedef struct Buffer {
  void *data;
  PyObject *owner;
  Py_ssize_t bytes;
  Py_ssize_t item_bytes;
  int read_only;
  int ndim;
  char *format;
  Py_ssize_t *shape;
  Py_ssize_t *strides;
  Py_ssize_t *suboffsets;
  void *internal;
} Buffer;

enum { BUFFER_FORMAT = 0x4, BUFFER_STRIDES = 0x18, BUFFER_C_CONTIGUOUS = 0x38 };

int PyObject_GetBuffer(PyObject *exporter, Buffer *buffer, int flags);
void PyBuffer_Release(Buffer *buffer);

#endif
