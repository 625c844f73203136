// Branches and loops.

#include "formats/onnx/size_tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

Term truth_of(const Term& x) {
  return aten("Bool", x.kind == Term::Kind::kSizes ? integer_in(x) : x);
}

Term branch(Operation& op) {
  const Message when_true = op.graph("then_branch");
  const Message when_false = op.graph("else_branch");
  return NodeEmitter::current().branch(
      truth_of(op.input(0)), [&] { return op.import_graph(when_true, {}); },
      [&] { return op.import_graph(when_false, {}); });
}

/// What a loop has taken for granted of a carried tensor must hold for the next iteration too.
void require_same_kind(const Term& before, const Term& after) {
  require(before.is_tensor() == after.is_tensor() && !after.is_none(),
          "a carried value changes its type");
  require(!before.facts.dtype || !after.facts.dtype || before.dtype() == after.dtype(),
          "a carried value changes its dtype");
  if (!before.is_tensor() || !before.facts.sizes) return;
  if (after.facts.sizes) {
    require<Unsupported>(after.rank() == before.rank(),
                         "a carried value changes its number of dimensions");
  } else {
    check(aten("eq", aten("dim", after), before.rank()),
          "a carried value changes its number of dimensions");
  }
}

/// The outputs of a body that are kept from each iteration.
class Collected {
 public:
  Collected(const Message& body, size_t others) {
    const size_t outputs = body.messages(graph_field::kOutputs).size();
    require(outputs >= others, "its body has too few outputs");
    for (size_t index = others; index < outputs; ++index) lists_.push_back(sequence_of({}));
  }

  /// Takes the last of `outputs`, and returns the others.
  Terms take(Terms outputs) {
    const size_t others = outputs.size() - lists_.size();
    for (size_t index = 0; index < lists_.size(); ++index) {
      with_effect("append", lists_[index], outputs[others + index]);
      lists_[index].facts = outputs[others + index].facts;
    }
    outputs.resize(others);
    return outputs;
  }

  const Terms& lists() const { return lists_; }

  /// Without any iteration, the sizes that only one would have shown are 0.
  static Term stack(const Term& list, const Term& may_be_empty) {
    const auto of_all = [&] { return aten("stack", list, 0).knowing({list.facts.dtype}); };
    if (!list.facts.sizes || may_be_empty.is(0)) return of_all();
    const Dims known =
        mapped(*list.facts.sizes, [](std::optional<int64_t> size) { return size.value_or(0); });
    const auto of_none = [&] { return full(joined({0}, Term(known).items), 0, list.dtype()); };
    Term result = choose(may_be_empty, of_none, of_all);
    return result.knowing(list.dtype(), list.rank() + 1);
  }

 private:
  Terms lists_;
};

Term loop(Operation& op) {
  const Message body = op.graph("body");
  const Term limit = op.optional_input(0);
  const Term given = op.optional_input(1);
  const Term count = limit.is_none() ? INT64_MAX : integer_in(limit);
  const Term starts = given.is_none() ? true : truth_of(given);
  Terms first = op.inputs(2);
  for (Term& value : first)
    value.facts = value.is_tensor() ? value.facts.without_sizes() : Facts{value.facts.dtype};

  Collected collected(body, 1 + first.size());
  const auto step = [&](const Term& number, const Terms& carried) {
    const Terms counters{tensor_of_sizes(DType::kInt64, {}, {number}),
                         tensor_of_sizes(DType::kBool, {}, {1})};
    Terms next = collected.take(op.import_graph(body, joined(counters, carried)));
    for (size_t index = 0; index < first.size(); ++index)
      require_same_kind(first[index], next[index + 1]);
    next[0] = given.is_none() ? true : truth_of(next[0]);
    return next;
  };
  Terms results = NodeEmitter::current().loop(count, starts, first, step);
  const Term is_skipped = aten("__or__", aten("le", count, 0), aten("__not__", starts));
  for (const Term& list : collected.lists()) results.push_back(Collected::stack(list, is_skipped));
  return results;
}

/// The states of a scan keep their sizes.
Term scan(Operation& op) {
  require<Unsupported>(op.version() >= 9, "it is supported from operator set 9 on");
  const Message body = op.graph("body");
  Terms states = op.inputs();
  const int64_t count = op.integer("num_scan_inputs");
  require(count >= 1 && count <= std::ssize(states), "it cannot scan {} of its inputs", count);
  const Terms scanned(states.end() - count, states.end());
  states.resize(states.size() - count);

  Collected collected(body, states.size());
  const auto for_each = [&](std::string_view name, const Terms& terms) {
    Dims numbers = op.integers(name, Dims(terms.size()));
    require(numbers.size() == terms.size(), "its {} has a wrong length", name);
    return numbers;
  };
  const Dims axes = for_each("scan_input_axes", scanned);
  const Dims reversed = for_each("scan_input_directions", scanned);
  const Term length = size(scanned[0], axes[0]);
  Terms results =
      NodeEmitter::current().loop(length, true, states, [&](const Term& number, Terms inputs) {
        for (int64_t index = 0; index < count; ++index)
          inputs.push_back(
              select(scanned[index], axes[index], reversed[index] ? -1 - number : number));
        const Terms next = collected.take(op.import_graph(body, inputs));
        for (size_t index = 0; index < states.size(); ++index)
          require_same_kind(states[index], next[index]);
        return joined({true}, next);
      });

  const Dims output_axes = for_each("scan_output_axes", collected.lists());
  const Dims prepends = for_each("scan_output_directions", collected.lists());
  for (size_t index = 0; index < output_axes.size(); ++index) {
    const Term all = Collected::stack(collected.lists()[index], aten("eq", length, 0));
    results.push_back(
        aten("movedim", prepends[index] ? aten("flip", all, Dims{0}) : all, 0, output_axes[index]));
  }
  return results;
}

}  // namespace

void add_control_flow(Translations& table) {
  table.add("If", branch);
  table.add("Loop", loop);
  table.add("Scan", scan);
}

}  // namespace fuseline::onnx
