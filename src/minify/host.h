#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/minify/case.h"

namespace fuseline::minify {

/// What the values of a case held in one run.
struct Trace {
  /// The first contents of each value, by `Value::id()`. Some may never have been defined.
  std::vector<std::optional<Datum>> contents;

  /// What a node read of a value that had been written since.
  std::map<std::pair<const Node*, const Value*>, Datum> rewritten;

  /// The inputs of each loop's body, in the last turn that began.
  std::map<const Value*, Datum> last_turn;

  /// The node that ended the run early, if one did, and its error.
  const Node* failed = nullptr;
  std::string error;
};

/// Simpler forms of a tensor. Each leaves alone what an earlier one has made.
enum class Plain : uint8_t { kZeros, kOnes, kWhole, kRowMajor };

/// Gives a graph its meaning. The search itself never runs an operator or reads an element, so it
/// serves graphs whose tensors only stand for those of another library.
class Host {
 public:
  virtual ~Host() = default;

  /// Runs `example`, and leaves its data as they were.
  virtual Trace trace(const Case& example) = 0;

  /// A part of `tensor` that is laid out like it, in the same memory if it `is_shared`.
  virtual Tensor crop(const Tensor& tensor, const Dims& starts, const Dims& sizes,
                      bool is_shared) = 0;

  /// A copy whose elements `[begin, end)`, in row-major order, are plain; nothing if they are.
  virtual std::optional<Tensor> simplify(const Tensor& tensor, Plain plain, int64_t begin,
                                         int64_t end) = 0;
};

/// The host of Fuseline's own graphs.
class InterpreterHost : public Host {
 public:
  /// May give the results of an operator that the interpreter lacks. Else they are made up.
  std::function<std::optional<std::vector<Datum>>(const Node&, const std::vector<Datum>&)> fallback;

  /// Is told of a value each time that it is defined.
  std::function<void(const Value&, const Datum&)> on_result;

  /// The seed of the random operators.
  uint64_t seed = 0;

  Trace trace(const Case& example) override;
  Tensor crop(const Tensor& tensor, const Dims& starts, const Dims& sizes, bool is_shared) override;
  std::optional<Tensor> simplify(const Tensor& tensor, Plain plain, int64_t begin,
                                 int64_t end) override;
};

/// A value of `type` that is all ones, if the type says enough.
std::optional<Datum> made_up(const Type& type);

}  // namespace fuseline::minify
