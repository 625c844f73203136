#include "capture/program_cache.h"

#include <cstring>

#include "capture/assumptions.h"
#include "fuseline/support/ranges.h"
#include "ir/arguments.h"
#include "ir/printer.h"
#include "packing/weight_store.h"

namespace fuseline {
namespace {

/// Takes a graph apart into the uses of its numbers and literals, and a text for all else.
class GraphKey {
 public:
  GraphKey(const Graph& graph, bool keeps_types) : numbers_(graph.value_count()) {
    for (const Value* input : graph.inputs())
      text += keeps_types ? input->type.str() : input->type.details().dtype_name + ",";
    add(graph.body());
  }

  std::string text;
  std::vector<Use> uses;

 private:
  void add(const Block& block) {
    for (const Value* input : block.inputs()) numbers_[input->id()] = count_++;
    for (Node* node : block.nodes()) {
      if (node->kind != kConstant) add(*node);
    }
    add(*block.tail());
  }

  void add(Node& node) {
    text += fmt::format("\n{} {} {}", node.kind, node.outputs().size(), node.source.mark);
    for (const Attribute& attribute : node.attributes)
      text += " " + attribute.name + "=" + attribute_text(attribute);
    // The message of an assumption may have a number in it.
    const size_t count = node.kind == kAssertion ? 1 : node.inputs().size();
    for (uint32_t index = 0; index < count; ++index) add_operand({&node, index});
    for (const Block* block : node.blocks()) add(*block);
    for (const Value* output : node.outputs()) numbers_[output->id()] = count_++;
  }

  void add_operand(const Use& use) {
    const Value& value = *use.user->inputs()[use.index];
    const Datum* constant = value.constant();
    if (!constant) {
      text += fmt::format(" %{}", numbers_[value.id()]);
    } else if (constant->is<Tensor>() && !value.name.empty()) {
      text += fmt::format(" {}@{}", value.type.str(), constant->as<Tensor>().address());
    } else if (constant->is<Tensor>()) {
      text += " " + value.type.details().dtype_name;
      uses.push_back(use);
    } else if (constant->is<int64_t>() || constant->is<double>()) {
      text += constant->is<double>() ? " f" : " i";
      uses.push_back(use);
    } else {
      text += " " + literal_text(*constant);
    }
  }

  std::vector<size_t> numbers_;  ///< By `Value::id()`, in the order of definition.
  size_t count_ = 0;
};

const Datum& constant_at(const Use& use) { return *use.user->inputs()[use.index]->constant(); }

bool is_same(const Datum& a, const Datum& b) {
  if (!a.is<Tensor>()) return a.identical(b);
  const auto& x = a.as<Tensor>();
  const auto& y = b.as<Tensor>();
  return x.sizes() == y.sizes() && x.strides() == y.strides() &&
         (x.span() == 0 || std::memcmp(x.data(), y.data(), x.span() * size_of(x.dtype())) == 0);
}

void erase_sizes(Value* value) {
  if (value->type.is(Type::Kind::kTensor) && !value->constant())
    value->type = Type::tensor({.dtype_name = value->type.details().dtype_name});
}

void make_input(Graph& graph, const Use& use) {
  Value* input = graph.add_input(use.user->inputs()[use.index]->type.erased());
  use.user->set_input(use.index, input);
  // It has varied, so it is dynamic from the first call.
  if (input->type.is(Type::Kind::kInt))
    graph.create(kSizeRange, {input})->insert_before(graph.nodes().front());
}

}  // namespace

ProgramCache::ProgramCache(Options options) : options_(std::move(options)) {
  options_.weights = std::make_shared<backend::WeightStore>();
}

ProgramCache::Found ProgramCache::find(Graph graph, bool keeps_types) {
  GraphKey outline(graph, keeps_types);
  Entry& entry = entries_[std::move(outline.text)];
  entry.used_at = ++clock_;
  const std::vector<Use>& uses = outline.uses;
  if (!entry.program) {
    entry.first = mapped(uses, constant_at);
    entry.is_input.assign(uses.size(), false);
  }

  Found found;
  std::vector<bool> is_input = entry.is_input;
  for (size_t index = 0; index < uses.size(); ++index) {
    const Datum& constant = constant_at(uses[index]);
    is_input[index] = is_input[index] || !is_same(constant, entry.first[index]);
    if (is_input[index]) found.constants.push_back(constant);
  }
  if (!entry.program || is_input != entry.is_input) {
    for (Value* input : keeps_types ? std::vector<Value*>() : graph.inputs()) erase_sizes(input);
    for (const Node* node : graph.body().all_nodes()) {
      std::ranges::for_each(node->outputs(), erase_sizes);
      for (const Block* block : node->blocks()) std::ranges::for_each(block->inputs(), erase_sizes);
    }
    for (size_t index = 0; index < uses.size(); ++index) {
      if (is_input[index]) make_input(graph, uses[index]);
    }
    auto program = std::make_shared<Program>(graph, options_);
    retire(entry);
    entry.program = std::move(program);
    entry.is_input = std::move(is_input);
  }
  found.program = entry.program;

  if (entries_.size() > kCapacity) {
    const auto oldest = std::ranges::min_element(
        entries_, std::less(), [](const auto& pair) { return pair.second.used_at; });
    retire(oldest->second);
    entries_.erase(oldest);
  }
  return found;
}

void ProgramCache::retire(const Entry& entry) {
  if (entry.program) retiring_.push_back(entry.program);
  std::erase_if(retiring_, [&](const std::shared_ptr<Program>& program) {
    if (program.use_count() > 1) return false;
    retired_.compilations += program->stats().compilations;
    retired_.compile_seconds += program->stats().compile_seconds;
    return true;
  });
}

void ProgramCache::clear() {
  for (const auto& [text, entry] : entries_) retire(entry);
  entries_.clear();
  retire({});
}

Stats ProgramCache::stats() const {
  Stats total = retired_;
  const auto add = [&](const std::shared_ptr<Program>& program) {
    const Stats stats = program ? program->stats() : Stats();
    total.compilations += stats.compilations;
    total.compile_seconds += stats.compile_seconds;
  };
  std::ranges::for_each(retiring_, add);
  for (const auto& [text, entry] : entries_) add(entry.program);
  return total;
}

}  // namespace fuseline
