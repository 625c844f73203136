#include <gtest/gtest.h>

#include "codegen/codegen.h"
#include "executor/lowering.h"
#include "ir/parser.h"
#include "support/error.h"

namespace fuseline::codegen {
namespace {

class GeneratedCode : public testing::Test {
 protected:
  Machine machine = Machine::host();
  Lowering lowering{parse(R"(
      graph(%x : Float(64, 64)):
        %y = aten::mm(%x, %x)
        %z = aten::sum(%y)
        %w = aten::exp(%x)
        return (%z, %w))"),
                    {Tensor::empty(DType::kFloat32, {64, 64})},
                    machine.target};
};

TEST_F(GeneratedCode, AnErrorInAnyKernelReachesTheCaller) {
  machine.target.threads = 4;
  ASSERT_GT(lowering.plan.kernels.size(), 1);
  for (size_t index = 0; index < lowering.plan.kernels.size(); ++index) {
    std::vector<loops::Instruction>& body = lowering.plan.kernels[index].body;
    body.push_back({.kind = loops::Instruction::Kind::kLet,
                    .index = IntExpr::variable("bound", 2),
                    .start = IntExpr::variable("unbound", 2)});
    EXPECT_THROW(LoadedCode(lowering.plan, {}, machine), InternalError);
    body.pop_back();
  }
  EXPECT_NE(LoadedCode(lowering.plan, {}, machine).entry(), nullptr);
}

TEST_F(GeneratedCode, APlanIsAlsoOneObjectFile) {
  const std::string object = generate(lowering.plan, {}, machine, Format::kObject);
  EXPECT_TRUE(object.starts_with("\177ELF"));
  EXPECT_NE(object.find("fuseline_entry"), std::string::npos);
  EXPECT_EQ(object, generate(lowering.plan, {}, machine, Format::kObject));
}

TEST(Machine, UsesNoSveThatAProcessorsNameImplies) {
  const Machine machine = Machine::of("aarch64-unknown-linux-gnu", "neoverse-v1", {{"neon", true}});
  // NEON cannot multiply vectors of int64, and SVE can.
  const Lowering lowering(parse("graph(%x : Long(64)):\n %y = aten::mul(%x, %x)\n return (%y)"),
                          {Tensor::empty(DType::kInt64, {64})}, machine.target);
  const auto uses_sve = [&](const Machine& each) {
    return generate(lowering.plan, {}, each, Format::kAssembly).find("z0.") != std::string::npos;
  };
  EXPECT_FALSE(uses_sve(machine));
  EXPECT_TRUE(uses_sve({machine.triple, machine.cpu, "+neon", machine.target}));
}

}  // namespace
}  // namespace fuseline::codegen
