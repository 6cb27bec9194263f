// Part of gradwire.hpp: a worker's store.
#ifndef GRADWIRE_STORE_HPP
#define GRADWIRE_STORE_HPP

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "arrays.hpp"
#include "memory.hpp"
#include "options.hpp"
#include "request.hpp"
#include "tensor.hpp"

namespace gradwire {

using Settings = std::map<std::string, double>;
using Parameters = std::map<std::string, std::string>;
using Planes = std::vector<std::string>;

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
  double timeout() const { return detail::get<double>(gw_get_timeout, handle()); }
  int32_t rank() const { return detail::get<int32_t>(gw_rank, handle()); }
  int32_t num_workers() const { return detail::get<int32_t>(gw_num_workers, handle()); }
  int32_t num_servers() const { return detail::get<int32_t>(gw_num_servers, handle()); }
  int64_t customer_id() const { return detail::get<int64_t>(gw_customer_id, handle()); }
  std::string rendezvous() const { return detail::get_text(gw_store_rendezvous, handle()); }
  std::string stats() const { return detail::get_text(gw_stats, handle()); }
  int32_t num_dead_nodes(int32_t roles = GW_ROLE_WORKER | GW_ROLE_SERVER | GW_ROLE_SCHEDULER) const {
    return detail::get<int32_t>(gw_num_dead_nodes, handle(), roles);
  }
  KeyInfo key_info(const Key &key) const { return detail::key_info(gw_key_info, handle(), key); }

  // Zeros, in memory that this host's peers read where it lies. The array may outlive the store, but not grow after it.
  template <class T>
  Array<T> array(size_t count) const {
    return Array<T>(count, Allocator<T>(handle()));
  }

  // Elastic stores. A replacement's first push, all-reduce or send_barrier joins too, blocking even if it is async.

  Request join_async() { return detail::start(gw_join, handle()); }
  void join() { join_async().wait(); }
  std::string membership() const { return detail::get_text(gw_membership, handle()); }

  // Values.

  Request init_async(const Keys &keys, Inputs values) {
    const auto request = with_keys(gw_init, keys, detail::paired(keys, values).data());
    return Request(request, std::move(values));
  }
  Request push_async(const Keys &keys, Inputs values, int32_t priority = 0) {
    const auto request = with_keys(gw_push, keys, detail::paired(keys, values).data(), priority);
    return Request(request, std::move(values));
  }
  Request pull_async(const Keys &keys, const Outputs &outs, int32_t priority = 0) {
    return Request(with_keys(gw_pull, keys, detail::paired(keys, outs).data(), priority));
  }
  Request pushpull_async(const Keys &keys, Inputs values, const Outputs &outs, int32_t priority = 0) {
    const auto request =
        with_keys(gw_pushpull, keys, detail::paired(keys, values).data(), detail::paired(keys, outs).data(), priority);
    return Request(request, std::move(values));
  }
  // Writes over the values.
  Request pushpull_async(const Keys &keys, const Outputs &values, int32_t priority = 0) {
    return Request(with_keys(gw_pushpull, keys, detail::paired(keys, values).data(), nullptr, priority));
  }

  void init(const Keys &keys, Inputs values) { init_async(keys, std::move(values)).wait(); }
  void push(const Keys &keys, Inputs values, int32_t priority = 0) {
    check_wait(keys, true, false);
    push_async(keys, std::move(values), priority).wait();
  }
  void pull(const Keys &keys, const Outputs &outs, int32_t priority = 0) {
    check_wait(keys, false, true);
    pull_async(keys, outs, priority).wait();
  }
  void pushpull(const Keys &keys, Inputs values, const Outputs &outs, int32_t priority = 0) {
    check_wait(keys, true, true);
    pushpull_async(keys, std::move(values), outs, priority).wait();
  }
  void pushpull(const Keys &keys, const Outputs &values, int32_t priority = 0) {
    check_wait(keys, true, true);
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
        with_keys(gw_row_sparse_push, keys, detail::paired(keys, ids).data(), detail::paired(keys, rows).data(), priority);
    return Request(request, std::move(inputs));
  }
  Request row_sparse_pull_async(const Keys &keys, Inputs ids, const Outputs &outs, int32_t priority = 0) {
    const auto request =
        with_keys(gw_row_sparse_pull, keys, detail::paired(keys, ids).data(), detail::paired(keys, outs).data(), priority);
    return Request(request, std::move(ids));
  }

