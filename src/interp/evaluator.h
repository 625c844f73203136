#pragma once

#include "ops/argument.h"

namespace fuseline::interp {

/// Computes each primitive at once, one element at a time.
class Evaluator : public Tracer {
 public:
  Sym constant(const Tensor& tensor) override;
  Sym seed() override;
  Scalar read(const Sym& tensor) override;
  bool has_data() const override { return true; }

  /// The elements that `tensor` stands for, without a copy.
  static Tensor tensor_of(const Sym& tensor);
  static Datum datum_of(const Arg& value);

 protected:
  void perform(const Primitive& primitive, const std::vector<Sym>& operands,
               Storage& result) override;

 private:
  std::optional<int64_t> seed_;
};

}  // namespace fuseline::interp
