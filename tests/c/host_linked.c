/* A host that is linked to the library, which therefore loads before main. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "host.h"

static function library_function(const char *name) {
  function found;
  *(void **)&found = dlsym(RTLD_DEFAULT, name);
  CHECK(found != NULL);
  return found;
}

int main(int argc, char **argv) {
  /* This call is what keeps the linker from dropping the library. */
  CHECK(gw_last_error() != NULL);
  return run_cases(argc, argv);
}