  void init_table(const Key &key, int64_t dim, const TableOptions &options = {}) {
    init_table_async(key, dim, options).wait();
  }
  void row_sparse_push(const Keys &keys, const Inputs &ids, const Inputs &rows, int32_t priority = 0) {
    check_wait(keys, true, false);
    row_sparse_push_async(keys, ids, rows, priority).wait();
  }
  void row_sparse_pull(const Keys &keys, Inputs ids, const Outputs &outs, int32_t priority = 0) {
    check_wait(keys, false, true);
    row_sparse_pull_async(keys, std::move(ids), outs, priority).wait();
  }

  // The rows, flattened.
  template <class T>
  std::vector<T> row_sparse_pull(const Key &key, const ConstTensor &ids) {
    const Shape shape = detail::shape_of_rows(key_info(key), ids);
    std::vector<T> rows(Tensor(nullptr, DType<T>::value, shape).size());
    row_sparse_pull(key, ids, Tensor(rows.data(), shape));
    return rows;
  }

  // One worker may call these alone.

  void set_rows(const Key &key, const ConstTensor &ids, const ConstTensor &rows) {
    const gw_key given = key.c();
    const gw_tensor tensors[] = {ids.c(), rows.c()};
    detail::check(gw_set_rows(handle(), &given, &tensors[0], &tensors[1], nullptr));
  }
  void delete_rows(const Key &key, const ConstTensor &ids) {
    const gw_key given = key.c();
    detail::check(gw_delete_rows(handle(), &given, Inputs(ids).c().data(), nullptr));
  }
  // Returns how many rows it filled in, which is 0 at the end. The cursor starts as 0.
  size_t scan_rows(const Key &key, int64_t &cursor, const Tensor &ids, const Tensor &rows) {
    const gw_key given = key.c();
    const gw_tensor tensors[] = {ids.c(), rows.c()};
    return detail::get<size_t>(gw_scan_rows, handle(), &given, &cursor, &tensors[0], &tensors[1]);
  }
  void set_initializer(const Key &key, const TableOptions &options) {
    const gw_key given = key.c();
    const gw_table_options table = options.c(0);
    detail::check(gw_set_initializer(handle(), &given, &table, nullptr));
  }

  std::string table_info(const Key &key) const {
    const gw_key given = key.c();
    return detail::get_text(gw_table_info, handle(), &given);
  }

  // Makes the arrays the newest version for readers. One worker may call it alone.

  // The request borrows `version`, as it does the arrays.
  Request publish_async(const List<ConstNamedArray> &arrays, int64_t &version) {
    const auto given = arrays.c();
    Inputs inputs;
    for (const ConstNamedArray &array : arrays.items) inputs.items.push_back(array.tensor());
    return Request(detail::get<gw_request>(gw_publish, handle(), given.size(), given.data(), &version), std::move(inputs));
  }
  int64_t publish(const List<ConstNamedArray> &arrays) {
    int64_t version = 0;
    publish_async(arrays, version).wait();
    return version;
  }

  // Barriers and checkpoints.

  Request barrier_async() { return detail::start(gw_barrier, handle()); }
  Request send_barrier_async() { return detail::start(gw_send_barrier, handle()); }
  Request fetch_barrier_async() { return detail::start(gw_fetch_barrier, handle()); }
  // The store's other calls block until the snapshot is fixed, and then go on while it is written.
  Request save_async(const std::string &directory, bool incremental = false) {
    gw_request fixed = 0;
    Request written = detail::start(gw_save_async, handle(), detail::c_string(directory, "the directory"),
                                    int32_t{incremental}, &fixed);
    gw_release(fixed);
    return written;
  }
  Request load_async(const std::string &directory) {
    return detail::start(gw_load, handle(), detail::c_string(directory, "the directory"));
  }

