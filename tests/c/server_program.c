/* A server program's events, taken one by one between the workers' calls. */
#define _POSIX_C_SOURCE 200809L
#include "team.h"

static gw_event next(gw_server server, int32_t kind) {
  gw_event event;
  event.struct_size = sizeof event;
  OK(gw_server_next(server, 60, &event));
  CHECK(event.kind == kind);
  return event;
}

static void roles(void) {
  int32_t role;
  unsetenv("GRADWIRE_ROLE"), unsetenv("DMLC_ROLE");
  CHECK(gw_role(&role) == GW_OK && role == GW_ROLE_WORKER);
  setenv("DMLC_ROLE", "scheduler", 1);
  CHECK(gw_role(&role) == GW_OK && role == GW_ROLE_SCHEDULER);
  setenv("GRADWIRE_ROLE", "server", 1);
  CHECK(gw_role(&role) == GW_OK && role == GW_ROLE_SERVER);
  FAILS(gw_role(NULL), GW_ERR_ARGUMENT, "NULL");
  setenv("GRADWIRE_ROLE", "captain", 1);
  FAILS(gw_role(&role), GW_ERR_CONFIG, "captain");
  unsetenv("GRADWIRE_ROLE"), unsetenv("DMLC_ROLE");
}

static void bad_arguments(team *job, gw_server server) {
  static char too_long[GW_MAX_COMMAND_BYTES + 1];
  gw_event event;
  gw_server other;
  int32_t count;
  gw_store store = job->workers[0];
  FAILS(gw_server_open(&job->options, 64, &other), GW_ERR_ARGUMENT, "64");
  FAILS(gw_server_open(&job->options, GW_EVENT_UPDATE, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_server_next(server, 0, NULL), GW_ERR_ARGUMENT, "NULL");
  event.struct_size = 8;
  FAILS(gw_server_next(server, 0, &event), GW_ERR_ARGUMENT, "struct_size");
  event.struct_size = sizeof event;
  FAILS(gw_server_next(store, 0, &event), GW_ERR_ARGUMENT, "server");
  CHECK(gw_server_next(server, 0.01, &event) == GW_PENDING);
  FAILS(gw_server_answer(server, 12345678, NULL, 0, NULL), GW_ERR_ARGUMENT, "event");
  FAILS(gw_server_rank(server, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_send_command(store, 1, 0, NULL, 0, NULL), GW_ERR_ARGUMENT, "server");
  FAILS(gw_send_command(store, -2, 0, NULL, 0, NULL), GW_ERR_ARGUMENT, "server");
  FAILS(gw_send_command(store, 0, 0, NULL, 3, NULL), GW_ERR_ARGUMENT, "NULL");
  FAILS(gw_send_command(store, 0, 0, too_long, sizeof too_long, NULL), GW_ERR_ARGUMENT, "262144");
  FAILS(gw_num_dead_nodes(store, GW_ROLE_WORKER, NULL), GW_ERR_ARGUMENT, "NULL");
  CHECK(gw_num_dead_nodes(store, GW_ROLE_WORKER | GW_ROLE_SERVER, &count) == GW_OK && count == 0);
}

static void commands(team *job, gw_server server) {
  gw_request slow, refused, barrier;
  char body[] = {'a', 0, 'b'}, reply[4] = {9, 9, 9, 9};
  size_t size;
  OK(gw_send_command(job->workers[1], GW_ALL_SERVERS, -7, body, sizeof body, &slow));
  body[0] = 'z';
  gw_event held = next(server, GW_EVENT_COMMAND);
  CHECK(held.sender == 1 && held.head == -7 && held.body_size == 3 && memcmp(held.body, "a\0b", 3) == 0);
  CHECK(gw_command_reply(slow, 0, reply, sizeof reply, &size) != GW_OK);

  /* A command that is not answered yet holds up no other, and a refusal fails only its own. */
  OK(gw_send_command(job->workers[0], 0, 1, NULL, 0, &refused));
  OK(gw_server_answer(server, next(server, GW_EVENT_COMMAND).id, NULL, 0, "no such %s"));
  FAILS(finish(refused), GW_ERR_ARGUMENT, "no such %s");

  FAILS(gw_server_answer(server, held.id, NULL, 5, NULL), GW_ERR_ARGUMENT, "NULL");
  OK(gw_server_answer(server, held.id, "x\0yz!", 5, NULL));
  FAILS(gw_server_answer(server, held.id, NULL, 0, NULL), GW_ERR_ARGUMENT, "event");
  OK(gw_wait(slow, -1));
  OK(gw_command_reply(slow, 0, reply, 3, &size));
  CHECK(size == 5 && memcmp(reply, "x\0y\x09", 4) == 0);
  FAILS(gw_command_reply(slow, 1, reply, sizeof reply, &size), GW_ERR_ARGUMENT, "server");
  OK(gw_release(slow));

  OK(gw_fetch_barrier(job->workers[0], &barrier));
  OK(gw_wait(barrier, -1));
  FAILS(gw_command_reply(barrier, 0, reply, sizeof reply, &size), GW_ERR_ARGUMENT, "command");
  OK(gw_release(barrier));
}

/* The updater multiplies, which no default does. The key is long enough to come in slices. */
static void updates(team *job, gw_server server) {
  enum { LENGTH = 300001 };
  static float value[LENGTH], gradient[LENGTH];
  const int64_t length = LENGTH;
  const gw_key key = numbered(42);
  const gw_tensor values = floats(value, &length), gradients = floats(gradient, &length);
  gw_request pushed[WORKERS];
  for (int i = 0; i < LENGTH; i++) value[i] = 3, gradient[i] = (float)i;
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_init(job->workers[rank], 1, &key, &values, NULL));
  for (int rank = 0; rank < WORKERS; rank++) OK(gw_push(job->workers[rank], 1, &key, &gradients, 0, &pushed[rank]));

  for (int64_t seen = 0; seen < LENGTH;) {
    gw_event event = next(server, GW_EVENT_UPDATE);
    float *slice = event.value.data, *sum = event.gradient.data;
    CHECK(event.key.name == NULL && event.key.number == 42 && event.sender == GW_UNSET);
    CHECK(event.value.ndim == 1 && event.value.dtype == GW_FLOAT32 && event.gradient.shape[0] == event.value.shape[0]);
    for (int64_t i = 0; i < event.value.shape[0]; i++, seen++) {
      CHECK(sum[i] == (float)(WORKERS * (event.offset + i)));
      slice[i] *= sum[i];
    }
    OK(gw_server_answer(server, event.id, NULL, 0, NULL));
    FAILS(gw_server_answer(server, event.id, NULL, 0, NULL), GW_ERR_ARGUMENT, "event");
  }
  for (int rank = 0; rank < WORKERS; rank++) OK(finish(pushed[rank]));
  OK(gw_pull(job->workers[1], 1, &key, &values, 0, NULL));
  for (int i = 0; i < LENGTH; i++) CHECK(value[i] == (float)(3 * WORKERS * i));
}

static void a_failed_update_fails_the_store(team *job, gw_server server) {
  float value = 1;
  int64_t customer;
  const gw_key key = named("w");
  const gw_tensor tensor = floats(&value, &one);
  gw_request pushed;
  team_open(job, "dist_async", GW_UNSET);
  team_init(job, "w", 0);
  OK(gw_customer_id(job->workers[1], &customer));
  OK(gw_push(job->workers[1], 1, &key, &tensor, 0, &pushed));
  gw_event event = next(server, GW_EVENT_UPDATE);
  CHECK(event.sender == 1 && event.customer_id == customer && strcmp(event.key.name, "w") == 0);
  OK(gw_server_answer(server, event.id, NULL, 0, "diverged"));
  CHECK(finish(pushed) != GW_OK && strstr(gw_last_error(), "diverged") != NULL);
  CHECK(gw_barrier(job->workers[0], NULL) != GW_OK && strstr(gw_last_error(), "diverged") != NULL);
  for (int rank = 0; rank < WORKERS; rank++) gw_store_close(job->workers[rank]);
}

int main(void) {
  team job;
  gw_server server;
  gw_event event;
  int32_t rank = -1;
  roles();
  team_plan(&job, 1);
  OK(gw_server_open(&job.options, GW_EVENT_UPDATE | GW_EVENT_COMMAND, &server));
  CHECK(gw_server_rank(server, &rank) == GW_PENDING);
  team_open(&job, "dist_sync", GW_UNSET);
  commands(&job, server);
  CHECK(gw_server_rank(server, &rank) == GW_OK && rank == 0);
  bad_arguments(&job, server);
  updates(&job, server);
  team_close(&job);
  a_failed_update_fails_the_store(&job, server);
  team_end(&job);

  event.struct_size = sizeof event;
  CHECK(gw_server_next(server, 60, &event) == GW_ERR_CANCELLED);
  OK(gw_server_close(server));
  FAILS(gw_server_next(server, 0, &event), GW_ERR_ARGUMENT, "server");
  FAILS(gw_server_close(server), GW_ERR_ARGUMENT, "server");
  return 0;
}
