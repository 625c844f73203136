// Edits that make sizes smaller. They know no operator's rules: one size changes, the case runs,
// and where it breaks, the sizes that feed that node are changed to match until it gets further.

#include <numeric>
#include <set>

#include "fuseline/support/ranges.h"
#include "minify/edits.h"
#include "minify/extents.h"

namespace fuseline::minify {
namespace {

/// The extents nearest to a broken node that a repair may change.
constexpr size_t kMostRepaired = 24;

/// The change that others have to follow.
struct SizeChange {
  int64_t from;
  int64_t to;
  bool keeps_last = false;
};

/// What an extent could become if it is equal to the one that changed, a multiple, a sum with it,
/// or an index into it.
Dims followers(const Extent& extent, const SizeChange& step) {
  const int64_t value = extent.value;
  Dims found;
  if (value * step.to % step.from == 0) found.push_back(value * step.to / step.from);
  if (value > step.from) found.push_back(value - step.from + step.to);
  if (value < step.from && value > step.to) found.push_back(step.to);
  if (extent.dim < 0 && value < step.from && value >= step.to) found.push_back(step.to - 1);
  return found;
}

/// Other values that may get a run past the node that `near` feed. Each extent changes only once.
std::vector<Dims> repairs(const std::vector<Extent>& extents, const Dims& values,
                          std::vector<size_t> near, const SizeChange& step) {
  std::erase_if(near, [&](size_t index) { return values[index] != extents[index].value; });
  near.resize(std::min(near.size(), kMostRepaired));
  std::vector<Dims> options;
  const auto offer = [&](const Dims& option) {
    if (option != values && !contains(options, option)) options.push_back(option);
  };

  for (const size_t index : near) {
    for (const int64_t value : followers(extents[index], step)) {
      Dims option = values;
      option[index] = value;
      offer(option);
    }
  }
  for (const size_t leader : near) {
    // Those at the same place in their tensors, as where they are broadcast.
    Dims aligned = values;
    // The ratio is taken out of one list's items from here on, as in a view that splits a size.
    Dims divided = values;
    int64_t ratio = step.from % step.to == 0 && extents[leader].list() ? step.from / step.to : 1;
    for (const size_t index : near) {
      const Extent& extent = extents[index];
      if (extent.value == step.from && extent.dims_after == extents[leader].dims_after)
        aligned[index] = step.to;
      if (extent.list() != extents[leader].list() || index < leader) continue;
      const int64_t common = std::gcd(extent.value, ratio);
      if (common > 1) divided[index] /= common;
      ratio /= common;
    }
    offer(aligned);
    offer(divided);
  }
  // Ever more of the equal ones, as for a norm's sizes, weight and bias.
  Dims equal = values;
  for (const size_t index : near) {
    if (values[index] == step.from) equal[index] = step.to;
    offer(equal);
  }
  return options;
}

/// The nodes that changing extents leaves in their places.
std::vector<Node*> lasting_nodes(const Graph& graph) {
  std::vector<Node*> nodes = graph.body().all_nodes();
  std::erase_if(nodes, [](const Node* node) { return node->kind == kConstant; });
  return nodes;
}

constexpr ptrdiff_t kMalformed = -1;
constexpr ptrdiff_t kRuns = PTRDIFF_MAX;

/// The place among its lasting nodes where `candidate` breaks.
ptrdiff_t reach(const Candidate& candidate, const Subject& base) {
  if (!candidate) return kMalformed;
  if (candidate->runs_like(base)) return kRuns;
  const std::vector<Node*> nodes = lasting_nodes(candidate->graph);
  const auto found = std::ranges::find(nodes, candidate->trace().failed);
  return found == nodes.end() ? kMalformed : found - nodes.begin();
}

Candidate shrink(const Extents& extents, Dims values, const std::optional<SizeChange>& step) {
  const Subject& base = extents.base;
  const bool keeps_last = step && step->keeps_last;
  Candidate candidate = extents.with(values, keeps_last);
  for (ptrdiff_t reached = reach(candidate, base); reached != kRuns;) {
    if (reached == kMalformed || !step) return nullptr;
    const std::vector<size_t> near = extents.feeding(*lasting_nodes(base.graph)[reached]);
    const ptrdiff_t before = reached;
    for (const Dims& option : repairs(extents.all(), values, near, *step)) {
      candidate = extents.with(option, keeps_last);
      reached = reach(candidate, base);
      if (reached <= before) continue;
      values = option;
      break;
    }
    if (reached <= before) return nullptr;
  }
  candidate->retype();
  return candidate;
}

/// Smaller values to try, the smallest first: powers of two, and ever less taken off. The last
/// elements are kept in halving and in taking off one, so that any single element can be reached.
std::vector<SizeChange> steps_from(int64_t from) {
  std::set<int64_t> targets;
  for (int64_t power = 1; power < from; power *= 2)
    targets.insert({power, from - from / 2 / power});
  std::vector<SizeChange> steps;
  for (const int64_t to : targets) {
    if (to == from) continue;
    steps.push_back({from, to});
    if (to == from - from / 2 || to == from - 1) steps.push_back({from, to, true});
  }
  return steps;
}

/// Takes the first step that fails on the extents that `picks` accepts, which are all `from`.
bool try_steps(Search& search, const Extents& extents, int64_t from,
               const std::function<bool(size_t)>& picks) {
  const std::vector<SizeChange> steps = steps_from(from);
  const auto take = [&](size_t trial) {
    Dims values = extents.values();
    for (size_t index = 0; index < values.size(); ++index) {
      if (picks(index)) values[index] = steps[trial].to;
    }
    return shrink(extents, values, steps[trial]);
  };
  return search.try_each(steps.size(), take).has_value();
}

void cap_all(Search& search) {
  const Candidate base = search.best();
  const Extents extents(*base);
  search.try_each(2, [&](size_t trial) {
    const int64_t cap = static_cast<int64_t>(trial) + 1;
    const auto capped = [&](const Extent& extent) { return std::min(extent.value, cap); };
    return shrink(extents, mapped(extents.all(), capped), std::nullopt);
  });
}

/// Equal extents are likely to be one quantity, so they go together, the largest first.
void shrink_equals(Search& search) {
  for (int64_t limit = INT64_MAX; limit > 1;) {
    const Candidate base = search.best();
    const Extents extents(*base);
    const Dims values = extents.values();
    int64_t from = 0;
    for (const int64_t value : values) from = value <= limit ? std::max(from, value) : from;
    try_steps(search, extents, from, [&](size_t index) { return values[index] == from; });
    limit = from - 1;
  }
}

void shrink_each(Search& search) {
  for (size_t only = 0;;) {
    const Candidate base = search.best();
    const Extents extents(*base);
    if (only >= extents.all().size()) return;
    const int64_t from = extents.all()[only].value;
    if (!try_steps(search, extents, from, [&](size_t index) { return index == only; })) ++only;
  }
}

/// `base`, where the dynamic sizes that `picks` accepts have their present values.
Candidate closed(const Subject& base, const std::function<bool(size_t input, size_t dim)>& picks) {
  const Case copy = base.clone();
  for (size_t input = 0; input < copy.inputs.size(); ++input) {
    Type& type = copy.graph.inputs()[input]->type;
    TensorType details = type.details();
    if (!details.sizes) continue;
    for (size_t dim = 0; dim < details.sizes->size(); ++dim) {
      if (picks(input, dim)) (*details.sizes)[dim] = copy.inputs[input].as<Tensor>().sizes()[dim];
    }
    type = Type::tensor(details);
  }
  return verified(copy, base.host);
}

}  // namespace

void shrink_sizes(Search& search) {
  cap_all(search);
  shrink_equals(search);
  shrink_each(search);
}

void fix_dynamic_sizes(Search& search) {
  search.exhaust([](const Subject& base) {
    // The search skips those that change nothing, as cases that it has seen.
    Search::Moves moves{[&base] { return closed(base, [](size_t, size_t) { return true; }); }};
    for (size_t input = 0; input < base.inputs.size(); ++input) {
      const auto& sizes = base.graph.inputs()[input]->type.details().sizes;
      for (size_t dim = 0; sizes && dim < sizes->size(); ++dim) {
        moves.emplace_back([&base, place = std::pair(input, dim)] {
          return closed(base, [&](size_t a, size_t b) { return std::pair(a, b) == place; });
        });
      }
    }
    return moves;
  });
}

}  // namespace fuseline::minify
