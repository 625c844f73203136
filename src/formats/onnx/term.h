#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline::onnx {

struct Term;
using Terms = std::vector<Term>;

/// What is known of a tensor while a model is read, or of each tensor of a sequence.
struct Facts {
  using Sizes = std::vector<std::optional<int64_t>>;

  std::optional<DType> dtype;
  std::optional<Sizes> sizes;

  /// Those that hold for any tensor of this dtype and rank.
  Facts without_sizes() const;

  /// Those that hold both for this tensor and for `other`.
  Facts shared_with(const Facts& other) const;

  /// The sizes, if all are known.
  std::optional<Dims> fixed_sizes() const;
};

/// An operand of the operators that a model is translated into: a constant, a list of terms, or a
/// value of the graph.
struct Term {
  enum class Kind : uint8_t {
    kPlain,     ///< None, a number, a string, or a list of ints that only the graph knows.
    kList,      ///< It has `items`.
    kTensor,    ///< It has `facts`, and a `value` or a `constant`.
    kSizes,     ///< A small tensor with `facts`, whose elements are the ints `items`.
    kSequence,  ///< A list of tensors that only the graph knows.
  };

  Term() : constant(Datum()) {}
  Term(bool flag) : constant(flag) {}
  Term(int number) : constant(number) {}
  Term(int64_t number) : constant(number) {}
  Term(double number) : constant(number) {}
  Term(const char* text) : constant(text) {}
  Term(const std::string& text) : constant(text) {}
  Term(DType dtype) : constant(info(dtype).aten_code) {}
  Term(const Tensor& tensor);
  Term(Terms items) : kind(Kind::kList), items(std::move(items)) {}
  Term(const Dims& numbers) : Term(Terms(numbers.begin(), numbers.end())) {}

  static Term of(const Datum& constant);
  static Term of(Value* value, Facts facts = {});

  bool is_none() const { return constant && constant->is<None>(); }
  bool is_tensor() const { return kind == Kind::kTensor || kind == Kind::kSizes; }

  /// Its value, if it is a constant int or bool.
  std::optional<int64_t> integer() const;
  bool is(int64_t number) const { return integer() == number; }

  /// The tensor, if it is a constant one, and else null.
  const Tensor* tensor() const;

  // Each of these throws `Unsupported` if the answer is not known.
  DType dtype() const;
  int64_t rank() const;

  /// `axis`, counted from the front of this tensor's dimensions and `more` new ones.
  int64_t wrap(int64_t axis, int64_t more = 0) const;

  /// The same tensor, with these facts wherever it has none.
  Term knowing(const Facts& more) const;
  Term knowing(std::optional<DType> dtype, int64_t rank) const;

  Kind kind = Kind::kPlain;
  Value* value = nullptr;
  std::optional<Datum> constant;
  Terms items;
  Facts facts;
};

}  // namespace fuseline::onnx
