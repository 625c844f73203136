#include <gtest/gtest.h>

#include "codegen/loaded_code.h"
#include "executor/lowering.h"
#include "fuseline/ir/parser.h"
#include "fuseline/support/error.h"

namespace fuseline::codegen {
namespace {

backend::Plan plan_for(const char* text, const Tensor& input, const Machine& machine) {
  return Lowering(parse(text), {input}).compile(Backend({}, machine), Format::kLlvm).plan;
}

class GeneratedCode : public testing::Test {
 protected:
  Machine machine = Machine::host();
  backend::Plan plan = plan_for(R"(
      graph(%x : Float(64, 64)):
        %y = aten::mm(%x, %x)
        %z = aten::sum(%y)
        %w = aten::exp(%x)
        return (%z, %w))",
                                Tensor::empty(DType::kFloat32, {64, 64}), machine);
};

TEST_F(GeneratedCode, AnErrorInAnyKernelReachesTheCaller) {
  machine.target.cores = 4;
  ASSERT_GT(plan.kernels.size(), 1);
  for (size_t index = 0; index < plan.kernels.size(); ++index) {
    std::vector<backend::Instruction>& body = plan.kernels[index].body;
    body.push_back({.kind = backend::Instruction::Kind::kLet,
                    .index = IntExpr::variable("bound", 2),
                    .start = IntExpr::variable("unbound", 2)});
    EXPECT_THROW(LoadedCode(generate(plan, machine, {Format::kObjectPerKernel})), InternalError);
    body.pop_back();
  }
  EXPECT_NE(LoadedCode(generate(plan, machine, {Format::kObjectPerKernel})).entry(), nullptr);
}

TEST_F(GeneratedCode, APlanIsAlsoOneObjectFile) {
  const std::string object = generate(plan, machine, {Format::kObject}).files[0];
  EXPECT_TRUE(object.starts_with("\177ELF"));
  EXPECT_NE(object.find("fuseline_entry"), std::string::npos);
  EXPECT_EQ(object, generate(plan, machine, {Format::kObject}).files[0]);
}

TEST(Machine, UsesNoSveThatAProcessorsNameImplies) {
  const Machine machine = Machine::of("aarch64-unknown-linux-gnu", "neoverse-v1", {{"neon", true}});
  // NEON cannot multiply vectors of int64, and SVE can.
  const backend::Plan plan =
      plan_for("graph(%x : Long(64)):\n %y = aten::mul(%x, %x)\n return (%y)",
               Tensor::empty(DType::kInt64, {64}), machine);
  const auto uses_sve = [&](const Machine& each) {
    return generate(plan, each, {Format::kAssembly}).files[0].find("z0.") != std::string::npos;
  };
  EXPECT_FALSE(uses_sve(machine));
  EXPECT_TRUE(uses_sve({machine.triple, machine.cpu, "+neon", machine.target}));
}

}  // namespace
}  // namespace fuseline::codegen
