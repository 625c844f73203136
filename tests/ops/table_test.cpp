#include <gtest/gtest.h>

#include <set>
#include <string>

#include "ops/operator.h"

namespace fuseline {
namespace {

TEST(Table, DeclaresEachOverloadOnce) {
  std::set<std::string> seen;
  for (const Operator* op : all_operators()) {
    const std::string name = op->schema.name + "." + op->schema.overload;
    EXPECT_TRUE(seen.insert(name).second) << name;
  }
}

}  // namespace
}  // namespace fuseline
