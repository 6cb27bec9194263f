// gradwire for C++17: owning wrappers over gradwire.h, whose comments say what each call means.
//
//     gradwire::KVStoreDist kv("dist_sync");
//     kv.init("w", weights);
//     kv.set_optimizer("adam", {{"lr", 1e-3}});
//     kv.pushpull("w", gradients, weights);
//
// Failures throw gradwire::Error. Timeouts are in seconds, and a negative one is no limit.
#ifndef GRADWIRE_HPP
#define GRADWIRE_HPP

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <future>
#include <initializer_list>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire.h"

namespace gradwire {

// ---- Errors ----

class Error : public std::runtime_error {
 public:
  Error(gw_status status, const std::string &message)
      : std::runtime_error(name(status) + ("Error: " + message)), status_(status) {}
  gw_status status() const noexcept { return status_; }

 private:
  // Python's names, by which the launcher tells a cause from a consequence.
  static const char *name(gw_status status) {
    switch (status) {
      case GW_ERR_ARGUMENT: return "Argument";
      case GW_ERR_FORK: return "Fork";
      case GW_ERR_CANCELLED: return "Cancelled";
      case GW_ERR_MISMATCH: return "Mismatch";
      case GW_ERR_CONFIG: return "Config";
      case GW_ERR_AUTH: return "Auth";
      case GW_ERR_RESOURCE: return "Resource";
      case GW_ERR_PEER_LOST: return "PeerLost";
      case GW_ERR_TIMEOUT: return "Timeout";
      default: return "Internal";
    }
  }
  gw_status status_;
};

namespace detail {

template <class... Conditions>
using If = std::enable_if_t<std::conjunction_v<Conditions...>, int>;

inline void check(gw_status status) {
  if (status != GW_OK) throw Error(status, gw_last_error());
}

// False for GW_PENDING.
inline bool completed(gw_status status) {
  if (status != GW_PENDING) check(status);
  return status == GW_OK;
}

// Calls a function whose last parameter is its result.
template <class Result, class Function, class... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// Calls a function that fills a buffer, again if the result has outgrown it.
template <class Function, class... Arguments>
std::string get_text(Function function, Arguments... arguments) {
  for (std::string text(256, '\0');;) {
    const auto length = get<size_t>(function, arguments..., text.data(), text.size());
    if (length < text.size()) return text.erase(length);
    text.resize(length + 1);
  }
}

inline const char *c_string(const std::string &text, const std::string &what) {
  if (text.find('\0') != std::string::npos) throw Error(GW_ERR_ARGUMENT, what + " must not contain a NUL character");
  return text.c_str();
}

inline const char *c_string(const std::optional<std::string> &text, const std::string &what) {
  return text ? c_string(*text, what) : nullptr;
}

// Owns one of the library's handles. `free` learns whether an exception is ending the owner's life.
template <void (*free)(uint64_t handle, bool unwinding)>
class Handle {
 public:
  explicit Handle(uint64_t handle = 0) noexcept : handle_(handle) {}
  Handle(Handle &&other) noexcept : handle_(other.release()) {}
  Handle &operator=(Handle &&other) noexcept {
    const uint64_t previous = std::exchange(handle_, other.release());
    if (previous != 0) free(previous, false);
    return *this;
  }
  ~Handle() {
    if (handle_ != 0) free(handle_, std::uncaught_exceptions() > exceptions_);
  }
  uint64_t get() const noexcept { return handle_; }
  uint64_t release() noexcept { return std::exchange(handle_, 0); }

 private:
  uint64_t handle_;
  int exceptions_ = std::uncaught_exceptions();
};

inline void free_request(gw_request request, bool unwinding) {
  // Peers may never do what the request waits for, now that this worker has left their common path.
  if (unwinding) gw_cancel(request);
  // gw_wait would count as hearing of a failure. A queue leaves it for the next barrier or close to report.
  gw_queue queue = 0;
  gw_request done = 0;
  if (gw_queue_create(&queue) != GW_OK || gw_queue_watch(queue, request) != GW_OK ||
      gw_queue_next(queue, -1, &done) != GW_OK) {
    gw_wait(request, -1);
  }
  gw_queue_destroy(queue);
  gw_release(request);
}

inline void free_store(gw_store store, bool unwinding) {
  const gw_status status = gw_store_close(store);
  if (status == GW_OK || status == GW_ERR_FORK || status == GW_ERR_ARGUMENT || unwinding) return;
  std::fprintf(stderr, "gradwire: a store that was not closed had a failure to report: %s\n", gw_last_error());
}

inline void free_queue(gw_queue queue, bool) { gw_queue_destroy(queue); }
inline void free_server(gw_server server, bool) { gw_server_close(server); }

}  // namespace detail

// ---- Keys and tensors ----

// An integer or a string. 3 and "3" differ.
class Key {
 public:
  template <class Integer, detail::If<std::is_integral<Integer>> = 0>
  Key(Integer number) : number_(static_cast<int64_t>(number)) {}
  Key(std::string name) : name_(std::move(name)) {}
  Key(std::string_view name) : name_(name) {}
  Key(const char *name) : name_(name ? name : throw Error(GW_ERR_ARGUMENT, "a key's name is NULL")) {}
  explicit Key(const gw_key &key) : Key(key.name ? Key(key.name) : Key(key.number)) {}

