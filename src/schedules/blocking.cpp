#include "schedules/blocking.h"

#include <algorithm>

#include "schedules/tile.h"

namespace fuseline::backend {
namespace {

/// The rounding error of a sum grows with its length, so a larger cache does not lengthen the
/// blocks of K beyond this.
constexpr int64_t kLongestKBlock = 384;

/// Packing a panel takes as long as multiplying this many rows by it.
constexpr int64_t kRowsPerPacking = 24;

/// A block may always have this many times the rows that getting its panel costs.
constexpr int64_t kAmortization = 22;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

/// What it costs to get a panel ready, in the rows that could be multiplied by it meanwhile.
int64_t rows_per_panel(const Target& target, const Tile& tile, bool packs) {
  if (packs) return kRowsPerPacking;
  return divide_up(
      int64_t{1} * tile.dot.per_cycle * tile.dot.operand_vectors() * target.vector_bytes,
      target.l3_bytes_per_cycle);
}

}  // namespace

int64_t resident_bytes(const Target& target) { return target.caches.l2_bytes / 4; }

// Three quarters of L1 hold a line of the panel for each step.
int64_t k_block(const Target& target) {
  return std::min(target.caches.l1_bytes * 3 / 4 / target.caches.line_bytes, kLongestKBlock);
}

int64_t max_k_block(const Target& target) { return k_block(target) * 5 / 3; }

int64_t block_size(int64_t extent, int64_t most, int64_t unit) {
  return divide_up(extent, divide_up(extent, most) * unit) * unit;
}

// A block of the left matrix should stay in L2 from panel to panel, beside the panels. Where K is
// too long for that, the block streams from L3, and only has to be tall enough to pay for a panel.
int64_t max_block_rows(const Target& target, const Tile& tile, int64_t k, bool packs) {
  const int64_t row_bytes = std::max(k, k_block(target)) * size_of(tile.dot.left);
  const int64_t amortizing = rows_per_panel(target, tile, packs) * kAmortization;
  return std::max(target.caches.l2_bytes * 5 / 8 / row_bytes, packs ? amortizing : 2 * amortizing);
}

RowBlocks choose_row_blocks(const Target& target, const Tile& tile, const GemmWork& work) {
  const int64_t setup = rows_per_panel(target, tile, work.packs);
  const int64_t rows = std::max<int64_t>(work.rows, 1);  // It may estimate a size such as `10 - n`.
  const int64_t tallest =
      std::max<int64_t>(std::min(work.max_rows, rows + tile.rows - 1) / tile.rows, 1);

  // Time is counted in rows that are multiplied by one panel.
  int64_t best = 0;
  int64_t least_time = INT64_MAX;
  for (int64_t tiles = tallest; tiles > 0; --tiles) {
    const int64_t size = block_size(rows, tiles * tile.rows, tile.rows);
    const int64_t blocks = divide_up(rows, size);
    const int64_t even_share = (rows + blocks * setup) * work.panels / target.cores;
    const int64_t turns = divide_up(blocks * work.panels, target.cores);

    // Cores differ in speed, so they end apart even where the items divide evenly.
    const int64_t straggling = target.cores > 1 ? size / 4 : 0;
    const int64_t time = std::max(even_share, turns * (std::min(size, rows) + setup)) + straggling;
    if (time < least_time) best = size;
    least_time = std::min(least_time, time);
  }
  return {best, least_time * work.k * tile.vectors / tile.dot.per_cycle / tile.dot.k_step};
}

bool prefers_own_panels(const Target& target, const Tile& tile, const GemmWork& work,
                        int64_t block_rows) {
  // Each panel would meet all rows, which therefore have to stay in the cache.
  if (work.rows > work.max_rows || work.rows <= block_rows) return false;
  const int64_t blocks = divide_up(work.rows, block_rows);
  const int64_t items = divide_up(blocks * work.panels, target.cores);
  const auto rows_and_columns = [&](int64_t own_blocks, int64_t own_panels) {
    return own_blocks * block_rows + own_panels * tile.width();
  };
  return rows_and_columns(std::min(items, blocks), divide_up(items, blocks)) <
         rows_and_columns(divide_up(items, work.panels), std::min(items, work.panels));
}

// The sums are written, and then read by another core.
int64_t handover_cycles(const Target& target, int64_t bytes) {
  return kLeastTaskCycles + 2 * bytes / target.memory_bytes_per_cycle / target.cores;
}

}  // namespace fuseline::backend
