// Part of gradwire.hpp: the options of stores and tables.
#ifndef GRADWIRE_OPTIONS_HPP
#define GRADWIRE_OPTIONS_HPP

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base.hpp"

namespace gradwire {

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
  uint64_t seed = GW_RANDOM_SEED;
  int64_t height = 0, admit_after = 1, max_age = 0, max_rows = 0, max_bytes = 0;
  bool evict = false;
  int32_t dtype = GW_FLOAT32;
  int64_t max_memory = 0;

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
    options.dtype = dtype;
    options.max_memory = max_memory;
    return options;
  }
};

}  // namespace gradwire

#endif  // GRADWIRE_OPTIONS_HPP