  const std::optional<std::string> &name() const noexcept { return name_; }
  int64_t number() const noexcept { return number_; }
  gw_key c() const { return {sizeof(gw_key), detail::c_string(name_, "a key"), number_}; }

  friend bool operator==(const Key &a, const Key &b) { return a.name_ == b.name_ && a.number_ == b.number_; }
  friend bool operator!=(const Key &a, const Key &b) { return !(a == b); }
  friend bool operator<(const Key &a, const Key &b) {
    return a.name_ != b.name_ ? a.name_ < b.name_ : a.number_ < b.number_;
  }

 private:
  std::optional<std::string> name_;
  int64_t number_ = 0;
};

// An element type's dtype. Specialize it for your own 16-bit floats.
template <class T> struct DType {};
template <> struct DType<float> : std::integral_constant<gw_dtype, GW_FLOAT32> {};
template <> struct DType<double> : std::integral_constant<gw_dtype, GW_FLOAT64> {};
template <> struct DType<int8_t> : std::integral_constant<gw_dtype, GW_INT8> {};
template <> struct DType<uint8_t> : std::integral_constant<gw_dtype, GW_UINT8> {};
template <> struct DType<int16_t> : std::integral_constant<gw_dtype, GW_INT16> {};
template <> struct DType<int32_t> : std::integral_constant<gw_dtype, GW_INT32> {};
template <> struct DType<long> : std::integral_constant<gw_dtype, sizeof(long) == 8 ? GW_INT64 : GW_INT32> {};
template <> struct DType<long long> : std::integral_constant<gw_dtype, GW_INT64> {};
template <> struct DType<bool> : std::integral_constant<gw_dtype, GW_BOOL> {};

using Shape = std::vector<int64_t>;

// A view of a contiguous row-major array. Use it as Tensor or ConstTensor.
template <class Void>
class BasicTensor {
  template <class T>
  using IfElement = decltype(DType<std::remove_const_t<T>>::value, detail::If<std::is_convertible<T *, Void *>>{});

 public:
  BasicTensor(Void *data, gw_dtype dtype, Shape shape) : data_(data), dtype_(dtype), shape_(std::move(shape)) {}
  template <class T, IfElement<T> = 0>
  BasicTensor(T *data, Shape shape) : BasicTensor(data, DType<std::remove_const_t<T>>::value, std::move(shape)) {}
  template <class T, class Count, IfElement<T> = 0, detail::If<std::is_integral<Count>> = 0>
  BasicTensor(T *data, Count count) : BasicTensor(data, Shape{static_cast<int64_t>(count)}) {}

  template <class T, class A, IfElement<T> = 0>
  BasicTensor(std::vector<T, A> &values) : BasicTensor(values.data(), values.size()) {}
  template <class T, class A, IfElement<const T> = 0>
  BasicTensor(const std::vector<T, A> &values) : BasicTensor(values.data(), values.size()) {}
  // An input takes over a temporary, which would otherwise be gone before an asynchronous call has read it.
  template <class T, class A, IfElement<const T> = 0>
  BasicTensor(std::vector<T, A> &&values) : BasicTensor(values.data(), values.size()) {
    owner_ = std::make_shared<std::vector<T, A>>(std::move(values));
  }
  template <class T, class A>
  BasicTensor(const std::vector<T, A> &&) = delete;
  template <class Other, detail::If<std::is_convertible<Other *, Void *>> = 0>
  BasicTensor(const BasicTensor<Other> &other) : BasicTensor(other.data(), other.dtype(), other.shape()) {}

  Void *data() const noexcept { return data_; }
  gw_dtype dtype() const noexcept { return dtype_; }
  const Shape &shape() const noexcept { return shape_; }
  size_t size() const noexcept {
    size_t count = 1;
    for (int64_t extent : shape_) count *= static_cast<size_t>(extent);
    return count;
  }

  // The elements. Throws unless they are of type T.
  template <class T>
  auto *as() const {
    if (DType<T>::value != dtype_) throw Error(GW_ERR_ARGUMENT, "the tensor's elements are of another type");
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T> *>(data_);
  }

