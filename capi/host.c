/* Keeps the Go runtime from changing its host's signal handlers, signal masks and limit on open files.
 *
 * The invariant is that a thread which runs Go has every signal blocked, apart from those that report its own faults.
 * So our threads never take the host's signals, and no handler of the host's runs on a goroutine's small stack.
 *
 * The linker sends this library's own calls of sigaction and pthread_create to the __wrap_ functions below. */
#define _GNU_SOURCE
#include "host.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int __real_sigaction(int number, const struct sigaction *action, struct sigaction *previous);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument);

enum { FIRST_LIBC_SIGNAL = 32, LONGEST_START_SECONDS = 10 };

static sigset_t blocked_in_go;

/* Go turns these into panics when its own code causes them, and otherwise calls the handler that it replaced. */
static int is_go_panic(int number) { return number == SIGSEGV || number == SIGBUS || number == SIGFPE; }

static int belongs_to_libc(int number) { return number >= FIRST_LIBC_SIGNAL && number < SIGRTMIN; }

/* Go would replace the handlers of SIGPIPE and SIGURG, and add SA_ONSTACK to all others. It may still restore a
 * default action, which is how it ends a process that has crashed. */
int __wrap_sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
  int allowed = action == NULL || action->sa_handler == SIG_DFL || is_go_panic(number) || belongs_to_libc(number);
  return __real_sigaction(number, allowed ? action : NULL, previous);
}

int host_set_handler(int number, const struct sigaction *action) { return __real_sigaction(number, action, NULL); }

/* ---- Masks ----
 *
 * When Go first runs on a thread, it unblocks SIGCHLD, SIGPROF, SIGRTMIN and a few more with a raw system call. To undo
 * that, the thread first sends itself one of those. The kernel delivers a thread's own signals before the process's, so
 * the handler runs before anything else can, and sets the mask that Go resumes with.
 *
 * The signal is the one that glibc keeps for setuid, because no host can use it and debuggers let it pass. glibc's
 * functions refuse that number, hence the raw system calls. */

enum { TRAP_SIGNAL = 33 };

typedef struct kernel_action {
  void (*handler)(int, siginfo_t *, void *);
  unsigned long flags;
  void (*restorer)(void);
  uint64_t mask;
} kernel_action;

static kernel_action libc_action;
static __thread volatile sig_atomic_t trapped;

static void on_trap(int number, siginfo_t *info, void *context) {
  if (!trapped) {
    if (libc_action.flags & SA_SIGINFO) libc_action.handler(number, info, context);
    return;
  }
  trapped = 0;
  /* The kernel's mask is shorter than a sigset_t, so assigning a whole one would overwrite what follows it. */
  sigset_t *resumed_mask = &((ucontext_t *)context)->uc_sigmask;
  for (int other = 1; other <= SIGRTMAX; other++) {
    if (sigismember(&blocked_in_go, other) == 1) sigaddset(resumed_mask, other);
  }
}

/* glibc has installed its own handler by the time that a second thread runs. */
static void install_trap(void) {
  syscall(SYS_rt_sigaction, TRAP_SIGNAL, NULL, &libc_action, sizeof libc_action.mask);
  kernel_action action = libc_action;
  action.handler = on_trap;
  action.mask = UINT64_MAX;
  syscall(SYS_rt_sigaction, TRAP_SIGNAL, &action, NULL, sizeof action.mask);
}

/* The calling thread must have its signals blocked, and be about to run Go for the first time. */
static void trap_unblock(void) {
  static pthread_once_t installed = PTHREAD_ONCE_INIT;
  pthread_once(&installed, install_trap);
  uint64_t trap_mask = UINT64_C(1) << (TRAP_SIGNAL - 1);
  syscall(SYS_rt_sigprocmask, SIG_BLOCK, &trap_mask, NULL, sizeof trap_mask);
  trapped = syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), TRAP_SIGNAL) == 0;
}

/* It is NULL on our own threads, and on the host's between calls. */
static __thread host_call *current_call;
static __thread char has_run_go;

void host_enter(host_call *call) {
  pthread_sigmask(SIG_BLOCK, &blocked_in_go, &call->mask);
  call->outer = current_call;
  current_call = call;
  if (!has_run_go) trap_unblock();
  has_run_go = 1;
}

void host_leave(host_call *call) {
  current_call = call->outer;
  pthread_sigmask(SIG_SETMASK, &call->mask, NULL);
}

void host_deliver_signals(void) {
  if (current_call == NULL) return;
  pthread_sigmask(SIG_SETMASK, &current_call->mask, NULL);
  pthread_sigmask(SIG_BLOCK, &blocked_in_go, NULL);
}

/* ---- Threads ---- */

/* Go's monitor thread wakes every 20 microseconds for a while after any call begins. With no core to spare, each wake-up
 * stops a rank that the others are waiting for. So the kernel is told that this thread's timers may be late.
 * A thread inherits its creator's slack, and the monitor creates threads, so every other one is given the host's. */
enum { MONITOR_SLACK_NANOSECONDS = 1000000 };
static unsigned long host_slack;

typedef struct thread_start {
  void *(*run)(void *);
  void *argument;
  unsigned long slack;
} thread_start;

static void *run_thread(void *allocated) {
  thread_start start = *(thread_start *)allocated;
  free(allocated);
  prctl(PR_SET_TIMERSLACK, start.slack);
  trap_unblock();
  return start.run(start.argument);
}

static int create_thread(pthread_t *thread, const pthread_attr_t *attributes, thread_start start) {
  thread_start *allocated = malloc(sizeof start);
  if (allocated == NULL) return EAGAIN;
  *allocated = start;
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, &blocked_in_go, &mask);
  int failure = __real_pthread_create(thread, attributes, run_thread, allocated);
  pthread_sigmask(SIG_SETMASK, &mask, NULL);
  if (failure) free(allocated);
  return failure;
}

/* ---- Start-up ---- */

static unsigned long threads_created;
static sem_t runtime_started;
static struct rlimit host_file_limit;

void host_runtime_started(void) {
  setrlimit(RLIMIT_NOFILE, &host_file_limit);
  sem_post(&runtime_started);
}

/* Go raises the limit on open files as it starts, on a thread of its own. Loading waits until that has been undone,
 * so that the host never sees it. The wait is bounded, because early builds of glibc 2.34 let no other thread create
 * one during dlopen. */
static int start_runtime(pthread_t *thread, const pthread_attr_t *attributes, thread_start start) {
  sigfillset(&blocked_in_go);
  for (int number = 1; number < FIRST_LIBC_SIGNAL; number++) {
    if (is_go_panic(number) || number == SIGILL || number == SIGTRAP) sigdelset(&blocked_in_go, number);
  }
  getrlimit(RLIMIT_NOFILE, &host_file_limit);
  sem_init(&runtime_started, 0, 0);
  int failure = create_thread(thread, attributes, start);
  if (failure) return failure;
  struct timespec deadline = {.tv_sec = time(NULL) + LONGEST_START_SECONDS};
  while (sem_timedwait(&runtime_started, &deadline) != 0 && errno == EINTR) continue;
  return 0;
}

/* Go's constructor creates the first thread, which starts the runtime. The first that it creates is the monitor. */
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  unsigned long earlier = __atomic_fetch_add(&threads_created, 1, __ATOMIC_RELAXED);
  if (earlier == 0) host_slack = (unsigned long)prctl(PR_GET_TIMERSLACK);
  thread_start start = {run, argument, earlier == 1 ? MONITOR_SLACK_NANOSECONDS : host_slack};
  return earlier == 0 ? start_runtime(thread, attributes, start) : create_thread(thread, attributes, start);
}
