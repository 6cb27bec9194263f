// gradwire.hpp, with threads as ranks. The sanitizers watch the lifetimes.
#include <chrono>
#include <csignal>
#include <filesystem>
#include <map>
#include <thread>

#include "check.h"
#include "gradwire.hpp"

#define THROWS(statement, expected, words)                                     \
  try {                                                                        \
    statement;                                                                 \
    CHECK(!"it throws");                                                       \
  } catch (const gradwire::Error &error) {                                     \
    CHECK(error.status() == expected && strstr(error.what(), words) != NULL); \
  }

namespace {

using gradwire::ConstTensor;
using gradwire::KVStoreDist;
using gradwire::Request;
using gradwire::Tensor;
using Floats = std::vector<float>;
using Strings = std::vector<std::string>;

static_assert(!std::is_copy_constructible_v<KVStoreDist> && std::is_nothrow_move_constructible_v<KVStoreDist>);
static_assert(!std::is_copy_constructible_v<Request> && std::is_nothrow_move_constructible_v<Request>);
static_assert(!std::is_convertible_v<const Floats &, Tensor> && !std::is_convertible_v<Floats, Tensor>);
static_assert(!std::is_convertible_v<ConstTensor, Tensor> && !std::is_convertible_v<const Floats, ConstTensor>);
static_assert(!std::is_convertible_v<std::vector<uint32_t> &, Tensor>);

void keys_and_tensors() {
  KVStoreDist kv("local");
  const double matrix[2][3] = {{1, 2, 3}, {4, 5, 6}};
  kv.init(0, Floats{1, 2});
  kv.init("0", ConstTensor(&matrix[0][0], {2, 3}));
  CHECK((kv.key_info("0").shape == gradwire::Shape{2, 3} && kv.key_info(0).dtype == GW_FLOAT32));
  CHECK(kv.pull<double>("0")[5] == 6);
  kv.push({0, 0}, {Floats{1, 2}, Floats{10, 20}});
  CHECK((kv.pull<float>(0) == Floats{11, 22}));

  const Strings names{"a", "empty"};
  std::vector<std::vector<int64_t>> values{{7}, {}};
  kv.init(names, values);
  values[0][0] = 0;
  kv.pull(names, values);
  CHECK(values[0][0] == 7);

  gradwire::Array<float> shared = kv.array<float>(2);
  kv.pull(0, shared);
  CHECK(shared[0] == 11 && shared[1] == 22);
  THROWS(kv.array<float>(SIZE_MAX / 16), GW_ERR_RESOURCE, "cannot allocate");

  THROWS(kv.pull<int32_t>(0), GW_ERR_ARGUMENT, "int32");
  THROWS(kv.pull<float>("nobody"), GW_ERR_ARGUMENT, "ArgumentError: key \"nobody\"");
  THROWS(kv.push({0, 1}, Floats{1, 2}), GW_ERR_ARGUMENT, "2 keys came with 1");
  THROWS(kv.init(std::string("a\0b", 3), Floats{1}), GW_ERR_ARGUMENT, "NUL");
  THROWS(ConstTensor(Floats{1}).as<double>(), GW_ERR_ARGUMENT, "type");
  THROWS(KVStoreDist("dist_fast"), GW_ERR_ARGUMENT, "dist_fast");

  KVStoreDist moved = std::move(kv);
  THROWS(kv.barrier(), GW_ERR_ARGUMENT, "store");
  CHECK(moved.num_workers() == 1 && moved.stats().back() == '}' && gradwire::build_info().back() == '}');
  const gw_store replaced = moved.handle();
  moved = KVStoreDist("local");
  FAILS(gw_barrier(replaced, NULL), GW_ERR_ARGUMENT, "closed");
  moved.close();
  moved.close();
}

void optimizers_and_checkpoints(const std::string &folder) {
  KVStoreDist kv("local");
  Floats value{1};
  kv.init({"a", "b"}, {Floats{10}, Floats{10}});
  kv.set_optimizer("sgd", {{"lr", 2}}, "a");
  kv.set_optimizer("adam", {}, Strings{});  // No keys is not every key.
  CHECK(kv.optimizer("b") == "null" && kv.optimizer() == "null" && kv.optimizer("a") != "null");
  kv.pushpull("a", value);
  CHECK(value[0] == 8);
  kv.save(folder + "/checkpoint");
  kv.save(folder + "/checkpoint", true);
  kv.save_async(folder + "/checkpoint", true).wait();
  CHECK(gradwire::inspect(folder + "/checkpoint").find("\"deltas\":2") != std::string::npos);
  kv.set_learning_rate(3, "a");
  kv.pushpull("a", Floats{1}, value);
  CHECK(value[0] == 5);
  kv.clear_optimizer();
  kv.load(folder + "/checkpoint");
  kv.pushpull("a", Floats{1}, value);
  CHECK(value[0] == 6);
  THROWS(kv.set_optimizer("sgd", {{"speed", 1}}), GW_ERR_ARGUMENT, "speed");
}

void compression() {
  KVStoreDist kv("local");
  const Floats gradient{1, -3, 2, 0};
  const auto sum = [&](const char *key) {
    kv.push(key, gradient);
    return kv.pull<float>(key);
  };
  kv.init({"a", "b"}, {Floats(4), Floats(4)});
  kv.set_gradient_compression({{"type", "topk"}, {"k", "1"}}, "a");
  kv.set_gradient_compression({{"type", "onebit"}}, Strings{});  // No keys is not every key.
  CHECK((sum("a") == Floats{0, -3, 0, 0} && sum("a") == Floats{0, 0, 4, 0} && sum("b") == gradient));
  kv.set_gradient_compression({{"type", "2bit"}});
  THROWS(kv.set_gradient_compression({{"type", "zip"}}), GW_ERR_ARGUMENT, "zip");
  THROWS(kv.set_gradient_compression({{"type", std::string("2bit\0", 5)}}), GW_ERR_ARGUMENT, "NUL");
  CHECK((sum("b") == Floats{0.5, -0.5, 0.5, 0}));
  kv.set_gradient_compression({});
  CHECK(sum("a") == gradient && sum("b") == gradient);
}

void request_lifetimes(KVStoreDist &kv, KVStoreDist &peer) {
  const size_t length = 1 << 20;
  kv.init("w", Floats(length));
  peer.init("w", Floats(length));
  Floats out(length);
  std::thread late;
  {
    Request request = kv.pushpull_async("w", Floats(length, 1), out);
    CHECK(!request.wait_for(0.05) && !request.done());
    late = std::thread([&] { peer.push("w", Floats(length, 2)); });
  }
  CHECK(out == Floats(length, 3));
  late.join();

  // Unwinding does not wait for the peer's push, which has not been made.
  kv.push("w", Floats(length, 4));
  try {
    Floats doomed(length);
    Request request = kv.pull_async("w", doomed);
    throw std::logic_error("unwind");
  } catch (const std::logic_error &) {
  }
  gradwire::CompletionQueue queue;
  const Request pulled = kv.pull_async("w", out);
  queue.watch(pulled);
  CHECK(!queue.next(0.01));
  peer.push("w", Floats(length, 5));
  CHECK(queue.next() == pulled.handle() && pulled.done() && out == Floats(length, 9));

  // Dropping a failed request does not hide its failure.
  Floats two(2), three(3);
  Request ours = kv.allreduce_async(two);
  THROWS(peer.allreduce(three), GW_ERR_MISMATCH, "MismatchError");
  ours = Request();
  THROWS(kv.close(), GW_ERR_MISMATCH, "MismatchError");
}

void serve(gradwire::Options options, int rank) {
  options.rank = rank;
  const auto keep_largest = [](const gradwire::Update &update) {
    CHECK(update.key == "largest");
    for (size_t i = 0; i < update.value.size(); i++) {
      update.value.as<float>()[i] = std::max(update.value.as<float>()[i], update.gradient.as<float>()[i]);
    }
  };
  const auto echo = [rank](const gradwire::Command &command) {
    if (command.head == 1) throw std::runtime_error("not today");
    if (command.head == 2) return std::string(GW_MAX_COMMAND_BYTES + 1, 'x');
    return std::to_string(rank) + std::to_string(command.sender) + std::string(command.body);
  };
  if (rank == 0) return gradwire::run_server(options, keep_largest, echo);
  gradwire::Server(options, keep_largest, echo).run(3);
}

void work(gradwire::Options options, int rank) {
  options.rank = rank;
  KVStoreDist kv("dist_sync", options);
  CHECK(kv.rank() == rank && kv.num_servers() == 2 && kv.num_dead_nodes() == 0);
  kv.join();
  CHECK(kv.membership().find("\"replacement\":false") != std::string::npos);
  Floats value(400000, 5);
  kv.init("largest", value);
  for (float pushed : {1.0f, 4.0f, 2.0f}) {
    kv.push("largest", Floats(value.size(), pushed));
    kv.send_barrier();
  }
  const Request pulled = kv.pull_async("largest", value);
  kv.fetch_barrier();
  CHECK(pulled.done() && value == Floats(value.size(), 8));

  const std::string body(1000, '\0'), tail = std::to_string(rank) + body;
  CHECK((kv.send_command(GW_ALL_SERVERS, 0, body) == Strings{"0" + tail, "1" + tail}));
  THROWS(kv.send_command(1, 1), GW_ERR_ARGUMENT, "not today");
  THROWS(kv.send_command(0, 2), GW_ERR_ARGUMENT, "limit");

  Floats own{rank + 1.0f};
  std::vector<Floats> all(2, Floats(1));
  kv.allgather(own, all);
  CHECK(all[0][0] == 1 && all[1][0] == 2);
  kv.broadcast(own, 1);
  kv.allreduce(own, GW_PROD, "square");
  CHECK(own[0] == 4);
  kv.barrier();
  kv.close();
}

void job(gradwire::Options options) {
  options.num_servers = 2;
  const Request scheduler = gradwire::run_scheduler_async(options);
  std::thread servers[] = {std::thread(serve, options, 0), std::thread(serve, options, 1)};
  std::thread other(work, options, 1);
  work(options, 0);
  other.join();

  Request joined[2];
  options.rank = 0;
  KVStoreDist kv("dist_sync", options, joined[0]);
  options.rank = 1;
  KVStoreDist peer("dist_sync", options, joined[1]);
  for (const Request &request : joined) request.wait();
  kv.abort("enough");
  THROWS(peer.barrier(), GW_ERR_PEER_LOST, "enough");
  gradwire::shutdown();
  scheduler.wait();
  for (std::thread &server : servers) server.join();
}

void two_ranks_on_one_thread(gradwire::Options options) {
  Request joined[2];
  options.num_servers = 0;
  options.rank = 0;
  KVStoreDist kv("dist_sync", options, joined[0]);
  options.rank = 1;
  KVStoreDist peer("dist_sync", options, joined[1]);
  for (const Request &request : joined) request.wait();
  request_lifetimes(kv, peer);
  peer.close();
  gradwire::shutdown();
}

void rows_and_tables() {
  using Ids = std::vector<int64_t>;
  KVStoreDist kv("local");
  const double matrix[3][2] = {{1, 2}, {3, 4}, {5, 6}}, twice[2][2] = {{1, 1}, {10, 20}};
  kv.init("matrix", ConstTensor(&matrix[0][0], {3, 2}));
  kv.row_sparse_push("matrix", Ids{1, 1}, ConstTensor(&twice[0][0], {2, 2}));
  CHECK((kv.row_sparse_pull<double>("matrix", Ids{2, 1}) == std::vector<double>{5, 6, 11, 21}));
  CHECK(kv.row_sparse_pull<double>("matrix", Ids{}).empty());

  gradwire::TableOptions options;
  options.initializer = GW_UNIFORM, options.mean = 5, options.scale = 0;
  options.height = 100, options.admit_after = 2;
  kv.init_table("table", 2, options);
  kv.init_table("plain", 2);
  kv.set_optimizer("sgd", {{"lr", 1}}, {"table", "plain"});
  const Floats gradients{1, 2, 3, 4, 5, 6};
  const ConstTensor rows(gradients.data(), {3, 2});
  Floats first(4), second(2);
  // The requests own the temporary ids.
  Request pushed = kv.row_sparse_push_async({"table", "plain"}, {Ids{7, 8, 7}, Ids{-1, -1, -1}}, {rows, rows});
  Request pulled = kv.row_sparse_pull_async({"table", "plain"}, {Ids{7, 8}, Ids{-1}},
                                            {Tensor(first.data(), {2, 2}), Tensor(second.data(), {1, 2})});
  pushed.wait();
  pulled.wait();
  CHECK((first == Floats{-1, -3, 0, 0} && second == Floats{-9, -12}));
  CHECK(kv.table_info("table").find("\"candidates\":1") != std::string::npos);

  kv.init("flat", first);
  THROWS(kv.row_sparse_pull<float>("flat", Ids{0}), GW_ERR_ARGUMENT, "flat");
  THROWS(kv.row_sparse_pull<float>("table", Ids{100}), GW_ERR_ARGUMENT, "100");
  THROWS(kv.row_sparse_pull<float>("table", std::vector<int32_t>{1}), GW_ERR_ARGUMENT, "int32");
  THROWS(kv.row_sparse_push({"table", "plain"}, Ids{1, 2, 3}, {rows, rows}), GW_ERR_ARGUMENT, "2 keys came with 1");
  THROWS(kv.init_table("narrow", 0), GW_ERR_ARGUMENT, "dim");
}

void bags() {
  const gradwire::DistinctIds distinct = gradwire::distinct_ids(std::vector<int64_t>{9, -4, 9});
  CHECK((distinct.ids == std::vector<int64_t>{9, -4} && distinct.numbers == std::vector<int32_t>{0, 1, 0}));
  const Floats rows{1, 2, 10, 20};
  gradwire::Bags two{ConstTensor(rows.data(), {2, 2}), distinct.numbers, std::vector<int64_t>{0, 2}};
  Floats pooled(4), gradient(4);
  two.pool(Tensor(pooled.data(), {2, 2}));
  two.scatter(ConstTensor(rows.data(), {2, 2}), Tensor(gradient.data(), {2, 2}));
  CHECK((pooled == Floats{11, 22, 1, 2} && gradient == Floats{11, 22, 1, 2}));
  two.offsets.reset();
  THROWS(two.pool(Tensor(pooled.data(), {2, 2})), GW_ERR_ARGUMENT, "equal bags");
}

void written_rows() {
  using Ids = std::vector<int64_t>;
  KVStoreDist kv("local");
  kv.init_table("table", 2);
  const Floats written{1, 2, 3, 4, 5, 6};
  kv.set_rows("table", Ids{7, -1, 9}, ConstTensor(written.data(), {3, 2}));
  kv.delete_rows("table", Ids{-1});
  gradwire::TableOptions fives;
  fives.initializer = GW_UNIFORM, fives.mean = 5, fives.scale = 0;
  kv.set_initializer("table", fives);
  CHECK((kv.row_sparse_pull<float>("table", Ids{7, -1}) == Floats{1, 2, 5, 5}));

  std::map<int64_t, Floats> found;
  Ids id(1);
  Floats row(2);
  for (int64_t cursor = 0; kv.scan_rows("table", cursor, id, Tensor(row.data(), {1, 2})) == 1;) {
    CHECK(found.emplace(id[0], row).second);
  }
  CHECK((found == std::map<int64_t, Floats>{{7, {1, 2}}, {9, {5, 6}}}));
  THROWS(kv.set_rows("table", Ids{7}, ConstTensor(written.data(), {3, 2})), GW_ERR_ARGUMENT, "table");
}

volatile std::sig_atomic_t handled = 0;

void interrupts_are_counted_and_passed_on() {
  const auto earlier = std::signal(SIGINT, [](int) { handled = 1; });
  const uint32_t before = gradwire::count_interrupts();
  std::raise(SIGINT);
  CHECK(handled == 1 && gradwire::count_interrupts() == before + 1);
  std::signal(SIGINT, earlier);
}

void readers(gradwire::Options options, const std::string &folder) {
  options.num_workers = 1;
  options.rendezvous = "file://" + folder + "/read";
  gradwire::Options reading = options;
  reading.token = gradwire::reader_token(options);
  const std::vector<int64_t> ids{1, 0};
  {
    KVStoreDist kv("dist_sync", options);
    const float grid[2][2] = {{1, 2}, {3, 4}};
    kv.init("grid", ConstTensor(&grid[0][0], {2, 2}));
    gradwire::Reader reader(reading);
    CHECK((reader.pull<float>("grid") == Floats{1, 2, 3, 4} && reader.keys() == "[\"grid\"]"));
    CHECK((reader.row_sparse_pull<float>("grid", ids) == Floats{3, 4, 1, 2}));
    Floats row(2);
    reader.row_sparse_pull_async("grid", ConstTensor(&ids[0], 1), Tensor(row.data(), {1, 2})).wait();
    CHECK((row == Floats{3, 4}));

    Floats weights(3);
    char raw[4] = {};
    const gradwire::List<gradwire::NamedArray> held{{"weights", weights}, {"raw", raw, 4, "float8_e5m2", {2, 2}}};
    THROWS(reader.fetch(held, 0, 0), GW_ERR_TIMEOUT, "version");
    int64_t published = 0, fetched = 0;
    const Request fetching = reader.fetch_async(held, fetched);
    const Request publishing =
        kv.publish_async({{"raw", "abc", 4, "float8_e5m2", {2, 2}}, {"weights", Floats{5, 6, 7}}}, published);
    publishing.wait();
    fetching.wait();
    CHECK((published == 1 && fetched == 1 && weights == Floats{5, 6, 7} && std::string(raw) == "abc"));
    CHECK(kv.publish(held.items) == 2 && reader.describe(1).find("\"float32\"") != std::string::npos);
    THROWS(reader.fetch({{"weights", weights}}), GW_ERR_MISMATCH, "raw");
    kv.save(folder + "/served");
    reader.close();
    THROWS(reader.stats(), GW_ERR_ARGUMENT, "closed");
  }
  gradwire::shutdown();

  const Request serving = gradwire::serve_async(folder + "/served", options);
  gradwire::Reader reader(reading);
  CHECK((reader.row_sparse_pull<float>("grid", ids) == Floats{3, 4, 1, 2}));
  KVStoreDist local("local");
  local.init("grid", Floats{5, 6, 7});
  local.save(folder + "/served");
  // No read fails when a newer save gives the key another shape.
  while (reader.pull<float>("grid") != Floats{5, 6, 7}) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  serving.cancel();
}

void a_server_can_be_stopped(gradwire::Options options) {
  options.num_servers = 1;
  gradwire::Server server(options);
  std::thread running([&] { server.run(2); });
  CHECK(!server.rank());
  server.stop();
  running.join();
}

}  // namespace

int main() {
  char folder[] = "/tmp/gradwire-cpp-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  gradwire::Options options;
  options.rendezvous = std::string("file://") + folder + "/job";
  options.token = folder;
  options.num_workers = 2;
  options.timeout = 60;

  keys_and_tensors();
  rows_and_tables();
  bags();
  written_rows();
  interrupts_are_counted_and_passed_on();
  two_ranks_on_one_thread(options);
  optimizers_and_checkpoints(folder);
  compression();
  job(options);
  readers(options, folder);
  a_server_can_be_stopped(options);
  std::filesystem::remove_all(folder);
  return 0;
}
