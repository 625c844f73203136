#include "loops/arena.h"

#include <gtest/gtest.h>

#include <random>

namespace fuseline::backend {
namespace {

TEST(Arena, BuffersAliveAtOnceDoNotOverlap) {
  std::mt19937 engine(0);
  const IntExpr n = IntExpr::symbol("n");
  std::vector<Lifetime> buffers;
  for (int step = 0; step < 200; ++step) {
    const IntExpr bytes = static_cast<int64_t>(1 + engine() % 500);
    buffers.push_back(
        {step % 3 == 0 ? bytes * n : bytes, step, step + static_cast<int>(engine() % 9)});
  }

  const ArenaLayout arena = plan_arena(buffers);
  for (const int64_t size : {1, 7, 1000}) {
    const auto value = [&](const IntExpr& expr) {
      return expr.substitute(n, size).constant_term();
    };
    const auto start = [&](size_t index) { return value(arena.offsets[index]); };
    const auto end = [&](size_t index) { return start(index) + value(buffers[index].bytes); };
    for (size_t a = 0; a < buffers.size(); ++a) {
      EXPECT_TRUE(start(a) % 64 == 0 && end(a) <= value(arena.bytes));
      for (size_t b = a + 1; b < buffers.size() && buffers[b].first <= buffers[a].last; ++b) {
        EXPECT_TRUE(end(a) <= start(b) || end(b) <= start(a));
      }
    }
  }
}

}  // namespace
}  // namespace fuseline::backend
