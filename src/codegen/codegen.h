#pragma once

// The way from a plan to machine code. This header, unlike most others here, needs no LLVM.

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "loops/plan.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {

/// The processor that code is generated for.
struct Machine {
  std::string triple;
  std::string cpu;
  std::string features;
  loops::Target target;
  bool has_avx512;

  /// This one. If `FUSELINE_ISA` names an instruction set, the schedules get that set's target,
  /// and AVX-512 is used only if it is the one named. Throws `Unsupported` on an x86 processor
  /// without AVX2, FMA and F16C.
  static Machine host();

  /// The processor that LLVM describes by this name and these features.
  static Machine of(const std::string& triple, const std::string& cpu,
                    std::map<std::string, bool> features);

  /// Any processor that has the instruction set `avx2`, `avx512` or `neon`, under Linux.
  static Machine any_with(std::string_view instructions);
};

enum class Format : uint8_t { kObject, kAssembly, kLlvm };

/// The plan's kernels and entry point in one file. The array of sizes that the entry point takes
/// holds the values of `symbols`.
std::string generate(const loops::Plan& plan, const Shape& symbols, const Machine& machine,
                     Format format);

/// The same code, in this process for as long as the object lives. Kernels come from the cache,
/// or are compiled side by side on the threads that the machine's target allows.
class LoadedCode {
 public:
  LoadedCode(const loops::Plan& plan, const Shape& symbols, const Machine& machine);

  /// Another entry point to the kernels of `original`, which must outlive it. It calls `listener`
  /// after each step. The plan's kernels need no bodies.
  LoadedCode(const LoadedCode& original, const loops::Plan& plan, const Shape& symbols,
             const Machine& machine, void (*listener)(runtime::Context*, int32_t step));
  ~LoadedCode();

  runtime::Entry entry() const { return entry_; }

 private:
  struct Memory;
  std::unique_ptr<Memory> memory_;
  runtime::Entry entry_;
};

}  // namespace fuseline::codegen
