// Makes a signature from one call. `signature_match.cpp` holds other calls against it.

#include "executor/signature.h"

#include <numeric>
#include <set>

#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ops/operator.h"
#include "ops/state.h"
#include "passes/identity.h"

namespace fuseline {
namespace {

using enum Measure::Kind;
using Range = IntExpr::Range;

void collect_leaves(const Datum& argument, std::vector<const Tensor*>& leaves) {
  if (argument.is<Tensor>()) leaves.push_back(&argument.as<Tensor>());
  if (argument.is<double>()) leaves.push_back(nullptr);
  if (!argument.items()) return;
  for (const Datum& item : *argument.items()) collect_leaves(item, leaves);
}

/// For each of `memories` that starts a run of several, the elements in that run; else 0.
Dims run_lengths(const std::vector<Tensor>& memories, const std::vector<Placement>& overlaps) {
  Dims lengths(memories.size());
  for (int index = 0; index < std::ssize(overlaps); ++index) {
    const auto [first, byte] = overlaps[index];
    if (first == index) continue;
    const DType dtype = memories[index].dtype();
    require<MixedOverlap>(
        memories[first].dtype() == dtype && byte % size_of(dtype) == 0,
        "a program that writes cannot take overlapping tensors of different dtypes");
    lengths[first] = std::max(
        {lengths[first], memories[first].span(), byte / size_of(dtype) + memories[index].span()});
  }
  return lengths;
}

bool reshapes_in_place(const Graph& graph) {
  return any_of(graph.body().all_nodes(), [](const Node* node) {
    const Operator* op = find_operator(*node);
    return op && op->has(kResizes);
  });
}

/// Whether the sizes may decide between a copy and a view of an input, or of another result.
bool returns_view_or_copy(const Graph& graph) {
  std::set<const Value*> bases(graph.inputs().begin(), graph.inputs().end());
  bases.insert(graph.outputs().begin(), graph.outputs().end());
  return any_of(graph.outputs(), [&](const Value* value) {
    bool may_copy = false;
    for (const Operator* op = nullptr; (op = find_operator(*value->node()));) {
      const std::vector<Parameter>& parameters = op->schema.arguments;
      if (parameters.empty() || !parameters[0].aliased) break;
      may_copy = may_copy || copies_if_needed(*value->node());
      value = value->node()->inputs()[0];
      if (may_copy && bases.contains(value)) return true;
    }
    return false;
  });
}

/// From the smallest stride to the largest. A dimension of size 1 lies inside its equal.
Dims dims_from_inside(const Tensor& tensor) {
  Dims dims(tensor.sizes().size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, std::less(), [&](int64_t dim) {
    return std::tuple(tensor.strides()[dim], tensor.sizes()[dim] != 1, -dim);
  });
  return dims;
}

}  // namespace

class Signature::Builder {
 public:
  Builder(Signature& signature, const Graph& graph, const std::vector<Datum>& arguments,
          const Variation& variation, Decomposer& decomposer)
      : signature_(signature), variation_(variation), decomposer_(decomposer) {
    for (const Datum& argument : arguments) collect_leaves(argument, leaves_);
    if (observes_storage(graph)) signature.margins_ = mapped(leaves_, Margins::of);
    if (writes(graph)) signature.overlaps_ = signature.overlaps_of(leaves_);
    if (compares_tensors(graph) || reshapes_in_place(graph)) signature.twins_ = find_twins(leaves_);
    find_runs();
    is_fixed_ =
        variation.is_fixed() || any_of(run_lengths_, [](int64_t length) { return length > 0; });
    // At size 1, eager makes views where the general case copies, which a write or the caller
    // would see.
    least_ = writes(graph) || returns_view_or_copy(graph) ? 2 : 1;

    const DeclaredRanges ranges(graph);
    for (const auto& [name, value] : named_sizes(graph, arguments)) named_[name] = value;
    for (auto& [name, size] : named_) size = symbol(name, size.constant_term(), ranges.of(name));

    for (size_t index = 0; index < arguments.size(); ++index) {
      const Value* input = graph.inputs()[index];
      const auto range = ranges.integers.find(input);
      signature.patterns_.push_back(
          pattern(arguments[index], input->type, input_name(graph, index),
                  range == ranges.integers.end() ? nullptr : &range->second));
    }
    view_overlapping_inputs();
    order_equations();
  }

 private:
  /// A plan's input is a run of memory where a tensor overlaps others, or shows a part of its
  /// storage.
  void find_runs() {
    const std::vector<Margins>& margins = signature_.margins_;
    const std::vector<Tensor> memories = mapped(leaves_, [&](const Tensor* leaf) {
      return !leaf ? Tensor() : margins.empty() ? *leaf : leaf->storage();
    });
    run_lengths_ = run_lengths(memories, signature_.overlaps_);
    for (size_t leaf = 0; leaf < margins.size(); ++leaf) {
      require<Unsupported>(margins[leaf].before >= 0,
                           "the program counts from the start of a storage, which is not known of "
                           "an empty slice or of a slice that was kept as state");
      if (margins[leaf] == Margins() || first_of_run(leaf) != leaf) continue;
      run_lengths_[leaf] = std::max(run_lengths_[leaf], memories[leaf].span());
    }
  }

