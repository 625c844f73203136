#include "codegen/vec.h"

#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/PatternMatch.h>

#include <numeric>

#include "fuseline/support/ranges.h"

namespace fuseline::codegen {
namespace {

using llvm::CmpInst;

Vec arithmetic(llvm::Instruction::BinaryOps on_floats, llvm::Instruction::BinaryOps on_integers,
               const Operand& a, const Operand& b) {
  const Vec left = a.beside(b);
  return left.with(left.builder->CreateBinOp(left.is_float() ? on_floats : on_integers, left.value,
                                             b.beside(a).value));
}

Vec bitwise(llvm::Instruction::BinaryOps op, const Operand& a, const Operand& b) {
  return arithmetic(op, op, a, b);
}

Vec compare(CmpInst::Predicate on_floats, CmpInst::Predicate on_integers, const Operand& a,
            const Operand& b) {
  const Vec left = a.beside(b);
  llvm::Value* right = b.beside(a).value;

  // LLVM 19 concludes that `x` is positive where `|x| <= 0` fails, and then drops tests of its
  // sign.
  using namespace llvm::PatternMatch;
  llvm::Value* x = nullptr;
  if (on_floats == CmpInst::FCMP_OLE && match(left.value, m_FAbs(m_Value(x))) &&
      match(right, m_AnyZeroFP()))
    return left.with(left.builder->CreateFCmpOEQ(x, right));
  return left.with(
      left.builder->CreateCmp(left.is_float() ? on_floats : on_integers, left.value, right));
}

}  // namespace

int lanes_of(const llvm::Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector ? static_cast<int>(vector->getNumElements()) : 1;
}

llvm::Type* Builder::type_of(DType dtype, int lanes) {
  llvm::Type* type = getIntNTy(dtype == DType::kBool ? 1 : 8 * size_of(dtype));
  if (dtype == DType::kFloat32) type = getFloatTy();
  if (dtype == DType::kFloat64) type = getDoubleTy();
  return lanes == 1 ? type : llvm::FixedVectorType::get(type, lanes);
}

llvm::BasicBlock* Builder::new_block() {
  return llvm::BasicBlock::Create(getContext(), "", GetInsertBlock()->getParent());
}

llvm::Value* Builder::allocate(llvm::Type* type, int64_t count) {
  llvm::BasicBlock& entry = GetInsertBlock()->getParent()->getEntryBlock();
  llvm::AllocaInst* space =
      llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type, getInt64(count));
  space->setAlignment(llvm::Align(backend::kAlignment));
  return space;
}

void Builder::rarely(llvm::Value* condition, const std::function<void()>& body) {
  llvm::BasicBlock* rare = new_block();
  llvm::BasicBlock* after = new_block();
  CreateCondBr(condition, rare, after, llvm::MDBuilder(getContext()).createUnlikelyBranchWeights());
  SetInsertPoint(rare);
  body();
  if (!GetInsertBlock()->getTerminator()) CreateBr(after);
  SetInsertPoint(after);
}

void Builder::loop(llvm::Value* begin, llvm::Value* end,
                   const std::function<void(llvm::Value*)>& body) {
  llvm::BasicBlock* before = GetInsertBlock();
  llvm::BasicBlock* top = new_block();
  llvm::BasicBlock* after = new_block();
  llvm::Value* runs = CreateICmpSLT(begin, end);
  runs == getTrue() ? CreateBr(top) : CreateCondBr(runs, top, after);

  SetInsertPoint(top);
  llvm::PHINode* index = CreatePHI(getInt64Ty(), 2);
  index->addIncoming(begin, before);
  body(index);
  llvm::Value* next = CreateNSWAdd(index, getInt64(1));
  index->addIncoming(next, GetInsertBlock());
  CreateCondBr(CreateICmpSLT(next, end), top, after);
  after->moveAfter(GetInsertBlock());
  SetInsertPoint(after);
}

llvm::Value* Builder::broadcast(llvm::Value* value, int lanes) {
  return lanes_of(value) == lanes ? value : CreateVectorSplat(lanes, value);
}

llvm::Value* Builder::slice(llvm::Value* value, int first, int count) {
  std::vector<int> picks;
  for (int lane = first; lane < first + count; ++lane) {
    picks.push_back(lane >= 0 && lane < lanes_of(value) ? lane : llvm::PoisonMaskElem);
  }
  return CreateShuffleVector(value, picks);
}

llvm::Value* Builder::concatenate(llvm::Value* low, llvm::Value* high) {
  std::vector<int> picks(2 * static_cast<size_t>(lanes_of(low)));
  std::iota(picks.begin(), picks.end(), 0);
  return CreateShuffleVector(low, high, picks);
}

llvm::Value* Builder::any(llvm::Value* mask) {
  return lanes_of(mask) == 1 ? mask : CreateOrReduce(mask);
}

