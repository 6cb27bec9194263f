/* Checks that the library leaves its host's signals and limits alone. The program that includes this defines
 * `library_function`, which finds a function of the library, and loads the library if need be. */
#ifndef GRADWIRE_TESTS_HOST_H
#define GRADWIRE_TESTS_HOST_H

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "gradwire.h"

/* check.h cannot serve here, since it would link the library. */
#define CHECK(condition) check_at(__LINE__, #condition, (condition))
#define CALL(name, ...) ((__typeof__(name) *)library_function(#name))(__VA_ARGS__)

enum { SOFT_LIMIT = 256, ELEMENTS = 1 << 16 };

typedef void (*function)(void);
static function library_function(const char *name);

static void check_at(int line, const char *text, int holds) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, line, text);
  _exit(1);
}

/* These are the signals that a program can be sent, as opposed to those that report a fault of one thread. */
static int is_asynchronous(int number) {
  int fault = number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL || number == SIGTRAP;
  return !fault && number != SIGKILL && number != SIGSTOP && (number < 32 || number >= SIGRTMIN);
}

static sigset_t asynchronous_signals(void) {
  sigset_t set;
  sigemptyset(&set);
  for (int number = 1; number <= SIGRTMAX; number++) {
    if (is_asynchronous(number)) sigaddset(&set, number);
  }
  return set;
}

/* Makes a store and uses it, which starts threads and runs Go on the calling one. */
static void train(int steps) {
  static float values[ELEMENTS];
  int64_t length = ELEMENTS;
  gw_key key = {sizeof key, "w", 0};
  gw_tensor tensor = {sizeof tensor, values, &length, 1, GW_FLOAT32};
  gw_store store;
  CHECK(CALL(gw_store_create, "local", NULL, &store) == GW_OK);
  CHECK(CALL(gw_init, store, 1, &key, &tensor, NULL) == GW_OK);
  for (int step = 0; step < steps; step++) {
    values[7] = (float)step;
    CHECK(CALL(gw_pushpull, store, 1, &key, &tensor, &tensor, 0, NULL) == GW_OK);
    CHECK(values[7] == (float)step);
  }
  CHECK(CALL(gw_store_close, store) == GW_OK);
}

static pthread_t main_thread;
static volatile sig_atomic_t handled, handled_elsewhere;

/* A goroutine's stack has no room for this frame. */
static void handle(int number) {
  volatile char frame[64 << 10];
  for (size_t i = 0; i < sizeof frame; i += 64) frame[i] = (char)number;
  handled = 1;
  if (!pthread_equal(pthread_self(), main_thread)) handled_elsewhere = 1;
}

static void install_handlers(void) {
  struct sigaction action;
  memset(&action, 0, sizeof action);
  action.sa_handler = handle;
  sigfillset(&action.sa_mask);
  main_thread = pthread_self();
  for (int number = 1; number <= SIGRTMAX; number++) {
    if (is_asynchronous(number) && number != SIGALRM) CHECK(sigaction(number, &action, NULL) == 0);
  }
}

static void check_handlers(void) {
  for (int number = 1; number <= SIGRTMAX; number++) {
    if (!is_asynchronous(number) || number == SIGALRM) continue;
    struct sigaction action;
    CHECK(sigaction(number, NULL, &action) == 0);
    CHECK(action.sa_handler == handle && !(action.sa_flags & SA_ONSTACK));
  }
}

/* Timers send signals every few hundred microseconds, while the host is in and out of the library. */
static void train_under_timers(void) {
  int numbers[] = {SIGUSR1, SIGCHLD, SIGPROF, SIGURG, SIGPIPE, SIGRTMIN};
  struct itimerspec often = {{0, 900000}, {0, 900000}};
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
    struct sigevent event;
    memset(&event, 0, sizeof event);
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = numbers[i];
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 && timer_settime(timer, 0, &often, NULL) == 0);
  }
  for (int round = 0; round < 10; round++) train(200);
  CHECK(handled && !handled_elsewhere);
  check_handlers();
}

static void handlers_first(void) {
  install_handlers();
  train_under_timers();
}

static void handlers_later(void) {
  train(1);
  install_handlers();
  train_under_timers();
}

/* Each signal must stay pending while the library works, whichever threads it starts meanwhile. */
static void await_each_signal(void) {
  sigset_t all = asynchronous_signals(), mask;
  sigdelset(&all, SIGALRM);
  sigdelset(&all, SIGCONT); /* Sending it discards pending stop signals, and the reverse. */
  CHECK(pthread_sigmask(SIG_BLOCK, &all, NULL) == 0);
  for (int number = 1; number <= SIGRTMAX; number++) {
    if (sigismember(&all, number)) CHECK(kill(getpid(), number) == 0);
  }
  train(200);
  CHECK(pthread_sigmask(SIG_BLOCK, NULL, &mask) == 0);
  CHECK(!sigismember(&mask, SIGALRM));
  struct timespec no_time = {0, 0};
  for (int number = 1; number <= SIGRTMAX; number++) {
    if (!sigismember(&all, number)) continue;
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, number);
    CHECK(sigismember(&mask, number));
    CHECK(sigtimedwait(&one, NULL, &no_time) == number);
  }
  CHECK(sigtimedwait(&all, NULL, &no_time) == -1);
}

