/* What the C tests share: checks that end the program, and one-line keys and tensors. */
#ifndef GRADWIRE_TESTS_CHECK_H
#define GRADWIRE_TESTS_CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gradwire.h"

#define CHECK(condition) check_at(__FILE__, __LINE__, #condition, (condition))
#define OK(call) CHECK((call) == GW_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(gw_last_error(), words) != NULL)

static inline void check_at(const char *file, int line, const char *text, int holds) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, gw_last_error());
  exit(1);
}

static inline gw_key named(const char *name) {
  gw_key key = {sizeof(gw_key), name, 0};
  return key;
}

static inline gw_key numbered(int64_t number) {
  gw_key key = {sizeof(gw_key), NULL, number};
  return key;
}

static inline gw_tensor floats(float *data, const int64_t *length) {
  gw_tensor tensor = {sizeof(gw_tensor), data, length, 1, GW_FLOAT32};
  return tensor;
}

#endif
