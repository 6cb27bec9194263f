// Every collective kind and the state calls, with a process for each rank. With arguments, it is one of them.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "check.h"
#include "gradwire.hpp"

namespace {

using gradwire::KVStoreDist;
using Floats = std::vector<float>;
using Parts = std::vector<Floats>;

constexpr int workers = 3;

void rooted(KVStoreDist &kv, float rank) {
  Floats value{rank + 1, -rank};
  kv.reduce(value, 1, GW_MAX);
  CHECK((value == (rank == 1 ? Floats{3, 0} : Floats{rank + 1, -rank})));

  Parts all(workers, Floats{-1});
  kv.gather(Floats{10 * rank}, all, 2);
  CHECK((all == (rank == 2 ? Parts{{0}, {10}, {20}} : Parts(workers, Floats{-1}))));

  Floats own(1);
  kv.scatter(all, own, 2);
  CHECK(own[0] == 10 * rank);
}

// Member i's parts have i + 1 elements.
void uneven(KVStoreDist &kv, float rank) {
  const auto length = static_cast<size_t>(rank) + 1;
  const Parts parts{Floats(1, rank), Floats(2, 10 + rank), Floats(3, 20 + rank)};
  Floats own(length);
  kv.reduce_scatter(parts, own);
  CHECK(own == Floats(length, 30 * rank + 3));

  Parts received(workers, Floats(length));
  kv.alltoall(parts, received);
  for (int peer = 0; peer < workers; peer++) CHECK(received[peer] == Floats(length, 10 * rank + peer));

  std::vector<int32_t> bits{1 << kv.rank() | 8};
  kv.allreduce(bits, GW_BXOR);
  CHECK(bits[0] == 15);
}

void point_to_point(KVStoreDist &kv, float rank) {
  if (rank != 0) {
    const gradwire::Request first = kv.send_async(Floats{rank}, 0, "any");
    kv.send(Floats{-rank}, 0, "named");
    return first.wait();
  }
  Floats got(1);
  for (int peer : {2, 1}) CHECK(kv.recv(got, peer, "named") == peer && got[0] == -peer);
  int32_t seen = 0;
  for (int i = 1; i < workers; i++) {
    const int32_t source = kv.recv(got, GW_UNSET, "any");
    CHECK(got[0] == source);
    seen |= 1 << source;
  }
  CHECK(seen == 6);
}

void residuals(KVStoreDist &kv) {
  Floats sum(1);
  kv.init("held", sum);
  kv.set_gradient_compression({{"type", "2bit"}, {"threshold", "1"}, {"undo", "true"}}, "held");
  const auto push = [&](float value) {
    kv.pushpull("held", Floats{value}, sum);
    return sum[0];
  };
  CHECK(push(0.75f) == 0);
  CHECK(kv.residual_keys() == R"([{"key":"held","shape":[1]}])");
  const std::string saved = kv.residuals("held");
  CHECK(push(0.25f) == workers);
  kv.undo_push("held");
  CHECK(push(0.25f) == workers);
  CHECK(push(0.25f) == 0);
  kv.set_residuals("held", saved);
  CHECK(push(0.25f) == workers);
}

void state(KVStoreDist &kv) {
  Floats value{1, 2}, momentum(2);
  kv.init("w", value);
  kv.set_optimizer("sgd", {{"lr", 1}, {"momentum", 0.5}});
  kv.pushpull("w", Floats{1, 2}, value);
  kv.barrier();
  if (kv.rank() == 1) {
    CHECK(kv.state_info("w").find("momentum_buffer") != std::string::npos);
    kv.read_state("w", {"momentum_buffer", "value"}, {momentum, value});
    CHECK((momentum == Floats{3, 6} && value == Floats{-2, -4}));
    try {
      kv.read_state("w", {"momentum_buffer", "value"}, momentum);
      CHECK(!"it throws");
    } catch (const gradwire::Error &error) {
      CHECK(strstr(error.what(), "2 planes came with 1") != NULL);
    }
    kv.write_state("w", "sgd", 4, {"momentum_buffer", "value"}, {Floats{10, 20}, Floats{100, 200}});
  }
  kv.barrier();
  kv.pushpull("w", Floats{1, 2}, value);
  CHECK((value == Floats{92, 184}));
}

void work(const std::string &folder, int rank) {
  gradwire::Options options;
  options.rendezvous = "file://" + folder + "/job";
  options.token = folder;
  options.rank = rank;
  options.num_workers = workers;
  options.num_servers = 0;
  options.timeout = 60;
  KVStoreDist kv("dist_sync", options);
  for (auto check : {rooted, uneven, point_to_point}) check(kv, static_cast<float>(rank));
  residuals(kv);
  state(kv);
  kv.close();
}

}  // namespace

int main(int count, char **arguments) {
  if (count == 3) {
    work(arguments[1], std::stoi(arguments[2]));
    return 0;
  }
  char folder[] = "/tmp/gradwire-cpp-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  pid_t children[workers];
  for (int rank = 0; rank < workers; rank++) {
    std::string number = std::to_string(rank);
    char *command[] = {arguments[0], folder, number.data(), nullptr};
    CHECK(posix_spawn(&children[rank], arguments[0], nullptr, nullptr, command, environ) == 0);
  }
  for (pid_t child : children) {
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
  std::filesystem::remove_all(folder);
  return 0;
}
