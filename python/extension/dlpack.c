/* Reads DLPack: any producer's capsules, and torch's tensors through the table of C functions on their type. */
#include "extension.h"

enum { MAJOR_VERSION = 1, CPU = 1, READ_ONLY_OR_COPIED = 3 };
enum { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, BOOL = 6 };

typedef struct DLTensor {
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct DLVersionedTensor {
  uint32_t major, minor;
  void *manager, *deleter;
  uint64_t flags;
  DLTensor tensor;
} DLVersionedTensor;

typedef struct DLExchange {
  uint32_t major, minor;
  void *older, *allocate, *export_managed, *import_managed;
  /* What it fills in is valid only until Python next runs. */
  int (*describe)(void *object, DLTensor *out);
} DLExchange;

/* ---- torch ---- */

/* Set once the program has imported a torch that has the table. */
static const DLExchange *exchange;
static PyObject *tensor_type, *parameter_type, *is_neg, *storage_offset, *untyped_storage;

static PyObject *attribute(PyObject *owner, const char *name) {
  return owner == NULL || PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
}

static void find_torch(void) {
  PyObject *modules = PyImport_GetModuleDict();
  PyObject *tensor = attribute(PyDict_GetItemString(modules, "torch"), "Tensor");
  PyObject *capsule = attribute(tensor, "__dlpack_c_exchange_api__");
  const DLExchange *table = capsule == NULL ? NULL : PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (table != NULL && table->major == MAJOR_VERSION && table->describe != NULL) {
    tensor_type = Py_NewRef(tensor);
    parameter_type = attribute(PyDict_GetItemString(modules, "torch.nn"), "Parameter");
    is_neg = attribute(tensor, "is_neg");
    storage_offset = attribute(tensor, "storage_offset");
    untyped_storage = attribute(tensor, "untyped_storage");
    if (untyped_storage != NULL) exchange = table;
  }
  /* Without the table, Python reads the tensors. */
  PyErr_Clear();
  Py_XDECREF(capsule);
  Py_XDECREF(tensor);
}

/* Subclasses are left to Python, since one may stand for memory that it does not hold. */
bool is_torch_tensor(PyObject *value) {
  static bool looked;
  PyObject *type = (PyObject *)Py_TYPE(value);
  /* A buffer's type is told apart by its slot, which spares NumPy's users the search. */
  enum { GET_BUFFER_SLOT = 1 };
  if (!looked && PyType_GetSlot(Py_TYPE(value), GET_BUFFER_SLOT) == NULL) {
    looked = PyDict_GetItemString(PyImport_GetModuleDict(), "torch.nn") != NULL;
    if (looked) find_torch();
  }
  return exchange != NULL && (type == tensor_type || type == parameter_type);
}

static gw_dtype dtype_of(const DLTensor *tensor) {
  static const struct {
    uint8_t code, bits;
    gw_dtype dtype;
  } known[] = {{FLOAT, 32, GW_FLOAT32}, {FLOAT, 64, GW_FLOAT64}, {FLOAT, 16, GW_FLOAT16}, {BFLOAT, 16, GW_BFLOAT16},
               {INT, 8, GW_INT8},       {UINT, 8, GW_UINT8},     {INT, 16, GW_INT16},     {INT, 32, GW_INT32},
               {INT, 64, GW_INT64},     {BOOL, 8, GW_BOOL}};
  for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
    if (known[i].code == tensor->code && known[i].bits == tensor->bits && tensor->lanes == 1) return known[i].dtype;
  }
  return 0;
}

static bool is_row_major(const DLTensor *tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor->ndim - 1; axis >= 0 && tensor->strides != NULL; axis--) {
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride) return false;
    stride *= tensor->shape[axis];
  }
  return true;
}

/* DLPack cannot say that a view's elements are the negatives of its memory. */
static bool is_as_stored(PyObject *value) {
  PyObject *negated = PyObject_CallFunctionObjArgs(is_neg, value, NULL);
  bool as_stored = negated == Py_False;
  Py_XDECREF(negated);
  return as_stored;
}

/* A storage may have no memory, as one that FSDP has freed. A tensor's address is then its bare offset. */
static bool has_memory(PyObject *value, const gw_tensor *tensor) {
  PyObject *offset = PyObject_CallFunctionObjArgs(storage_offset, value, NULL);
  size_t elements = offset == NULL ? 0 : PyLong_AsSize_t(offset);
  Py_XDECREF(offset);
  return !PyErr_Occurred() && (uintptr_t)tensor->data != elements * element_bytes(tensor->dtype);
}

bool read_torch_tensor(Loan *loan, PyObject *value, gw_tensor *out) {
  if (!is_as_stored(value)) return decline();
  /* The loan keeps the storage and not the tensor: assigning to a tensor's `data` would free this memory. */
  PyObject *storage = PyObject_CallFunctionObjArgs(untyped_storage, value, NULL);
  if (storage == NULL) return decline();
  int64_t *shape = loan_room(loan, storage, GW_MAX_NDIM * sizeof *shape);
  Py_DECREF(storage);
  if (shape == NULL) return false;

  DLTensor tensor;
  if (exchange->describe(value, &tensor) != 0) return decline();
  if (tensor.device_type != CPU || tensor.data == NULL || tensor.ndim > GW_MAX_NDIM) return decline();
  for (int32_t axis = 0; axis < tensor.ndim; axis++) shape[axis] = tensor.shape[axis];
  out->data = (char *)tensor.data + tensor.byte_offset;
  out->shape = shape;
  out->ndim = tensor.ndim;
  out->dtype = dtype_of(&tensor);
  bool fits = out->dtype != 0 && (uintptr_t)out->data % element_bytes(out->dtype) == 0 && is_row_major(&tensor);
  return (fits && has_memory(value, out)) || decline();
}

/* ---- Capsules ---- */

FUNCTION(read_dlpack) {
  PyObject *capsule;
  if (!PyArg_ParseTuple(args, "O", &capsule)) return NULL;
  const DLTensor *tensor = NULL;
  bool read_only = false;
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    tensor = PyCapsule_GetPointer(capsule, "dltensor");
  } else if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const DLVersionedTensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (versioned->major == MAJOR_VERSION) {
      tensor = &versioned->tensor;
      read_only = versioned->flags & READ_ONLY_OR_COPIED;
    }
  }
  if (tensor == NULL) return Py_NewRef(Py_None);
  /* An empty tensor may have no address, but NumPy wants one. */
  uintptr_t address = (uintptr_t)(tensor->data != NULL ? tensor->data : tensor) + tensor->byte_offset;
  PyObject *strides = tensor->strides == NULL ? Py_NewRef(Py_None) : tuple_of(tensor->strides, tensor->ndim);
  return Py_BuildValue("KOiiiiNN", (unsigned long long)address, read_only ? Py_True : Py_False, tensor->device_type,
                       tensor->code, tensor->bits, tensor->lanes, tuple_of(tensor->shape, tensor->ndim), strides);
}

PyMethodDef dlpack_functions[] = {ENTRY(read_dlpack), {0}};
