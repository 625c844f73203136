#include "executor/backend.h"

#include <gtest/gtest.h>

#include <random>
#include <span>

#include "executor/function.h"
#include "fuseline/fuseline.h"
#include "interp/compare.h"

namespace fuseline {
namespace {

Tensor random_tensor(const Dims& sizes) {
  std::mt19937 engine(0);
  std::uniform_real_distribution<double> uniform(-0.25, 0.25);
  std::vector<Scalar> values(std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies()));
  for (Scalar& value : values) value = uniform(engine);
  return Tensor::from(DType::kFloat32, sizes, values);
}

/// The names of what a watcher is told of, from the decomposition on.
std::vector<std::string> watched_stages(const Graph& graph, const std::vector<Datum>& inputs) {
  std::vector<std::string> names;
  Lowering(graph, inputs)
      .compile(Backend(), codegen::Format::kLlvm, [&](const passes::Stage& stage) {
        if (stage.name == "decompose") names.clear();
        if (!stage.graph) EXPECT_FALSE(stage.text().empty()) << stage.name;
        names.push_back(stage.name);
      });
  return names;
}

TEST(Backend, ShowsEachStageToAWatcher) {
  const std::vector<std::string> names = watched_stages(
      parse("graph(%x : Tensor):\n %y = aten::mm(%x, %x)\n return (%y)"), {random_tensor({4, 4})});
  EXPECT_TRUE(std::ranges::equal(std::span(names).last(std::size(kBackendStages)), kBackendStages));
}

TEST(Backend, ShowsThePassesOnEachSegmentOfABranch) {
  const Graph graph = parse(R"(graph(%x : Tensor):
      %sum = aten::sum(%x)
      %holds : bool = aten::Bool(%sum)
      %y : Tensor = prim::If(%holds)
        block0():
          %a = aten::sin(%x)
          -> (%a)
        block1():
          %b = aten::cos(%x)
          -> (%b)
      return (%y))");
  const std::vector<std::string> names = watched_stages(graph, {random_tensor({4})});
  EXPECT_GE(std::ranges::count(names, "choose_layouts"), 3);
  EXPECT_EQ(names.back(), "generate");
}

TEST(Backend, GivesRightResultsWithAnyCaches) {
  const Graph graph = parse(R"(graph(%x : Tensor, %w : Tensor):
      %last : int = prim::Constant[value=-1]()
      %none : NoneType = prim::Constant()
      %h = aten::mm(%x, %w)
      %turned = aten::t(%h)
      %scores = aten::mm(%h, %turned)
      %weights = aten::softmax(%scores, %last, %none)
      %y = aten::mm(%weights, %h)
      %back = aten::t(%y)
      %z = aten::add(%turned, %back)
      return (%z))");
  const std::vector<Datum> inputs{random_tensor({101, 170}), random_tensor({170, 19})};
  const Datum expected = interpret(graph, inputs)[0];
  for (const backend::Caches& caches : {backend::Caches{4 << 10, 16 << 10, 64 << 10, 32},
                                        backend::Caches{128 << 10, 16 << 20, 1 << 30, 128}}) {
    ProgramContext context({.threads = 64});
    context.backend.machine.target.caches = caches;
    CallContext call;
    const auto results =
        Function(graph.clone(), context, Splitting::kNever)
            .with_plan(inputs, [&](const Executable& plan, Binding& binding, const auto& all) {
              return plan.run(binding, all, call);
            });
    EXPECT_EQ(compare(results[0], expected).mismatch, "");
  }
}

}  // namespace
}  // namespace fuseline