  /// A new symbol that is `value` in this call, or `value` itself if no symbol can stand for it.
  IntExpr symbol(std::string name, int64_t value, Range range) {
    if (variation_.has_zeros() && !is_fixed_ && least_ == 1 && range.low == 0 && range.high >= 2)
      return new_symbol(std::move(name), std::max<int64_t>(value, 2), range);
    range.low = std::max(range.low, least_);
    if (is_fixed_ || value < range.low || range.low == range.high) return value;
    return new_symbol(std::move(name), value, range);
  }

  IntExpr new_symbol(std::string name, int64_t value, Range range) {
    while (name.empty()) {
      name = fmt::format("SS({})", unnamed_++);
      if (named_.contains(name)) name.clear();
    }
    const Atom atom{.kind = Atom::Kind::kSymbol,
                    .range = range,
                    .name = std::move(name),
                    .serial = signature_.symbols_.size() + 1,
                    .hint = value,
                    .guards = signature_.guards_};
    return signature_.symbols_.emplace_back(std::make_shared<Atom>(atom));
  }

  /// Measures that have always been equal are taken to be one, until a call shows otherwise.
  IntExpr make_dynamic(const Measure& measure, int64_t value) {
    const auto [place, is_new] = by_group_.try_emplace({variation_.group(measure), value});
    if (is_new)
      place->second =
          symbol("", value, {measure.kind == kSize && measure.dim == 0 ? 0 : 1, INT64_MAX});
    return place->second;
  }

  IntExpr equate(const Measure& measure, const IntExpr& value) {
    if (!value.is_constant()) equations_.push_back({measure, value});
    return value;
  }

  Arg pattern(const Datum& argument, const Type& type, const std::string& name,
              const Range* range = nullptr) {
    if (argument.is<int64_t>()) return integer(argument.as<int64_t>(), name, range);
    if (argument.items()) {
      std::vector<Arg> items;
      for (const Datum& item : *argument.items()) {
        items.push_back(pattern(item, element_type(type, items.size()),
                                fmt::format("{}[{}]", name, items.size())));
      }
      return Arg::container(Arg::kind_of(argument), std::move(items));
    }
    return Arg::from(argument, [&](const Datum& leaf) {
      signature_.leaf_names_.push_back(name);
      if (leaf.is<double>())
        return inputs_.emplace_back(decomposer_.float_input(leaf.as<double>()));
      const auto& tensor = leaf.as<Tensor>();
      const int64_t length = run_lengths_[first_of_run(inputs_.size())];
      const Type& declared = type.is(Type::Kind::kOptional) ? type.element() : type;
      Sym input = decomposer_.tensor_input(
          tensor.dtype(),
          length > 0 ? Layout::row_major({length}) : layout_of(tensor, declared.details()));
      if (tensor.provenance.is_conjugate) input = input.conjugate();
      const size_t twin =
          signature_.twins_.empty() ? inputs_.size() : signature_.twins_[inputs_.size()];
      return inputs_.emplace_back(twin < inputs_.size() ? Arg(inputs_[twin]) : Arg(input));
    });
  }

  /// A symbol is positive, so an int takes a plan for each sign.
  IntExpr integer(int64_t value, const std::string& name, const Range* range) {
    const Measure measure{kInteger, static_cast<int>(signature_.integer_names_.size())};
    signature_.integer_names_.push_back(name);
    if ((!range && !variation_.varies(measure)) || value == INT64_MIN) return value;
    const IntExpr result =
        equate(measure, value < 0 ? -make_dynamic(measure, -value) : make_dynamic(measure, value));
    if (range && range->low != INT64_MIN) decide_less(result, range->low);
    if (range && range->high != INT64_MAX) decide_less(range->high, result);
    return result;
  }

  IntExpr size_of_dim(const Measure& measure, int64_t value, const TensorType& type) {
    if (const std::optional<IntExpr> declared =
            type.sizes ? (*type.sizes)[measure.dim] : std::nullopt) {
      const auto is_named = [&](const IntExpr& symbol) { return named_.contains(symbol.str()); };
      if (all_of(declared->symbols(), is_named))
        return declared->substitute([&](const Atom& atom) { return named_.at(atom.name); });
    }
    const bool is_dynamic = variation_.varies(measure) || (type.sizes && measure.dim == 0);
    return is_dynamic ? make_dynamic(measure, value) : value;
  }

