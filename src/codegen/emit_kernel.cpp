#include <llvm/IR/Module.h>

#include <cstddef>

#include "codegen/dot_product.h"
#include "codegen/emit.h"
#include "codegen/matrix_unit.h"
#include "codegen/memory_access.h"
#include "fuseline/support/ranges.h"
#include "runtime/runtime.h"

namespace fuseline::codegen {
namespace {

using backend::Instruction;
using backend::Register;
using Kind = Instruction::Kind;

enum Parameter : uint8_t { kBegin, kEnd, kContext, kSizes, kFirstBuffer };

class KernelEmitter {
 public:
  KernelEmitter(Builder& builder, const backend::Kernel& kernel, const Shape& symbols,
                llvm::Function& function)
      : builder_(builder),
        kernel_(kernel),
        function_(function),
        indices_(builder, symbols, function.getArg(kSizes)),
        values_(kernel.body.size()) {
    unsigned next = kFirstBuffer;
    for (const backend::Memory& memory : kernel.memories) {
      if (memory.elements == 0) {
        memories_.push_back(function.getArg(next++));
      } else if (memory.offset) {
        memories_.push_back(builder.CreatePtrAdd(function.getArg(function.arg_size() - 1),
                                                 builder.getInt64(*memory.offset)));
      } else {
        memories_.push_back(builder.allocate(stored_type(builder, memory.dtype), memory.elements));
      }
    }
    // No kernel writes what it reads through another parameter.
    for (unsigned index = kFirstBuffer; index < function.arg_size(); ++index)
      function.addParamAttr(index, llvm::Attribute::NoAlias);
  }

  void emit() {
    const auto product = std::ranges::find(kernel_.body, Kind::kDotBlocks, &Instruction::kind);
    if (product != kernel_.body.end()) matrices_.emplace(builder_, row(*product));
    emit_block();
    if (matrices_) matrices_->release();
    builder_.CreateRetVoid();
  }

 private:
  /// Emits instructions up to the end of the present loop, or of the kernel.
  void emit_block() {
    while (next_ < kernel_.body.size()) {
      const Instruction& instruction = kernel_.body[next_++];
      if (instruction.kind == Kind::kEnd) return;
      if (instruction.result.id >= 0) {
        values_[instruction.result.id] = emit_value(instruction);
      } else {
        emit_statement(instruction);
      }
    }
  }

  struct Loop {
    IntExpr variable;
    llvm::PHINode* own = nullptr;
    std::map<int64_t, llvm::PHINode*> counters;  ///< By their steps.
  };

  llvm::Value* value(const Register& operand) const { return values_[operand.id]; }
  llvm::Value* value(const Register& operand, int lanes) const {
    return builder_.broadcast(value(operand), lanes);
  }
  llvm::Type* type_of(const Register& operand) const {
    return builder_.type_of(operand.dtype, operand.lanes);
  }

  llvm::Value* index_in_lanes(const IntExpr& index, const backend::Lanes& lanes) {
    if (lanes.count > 1) indices_.bind(lanes.variable, ramp(builder_, DType::kInt64, lanes.count));
    return indices_.emit(index);
  }

  /// A multiple of the innermost loop's variable is a counter of its own, which spares a product.
  llvm::Value* stepped(const IntExpr& index, const backend::Lanes& lanes) {
    const IntExpr step = loop_ ? index.stride_along(loop_->variable).value_or(0) : 0;
    if (!step.is_constant() || std::abs(step.constant_term()) <= 1 ||
        index != step * loop_->variable)
      return index_in_lanes(index, lanes);
    llvm::PHINode*& counter = loop_->counters[step.constant_term()];
    if (!counter)
      counter = llvm::PHINode::Create(builder_.getInt64Ty(), 2, "", loop_->own->getIterator());
    return counter;
  }

  Access access(const Instruction& instruction, llvm::Value* offset) {
    const backend::Lanes& lanes = instruction.lanes;
    const DType dtype = kernel_.memories[instruction.memory].dtype;
    llvm::Type* element = stored_type(builder_, dtype);
    const IntExpr stride =
        lanes.count == 1 ? 1 : instruction.index.stride_along(lanes.variable).value_or(0);
    const bool is_regular =
        stride.is_constant() && stride != 0 && !(offset && lanes_of(offset) > 1);

    // The constant goes last, where it becomes the instruction's displacement.
    const IntExpr index = is_regular && lanes.count > 1
                              ? instruction.index.substitute(lanes.variable, 0)
                              : instruction.index;
    llvm::Value* pointer =
        instruction.pointer.id < 0 ? memories_[instruction.memory] : value(instruction.pointer);
    if (offset) pointer = builder_.CreateGEP(element, pointer, offset);
    // The innermost variable goes after the others, so that all before it is hoisted as one
    // pointer.
    IntExpr inner = index - index.constant_term();
    if (const Shape variables = index.variables(); variables.size() > 1) {
      std::vector<IntExpr::Term> terms = index.terms();
      std::erase_if(terms, [&](const IntExpr::Term& term) {
        return IntExpr::sum(0, {term}).depends_on(variables.back());
      });
      const IntExpr outer = IntExpr::sum(0, std::move(terms));
      pointer = builder_.CreateGEP(element, pointer, index_in_lanes(outer, lanes));
      inner += -outer;
    }
    pointer = builder_.CreateGEP(element, pointer, stepped(inner, lanes));
    pointer = builder_.CreateGEP(element, pointer, builder_.getInt64(index.constant_term()));
    if (!is_regular) pointer = builder_.broadcast(pointer, lanes.count);
    return {dtype, lanes.count, pointer, is_regular ? stride.constant_term() : 0,
            indices_.emit(lanes.active)};
  }

