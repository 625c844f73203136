#pragma once

// The sizes of blocks, as they follow from a target. There are two kinds:
//
// - Blocks along a summed axis set the order of the sums. They follow from the shapes and the
//   caches, and never from the number of cores.
// - All other blocks only share the work out, so they may follow from the cores too.

#include <cstdint>

#include "target/target.h"

namespace fuseline::backend {

struct Tile;

/// Handing less work than this, about 1 µs, to another core costs more than it saves.
inline constexpr int64_t kLeastTaskCycles = 3000;

/// A GEMM with fewer rows than this joins no group.
inline constexpr int64_t kLeastGroupedRows = 8;

/// Data of this size can be expected to stay in L2 while other data streams through.
int64_t resident_bytes(const Target& target);

/// A long K is cut into blocks of about this length.
int64_t k_block(const Target& target);

/// A K of up to this length is left as one block.
int64_t max_k_block(const Target& target);

/// The size of the fewest equal blocks, each a multiple of `unit` and at most about `most`, that
/// cover `extent`.
int64_t block_size(int64_t extent, int64_t most, int64_t unit);

/// The estimated work of a GEMM whose items are blocks of rows times panels.
struct GemmWork {
  int64_t rows;
  int64_t panels;  ///< The number of items that each block of rows makes.
  int64_t k;       ///< The steps that an item takes for each row.
  int64_t max_rows;
  bool packs = false;  ///< Each item packs its panel itself.
};

/// The most rows that a block should have, if each has `k` elements.
int64_t max_block_rows(const Target& target, const Tile& tile, int64_t k, bool packs);

struct RowBlocks {
  int64_t size;    ///< A multiple of the tile's rows.
  int64_t cycles;  ///< The estimated time until the last of the target's cores has ended.
};

/// The blocks of rows with which the target's cores end soonest.
RowBlocks choose_row_blocks(const Target& target, const Tile& tile, const GemmWork& work);

/// A thread's share is a run of items. This says whether it reads less if the run has all rows of a
/// few panels, than if it has a few blocks of `block_rows` rows.
bool prefers_own_panels(const Target& target, const Tile& tile, const GemmWork& work,
                        int64_t block_rows);

/// The cycles that it adds to leave `bytes` of sums to a second kernel.
int64_t handover_cycles(const Target& target, int64_t bytes);

}  // namespace fuseline::backend
