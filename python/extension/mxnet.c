/* Runs a call for one key, whole or by rows, as an operation of MXNet's engine, with no Python on the way.
 *
 * The engine starts an operation on a thread of its own, once its arrays are ready. A second thread, which Python lends
 * through mxnet_complete, ends it when its request completes. Only a failure takes the GIL. gradwire/mxnet/_native.py
 * looks MXNet's functions up, so this does not link against it. */
#include "extension.h"

#include <pthread.h>
#include <time.h>

enum { MXNET_CPU = 1, MXNET_GPU = 2, MXNET_DENSE = 0, MXNET_ROW_SPARSE = 1, BUCKETS = 4096, LONGEST_STAY_SECONDS = 1 };

/* An NDArray. It begins with a pointer to its storage, which its views share and which has one engine variable. */
typedef struct Array {
  void *storage;
} Array;

/* TShape. With up to four dimensions it owns no memory. */
typedef struct Shape {
  int ndim, heap_size;
  int64_t sizes[4], *heap;
} Shape;

/* TBlob, with room to spare for the fields that are not read. Its size makes C return it as C++ does. */
typedef struct Blob {
  void *data;
  Shape shape;
  int64_t rest[16];
} Blob;

/* A std::vector of them. */
typedef struct Shapes {
  const Shape *begin, *end, *capacity;
} Shapes;

/* engine::CallbackOnComplete. */
typedef struct Completion {
  void (*callback)(void *engine, void *block, const void *error);
  void *engine, *block;
} Completion;

/* In the order of _native.FUNCTIONS. */
static struct {
  int (*push)(void (*start)(void *, void *, void *), void *operation, void (*destroy)(void *), const void *context,
              Array **reads, int num_reads, Array **writes, int num_writes, const int *property, int priority,
              const char *name, bool wait);
  int (*get_storage_type)(Array *array, int *type);
  int (*get_dtype)(Array *array, int *dtype);
  int (*get_context)(Array *array, int *device, int *index);
  int (*get_shape)(Array *array, int *ndim, const int64_t **shape);
  int (*get_data)(Array *array, void **data);
  int (*share)(Array *array, Array **copy);
  int (*free)(Array *array);
  Blob (*get_indices)(Array *array, size_t which);
  void (*allocate)(Array *array, const Shapes *of_indices);
  /* NULL in a build without oneDNN. */
  void (*make_row_major)(Array *array);
} mxnet;

static PyObject *on_failure;
static gw_queue queue;

typedef struct Operation {
  gw_store store;
  gw_key key;
  gw_tensor form;
  int32_t priority;
  /* Only its address is used: it tells Python whose failure this is. */
  Array *turn;
  /* The engine orders arrays but does not own them, so these are references of our own. Either may be NULL. */
  Array *value, *out;
  /* Set if just one of those is given, and is row_sparse. A pull asks for `ids`. */
  bool by_rows;
  const int64_t *ids;
  size_t id_count;
  Completion completion;
  gw_request request;
  struct Operation *next_in_bucket;
  /* The shape, the ids, and then the key's name. */
  int64_t room[];
} Operation;

/* Operations that the engine has yet to destroy. */
static size_t unfinished;

/* Those whose requests are pending, by request. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Operation *running[BUCKETS];

static void add_running(Operation *operation) {
  pthread_mutex_lock(&lock);
  operation->next_in_bucket = running[operation->request % BUCKETS];
  running[operation->request % BUCKETS] = operation;
  pthread_mutex_unlock(&lock);
}

static Operation *take_running(gw_request request) {
  pthread_mutex_lock(&lock);
  Operation **link = &running[request % BUCKETS];
  while ((*link)->request != request) link = &(*link)->next_in_bucket;
  Operation *operation = *link;
  *link = operation->next_in_bucket;
  pthread_mutex_unlock(&lock);
  return operation;
}

/* ---- Without the GIL ---- */

/* The engine calls it once an operation has ended, or was skipped because an input had failed. */
static void destroy(void *argument) {
  Operation *operation = argument;
  if (operation->out != NULL && operation->out != operation->value) mxnet.free(operation->out);
  if (operation->value != NULL) mxnet.free(operation->value);
  free(operation);
  __atomic_sub_fetch(&unfinished, 1, __ATOMIC_RELEASE);
}

/* Ending an operation destroys it. `status` must be from this thread's latest call of the library. */
static void end(Operation *operation, gw_status status) {
  Completion completion = operation->completion;
  if (status == GW_OK) {
    completion.callback(completion.engine, completion.block, NULL);
    return;
  }
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *error = new_error(status);
  PyObject *result = PyObject_CallFunction(on_failure, "NNy#", PyLong_FromVoidPtr(operation->turn), error,
                                           (const char *)&completion, (Py_ssize_t)sizeof completion);
  if (result == NULL) PyErr_WriteUnraisable(on_failure);
  Py_XDECREF(result);
  PyGILState_Release(state);
}

