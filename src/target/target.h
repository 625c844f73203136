#pragma once

// A processor as data. Schedules derive their tiles and blocks from it, and know no processor by
// name.

#include <string>
#include <string_view>
#include <vector>

#include "target/dot_products.h"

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

  /// The caches of this machine's first processor. What Linux does not report is taken from
  /// `typical`.
  static Caches of_host(const Caches& typical);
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

  /// The instructions for narrow operands, the faster first. Every target also has a plain
  /// multiply-add.
  std::vector<DotProduct> dot_products;

  /// If this is not 0, all tiles on narrow weights are so wide, whatever would suit the registers.
  /// Targets that agree on it pack those weights alike.
  int narrow_columns = 0;

  /// A typical processor with the instruction set `avx2`, `avx512` or `neon`, which extensions
  /// may follow, as in `avx512+vnni+bf16`. Throws `InvalidProgram` for any other name.
  static Target named(std::string_view name);

  /// The name with its extensions, as `named` takes it.
  std::string full_name() const;

  bool has(const Extension& extension) const;

  int lanes(DType dtype) const { return vector_bytes / size_of(dtype); }
};

}  // namespace fuseline::backend