  /// The target's own row, which knows whether it is native.
  const backend::DotProduct& row(const Instruction& instruction) const {
    return *std::ranges::find(builder_.target.dot_products, instruction.dot,
                              &backend::DotProduct::kind);
  }

  MatrixUnit::Block block(const Instruction& instruction) {
    const DType dtype = kernel_.memories[instruction.memory].dtype;
    return {value(instruction.pointer), indices_.emit(instruction.index * size_of(dtype)),
            instruction.rows, builder_.type_of(dtype, instruction.lanes.count)};
  }

  llvm::Value* emit_value(const Instruction& instruction) {
    const Register& result = instruction.result;
    const std::vector<Register>& operands = instruction.operands;
    switch (instruction.kind) {
      case Kind::kLiteral: {
        llvm::Type* type = type_of(result);
        return builder_.CreateBitCast(
            builder_.getIntN(type->getScalarSizeInBits(), instruction.literal.bits()), type);
      }
      case Kind::kIndex: return index_in_lanes(instruction.index, instruction.lanes);
      case Kind::kApply: {
        if (instruction.op == ScalarOp::kBitCast)
          return builder_.CreateBitCast(value(operands[0]), type_of(result));
        const auto inputs = mapped(operands, [&](const Register& operand) {
          return Vec{&builder_, value(operand, result.lanes)};
        });
        const DType dtype = operands.back().dtype;
        return (instruction.op == ScalarOp::kCast ? convert(inputs[0], dtype, result.dtype)
                                                  : apply(instruction.op, dtype, inputs))
            .value;
      }
      case Kind::kDot: {
        const auto inputs = mapped(
            operands, [&](const Register& operand) { return Vec{&builder_, value(operand)}; });
        return dot_product(row(instruction), inputs[0], {inputs.begin() + 1, inputs.end()}).value;
      }
      case Kind::kShuffle:
        if (result.lanes == 1)
          return builder_.CreateExtractElement(value(operands[0]), instruction.picks[0]);
        return builder_.CreateShuffleVector(value(operands[0]), value(operands[1]),
                                            instruction.picks);
      case Kind::kLoad:
        return load(builder_, access(instruction, operands.empty() ? nullptr : value(operands[0])));
      case Kind::kPointer: return emit_pointer(instruction);
      case Kind::kVariable: {
        llvm::Value* slot = builder_.allocate(type_of(result));
        builder_.CreateStore(value(operands[0], result.lanes), slot);
        return slot;
      }
      default: return builder_.CreateLoad(type_of(result), value(operands[0]));
    }
  }

  llvm::Value* emit_pointer(const Instruction& instruction) {
    llvm::Value* pointer = access(instruction, nullptr).pointer;
    for (const backend::Bound& bound : instruction.bounds) {
      llvm::Value* position = indices_.emit(bound.position);
      pointer = builder_.CreateSelect(builder_.CreateICmpULT(position, indices_.emit(bound.size)),
                                      pointer, memories_[instruction.fallback]);
    }
    return pointer;
  }

  void emit_statement(const Instruction& instruction) {
    const std::vector<Register>& operands = instruction.operands;
    const std::vector<int>& picks = instruction.picks;
    switch (instruction.kind) {
      case Kind::kStore:
        return store(builder_,
                     access(instruction, operands.size() > 1 ? value(operands[1]) : nullptr),
                     value(operands[0]));
      case Kind::kZeroBlock: return matrices_.value().zero(picks[0]);
      case Kind::kLoadBlock: return matrices_.value().load(picks[0], block(instruction));
      case Kind::kStoreBlock: return matrices_.value().store(picks[0], block(instruction));
      case Kind::kDotBlocks: return matrices_.value().multiply(picks[0], picks[1], picks[2]);
      case Kind::kSet:
        builder_.CreateStore(value(operands[1], operands[0].lanes), value(operands[0]));
        return;
      case Kind::kLet:
        return indices_.bind(instruction.index, operands.empty() ? indices_.emit(instruction.start)
                                                                 : value(operands[0]));
      case Kind::kWhen: return emit_branch(instruction);
      case Kind::kSort: return emit_sort(instruction);
      case Kind::kCheck: return emit_check(instruction);
      case Kind::kPrefetch:
        // As data, and into L2, unless it is not to stay in any cache.
        builder_.CreateIntrinsic(
            llvm::Intrinsic::prefetch, {builder_.getPtrTy()},
            {access(instruction, nullptr).pointer,
             builder_.getInt32(instruction.use == backend::MemoryUse::kWrite),
             builder_.getInt32(instruction.use == backend::MemoryUse::kReadOnce ? 0 : 2),
             builder_.getInt32(1)});
        return;
      default: return emit_loop(instruction);
    }
  }

