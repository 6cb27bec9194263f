/* A job of real processes, each of which runs this same program with its role as the argument. */
#ifndef GRADWIRE_TESTS_PROCESSES_H
#define GRADWIRE_TESTS_PROCESSES_H

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

typedef struct job_files {
  char folder[32], rendezvous[64];
} job_files;

static inline void set_number(const char *variable, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  setenv(variable, text, 1);
}

/* Describes a job in the environment, for this process and those that it starts. The caller removes the folder. */
static inline void plan_job(job_files *files, int workers) {
  strcpy(files->folder, "/tmp/gradwire-c-XXXXXX");
  CHECK(mkdtemp(files->folder) != NULL);
  snprintf(files->rendezvous, sizeof files->rendezvous, "file://%s/job", files->folder);
  setenv("GRADWIRE_RENDEZVOUS", files->rendezvous, 1);
  setenv("GRADWIRE_TOKEN", files->folder, 1);
  set_number("GRADWIRE_NUM_WORKERS", workers);
  set_number("GRADWIRE_TIMEOUT", 60);
}

/* The rank stays in this process's environment too. */
static inline pid_t start(const char *program, const char *role, int rank) {
  set_number("GRADWIRE_RANK", rank);
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    execl(program, program, role, (char *)NULL);
    _exit(127);
  }
  return child;
}

/* Runs a server or the scheduler to the job's end. It returns 0 at once for any other role. */
static inline int serve_as(const char *role) {
  int server = strcmp(role, "server") == 0, scheduler = strcmp(role, "scheduler") == 0;
  if (server) OK(gw_run_server(NULL, NULL));
  if (scheduler) OK(gw_run_scheduler(NULL, NULL));
  return server || scheduler;
}

#endif
