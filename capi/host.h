/* How the library shares a process with its host. host.c explains why. */
#ifndef GRADWIRE_HOST_H
#define GRADWIRE_HOST_H

#include <signal.h>

/* A call of the library by one of the host's threads. A signal's handler may call exit, so calls can nest. */
typedef struct host_call {
  sigset_t mask;
  struct host_call *outer;
} host_call;

/* These two surround every call from C into Go. */
void host_enter(host_call *call);
void host_leave(host_call *call);

/* Runs the pending handlers of a thread that is between the two. Go calls it, which switches to the thread's stack. */
void host_deliver_signals(void);

/* Installs a handler that the host has asked for. In this library, sigaction installs none. */
int host_set_handler(int number, const struct sigaction *action);

/* Go calls it once, when all its packages have been initialized. */
void host_runtime_started(void);

#endif
