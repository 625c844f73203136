// Checks a graph's structure. Whether an operator accepts its arguments is for `ops/` to say.

#include "fuseline/ir/graph.h"
#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ir/scanner.h"

namespace fuseline {
namespace {

using Kind = Type::Kind;

void check_types(std::string_view what, const std::vector<Value*>& given, size_t skipped,
                 const std::vector<Value*>& wanted) {
  require(given.size() == wanted.size() + skipped, "expected {} {}, but found {}",
          wanted.size() + skipped, what, given.size());
  for (size_t index = 0; index < wanted.size(); ++index) {
    const Type& type = given[index + skipped]->type;
    if (!wanted[index]->type.admits(type) && !type.admits(wanted[index]->type)) {
      fail("one of its {} is {} where the result is {}", what, type.str(),
           wanted[index]->type.str());
    }
  }
}

void check_kind(std::string_view what, const Value* value, Kind kind) {
  if (!Type(kind).admits(value->type)) {
    fail("{} must be {}, not {}", what, Type(kind).str(), value->type.str());
  }
}

void check_if(const Node& node) {
  require(node.inputs().size() == 1 && node.blocks().size() == 2, "needs one input and two blocks");
  check_kind("the condition", node.inputs()[0], Kind::kBool);
  for (const Block* block : node.blocks()) {
    require(block->inputs().empty(), "a branch takes no inputs");
    check_types("branch outputs", block->outputs(), 0, node.outputs());
  }
}

void check_loop(const Node& node) {
  require(node.blocks().size() == 1, "needs one block");
  const Block& body = *node.blocks()[0];
  check_types("inputs", node.inputs(), 2, node.outputs());
  check_types("block inputs", body.inputs(), 1, node.outputs());
  check_types("block outputs", body.outputs(), 1, node.outputs());
  check_kind("the trip count", node.inputs()[0], Kind::kInt);
  check_kind("the counter", body.inputs()[0], Kind::kInt);
  check_kind("the condition", node.inputs()[1], Kind::kBool);
  check_kind("the condition", body.outputs()[0], Kind::kBool);
}

void check_constant(const Node& node) {
  require(node.inputs().empty() && node.outputs().size() == 1, "needs no inputs and one output");
  const Datum* value = node.output()->constant();
  if (value && !node.output()->type.admits(Type::of(*value))) {
    fail("a value of type {} is declared as {}", Type::of(*value).str(), node.output()->type.str());
  }
}

void check_construct(const Node& node, Kind kind) {
  require(node.outputs().size() == 1, "needs one output");
  const Type& type = node.output()->type;
  if (type.is(Kind::kUntyped) || type.is(Kind::kOther)) return;
  require(type.is(kind) && (kind == Kind::kList || type.elements().size() == node.inputs().size()),
          "cannot make {} of {} items", type.str(), node.inputs().size());
  for (size_t index = 0; index < node.inputs().size(); ++index) {
    const Type& item = node.inputs()[index]->type;
    if (!type.elements()[kind == Kind::kList ? 0 : index].admits(item)) {
      fail("{} cannot hold {}", type.str(), item.str());
    }
  }
}

bool is_qualified_name(std::string_view kind) {
  const size_t colons = kind.find("::");
  return colons != std::string_view::npos && colons > 0 && colons + 2 < kind.size() &&
         all_of(kind.substr(0, colons), is_name_character) &&
         all_of(kind.substr(colons + 2), [](char c) { return is_name_character(c) || c & 0x80; });
}

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : visible_(graph.value_count()) {}

  void check_block(const Block& block, int depth) {
    require(depth <= kMaxNesting, "blocks are nested more than {} deep", kMaxNesting);
    const std::vector<Node*> nodes = block.nodes();
    set_visible(*block.head(), true);
    for (const Node* node : nodes) {
      check_node(*node);
      for (const Block* inner : node->blocks()) check_block(*inner, depth + 1);
      set_visible(*node, true);
    }
    check_node(*block.tail());

    set_visible(*block.head(), false);
    if (!block.owner()) return;
    for (const Node* node : nodes) set_visible(*node, false);
  }

 private:
  void set_visible(const Node& node, bool visible) {
    for (const Value* value : node.outputs()) visible_[value->id()] = visible ? value : nullptr;
  }

  void check_node(const Node& node) const {
    try {
      require(is_qualified_name(node.kind), "an operator is named as in aten::add");
      for (size_t index = 0; index < node.inputs().size(); ++index) {
        const Value* value = node.inputs()[index];
        require(value->id() < visible_.size() && visible_[value->id()] == value,
                "input number {} is not defined before its use", index);
      }
      if (node.kind == kIf) check_if(node);
      if (node.kind == kLoop) check_loop(node);
      if (node.kind == kConstant) check_constant(node);
      if (node.kind == kListConstruct) check_construct(node, Kind::kList);
      if (node.kind == "prim::TupleConstruct") check_construct(node, Kind::kTuple);
    } catch (Error& error) {
      error.add_context(node.kind + ": ", whereabouts(node.source));
      throw;
    }
  }

  std::vector<const Value*> visible_;
};

}  // namespace

void Graph::lint() const { Verifier(*this).check_block(body(), 0); }

}  // namespace fuseline