  gw_tensor c() const noexcept {
    return {sizeof(gw_tensor), const_cast<void *>(data_), shape_.data(), static_cast<int32_t>(shape_.size()), dtype_};
  }

 private:
  Void *data_;
  gw_dtype dtype_;
  Shape shape_;
  std::shared_ptr<void> owner_;
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

// A parameter that takes one item, a braced list of them or a vector of them.
template <class Item>
struct List {
  List() = default;
  List(std::initializer_list<Item> many) : items(many) {}
  template <class One, detail::If<std::is_convertible<One, Item>> = 0>
  List(One &&one) : items{Item(std::forward<One>(one))} {}
  template <class T, detail::If<std::is_convertible<T &, Item>> = 0>
  List(std::vector<T> &many) : items(many.begin(), many.end()) {}
  template <class T, detail::If<std::is_convertible<const T &, Item>> = 0>
  List(const std::vector<T> &many) : items(many.begin(), many.end()) {}
  template <class T, detail::If<std::is_convertible<T, Item>> = 0>
  List(std::vector<T> &&many) : items(std::make_move_iterator(many.begin()), std::make_move_iterator(many.end())) {}

  // Its data() is never NULL, which would mean "every key" to some calls.
  auto c() const {
    std::vector<decltype(items[0].c())> converted;
    converted.reserve(items.size() + 1);
    for (const Item &item : items) converted.push_back(item.c());
    return converted;
  }

  std::vector<Item> items;
};

using Keys = List<Key>;
using Inputs = List<ConstTensor>;
using Outputs = List<Tensor>;

// ---- Requests ----

// A call in flight. Declare it after the memory that it borrows: destroying it, or assigning to it, waits until
// the library has let go of that memory. If an exception destroys it, it is cancelled first.
class [[nodiscard]] Request {
 public:
  Request() = default;
  explicit Request(gw_request handle, Inputs inputs = {}) noexcept : inputs_(std::move(inputs)), handle_(handle) {}
  Request(Request &&) = default;
  Request &operator=(Request &&other) noexcept {
    handle_ = std::move(other.handle_);  // The earlier call ends before its inputs go.
    inputs_.items.swap(other.inputs_.items);
    return *this;
  }

  void wait() const { wait_for(-1); }
  // False if time ran out, which cancels nothing.
  bool wait_for(double timeout) const { return detail::completed(gw_wait(handle(), timeout)); }
  bool done() const { return detail::completed(gw_test(handle())); }
  void cancel() const { detail::check(gw_cancel(handle())); }

  // Waits for a command, and returns one server's reply.
  std::string reply(int32_t server) const {
    wait();
    return detail::get_text(gw_command_reply, handle(), server);
  }

  // Waits for a receive, and returns the member that it came from.
  int32_t source() const {
    wait();
    return detail::get<int32_t>(gw_source, handle());
  }

  gw_request handle() const noexcept { return handle_.get(); }

 private:
  Inputs inputs_;  // Before the handle, so that it is destroyed after it.
  detail::Handle<detail::free_request> handle_;
};

namespace detail {

template <class Function, class... Arguments>
Request start(Function function, Arguments... arguments) {
  return Request(get<gw_request>(function, arguments...));
}

}  // namespace detail

// Lets one thread learn of many requests' completion.
class CompletionQueue {
 public:
  void watch(const Request &request) { detail::check(gw_queue_watch(handle_.get(), request.handle())); }

  // The handle() of a request that has completed, or nothing if time ran out.
  std::optional<gw_request> next(double timeout = -1) {
    gw_request request = 0;
    if (!detail::completed(gw_queue_next(handle_.get(), timeout, &request))) return std::nullopt;
    return request;
  }

 private:
  detail::Handle<detail::free_queue> handle_{detail::get<gw_queue>(gw_queue_create)};
};

// ---- Stores ----

// As gw_options: a field left alone comes from the environment.
struct Options {
  std::optional<std::string> rendezvous, token, group_name;
  double timeout = GW_UNSET;
  int32_t rank = GW_UNSET, num_workers = GW_UNSET, num_servers = GW_UNSET, staleness = GW_UNSET;
  int64_t customer_id = GW_UNSET;
  std::vector<int32_t> ranks;
  gw_store parent = 0;
  bool private_job = false, deterministic = false;
  std::optional<bool> elastic;

