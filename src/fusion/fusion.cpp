// Which values are stored, and which are computed where they are needed. See `fuser.h`.

#include <array>

#include "fuseline/support/ranges.h"
#include "fusion/fuser.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

/// Up to this cost, computing an element again is no dearer than storing and loading it.
constexpr int kCheapCost = 6;
constexpr int kUnboundedCost = 1 << 20;

/// LLVM's time grows faster than a kernel's size, and schedules recurse on its depth.
constexpr int kMaxOperations = 400;
constexpr int kMaxDepth = 200;

/// Each reshape of a transposed value doubles the divisions in an address.
constexpr int kMaxAddressAtoms = 48;
constexpr int kMaxCatUses = 3;

/// What is computed once before an inner loop of this length costs next to nothing.
constexpr int64_t kAmortizingExtent = 16;

bool is_leaf(const Primitive& primitive) {
  return primitive.kind == Primitive::Kind::kLiteral || primitive.kind == Primitive::Kind::kSize ||
         primitive.kind == Primitive::Kind::kIota;
}

bool is_within(const Shape& variables, const Shape& axes) {
  return all_of(variables, [&](const IntExpr& variable) { return contains(axes, variable); });
}

bool is_gemm(const Primitive& primitive) {
  return primitive.kind == Primitive::Kind::kMatmul ||
         primitive.kind == Primitive::Kind::kConvolution;
}

/// Whether `node` chooses between two numbers. Its condition takes fewer bytes to store than it
/// does.
bool spells_out_mask(const Node& node, const Primitive& primitive) {
  const auto is_number = [&](size_t operand) {
    return is_kind(*root_of(node.inputs()[operand])->node(), Primitive::Kind::kLiteral);
  };
  return primitive.kind == Primitive::Kind::kMap && primitive.op == ScalarOp::kWhere &&
         is_number(1) && is_number(2);
}

/// Whether `node` is a gather whose indices stay the same along its innermost dimension.
bool gathers_rows(const Node& node, const Primitive& primitive) {
  if (primitive.kind != Primitive::Kind::kGather) return false;
  const Dims order = layout_of(*node.output()).dense_order().value();
  return !order.empty() && all_of(std::span(node.inputs()).subspan(1), [&](const Value* index) {
    return layout_of(*index).strides[order.back()] == 0;
  });
}

const Value* first_version(const Value* value) {
  while (is_write(*value->node())) value = root_of(value->node()->inputs()[0]);
  return value;
}

double estimated_elements(const Node& node) {
  return static_cast<double>(estimate(layout_of(*node.output()).numel()));
}

}  // namespace

double estimated_points(const Shape& axes) {
  return static_cast<double>(estimate(count_points(axes)));
}

Fuser::Fuser(const Segment& segment, std::vector<Buffer>& buffers)
    : graph_(*segment.graph), facts_(graph_.value_count()), buffers_(buffers) {
  auto buffer = segment.buffers.begin();
  for (const Value* input : graph_.inputs()) facts(input).buffer = *buffer++;
  for (const Value* output : graph_.outputs()) {
    facts(first_version(output)).buffer = *buffer++;
    facts(first_version(output)).is_output = true;
  }
}

Fuser::Facts& Fuser::facts(const Value* value) { return facts_[root_of(value)->id()]; }

std::vector<Nest> Fuser::run() {
  std::vector<Node*> nodes = graph_.nodes();
  std::erase_if(nodes, [](const Node* node) { return node->kind == kView; });
  for (const Node* node : nodes) survey(*node);
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) decide(**node);
  for (const Value* input : graph_.inputs()) {
    for (const ElementUse& use : facts(input).uses) load(use, buffer_of(input));
  }

  std::vector<Nest> nests;
  for (auto draft = drafts_.rbegin(); draft != drafts_.rend(); ++draft)
    nests.push_back(finish(*draft));
  return nests;
}

