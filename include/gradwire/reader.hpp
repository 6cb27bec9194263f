// Part of gradwire.hpp: reading a store from outside its job.
#ifndef GRADWIRE_READER_HPP
#define GRADWIRE_READER_HPP

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "arrays.hpp"
#include "options.hpp"
#include "request.hpp"
#include "tensor.hpp"

namespace gradwire {

// Any thread may call it, and it stays usable after any failure.
class Reader {
 public:
  // Blocks until the job has opened the store.
  explicit Reader(const Options &options = {}) {
    const gw_options given = options.c();
    gw_reader reader = 0;
    detail::check(gw_connect(&given, &reader, nullptr));
    handle_ = Handle(reader);
  }

  // Cancels its requests. The destructor does too.
  void close() { handle_ = Handle(); }
  gw_reader handle() const noexcept { return handle_.get(); }
  std::string stats() const { return detail::get_text(gw_reader_stats, handle()); }

  // Versions. `timeout` is for a newer one to appear, and a negative one is the reader's own.

  // The request borrows `version`, as it does the arrays.
  Request fetch_async(const List<NamedArray> &arrays, int64_t &version, int64_t newer_than = 0, double timeout = -1) {
    const auto given = arrays.c();
    return detail::start(gw_reader_fetch, handle(), given.size(), given.data(), newer_than, timeout, &version);
  }
  int64_t fetch(const List<NamedArray> &arrays, int64_t newer_than = 0, double timeout = -1) {
    int64_t version = 0;
    fetch_async(arrays, version, newer_than, timeout).wait();
    return version;
  }
  std::string describe(int64_t newer_than = 0, double timeout = -1) const {
    return detail::get_text(gw_reader_describe, handle(), newer_than, timeout);
  }

  // Keys and rows, as in a store.

  std::string keys() const { return detail::get_text(gw_reader_keys, handle()); }
  KeyInfo key_info(const Key &key) const { return detail::key_info(gw_reader_key_info, handle(), key); }

  Request pull_async(const Keys &keys, const Outputs &outs) {
    return detail::start(gw_reader_pull, handle(), keys.items.size(), keys.c().data(), detail::paired(keys, outs).data());
  }
  Request row_sparse_pull_async(const Keys &keys, Inputs ids, const Outputs &outs) {
    const auto request = start_rows(keys, ids, outs);
    return Request(request, std::move(ids));
  }

  void pull(const Keys &keys, const Outputs &outs) {
    detail::check(gw_reader_pull(handle(), keys.items.size(), keys.c().data(), detail::paired(keys, outs).data(), nullptr));
  }
  void row_sparse_pull(const Keys &keys, const Inputs &ids, const Outputs &outs) {
    detail::check(gw_reader_row_sparse_pull(handle(), keys.items.size(), keys.c().data(), detail::paired(keys, ids).data(),
                                            detail::paired(keys, outs).data(), nullptr));
  }

  // The value or the rows, flattened.
  template <class T>
  std::vector<T> pull(const Key &key) {
    return in_new_vector<T>([&] { return key_info(key).shape; }, [&](const Tensor &out) { pull(key, out); });
  }
  template <class T>
  std::vector<T> row_sparse_pull(const Key &key, const ConstTensor &ids) {
    return in_new_vector<T>([&] { return detail::shape_of_rows(key_info(key), ids); },
                            [&](const Tensor &out) { row_sparse_pull(key, ids, out); });
  }

 private:
  using Handle = detail::Handle<detail::free_reader>;

  // A newer checkpoint may give a key another shape, which key_info knows only once a read has been refused.
  template <class T, class ShapeOf, class Read>
  static std::vector<T> in_new_vector(ShapeOf shape_of, Read read) {
    for (Shape shape = shape_of();;) {
      std::vector<T> values(Tensor(nullptr, DType<T>::value, shape).size());
      try {
        read(Tensor(values.data(), shape));
        return values;
      } catch (const Error &failure) {
        if (failure.status() != GW_ERR_ARGUMENT) throw;
        const Shape refused = std::exchange(shape, shape_of());
        if (shape == refused) throw;
      }
    }
  }

  gw_request start_rows(const Keys &keys, const Inputs &ids, const Outputs &outs) {
    return detail::get<gw_request>(gw_reader_row_sparse_pull, handle(), keys.items.size(), keys.c().data(),
                                   detail::paired(keys, ids).data(), detail::paired(keys, outs).data());
  }

  Handle handle_;
};

inline std::string reader_token(const Options &options = {}) {
  const gw_options given = options.c();
  return detail::get_text(gw_reader_token, &given);
}

// Serves a checkpoint to readers until the request is cancelled.
inline Request serve_async(const std::string &checkpoint, const Options &options = {}) {
  const gw_options given = options.c();
  return detail::start(gw_serve, detail::c_string(checkpoint, "the checkpoint"), &given);
}
inline void serve(const std::string &checkpoint, const Options &options = {}) { serve_async(checkpoint, options).wait(); }

}  // namespace gradwire

#endif  // GRADWIRE_READER_HPP