  gw_options c() const {
    gw_options options = GW_OPTIONS_INIT;
    options.rendezvous = detail::c_string(rendezvous, "the rendezvous");
    options.token = detail::c_string(token, "the token");
    options.timeout = timeout;
    options.rank = rank;
    options.num_workers = num_workers;
    options.num_servers = num_servers;
    options.private_job = private_job;
    options.parent = parent;
    options.customer_id = customer_id;
    options.ranks = ranks.empty() ? nullptr : ranks.data();
    options.num_ranks = ranks.size();
    options.group_name = detail::c_string(group_name, "the group's name");
    options.deterministic = deterministic;
    options.staleness = staleness;
    if (elastic) options.elastic = *elastic;
    return options;
  }
};

// As gw_table_options, without the width. A limit of 0 is no limit.
struct TableOptions {
  int32_t initializer = GW_ZEROS;
  double mean = 0, scale = 1;
  uint64_t seed = 0;
  int64_t height = 0, admit_after = 1, max_age = 0, max_rows = 0, max_bytes = 0;
  bool evict = false;

  gw_table_options c(int64_t dim) const noexcept {
    gw_table_options options = GW_TABLE_INIT;
    options.dim = dim;
    options.height = height;
    options.mean = mean;
    options.scale = scale;
    options.seed = seed;
    options.initializer = initializer;
    options.evict = evict;
    options.max_rows = max_rows;
    options.max_bytes = max_bytes;
    options.max_age = max_age;
    options.admit_after = admit_after;
    return options;
  }
};

using Settings = std::map<std::string, double>;
using Parameters = std::map<std::string, std::string>;
using Planes = std::vector<std::string>;

struct KeyInfo {
  gw_dtype dtype;
  Shape shape;
};

struct Collective {
  int32_t kind = GW_ALLREDUCE, op = GW_SUM, root = 0, priority = 0;
  std::optional<std::string> name = std::nullopt;
};

class KVStoreDist {
 public:
  // Blocks until every process of the job has joined.
  explicit KVStoreDist(const std::string &type = "dist_sync", const Options &options = {}) {
    const gw_options given = options.c();
    handle_ = Handle(detail::get<gw_store>(gw_store_create, detail::c_string(type, "the type"), &given));
  }

  // Does not block. The store takes data calls once `joined` has succeeded.
  KVStoreDist(const std::string &type, const Options &options, Request &joined) {
    const gw_options given = options.c();
    gw_store store = 0;
    Request joining = detail::start(gw_store_open, detail::c_string(type, "the type"), &given, &store);
    handle_ = Handle(store);
    joined = std::move(joining);
  }

  // The destructor closes too, but can only print a failure that this would throw.
  void close() {
    if (handle() != 0) detail::check(gw_store_close(handle_.release()));
  }
  Request leave_async() { return detail::start(gw_store_leave, handle()); }
  void abort(const std::string &reason) { detail::check(gw_store_abort(handle(), reason.c_str())); }
  void set_timeout(double seconds) { detail::check(gw_set_timeout(handle(), seconds)); }

  gw_store handle() const noexcept { return handle_.get(); }
  int32_t rank() const { return detail::get<int32_t>(gw_rank, handle()); }
  int32_t num_workers() const { return detail::get<int32_t>(gw_num_workers, handle()); }
  int32_t num_servers() const { return detail::get<int32_t>(gw_num_servers, handle()); }
  int64_t customer_id() const { return detail::get<int64_t>(gw_customer_id, handle()); }
  std::string rendezvous() const { return detail::get_text(gw_store_rendezvous, handle()); }
  std::string stats() const { return detail::get_text(gw_stats, handle()); }
  int32_t num_dead_nodes(int32_t roles = GW_ROLE_WORKER | GW_ROLE_SERVER | GW_ROLE_SCHEDULER) const {
    return detail::get<int32_t>(gw_num_dead_nodes, handle(), roles);
  }
  KeyInfo key_info(const Key &key) const {
    const gw_key given = key.c();
    KeyInfo info{0, Shape(GW_MAX_NDIM)};
    int32_t ndim = 0;
    detail::check(gw_key_info(handle(), &given, &info.dtype, &ndim, info.shape.data()));
    info.shape.resize(static_cast<size_t>(ndim));
    return info;
  }

  // Elastic stores. A replacement's first push, all-reduce or send_barrier joins too, blocking even if it is async.

  Request join_async() { return detail::start(gw_join, handle()); }
  void join() { join_async().wait(); }
  std::string membership() const { return detail::get_text(gw_membership, handle()); }

  // Values.

