/* The kernels that number ids and pool rows. They need no store. */
#include "extension.h"

FUNCTION(gw_distinct_ids) {
  Loan loan = NULL;
  PyObject *given_ids, *given_distinct, *given_numbers, *result = NULL;
  gw_tensor *ids, *distinct, *numbers;
  size_t count, distinct_count, numbers_count, *found;
  if (PyArg_ParseTuple(args, "OOO", &given_ids, &given_distinct, &given_numbers) &&
      read_tensors(&loan, given_ids, &ids, &count) && read_tensors(&loan, given_distinct, &distinct, &distinct_count) &&
      read_tensors(&loan, given_numbers, &numbers, &numbers_count) &&
      ((distinct_count == count && numbers_count == count) || decline()) &&
      (found = loan_room(&loan, NULL, count * sizeof *found)) != NULL) {
    gw_status status = WITHOUT_GIL(gw_distinct_ids(count, ids, distinct, numbers, found));
    result = status == GW_OK ? tuple_of((const int64_t *)found, (int32_t)count) : raise_status(status);
  }
  loan_end(&loan);
  return result;
}

/* Reads a tuple of gw_bags' fields, in their order. None is NULL. */
static bool read_bags(Loan *loan, PyObject *given, gw_bags *out) {
  *out = (gw_bags){.struct_size = sizeof *out};
  const gw_tensor **fields[] = {&out->numbers, &out->offsets,       &out->weights,         &out->rows,
                                &out->pooled,  &out->rows_gradient, &out->weights_gradient};
  enum { TENSORS = sizeof fields / sizeof *fields };
  if (!PyTuple_Check(given) || PyTuple_Size(given) != 1 + TENSORS) return decline();
  gw_tensor *tensors = loan_room(loan, NULL, TENSORS * sizeof *tensors);
  if (tensors == NULL || !plain_int32(PyTuple_GetItem(given, 0), &out->mode)) return false;
  for (Py_ssize_t i = 0; i < TENSORS; i++) {
    PyObject *item = PyTuple_GetItem(given, 1 + i);
    if (item == Py_None) continue;
    if (!read_tensor(loan, item, &tensors[i])) return false;
    *fields[i] = &tensors[i];
  }
  return true;
}

static PyObject *run_kernel(PyObject *args, __typeof__(gw_pool_bags) kernel) {
  Loan loan = NULL;
  PyObject *given, *result = NULL;
  if (PyArg_ParseTuple(args, "O", &given) && (given = loan_items(&loan, given)) != NULL) {
    size_t count = (size_t)PyTuple_Size(given), read = 0;
    gw_bags *bags = loan_room(&loan, NULL, count * sizeof *bags);
    while (bags != NULL && read < count && read_bags(&loan, PyTuple_GetItem(given, (Py_ssize_t)read), &bags[read])) read++;
    if (bags != NULL && read == count) result = none_or_raise(WITHOUT_GIL(kernel(count, bags)));
  }
  loan_end(&loan);
  return result;
}

FUNCTION(gw_pool_bags) { return run_kernel(args, gw_pool_bags); }
FUNCTION(gw_scatter_bags) { return run_kernel(args, gw_scatter_bags); }

PyMethodDef bag_functions[] = {ENTRY(gw_distinct_ids), ENTRY(gw_pool_bags), ENTRY(gw_scatter_bags), {0}};
