// What the C++ fragments of docs/c.md take for granted. The test writes a section's Nth block to ANCHOR-N.inc.
// The argument is the anchor of the section to run, in a job of 2 workers and 1 server.
#include <gradwire.hpp>

#include <cassert>
#include <string>
#include <vector>

static void train() {
  gradwire::KVStoreDist kv("dist_sync");
  kv.barrier();
}

static void first_example() {
#include "c-and-c-1.inc"
}

static void compression() {
  gradwire::KVStoreDist kv("dist_sync");
  std::vector<float> bias(1000, 1);
  kv.init("bias", bias);
#include "compression-1.inc"
  kv.pushpull("bias", bias, bias);
  assert(bias == std::vector<float>(1000, 2));
}

static void rows_and_tables() {
  gradwire::KVStoreDist kv("dist_sync");
#include "rows-and-tables-1.inc"
  assert(rows.size() == 3 * 64 && rows[0] == rows[2 * 64]);
}

static void readers() {
  gradwire::KVStoreDist kv("dist_sync");
  kv.init_table("users", 64);
  std::vector<float> weights(4, 1);
  std::vector<int64_t> ids{7, -3};
#include "readers-1.inc"
  assert(version >= 1 && held == weights && rows == std::vector<float>(2 * 64));
  kv.barrier();
}

static void every_role() {
#include "one-binary-every-role-1.inc"
}

static void server_programs() {
  if (gradwire::role() == gradwire::Role::scheduler) return gradwire::run_scheduler();
  if (gradwire::role() == gradwire::Role::server) {
#include "server-programs-1.inc"
    return;
  }
  gradwire::KVStoreDist kv("dist_sync");
#include "server-programs-2.inc"
  assert(replies == std::vector<std::string>{"got hello"});
  std::vector<float> weights(4, 0), gradients(4, 1);
  kv.init("w", weights);
  kv.pushpull("w", gradients, weights);
  assert(weights == std::vector<float>(4, -0.2f));
}

int main(int, char **argv) {
  const std::string anchor = argv[1];
  if (anchor == "c-and-c") first_example();
  else if (anchor == "compression") compression();
  else if (anchor == "rows-and-tables") rows_and_tables();
  else if (anchor == "readers") readers();
  else if (anchor == "one-binary-every-role") every_role();
  else if (anchor == "server-programs") server_programs();
  else return 2;
}
