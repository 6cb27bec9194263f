/* What the Go side of the ABI needs from C. */
#ifndef GRADWIRE_SHIM_H
#define GRADWIRE_SHIM_H

#include <stdlib.h>
#include <string.h>

#include "gradwire.h"

#define GO_MESSAGE_BYTES 4096

/* Registers the exit hook, and the bitmap of descriptors that a forked child must close. */
void shim_guard_process(uintptr_t table, size_t words);

#endif
