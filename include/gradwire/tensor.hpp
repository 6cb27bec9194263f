// Part of gradwire.hpp: keys, views of arrays, and lists of both.
#ifndef GRADWIRE_TENSOR_HPP
#define GRADWIRE_TENSOR_HPP

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base.hpp"

namespace gradwire {

// An integer or a string. 3 and "3" differ.
class Key {
 public:
  template <class Integer, detail::If<std::is_integral<Integer>> = 0>
  Key(Integer number) : number_(static_cast<int64_t>(number)) {}
  Key(std::string name) : name_(std::move(name)) {}
  Key(std::string_view name) : name_(name) {}
  Key(const char *name) : name_(name ? name : throw Error(GW_ERR_ARGUMENT, "a key's name is NULL")) {}
  explicit Key(const gw_key &key) : Key(key.name ? Key(key.name) : Key(key.number)) {}

  const std::optional<std::string> &name() const noexcept { return name_; }
  int64_t number() const noexcept { return number_; }
  gw_key c() const { return {sizeof(gw_key), detail::c_string(name_, "a key"), number_}; }

  friend bool operator==(const Key &a, const Key &b) { return a.name_ == b.name_ && a.number_ == b.number_; }
  friend bool operator!=(const Key &a, const Key &b) { return !(a == b); }
  friend bool operator<(const Key &a, const Key &b) {
    return a.name_ != b.name_ ? a.name_ < b.name_ : a.number_ < b.number_;
  }

 private:
  std::optional<std::string> name_;
  int64_t number_ = 0;
};

// An element type's dtype. Specialize it for your own 16-bit floats.
template <class T> struct DType {};
template <> struct DType<float> : std::integral_constant<gw_dtype, GW_FLOAT32> {};
template <> struct DType<double> : std::integral_constant<gw_dtype, GW_FLOAT64> {};
template <> struct DType<int8_t> : std::integral_constant<gw_dtype, GW_INT8> {};
template <> struct DType<uint8_t> : std::integral_constant<gw_dtype, GW_UINT8> {};
template <> struct DType<int16_t> : std::integral_constant<gw_dtype, GW_INT16> {};
template <> struct DType<int32_t> : std::integral_constant<gw_dtype, GW_INT32> {};
template <> struct DType<long> : std::integral_constant<gw_dtype, sizeof(long) == 8 ? GW_INT64 : GW_INT32> {};
template <> struct DType<long long> : std::integral_constant<gw_dtype, GW_INT64> {};
template <> struct DType<bool> : std::integral_constant<gw_dtype, GW_BOOL> {};

using Shape = std::vector<int64_t>;

// A view of a contiguous row-major array. Use it as Tensor or ConstTensor.
template <class Void>
class BasicTensor {
  template <class T>
  using IfElement = decltype(DType<std::remove_const_t<T>>::value, detail::If<std::is_convertible<T *, Void *>>{});

 public:
  BasicTensor(Void *data, gw_dtype dtype, Shape shape) : data_(data), dtype_(dtype), shape_(std::move(shape)) {}
  template <class T, IfElement<T> = 0>
  BasicTensor(T *data, Shape shape) : BasicTensor(data, DType<std::remove_const_t<T>>::value, std::move(shape)) {}
  template <class T, class Count, IfElement<T> = 0, detail::If<std::is_integral<Count>> = 0>
  BasicTensor(T *data, Count count) : BasicTensor(data, Shape{static_cast<int64_t>(count)}) {}