  Request init_async(const Keys &keys, Inputs values) {
    const auto request = with_keys(gw_init, keys, paired(keys, values).data());
    return Request(request, std::move(values));
  }
  Request push_async(const Keys &keys, Inputs values, int32_t priority = 0) {
    const auto request = with_keys(gw_push, keys, paired(keys, values).data(), priority);
    return Request(request, std::move(values));
  }
  Request pull_async(const Keys &keys, const Outputs &outs, int32_t priority = 0) {
    return Request(with_keys(gw_pull, keys, paired(keys, outs).data(), priority));
  }
  Request pushpull_async(const Keys &keys, Inputs values, const Outputs &outs, int32_t priority = 0) {
    const auto request = with_keys(gw_pushpull, keys, paired(keys, values).data(), paired(keys, outs).data(), priority);
    return Request(request, std::move(values));
  }
  // Writes over the values.
  Request pushpull_async(const Keys &keys, const Outputs &values, int32_t priority = 0) {
    return Request(with_keys(gw_pushpull, keys, paired(keys, values).data(), nullptr, priority));
  }

  void init(const Keys &keys, Inputs values) { init_async(keys, std::move(values)).wait(); }
  void push(const Keys &keys, Inputs values, int32_t priority = 0) {
    push_async(keys, std::move(values), priority).wait();
  }
  void pull(const Keys &keys, const Outputs &outs, int32_t priority = 0) { pull_async(keys, outs, priority).wait(); }
  void pushpull(const Keys &keys, Inputs values, const Outputs &outs, int32_t priority = 0) {
    pushpull_async(keys, std::move(values), outs, priority).wait();
  }
  void pushpull(const Keys &keys, const Outputs &values, int32_t priority = 0) {
    pushpull_async(keys, values, priority).wait();
  }

  // The key's value, flattened.
  template <class T>
  std::vector<T> pull(const Key &key) {
    const Shape shape = key_info(key).shape;
    std::vector<T> values(Tensor(nullptr, DType<T>::value, shape).size());
    pull(key, Tensor(values.data(), shape));
    return values;
  }

  // Rows and tables. Ids are int64, and the shape of their rows is theirs followed by the key's width.

  Request init_table_async(const Key &key, int64_t dim, const TableOptions &options = {}) {
    const gw_key given = key.c();
    const gw_table_options table = options.c(dim);
    return detail::start(gw_init_table, handle(), &given, &table);
  }
  Request row_sparse_push_async(const Keys &keys, const Inputs &ids, const Inputs &rows, int32_t priority = 0) {
    // Gathered before the call, since nothing may throw once the library borrows them.
    Inputs inputs = rows;
    inputs.items.insert(inputs.items.end(), ids.items.begin(), ids.items.end());
    const auto request =
        with_keys(gw_row_sparse_push, keys, paired(keys, ids).data(), paired(keys, rows).data(), priority);
    return Request(request, std::move(inputs));
  }
  Request row_sparse_pull_async(const Keys &keys, Inputs ids, const Outputs &outs, int32_t priority = 0) {
    const auto request =
        with_keys(gw_row_sparse_pull, keys, paired(keys, ids).data(), paired(keys, outs).data(), priority);
    return Request(request, std::move(ids));
  }

  void init_table(const Key &key, int64_t dim, const TableOptions &options = {}) {
    init_table_async(key, dim, options).wait();
  }
  void row_sparse_push(const Keys &keys, const Inputs &ids, const Inputs &rows, int32_t priority = 0) {
    row_sparse_push_async(keys, ids, rows, priority).wait();
  }
  void row_sparse_pull(const Keys &keys, Inputs ids, const Outputs &outs, int32_t priority = 0) {
    row_sparse_pull_async(keys, std::move(ids), outs, priority).wait();
  }

  // The rows, flattened.
  template <class T>
  std::vector<T> row_sparse_pull(const Key &key, const ConstTensor &ids) {
    const Shape whole = key_info(key).shape;
    Shape shape = ids.shape();
    shape.push_back(whole.size() == 2 ? whole[1] : 0);  // The library refuses a key that has no rows.
    std::vector<T> rows(Tensor(nullptr, DType<T>::value, shape).size());
    row_sparse_pull(key, ids, Tensor(rows.data(), shape));
    return rows;
  }

  std::string table_info(const Key &key) const {
    const gw_key given = key.c();
    return detail::get_text(gw_table_info, handle(), &given);
  }

  // Barriers and checkpoints.

  Request barrier_async() { return detail::start(gw_barrier, handle()); }
  Request send_barrier_async() { return detail::start(gw_send_barrier, handle()); }
  Request fetch_barrier_async() { return detail::start(gw_fetch_barrier, handle()); }
  Request save_async(const std::string &directory) {
    return detail::start(gw_save, handle(), detail::c_string(directory, "the directory"));
  }
  Request load_async(const std::string &directory) {
    return detail::start(gw_load, handle(), detail::c_string(directory, "the directory"));
  }

  void barrier() { barrier_async().wait(); }
  void send_barrier() { send_barrier_async().wait(); }
  void fetch_barrier() { fetch_barrier_async().wait(); }
  void save(const std::string &directory) { save_async(directory).wait(); }
  void load(const std::string &directory) { load_async(directory).wait(); }

