/* The calls that move tensors: values, rows and collectives. */
#include "extension.h"

/* ---- Values and rows ---- */

FUNCTION(gw_init) {
  Call call = {0};
  gw_store store;
  PyObject *given_keys, *given_values;
  Keys keys;
  gw_tensor *values;
  if (!PyArg_ParseTuple(args, "KOO|O!", &store, &given_keys, &given_values, handle_type, &call.handle) ||
      !read_keys(&call.loan, given_keys, &keys) || !read_keyed_tensors(&call.loan, &keys, given_values, &values)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_init(store, keys.count, keys.items, values, &call.request));
}

/* A blocking call has a request too, so that it can wait in slices. So the library must be told that it will wait. */
static gw_status check_wait(const Call *call, gw_store store, const Keys *keys, bool pushes, bool pulls) {
  return call->handle == NULL ? gw_check_wait(store, keys->count, keys->items, pushes, pulls) : GW_OK;
}

static PyObject *one_way(PyObject *args, __typeof__(gw_push) start) {
  Call call = {0};
  gw_store store;
  PyObject *given_keys, *given;
  int32_t priority;
  Keys keys;
  gw_tensor *tensors;
  if (!PyArg_ParseTuple(args, "KOOO&|O!", &store, &given_keys, &given, plain_int32, &priority, handle_type, &call.handle) ||
      !read_keys(&call.loan, given_keys, &keys) || !read_keyed_tensors(&call.loan, &keys, given, &tensors)) {
    return call_abandon(&call);
  }
  gw_status refusal;
  return RUN(&call, (refusal = check_wait(&call, store, &keys, start == gw_push, start == gw_pull)) != GW_OK
                        ? refusal
                        : start(store, keys.count, keys.items, tensors, priority, &call.request));
}

FUNCTION(gw_push) { return one_way(args, gw_push); }
FUNCTION(gw_pull) { return one_way(args, gw_pull); }

/* Values and outs, or ids and rows. */
static PyObject *two_tensors(PyObject *args, __typeof__(gw_pushpull) start, bool has_ids) {
  Call call = {0};
  gw_store store;
  PyObject *given_keys, *given_firsts, *given_seconds;
  int32_t priority;
  Keys keys;
  gw_tensor *firsts;
  if (!PyArg_ParseTuple(args, "KOOOO&|O!", &store, &given_keys, &given_firsts, &given_seconds, plain_int32, &priority,
                        handle_type, &call.handle) ||
      !read_keys(&call.loan, given_keys, &keys) ||
      !(has_ids ? read_keyed_ids : read_keyed_tensors)(&call.loan, &keys, given_firsts, &firsts)) {
    return call_abandon(&call);
  }
  gw_tensor *seconds = firsts;
  if (given_seconds != given_firsts && !read_keyed_tensors(&call.loan, &keys, given_seconds, &seconds)) {
    return call_abandon(&call);
  }
  bool pushes = start != gw_row_sparse_pull, pulls = start != gw_row_sparse_push;
  gw_status refusal;
  return RUN(&call, (refusal = check_wait(&call, store, &keys, pushes, pulls)) != GW_OK
                        ? refusal
                        : start(store, keys.count, keys.items, firsts, seconds, priority, &call.request));
}

FUNCTION(gw_pushpull) { return two_tensors(args, gw_pushpull, false); }
FUNCTION(gw_row_sparse_push) { return two_tensors(args, gw_row_sparse_push, true); }
FUNCTION(gw_row_sparse_pull) { return two_tensors(args, gw_row_sparse_pull, true); }

FUNCTION(gw_set_rows) {
  Call call = {0};
  gw_store store;
  PyObject *given_key, *given_ids, *given_rows;
  gw_key key;
  gw_tensor ids, rows;
  if (!PyArg_ParseTuple(args, "KOOO|O!", &store, &given_key, &given_ids, &given_rows, handle_type, &call.handle) ||
      !read_key(&call.loan, given_key, &key) || !read_tensor(&call.loan, given_ids, &ids) ||
      !read_tensor(&call.loan, given_rows, &rows)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_set_rows(store, &key, &ids, &rows, &call.request));
}

FUNCTION(gw_delete_rows) {
  Call call = {0};
  gw_store store;
  PyObject *given_key, *given_ids;
  gw_key key;
  gw_tensor ids;
  if (!PyArg_ParseTuple(args, "KOO|O!", &store, &given_key, &given_ids, handle_type, &call.handle) ||
      !read_key(&call.loan, given_key, &key) || !read_tensor(&call.loan, given_ids, &ids)) {
    return call_abandon(&call);
  }
  return RUN(&call, gw_delete_rows(store, &key, &ids, &call.request));
}

FUNCTION(gw_scan_rows) {
  Loan loan = NULL;
  gw_store store;
  PyObject *given_key, *given_ids, *given_rows, *result = NULL;
  int64_t cursor;
  gw_key key;
  gw_tensor ids, rows;
  if (PyArg_ParseTuple(args, "KOLOO", &store, &given_key, &cursor, &given_ids, &given_rows) &&
      read_key(&loan, given_key, &key) && read_tensor(&loan, given_ids, &ids) && read_tensor(&loan, given_rows, &rows)) {
    size_t count = 0;
    gw_status status = WITHOUT_GIL(gw_scan_rows(store, &key, &cursor, &ids, &rows, &count));
    result = status == GW_OK ? Py_BuildValue("Ln", (long long)cursor, (Py_ssize_t)count) : raise_status(status);
  }
  loan_end(&loan);
  return result;
}

