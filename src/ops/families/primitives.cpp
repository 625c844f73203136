// The primitives as operators, so that a graph of them takes the same passes and interpreter.

#include "ops/table.h"

namespace fuseline::ops {
namespace {

const Value& result_of(const Invocation& call) {
  require(call.node.outputs().size() == 1, "a primitive has one result");
  require<Undecided>(layout_of(*call.node.output()).is_constant(),
                     "a graph of primitives runs only with constant sizes");
  return *call.node.output();
}

/// The first and last addresses of a layout that is not empty.
std::pair<int64_t, int64_t> reach(const Layout& layout) {
  check_sizes(layout.sizes);
  const auto limited = [](int64_t value, int64_t times) {
    require(value >= -kMaxElements / times && value <= kMaxElements / times,
            "the view is too large");
    return value;
  };
  int64_t first = limited(pin(layout.offset), 1);
  int64_t last = first;
  for (int64_t dim = 0; dim < layout.rank(); ++dim) {
    const int64_t steps = pin(layout.sizes[dim]) - 1;
    if (steps == 0) continue;
    const int64_t distance = steps * limited(pin(layout.strides[dim]), steps);
    (distance < 0 ? first : last) += distance;
  }
  return {first, last};
}

Sym primitive_view(Invocation& call, const Sym& base) {
  const Value& result = result_of(call);
  const Layout layout = layout_of(result);
  const std::optional<Layout> declared = call.node.inputs()[0]->type.details().layout();
  require(
      declared && declared->strides == base.layout().strides && dtype_of(result) == base.dtype(),
      "the tensor does not have the strides and dtype that the view was made for");
  if (!layout.is_empty()) {
    require(!base.layout().is_empty() && reach(layout).first >= 0 &&
                reach(layout).second <= reach(base.base().layout()).second,
            "the view reaches outside the tensor");
  }
  return base.view(layout);
}

Sym perform(Invocation& call) {
  const Value& result = result_of(call);
  const auto operands = mapped(call.arguments, [](const Arg& operand) { return operand.tensor(); });
  return call.tracer.emit(Primitive::of(call.node), operands, dtype_of(result), layout_of(result));
}

Sym perform_write(Invocation& call, const Sym& target) {
  const auto operands = mapped(call.arguments, [](const Arg& operand) { return operand.tensor(); });
  call.tracer.emit(Primitive::of(call.node), operands, target.dtype(), {});
  return target.base();
}

}  // namespace

void add_primitives(Table& table) {
  table.add("fl::write(Tensor(a!) target, ...) -> Tensor(a!)", perform_write, kReadsType);
  table.add(std::string(kView) + "(Tensor(a) base) -> Tensor(a)", primitive_view, kReadsType);
  for (const std::string& kind : Primitive::node_kinds()) {
    table.add(kind + "(...) -> Tensor", perform, kReadsType);
  }
}

}  // namespace fuseline::ops
