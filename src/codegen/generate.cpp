#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/Triple.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

#include <cstdlib>

#include "codegen/codegen.h"
#include "codegen/emit.h"
#include "support/error.h"

namespace fuseline::codegen {
namespace {

std::unique_ptr<llvm::TargetMachine> make_target_machine(const Machine& machine) {
  [[maybe_unused]] static const bool initialized =
      !llvm::InitializeNativeTarget() && !llvm::InitializeNativeTargetAsmPrinter();
  const std::string triple = llvm::sys::getProcessTriple();
  std::string problem;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!target) fail<Unsupported>("LLVM cannot generate code for this machine: {}", problem);

  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, machine.cpu, machine.features, options, llvm::Reloc::PIC_,
                                  llvm::CodeModel::Small, llvm::CodeGenOptLevel::Default));
}

void verify(const llvm::Module& module) {
  std::string problem;
  llvm::raw_string_ostream stream(problem);
  if (llvm::verifyModule(module, &stream))
    fail<InternalError>("invalid code was generated: {}", problem);
}

}  // namespace

Machine Machine::host() {
  Machine machine{llvm::sys::getHostCPUName().str(), "", loops::kNeon, false};
  const char* variable = std::getenv("FUSELINE_ISA");
  const std::string_view limit = variable ? variable : "";
  require(limit.empty() || limit == "avx2", "FUSELINE_ISA must be 'avx2' or unset, not '{}'",
          limit);

  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  for (const auto& feature : features) {
    machine.features += (feature.second ? "+" : "-") + feature.first().str() + ",";
  }
  if (!llvm::Triple(llvm::sys::getProcessTriple()).isX86()) return machine;

  require<Unsupported>(features["avx2"] && features["fma"] && features["f16c"],
                       "on x86, Fuseline needs a processor with AVX2, FMA and F16C");
  machine.has_avx512 =
      limit.empty() && features["avx512bw"] && features["avx512dq"] && features["avx512vl"];
  machine.target = machine.has_avx512 ? loops::kAvx512 : loops::kAvx2;
  if (!machine.has_avx512) machine.features += "-avx512f";
  return machine;
}

std::string generate(const loops::Plan& plan, const Shape& symbols, const Machine& machine,
                     Format format) {
  const std::unique_ptr<llvm::TargetMachine> target_machine = make_target_machine(machine);
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("fuseline", context);
  module.setTargetTriple(target_machine->getTargetTriple().str());
  module.setDataLayout(target_machine->createDataLayout());

  Builder builder(module, machine.target, machine.has_avx512);
  emit_plan(builder, plan, symbols);
  verify(module);

  // The vectors and the unrolling are already there, so little is left to do.
  llvm::legacy::PassManager passes;
  passes.add(llvm::createTargetTransformInfoWrapperPass(target_machine->getTargetIRAnalysis()));
  passes.add(llvm::createPromoteMemoryToRegisterPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createLICMPass());

  llvm::SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  if (format != Format::kLlvm) {
    const auto type = format == Format::kObject ? llvm::CodeGenFileType::ObjectFile
                                                : llvm::CodeGenFileType::AssemblyFile;
    require<InternalError>(!target_machine->addPassesToEmitFile(passes, stream, nullptr, type),
                           "LLVM cannot write code for this machine");
  }
  passes.run(module);
  if (format == Format::kLlvm) module.print(stream, nullptr);
  return output.str().str();
}

}  // namespace fuseline::codegen
