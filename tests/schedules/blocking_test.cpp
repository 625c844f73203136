#include "schedules/blocking.h"

#include <gtest/gtest.h>

#include "schedules/tile.h"

namespace fuseline::backend {
namespace {

TEST(Blocking, FollowsTheCaches) {
  const Target usual = Target::named("avx2");
  Target small = usual;
  small.caches = {16 << 10, 256 << 10, 8 << 20};
  const Tile tile = Tile::choose(usual, DotProduct::multiply_add(DType::kFloat32), 512);
  EXPECT_EQ(k_block(small), k_block(usual) / 2);

  Target large = usual;
  large.caches.l2_bytes *= 4;
  EXPECT_GT(max_block_rows(large, tile, 512, false), 3 * max_block_rows(usual, tile, 512, false));
}

TEST(Blocking, GivesEachCoreAnItemButNotMany) {
  Target target = Target::named("avx2");
  const Tile tile = Tile::choose(target, DotProduct::multiply_add(DType::kFloat32), 64);
  const GemmWork work{.rows = 192, .panels = 4, .k = 512, .max_rows = 200};
  for (const int cores : {1, 16, 64}) {
    target.cores = cores;
    const int64_t items = work.rows / choose_row_blocks(target, tile, work).size * work.panels;
    EXPECT_GE(items, cores);
    EXPECT_LE(items, std::max<int64_t>(2 * cores, work.panels));
  }
}

}  // namespace
}  // namespace fuseline::backend