  template <class T, class A, IfElement<T> = 0>
  BasicTensor(std::vector<T, A> &values) : BasicTensor(values.data(), values.size()) {}
  template <class T, class A, IfElement<const T> = 0>
  BasicTensor(const std::vector<T, A> &values) : BasicTensor(values.data(), values.size()) {}
  // An input takes over a temporary, which would otherwise be gone before an asynchronous call has read it.
  template <class T, class A, IfElement<const T> = 0>
  BasicTensor(std::vector<T, A> &&values) : BasicTensor(values.data(), values.size()) {
    owner_ = std::make_shared<std::vector<T, A>>(std::move(values));
  }
  template <class T, class A>
  BasicTensor(const std::vector<T, A> &&) = delete;
  template <class Other, detail::If<std::is_convertible<Other *, Void *>> = 0>
  BasicTensor(const BasicTensor<Other> &other) : BasicTensor(other.data(), other.dtype(), other.shape()) {}

  Void *data() const noexcept { return data_; }
  gw_dtype dtype() const noexcept { return dtype_; }
  const Shape &shape() const noexcept { return shape_; }
  size_t size() const noexcept {
    size_t count = 1;
    for (int64_t extent : shape_) count *= static_cast<size_t>(extent);
    return count;
  }

  // The elements. Throws unless they are of type T.
  template <class T>
  auto *as() const {
    if (DType<T>::value != dtype_) throw Error(GW_ERR_ARGUMENT, "the tensor's elements are of another type");
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T> *>(data_);
  }

  gw_tensor c() const noexcept {
    return {sizeof(gw_tensor), const_cast<void *>(data_), shape_.data(), static_cast<int32_t>(shape_.size()), dtype_};
  }

 private:
  Void *data_;
  gw_dtype dtype_;
  Shape shape_;
  std::shared_ptr<void> owner_;
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

// A parameter that takes one item, a braced list of them or a vector of them.
template <class Item>
struct List {
  List() = default;
  List(std::initializer_list<Item> many) : items(many) {}
  template <class One, detail::If<std::is_convertible<One, Item>> = 0>
  List(One &&one) : items{Item(std::forward<One>(one))} {}
  template <class T, detail::If<std::is_convertible<T &, Item>> = 0>
  List(std::vector<T> &many) : items(many.begin(), many.end()) {}
  template <class T, detail::If<std::is_convertible<const T &, Item>> = 0>
  List(const std::vector<T> &many) : items(many.begin(), many.end()) {}
  template <class T, detail::If<std::is_convertible<T, Item>> = 0>
  List(std::vector<T> &&many) : items(std::make_move_iterator(many.begin()), std::make_move_iterator(many.end())) {}

  // Its data() is never NULL, which would mean "every key" to some calls.
  auto c() const {
    std::vector<decltype(items[0].c())> converted;
    converted.reserve(items.size() + 1);
    for (const Item &item : items) converted.push_back(item.c());
    return converted;
  }

  std::vector<Item> items;
};

using Keys = List<Key>;
using Inputs = List<ConstTensor>;
using Outputs = List<Tensor>;

struct KeyInfo {
  gw_dtype dtype;
  Shape shape;
};

namespace detail {

template <class Item>
std::vector<gw_tensor> paired(const Keys &keys, const List<Item> &tensors) {
  if (keys.items.size() == tensors.items.size()) return tensors.c();
  throw Error(GW_ERR_ARGUMENT, std::to_string(keys.items.size()) + " keys came with " +
                                   std::to_string(tensors.items.size()) + " tensors; give one tensor for each key");
}

inline KeyInfo key_info(decltype(gw_key_info) function, uint64_t handle, const Key &key) {
  const gw_key given = key.c();
  KeyInfo info{0, Shape(GW_MAX_NDIM)};
  int32_t ndim = 0;
  check(function(handle, &given, &info.dtype, &ndim, info.shape.data()));
  info.shape.resize(static_cast<size_t>(ndim));
  return info;
}

inline Shape shape_of_rows(const KeyInfo &key, const ConstTensor &ids) {
  Shape shape = ids.shape();
  shape.push_back(key.shape.size() == 2 ? key.shape[1] : 0);  // The library refuses a key that has no rows.
  return shape;
}

}  // namespace detail

}  // namespace gradwire

#endif  // GRADWIRE_TENSOR_HPP
