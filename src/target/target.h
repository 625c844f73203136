#pragma once

// A processor as data. Schedules derive their tiles and blocks from it, and know no processor by
// name.

#include <span>
#include <string_view>

#include "fuseline/tensor/dtype.h"

namespace fuseline::backend {

/// Every buffer starts at a multiple of this many bytes, which suits the widest vector.
inline constexpr int kAlignment = 64;

/// Where only the shapes may decide how work is cut, this many items are enough for any machine.
inline constexpr int64_t kEnoughItems = 64;

/// The data caches that one core sees.
struct Caches {
  int64_t l1_bytes;
  int64_t l2_bytes;
  int64_t l3_bytes;
  int64_t line_bytes = 64;

  /// Those of this machine's first processor. What Linux does not report is taken from `typical`.
  static Caches of_host(const Caches& typical);
};

/// An instruction that multiplies two vectors and adds the result to a vector of sums.
struct DotProduct {
  DType operands;
  DType sums;
  int k_step;     ///< How many steps along K each lane of the sums takes at once. FMA takes one.
  int per_cycle;  ///< How many of these instructions a core starts in a cycle.
  int latency;    ///< The cycles until the sums can be added to again.

  /// The number of independent sums that keep the core busy.
  int busy_accumulators() const { return per_cycle * latency; }
};

struct Target {
  std::string_view name;  ///< The instruction set, as `FUSELINE_ISA` and `--cpu` spell it.
  int vector_bytes;
  int vector_registers;

  /// Whether loads and stores of only some lanes are as fast as whole ones.
  bool has_lane_masks;

  /// Whether one instruction multiplies a whole register by powers of two.
  bool has_vector_ldexp;

  Caches caches;

  /// Roughly what one core can read in a cycle, from the last cache and from memory. Schedules only
  /// weigh these against the rate of multiply-adds, so it is that ratio which has to be right.
  int l3_bytes_per_cycle;
  int memory_bytes_per_cycle;

  /// The number of threads that work is cut for. No result depends on it.
  int cores;

  std::span<const DotProduct> dot_products;

  /// A typical processor with the instruction set `avx2`, `avx512` or `neon`. Throws
  /// `InvalidProgram` for any other name.
  static Target named(std::string_view name);

  int lanes(DType dtype) const { return vector_bytes / size_of(dtype); }

  /// The first row of the table that takes operands of this dtype.
  const DotProduct& dot_product(DType operands) const;

  /// The multiply-adds that one core does in a cycle on operands of this dtype.
  int multiply_adds_per_cycle(DType operands) const;
};

}  // namespace fuseline::backend
