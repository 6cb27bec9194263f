// Part of gradwire.hpp: dedicated servers and the scheduler.
#ifndef GRADWIRE_SERVER_HPP
#define GRADWIRE_SERVER_HPP

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "options.hpp"
#include "request.hpp"
#include "tensor.hpp"

namespace gradwire {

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

}  // namespace gradwire

#endif  // GRADWIRE_SERVER_HPP
