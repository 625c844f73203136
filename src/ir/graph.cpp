#include "fuseline/ir/graph.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"

namespace fuseline {
namespace {

void collect_nodes(const Block& block, std::vector<Node*>& nodes) {
  for (Node* node : block.nodes()) {
    nodes.push_back(node);
    for (const Block* inner : node->blocks()) collect_nodes(*inner, nodes);
  }
}

/// Copies nodes into `graph`. `place` gives the place that holds a value's copy.
template <class Place, class Missing>
struct Copier {
  void copy_outputs(const Node& original, Node* copy) {
    for (const Value* value : original.outputs())
      place(value) = graph.add_result(copy, value->type, value->name);
  }

  void copy_inputs(const Node& original, Node* copy) {
    for (const Value* value : original.inputs()) {
      if (!place(value)) place(value) = missing(value, original);
      copy->add_input(place(value));
    }
  }

  Node* copy_node(const Node& node, const Block& to) {
    Node* copy = to.append(graph.create(node.kind));
    copy->attributes = node.attributes;
    copy->source = node.source;
    copy_inputs(node, copy);
    for (const Block* inner : node.blocks()) copy_block(*inner, *graph.add_block(copy));
    copy_outputs(node, copy);
    return copy;
  }

  void copy_block(const Block& from, const Block& to) {
    copy_outputs(*from.head(), to.head());
    for (const Node* node : from.nodes()) copy_node(*node, to);
    copy_inputs(*from.tail(), to.tail());
  }

