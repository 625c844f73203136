#include "ops/notation.h"

namespace fuseline::ops {

Sym binary(ScalarOp op, const Operand& a, const Operand& b) {
  return apply(op, {a.beside(b), b.beside(a)});
}

Sym where(const Sym& condition, const Operand& a, const Operand& b) {
  return apply(ScalarOp::kWhere, {condition, a.beside(b), b.beside(a)});
}

}  // namespace fuseline::ops
