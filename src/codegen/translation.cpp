#include "codegen/translation.h"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/PassInfo.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>

#include <map>
#include <mutex>
#include <new>

#include "fuseline/support/error.h"

namespace fuseline::codegen {
namespace {

void set_up_llvm() {
  // Where `malloc` fails, LLVM would abort. It then does as it does where `new` fails.
  llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
}

std::unique_ptr<llvm::TargetMachine> make_target_machine(const Machine& machine) {
  static std::once_flag is_set_up;
  std::call_once(is_set_up, set_up_llvm);
  const std::string& triple = machine.triple;
  std::string problem;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!target) fail<Unsupported>("LLVM cannot generate code for this machine: {}", problem);

  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, machine.cpu, machine.features, options, llvm::Reloc::PIC_,
                                  llvm::CodeModel::Small, llvm::CodeGenOptLevel::Default));
}

/// Leaves out strength reduction, which takes a third of LLVM's time in deep loops. Addresses are
/// emitted a term at a time, so hoisting does as well.
class Passes : public llvm::legacy::PassManager {
 public:
  void add(llvm::Pass* pass) override {
    const llvm::PassInfo* about = llvm::Pass::lookupPassInfo(pass->getPassID());
    const llvm::StringRef name = about ? about->getPassArgument() : "";
    if (name == "loop-reduce" || name == "canon-freeze") {
      delete pass;
    } else {
      PassManager::add(pass);
    }
  }
};

/// All that turns modules into one format for one machine.
class Pipeline {
 public:
  Pipeline(const Machine& machine, Format format)
      : target_machine_(make_target_machine(machine)), format_(format) {
    // The vectors and the unrolling are already there, so little is left to do.
    passes_.add(llvm::createTargetTransformInfoWrapperPass(target_machine_->getTargetIRAnalysis()));
    passes_.add(llvm::createPromoteMemoryToRegisterPass());
    passes_.add(llvm::createEarlyCSEPass());
    passes_.add(llvm::createLICMPass());
    if (format == Format::kLlvm) return;
    const auto type = format == Format::kObject ? llvm::CodeGenFileType::ObjectFile
                                                : llvm::CodeGenFileType::AssemblyFile;
    require<InternalError>(!target_machine_->addPassesToEmitFile(passes_, stream_, nullptr, type),
                           "LLVM cannot write code for this machine");
  }

  bool serves(const Machine& machine) const {
    return target_machine_->getTargetTriple().str() == machine.triple &&
           target_machine_->getTargetCPU() == machine.cpu &&
           target_machine_->getTargetFeatureString() == machine.features;
  }

  std::string run(llvm::Module& module) {
    module.setTargetTriple(target_machine_->getTargetTriple().str());
    output_.clear();
    passes_.run(module);
    if (format_ == Format::kLlvm) module.print(stream_, nullptr);
    return output_.str().str();
  }

 private:
  std::unique_ptr<llvm::TargetMachine> target_machine_;
  Format format_;
  llvm::SmallString<0> output_;
  llvm::raw_svector_ostream stream_{output_};
  Passes passes_;
};

const std::string& data_layout(const Machine& machine) {
  static std::mutex mutex;
  static std::map<std::string, std::string> layouts;
  const std::lock_guard lock(mutex);
  std::string& layout = layouts[machine.triple];
  if (layout.empty())
    layout = make_target_machine(machine)->createDataLayout().getStringRepresentation();
  return layout;
}

void verify(const llvm::Module& module) {
  std::string problem;
  llvm::raw_string_ostream stream(problem);
  if (llvm::verifyModule(module, &stream))
    fail<InternalError>("invalid code was generated: {}", problem);
}

}  // namespace

TranslationUnit::TranslationUnit(const Machine& machine)
    : machine_(machine), module_("fuseline", context_), builder_(module_, machine.target) {
  context_.setDiscardValueNames(true);
  // The builder takes alignments from the layout.
  module_.setDataLayout(data_layout(machine));
}

std::string TranslationUnit::bitcode() const {
  llvm::SmallString<0> bytes;
  {
    llvm::BitcodeWriter writer(bytes);
    writer.writeModule(module_);
    writer.writeStrtab();
  }
  return bytes.str().str();
}

std::string TranslationUnit::translate(Format format) {
  verify(module_);
  if (format != Format::kObject) return Pipeline(machine_, format).run(module_);

  // Setting a pipeline up takes as long as a small kernel, so each thread keeps its last.
  thread_local std::unique_ptr<Pipeline> kept;
  std::unique_ptr<Pipeline> pipeline = std::move(kept);
  if (!pipeline || !pipeline->serves(machine_))
    pipeline = std::make_unique<Pipeline>(machine_, format);
  std::string object = pipeline->run(module_);
  kept = std::move(pipeline);
  return object;
}

}  // namespace fuseline::codegen