  void barrier() { barrier_async().wait(); }
  void send_barrier() { send_barrier_async().wait(); }
  void fetch_barrier() { fetch_barrier_async().wait(); }
  void save(const std::string &directory, bool incremental = false) {
    detail::start(incremental ? gw_save_incremental : gw_save, handle(), detail::c_string(directory, "the directory"))
        .wait();
  }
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

  void undo_push(const Keys &keys) { detail::check(gw_undo_push(handle(), keys.c().data(), keys.items.size())); }
  std::string residual_keys() const { return detail::get_text(gw_residual_keys, handle()); }

  // A key's residuals, as opaque bytes. One worker may call these alone.

  std::string residuals(const Key &key) const {
    const gw_key given = key.c();
    return detail::get_text(gw_read_residuals, handle(), &given);
  }
  void set_residuals(const Key &key, const std::string &data) {
    const gw_key given = key.c();
    detail::check(gw_write_residuals(handle(), &given, data.data(), data.size()));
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
    const gw_request request = with_args(call, inputs, outputs, [this](const gw_collective_args *args) {
      return detail::get<gw_request>(gw_collective, handle(), args);
    });
    return Request(request, std::move(inputs));
  }
  Request allreduce_async(const Tensor &value, int32_t op = GW_SUM, std::optional<std::string> name = std::nullopt) {
    return collective_async({GW_ALLREDUCE, op, 0, 0, std::move(name)}, value, value);
  }

  void allreduce(const Tensor &value, int32_t op = GW_SUM, std::optional<std::string> name = std::nullopt) {
    run_collective({GW_ALLREDUCE, op, 0, 0, std::move(name)}, value, value);
  }
  void broadcast(const Tensor &value, int32_t root = 0) {
    run_collective({GW_BROADCAST, GW_SUM, root}, root == rank() ? Inputs(value) : Inputs(), value);
  }
  void allgather(const ConstTensor &value, const Outputs &outs) {
    run_collective({GW_ALLGATHER}, value, outs);
  }
  // Writes over the root's value.
  void reduce(const Tensor &value, int32_t root = 0, int32_t op = GW_SUM) {
    run_collective({GW_REDUCE, op, root}, value, root == rank() ? Outputs(value) : Outputs());
  }
  void reduce_scatter(Inputs values, const Tensor &out, int32_t op = GW_SUM) {
    run_collective({GW_REDUCE_SCATTER, op}, std::move(values), out);
  }
  void gather(const ConstTensor &value, const Outputs &outs, int32_t root = 0) {
    run_collective({GW_GATHER, GW_SUM, root}, value, root == rank() ? outs : Outputs());
  }
  void scatter(Inputs values, const Tensor &out, int32_t root = 0) {
    run_collective({GW_SCATTER, GW_SUM, root}, root == rank() ? std::move(values) : Inputs(), out);
  }
  void alltoall(Inputs values, const Outputs &outs) { run_collective({GW_ALLTOALL}, std::move(values), outs); }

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
  template <typename Start>
  static gw_request with_args(const Collective &call, const Inputs &inputs, const Outputs &outputs, Start start) {
    const auto ins = inputs.c(), outs = outputs.c();
    const char *name = detail::c_string(call.name, "the name");
    const gw_collective_args args = {sizeof args, call.kind,  call.op,    call.root,   call.priority,
                                     name,        ins.data(), ins.size(), outs.data(), outs.size()};
    return start(&args);
  }

  // With no timeout, it leaves no request.
  void run_collective(const Collective &call, const Inputs &inputs, const Outputs &outputs) {
    with_args(call, inputs, outputs, [this](const gw_collective_args *args) {
      return detail::get<gw_request>(gw_collective_wait, handle(), args, -1.0);
    });
  }

  using Handle = detail::Handle<detail::free_store>;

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

  void check_wait(const Keys &keys, bool pushes, bool pulls) {
    detail::check(gw_check_wait(handle(), keys.items.size(), keys.c().data(), pushes, pulls));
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

}  // namespace gradwire

#endif  // GRADWIRE_STORE_HPP
