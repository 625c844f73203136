#include "executor/signature.h"

#include "ops/state.h"
#include "support/ranges.h"

namespace fuseline {

namespace {

void collect_leaves(const Datum& argument, std::vector<const Tensor*>& leaves) {
  if (argument.is<Tensor>()) leaves.push_back(&argument.as<Tensor>());
  if (argument.is<double>()) leaves.push_back(nullptr);
  if (!argument.items()) return;
  for (const Datum& item : *argument.items()) collect_leaves(item, leaves);
}

/// For each tensor that starts a run of several, the elements in that run; else 0.
Dims run_lengths(const std::vector<const Tensor*>& leaves, const std::vector<Placement>& overlaps) {
  Dims lengths(leaves.size());
  for (int index = 0; index < std::ssize(overlaps); ++index) {
    const auto [first, byte] = overlaps[index];
    if (first == index) continue;
    const DType dtype = leaves[index]->dtype();
    require<Unsupported>(
        leaves[first]->dtype() == dtype && byte % size_of(dtype) == 0,
        "a program that writes cannot take overlapping tensors of different dtypes");
    lengths[first] = std::max(
        {lengths[first], leaves[first]->span(), byte / size_of(dtype) + leaves[index]->span()});
  }
  return lengths;
}

}  // namespace

Signature::Signature(const Graph& graph, const std::vector<Datum>& arguments,
                     Decomposer& decomposer) {
  std::vector<const Tensor*> leaves;
  for (const Datum& argument : arguments) collect_leaves(argument, leaves);
  if (writes(graph)) overlaps_ = find_overlaps(leaves);
  const Dims lengths = run_lengths(leaves, overlaps_);
  const auto first_of_run = [&](size_t leaf) {
    return overlaps_.empty() ? leaf : overlaps_[leaf].first;
  };

  std::vector<Arg> inputs;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const Type& type = graph.inputs()[index]->type;
    patterns_.push_back(Arg::from(arguments[index], [&](const Datum& leaf) {
      if (leaf.is<double>()) return inputs.emplace_back(decomposer.float_input(leaf.as<double>()));
      const auto& tensor = leaf.as<Tensor>();
      const int64_t length = lengths[first_of_run(inputs.size())];
      return inputs.emplace_back(decomposer.tensor_input(
          tensor.dtype(),
          length > 0 ? Layout::row_major({length}) : symbolic_layout(tensor, type.details())));
    }));
  }

  if (!overlaps_.empty()) {
    for (const IntExpr& size : symbols_) guards_->push_back({size - 1, Guard::Relation::kNotZero});
  }

  // Tensors that overlap are views of one input, so that a write to one is seen through the others.
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (lengths[first_of_run(leaf)] == 0) continue;
    Layout layout = Layout::of(*leaves[leaf]);
    layout.offset = overlaps_[leaf].byte / size_of(leaves[leaf]->dtype());
    inputs[leaf].reshape_in_place(inputs[first_of_run(leaf)].tensor().view(layout));
  }
}

IntExpr Signature::symbol(const std::string& name, int64_t value) {
  const IntExpr symbol = IntExpr::symbol(name, value, guards_);
  const auto found = std::find(symbols_.begin(), symbols_.end(), symbol);
  return found == symbols_.end() ? symbols_.emplace_back(symbol) : *found;
}

Layout Signature::symbolic_layout(const Tensor& tensor, const TensorType& declared) {
  Layout layout = Layout::of(tensor);
  if (!declared.sizes || tensor.numel() == 0) return layout;
  const bool is_row_major = layout.is_row_major();

  for (size_t dim = 0; dim < declared.sizes->size(); ++dim) {
    const std::optional<IntExpr>& size = (*declared.sizes)[dim];
    const int64_t value = tensor.sizes()[dim];
    // At size 1, eager makes views where the general case copies, which a write would show.
    if (!overlaps_.empty() && value == 1) continue;
    // Other strides stay constants, and the order among them must hold for every size.
    if (!is_row_major && tensor.strides()[dim] < std::ranges::max(tensor.strides())) continue;
    if (size && size->atom() && size->atom()->kind == Atom::Kind::kSymbol) {
      layout.sizes[dim] = symbol(size->atom()->name, value);
    } else if (!size && dim == 0) {
      // Open sizes that are equal now are taken to be one, until a call shows otherwise.
      const auto same = std::find_if(symbols_.begin(), symbols_.end(), [&](const IntExpr& other) {
        return other.atom()->hint == value;
      });
      layout.sizes[dim] =
          same != symbols_.end() ? *same : symbol(fmt::format("SS({})", symbols_.size()), value);
    }
  }
  return is_row_major ? Layout::row_major(layout.sizes) : layout;
}

int64_t Signature::evaluate(const IntExpr& size, const Binding& binding) const {
  if (size.is_constant()) return size.constant_term();
  return size
      .substitute([&](const Atom& atom) -> std::optional<IntExpr> {
        for (size_t index = 0; index < symbols_.size(); ++index) {
          if (symbols_[index].atom()->name == atom.name) return binding.sizes[index];
        }
        return std::nullopt;
      })
      .constant_term();
}

bool Signature::match(const Sym& pattern, const Tensor& tensor, Binding& binding) const {
  const Layout& layout = pattern.layout();
  if (pattern.dtype() != tensor.dtype() || layout.sizes.size() != tensor.sizes().size())
    return false;
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    const int64_t size = tensor.sizes()[dim];
    if (!layout.sizes[dim].is_constant()) {
      int64_t& value =
          binding.sizes[std::find(symbols_.begin(), symbols_.end(), layout.sizes[dim]) -
                        symbols_.begin()];
      if (size == 0 || (value != 0 && value != size)) return false;
      value = size;
    } else if (layout.sizes[dim].constant_term() != size) {
      return false;
    }
  }
  for (size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    if (tensor.sizes()[dim] != 1 && evaluate(layout.strides[dim], binding) != tensor.strides()[dim])
      return false;
  }
  binding.arguments.push_back(tensor.data());
  binding.tensors.push_back(&tensor);
  return true;
}

bool Signature::match(const Arg& pattern, const Datum& argument, Binding& binding) const {
  if (pattern.is<Sym>())
    return argument.is<Tensor>() && match(pattern.tensor(), argument.as<Tensor>(), binding);
  if (pattern.is<Real>()) {
    const Real& real = pattern.real();
    if (!argument.is<double>() || (pinned_floats_ & real.inputs && !argument.identical(real.value)))
      return false;
    // Kernels only read their inputs.
    binding.arguments.push_back(const_cast<double*>(&argument.as<double>()));
    binding.tensors.push_back(nullptr);
    return true;
  }
  if (pattern.is_sequence()) {
    return (pattern.is_tuple() ? argument.is<Tuple>() : argument.is<List>()) &&
           std::ranges::equal(
               pattern.items(), *argument.items(),
               [&](const Arg& part, const Datum& item) { return match(part, item, binding); });
  }
  return argument.identical(pattern.constant());
}

bool Signature::match(const std::vector<Datum>& arguments, Binding& binding) const {
  binding.arguments.clear();
  binding.tensors.clear();
  binding.sizes.assign(symbols_.size(), 0);
  return std::ranges::equal(patterns_, arguments,
                            [&](const Arg& pattern, const Datum& argument) {
                              return match(pattern, argument, binding);
                            }) &&
         (overlaps_.empty() || find_overlaps(binding.tensors) == overlaps_) &&
         all_of(*guards_,
                [&](const Guard& guard) { return guard.accepts(evaluate(guard.expr, binding)); });
}

}  // namespace fuseline