  Graph& graph;
  Place place;
  Missing missing;
};

template <class Place, class Missing>
Copier(Graph&, Place, Missing) -> Copier<Place, Missing>;

}  // namespace

void Value::replace_all_uses_with(Value* other) {
  while (other != this && !uses_.empty()) uses_.back().user->set_input(uses_.back().index, other);
}

const Datum* Value::constant() const {
  static const Datum none;
  if (node_->kind != kConstant) return nullptr;
  if (node_->attributes.empty()) return &none;
  const Attribute* value = node_->find_attribute("value");
  return value ? std::get_if<Datum>(&value->value) : nullptr;
}

void Node::add_input(Value* value) {
  // Three inputs fit the smallest block that malloc gives, and spare most nodes from growing.
  if (inputs_.empty()) {
    inputs_.reserve(3);
    use_positions_.reserve(3);
  }
  use_positions_.push_back(value->uses_.size());
  value->uses_.push_back({this, static_cast<uint32_t>(inputs_.size())});
  inputs_.push_back(value);
}

void Node::release_input(size_t index) {
  std::vector<Use>& uses = inputs_[index]->uses_;
  const Use moved = uses.back();
  moved.user->use_positions_[moved.index] = use_positions_[index];
  uses[use_positions_[index]] = moved;
  uses.pop_back();
}

void Node::set_input(size_t index, Value* value) {
  require(index < inputs_.size(), "{} has no input number {}", kind, index);
  release_input(index);
  inputs_[index] = value;
  use_positions_[index] = value->uses_.size();
  value->uses_.push_back({this, static_cast<uint32_t>(index)});
}

void Node::clear_inputs() {
  for (size_t index = 0; index < inputs_.size(); ++index) release_input(index);
  inputs_.clear();
  use_positions_.clear();
}

const Attribute* Node::find_attribute(std::string_view name) const {
  for (const Attribute& attribute : attributes) {
    if (attribute.name == name) return &attribute;
  }
  return nullptr;
}

const Datum& Node::attribute(std::string_view name) const {
  const Attribute* found = find_attribute(name);
  const Datum* value = found ? std::get_if<Datum>(&found->value) : nullptr;
  if (!value) fail("{} needs the attribute '{}'", kind, name);
  return *value;
}

Node* Node::insert_before(Node* position) {
  require(!owner_, "{} is already in a block", kind);
  require(position->previous_ != nullptr, "nothing can be inserted before this {}", position->kind);
  owner_ = position->owner_;
  previous_ = position->previous_;
  next_ = position;
  previous_->next_ = this;
  position->previous_ = this;
  return this;
}

void Node::move_before(Node* position) {
  require(previous_ && next_, "this {} is not in a block", kind);
  previous_->next_ = next_;
  next_->previous_ = previous_;
  owner_ = nullptr;
  insert_before(position);
}

void Node::detach() {
  for (const Block* block : blocks_) {
    for (Node* node : block->nodes()) node->detach();
    block->head()->detach();
    block->tail()->detach();
  }
  blocks_.clear();
  clear_inputs();
  attributes.clear();
  owner_ = nullptr;
  previous_ = next_ = nullptr;
}

void Node::erase() {
  require(previous_ && next_, "this {} is not in a block", kind);
  for (const Value* value : outputs_) {
    require(value->uses().empty(), "cannot erase {}: its result is still used", kind);
  }
  previous_->next_ = next_;
  next_->previous_ = previous_;
  detach();
}

std::vector<Node*> Block::nodes() const {
  std::vector<Node*> nodes;
  for (Node* node = head_->next_; node && node != tail_; node = node->next_) nodes.push_back(node);
  return nodes;
}

std::vector<Node*> Block::all_nodes() const {
  std::vector<Node*> nodes;
  collect_nodes(*this, nodes);
  return nodes;
}

Graph::Graph() : body_(create_block(nullptr)) {}

Graph Graph::clone() const {
  Graph copy;
  std::vector<Value*> copies(value_count());
  Copier{copy, [&](const Value* value) -> Value*& { return copies[value->id()]; },
         [](const Value*, const Node& user) -> Value* {
           fail("{} uses a value before its definition", user.kind);
         }}
      .copy_block(body(), copy.body());
  return copy;
}

Node* Graph::append_copy(const Node& node, const Block& block, Copies& copies,
                         const std::function<Value*(const Value*)>& missing) {
  return Copier{*this, [&](const Value* value) -> Value*& { return copies[value]; },
                [&](const Value* value, const Node&) { return missing(value); }}
      .copy_node(node, block);
}

Value* Graph::add_input(Type type, std::string name) {
  return add_result(body_->head(), std::move(type), std::move(name));
}

Node* Graph::create(std::string_view kind, const std::vector<Value*>& inputs,
                    const std::vector<Type>& output_types) {
  Node* node = &nodes_.emplace_back();
  node->kind = kind;
  for (Value* input : inputs) node->add_input(input);
  for (const Type& type : output_types) add_result(node, type);
  return node;
}

Node* Graph::create_constant(Datum value) {
  Node* node = create(kConstant, {}, {Type::of(value)});
  if (!value.is<None>()) node->attributes.push_back({"value", std::move(value)});
  return node;
}

Value* Graph::add_result(Node* node, Type type, std::string name) {
  Value* value = &values_.emplace_back();
  value->type = std::move(type);
  value->name = std::move(name);
  value->node_ = node;
  value->id_ = values_.size() - 1;
  node->outputs_.push_back(value);
  return value;
}

Block* Graph::add_block(Node* node) { return node->blocks_.emplace_back(create_block(node)); }

Block* Graph::create_block(Node* owner) {
  Block* block = &blocks_.emplace_back();
  block->owner_ = owner;
  block->head_ = create("prim::Param");
  block->tail_ = create("prim::Return");
  block->head_->owner_ = block->tail_->owner_ = block;
  block->head_->next_ = block->tail_;
  block->tail_->previous_ = block->head_;
  return block;
}

std::string whereabouts(const Source& source) {
  std::vector<std::string> places;
  if (source.line > 0) places.push_back(fmt::format("line {} of the graph", source.line));
  if (!source.mark.empty()) places.push_back(source.mark);
  return places.empty() ? "" : "\n  at " + join(places, std::identity());
}

bool Attribute::identical(const Attribute& other) const {
  if (name != other.name || value.index() != other.value.index()) return false;
  if (const auto* size = std::get_if<IntExpr>(&value))
    return *size == std::get<IntExpr>(other.value);
  // Two texts such as `<Tensor>` may stand for different values.
  const auto* datum = std::get_if<Datum>(&value);
  return datum && datum->identical(std::get<Datum>(other.value));
}

}  // namespace fuseline
