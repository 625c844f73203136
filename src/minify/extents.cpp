#include "minify/extents.h"

#include "executor/overlap.h"
#include "fuseline/support/ranges.h"
#include "passes/effects.h"

namespace fuseline::minify {
namespace {

/// Larger numbers stand for "no limit", as at the end of a slice.
constexpr int64_t kLargest = INT32_MAX - 1;

bool is_extent(const Datum& datum) {
  return datum.is<int64_t>() && datum.as<int64_t>() > 0 && datum.as<int64_t>() <= kLargest;
}

/// Whether the number says which dimension, dtype or layout is meant, rather than how much.
bool is_choice(const Node& node, size_t operand) {
  if (node.kind == kListConstruct) {
    return any_of(node.output()->uses(),
                  [](const Use& use) { return is_choice(*use.user, use.index); });
  }
  const Schema* schema = effects_of(node).schema;
  if (!schema || operand >= schema->arguments.size()) return false;
  const std::string& name = schema->arguments[operand].name;
  return name.find("dim") != std::string::npos || name == "dtype" || name == "layout" ||
         name == "memory_format";
}

std::optional<IntExpr> declared_size(const Extent& extent) {
  if (!extent.holder || extent.dim < 0 || extent.holder->node()->kind == kConstant) return {};
  const std::optional<PartialShape>& sizes = extent.holder->type.details().sizes;
  return sizes ? (*sizes)[extent.dim] : std::nullopt;
}

void set_operand(Graph& graph, Node* user, const Extent& extent, int64_t value) {
  Value* old = user->inputs()[extent.operand];
  Datum datum = value;
  if (extent.item >= 0) {
    int64_t item = 0;
    datum = map_leaves(*old->constant(),
                       [&](const Datum& leaf) { return item++ == extent.item ? value : leaf; });
  }
  user->set_input(extent.operand, graph.create_constant(datum)->insert_before(user)->output());
  if (old->uses().empty()) old->node()->erase();
}

}  // namespace

const void* Extent::list() const {
  if (user && user->kind == kListConstruct) return user;
  return item >= 0 ? &user->inputs()[operand] : nullptr;
}

Extents::Extents(const Subject& base) : base(base), givens_(givens(base)) {
  std::vector<const Tensor*> tensors;
  for (size_t given = 0; given < givens_.size(); ++given) {
    const auto& [holder, leaf] = givens_[given];
    tensors.push_back(leaf.is<Tensor>() ? &leaf.as<Tensor>() : nullptr);
    if (is_extent(leaf)) all_.push_back({leaf.as<int64_t>(), holder, given});
    const Dims sizes = tensors.back() ? tensors.back()->sizes() : Dims();
    for (int64_t dim = 0; dim < std::ssize(sizes); ++dim)
      all_.push_back({sizes[dim], holder, given, dim, std::ssize(sizes) - 1 - dim});
  }
  is_shared_.resize(tensors.size());
  const std::vector<Placement> places = find_overlaps(tensors);
  for (int given = 0; given < std::ssize(places); ++given) {
    if (places[given].first != given) is_shared_[given] = is_shared_[places[given].first] = true;
  }

  for (const Node* node : base.graph.body().all_nodes()) {
    for (size_t operand = 0; operand < node->inputs().size(); ++operand) {
      const Datum* constant = node->inputs()[operand]->constant();
      if (!constant || is_choice(*node, operand)) continue;
      int64_t item = constant->items() ? 0 : -1;
      for_each_leaf(*constant, [&](const Datum& leaf, const std::string&) {
        if (is_extent(leaf))
          all_.push_back({leaf.as<int64_t>(), nullptr, 0, -1, -1, node, operand, item});
        ++item;
      });
    }
  }
}

Dims Extents::values() const {
  return mapped(all_, [](const Extent& extent) { return extent.value; });
}

std::vector<size_t> Extents::feeding(const Node& node) const {
  std::vector<size_t> found;
  std::vector<const Node*> queue;
  std::unordered_set<const void*> seen;
  const auto visit = [&](const Node* next) {
    if (next && seen.insert(next).second) queue.push_back(next);
  };
  const auto collect = [&](const auto& belongs) {
    for (size_t index = 0; index < all_.size(); ++index) {
      if (belongs(all_[index])) found.push_back(index);
    }
  };

  visit(&node);
  for (size_t next = 0; next < queue.size(); ++next) {
    const Node* user = queue[next];
    collect([&](const Extent& extent) { return extent.user == user; });
    for (const Value* input : user->inputs()) {
      if (seen.insert(input).second)
        collect([&](const Extent& extent) { return extent.holder == input; });
      visit(input->node());
    }
    for (const Block* block : user->blocks()) visit(block->tail());
    if (user == user->owner()->head()) visit(user->owner()->owner());
  }
  return found;
}

bool Extents::follow_names(Dims& values) const {
  std::map<std::string, int64_t> named;
  for (size_t index = 0; index < all_.size(); ++index) {
    const std::optional<IntExpr> size = declared_size(all_[index]);
    if (!size || !size->atom() || size->atom()->kind != Atom::Kind::kSymbol) continue;
    int64_t& least = named.try_emplace(size->atom()->name, values[index]).first->second;
    least = std::min(least, values[index]);
  }
  for (size_t index = 0; index < all_.size(); ++index) {
    const std::optional<IntExpr> size = declared_size(all_[index]);
    if (!size || size->is_constant()) continue;
    const IntExpr value = size->substitute([&](const Atom& atom) -> std::optional<IntExpr> {
      return named.contains(atom.name) ? std::optional(named.at(atom.name)) : std::nullopt;
    });
    if (value.is_constant()) values[index] = value.constant_term();
    if (values[index] < 0 || values[index] > all_[index].value) return false;
  }
  return true;
}

std::vector<Datum> Extents::leaves_for(const Dims& values, bool keeps_last) const {
  std::vector<Datum> leaves = mapped(givens_, [](const Given& given) { return given.leaf; });
  std::map<size_t, Dims> new_sizes;
  for (size_t index = 0; index < all_.size(); ++index) {
    const Extent& extent = all_[index];
    if (!extent.holder || values[index] == extent.value) continue;
    Datum& leaf = leaves[extent.given];
    if (extent.dim < 0) {
      leaf = values[index];
    } else {
      new_sizes.try_emplace(extent.given, leaf.as<Tensor>().sizes()).first->second[extent.dim] =
          values[index];
    }
  }
  for (const auto& [given, sizes] : new_sizes) {
    const Tensor tensor = leaves[given].as<Tensor>();
    Dims starts(sizes.size());
    for (size_t dim = 0; keeps_last && dim < sizes.size(); ++dim)
      starts[dim] = tensor.sizes()[dim] - sizes[dim];
    leaves[given] = base.host.crop(tensor, starts, sizes, is_shared_[given]);
  }
  return leaves;
}

Candidate Extents::with(Dims values, bool keeps_last) const {
  if (!follow_names(values) || values == this->values()) return nullptr;
  Case copy = base.clone();
  set_givens(copy, leaves_for(values, keeps_last));

  std::map<const Node*, Node*> copies;
  const std::vector<Node*> nodes = copy.graph.body().all_nodes();
  for (const Node* node : base.graph.body().all_nodes()) copies.emplace(node, nodes[copies.size()]);
  for (size_t index = 0; index < all_.size(); ++index) {
    const Extent& extent = all_[index];
    if (extent.user && values[index] != extent.value)
      set_operand(copy.graph, copies.at(extent.user), extent, values[index]);
  }
  return verified(copy, base.host);
}

}  // namespace fuseline::minify
