#pragma once

// Which elements of its buffers a nest touches, for a run of its rows. Those are the values of
// the axis that is outermost in what it stores.

#include <optional>
#include <vector>

#include "fusion/nest.h"
#include "target/target.h"

namespace fuseline::backend {

/// The unit `u` of a nest's rows touches `buffer` only within `u * stride + [begin, end)`.
struct Reach {
  int buffer;
  int64_t stride = 0;  ///< It is 0 if no such bound is known.
  int64_t begin = 0;
  int64_t end = 0;
  int64_t unit = 1;  ///< How many rows make a unit.
};

struct Footprint {
  /// The axis of the rows, along which the nest can be computed in parts. Some nests have none.
  std::optional<IntExpr> axis;
  int64_t unit = 1;       ///< A part must be a multiple of this many rows.
  int64_t tile_rows = 1;  ///< A part takes as long as the next multiple of this many rows.

  std::vector<Reach> reads;
  std::vector<Reach> writes;  ///< With an `axis`, each fills its buffer row by row.

  double row_cycles = 0;
  int64_t weight_bytes = 0;  ///< The weights, all of which each part reads.
};

/// Where the rows of a convolution may be cut. A run of lines needs some inputs that its neighbours
/// need too, and a run of whole images does not.
enum class Grain : uint8_t { kLines, kImages };

Footprint footprint_of(const Nest& nest, Grain grain, const std::vector<Buffer>& buffers,
                       const Target& target, bool exact);

}  // namespace fuseline::backend
