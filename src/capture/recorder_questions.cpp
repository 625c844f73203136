// What recorded code asks about sizes and numbers. See `recorder.h`.

#include "capture/recorder.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

/// Python's sign for a comparison, and for its opposite.
struct SizeComparison {
  std::string_view kind, holds, fails;
};

constexpr SizeComparison kComparisons[] = {
    {"aten::eq", "==", "!="}, {"aten::ne", "!=", "=="}, {"aten::lt", "<", ">="},
    {"aten::le", "<=", ">"},  {"aten::gt", ">", "<="},  {"aten::ge", ">=", "<"},
};

}  // namespace

Datum Recorder::example(const Value* value) const {
  const auto hinted = [](const Shape& shape) { return mapped(shape, hinted_value); };
  const Arg& result = known(value).arg.value();
  if (result.is<Real>()) return result.real().value;
  return result.to_datum(
      [&](const Sym& tensor) {
        return Tensor(tensor.dtype(), hinted(tensor.sizes()), hinted(tensor.layout().strides),
                      nullptr);
      },
      hinted_value);
}

void Recorder::run_since(size_t first) {
  for (; first < builder_.inserted.size(); ++first) {
    const Node& node = *builder_.inserted[first];
    if (node.kind != kAssertion) {
      run(node);
    } else if (known(node.inputs()[0]).doubts & kLate) {
      ++late_assumptions_;
    }
  }
}

Value* Recorder::number(std::string_view function, const Values& operands) {
  const size_t first = builder_.inserted.size();
  Value* result = builder_.number(function, operands);
  run_since(first);
  if (result) arg(result);
  return result;
}

void Recorder::assume(Value* condition, const std::string& text, bool is_number) {
  // The message has no number that a later recording may change, so that their graphs are alike.
  const bool is_late = known(condition).doubts & kLate;
  builder_.assume(condition, is_late ? "other data than Python code reads here" : text);
  late_assumptions_ += is_late || open_blocks_ > 0;
  late_numbers_ += is_late && is_number;
}

void Recorder::pin(Value* value) {
  const Datum now = example(value);
  if (!now.is<bool>()) {
    const std::string text = arg(value).is_constant() ? "a size on this line" : arg(value).str();
    return assume(number("eq", {value, constant(now)}),
                  fmt::format("{} == {}", text, arg(constant(now)).str()), true);
  }

  const Node& node = *value->node();
  const auto* comparison = std::ranges::find(kComparisons, node.kind, &SizeComparison::kind);
  std::string text = "sizes that answer this line as the example's do";
  if (comparison != std::end(kComparisons)) {
    const Arg& left = arg(node.inputs()[0]);
    const Arg& right = arg(node.inputs()[1]);
    const bool is_trivial = left.is<IntExpr>() && right.is<IntExpr>() &&
                            left.integer() == right.integer() && known(value).doubts == kVaries &&
                            !left.is_constant();
    if (is_trivial) return;
    text = fmt::format("{} {} {}", left.str(),
                       now.as<bool>() ? comparison->holds : comparison->fails, right.str());
  }
  assume(now.as<bool>() ? value : number("not_", {value}), text, false);
}

/// Whether later nodes can use `value`: it has not been erased, and lies in no block.
bool Recorder::is_at_hand(const Value* value) const {
  return value && value->node()->owner() == &builder_.graph.body();
}

int64_t Recorder::rank(Value* tensor) {
  if (known(tensor).doubts & (kRankVaries | kLate) && !is_at_hand(known(tensor).rank)) {
    const Node* node = insert({"aten::dim", {tensor}});
    run(*node);
    const int64_t numbers = late_numbers_;
    pin(node->output());
    late_numbers_ = numbers;  // A symbolic recording could not keep it dynamic.
    known(tensor).rank = node->output();
  }
  return arg(tensor).tensor().rank();
}

std::optional<int64_t> Recorder::offset(const Value* tensor) {
  const IntExpr& offset = arg(tensor).tensor().layout().offset;
  return offset.is_constant() ? std::optional(offset.constant_term()) : std::nullopt;
}

std::vector<std::variant<int64_t, Value*>> Recorder::sizes(Value* tensor, bool prefers_values) {
  std::vector<std::variant<int64_t, Value*>> result;
  const uint8_t doubts = known(tensor).doubts;
  const bool is_input = tensor->node() == builder_.graph.body().head();
  for (int64_t dim = 0, count = rank(tensor); dim < count; ++dim) {
    const IntExpr size = arg(tensor).tensor().size(dim);
    const bool is_dynamic = !size.is_constant() || (doubts & kAllDynamic);
    const bool is_sure = doubts == 0 || doubts == kVaries || is_input;
    if (!is_dynamic && is_sure) {
      result.emplace_back(size.constant_term());
      continue;
    }
    Value*& asked = known(tensor).sizes[dim];
    if (!is_at_hand(asked)) {
      const Node* node = insert({"aten::sym_size", {tensor, constant(dim)}});
      run(*node);
      asked = node->output();
    }
    if ((is_dynamic || prefers_values) && is_symbolic_) {
      result.emplace_back(asked);
      continue;
    }
    if (!known(asked).is_pinned) pin(asked);
    known(asked).is_pinned = open_blocks_ == 0;
    result.emplace_back(size.constant_term());
  }
  return result;
}

std::vector<std::string> Recorder::fixed_sizes() const {
  std::vector<std::string> names;
  for (const Guard& guard : equalities_) {
    if (const std::optional<LinearSize> size = LinearSize::of(guard.expr, {}))
      names.push_back(size->symbol.str());
  }
  return names;
}

}  // namespace fuseline