Vec Vec::like(double number) const {
  if (!is_float()) return like_integer(static_cast<int64_t>(number));
  return with(llvm::ConstantFP::get(value->getType(), number));
}

Vec Vec::like_integer(int64_t number) const {
  const llvm::APInt wide(64, number, true);
  return with(llvm::ConstantInt::get(value->getType(), wide.sextOrTrunc(width())));
}

Vec Vec::bits() const {
  return with(
      builder->CreateBitCast(value, value->getType()->getWithNewType(builder->getIntNTy(width()))));
}

Vec Vec::as_float() const {
  const DType dtype = width() == 32 ? DType::kFloat32 : DType::kFloat64;
  return with(builder->CreateBitCast(value, builder->type_of(dtype, lanes_of(value))));
}

Vec Vec::call(llvm::Intrinsic::ID intrinsic, const std::vector<Vec>& more) const {
  std::vector<llvm::Value*> operands{value};
  for (const Vec& operand : more) operands.push_back(operand.value);
  return with(builder->CreateIntrinsic(intrinsic, {value->getType()}, operands));
}

Vec operator+(const Operand& a, const Operand& b) {
  return arithmetic(llvm::Instruction::FAdd, llvm::Instruction::Add, a, b);
}
Vec operator-(const Operand& a, const Operand& b) {
  return arithmetic(llvm::Instruction::FSub, llvm::Instruction::Sub, a, b);
}
Vec operator*(const Operand& a, const Operand& b) {
  return arithmetic(llvm::Instruction::FMul, llvm::Instruction::Mul, a, b);
}
Vec operator/(const Operand& a, const Operand& b) {
  return arithmetic(llvm::Instruction::FDiv, llvm::Instruction::SDiv, a, b);
}
Vec operator&(const Operand& a, const Operand& b) { return bitwise(llvm::Instruction::And, a, b); }
Vec operator|(const Operand& a, const Operand& b) { return bitwise(llvm::Instruction::Or, a, b); }
Vec operator^(const Operand& a, const Operand& b) { return bitwise(llvm::Instruction::Xor, a, b); }
Vec operator<<(const Operand& a, const Operand& b) { return bitwise(llvm::Instruction::Shl, a, b); }
Vec operator>>(const Operand& a, const Operand& b) {
  return bitwise(llvm::Instruction::AShr, a, b);
}
Vec operator-(const Vec& x) {
  return x.is_float() ? x.with(x.builder->CreateFNeg(x.value)) : 0 - x;
}
Vec operator!(const Vec& x) { return x.with(x.builder->CreateNot(x.value)); }

Vec operator==(const Operand& a, const Operand& b) {
  return compare(CmpInst::FCMP_OEQ, CmpInst::ICMP_EQ, a, b);
}
Vec operator!=(const Operand& a, const Operand& b) {
  return compare(CmpInst::FCMP_UNE, CmpInst::ICMP_NE, a, b);
}
Vec operator<(const Operand& a, const Operand& b) {
  return compare(CmpInst::FCMP_OLT, CmpInst::ICMP_SLT, a, b);
}
Vec operator<=(const Operand& a, const Operand& b) {
  return compare(CmpInst::FCMP_OLE, CmpInst::ICMP_SLE, a, b);
}

Vec select(const Vec& condition, const Operand& a, const Operand& b) {
  return condition.with(
      condition.builder->CreateSelect(condition.value, a.beside(b).value, b.beside(a).value));
}

Vec fma(const Vec& a, const Operand& b, const Operand& c) {
  return a.is_float() ? a.call(llvm::Intrinsic::fma, {b.beside(a), c.beside(a)}) : a * b + c;
}

Vec call_library(std::string_view name, const std::vector<Vec>& operands) {
  const Vec& first = operands[0];
  Builder& builder = *first.builder;
  llvm::Type* element = first.value->getType()->getScalarType();
  const llvm::FunctionCallee function = builder.module.getOrInsertFunction(
      std::string(name) + (first.width() == 32 ? "f" : ""),
      llvm::FunctionType::get(element, std::vector(operands.size(), element), false));

  const int lanes = lanes_of(first.value);
  const auto spilled = mapped(operands, [&](const Vec& operand) {
    llvm::Value* space = builder.allocate(element, lanes);
    builder.CreateAlignedStore(operand.value, space, llvm::Align(1));
    return space;
  });
  builder.loop(builder.getInt64(0), builder.getInt64(lanes), [&](llvm::Value* lane) {
    const auto arguments = mapped(spilled, [&](llvm::Value* space) -> llvm::Value* {
      return builder.CreateLoad(element, builder.CreateGEP(element, space, lane));
    });
    builder.CreateStore(builder.CreateCall(function, arguments),
                        builder.CreateGEP(element, spilled[0], lane));
  });
  return first.with(builder.CreateAlignedLoad(first.value->getType(), spilled[0], llvm::Align(1)));
}

}  // namespace fuseline::codegen
