#include <gtest/gtest.h>

#include "fuseline/inspect/file_check.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"
#include "inspect/diff.h"

namespace fuseline {
namespace {

TEST(Diff, ListsOnlyTheLinesThatChanged) {
  EXPECT_EQ(diff_lines("a\nb\n", "a\nb\n"), "");
  EXPECT_EQ(diff_lines("a\nb\nc\n", "a\nx\nc\nd"), "-b\n+x\n+d\n");
  EXPECT_EQ(diff_lines("a\nb\nc\nd\n", "b\nc\nd\na\n"), "-a\n+a\n");
  EXPECT_EQ(diff_lines("a\na\n", ""), "-a\n-a\n");
}

TEST(FileChecks, ChainOnAGraph) {
  const Graph graph = parse("graph(%x):\n  %y = aten::sin(%x)\n  return (%y)");
  EXPECT_NO_THROW(
      FileCheck().check("aten::sin").check_not("aten::").check_next("return").run(graph));
  EXPECT_THROW(FileCheck().check("graph").check_next("return").run(graph), Error);
  EXPECT_THROW(FileCheck().check_count("%y", 1, true).run(graph), Error);
}

}  // namespace
}  // namespace fuseline
