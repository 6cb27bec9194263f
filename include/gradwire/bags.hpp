// Part of gradwire.hpp: the kernels of embedding bags.
#ifndef GRADWIRE_BAGS_HPP
#define GRADWIRE_BAGS_HPP

#include <cstdint>
#include <optional>
#include <vector>

#include "base.hpp"
#include "tensor.hpp"

namespace gradwire {

struct DistinctIds {
  std::vector<int64_t> ids;
  // Each given id's place in `ids`.
  std::vector<int32_t> numbers;
};

inline DistinctIds distinct_ids(const ConstTensor &ids) {
  DistinctIds found{std::vector<int64_t>(ids.size()), std::vector<int32_t>(ids.size())};
  const Tensor distinct(found.ids), numbers(found.numbers);
  const gw_tensor tensors[] = {ids.c(), distinct.c(), numbers.c()};
  found.ids.resize(detail::get<size_t>(gw_distinct_ids, size_t{1}, &tensors[0], &tensors[1], &tensors[2]));
  return found;
}

// The inputs of gw_bags.
struct Bags {
  ConstTensor rows, numbers;
  std::optional<ConstTensor> offsets = {}, weights = {};
  int32_t mode = GW_POOL_SUM;

  void pool(const Tensor &pooled) const { run(gw_pool_bags, pooled, {}, {}); }
  void scatter(const ConstTensor &gradient, const std::optional<Tensor> &rows_gradient,
               const std::optional<Tensor> &weights_gradient = {}) const {
    run(gw_scatter_bags, gradient, rows_gradient, weights_gradient);
  }

 private:
  void run(gw_status (*kernel)(size_t, const gw_bags *), const ConstTensor &pooled,
           const std::optional<Tensor> &rows_gradient, const std::optional<Tensor> &weights_gradient) const {
    gw_tensor tensors[7], *next = tensors;
    const auto given = [&](const auto &tensor) -> const gw_tensor * { return &(*next++ = tensor.c()); };
    const auto optional = [&](const auto &tensor) { return tensor ? given(*tensor) : nullptr; };
    const gw_bags bags{sizeof bags,   mode,          given(numbers),          optional(offsets),         optional(weights),
                       given(rows),   given(pooled), optional(rows_gradient), optional(weights_gradient)};
    detail::check(kernel(1, &bags));
  }
};

}  // namespace gradwire

#endif  // GRADWIRE_BAGS_HPP
