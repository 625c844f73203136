#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "fuseline/tensor/tensor.h"

namespace fuseline {

class Datum;

struct None {};

struct Device {
  std::string name;
};

struct List {
  std::vector<Datum> items;
};

struct Tuple {
  std::vector<Datum> items;
};

/// Its items are tuples of a key and a value, in the order of their insertion.
struct Dict {
  std::vector<Datum> items;
};

/// An object that only the fallback can use, such as a sparse tensor. It counts as a tensor.
struct Opaque {
  std::shared_ptr<void> object;
};

/// What a program takes, returns and holds as a constant.
class Datum {
 public:
  Datum() = default;
  Datum(bool value) : value_(value) {}
  Datum(int value) : value_(int64_t{value}) {}
  Datum(int64_t value) : value_(value) {}
  Datum(double value) : value_(value) {}
  Datum(Complex value) : value_(value) {}
  Datum(std::string value) : value_(std::move(value)) {}
  Datum(const char* value) : value_(std::string(value)) {}
  Datum(Device value) : value_(std::move(value)) {}
  Datum(Tensor value) : value_(std::move(value)) {}
  Datum(Opaque value) : value_(std::move(value)) {}
  Datum(List value) : value_(std::move(value)) {}
  Datum(Tuple value) : value_(std::move(value)) {}
  Datum(Dict value) : value_(std::move(value)) {}

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(value_);
  }

  /// The value as a `T`, which it must be.
  template <class T>
  const T& as() const {
    if (!is<T>()) wrong_kind(Datum(T{}));
    return *std::get_if<T>(&value_);
  }

  /// The items of a list, a tuple or a dict, else null.
  const std::vector<Datum>* items() const;

  /// A container of the same kind as this one.
  Datum with_items(std::vector<Datum> items) const;

  /// Whether one can stand for the other: 0.0 is not -0.0, 1 is not 1.0, and NaN is NaN. Tensors
  /// must be the same window on the same memory, or else small and equal.
  bool identical(const Datum& other) const;
  size_t hash() const;

 private:
  [[noreturn]] void wrong_kind(const Datum& wanted) const;

  std::variant<None, bool, int64_t, double, std::string, Device, Tensor, List, Tuple, Dict, Opaque,
               Complex>
      value_;
};

/// The most elements of a tensor that is compared by value and written out in a graph's text.
constexpr int64_t kSmallTensor = 10;

/// Calls `visit` on all within `datum` that is not a container, in order. The path of
/// item 1 of item 0 is `.0.1`, and that of `datum` itself is empty.
using LeafVisitor = std::function<void(const Datum& leaf, const std::string& path)>;
void for_each_leaf(const Datum& datum, const LeafVisitor& visit, const std::string& path = "");

/// `datum` with each of those leaves replaced, in the same order.
Datum map_leaves(const Datum& datum, const std::function<Datum(const Datum&)>& replacement);

/// Whether there is an `Opaque` within `data`.
bool has_opaque(const std::vector<Datum>& data);

/// Appends the tensors within `datum`, in order.
void collect_tensors(const Datum& datum, std::vector<Tensor>& tensors);

}  // namespace fuseline
