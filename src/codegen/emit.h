#pragma once

// Turns a plan into LLVM IR.

#include <map>

#include "codegen/generate.h"
#include "codegen/vec.h"

namespace fuseline::codegen {

inline constexpr std::string_view kListenerName = "fuseline_after_step";

/// The name of a kernel that has an object file to itself.
inline constexpr std::string_view kKernelName = "kernel";

/// What the name of a kernel that a task calls has after the task's.
inline constexpr std::string_view kBodySuffix = "_body";

/// The name by which the entry point calls the kernel number `index` of its plan.
inline std::string kernel_name(size_t index) { return "kernel" + std::to_string(index); }

/// Emits integer expressions, given the values of their variables and symbols.
class Indices {
 public:
  /// `sizes`, an argument of the function, points to the values of `symbols`, which must outlive
  /// this.
  Indices(Builder& builder, const Shape& symbols, llvm::Value* sizes);

  void bind(const IntExpr& variable, llvm::Value* value) { values_[variable] = value; }

  /// An int64, or a vector of them if a variable is bound to one.
  llvm::Value* emit(const IntExpr& expr);

 private:
  llvm::Value* emit(const AtomPtr& atom);

  llvm::Value* load_symbol(const IntExpr& symbol);

  Builder& builder_;
  const Shape& symbols_;
  llvm::Value* sizes_;
  std::map<IntExpr, llvm::Value*, IntExpr::Order> values_;
};

/// The address of the field at `offset` in a `runtime::Context`.
llvm::Value* context_field(Builder& builder, llvm::Value* context, size_t offset);

/// Makes a function without a body, and moves the builder into it.
llvm::Function* start_function(Builder& builder, std::string_view name, llvm::Type* result,
                               const std::vector<llvm::Type*>& parameters);

/// The kernel as `void (int64 begin, int64 end, context, sizes, parameters...)`. One that needs
/// scratch memory takes that last.
llvm::Function* emit_kernel(Builder& builder, const backend::Kernel& kernel, const Shape& symbols,
                            std::string_view name);

/// The kernel as the entry point calls it: a `runtime::Task` if it is large enough to share
/// among threads, and else what `emit_kernel` makes.
llvm::Function* emit_callable(Builder& builder, const backend::Kernel& kernel, const Shape& symbols,
                              std::string_view name);

/// A `runtime::Entry` that runs the steps. It declares the kernels that the module lacks. If it
/// `reports_steps`, it calls `kListenerName` with its context and the step's number after each.
void emit_entry(Builder& builder, const backend::Plan& plan, const Shape& symbols,
                bool reports_steps = false);

}  // namespace fuseline::codegen
