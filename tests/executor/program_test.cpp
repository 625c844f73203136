// The C++ interface, through its one header.

#include <fuseline/fuseline.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef LLVM_VERSION_MAJOR
#error "The public header must not need LLVM."
#endif

namespace fuseline {
namespace {

std::vector<double> values_of(const Datum& tensor) {
  std::vector<double> values;
  for (const Scalar& value : tensor.as<Tensor>().values()) values.push_back(value.real());
  return values;
}

TEST(Program, RunsOnTheCallersMemory) {
  const Graph graph = parse(R"(
      graph(%x : Float(*, 2), %scale : float):
        %y = aten::mul(%x, %scale)
        %z = aten::t(%x)
        return (%y, %z))");
  float data[] = {1, 2, 3, 4, 5, 6};
  const Tensor x(DType::kFloat32, {3, 2}, {2, 1}, data);

  const Program program = compile(graph, {x, 0.5}, {.threads = 1});
  const std::vector<Datum> outputs = program({x, 2});
  EXPECT_EQ(values_of(outputs[0]), (std::vector<double>{2, 4, 6, 8, 10, 12}));
  EXPECT_EQ(values_of(outputs[0]), values_of(interpret(graph, {x, 2})[0]));
  EXPECT_EQ(outputs[1].as<Tensor>().data(), data);
  EXPECT_EQ(program.stats().compilations, 1);
  EXPECT_THROW(program({x}), InvalidProgram);
}

TEST(Program, IsProfiledAndExplainedWithoutWritingItsArguments) {
  const Program program(parse(R"(
      graph(%x : Float(2)):
        %y = aten::exp_(%x), scope: layer # model.py:3
        return (%y))"));
  const Tensor x = Tensor::from(DType::kFloat32, {2}, {1.0, 2.0});

  const Profile profile = program.profile({x}, 0.001);
  ASSERT_EQ(profile.kernels.size(), 1);
  const SourceOperator& origin = profile.kernels[0].operators.at(0);
  EXPECT_EQ(profile.graph->nodes().at(origin.place)->kind, "aten::exp_");
  EXPECT_EQ(origin.scope + " " + origin.source, "layer model.py:3");
  EXPECT_GT(profile.seconds(), 0);
  EXPECT_NE(explain(program, {x}, "A title", 0.001).find("A title"), std::string::npos);
  EXPECT_EQ(values_of(x), (std::vector<double>{1, 2}));
}

TEST(Program, CodeReachesItsConstantsWhereFreePagesLieFarApart) {
  constexpr size_t kGap = size_t{3} << 30;
  constexpr int kHoles = 200;
  auto* space = static_cast<char*>(
      mmap(nullptr, kHoles * kGap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (space == MAP_FAILED) GTEST_SKIP() << "the address space is too small";
  for (int hole = 1; hole < kHoles; ++hole) munmap(space + hole * kGap, getpagesize());

  {
    // The programs stay alive, so that they use up the other free pages first.
    const Graph graph = parse("graph(%x): %y = aten::exp(%x) return (%y)");
    const Tensor zero = Tensor::from(DType::kFloat32, {1}, {0});
    std::vector<Program> programs;
    for (int count = 0; count < kHoles / 2; ++count) {
      EXPECT_EQ(values_of(programs.emplace_back(graph)({zero})[0]), std::vector<double>{1});
    }
  }
  // The holes may have other owners by now.
  for (int hole = 0; hole < kHoles; ++hole)
    munmap(space + hole * kGap + getpagesize(), kGap - getpagesize());
}

TEST(Program, NothingRecursesOnTheLengthOfAGraph) {
  constexpr int kLength = 200000;
  std::string text = "graph(%0 : Float(1)):\n";
  for (int index = 0; index < kLength; ++index)
    text += fmt::format("%{} = aten::alias(%{})\n", index + 1, index);
  Graph graph = parse(parse(text + fmt::format("return (%{})", kLength)).str());

  const Tensor x = Tensor::from(DType::kFloat32, {1}, {3});
  EXPECT_EQ(values_of(interpret(graph, {x})[0]), std::vector<double>{3});
  EXPECT_EQ(values_of(Program(graph)({x})[0]), std::vector<double>{3});
  graph.body().tail()->set_input(0, graph.inputs()[0]);
  EXPECT_TRUE(passes::dce(graph));
  EXPECT_TRUE(graph.nodes().empty());
}

}  // namespace
}  // namespace fuseline