  // Optimizers. With no `keys`, a call covers every key, present and future.

  void set_optimizer(const std::string &name, const Settings &settings = {}) { optimize(name, settings, nullptr, 0); }
  void set_optimizer(const std::string &name, const Settings &settings, const Keys &keys) {
    optimize(name, settings, keys.c().data(), keys.items.size());
  }
  void clear_optimizer() { optimize(std::nullopt, {}, nullptr, 0); }
  void clear_optimizer(const Keys &keys) { optimize(std::nullopt, {}, keys.c().data(), keys.items.size()); }
  void set_learning_rate(double rate) { detail::check(gw_set_learning_rate(handle(), rate, nullptr, 0)); }
  void set_learning_rate(double rate, const Keys &keys) {
    detail::check(gw_set_learning_rate(handle(), rate, keys.c().data(), keys.items.size()));
  }
  std::string optimizer() const { return detail::get_text(gw_get_optimizer, handle(), nullptr); }
  std::string optimizer(const Key &key) const {
    const gw_key given = key.c();
    return detail::get_text(gw_get_optimizer, handle(), &given);
  }

  // Compression, as in {{"type", "topk"}, {"k", "0.01"}}. No parameters turn it off. `keys` is as for optimizers.

  void set_gradient_compression(const Parameters &parameters) { compress(parameters, nullptr, 0); }
  void set_gradient_compression(const Parameters &parameters, const Keys &keys) {
    compress(parameters, keys.c().data(), keys.items.size());
  }

  // A key's planes on the servers. One worker may call these alone.

  std::string state_info(const Key &key) const {
    const gw_key given = key.c();
    return detail::get_text(gw_state_info, handle(), &given);
  }
  Request read_state_async(const Key &key, const Planes &planes, const Outputs &outs) {
    const gw_key given = key.c();
    const auto names = plane_names(planes, outs.items.size());
    return detail::start(gw_read_state, handle(), &given, names.size(), names.data(), outs.c().data());
  }
  Request write_state_async(const Key &key, const std::optional<std::string> &optimizer, int64_t steps,
                            const Planes &planes, Inputs values) {
    const gw_key given = key.c();
    const auto names = plane_names(planes, values.items.size());
    const char *name = detail::c_string(optimizer, "the optimizer's name");
    const auto request = detail::get<gw_request>(gw_write_state, handle(), &given, name, steps, names.size(),
                                                 names.data(), values.c().data());
    return Request(request, std::move(values));
  }

  void read_state(const Key &key, const Planes &planes, const Outputs &outs) {
    read_state_async(key, planes, outs).wait();
  }
  void write_state(const Key &key, const std::optional<std::string> &optimizer, int64_t steps, const Planes &planes,
                   Inputs values) {
    write_state_async(key, optimizer, steps, planes, std::move(values)).wait();
  }

  // Collectives. What only the root needs is ignored on other members.

  Request collective_async(const Collective &call, Inputs inputs, const Outputs &outputs) {
    const auto ins = inputs.c(), outs = outputs.c();
    const char *name = detail::c_string(call.name, "the name");
    const gw_collective_args args = {sizeof args, call.kind,  call.op,    call.root,   call.priority,
                                     name,        ins.data(), ins.size(), outs.data(), outs.size()};
    return Request(detail::get<gw_request>(gw_collective, handle(), &args), std::move(inputs));
  }
  Request allreduce_async(const Tensor &value, int32_t op = GW_SUM, std::optional<std::string> name = std::nullopt) {
    return collective_async({GW_ALLREDUCE, op, 0, 0, std::move(name)}, value, value);
  }

  void allreduce(const Tensor &value, int32_t op = GW_SUM, std::optional<std::string> name = std::nullopt) {
    allreduce_async(value, op, std::move(name)).wait();
  }
  void broadcast(const Tensor &value, int32_t root = 0) {
    collective_async({GW_BROADCAST, GW_SUM, root}, root == rank() ? Inputs(value) : Inputs(), value).wait();
  }
  void allgather(const ConstTensor &value, const Outputs &outs) {
    collective_async({GW_ALLGATHER}, value, outs).wait();
  }
  // Writes over the root's value.
  void reduce(const Tensor &value, int32_t root = 0, int32_t op = GW_SUM) {
    collective_async({GW_REDUCE, op, root}, value, root == rank() ? Outputs(value) : Outputs()).wait();
  }
  void reduce_scatter(Inputs values, const Tensor &out, int32_t op = GW_SUM) {
    collective_async({GW_REDUCE_SCATTER, op}, std::move(values), out).wait();
  }
  void gather(const ConstTensor &value, const Outputs &outs, int32_t root = 0) {
    collective_async({GW_GATHER, GW_SUM, root}, value, root == rank() ? outs : Outputs()).wait();
  }
  void scatter(Inputs values, const Tensor &out, int32_t root = 0) {
    collective_async({GW_SCATTER, GW_SUM, root}, root == rank() ? std::move(values) : Inputs(), out).wait();
  }
  void alltoall(Inputs values, const Outputs &outs) { collective_async({GW_ALLTOALL}, std::move(values), outs).wait(); }