/* A pull first makes its array hold just the rows that it asks for. */
static gw_status start_rows_request(Operation *operation) {
  Array *array = operation->out != NULL ? operation->out : operation->value;
  if (array == operation->out) {
    Shape wanted = {.ndim = 1, .sizes = {(int64_t)operation->id_count}};
    mxnet.allocate(array, &(Shapes){&wanted, &wanted + 1, &wanted + 1});
  }
  Blob indices = mxnet.get_indices(array, 0);
  int64_t shape[] = {indices.shape.sizes[0], 1};
  for (int32_t axis = 1; axis < operation->form.ndim; axis++) shape[1] *= operation->form.shape[axis];
  gw_tensor ids = {.struct_size = sizeof ids, .data = indices.data, .dtype = GW_INT64, .ndim = 1, .shape = shape};
  gw_tensor rows = {.struct_size = sizeof rows, .dtype = operation->form.dtype, .ndim = 2, .shape = shape};
  if (shape[0] > 0) mxnet.get_data(array, &rows.data);
  if (operation->id_count > 0) memcpy(ids.data, operation->ids, operation->id_count * sizeof *operation->ids);
  return (array == operation->out ? gw_row_sparse_pull : gw_row_sparse_push)(
      operation->store, 1, &operation->key, &ids, &rows, operation->priority, &operation->request);
}

static gw_status start_request(Operation *operation) {
  if (operation->by_rows) return start_rows_request(operation);
  gw_tensor value = operation->form, out = operation->form;
  /* If MXNet has no address to give, the library refuses the NULL. */
  if (operation->value != NULL) mxnet.get_data(operation->value, &value.data);
  if (operation->out != NULL) mxnet.get_data(operation->out, &out.data);
  gw_store store = operation->store;
  const gw_key *key = &operation->key;
  if (operation->out == NULL) return gw_push(store, 1, key, &value, operation->priority, &operation->request);
  if (operation->value == NULL) return gw_pull(store, 1, key, &out, operation->priority, &operation->request);
  return gw_pushpull(store, 1, key, &value, &out, operation->priority, &operation->request);
}

static void start(void *Py_UNUSED(context), void *completion, void *argument) {
  Operation *operation = argument;
  operation->completion = *(const Completion *)completion;
  gw_status status = start_request(operation);
  if (status != GW_OK) {
    end(operation, status);
    return;
  }
  add_running(operation);
  /* It cannot fail, since the queue is never destroyed. From here on, the operation is the other thread's. */
  gw_queue_watch(queue, operation->request);
}

static time_t seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec;
}

/* Ends operations until a slice passes with none, and returns whether there was any. Taking the GIL holds completions
 * up, so it returns no sooner, except now and then for Python to let go of stores. */
static bool complete_some(void) {
  time_t began = seconds_now();
  bool progressed = false;
  gw_request request;
  while (seconds_now() - began <= LONGEST_STAY_SECONDS && gw_queue_next(queue, SLICE_SECONDS, &request) == GW_OK) {
    end(take_running(request), gw_test(request));
    gw_release(request);
    progressed = true;
  }
  return progressed;
}

/* ---- With the GIL ---- */

FUNCTION(mxnet_bind) {
  const char *functions;
  Py_ssize_t size;
  PyObject *callback;
  if (!PyArg_ParseTuple(args, "y#O", &functions, &size, &callback)) return NULL;
  if (size != sizeof mxnet) return PyErr_Format(PyExc_ValueError, "expected %zu bytes of addresses", sizeof mxnet);
  memcpy(&mxnet, functions, sizeof mxnet);
  on_failure = Py_NewRef(callback);
  return none_or_raise(gw_queue_create(&queue));
}

static int optional_array(PyObject *address, void *out) {
  *(Array **)out = address == Py_None ? NULL : PyLong_AsVoidPtr(address);
  return !PyErr_Occurred();
}

static bool has_form(Array *array, const gw_tensor *form, int mxnet_dtype, bool by_rows) {
  int storage_type, dtype, device, index, ndim;
  const int64_t *shape;
  if (array == NULL) return true;
  if (mxnet.get_storage_type(array, &storage_type) != 0) return false;
  if (storage_type != (by_rows ? MXNET_ROW_SPARSE : MXNET_DENSE)) return false;
  if (mxnet.get_dtype(array, &dtype) != 0 || dtype != mxnet_dtype) return false;
  if (mxnet.get_context(array, &device, &index) != 0 || device == MXNET_GPU) return false;
  if (mxnet.get_shape(array, &ndim, &shape) != 0 || ndim != form->ndim) return false;
  return ndim == 0 || memcmp(shape, form->shape, (size_t)ndim * sizeof *shape) == 0;
}

