// An object of a scripted class is a dict of its fields, and a member of an enum is a tuple of its
// name and its value.

#include "passes/lower_script.h"

#include "fuseline/support/error.h"
#include "fuseline/support/ranges.h"
#include "ops/operator.h"
#include "passes/node_builder.h"

namespace fuseline::passes {
namespace {

/// Schemas, and the operator of the table that takes the same operands in their place.
constexpr std::pair<std::string_view, std::string_view> kRenamedOverloads[] = {
    {"prim::abs(Tensor x) -> Tensor", "aten::abs"},
    {"prim::NumToTensor.bool(bool a) -> Tensor", "prim::NumToTensor"},
    {"aten::cpu(Tensor(a) self) -> Tensor(a)", "aten::lift_fresh"},
    {"aten::copy_.int(Tensor(a!) self, int other) -> Tensor(a!) "
     "aten::copy_.float(Tensor(a!) self, float other) -> Tensor(a!)",
     "aten::fill_"},
    {"aten::copy_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)", "aten::copy_"},
    {"aten::split(Tensor(a) self, int[] split_sizes, int dim=0) -> Tensor(a)[]",
     "aten::split_with_sizes"},
    {"aten::index.Tensor_hacked_twin(Tensor self, Tensor[] indices) -> Tensor", "aten::index"},
    {"aten::index_put.hacked_twin(Tensor self, Tensor[] indices, Tensor values, "
     "bool accumulate=False) -> Tensor",
     "aten::index_put"},
    {"aten::index_put_.hacked_twin(Tensor(a!) self, Tensor[] indices, Tensor values, "
     "bool accumulate=False) -> Tensor(a!)",
     "aten::index_put_"},

    // These have some of the parameters of `aten::to.dtype_layout`.
    {"aten::to.prim_dtype(Tensor(a) self, int? dtype=None, bool non_blocking=False, "
     "bool copy=False) -> Tensor(a) "
     "aten::to.prim_other(Tensor(a) self, bool non_blocking=False, bool copy=False) -> Tensor(a) "
     "aten::as_tensor(Tensor(a) self, *, int? dtype=None, Device? device=None) -> Tensor(a)",
     "aten::to"},

    // These do nothing here.
    {"aten::warn(str message, int stacklevel=2) -> () aten::set_grad_enabled(bool val) -> ()", ""},
};

/// Before PyTorch 1.6, `x.long()` was `aten::_cast_Long`.
constexpr std::string_view kOldCast = "aten::_cast_";

const std::vector<std::pair<Schema, std::string_view>>& renamed_overloads() {
  static const auto all = [] {
    std::vector<std::pair<Schema, std::string_view>> parsed;
    for (const auto& [text, kind] : kRenamedOverloads) {
      for (Schema& schema : parse_schemas(text)) parsed.emplace_back(std::move(schema), kind);
    }
    for (const DTypeInfo& dtype : kDTypes) {
      const std::string text = fmt::format("{}{}(Tensor self, bool non_blocking=False) -> Tensor",
                                           kOldCast, dtype.ir_name);
      parsed.emplace_back(parse_schemas(text).at(0), "aten::to");
    }
    return parsed;
  }();
  return all;
}

class ScriptRewriter {
 public:
  ScriptRewriter(Graph& graph, Node& node) : node_(node), add_(graph, &node) {}

  void run() {
    const std::string& kind = node_.kind;
    if (kind == "prim::CreateObject") return become("prim::DictConstruct", {});
    if (kind == "prim::GetAttr") return become("aten::__getitem__", {input(0), attribute("name")});
    if (kind == "prim::SetAttr")
      return become("aten::_set_item", {input(0), attribute("name"), input(1)});
    if (kind == "prim::EnumName") return become("prim::TupleIndex", {input(0), Datum(0)});
    if (kind == "prim::EnumValue") return become("prim::TupleIndex", {input(0), Datum(1)});
    if (kind == "prim::Enter" || kind == "prim::Exit") return drop_known_context();
    if (kind == "prim::ConstantChunk") {
      const Node* chunks =
          add_.node("aten::chunk", {input(0), attribute("chunks"), attribute("dim")},
                    {Type::list(Type::tensor())});
      return become("prim::ListUnpack", {chunks->output()});
    }
    if (node_.find_attribute("overload")) rewrite_overload(attribute("overload").as<std::string>());
  }

 private:
  using Operands = std::vector<NodeBuilder::Operand>;

  Value* input(size_t index) const {
    require(index < node_.inputs().size(), "{} has too few operands", node_.kind);
    return node_.inputs()[index];
  }

  Datum attribute(std::string_view name) const { return node_.attribute(name); }

  void become(std::string_view kind, const Operands& operands) {
    const auto values = mapped(operands, [&](const auto& each) { return add_.value_of(each); });
    node_.kind = kind;
    node_.attributes.clear();
    node_.clear_inputs();
    for (Value* value : values) node_.add_input(value);
  }

  void drop() {
    for (Value* output : node_.outputs()) output->replace_all_uses_with(add_.value_of(Datum()));
    node_.erase();
  }

  /// Of the context managers, only `torch.no_grad` is known. The attribute names the class.
  void drop_known_context() {
    if (attribute("context").as<std::string>().ends_with("grad_mode.no_grad")) drop();
  }

  void rewrite_overload(const std::string& overload) {
    if (overload == "enum") {
      const auto name_of = [&](size_t index) {
        return add_.node("prim::TupleIndex", {input(index), Datum(0)}, {Type::Kind::kString})
            ->output();
      };
      return become(std::string(node_.kind), {name_of(0), name_of(1)});
    }
    for (const auto& [schema, kind] : renamed_overloads()) {
      if (schema.name != node_.kind || schema.overload != overload) continue;
      if (kind.empty()) return drop();
      const Operands given(node_.inputs().begin(), node_.inputs().end());
      return become(kind, kind == "aten::to" ? as_conversion(schema) : given);
    }
    try_table();
  }

  Operands as_conversion(const Schema& schema) const {
    if (schema.name.starts_with(kOldCast)) {
      const DType dtype =
          find_dtype(&DTypeInfo::ir_name, schema.name.substr(kOldCast.size())).value();
      return {input(0), Datum(info(dtype).aten_code)};
    }
    return mapped(find_schema("aten::to", "dtype_layout")->arguments,
                  [&](const Parameter& wanted) -> NodeBuilder::Operand {
                    const auto own =
                        std::ranges::find(schema.arguments, wanted.name, &Parameter::name);
                    if (own == schema.arguments.end()) return wanted.default_value.value();
                    return input(own - schema.arguments.begin());
                  });
  }

  /// The table has ATen's overloads for tensors, but its own for numbers and containers.
  void try_table() {
    const std::string schema =
        node_.find_attribute("schema") ? attribute("schema").as<std::string>() : "";
    const std::string_view parameters = std::string_view(schema).substr(schema.find('(') + 1);
    if (schema.empty() ||
        (parameters.find("Tensor") != std::string_view::npos && !parameters.starts_with("Dict")))
      return;
    std::vector<Attribute> attributes = std::exchange(node_.attributes, {});
    if (!find_operator(node_)) node_.attributes = std::move(attributes);
  }

  Node& node_;
  NodeBuilder add_;
};

}  // namespace

const std::vector<Schema>& script_overloads() {
  static const auto all =
      mapped(renamed_overloads(), [](const auto& entry) { return entry.first; });
  return all;
}

void lower_script(Graph& graph) {
  for (Node* node : graph.body().all_nodes()) ScriptRewriter(graph, *node).run();
  lower_module_attributes(graph);
}

}  // namespace fuseline::passes
