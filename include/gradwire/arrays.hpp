// Part of gradwire.hpp: the named arrays of a published version.
#ifndef GRADWIRE_ARRAYS_HPP
#define GRADWIRE_ARRAYS_HPP

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "tensor.hpp"

namespace gradwire {

// A view of a contiguous array of any element type, with its name. Use it as NamedArray or ConstNamedArray.
template <class Void>
class BasicNamedArray {
 public:
  // `dtype` is any name. Python's readers expect NumPy's or torch's, such as "float8_e4m3fn".
  BasicNamedArray(std::string name, Void *data, size_t bytes, std::string dtype, Shape shape)
      : name_(std::move(name)), dtype_(std::move(dtype)), bytes_(bytes), tensor_(data, 0, std::move(shape)) {}
  BasicNamedArray(std::string name, BasicTensor<Void> tensor) : name_(std::move(name)), tensor_(std::move(tensor)) {
    const auto [dtype, size] = element(tensor_.dtype());
    dtype_ = dtype;
    bytes_ = size * tensor_.size();
  }
  template <class Other, detail::If<std::is_convertible<Other *, Void *>> = 0>
  BasicNamedArray(const BasicNamedArray<Other> &other)
      : name_(other.name_), dtype_(other.dtype_), bytes_(other.bytes_), tensor_(other.tensor_) {}

  // It keeps a temporary that the array has taken over.
  const BasicTensor<Void> &tensor() const noexcept { return tensor_; }

  gw_array c() const {
    const Shape &shape = tensor_.shape();
    return {sizeof(gw_array),
            detail::c_string(name_, "an array's name"),
            detail::c_string(dtype_, "an array's dtype"),
            const_cast<void *>(tensor_.data()),
            bytes_,
            shape.data(),
            static_cast<int64_t>(shape.size())};
  }

 private:
  template <class Other>
  friend class BasicNamedArray;

  static std::pair<const char *, size_t> element(gw_dtype dtype) {
    switch (dtype) {
      case GW_FLOAT32: return {"float32", 4};
      case GW_FLOAT64: return {"float64", 8};
      case GW_FLOAT16: return {"float16", 2};
      case GW_BFLOAT16: return {"bfloat16", 2};
      case GW_INT8: return {"int8", 1};
      case GW_UINT8: return {"uint8", 1};
      case GW_INT16: return {"int16", 2};
      case GW_INT32: return {"int32", 4};
      case GW_INT64: return {"int64", 8};
      case GW_BOOL: return {"bool", 1};
      default: throw Error(GW_ERR_ARGUMENT, std::to_string(dtype) + " is not a dtype");
    }
  }

  std::string name_, dtype_;
  size_t bytes_ = 0;
  BasicTensor<Void> tensor_;
};

using NamedArray = BasicNamedArray<void>;
using ConstNamedArray = BasicNamedArray<const void>;

}  // namespace gradwire

#endif  // GRADWIRE_ARRAYS_HPP
