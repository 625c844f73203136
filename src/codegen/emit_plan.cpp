#include <fmt/core.h>
#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/emit.h"
#include "runtime/runtime.h"
#include "support/ranges.h"

namespace fuseline::codegen {
namespace {

using loops::Location;
using runtime::Context;

llvm::Value* slot(Builder& builder, llvm::Value* array, int64_t index) {
  return builder.CreateConstGEP1_64(builder.getPtrTy(), array, index);
}

llvm::Value* load_pointer(Builder& builder, llvm::Value* address) {
  return builder.CreateLoad(builder.getPtrTy(), address);
}

bool is_shared(const loops::Kernel& kernel) {
  return kernel.items.range().high >= 2 * kernel.grain;
}

std::vector<llvm::Type*> task_parameters(Builder& builder) {
  return {builder.getPtrTy(), builder.getInt64Ty(), builder.getInt64Ty()};
}

/// The kernel as a `runtime::Task`, whose array holds the context, the sizes and the parameters.
llvm::Function* emit_task(Builder& builder, llvm::Function* kernel, std::string_view name) {
  llvm::Function* task =
      start_function(builder, name, builder.getVoidTy(), task_parameters(builder));
  std::vector<llvm::Value*> arguments{task->getArg(1), task->getArg(2)};
  for (int64_t index = 0; arguments.size() < kernel->arg_size(); ++index) {
    arguments.push_back(load_pointer(builder, slot(builder, task->getArg(0), index)));
  }
  builder.CreateCall(kernel, arguments);
  builder.CreateRetVoid();
  return task;
}

class EntryEmitter {
 public:
  EntryEmitter(Builder& builder, const loops::Plan& plan, const Shape& symbols)
      : builder_(builder),
        entry_(start_function(builder, kEntryName, builder.getInt32Ty(),
                              std::vector<llvm::Type*>(3, builder.getPtrTy()))),
        indices_(builder, symbols, entry_->getArg(2)) {
    entry_->setLinkage(llvm::Function::ExternalLinkage);
    size_t most = 0;
    for (const loops::Step& step : plan.steps) most = std::max(most, step.parameters.size());
    task_arguments_ = builder.allocate(builder.getPtrTy(), static_cast<int64_t>(most) + 2);
  }

  void emit_step(int number, const loops::Step& step, const loops::Kernel& kernel) {
    std::vector<llvm::Value*> pointers{entry_->getArg(0), entry_->getArg(2)};
    for (const Location& location : step.parameters)
      pointers.push_back(
          builder_.CreatePtrAdd(locate(location), builder_.getInt64(location.offset)));
    llvm::Value* items = indices_.emit(kernel.items);

    if (is_shared(kernel)) {
      for (int64_t index = 0; index < std::ssize(pointers); ++index) {
        builder_.CreateStore(pointers[index], slot(builder_, task_arguments_, index));
      }
      const std::vector<llvm::Value*> arguments{
          callable(step, task_parameters(builder_)), task_arguments_, items,
          builder_.getInt64(kernel.grain),
          field(builder_.getInt32Ty(), offsetof(Context, threads))};
      builder_.CreateCall(procedure(types_of(arguments)),
                          field(builder_.getPtrTy(), offsetof(Context, launch)), arguments);
    } else {
      pointers.insert(pointers.begin(), {builder_.getInt64(0), items});
      builder_.CreateCall(callable(step, types_of(pointers)), pointers);
    }

    if (!step.checks.empty()) {
      builder_.rarely(
          builder_.CreateIsNotNull(field(builder_.getInt32Ty(), offsetof(Context, failed))),
          [&] { builder_.CreateRet(builder_.getInt32(number + 1)); });
    }
    // LLVM's time grows faster than a block's length.
    llvm::BasicBlock* next = builder_.new_block();
    builder_.CreateBr(next);
    builder_.SetInsertPoint(next);
  }

  void report_step() {
    builder_.CreateCall(
        builder_.module.getOrInsertFunction(kListenerName, procedure({builder_.getPtrTy()})),
        {entry_->getArg(0)});
  }

  /// Calls gain nothing from optimisation, and there may be thousands.
  void finish() {
    builder_.CreateRet(builder_.getInt32(0));
    entry_->addFnAttr(llvm::Attribute::OptimizeNone);
  }

 private:
  static std::vector<llvm::Type*> types_of(const std::vector<llvm::Value*>& values) {
    return mapped(values, [](const llvm::Value* value) { return value->getType(); });
  }

  llvm::FunctionType* procedure(const std::vector<llvm::Type*>& parameters) {
    return llvm::FunctionType::get(builder_.getVoidTy(), parameters, false);
  }

  llvm::Function* callable(const loops::Step& step, const std::vector<llvm::Type*>& parameters) {
    return llvm::cast<llvm::Function>(
        builder_.module.getOrInsertFunction(kernel_name(step.kernel), procedure(parameters))
            .getCallee());
  }

  llvm::Value* field(llvm::Type* type, size_t offset) {
    return builder_.CreateLoad(type, context_field(builder_, entry_->getArg(0), offset));
  }

  llvm::Value* locate(const Location& location) {
    if (location.kind == Location::Kind::kArena) {
      return builder_.CreatePtrAdd(field(builder_.getPtrTy(), offsetof(Context, arena)),
                                   indices_.emit(location.position));
    }
    llvm::Value* table = location.kind == Location::Kind::kArgument
                             ? entry_->getArg(1)
                             : field(builder_.getPtrTy(), offsetof(Context, constants));
    return load_pointer(builder_, slot(builder_, table, location.position.constant_term()));
  }

  Builder& builder_;
  llvm::Function* entry_;
  Indices indices_;
  llvm::Value* task_arguments_;
};

}  // namespace

llvm::Value* context_field(Builder& builder, llvm::Value* context, size_t offset) {
  return builder.CreatePtrAdd(context, builder.getInt64(offset));
}

llvm::Function* start_function(Builder& builder, std::string_view name, llvm::Type* result,
                               const std::vector<llvm::Type*>& parameters) {
  llvm::Function* function =
      llvm::Function::Create(llvm::FunctionType::get(result, parameters, false),
                             llvm::Function::InternalLinkage, name, builder.module);
  function->addFnAttr(llvm::Attribute::NoUnwind);
  function->addFnAttr(llvm::Attribute::NoInline);
  function->addFnAttr("prefer-vector-width", std::to_string(8 * builder.target.vector_bytes));
  builder.SetInsertPoint(llvm::BasicBlock::Create(builder.getContext(), "", function));
  return function;
}

llvm::Function* emit_callable(Builder& builder, const loops::Kernel& kernel, const Shape& symbols,
                              std::string_view name) {
  if (!is_shared(kernel)) return emit_kernel(builder, kernel, symbols, name);
  return emit_task(
      builder, emit_kernel(builder, kernel, symbols, fmt::format("{}{}", name, kBodySuffix)), name);
}

void emit_entry(Builder& builder, const loops::Plan& plan, const Shape& symbols,
                bool reports_steps) {
  EntryEmitter entry(builder, plan, symbols);
  for (int number = 0; number < std::ssize(plan.steps); ++number) {
    const loops::Step& step = plan.steps[number];
    entry.emit_step(number, step, plan.kernels[step.kernel]);
    if (reports_steps) entry.report_step();
  }
  entry.finish();
}

}  // namespace fuseline::codegen
