#include "passes/primitive_editor.h"

#include "fuseline/passes/passes.h"
#include "fuseline/support/ranges.h"
#include "interp/evaluator.h"
#include "tensor/guards.h"

namespace fuseline {
namespace {

/// The window `view` on memory laid out as `before`, once that is laid out as `after`.
std::optional<Layout> relaid(const Layout& view, const Layout& before, const Layout& after) {
  if (before == after) return view;
  if (view.is_surely_empty()) return std::nullopt;
  const Shape variables = coordinate_variables(view.sizes);
  return linear_layout(before.translate(view.address(variables), after), variables, view.sizes);
}

}  // namespace

Node* sole_user(const Value* value) {
  const bool is_sole = value->uses().size() == 1 && value->uses()[0].user->outputs().size() == 1;
  return is_sole ? value->uses()[0].user : nullptr;
}

bool rewrite_gemms(
    Graph& graph, const std::function<std::optional<Sym>(PrimitiveEditor&, const Node&)>& rewrite) {
  PrimitiveEditor editor(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    if (!node->owner() || (!is_kind(*node, Primitive::Kind::kMatmul) &&
                           !is_kind(*node, Primitive::Kind::kConvolution)))
      continue;
    editor.move_to(node);
    const std::optional<Sym> result = rewrite(editor, *node);
    if (result) editor.replace(node->output(), *result);
    changed |= result.has_value();
  }
  if (changed) passes::dce(graph);
  return changed;
}

PrimitiveEditor::PrimitiveEditor(Graph& graph) : graph_(graph) {
  for (const Node* node : graph.nodes()) {
    if (is_write(*node)) written_.insert(root_of(node->inputs()[0]));
  }
}

bool PrimitiveEditor::is_exposed(const Value* value) const {
  return written_.contains(value) ||
         any_of(value->uses(), [&](const Use& use) { return use.user == graph_.body().tail(); });
}

bool PrimitiveEditor::is_weight(const Sym& x) {
  return x.storage().tensor.address() != nullptr && x.layout().is_constant();
}

Tensor PrimitiveEditor::elements_of(const Sym& weight) {
  return interp::Evaluator::tensor_of(weight);
}

Sym PrimitiveEditor::read(Value* value) {
  Value* root = value->node()->kind == kView ? value->node()->inputs()[0] : value;
  Storage storage{
      .tracer = this, .dtype = dtype_of(*root), .layout = layout_of(*root), .value = root};
  if (root->constant() && !written_.contains(root)) storage.tensor = root->constant()->as<Tensor>();
  if (root->node()->kind == Primitive{Primitive::Kind::kLiteral}.node_kind() &&
      !written_.contains(root))
    storage.literal = Primitive::of(*root->node()).literal;
  return Sym(std::move(storage)).view(layout_of(*value));
}

std::optional<Sym> PrimitiveEditor::view_like(const Value* value, const Sym& operand,
                                              const std::optional<Layout>& window) {
  const Layout whole = layout_of(*root_of(value));
  const Sym source = operand.expand(whole.sizes);
  const std::optional<Layout> layout =
      relaid(window.value_or(layout_of(*value)), whole, source.layout());
  return layout ? std::optional(source.view(*layout)) : std::nullopt;
}

Sym PrimitiveEditor::repeat(const Node& node, const Layout& layout) {
  return emit(Primitive::of(node), mapped(node.inputs(), [&](Value* input) { return read(input); }),
              dtype_of(*node.output()), layout);
}

Sym PrimitiveEditor::constant(const Tensor& tensor) {
  return Sym(
      {.tracer = this, .dtype = tensor.dtype(), .layout = Layout::of(tensor), .tensor = tensor});
}

Sym PrimitiveEditor::unfolded(const Sym& weight) {
  Storage storage = weight.storage();
  storage.value = insert(graph_.create_constant(std::exchange(storage.tensor, {})));
  return Sym(std::move(storage)).view(weight.layout());
}

Value* PrimitiveEditor::insert(Node* node) const {
  node->source = position_->source;
  return node->insert_before(position_)->output();
}

Value* PrimitiveEditor::value_of(const Sym& x) {
  const Storage& storage = x.storage();
  Value* base = storage.value ? storage.value : insert(graph_.create_constant(storage.tensor));
  return x.layout() == storage.layout ? base : insert(create_view(graph_, base, x.layout()));
}

void PrimitiveEditor::perform(const Primitive& primitive, const std::vector<Sym>& operands,
                              Storage& result) {
  const auto is_known = [](const Sym& x) {
    return is_weight(x) || (x.literal() && x.layout().is_constant());
  };
  if (any_of(operands, is_weight) && all_of(operands, is_known) && result.layout.is_constant()) {
    interp::Evaluator evaluator;
    const auto known = mapped(operands, [&](const Sym& x) {
      return (x.literal() ? evaluator.literal(*x.literal())
                          : evaluator.constant(x.storage().tensor))
          .view(x.layout());
    });
    result.tensor = evaluator.emit(primitive, known, result.dtype, result.layout).storage().tensor;
    return;
  }
  Node* node = graph_.create(primitive.node_kind(),
                             mapped(operands, [&](const Sym& x) { return value_of(x); }),
                             {Type::tensor(result.dtype, result.layout)});
  node->attributes = primitive.attributes();
  result.value = insert(node);
}

void PrimitiveEditor::redirect(Value* view, const Sym& now) {
  view->replace_all_uses_with(value_of(now));
  view->node()->erase();
}

void PrimitiveEditor::replace(Value* value, const Sym& now) {
  const Layout layout = layout_of(*value);
  Value* replacement = value_of(now);
  const Sym placed = read(replacement);
  Value* copy = nullptr;

  for (const Use& use : std::vector(value->uses())) {
    Node* user = use.user;
    std::optional<Layout> window;
    if (!written_.contains(value) && user != graph_.body().tail())
      window =
          user->kind == kView ? relaid(layout_of(*user->output()), layout, now.layout()) : layout;

    if (!window) {
      if (!copy)
        copy = value_of((is_weight(placed) ? unfolded(placed) : placed).copy(now.dtype(), layout));
      user->set_input(use.index, copy);
    } else if (user->kind == kView) {
      redirect(user->output(), placed.view(*window));
    } else {
      user->set_input(use.index, replacement);
    }
  }
  if (written_.erase(value) > 0) written_.insert(copy);
  value->node()->erase();
}

}  // namespace fuseline
