#include "codegen/emit.h"
#include "fuseline/support/error.h"

namespace fuseline::codegen {
namespace {

/// Two values with equal lanes.
std::pair<Vec, Vec> matched(Builder& builder, llvm::Value* a, llvm::Value* b) {
  const int lanes = std::max(lanes_of(a), lanes_of(b));
  return {{&builder, builder.broadcast(a, lanes)}, {&builder, builder.broadcast(b, lanes)}};
}

}  // namespace

Indices::Indices(Builder& builder, const Shape& symbols, llvm::Value* sizes)
    : builder_(builder), symbols_(symbols), sizes_(sizes) {}

/// A plan may have thousands of symbols, so each is loaded at its first use, where the function
/// starts.
llvm::Value* Indices::load_symbol(const IntExpr& symbol) {
  const auto found = std::ranges::find(symbols_, symbol);
  require<InternalError>(found != symbols_.end(), "the variable {} is not bound", symbol.str());
  llvm::BasicBlock& entry = builder_.GetInsertBlock()->getParent()->getEntryBlock();
  llvm::IRBuilder<> at_start(&entry, entry.begin());
  llvm::Type* type = at_start.getInt64Ty();
  return at_start.CreateLoad(type,
                             at_start.CreateConstGEP1_64(type, sizes_, found - symbols_.begin()));
}

llvm::Value* Indices::emit(const AtomPtr& atom) {
  if (atom->kind <= Atom::Kind::kVariable) {
    llvm::Value*& value = values_[IntExpr(atom)];
    return value = value ? value : load_symbol(IntExpr(atom));
  }
  llvm::Value* left = emit(atom->left);
  const auto [a, b] = matched(builder_, left, emit(atom->right));
  if (atom->kind == Atom::Kind::kMinimum) return a.call(llvm::Intrinsic::smin, {b}).value;

  // Division of a negative number rounds down by way of its complement, which is positive.
  const Vec sign = atom->left.range().low >= 0 ? a.like(0) : a >> 63;
  const Vec quotient = a.with(builder_.CreateUDiv((a ^ sign).value, b.value)) ^ sign;
  return (atom->kind == Atom::Kind::kQuotient ? quotient : a - quotient * b).value;
}

llvm::Value* Indices::emit(const IntExpr& expr) {
  // Terms come oldest variable first, so what an inner loop leaves alone is a prefix of the sum.
  llvm::Value* sum = nullptr;
  const auto add = [&](llvm::Value* term) {
    const auto [a, b] = matched(builder_, sum ? sum : term, term);
    sum = sum ? (a + b).value : term;
  };
  for (const IntExpr::Term& term : expr.terms()) {
    llvm::Value* product = builder_.getInt64(term.coefficient);
    for (const AtomPtr& factor : term.factors) {
      const auto [a, b] = matched(builder_, emit(factor), product);
      product = product == builder_.getInt64(1) ? a.value : (a * b).value;
    }
    add(product);
  }
  if (expr.constant_term() != 0 || !sum) add(builder_.getInt64(expr.constant_term()));
  return sum;
}

}  // namespace fuseline::codegen
