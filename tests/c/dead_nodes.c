/* A worker counts its peers as they are killed, by role, on a store that has failed. */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <time.h>

#include "processes.h"

static int32_t dead(gw_store store, int32_t roles) {
  int32_t count;
  OK(gw_num_dead_nodes(store, roles, &count));
  return count;
}

static void kill_and_count(pid_t victim, gw_store store, int32_t role) {
  const struct timespec interval = {0, 10000000};
  CHECK(dead(store, role) == 0);
  CHECK(kill(victim, SIGKILL) == 0 && waitpid(victim, NULL, 0) == victim);
  for (int tries = 0; dead(store, role) == 0 && tries < 3000; tries++) nanosleep(&interval, NULL);
  CHECK(dead(store, role) == 1);
}

static void play(const char *role) {
  gw_store store;
  alarm(120); /* in case the test fails before it kills this process */
  if (serve_as(role)) return;
  OK(gw_store_create("dist_sync", NULL, &store));
  pause();
}

int main(int count, char **arguments) {
  if (count == 2) {
    play(arguments[1]);
    return 0;
  }
  job_files files;
  plan_job(&files, 2);
  set_number("GRADWIRE_NUM_SERVERS", 1);
  pid_t worker = start(arguments[0], "worker", 1), server = start(arguments[0], "server", 0);
  pid_t scheduler = start(arguments[0], "scheduler", 0);

  gw_store store;
  OK(gw_store_create("dist_sync", NULL, &store));
  kill_and_count(worker, store, GW_ROLE_WORKER);
  FAILS(gw_barrier(store, NULL), GW_ERR_PEER_LOST, "1");
  kill_and_count(server, store, GW_ROLE_SERVER);
  kill_and_count(scheduler, store, GW_ROLE_SCHEDULER);
  CHECK(dead(store, GW_ROLE_WORKER | GW_ROLE_SERVER) == 2);
  CHECK(dead(store, GW_ROLE_WORKER | GW_ROLE_SERVER | GW_ROLE_SCHEDULER) == 3);
  OK(gw_store_close(store));
  unlink(files.rendezvous + strlen("file://")); /* the killed scheduler could not */
  CHECK(rmdir(files.folder) == 0);
  return 0;
}
