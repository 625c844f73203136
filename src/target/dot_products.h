#pragma once

// The instructions that a register tile can be built from.

#include <span>
#include <string_view>

#include "fuseline/tensor/dtype.h"

namespace fuseline::backend {

/// An instruction, or a short fixed sequence of them, that adds products to a vector of sums. Each
/// lane takes `k_step` elements of one row of the left matrix, and of its own column of the right.
struct DotProduct {
  enum class Kind : uint8_t {
    kMultiplyAdd,
    kVpmaddubsw,
    kVpmaddwd,
    kVpdpbusd,
    kVdpbf16ps,
    kTdpbusd,
    kTdpbf16ps,
    kSdot,
    kBfdot,
    kSmmla
  };

  Kind kind;
  std::string_view name;
  DType left;
  DType right;
  DType sums;
  int k_step = 1;

  int per_cycle = 2;    ///< How many of them a core starts in a cycle.
  int latency = 4;      ///< The cycles until the sums can be added to again.
  int temporaries = 1;  ///< The registers that it needs besides the sums and the right operands.

  /// Some of its sums have only 16 bits, so it takes only weights that are `bounded`.
  bool needs_bounded_weights = false;

  /// A matrix instruction takes a block of the left matrix, and its sums are a block too.
  struct Block {
    int rows = 0;
    int columns = 0;
  };
  Block block{};  ///< The sums of one instruction. It is empty for an instruction on vectors.
  Block tile{};   ///< The sums that the registers have room for.

  /// Where the target lacks the instruction, plain arithmetic of the same meaning stands in.
  bool is_native = true;

  /// A multiplication and an addition, fused for floats. Narrower operands are widened first.
  static DotProduct multiply_add(DType dtype);

  bool is_matrix() const { return block.rows > 0; }

  /// How many neighbours along K lie together in a lane, and so in a packed panel.
  int interleave() const { return size_of(sums) / size_of(left); }

  /// The number of vectors of the right matrix that it takes for each vector of sums.
  int operand_vectors() const { return k_step / interleave(); }

  /// The number of independent sums that keep the core busy.
  int busy_accumulators() const { return per_cycle * latency; }
};

/// Weights of int8 are *bounded* if no 16-bit sum of `vpmaddubsw` can overflow, whatever the uint8
/// activations are. Each run of `kBoundedRun` steps along K makes two such sums, of the steps 0, 1,
/// 4, 5 and of 2, 3, 6, 7. In each, the positive weights add up to `kWeightBound` at most, and the
/// negative ones likewise.
inline constexpr int kBoundedRun = 8;
inline constexpr int kWeightBound = 128;

/// A row that the processors of an instruction set have, or may have.
struct Extension {
  std::string_view set;      ///< The instruction set, named as `Target::name` is.
  std::string_view name;     ///< As in `avx512+vnni`. It is empty if all those processors have it.
  std::string_view feature;  ///< LLVM's name for the processor's feature.
  DotProduct dot;
};

/// All rows for narrow operands. Of those for the same dtypes, the faster comes first.
std::span<const Extension> extensions();

/// The row among those that is of this kind.
const DotProduct& row_of(DotProduct::Kind kind);

}  // namespace fuseline::backend