void Fuser::survey(const Node& node) {
  Facts& own = facts(node.output());
  if (node.kind == kConstant) {
    own.buffer = static_cast<int>(buffers_.size());
    buffers_.push_back(Buffer::of(node.output()->constant()->as<Tensor>()));
    return;
  }

  const Primitive primitive = Primitive::of(node);
  if (primitive.kind == Primitive::Kind::kWrite) {
    own.buffer = buffer_of(node.inputs()[0]);
    buffers_[own.buffer].is_written = true;
    facts(node.inputs()[0]).is_overwritten = true;
    return;
  }
  own.follows_reduction = primitive.kind == Primitive::Kind::kReduce;
  own.follows_gemm = is_gemm(primitive);
  own.cost = is_leaf(primitive) ? 0 : info(primitive.op).cost;
  own.follows_row_gather = gathers_rows(node, primitive);
  using enum Primitive::Kind;
  if (own.follows_gemm ||
      contains(std::array{kReduce, kSegmentSum, kScan, kSort, kRotate, kFourier}, primitive.kind))
    own.cost = kUnboundedCost;
  for (const Value* input : node.inputs()) {
    const Facts& operand = facts(input);
    own.cost = std::min(own.cost + operand.cost, kUnboundedCost);
    if (primitive.kind != Primitive::Kind::kMap) continue;
    own.follows_reduction |= operand.follows_reduction;
    own.follows_gemm |= operand.follows_gemm;
    own.follows_row_gather |= operand.follows_row_gather;
  }
}

void Fuser::decide(const Node& node) {
  Facts& own = facts(node.output());
  if (node.kind == kConstant || is_write(node)) {
    for (const ElementUse& use : own.uses) load(use, own.buffer);
    if (is_write(node)) place_write(node, Primitive::of(node));
    return;
  }
  if (layout_of(*node.output()).is_surely_empty()) return;
  const Primitive primitive = Primitive::of(node);
  if (own.buffer < 0 && own.uses.empty()) {
    if (primitive.is_check) store(node, primitive);
    return;
  }

  if (primitive.kind == Primitive::Kind::kSort) return place_sort(node, primitive);
  if (primitive.kind == Primitive::Kind::kFourier) return place_fourier(node, primitive);
  if (own.buffer >= 0 || !is_worth_inlining(node, primitive)) return store(node, primitive);
  for (const ElementUse& use : own.uses) expand(node, primitive, use);
}

/// How often a value would be computed for `use`. Schedules compute what does not change within
/// a row, or within the innermost loop, before it.
double Fuser::count_runs(const Node& node, const ElementUse& use) {
  const Nest& nest = drafts_[use.nest].nest;
  const Shape variables = use.address.variables();
  if (!is_within(variables, nest.axes)) return use.runs;
  if (nest.row_axes) {
    return is_within(variables, *nest.row_axes) ? estimated_points(variables) : use.runs;
  }
  const bool is_hoisted = !nest.axes.empty() && !contains(variables, nest.axes.back()) &&
                          estimate(nest.axes.back().extent()) >= kAmortizingExtent;
  return is_hoisted || facts(node.output()).follows_reduction ? estimated_points(variables)
                                                              : use.runs;
}

/// A GEMM, a reduction or a cat shapes the loops of its nest, so uses that could each be met
/// alone may not go together.
bool Fuser::uses_agree(const Node& node, const Primitive& primitive) {
  const std::vector<ElementUse>& uses = facts(node.output()).uses;
  if (uses.size() == 1 || primitive.kind == Primitive::Kind::kMap ||
      primitive.kind == Primitive::Kind::kGather)
    return true;
  if (primitive.kind == Primitive::Kind::kCat) {
    return std::ssize(uses) <= kMaxCatUses &&
           layout_of(*node.output()).sizes[primitive.dims[0]].is_constant();
  }
  return as_reduction(node, primitive) && all_of(uses, [&](const ElementUse& use) {
           return use.address.variables() == uses[0].address.variables();
         });
}

/// Whether a map ends several passes over a row, as a softmax's last step does, in a nest that
/// cannot make those passes. Stored, it starts a nest that can; inlined, each pass would be a
/// kernel.
bool Fuser::repeats_reductions(const Node& node, const ElementUse& use) {
  const Layout layout = layout_of(*node.output());
  int dependent = 0;
  bool is_broadcast = false;
  for (const Value* operand : node.inputs()) {
    if (!facts(operand).follows_reduction) continue;
    ++dependent;
    const Layout source = layout_of(*operand);
    is_broadcast |=
        contains(source.strides, 0) && !rows_at(use.nest, layout.translate(use.address, source));
  }
  return dependent > 1 && is_broadcast;
}

