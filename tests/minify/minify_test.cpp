#include <gtest/gtest.h>

#include "fuseline/fuseline.h"
#include "minify/search.h"

namespace fuseline::minify {
namespace {

Case example() {
  return {parse(R"(graph(%x : Float(4, 3)):
              %a : Tensor = aten::exp(%x)
              %b : Tensor = aten::sin(%a)
              %c : Tensor = aten::t(%b)
              return (%c))"),
          {Tensor::from(DType::kFloat32, {4, 3}, std::vector<Scalar>(12, 0.5))}};
}

bool sin_becomes_cos(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (node->kind == "aten::sin") node->kind = "aten::cos";
  }
  return true;
}

TEST(Minify, FindsAPlantedPassAndNamesIt) {
  const Check check{.passes = {passes::named("cse"), {"planted", sin_becomes_cos}}};
  const Result result = reduce(example(), each_case(check));
  FileCheck().check("Float(1, 1").check_count("aten::", 1, /*exactly=*/true).run(result.graph);
  EXPECT_EQ(check.first_faulty_pass(result, each_case), "planted");
}

TEST(Minify, BlamesTheBackEndIfEveryEarlierStageIsRight) {
  EXPECT_EQ(Check().first_faulty_pass(example(), each_case), "the back end");
}

TEST(Minify, NamesAStageOfTheBackEnd) {
  // This stands for a fault in the scheduler, which is met by each run that gets that far.
  const auto crashes_from_schedule = [](const Check& partial) {
    const std::vector<std::string> stages = partial.stages();
    const bool is_met =
        stages.begin() + partial.stop_after.value() > std::ranges::find(stages, "schedule");
    return each_case([=](const Case& tried) { return is_met ? Verdict("crash") : partial(tried); });
  };
  EXPECT_EQ(Check{.symptom = Symptom::kCrash}.first_faulty_pass(example(), crashes_from_schedule),
            "schedule");
}

TEST(Minify, FailuresAreTheSameButForNumbersAndPaths) {
  EXPECT_EQ(signature("sizes [2, 3] at 0x7fa0 in /tmp/a.py\nmore"),
            signature("sizes [1] at 0x11 in /tmp/b.py"));
  EXPECT_NE(signature("error: bad (sin)"), signature("error: bad (cos)"));
}

}  // namespace
}  // namespace fuseline::minify
