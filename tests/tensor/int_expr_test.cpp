#include "fuseline/tensor/int_expr.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "fuseline/support/ranges.h"
#include "fuseline/tensor/layout.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

TEST(IntExpr, EqualPolynomialsAreEqual) {
  const IntExpr n = IntExpr::symbol("n");
  const IntExpr m = IntExpr::symbol("m");
  EXPECT_EQ((n + m) * (n - m), n * n - m * m);
  EXPECT_EQ((2 * n - m * n + 3).str(), "-m*n + 2*n + 3");
}

TEST(IntExpr, RangesRemoveDivisions) {
  const IntExpr n = IntExpr::symbol("n") + 3;
  const IntExpr row = IntExpr::variable("row", 24);
  const IntExpr column = IntExpr::variable("column", 32);
  const IntExpr open = IntExpr::variable("open", n);
  EXPECT_EQ(floor_div(row * 64 + column + 32, 64), row);
  EXPECT_EQ(floor_mod(row * 64 + 63 - column, 64), 63 - column);
  EXPECT_EQ(floor_div(row * 32 + column, 384), floor_div(row, 12));
  EXPECT_EQ(floor_div(row * n + open, n), row);
}

TEST(IntExpr, DynamicSizesLeaveNoDivisions) {
  const IntExpr height = IntExpr::symbol("h") - 2;
  const IntExpr width = floor_div(IntExpr::symbol("w") + 1, 2) - 4;
  const Layout image = Layout::row_major({IntExpr::symbol("n"), height, width, 24});
  const Shape place =
      mapped(image.sizes, [](const IntExpr& size) { return IntExpr::variable("i", size); });
  EXPECT_EQ(image.coordinates(image.address(place)), place);

  // Rows that run through several dimensions are put together again.
  const IntExpr row = IntExpr::variable("row", image.sizes[0] * height * width);
  EXPECT_EQ(recombined(image.address(image.coordinates(row * 24 + place[3]))), row * 24 + place[3]);
}

/// Random expressions beside their values, with operands of both signs and divisors that are
/// dynamic.
TEST(IntExpr, SimplifyingKeepsTheValue) {
  std::mt19937 engine(0);
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(engine);
  };
  using Known = std::pair<IntExpr, int64_t>;
  for (int trial = 0; trial < 20000; ++trial) {
    const Known n{IntExpr::symbol("n"), between(1, 6)};
    const Known m{IntExpr::symbol("m"), between(3, 9)};
    const Known shorter{m.first - 2, m.second - 2};
    const std::vector<Known> leaves = {
        {IntExpr::variable("i", 4), between(0, 3)},
        {IntExpr::variable("j", 12), between(0, 11)},
        {IntExpr::variable("k", n.first), between(0, n.second - 1)},
        {IntExpr::variable("l", shorter.first), between(0, shorter.second - 1)},
        n,
        m};
    const auto values =
        mapped(leaves, [](const Known& leaf) { return std::pair<IntExpr, IntExpr>(leaf); });
    const auto positive = [&] {
      const int64_t number = between(1, 12);
      Known size{number, number};
      for (const Known& factor : {n, shorter}) {
        if (between(0, 3) == 0) size = {size.first * factor.first, size.second * factor.second};
      }
      return size;
    };

    IntExpr expr;
    int64_t expected = 0;
    for (int step = 0; step < 6; ++step) {
      const auto& [leaf, value] = leaves[between(0, 5)];
      const int64_t factor = between(-3, 3);
      auto [divisor, number] = positive();
      if (divisor.is_constant() && between(0, 3) == 0) divisor = number = -number;
      const auto quotient = static_cast<int64_t>(
          std::floor(static_cast<double>(expected) / static_cast<double>(number)));
      switch (between(0, 6)) {
        case 0:
          expr = floor_div(expr, divisor);
          expected = quotient;
          break;
        case 1:
          expr = floor_mod(expr, divisor);
          expected -= quotient * number;
          break;
        case 2:
          expr = min(expr, leaf + factor);
          expected = std::min(expected, value + factor);
          break;
        case 3:
          expr = recombined(floor_div(expr, divisor) * divisor * factor + floor_mod(expr, divisor));
          expected += quotient * number * (factor - 1);
          break;
        default:
          expr += leaf * divisor * factor + step - 2;
          expected += value * number * factor + step - 2;
      }
      ASSERT_EQ(substitute(expr, values).constant_term(), expected) << expr.str();
      ASSERT_TRUE(expr.range().low <= expected && expected <= expr.range().high) << expr.str();
      ASSERT_TRUE(expected <= number || !provably_at_most(expr, divisor)) << expr.str();
      ASSERT_TRUE(expected >= factor || !provably_at_most(factor, expr)) << expr.str();
    }
  }
}

TEST(IntExpr, WindowsOfAPoolStayInsideAnImageOfDynamicSize) {
  const IntExpr height = IntExpr::symbol("height");
  const IntExpr width = IntExpr::symbol("width");
  const IntExpr row = IntExpr::variable("row", floor_div(height, 2));
  const IntExpr column = IntExpr::variable("column", floor_div(width, 2));
  const IntExpr last = (2 * row + 1) * width + 2 * column + 1;
  EXPECT_TRUE(provably_at_most(last + 1, height * width));
  EXPECT_FALSE(provably_at_most(last + 2, height * width));
  EXPECT_FALSE(provably_at_most(height, 2 * floor_div(height, 2)));
}

TEST(Guards, OnlyWhatDependsOnTheCallIsRecorded) {
  const auto guards = std::make_shared<std::vector<Guard>>();
  const IntExpr n = IntExpr::symbol("n", 5, guards);
  EXPECT_TRUE(decide_less(n, 2 * n));
  EXPECT_FALSE(decide_equal(n, 0));
  EXPECT_TRUE(guards->empty());

  EXPECT_TRUE(decide_less(n, 8));
  EXPECT_EQ(*guards, (std::vector<Guard>{{7 - n, Guard::Relation::kNotNegative}}));
  EXPECT_THROW(decide_less(IntExpr::symbol("m"), 8), Undecided);
}

}  // namespace
}  // namespace fuseline