/* ---- Collectives ---- */

static PyObject *run_collective(Call *call, gw_store store, const gw_collective_args *collective) {
  if (call->handle != NULL) return RUN(call, gw_collective(store, collective, &call->request));
  /* A small call ends within this one entry into the library, and never has a request. */
  return call_finish(call, WITHOUT_GIL(gw_collective_wait(store, collective, SLICE_SECONDS, &call->request)));
}

FUNCTION(gw_collective) {
  Call call = {0};
  gw_store store;
  gw_collective_args collective = {.struct_size = sizeof collective};
  PyObject *given_inputs, *given_outputs;
  gw_tensor *inputs, *outputs;
  if (!PyArg_ParseTuple(args, "K(iOOiiO&O&)|O!", &store, &collective.kind, &given_inputs, &given_outputs, &collective.op,
                        &collective.root, plain_int32, &collective.priority, optional_bytes, &collective.name,
                        handle_type, &call.handle) ||
      !read_tensors(&call.loan, given_inputs, &inputs, &collective.num_inputs)) {
    return call_abandon(&call);
  }
  if (given_outputs == given_inputs) {
    outputs = inputs;
    collective.num_outputs = collective.num_inputs;
  } else if (!read_tensors(&call.loan, given_outputs, &outputs, &collective.num_outputs)) {
    return call_abandon(&call);
  }
  collective.inputs = inputs;
  collective.outputs = outputs;
  return run_collective(&call, store, &collective);
}

/* One side of a collective whose parts are all alike. */
typedef struct Side {
  gw_tensor *parts;
  size_t count;
  /* What the parts' shapes point at. */
  int64_t length;
} Side;

/* Reads `count` flat parts, from a list of as many tensors or from one tensor that holds them end to end. */
static bool read_side(Loan *loan, PyObject *given, size_t count, Side *side) {
  if (is_list(given)) {
    if (!read_tensors(loan, given, &side->parts, &side->count)) return false;
    if (side->count != count) return decline();
    side->length = (int64_t)element_count(side->parts);
    for (size_t i = 0; i < count; i++) {
      if ((int64_t)element_count(&side->parts[i]) != side->length) return decline();
    }
  } else {
    gw_tensor whole;
    side->count = count;
    side->parts = loan_room(loan, NULL, count * sizeof whole);
    if (side->parts == NULL || !read_tensor(loan, given, &whole)) return false;
    if (element_count(&whole) % count != 0) return decline();
    side->length = (int64_t)(element_count(&whole) / count);
    for (size_t i = 0; i < count; i++) {
      side->parts[i] = whole;
      side->parts[i].data = (char *)whole.data + i * (size_t)side->length * element_bytes(whole.dtype);
    }
  }
  for (size_t i = 0; i < count; i++) {
    if (side->parts[i].dtype != side->parts[0].dtype) return decline();
    side->parts[i].shape = &side->length;
    side->parts[i].ndim = 1;
  }
  return true;
}

/* The library allows an overlap only where a member's own input is its own output. Python copies any other. */
static bool are_apart(const Side *inputs, const Side *outputs, size_t rank) {
  uintptr_t bytes = (uintptr_t)inputs->length * element_bytes(inputs->parts[0].dtype);
  size_t own_input = inputs->count > 1 ? rank : 0, own_output = outputs->count > 1 ? rank : 0;
  for (size_t i = 0; i < inputs->count; i++) {
    for (size_t j = 0; j < outputs->count; j++) {
      uintptr_t input = (uintptr_t)inputs->parts[i].data, output = (uintptr_t)outputs->parts[j].data;
      bool in_place = input == output && i == own_input && j == own_output;
      if (input < output + bytes && output < input + bytes && !in_place) return false;
    }
  }
  return true;
}

FUNCTION(collective_of_parts) {
  Call call = {0};
  gw_store store;
  gw_collective_args collective = {.struct_size = sizeof collective};
  PyObject *given_inputs, *given_outputs;
  unsigned rank, size;
  Side inputs, outputs;
  if (!PyArg_ParseTuple(args, "KiOOiII|O!", &store, &collective.kind, &given_inputs, &given_outputs, &collective.op, &rank,
                        &size, handle_type, &call.handle) ||
      !read_side(&call.loan, given_inputs, collective.kind == GW_ALLGATHER ? 1 : size, &inputs) ||
      !read_side(&call.loan, given_outputs, collective.kind == GW_REDUCE_SCATTER ? 1 : size, &outputs)) {
    return call_abandon(&call);
  }
  if (inputs.length != outputs.length || inputs.parts[0].dtype != outputs.parts[0].dtype ||
      !are_apart(&inputs, &outputs, rank)) {
    decline();
    return call_abandon(&call);
  }
  collective.inputs = inputs.parts;
  collective.num_inputs = inputs.count;
  collective.outputs = outputs.parts;
  collective.num_outputs = outputs.count;
  return run_collective(&call, store, &collective);
}

PyMethodDef data_functions[] = {ENTRY(gw_init),
                                ENTRY(gw_push),
                                ENTRY(gw_pull),
                                ENTRY(gw_pushpull),
                                ENTRY(gw_row_sparse_push),
                                ENTRY(gw_row_sparse_pull),
                                ENTRY(gw_set_rows),
                                ENTRY(gw_delete_rows),
                                ENTRY(gw_scan_rows),
                                ENTRY(gw_collective),
                                ENTRY(collective_of_parts),
                                {0}};
