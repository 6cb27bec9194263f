// Part of gradwire.hpp: calls in flight.
#ifndef GRADWIRE_REQUEST_HPP
#define GRADWIRE_REQUEST_HPP

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "base.hpp"
#include "tensor.hpp"

namespace gradwire {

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

}  // namespace gradwire

#endif  // GRADWIRE_REQUEST_HPP
