#include "minify/host.h"

#include <cmath>
#include <numeric>

#include "fuseline/interp/interpreter.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "inspect/observe.h"
#include "ops/seed.h"
#include "ops/state.h"
#include "passes/effects.h"

namespace fuseline::minify {
namespace {

using Kind = Type::Kind;

/// An edit can make a loop endless, so a run ends after this many turns.
constexpr int kMostTurns = 20'000;

bool may_write(const Node& node, size_t operand) {
  if (!node.blocks().empty()) return false;
  const Schema* schema = effects_of(node).schema;
  return !schema || (operand < schema->arguments.size() && schema->arguments[operand].written);
}

/// Fills in the trace of a graph from a run of its copy, whose values have the same numbers.
class TraceWriter : public RunWatcher {
 public:
  TraceWriter(const Graph& graph, const Graph& copy, const InterpreterHost& host)
      : host_(host), defined_at_(copy.value_count()) {
    trace.contents.resize(copy.value_count());
    const std::vector<Node*> originals = graph.body().all_nodes();
    for (const Node* node : copy.body().all_nodes()) {
      originals_.emplace(node, originals[originals_.size()]);
      for (size_t operand = 0; operand < node->inputs().size(); ++operand)
        has_writes_ |= may_write(*node, operand);
    }
  }

  void before(const Node& node, const std::vector<Datum>& arguments) override {
    if (const Node* owner = node.owner()->owner(); &node == node.owner()->tail()) {
      if (!owner || owner->kind != kLoop) return;
      running = originals_.at(owner);
      require<ExecutionError>(++turns_ < kMostTurns, "a loop does not end");
      return;
    }
    running = originals_.at(&node);
    if (!has_writes_) return;
    for (size_t operand = 0; operand < arguments.size(); ++operand) {
      const Value* value = running->inputs()[operand];
      if (is_written_since(arguments[operand], defined_at_[value->id()]) &&
          !trace.rewritten.contains({running, value}))
        trace.rewritten[{running, value}] = snapshot(arguments[operand]);
    }
    for (size_t operand = 0; operand < arguments.size(); ++operand) {
      if (may_write(node, operand)) note_write(arguments[operand]);
    }
  }

  void defined(const Value& value, const Datum& contents) override {
    if (host_.on_result) host_.on_result(value, contents);
    const Block& block = *value.node()->owner();
    if (value.node() == block.head() && block.owner()) {
      const auto place = std::ranges::find(block.inputs(), &value) - block.inputs().begin();
      const Block& original = *originals_.at(block.owner())->blocks()[0];
      trace.last_turn[original.inputs()[place]] = snapshot(contents);
    }
    if (trace.contents[value.id()]) return;
    trace.contents[value.id()] = snapshot(contents);
    defined_at_[value.id()] = writes_;
  }

  std::vector<Datum> stand_in(const Node& node, const std::vector<Datum>& arguments) override {
    if (host_.fallback && node.kind != kConstant) {
      std::optional<std::vector<Datum>> results = host_.fallback(node, arguments);
      if (results && results->size() == node.outputs().size()) return *std::move(results);
    }
    std::vector<Tensor> tensors;
    collect_tensors(Tuple{arguments}, tensors);
    return mapped(node.outputs(), [&](const Value* output) { return guess(*output, tensors); });
  }

  Trace trace;
  const Node* running = nullptr;

 private:
  /// A result whose type says too little is taken to be like the first operand.
  static Datum guess(const Value& value, const std::vector<Tensor>& operands) {
    for (const Use& use : value.uses()) {
      if (use.user->kind != "prim::ListUnpack") continue;
      return List{mapped(use.user->outputs(), [&](Value* item) { return guess(*item, operands); })};
    }
    const bool is_vague = value.type.is(Kind::kUntyped) || value.type.is(Kind::kTensor);
    if (is_vague && !value.type.details().sizes && !operands.empty()) return operands[0].clone();
    return made_up(value.type).value_or(Datum());
  }

  Datum snapshot(const Datum& datum) const {
    if (!has_writes_) return datum;
    return map_leaves(datum, [](const Datum& leaf) {
      return leaf.is<Tensor>() ? leaf.as<Tensor>().clone() : leaf;
    });
  }

  void note_write(const Datum& argument) {
    std::vector<Tensor> tensors;
    collect_tensors(argument, tensors);
    ++writes_;
    for (const Tensor& tensor : tensors) written_at_[tensor.owner().get()] = writes_;
  }

  bool is_written_since(const Datum& argument, size_t time) {
    if (!argument.is<Tensor>()) return argument.items() && writes_ > time;
    return written_at_[argument.as<Tensor>().owner().get()] > time;
  }

  const InterpreterHost& host_;
  std::map<const Node*, const Node*> originals_;
  bool has_writes_ = false;
  int turns_ = 0;

