#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/ExecutionEngine/SectionMemoryManager.h>
#include <llvm/Object/ObjectFile.h>

#include <cmath>
#include <cstring>
#include <map>

#include "codegen/codegen.h"
#include "codegen/emit.h"
#include "support/error.h"

namespace fuseline::codegen {
namespace {

template <class Function>
uint64_t address_of(Function* function) {
  return reinterpret_cast<uint64_t>(function);
}

/// All that generated code may call, other than through its context.
uint64_t library_function(const std::string& name) {
  static const std::map<std::string, uint64_t> functions = {
      {"sin", address_of<double(double)>(std::sin)},           {"sinf", address_of(sinf)},
      {"cos", address_of<double(double)>(std::cos)},           {"cosf", address_of(cosf)},
      {"tan", address_of<double(double)>(std::tan)},           {"tanf", address_of(tanf)},
      {"erfc", address_of<double(double)>(std::erfc)},         {"erfcf", address_of(erfcf)},
      {"fmod", address_of<double(double, double)>(std::fmod)}, {"fmodf", address_of(fmodf)},
  };
  const auto found = functions.find(name);
  return found == functions.end() ? 0 : found->second;
}

}  // namespace

struct LoadedCode::Memory : llvm::SectionMemoryManager {
  uint64_t getSymbolAddress(const std::string& name) override { return library_function(name); }
};

LoadedCode::LoadedCode(const std::string& object) : memory_(std::make_unique<Memory>()) {
  auto file = llvm::object::ObjectFile::createObjectFile(llvm::MemoryBufferRef(object, "plan"));
  if (!file)
    fail<InternalError>("cannot read generated code: {}", llvm::toString(file.takeError()));

  llvm::RuntimeDyld linker(*memory_, *memory_);
  linker.loadObject(**file);
  linker.resolveRelocations();
  if (linker.hasError())
    fail<InternalError>("cannot link generated code: {}", linker.getErrorString().str());
  if (std::string problem; memory_->finalizeMemory(&problem)) {
    fail<ExecutionError>("cannot make generated code executable: {}", problem);
  }
  entry_ = reinterpret_cast<runtime::Entry>(linker.getSymbolLocalAddress(kEntryName));
}

LoadedCode::~LoadedCode() = default;

}  // namespace fuseline::codegen