  Layout layout_of(const Tensor& tensor, const TensorType& type) {
    Layout layout = Layout::of(tensor);
    const bool is_row_major = tensor.numel() == 0
                                  ? tensor.strides() == pin(Layout::row_major(layout.sizes).strides)
                                  : layout.is_row_major();
    Measure measure{kSize, static_cast<int>(inputs_.size()), static_cast<int>(layout.rank())};
    for (; measure.dim < measure.rank; ++measure.dim) {
      const int64_t value = tensor.sizes()[measure.dim];
      const IntExpr size = equate(measure, size_of_dim(measure, value, type));
      const bool is_kept =
          (value >= least_ || may_be_zero(size)) && (is_row_major || tensor.numel() > 0);
      if (may_be_zero(size) && (measure.dim > 0 || !is_row_major)) decide_less(size, 1);
      layout.sizes[measure.dim] = is_kept ? size : pin(size);
    }

    const bool is_constant =
        all_of(layout.sizes, [](const IntExpr& size) { return size.is_constant(); });
    if (is_row_major && (type.sizes || !is_constant)) layout = Layout::row_major(layout.sizes);
    if (!is_row_major && tensor.numel() > 0) make_strides_dynamic(tensor, measure.place, layout);
    for (int dim = 0; dim < measure.rank; ++dim) {
      if (layout.sizes[dim] != 1)
        equate({kStride, measure.place, measure.rank, dim}, layout.strides[dim]);
    }
    return layout;
  }

  /// Writes each stride as the extent of the dimension inside it, plus a gap. So the order of the
  /// dimensions, and whether they leave gaps, is the same in all calls.
  void make_strides_dynamic(const Tensor& tensor, int place, Layout& layout) {
    struct Distance {
      IntExpr symbolic;
      int64_t now;
    };
    Distance step{0, 0};
    Distance extent{1, 1};
    for (const int64_t dim : dims_from_inside(tensor)) {
      const int64_t now = tensor.strides()[dim];
      if (now == 0 || layout.sizes[dim] == 1) continue;
      const Distance& base = now >= extent.now ? extent : step;
      const Measure measure{kStride, place, static_cast<int>(layout.rank()), static_cast<int>(dim)};
      IntExpr& stride = layout.strides[dim];
      if (now == base.now) {
        stride = base.symbolic;
      } else if (!is_fixed_ && (!extent.symbolic.is_constant() || variation_.varies(measure))) {
        stride = base.symbolic + new_symbol("", now - base.now, {1, INT64_MAX});
      }
      decide_less(stride, extent.symbolic);
      step = {stride, now};
      extent = {stride * layout.sizes[dim], now * tensor.sizes()[dim]};
    }
  }

  size_t first_of_run(size_t leaf) const {
    return signature_.overlaps_.empty() ? leaf : signature_.overlaps_[leaf].first;
  }

  /// Tensors that overlap are views of one input, so that a write to one is seen through the
  /// others.
  void view_overlapping_inputs() {
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
      if (run_lengths_[first_of_run(leaf)] == 0) continue;
      Layout layout = Layout::of(*leaves_[leaf]);
      if (!signature_.overlaps_.empty())
        layout.offset = signature_.overlaps_[leaf].byte / size_of(leaves_[leaf]->dtype());
      if (!signature_.margins_.empty()) layout.offset += signature_.margins_[leaf].before;
      const Sym view = inputs_[first_of_run(leaf)].tensor().view(layout);
      const bool differs = view.is_conjugate() != leaves_[leaf]->provenance.is_conjugate;
      inputs_[leaf].reshape_in_place(differs ? view.conjugate() : view);
    }
  }

  void order_equations() {
    // The stride of a dimension of size 1 is arbitrary, so a symbol should come from a size.
    std::ranges::sort(equations_, std::less(), [](const Equation& equation) {
      return std::pair(equation.measure.kind == kStride, equation.measure);
    });
    Shape known;
    const auto is_known = [&](const IntExpr& symbol) { return contains(known, symbol); };
    while (!equations_.empty()) {
      const auto next = std::ranges::find_if(equations_, [&](const Equation& equation) {
        return all_of(equation.rest.symbols(), is_known) || LinearSize::of(equation.rest, known);
      });
      require<Unsupported>(next != equations_.end(), "the sizes do not follow from the arguments");
      if (const std::optional<LinearSize> linear = LinearSize::of(next->rest, known)) {
        *next = {next->measure, linear->rest, linear->symbol.atom(), linear->factor};
        known.push_back(linear->symbol);
      }
      signature_.equations_.push_back(*next);
      equations_.erase(next);
    }
  }

  Signature& signature_;
  const Variation& variation_;
  Decomposer& decomposer_;
  std::vector<const Tensor*> leaves_;
  Dims run_lengths_;
  bool is_fixed_ = false;
  int64_t least_ = 1;  ///< The smallest size that a symbol stands for.

  std::map<std::string, IntExpr> named_;
  std::map<std::pair<int64_t, int64_t>, IntExpr> by_group_;
  int unnamed_ = 0;
  std::vector<Arg> inputs_;
  std::vector<Equation> equations_;
};

Signature::Signature(const Graph& graph, const std::vector<Datum>& arguments,
                     const Variation& variation, Decomposer& decomposer)
    : variation_(variation) {
  Builder(*this, graph, arguments, variation, decomposer);
}

}  // namespace fuseline
