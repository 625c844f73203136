#include "fuseline/support/ranges.h"
#include "passes/primitive_editor.h"
#include "passes/primitive_passes.h"

namespace fuseline::passes {
namespace {

/// The indices `start`, `start + step` and so on of one dimension.
struct Slice {
  IntExpr start;
  IntExpr step;
  IntExpr count;

  bool operator==(const Slice&) const = default;
};

/// A view of a node's result, with the place in that result of each of its elements.
struct Reader {
  Value* view;
  Shape variables;    ///< One for each dimension of the view.
  Shape coordinates;  ///< One for each dimension of the result, in terms of `variables`.
};

/// The views that read `result`, if nothing else does, and none of them is as large.
std::vector<Reader> partial_readers(const PrimitiveEditor& editor, const Value* result) {
  const Layout whole = layout_of(*result);
  std::vector<Reader> readers;
  for (const Use& use : result->uses()) {
    if (use.user->kind != kView) return {};
    Value* view = use.user->output();
    if (view->uses().empty()) continue;
    const Layout window = layout_of(*view);
    if (editor.is_exposed(view) || window.is_surely_empty() || window.numel() == whole.numel())
      return {};
    const Shape variables = coordinate_variables(window.sizes);
    readers.push_back({view, variables, whole.coordinates(window.address(variables))});
  }
  return readers;
}

/// The values that `coordinate` takes, if they are evenly spaced and at most about half of `size`.
std::optional<Slice> slice_of(const IntExpr& coordinate, const IntExpr& size) {
  const std::vector<IntExpr> variables = coordinate.variables();
  if (size == 1 || variables.size() > 1) return std::nullopt;
  if (variables.empty()) return Slice{coordinate, 1, 1};

  const IntExpr& variable = variables[0];
  const std::optional<IntExpr> step = coordinate.stride_along(variable);
  if (!step || !step->variables().empty() || step->range().low < 1) return std::nullopt;
  if (*step == 1 && !provably_at_most(variable.extent() * 2, size)) return std::nullopt;
  return Slice{coordinate.substitute(variable, 0), *step, variable.extent()};
}

/// How many of the leading dimensions of `node`'s result can be sliced. A matmul keeps its columns,
/// since its weights are packed whole. A node that checks its data must see all of it.
int64_t sliceable_dims(const Node& node) {
  using Kind = Primitive::Kind;
  const Primitive primitive = Primitive::of(node);
  const int64_t rank = layout_of(*node.output()).rank();
  if (primitive.may_fail(node.inputs().size(), dtype_of(*node.output()))) return 0;
  if (primitive.kind == Kind::kMatmul && node.inputs().size() == 2) return rank - 1;
  return primitive.kind == Kind::kMap || primitive.kind == Kind::kReduce ? rank : 0;
}

Layout sliced(Layout layout, int64_t dim, const Slice& slice) {
  layout.offset += slice.start * layout.strides[dim];
  layout.strides[dim] *= slice.step;
  layout.sizes[dim] = slice.count;
  return layout;
}

/// Replaces `node` with one that computes only what its readers need.
bool shrink(PrimitiveEditor& editor, Node& node) {
  if (editor.is_exposed(node.output())) return false;
  std::vector<Reader> readers = partial_readers(editor, node.output());
  if (readers.empty()) return false;

  const Layout whole = layout_of(*node.output());
  const bool is_matmul = is_kind(node, Primitive::Kind::kMatmul);
  std::vector<Sym> operands =
      mapped(node.inputs(), [&](Value* input) { return editor.read(input); });
  Shape sizes = whole.sizes;
  for (int64_t dim = 0; dim < sliceable_dims(node); ++dim) {
    const auto slice_read_by = [&](const Reader& reader) {
      return slice_of(reader.coordinates[dim], whole.sizes[dim]);
    };
    const std::optional<Slice> slice = slice_read_by(readers[0]);
    const auto reads_it = [&](const Reader& reader) { return slice_read_by(reader) == slice; };
    if (!slice || !all_of(readers, reads_it)) continue;

    sizes[dim] = slice->count;
    for (Reader& reader : readers) {
      const std::vector<IntExpr> variables = reader.coordinates[dim].variables();
      reader.coordinates[dim] = variables.empty() ? IntExpr(0) : variables[0];
    }
    // The right matrix of a matmul does not have the rows of the result.
    const size_t count = is_matmul && dim == whole.rank() - 2 ? 1 : operands.size();
    for (Sym& operand : std::span(operands).first(count)) {
      if (operand.rank() > 0) operand = operand.view(sliced(operand.layout(), dim, *slice));
    }
  }
  if (sizes == whole.sizes) return false;

  const Layout part = Layout::dense(sizes, whole.dense_order().value());
  std::vector<Layout> windows;
  for (const Reader& reader : readers) {
    const std::optional<Layout> window = linear_layout(
        part.address(reader.coordinates), reader.variables, layout_of(*reader.view).sizes);
    if (!window) return false;
    windows.push_back(*window);
  }

  editor.move_to(&node);
  const Sym result = editor.emit(Primitive::of(node), operands, dtype_of(*node.output()), part);
  for (size_t index = 0; index < readers.size(); ++index)
    editor.redirect(readers[index].view, result.view(windows[index]));
  for (const Use& use : std::vector(node.output()->uses())) use.user->erase();
  node.erase();
  return true;
}

}  // namespace

bool skip_unused_rows(Graph& graph) {
  PrimitiveEditor editor(graph);
  const std::vector<std::string> primitives = Primitive::node_kinds();
  bool changed = false;
  std::vector<Node*> nodes = graph.nodes();
  std::ranges::reverse(nodes);
  for (Node* node : nodes) {
    if (node->owner() && contains(primitives, node->kind)) changed |= shrink(editor, *node);
  }
  if (changed) dce(graph);
  return changed;
}

}  // namespace fuseline::passes
