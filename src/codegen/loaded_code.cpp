#include <llvm/ExecutionEngine/RTDyldMemoryManager.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/Memory.h>

#include <cmath>
#include <cstring>
#include <map>

#include "codegen/emit.h"
#include "codegen/loaded_code.h"
#include "fuseline/support/error.h"
#include "support/fork.h"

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
      {"lgamma", address_of<double(double)>(std::lgamma)},     {"lgammaf", address_of(lgammaf)},
  };
  const auto found = functions.find(name);
  return found == functions.end() ? 0 : found->second;
}

}  // namespace

/// One mapping for some object files. Code reaches its constants by 32-bit offsets, and mappings
/// of their own can lie further apart than that in a large process.
struct LoadedCode::Memory : llvm::RTDyldMemoryManager {
  using Pages = llvm::sys::Memory;

  explicit Memory(const std::vector<std::string>& objects) {
    // A section's padding is less than its header in the file, and a stub or a table entry less
    // than two relocations there. Pages that stay unused cost nothing.
    size_t bytes = 0;
    for (const std::string& object : objects) bytes += 2 * object.size();
    std::error_code error;
    block = llvm::sys::OwningMemoryBlock(
        Pages::allocateMappedMemory(bytes, nullptr, Pages::MF_READ | Pages::MF_WRITE, error));
    require<ExecutionError>(!error, "no memory for generated code: {}", error.message());
  }

  /// Places and links `object`, and returns the address of its function `name`.
  void* load(const std::string& object, std::string_view name) {
    auto file = llvm::object::ObjectFile::createObjectFile(llvm::MemoryBufferRef(object, "plan"));
    if (!file)
      fail<InternalError>("cannot read generated code: {}", llvm::toString(file.takeError()));

    llvm::RuntimeDyld linker(*this, *this);
    linker.loadObject(**file);
    linker.resolveRelocations();
    if (linker.hasError())
      fail<InternalError>("cannot link generated code: {}", linker.getErrorString().str());
    return linker.getSymbolLocalAddress(name);
  }

  void make_executable() {
    if (std::string problem; finalizeMemory(&problem))
      fail<ExecutionError>("cannot make generated code executable: {}", problem);
  }

  uint8_t* allocateCodeSection(uintptr_t size, unsigned alignment, unsigned,
                               llvm::StringRef) override {
    const size_t start = llvm::alignTo(used, std::max(alignment, 1U));
    used = start + size;
    require<InternalError>(used <= block.allocatedSize(), "generated code outgrew its mapping");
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

  uint64_t getSymbolAddress(const std::string& name) override {
    const auto found = callees.find(name);
    return found == callees.end() ? library_function(name) : address_of(found->second);
  }

  llvm::sys::OwningMemoryBlock block;
  size_t used = 0;
  std::map<std::string, void*> callees;  ///< What the entry point calls, by name.
};

LoadedCode::LoadedCode(const Code& code) {
  const std::vector<std::string>& objects = code.files;
  const ForkGuard guard;
  memory_ = std::make_unique<Memory>(objects);
  for (size_t index = 0; index + 1 < objects.size(); ++index)
    memory_->callees[kernel_name(index)] = memory_->load(objects[index], kKernelName);
  entry_ = reinterpret_cast<runtime::Entry>(memory_->load(objects.back(), kEntryName));
  memory_->make_executable();
}

LoadedCode::LoadedCode(const LoadedCode& original, const backend::Plan& plan, const Shape& symbols,
                       const Machine& machine, void (*listener)(runtime::Context*, int32_t step)) {
  const std::string object = generate_reporting_entry(plan, symbols, machine);
  const ForkGuard guard;
  memory_ = std::make_unique<Memory>(std::vector{object});
  memory_->callees = original.memory_->callees;
  memory_->callees[std::string(kListenerName)] = reinterpret_cast<void*>(listener);
  entry_ = reinterpret_cast<runtime::Entry>(memory_->load(object, kEntryName));
  memory_->make_executable();
}

LoadedCode::~LoadedCode() = default;

}  // namespace fuseline::codegen