/// Whether a costly map of gathered rows is wanted across those rows. Inlined, it would gather each
/// element by itself; stored, it is transposed as a whole.
bool Fuser::crosses_gathered_rows(const Node& node, const ElementUse& use) {
  const Facts& own = facts(node.output());
  const Nest& nest = drafts_[use.nest].nest;
  if (!own.follows_row_gather || own.cost <= kCheapCost || nest.axes.empty() || nest.gemm ||
      nest.row_axes)
    return false;
  const Layout layout = layout_of(*node.output());
  const Dims order = layout.dense_order().value();
  const IntExpr stride = use.address.stride_along(nest.axes.back()).value_or(1);
  return order.size() > 1 && stride != 0 && floor_mod(stride, layout.sizes[order.back()]) == 0;
}

bool Fuser::is_worth_inlining(const Node& node, const Primitive& primitive) {
  if (is_leaf(primitive)) return true;
  const Facts& own = facts(node.output());
  const double elements = estimated_elements(node);

  double runs = 0;
  bool is_covered = false;
  for (const ElementUse& use : own.uses) {
    if (!can_expand(node, primitive, use)) return false;
    if (primitive.kind == Primitive::Kind::kMap && crosses_gathered_rows(node, use)) return false;
    runs += count_runs(node, use);
    is_covered |= estimated_points(use.address.variables()) >= elements;
  }
  const auto is_clamped = [&](const ElementUse& use) {
    return can_clamp(node, primitive.dims[0], use);
  };
  if (primitive.kind == Primitive::Kind::kCat && all_of(own.uses, is_clamped)) return true;
  if (!uses_agree(node, primitive)) return false;

  // Eager reports a bad index or divisor even in an element that nothing uses.
  if (primitive.may_fail(node.inputs().size(), dtype_of(*node.output())) && !is_covered)
    return false;
  return runs <= elements || own.cost <= kCheapCost || spells_out_mask(node, primitive);
}

/// A nest that can store the value on the side: the first to need it, if that needs every element
/// once and in order, or once for each row. An output that the next nest does not need may still
/// share its loops.
std::optional<Fuser::ElementUse> Fuser::find_host(const Node& node, const Primitive& primitive) {
  const Facts& own = facts(node.output());
  if (drafts_.empty()) return std::nullopt;
  const Layout layout = layout_of(*node.output());
  int host = own.first_reader;
  for (const ElementUse& use : own.uses) host = std::max(host, use.nest);

  const int next = static_cast<int>(drafts_.size()) - 1;
  const Draft& neighbour = drafts_.back();
  if (host < next && primitive.kind == Primitive::Kind::kMap && !own.follows_gemm &&
      !own.follows_reduction && own.is_output && neighbour.layout == layout &&
      neighbour.operations < kMaxOperations / 2 && !neighbour.nest.gemm &&
      !neighbour.nest.row_axes && neighbour.pieces == 1) {
    const ElementUse shared = placeholder(next, dtype_of(*node.output()));
    if (can_expand(node, primitive, shared)) return shared;
  }

  std::vector<ElementUse> uses = own.uses;
  std::erase_if(uses, [&](const ElementUse& use) { return use.nest != host; });
  if (host == own.first_reader || uses.size() != 1) return std::nullopt;
  const ElementUse& use = uses[0];
  Draft& draft = drafts_[host];
  if (!can_expand(node, primitive, use)) return std::nullopt;
  if (use.address == draft.address() && draft.layout.numel() == layout.numel()) return use;
  if (!own.follows_reduction || draft.pieces > 1 || !can_be_per_row(use, layout.numel()))
    return std::nullopt;
  draft.nest.row_axes = rows_at(host, use.address);
  return use;
}

void Fuser::store(const Node& node, const Primitive& primitive) {
  if (primitive.kind == Primitive::Kind::kCat && std::ssize(node.inputs()) > kMaxPieces)
    return place_wide_cat(node, primitive.dims[0]);
  const int buffer = buffer_of(node.output());
  std::optional<ElementUse> writer = find_host(node, primitive);
  if (!writer)
    writer = placeholder(start_nest(layout_of(*node.output())), dtype_of(*node.output()));

  for (const ElementUse& use : facts(node.output()).uses) {
    if (use.nest != writer->nest) load(use, buffer);
  }
  drafts_[writer->nest].nest.stores.push_back({buffer, writer->address, writer->expr});
  expand(node, primitive, *writer);
}