  // Between two members. A `source` of GW_UNSET is any member.

  Request send_async(const ConstTensor &value, int32_t destination, std::optional<std::string> name = std::nullopt) {
    return collective_async({GW_SEND, GW_SUM, destination, 0, std::move(name)}, value, Outputs());
  }
  Request recv_async(const Tensor &out, int32_t source = GW_UNSET, std::optional<std::string> name = std::nullopt) {
    return collective_async({GW_RECV, GW_SUM, source, 0, std::move(name)}, Inputs(), out);
  }

  void send(const ConstTensor &value, int32_t destination, std::optional<std::string> name = std::nullopt) {
    send_async(value, destination, std::move(name)).wait();
  }
  // Returns the member that sent it.
  int32_t recv(const Tensor &out, int32_t source = GW_UNSET, std::optional<std::string> name = std::nullopt) {
    return recv_async(out, source, std::move(name)).source();
  }

  // Commands to server programs.

  Request send_command_async(int32_t server, int32_t head, std::string_view body = {}) {
    return detail::start(gw_send_command, handle(), server, head, body.data(), body.size());
  }
  // The server's reply, or for GW_ALL_SERVERS every server's, by rank.
  std::vector<std::string> send_command(int32_t server, int32_t head, std::string_view body = {}) {
    const Request request = send_command_async(server, head, body);
    if (server != GW_ALL_SERVERS) return {request.reply(server)};
    request.wait();
    std::vector<std::string> replies;
    for (int32_t each = 0; each < num_servers(); each++) replies.push_back(request.reply(each));
    return replies;
  }

 private:
  using Handle = detail::Handle<detail::free_store>;

  template <class Item>
  static std::vector<gw_tensor> paired(const Keys &keys, const List<Item> &tensors) {
    if (keys.items.size() == tensors.items.size()) return tensors.c();
    throw Error(GW_ERR_ARGUMENT, std::to_string(keys.items.size()) + " keys came with " +
                                     std::to_string(tensors.items.size()) + " tensors; give one tensor for each key");
  }

  static std::vector<const char *> plane_names(const Planes &planes, size_t tensors) {
    if (planes.size() != tensors) {
      throw Error(GW_ERR_ARGUMENT, std::to_string(planes.size()) + " planes came with " + std::to_string(tensors) +
                                       " tensors; give one tensor for each plane");
    }
    std::vector<const char *> names;
    for (const std::string &plane : planes) names.push_back(detail::c_string(plane, "a plane's name"));
    return names;
  }

  template <class Function, class... Arguments>
  gw_request with_keys(Function function, const Keys &keys, Arguments... arguments) {
    return detail::get<gw_request>(function, handle(), keys.items.size(), keys.c().data(), arguments...);
  }

  void optimize(const std::optional<std::string> &name, const Settings &settings, const gw_key *keys, size_t count) {
    std::vector<gw_setting> given;
    for (const auto &[setting, value] : settings) {
      given.push_back({sizeof(gw_setting), detail::c_string(setting, "a setting's name"), value});
    }
    const char *optimizer = detail::c_string(name, "the optimizer's name");
    detail::check(gw_set_optimizer(handle(), optimizer, given.data(), given.size(), keys, count));
  }

  void compress(const Parameters &parameters, const gw_key *keys, size_t count) {
    std::vector<gw_parameter> given;
    for (const auto &[name, value] : parameters) {
      given.push_back({sizeof(gw_parameter), detail::c_string(name, "a parameter's name"),
                       detail::c_string(value, "a parameter's value")});
    }
    detail::check(gw_set_gradient_compression(handle(), given.data(), given.size(), keys, count));
  }

  Handle handle_;
};

// ---- Dedicated roles ----

// Change `value` in place. Both tensors are slices of the flattened key, from element `offset`.
struct Update {
  int64_t customer_id;
  int32_t sender;  // GW_UNSET for a round's sum.
  Key key;
  int64_t offset;
  ConstTensor gradient;
  Tensor value;
};

struct Command {
  int64_t customer_id;
  int32_t sender;
  int32_t head;
  std::string_view body;
};

// What they are given is valid until they return. An exception fails that command, or for an update the store.
using Updater = std::function<void(const Update &)>;
using CommandHandler = std::function<std::string(const Command &)>;

// A dedicated server. It is neither copied nor moved, since its handlers and other threads refer to it.
class Server {
 public:
  explicit Server(const Options &options = {}, Updater updater = nullptr, CommandHandler handler = nullptr)
      : updater_(std::move(updater)), handler_(std::move(handler)) {
    const gw_options given = options.c();
    const int32_t events = (updater_ ? GW_EVENT_UPDATE : 0) | (handler_ ? GW_EVENT_COMMAND : 0);
    handle_ = detail::get<gw_server>(gw_server_open, &given, events);
    owner_ = detail::Handle<detail::free_server>(handle_);
  }

