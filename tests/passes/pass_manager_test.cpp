#include "fuseline/passes/pass_manager.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace fuseline::passes {
namespace {

/// A pass on text, which appends its own name.
Pass<std::string> signer(const std::string& name) {
  return {name, [=](std::string& text) { return !(text += name).empty(); }};
}

TEST(PassManager, RepeatsUntilNothingChanges) {
  int runs = 0;
  const auto halve = [&](int& number) {
    ++runs;
    return std::exchange(number, number / 2) != 0;
  };
  int number = 40;
  PassManager<int> manager{.passes = {{"halve", halve}}, .steps = 2};
  EXPECT_TRUE(manager.run(number));
  EXPECT_EQ(number, 10);

  manager.steps = 100;
  EXPECT_TRUE(manager.run(number));
  EXPECT_EQ(runs, 7);
  EXPECT_FALSE(manager.run(number));
}

TEST(PassManager, OrdersFirstReadyFirstOut) {
  PassManager<std::string> manager{.passes = {signer("a"), signer("b"), signer("c"), signer("d")},
                                   .constraints = {this_before_that("a", "b")}};
  EXPECT_NO_THROW(manager.validate_constraints());
  manager.constraints.push_back(this_before_that("d", "a"));
  EXPECT_THROW(manager.validate_constraints(), InvalidProgram);

  std::string text;
  manager.run(text);
  EXPECT_EQ(text, "cdab");

  manager.constraints.push_back(this_before_that("b", "d"));
  try {
    manager.run(text);
    FAIL();
  } catch (const InvalidProgram& error) {
    EXPECT_STREQ(error.what(), "the constraints on these passes form a cycle: a, b, d");
  }
}

TEST(PassManager, AFailureNamesThePassAndKeepsItsCause) {
  const auto refuse_long = [](const std::string& text) {
    if (text.size() > 3) throw std::length_error("too long");
  };
  const PassManager<std::string> manager{.passes = {signer("a"), signer("b")},
                                         .steps = 5,
                                         .checks = {refuse_long},
                                         .run_checks_after_each_pass = true};
  std::string text;
  try {
    manager.run(text);
    FAIL();
  } catch (const PassError& error) {
    EXPECT_STREQ(error.what(), "the pass 'b' failed in step 2 after a: too long");
    EXPECT_THROW(std::rethrow_exception(error.cause), std::length_error);
  }
  EXPECT_THROW(manager.run(text), std::length_error);  // No pass is to blame.
}

}  // namespace
}  // namespace fuseline::passes
