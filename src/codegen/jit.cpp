#include <llvm/ExecutionEngine/RTDyldMemoryManager.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/Memory.h>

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

/// One mapping for the code and its constants. Code reaches those by 32-bit offsets, and mappings
/// of their own can lie further apart than that in a large process.
struct LoadedCode::Memory : llvm::RTDyldMemoryManager {
  using Pages = llvm::sys::Memory;

  bool needsToReserveAllocationSpace() override { return true; }

  void reserveAllocationSpace(uintptr_t code, llvm::Align code_alignment, uintptr_t constants,
                              llvm::Align constant_alignment, uintptr_t data,
                              llvm::Align data_alignment) override {
    // Sections of the three kinds come in any order, so each may need padding to any alignment.
    constexpr size_t kMostSections = 32;
    const size_t padding =
        std::max({code_alignment, constant_alignment, data_alignment}).value() * kMostSections;
    std::error_code error;
    block = llvm::sys::OwningMemoryBlock(Pages::allocateMappedMemory(
        code + constants + data + padding, nullptr, Pages::MF_READ | Pages::MF_WRITE, error));
  }

  uint8_t* allocateCodeSection(uintptr_t size, unsigned alignment, unsigned,
                               llvm::StringRef) override {
    const size_t start = llvm::alignTo(used, std::max(alignment, 1U));
    used = start + size;
    require<ExecutionError>(used <= block.allocatedSize(), "out of memory for generated code");
    return static_cast<uint8_t*>(block.base()) + start;
  }

  /// Generated code has no variables of its own, so its data is written only while it is linked.
  uint8_t* allocateDataSection(uintptr_t size, unsigned alignment, unsigned id,
                               llvm::StringRef name, bool) override {
    return allocateCodeSection(size, alignment, id, name);
  }

  bool finalizeMemory(std::string* problem) override {
    const std::error_code error =
        Pages::protectMappedMemory(block.getMemoryBlock(), Pages::MF_READ | Pages::MF_EXEC);
    *problem = error.message();
    return static_cast<bool>(error);
  }

  uint64_t getSymbolAddress(const std::string& name) override { return library_function(name); }

  llvm::sys::OwningMemoryBlock block;
  size_t used = 0;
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
