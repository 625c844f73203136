#include <fmt/core.h>
#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/emit.h"
#include "fuseline/support/ranges.h"
#include "runtime/runtime.h"
#include "tensor/guards.h"

namespace fuseline::codegen {
namespace {

using backend::Action;
using backend::Location;
using runtime::Context;

llvm::Value* slot(Builder& builder, llvm::Value* array, int64_t index) {
  return builder.CreateConstGEP1_64(builder.getPtrTy(), array, index);
}

llvm::Value* load_pointer(Builder& builder, llvm::Value* address) {
  return builder.CreateLoad(builder.getPtrTy(), address);
}

bool is_shared(const backend::Kernel& kernel) {
  return kernel.items.range().high >= 2 * kernel.grain;
}

std::vector<llvm::Type*> task_parameters(Builder& builder) {
  return {builder.getPtrTy(), builder.getInt64Ty(), builder.getInt64Ty(), builder.getPtrTy()};
}

/// The kernel as a `runtime::Task`, whose array holds the context, the sizes and the parameters.
llvm::Function* emit_task(Builder& builder, llvm::Function* kernel, bool takes_scratch,
                          std::string_view name) {
  llvm::Function* task =
      start_function(builder, name, builder.getVoidTy(), task_parameters(builder));
  std::vector<llvm::Value*> arguments{task->getArg(1), task->getArg(2)};
  for (int64_t index = 0; arguments.size() + takes_scratch < kernel->arg_size(); ++index) {
    arguments.push_back(load_pointer(builder, slot(builder, task->getArg(0), index)));
  }
  if (takes_scratch) arguments.push_back(task->getArg(3));
  builder.CreateCall(kernel, arguments);
  builder.CreateRetVoid();
  return task;
}

/// Thousands of smaller steps still end within a moment.
bool may_take_long(const backend::Step& step) {
  return step.work.total_bytes().range().high >= 64 << 10;
}

/// A function of the context that returns what its `is_interrupted` does, or 0 if it has none.
llvm::Function* emit_poll(Builder& builder) {
  llvm::Function* poll =
      start_function(builder, "poll", builder.getInt32Ty(), {builder.getPtrTy()});
  llvm::Value* check = load_pointer(
      builder, context_field(builder, poll->getArg(0), offsetof(Context, is_interrupted)));
  builder.rarely(builder.CreateIsNull(check), [&] { builder.CreateRet(builder.getInt32(0)); });
  builder.CreateRet(
      builder.CreateCall(llvm::FunctionType::get(builder.getInt32Ty(), false), check));
  return poll;
}

class EntryEmitter {
 public:
  EntryEmitter(Builder& builder, const backend::Plan& plan, const Shape& symbols)
      : builder_(builder),
        plan_(plan),
        symbols_(plan.with_runtime_symbols(symbols)),
        entry_(start_function(builder, kEntryName, builder.getInt32Ty(),
                              std::vector<llvm::Type*>(3, builder.getPtrTy()))),
        sizes_(entry_->getArg(2)),
        indices_(builder, symbols, sizes_) {
    entry_->setLinkage(llvm::Function::ExternalLinkage);
    size_t most = 0;
    for (const backend::Step& step : plan.steps) most = std::max(most, step.parameters.size());
    task_arguments_ = builder.allocate(builder.getPtrTy(), static_cast<int64_t>(most) + 2);

    if (plan.runtime_symbols.empty()) return;
    sizes_ = builder.allocate(builder.getInt64Ty(), std::ssize(symbols_));
    for (const IntExpr& symbol : symbols_)
      assign(symbol, depends_on_run(symbol) ? builder.getInt64(0) : indices_.emit(symbol));
  }

  void emit(bool reports_steps) {
    for (const Action& action : plan_.actions) {
      if (action.kind == Action::Kind::kLabel) labels_[action.number] = builder_.new_block();
    }
    for (const Action& action : plan_.actions) emit(action, reports_steps);
    builder_.CreateRet(builder_.getInt32(0));
    // Calls gain nothing from optimisation, and there may be thousands.
    entry_->addFnAttr(llvm::Attribute::OptimizeNone);
  }

 private:
  void emit(const Action& action, bool reports_steps) {
    using enum Action::Kind;
    const int number = action.number;
    const auto load = [&](llvm::Type* type) {
      return builder_.CreateLoad(
          type, builder_.CreatePtrAdd(locate(action.buffer), value_of(action.value)));
    };
    switch (action.kind) {
      case kRun:
        emit_step(number, plan_.steps[number], plan_.kernels[plan_.steps[number].kernel]);
        if (reports_steps) report_step(number);
        if (may_take_long(plan_.steps[number]) && &action != &plan_.actions.back()) poll();
        return;
      case kAssign: return assign(action.symbol, value_of(action.value));
      case kLoad: return assign(action.symbol, load(builder_.getInt64Ty()));
      case kReserve: return;
      case kLabel: return continue_in(labels_.at(number));
      case kJump: return jump_if(builder_.getTrue(), number);
      case kJumpIfNot: return jump_if(builder_.CreateIsNull(load(builder_.getInt8Ty())), number);
      case kJumpIfAtLeast:
        return jump_if(builder_.CreateICmpSGE(value_of(action.symbol), value_of(action.value)),
                       number);
      case kRepeat: poll(); return jump_if(builder_.getTrue(), number);
      case kRaise: return fail_with(static_cast<int>(plan_.steps.size()) + number + 1);
    }
  }

