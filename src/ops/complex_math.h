#pragma once

// Complex numbers, in terms of their real and imaginary parts.

#include <vector>

#include "ops/sym.h"

namespace fuseline::ops {

/// A view, or for a real tensor the tensor itself.
Sym real_part(const Sym& x);

/// A view unless `x` is a conjugate. For a real tensor it is a zero.
Sym imag_part(const Sym& x);

/// A new tensor. The parts are float32 or float64, and are broadcast.
Sym make_complex(const Sym& real, const Sym& imag);
Sym make_complex(const Sym& real, const Sym& imag, const Layout& layout);

Sym times_i(const Sym& x);

/// The square root of `a * a + b * b`, without overflow or underflow on the way.
Sym hypot(const Sym& a, const Sym& b);

/// A complex tensor while it is computed.
struct Parts {
  Sym real;
  Sym imag;

  static Parts of(const Sym& x) { return {real_part(x), imag_part(x)}; }
};

/// `op` on complex operands, for an operation whose result is complex too. Throws `Unsupported` if
/// there is no formula for it.
Parts apply_to_parts(ScalarOp op, const std::vector<Parts>& operands);

}  // namespace fuseline::ops