  void emit_branch(const Instruction& instruction) {
    llvm::BasicBlock* taken = builder_.new_block();
    llvm::BasicBlock* after = builder_.new_block();
    builder_.CreateCondBr(
        builder_.CreateICmpSGT(indices_.emit(instruction.index), builder_.getInt64(0)), taken,
        after);
    builder_.SetInsertPoint(taken);
    emit_block();
    builder_.CreateBr(after);
    after->moveAfter(builder_.GetInsertBlock());
    builder_.SetInsertPoint(after);
  }

  void emit_loop(const Instruction& instruction) {
    Vec begin{&builder_, builder_.getInt64(0)};
    Vec end = begin.with(indices_.emit(instruction.index.extent()));
    if (instruction.kind == Kind::kItems) {
      const Vec start = begin.with(indices_.emit(instruction.start));
      begin = (begin.with(function_.getArg(kBegin)) - start).call(llvm::Intrinsic::smax, {begin});
      end = (end.with(function_.getArg(kEnd)) - start).call(llvm::Intrinsic::smin, {end});
    }
    Loop loop{instruction.index};
    Loop* outer = std::exchange(loop_, instruction.kind == Kind::kLoop ? &loop : nullptr);
    builder_.loop(begin.value, end.value, [&](llvm::Value* index) {
      loop.own = llvm::cast<llvm::PHINode>(index);
      indices_.bind(instruction.index, index);
      emit_block();
      for (const auto& [step, counter] : loop.counters) {
        counter->addIncoming(builder_.getInt64(0), loop.own->getIncomingBlock(0));
        counter->addIncoming(builder_.CreateAdd(counter, builder_.getInt64(step)),
                             builder_.GetInsertBlock());
      }
    });
    loop_ = outer;
  }

  void emit_sort(const Instruction& instruction) {
    const auto arguments =
        mapped(instruction.operands, [&](const Register& operand) { return value(operand); });
    const auto types = mapped(arguments, [](llvm::Value* argument) { return argument->getType(); });
    llvm::Value* field =
        context_field(builder_, function_.getArg(kContext), offsetof(runtime::Context, sort));
    builder_.CreateCall(llvm::FunctionType::get(builder_.getVoidTy(), types, false),
                        builder_.CreateLoad(builder_.getPtrTy(), field), arguments);
  }

  /// The task ends at a failed check, and the first to fail records why.
  void emit_check(const Instruction& instruction) {
    using runtime::Context;
    llvm::Value* is_bad = value(instruction.operands[0]);
    builder_.rarely(builder_.any(is_bad), [&] {
      llvm::Value* culprit = value(instruction.operands[1]);
      if (const int lanes = lanes_of(culprit); lanes > 1) {
        llvm::Value* bits = builder_.CreateBitCast(is_bad, builder_.getIntNTy(lanes));
        culprit = builder_.CreateExtractElement(
            culprit,
            builder_.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, bits, builder_.getFalse()));
      }
      const auto field = [&](size_t offset) {
        return context_field(builder_, function_.getArg(kContext), offset);
      };
      llvm::Value* had_failed = builder_.CreateAtomicRMW(
          llvm::AtomicRMWInst::Xchg, field(offsetof(Context, failed)), builder_.getInt32(1),
          llvm::Align(4), llvm::AtomicOrdering::Monotonic);
      builder_.rarely(builder_.CreateIsNull(had_failed), [&] {
        builder_.CreateStore(builder_.getInt64(instruction.memory),
                             field(offsetof(Context, failed_check)));
        builder_.CreateStore(culprit, field(offsetof(Context, failed_value)));
        builder_.CreateStore(indices_.emit(instruction.index),
                             field(offsetof(Context, failed_bound)));
      });
      builder_.CreateRetVoid();
    });
  }

  Builder& builder_;
  const backend::Kernel& kernel_;
  llvm::Function& function_;
  Indices indices_;
  std::vector<llvm::Value*> values_;
  std::vector<llvm::Value*> memories_;
  std::optional<MatrixUnit> matrices_;
  size_t next_ = 0;
  Loop* loop_ = nullptr;  ///< The innermost, if it starts at 0.
};

}  // namespace

llvm::Function* emit_kernel(Builder& builder, const backend::Kernel& kernel, const Shape& symbols,
                            std::string_view name) {
  std::vector<llvm::Type*> parameters{builder.getInt64Ty(), builder.getInt64Ty(),
                                      builder.getPtrTy(), builder.getPtrTy()};
  for (const backend::Memory& memory : kernel.memories) {
    if (memory.elements == 0) parameters.push_back(builder.getPtrTy());
  }
  if (kernel.scratch_bytes > 0) parameters.push_back(builder.getPtrTy());
  llvm::Function* function = start_function(builder, name, builder.getVoidTy(), parameters);
  KernelEmitter(builder, kernel, symbols, *function).emit();
  return function;
}

}  // namespace fuseline::codegen