  // Serves until every worker has finished or stop() is called, and throws if the job fails. Handlers run on the
  // calling thread and `threads - 1` others. Call it once.
  void run(int threads = 1) {
    {
      std::vector<std::future<void>> helpers;
      try {
        for (int i = 1; i < threads; i++) helpers.push_back(std::async(std::launch::async, [this] { serve(); }));
        serve();
      } catch (...) {
        stop();
        throw;
      }
      for (auto &helper : helpers) helper.get();
    }
    // Closing frees the events, so it comes after the last handler has returned.
    const gw_status status = gw_server_close(owner_.release());
    if (!stopping_) detail::check(status);
  }

  // Makes run() return. Any thread, handler or signal handler may call it.
  void stop() noexcept { stopping_ = true; }

  // Nothing until the job has formed.
  std::optional<int32_t> rank() const {
    int32_t rank = 0;
    if (!detail::completed(gw_server_rank(handle_, &rank))) return std::nullopt;
    return rank;
  }

 private:
  void serve() {
    constexpr double seconds_between_stop_checks = 0.25;
    while (!stopping_) {
      gw_event event{};
      event.struct_size = sizeof event;
      const gw_status status = gw_server_next(handle_, seconds_between_stop_checks, &event);
      if (status == GW_ERR_CANCELLED) return;
      if (detail::completed(status)) answer(event);
    }
  }

  void answer(const gw_event &event) {
    std::string reply;
    std::optional<std::string> failure;
    try {
      reply = dispatch(event);
    } catch (const std::exception &error) {
      failure = error.what();
    } catch (...) {
      failure = "the handler threw something that is not a std::exception";
    }
    // This fails only if the server has stopped, and closing it tells why.
    gw_server_answer(handle_, event.id, reply.data(), reply.size(), failure ? failure->c_str() : nullptr);
  }

  std::string dispatch(const gw_event &event) {
    if (event.kind == GW_EVENT_UPDATE) {
      const auto view = [](const gw_tensor &t) { return Tensor(t.data, t.dtype, Shape(t.shape, t.shape + t.ndim)); };
      const Key key(event.key);
      updater_({event.customer_id, event.sender, key, event.offset, view(event.gradient), view(event.value)});
      return {};
    }
    const std::string_view body(static_cast<const char *>(event.body), event.body_size);
    std::string reply = handler_({event.customer_id, event.sender, event.head, body});
    if (reply.size() <= GW_MAX_COMMAND_BYTES) return reply;
    throw std::length_error("the reply is over the limit of " + std::to_string(GW_MAX_COMMAND_BYTES) + " bytes");
  }

  Updater updater_;
  CommandHandler handler_;
  gw_server handle_ = 0;  // Never changes, so any thread may read it while run() closes the server.
  detail::Handle<detail::free_server> owner_;
  std::atomic<bool> stopping_{false};
};

enum class Role : int32_t { worker = GW_ROLE_WORKER, server = GW_ROLE_SERVER, scheduler = GW_ROLE_SCHEDULER };

// The role that the environment gives this process: see gw_role.
inline Role role() { return static_cast<Role>(detail::get<int32_t>(gw_role)); }

inline Request run_scheduler_async(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::start(gw_run_scheduler, &given);
}
inline Request run_server_async(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::start(gw_run_server, &given);
}

// Each blocks until every worker has finished.
inline void run_scheduler(const Options &options = {}) { run_scheduler_async(options).wait(); }
inline void run_server(const Options &options = {}, Updater updater = nullptr, CommandHandler handler = nullptr) {
  if (!updater && !handler) return run_server_async(options).wait();
  Server(options, std::move(updater), std::move(handler)).run();
}

// ---- The process ----

inline std::string build_info() { return detail::get_text(gw_build_info); }
inline std::string survey(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::get_text(gw_survey, &given);
}
inline Request shutdown_async() { return detail::start(gw_shutdown); }
inline void shutdown() { shutdown_async().wait(); }
inline void quiesce(bool flush) { detail::check(gw_quiesce(flush)); }

}  // namespace gradwire

#endif  // GRADWIRE_HPP