  // Time is the number of writes so far.
  size_t writes_ = 0;
  std::vector<size_t> defined_at_;
  std::map<const void*, size_t> written_at_;
};

/// Strides for `sizes` with the order, the gaps and the broadcasts of `tensor`'s, unless its
/// elements overlap in another way.
std::optional<Dims> strides_like(const Tensor& tensor, const Dims& sizes) {
  const Dims& old = tensor.strides();
  if (old == row_major_strides(tensor.sizes())) return row_major_strides(sizes);
  Dims order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t dim) { return std::pair(old[dim], -dim); });

  Dims strides(sizes.size());
  int64_t was_filled = 1;
  int64_t filled = 1;
  for (const int64_t dim : order) {
    strides[dim] = old[dim] == 0 ? 0 : filled;
    if (old[dim] == 0 || tensor.sizes()[dim] <= 1) continue;
    if (old[dim] < was_filled) return std::nullopt;
    strides[dim] += old[dim] > was_filled;
    was_filled = old[dim] * tensor.sizes()[dim];
    filled = strides[dim] * sizes[dim];
  }
  return strides;
}

/// Gaps are cleared too, since they are compared and written out with the elements.
Tensor zeros(DType dtype, const Dims& sizes, const Dims& strides) {
  const Tensor tensor = Tensor::empty(dtype, sizes, strides);
  std::fill_n(static_cast<char*>(tensor.data()), tensor.span() * size_of(dtype), 0);
  return tensor;
}

}  // namespace

Trace InterpreterHost::trace(const Case& example) {
  const Graph copy = example.graph.clone();
  if (writes(copy)) copy_state(copy, [](const Value*) { return true; });
  TraceWriter recorder(example.graph, copy, *this);
  const FixedSeed fixed(seed);
  try {
    watch(copy, copy_arguments(example.inputs), recorder);
  } catch (const Error& error) {
    recorder.trace.failed = recorder.running;
    recorder.trace.error = error.what();
  }
  return std::move(recorder.trace);
}

Tensor InterpreterHost::crop(const Tensor& tensor, const Dims& starts, const Dims& sizes,
                             bool is_shared) {
  const int64_t offset =
      std::inner_product(starts.begin(), starts.end(), tensor.strides().begin(), int64_t{0});
  const Tensor part = tensor.view(sizes, tensor.strides(), offset);
  const std::optional<Dims> strides = strides_like(tensor, sizes);
  if (is_shared) return part;
  if (!strides || (*strides == tensor.strides() && Layout::of(part).dense_order()))
    return part.clone();
  const Tensor copy = zeros(tensor.dtype(), sizes, *strides);
  copy.assign(part);
  return copy;
}

std::optional<Tensor> InterpreterHost::simplify(const Tensor& tensor, Plain plain, int64_t begin,
                                                int64_t end) {
  if (plain == Plain::kRowMajor) {
    const Tensor copy = tensor.contiguous();
    return copy.strides() == tensor.strides() ? std::nullopt : std::optional(copy);
  }
  const Tensor copy = tensor.clone();
  const Dims offsets = tensor.offsets();
  bool changed = false;
  for (int64_t index = begin; index < end; ++index) {
    const Scalar element = tensor.at(offsets[index]);
    const double value = element.real();
    if (plain == Plain::kWhole) {
      if (!std::isfinite(value) || value == std::round(value)) continue;
      copy.set(offsets[index], std::round(value));
    } else {
      copy.set(offsets[index], plain == Plain::kOnes);
    }
    changed |= element.bits() != 0 && !(plain == Plain::kOnes && value == 1);
  }
  return changed ? std::optional(copy) : std::nullopt;
}

std::optional<Datum> made_up(const Type& type) {
  if (type.is(Kind::kInt) || type.is(Kind::kScalar)) return 1;
  if (type.is(Kind::kFloat)) return 1.0;
  if (type.is(Kind::kBool)) return true;
  if (type.is(Kind::kNone) || type.is(Kind::kOptional)) return Datum();
  if (type.is(Kind::kTuple)) {
    Tuple tuple;
    for (const Type& part : type.elements()) {
      const std::optional<Datum> item = made_up(part);
      if (!item) return std::nullopt;
      tuple.items.push_back(*item);
    }
    return tuple;
  }
  if (!type.is(Kind::kTensor)) return std::nullopt;

  const TensorType& details = type.details();
  const Dims sizes = mapped(details.sizes.value_or(PartialShape(1)), [](const auto& size) {
    return size && size->is_constant() ? size->constant_term() : 1;
  });
  return Tensor::from(details.dtype().value_or(DType::kFloat32), sizes,
                      std::vector<Scalar>(count_elements(sizes), 1));
}

}  // namespace fuseline::minify
