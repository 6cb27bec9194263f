// Part of gradwire.hpp: errors, and the helpers that call the C library and own its handles.
#ifndef GRADWIRE_BASE_HPP
#define GRADWIRE_BASE_HPP

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "../gradwire.h"

namespace gradwire {

class Error : public std::runtime_error {
 public:
  Error(gw_status status, const std::string &message)
      : std::runtime_error(name(status) + ("Error: " + message)), status_(status) {}
  gw_status status() const noexcept { return status_; }

 private:
  // The names of Python's exceptions.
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
inline void free_reader(gw_reader reader, bool) { gw_reader_close(reader); }
inline void free_server(gw_server server, bool) { gw_server_close(server); }

}  // namespace detail

}  // namespace gradwire

#endif  // GRADWIRE_BASE_HPP