bool Fuser::can_expand(const Node& node, const Primitive& primitive, const ElementUse& use) {
  const Draft& draft = drafts_[use.nest];
  if (draft.operations >= kMaxOperations || use.depth >= kMaxDepth) return false;
  int atoms = 0;
  use.address.for_each_atom([&](const AtomPtr&) { ++atoms; });
  if (atoms > kMaxAddressAtoms + 2 * std::ssize(draft.nest.axes) ||
      would_read_too_late(node, primitive, use))
    return false;
  if (primitive.kind == Primitive::Kind::kScan) return can_scan(node, primitive.dims[0], use);
  if (primitive.kind == Primitive::Kind::kSegmentSum)
    return !draft.nest.row_axes && is_met_in_order(node, use);
  if (primitive.kind == Primitive::Kind::kRotate) return rotated_axis(node, use).has_value();
  if (const std::optional<Reduction> reduction = as_reduction(node, primitive)) {
    return can_unroll(*reduction) || can_reduce_in_place(*reduction, use);
  }
  if (is_gemm(primitive)) return is_score(node, use) || gemm_layout(node, use);
  if (primitive.kind == Primitive::Kind::kMap) return !repeats_reductions(node, use);
  return primitive.kind != Primitive::Kind::kCat || can_split(node, primitive.dims[0], use) ||
         can_clamp(node, primitive.dims[0], use);
}

int Fuser::buffer_of(const Value* value) {
  Facts& own = facts(value);
  if (own.buffer < 0) {
    own.buffer = static_cast<int>(buffers_.size());
    buffers_.push_back(
        {Buffer::Kind::kTemporary, dtype_of(*value), layout_of(*root_of(value)).numel()});
  }
  return own.buffer;
}

int Fuser::start_nest(const Layout& layout) {
  Draft& draft = drafts_.emplace_back(Draft{.layout = layout, .coordinates = Shape(layout.rank())});
  const Dims order = layout.dense_order().value();
  for (const int64_t dim : order) {
    draft.coordinates[dim] =
        draft.nest.axes.emplace_back(IntExpr::variable("axis", layout.sizes[dim]));
  }
  return static_cast<int>(drafts_.size()) - 1;
}

Fuser::ElementUse Fuser::placeholder(int nest, DType dtype) {
  Draft& draft = drafts_[nest];
  return {nest, draft.nest.add({.dtype = dtype}), draft.address(),
          estimated_points(draft.nest.axes), 0};
}

void Fuser::load(const ElementUse& use, int buffer) {
  drafts_[use.nest].nest.exprs[use.expr] = {.kind = Expr::Kind::kLoad,
                                            .dtype = buffers_[buffer].dtype,
                                            .index = use.address,
                                            .buffer = buffer};
}

Nest Fuser::finish(Draft& draft) {
  Nest& nest = draft.nest;
  std::vector<std::pair<IntExpr, IntExpr>> replacements = draft.gemm_axes;
  for (const Interval& interval : draft.intervals) {
    replacements.emplace_back(interval.variable, interval.axis - interval.start);
  }
  for (IntExpr* index : nest.indices()) *index = recombined(substitute(*index, replacements));

  if (nest.gemm) {
    nest.axes = draft.new_axes;
  } else {
    simplify_axes(nest);
  }
  return std::move(nest);
}

FusedProgram fuse(const Outline& outline) {
  FusedProgram program{Sequence(outline)};
  for (const Action& action : std::exchange(program.actions, {})) {
    if (action.kind != Action::Kind::kRun) {
      program.actions.push_back(action);
      continue;
    }
    for (Nest& nest : Fuser(outline.segments[action.number], program.buffers).run()) {
      program.actions.push_back({Action::Kind::kRun, static_cast<int>(program.nests.size())});
      program.nests.push_back(std::move(nest));
    }
  }
  return program;
}

}  // namespace fuseline::backend
