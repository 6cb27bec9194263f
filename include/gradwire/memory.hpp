// Part of gradwire.hpp: arrays in memory from gw_alloc.
#ifndef GRADWIRE_MEMORY_HPP
#define GRADWIRE_MEMORY_HPP

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "base.hpp"

namespace gradwire {

// A standard allocator. It needs its store open to allocate, but not to free.
template <class T>
struct Allocator {
  using value_type = T;
  using is_always_equal = std::true_type;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  explicit Allocator(gw_store from) noexcept : store(from) {}
  template <class Other>
  Allocator(const Allocator<Other> &other) noexcept : store(other.store) {}

  T *allocate(size_t count) const {
    const size_t bytes = count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
    return static_cast<T *>(detail::get<void *>(gw_alloc, store, bytes));
  }
  void deallocate(T *data, size_t) const noexcept { gw_free(data); }

  friend bool operator==(const Allocator &, const Allocator &) noexcept { return true; }
  friend bool operator!=(const Allocator &, const Allocator &) noexcept { return false; }

  gw_store store;
};

template <class T>
using Array = std::vector<T, Allocator<T>>;

}  // namespace gradwire

#endif  // GRADWIRE_MEMORY_HPP