  /// Ends the call if the host wants that.
  void poll() {
    if (!interrupted_) {
      const llvm::IRBuilderBase::InsertPointGuard guard(builder_);
      poll_ = emit_poll(builder_);
      interrupted_ = llvm::BasicBlock::Create(builder_.getContext(), "", entry_);
      llvm::ReturnInst::Create(builder_.getContext(), builder_.getInt32(kFuselineInterrupted),
                               interrupted_);
    }
    llvm::BasicBlock* next = builder_.new_block();
    builder_.CreateCondBr(builder_.CreateIsNull(builder_.CreateCall(poll_, {entry_->getArg(0)})),
                          next, interrupted_);
    builder_.SetInsertPoint(next);
  }

  void continue_in(llvm::BasicBlock* block) {
    builder_.CreateBr(block);
    builder_.SetInsertPoint(block);
  }

  void jump_if(llvm::Value* condition, int label) {
    llvm::BasicBlock* next = builder_.new_block();
    builder_.CreateCondBr(condition, labels_.at(label), next);
    builder_.SetInsertPoint(next);
  }

  void fail_with(int status) {
    builder_.CreateRet(builder_.getInt32(status));
    builder_.SetInsertPoint(builder_.new_block());
  }

  llvm::Value* place_of(const IntExpr& symbol) {
    return builder_.CreateConstGEP1_64(builder_.getInt64Ty(), sizes_,
                                       std::ranges::find(symbols_, symbol) - symbols_.begin());
  }

  void assign(const IntExpr& symbol, llvm::Value* value) {
    builder_.CreateStore(value, place_of(symbol));
  }

  llvm::Value* value_of(const IntExpr& expr) {
    for (const IntExpr& symbol : expr.symbols()) {
      if (depends_on_run(symbol))
        indices_.bind(symbol, builder_.CreateLoad(builder_.getInt64Ty(), place_of(symbol)));
    }
    return indices_.emit(expr);
  }

  void emit_step(int number, const backend::Step& step, const backend::Kernel& kernel) {
    std::vector<llvm::Value*> pointers{entry_->getArg(0), sizes_};
    for (const auto& [buffer, offset] : step.parameters)
      pointers.push_back(builder_.CreatePtrAdd(locate(buffer), builder_.getInt64(offset)));
    llvm::Value* items = value_of(kernel.items);

    if (is_shared(kernel)) {
      for (int64_t index = 0; index < std::ssize(pointers); ++index) {
        builder_.CreateStore(pointers[index], slot(builder_, task_arguments_, index));
      }
      const std::vector<llvm::Value*> arguments{callable(step, task_parameters(builder_)),
                                                task_arguments_, items,
                                                builder_.getInt64(kernel.grain)};
      builder_.CreateCall(procedure(types_of(arguments)),
                          field(builder_.getPtrTy(), offsetof(Context, launch)), arguments);
    } else {
      pointers.insert(pointers.begin(), {builder_.getInt64(0), items});
      if (kernel.scratch_bytes > 0)
        pointers.push_back(field(builder_.getPtrTy(), offsetof(Context, scratch)));
      builder_.CreateCall(callable(step, types_of(pointers)), pointers);
    }

    if (!step.checks.empty()) {
      builder_.rarely(
          builder_.CreateIsNotNull(field(builder_.getInt32Ty(), offsetof(Context, failed))),
          [&] { builder_.CreateRet(builder_.getInt32(number + 1)); });
    }
    // LLVM's time grows faster than a block's length.
    continue_in(builder_.new_block());
  }

  void report_step(int number) {
    const std::vector<llvm::Value*> arguments{entry_->getArg(0), builder_.getInt32(number)};
    builder_.CreateCall(
        builder_.module.getOrInsertFunction(kListenerName, procedure(types_of(arguments))),
        arguments);
  }

  static std::vector<llvm::Type*> types_of(const std::vector<llvm::Value*>& values) {
    return mapped(values, [](const llvm::Value* value) { return value->getType(); });
  }

  llvm::FunctionType* procedure(const std::vector<llvm::Type*>& parameters) {
    return llvm::FunctionType::get(builder_.getVoidTy(), parameters, false);
  }

  llvm::Function* callable(const backend::Step& step, const std::vector<llvm::Type*>& parameters) {
    return llvm::cast<llvm::Function>(
        builder_.module.getOrInsertFunction(kernel_name(step.kernel), procedure(parameters))
            .getCallee());
  }

  llvm::Value* field(llvm::Type* type, size_t offset) {
    return builder_.CreateLoad(type, context_field(builder_, entry_->getArg(0), offset));
  }

  llvm::Value* locate(int buffer) {
    const Location& location = plan_.locations[buffer];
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
  const backend::Plan& plan_;
  Shape symbols_;
  llvm::Function* entry_;
  llvm::Value* sizes_;
  Indices indices_;
  std::map<int, llvm::BasicBlock*> labels_;
  llvm::Value* task_arguments_;
  llvm::Function* poll_ = nullptr;
  llvm::BasicBlock* interrupted_ = nullptr;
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

llvm::Function* emit_callable(Builder& builder, const backend::Kernel& kernel, const Shape& symbols,
                              std::string_view name) {
  if (!is_shared(kernel)) return emit_kernel(builder, kernel, symbols, name);
  return emit_task(builder,
                   emit_kernel(builder, kernel, symbols, fmt::format("{}{}", name, kBodySuffix)),
                   kernel.scratch_bytes > 0, name);
}

void emit_entry(Builder& builder, const backend::Plan& plan, const Shape& symbols,
                bool reports_steps) {
  EntryEmitter(builder, plan, symbols).emit(reports_steps);
}

}  // namespace fuseline::codegen
