/* A host that loads the library when it first needs it, as Python does. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "host.h"

#define SONAME "libgradwire.so.0"

static function library_function(const char *name) {
  static void *library;
  if (library == NULL) library = dlopen(SONAME, RTLD_NOW);
  CHECK(library != NULL);
  function found;
  *(void **)&found = dlsym(library, name);
  CHECK(found != NULL);
  return found;
}

int main(int argc, char **argv) {
  CHECK(dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD) == NULL);
  return run_cases(argc, argv);
}
