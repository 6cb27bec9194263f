// gradwire for C++17: owning wrappers over gradwire.h, whose comments say what each call means.
//
//     gradwire::KVStoreDist kv("dist_sync");
//     kv.init("w", weights);
//     kv.set_optimizer("adam", {{"lr", 1e-3}});
//     kv.pushpull("w", gradients, weights);
//
// Include this header, and not its parts in gradwire/.
// Failures throw gradwire::Error. Timeouts are in seconds, and a negative one is no limit.
#ifndef GRADWIRE_HPP
#define GRADWIRE_HPP

#include <string>

#include "gradwire.h"
#include "gradwire/arrays.hpp"
#include "gradwire/bags.hpp"
#include "gradwire/base.hpp"
#include "gradwire/memory.hpp"
#include "gradwire/options.hpp"
#include "gradwire/reader.hpp"
#include "gradwire/request.hpp"
#include "gradwire/server.hpp"
#include "gradwire/store.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire {

// Calls that concern the whole process.

inline std::string build_info() { return detail::get_text(gw_build_info); }
inline std::string inspect(const std::string &directory) {
  return detail::get_text(gw_inspect, detail::c_string(directory, "the directory"));
}
inline std::string survey(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::get_text(gw_survey, &given);
}
inline std::string locate(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::get_text(gw_locate, &given);
}
inline std::string public_key(const std::string &private_key) {
  return detail::get_text(gw_key_exchange, private_key.c_str(), static_cast<const char *>(nullptr));
}
inline std::string shared_key(const std::string &private_key, const std::string &peer_key) {
  return detail::get_text(gw_key_exchange, private_key.c_str(), peer_key.c_str());
}
inline uint32_t count_interrupts() { return detail::get<uint32_t>(gw_count_interrupts); }
inline void drain() { detail::check(gw_drain()); }
inline Request shutdown_async() { return detail::start(gw_shutdown); }
inline void shutdown() { shutdown_async().wait(); }
inline void quiesce(bool flush) { detail::check(gw_quiesce(flush)); }

}  // namespace gradwire

#endif  // GRADWIRE_HPP