/* `ids` is NULL for anything but a pull of rows. */
static Operation *new_operation(const gw_key *key, const gw_tensor *form, const gw_tensor *ids) {
  size_t shape_bytes = (size_t)form->ndim * sizeof *form->shape, id_count = ids == NULL ? 0 : element_count(ids);
  size_t id_bytes = id_count * sizeof(int64_t), name_bytes = key->name == NULL ? 0 : strlen(key->name) + 1;
  Operation *operation = calloc(1, sizeof *operation + shape_bytes + id_bytes + name_bytes);
  if (operation == NULL) return NULL;
  operation->id_count = id_count;
  if (id_count > 0) operation->ids = memcpy(operation->room + form->ndim, ids->data, id_bytes);
  operation->form = *form;
  operation->form.shape = memcpy(operation->room, form->shape, shape_bytes);
  operation->key = *key;
  if (key->name != NULL) operation->key.name = strcpy((char *)(operation->room + form->ndim + id_count), key->name);
  __atomic_add_fetch(&unfinished, 1, __ATOMIC_RELAXED);
  return operation;
}

static bool borrow(Array *array, const Operation *operation, Array **out) {
  if (array == NULL) return true;
  /* oneDNN leaves a convolution's weights and outputs in a blocked layout. This queues its undoing. */
  if (operation->form.ndim > 1 && !operation->by_rows && mxnet.make_row_major != NULL) mxnet.make_row_major(array);
  return mxnet.share(array, out) == 0;
}

/* The engine owns the operation from here, even if this fails. */
static bool push(Operation *operation) {
  static const int context[] = {MXNET_CPU, 0};
  /* FnProperty::kCPUPrioritized: these run on threads of their own, so they never queue behind a backward pass. */
  static const int prioritized = 3;
  Array *value = operation->value, *writes[] = {operation->turn, operation->out};
  /* An operation that names a variable twice waits for itself. */
  bool only_read = value != NULL && (operation->out == NULL || operation->out->storage != value->storage);
  return mxnet.push(start, operation, destroy, context, &value, only_read, writes, operation->out == NULL ? 1 : 2,
                    &prioritized, operation->priority, "gradwire", false) == 0;
}

FUNCTION(mxnet_submit) {
  Loan loan = NULL;
  gw_store store;
  PyObject *given_key, *view, *given_ids;
  int mxnet_dtype, by_rows;
  Array *turn, *value, *out;
  int32_t priority;
  gw_key key;
  gw_tensor form, ids;
  bool plain =
      PyArg_ParseTuple(args, "K(OOiO&p)O&O&OO&", &store, &given_key, &view, &mxnet_dtype, optional_array, &turn,
                       &by_rows, optional_array, &value, optional_array, &out, &given_ids, plain_int32, &priority) &&
      read_key(&loan, given_key, &key) && read_tensor(&loan, view, &form) &&
      (given_ids == Py_None || (read_tensor(&loan, given_ids, &ids) && (ids.dtype == GW_INT64 || decline()))) &&
      ((has_form(value, &form, mxnet_dtype, by_rows) && has_form(out, &form, mxnet_dtype, by_rows)) || decline());
  Operation *operation = plain ? new_operation(&key, &form, given_ids == Py_None ? NULL : &ids) : NULL;
  loan_end(&loan);
  if (operation == NULL) return plain ? PyErr_NoMemory() : NULL;

  operation->store = store;
  operation->turn = turn;
  operation->priority = priority;
  operation->by_rows = by_rows;
  if (!borrow(value, operation, &operation->value) || (out != value && !borrow(out, operation, &operation->out))) {
    destroy(operation);
    return PyLong_FromLong(-1);
  }
  if (out == value) operation->out = operation->value;
  return PyLong_FromLong(push(operation) ? 0 : -1);
}

FUNCTION(mxnet_is_busy) {
  return PyArg_ParseTuple(args, "") ? PyBool_FromLong(__atomic_load_n(&unfinished, __ATOMIC_ACQUIRE) > 0) : NULL;
}

FUNCTION(mxnet_complete) {
  if (!PyArg_ParseTuple(args, "")) return NULL;
  PyThreadState *saved = PyEval_SaveThread();
  bool progressed = complete_some();
  PyEval_RestoreThread(saved);
  return PyBool_FromLong(progressed);
}

FUNCTION(mxnet_cancel) {
  if (!PyArg_ParseTuple(args, "")) return NULL;
  PyThreadState *saved = PyEval_SaveThread();
  pthread_mutex_lock(&lock);
  for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
    for (Operation *one = running[bucket]; one != NULL; one = one->next_in_bucket) gw_cancel(one->request);
  }
  pthread_mutex_unlock(&lock);
  PyEval_RestoreThread(saved);
  return Py_NewRef(Py_None);
}

PyMethodDef mxnet_functions[] = {ENTRY(mxnet_bind),     ENTRY(mxnet_submit), ENTRY(mxnet_is_busy),
                                 ENTRY(mxnet_complete), ENTRY(mxnet_cancel), {0}};
