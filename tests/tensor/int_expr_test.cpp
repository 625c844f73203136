#include "tensor/int_expr.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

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

TEST(IntExpr, SimplifyingKeepsTheValue) {
  std::mt19937 engine(0);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<int64_t>(low, high)(engine);
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const int64_t size = between(1, 6);
    const IntExpr n = IntExpr::symbol("n");
    const std::vector<std::pair<IntExpr, IntExpr>> values = {
        {IntExpr::variable("i", 4), between(0, 3)},
        {IntExpr::variable("j", 12), between(0, 11)},
        {IntExpr::variable("k", n), between(0, static_cast<int>(size) - 1)},
        {n, size}};

    IntExpr expr;
    int64_t expected = 0;
    for (int step = 0; step < 6; ++step) {
      const auto& [leaf, value] = values[between(0, 3)];
      const int64_t factor = between(-12, 12);
      const bool is_symbolic = between(0, 3) == 0;
      const int64_t divisor = is_symbolic ? size : between(1, 12);
      const auto quotient = static_cast<int64_t>(
          std::floor(static_cast<double>(expected) / static_cast<double>(divisor)));
      switch (between(0, 5)) {
        case 0:
          expr = floor_div(expr, is_symbolic ? n : divisor);
          expected = quotient;
          break;
        case 1:
          expr = floor_mod(expr, is_symbolic ? n : divisor);
          expected -= quotient * divisor;
          break;
        case 2:
          expr = min(expr, leaf + factor);
          expected = std::min(expected, value.constant_term() + factor);
          break;
        default:
          expr += leaf * factor * (is_symbolic ? n : 1) + divisor;
          expected += value.constant_term() * factor * (is_symbolic ? size : 1) + divisor;
      }
      ASSERT_EQ(substitute(expr, values).constant_term(), expected) << expr.str();
      ASSERT_TRUE(expr.range().low <= expected && expected <= expr.range().high) << expr.str();
    }
  }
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
