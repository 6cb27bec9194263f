/* Counts Ctrl-C for a host whose own handler cannot act while its main thread waits, as Python's cannot. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>

#include "gradwire.h"
#include "host.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* It is set once, before our handler can run. */
static struct sigaction host;
static int host_known;
static uint32_t interrupts;

static void count_and_pass_on(int number, siginfo_t *info, void *context) {
  __atomic_add_fetch(&interrupts, 1, __ATOMIC_RELAXED);
  if (host.sa_flags & SA_SIGINFO) {
    host.sa_sigaction(number, info, context);
  } else {
    host.sa_handler(number);
  }
}

/* Only the first handler that was seen is ever wrapped. Another may itself pass the signal on to ours, in a loop. */
static void wrap(struct sigaction current) {
  if (current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN) return;
  if (!host_known) {
    host = current;
    host_known = 1;
  }
  if (current.sa_handler != host.sa_handler) return;
  current.sa_sigaction = count_and_pass_on;
  current.sa_flags |= SA_SIGINFO | SA_ONSTACK;
  host_set_handler(SIGINT, &current);
}

gw_status gw_count_interrupts(uint32_t *count) {
  struct sigaction current;
  /* Whoever holds the lock is doing the same, and a forked child may never get it. */
  if (pthread_mutex_trylock(&lock) == 0) {
    if (sigaction(SIGINT, NULL, &current) == 0) wrap(current);
    pthread_mutex_unlock(&lock);
  }
  if (count != NULL) *count = __atomic_load_n(&interrupts, __ATOMIC_RELAXED);
  return GW_OK;
}