static void block_later(void) {
  train(1);
  await_each_signal();
}

static void *train_once(void *unused) {
  train(20);
  return unused;
}

/* glibc changes IDs by signalling every thread, and waits for each to answer. */
static void change_ids_among_new_threads(void) {
  pthread_t thread;
  train(1);
  for (int round = 0; round < 20; round++) {
    CHECK(pthread_create(&thread, NULL, train_once, NULL) == 0);
    CHECK(setgid(getgid()) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
  }
}

static void terminate_soon(void) {
  struct itimerspec soon = {{0, 0}, {0, 200000000}};
  struct sigevent event;
  memset(&event, 0, sizeof event);
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  timer_t timer;
  CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 && timer_settime(timer, 0, &soon, NULL) == 0);
}

static void terminated_in_a_queue(void) {
  gw_queue queue;
  gw_request request;
  CHECK(CALL(gw_queue_create, &queue) == GW_OK);
  terminate_soon();
  CALL(gw_queue_next, queue, 30, &request);
  _exit(1);
}

/* Describes a job whose other members never come. */
static gw_options lonely_job(void) {
  gw_options options = GW_OPTIONS_INIT;
  options.private_job = 1;
  options.rank = 0;
  options.num_workers = 2;
  options.rendezvous = "tcp://127.0.0.1:0";
  options.token = "secret";
  options.timeout = 30;
  return options;
}

static void terminated_while_joining(void) {
  gw_options options = lonely_job();
  gw_store store;
  train(1);
  terminate_soon();
  CALL(gw_store_create, "dist_sync", &options, &store);
  _exit(1);
}

static void log_to_a_broken_pipe(void) {
  int ends[2];
  signal(SIGPIPE, SIG_IGN);
  setenv("GRADWIRE_LOG", "debug", 1);
  CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
  train(1);
}

static void check_limit(void) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur == SOFT_LIMIT);
}

static void limit_stays(void) {
  library_function("gw_store_create");
  check_limit();
  train(1);
  check_limit();
  CHECK(system("test $(ulimit -n) = 256") == 0);
}

static void job_too_large_for_the_limit(void) {
  gw_options options = lonely_job();
  options.num_workers = 2 * SOFT_LIMIT;
  options.timeout = 3;
  gw_store store;
  CHECK(CALL(gw_store_create, "dist_sync", &options, &store) == GW_ERR_RESOURCE);
  CHECK(strstr(((const char *(*)(void))library_function("gw_last_error"))(), "ulimit -n") != NULL);
}

static const struct {
  const char *name;
  function run;
  int fatal_signal;
} cases[] = {
    {"handlers_first", handlers_first, 0},
    {"handlers_later", handlers_later, 0},
    {"block_first", await_each_signal, 0},
    {"block_later", block_later, 0},
    {"change_ids_among_new_threads", change_ids_among_new_threads, 0},
    {"terminated_in_a_queue", terminated_in_a_queue, SIGTERM},
    {"terminated_while_joining", terminated_while_joining, SIGTERM},
    {"log_to_a_broken_pipe", log_to_a_broken_pipe, 0},
    {"limit_stays", limit_stays, 0},
    {"job_too_large_for_the_limit", job_too_large_for_the_limit, 0},
};

/* Runs each case in a new process, which is this program with the case's name as its argument. */
static int run_cases(int argc, char **argv) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_max > SOFT_LIMIT + 1);
  int failures = 0;
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    if (argc > 1) {
      if (strcmp(argv[1], cases[i].name) == 0) cases[i].run();
      continue;
    }
    time_t started = time(NULL);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
      limit.rlim_cur = SOFT_LIMIT;
      setrlimit(RLIMIT_NOFILE, &limit);
      alarm(60);
      execl(argv[0], argv[0], cases[i].name, (char *)NULL);
      _exit(127);
    }
    int status, fatal = cases[i].fatal_signal;
    CHECK(waitpid(child, &status, 0) == child);
    /* A signal that had to wait for the call's 30 seconds to pass would be just as fatal. */
    int passed = fatal ? WIFSIGNALED(status) && WTERMSIG(status) == fatal && time(NULL) - started < 25 : status == 0;
    if (!passed) fprintf(stderr, "%s ended with wait status %#x\n", cases[i].name, status);
    failures += !passed;
  }
  return failures;
}

#endif
