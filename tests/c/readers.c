/* Publishing, and a reader's calls. */
#define _XOPEN_SOURCE 700
#include "team.h"

static void check_readers(team *job) {
  team_open(job, "dist_sync", GW_UNSET);
  team_init(job, "w", 5);

  char token[256], text[512];
  size_t length;
  OK(gw_reader_token(&job->options, token, sizeof token, &length));
  gw_options options = GW_OPTIONS_INIT;
  options.rendezvous = job->rendezvous, options.token = token, options.timeout = 60;
  gw_reader reader;
  OK(gw_connect(&options, &reader, NULL));

  const int64_t shape[] = {2, 3};
  char sent[] = "abcdef", held[sizeof sent] = {0};
  gw_array source = {sizeof source, "layer", "float8_e4m3fn", sent, 6, shape, 2}, target = source;
  target.data = held;
  int64_t published = 0, fetched = 0;
  FAILS(gw_reader_fetch(reader, 1, &target, 0, 0, &fetched, NULL), GW_ERR_TIMEOUT, "version");

  /* A fetch that is waiting gets the version of any worker. */
  for (int rank = 0; rank < WORKERS; rank++) {
    gw_request fetching;
    sent[0] = (char)('0' + rank);
    OK(gw_reader_fetch(reader, 1, &target, rank, -1, &fetched, &fetching));
    OK(gw_publish(job->workers[rank], 1, &source, &published, NULL));
    OK(finish(fetching));
    CHECK(published == rank + 1 && fetched == published && strcmp(held, sent) == 0);
  }
  OK(gw_reader_describe(reader, 0, -1, text, sizeof text, &length));
  CHECK(strstr(text, "float8_e4m3fn") != NULL);
  target.dtype = "uint8";
  FAILS(gw_reader_fetch(reader, 1, &target, 0, -1, &fetched, NULL), GW_ERR_MISMATCH, "layer");
  target.name = NULL;
  FAILS(gw_reader_fetch(reader, 1, &target, 0, -1, &fetched, NULL), GW_ERR_ARGUMENT, "name");

  float value = 0;
  gw_key key = named("w");
  gw_tensor out = floats(&value, &one);
  OK(gw_reader_pull(reader, 1, &key, &out, NULL));
  CHECK(value == 5);
  OK(gw_reader_keys(reader, text, sizeof text, &length));
  CHECK(strcmp(text, "[\"w\"]") == 0);

  gw_request waiting;
  OK(gw_reader_fetch(reader, 1, &source, published, -1, &fetched, &waiting));
  OK(gw_reader_close(reader));
  CHECK(gw_wait(waiting, -1) != GW_OK);
  OK(gw_release(waiting));
  FAILS(gw_reader_close(reader), GW_ERR_ARGUMENT, "closed");
  team_close(job);
}

int main(void) {
  on_both_layouts(check_readers);
  return 0;
}
