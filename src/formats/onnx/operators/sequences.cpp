// Sequences of tensors, and optional values. A sequence is never written, so each change copies the
// list.

#include "formats/onnx/size_tensors.h"
#include "formats/onnx/tensors.h"
#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

Term sequence_input(Operation& op) {
  Term sequence = op.input(0);
  require(sequence.kind == Term::Kind::kSequence, "its input is not a sequence");
  return sequence;
}

Term insert(Operation& op) {
  const Term position = op.optional_input(2);
  Term list = with_effect("list", sequence_input(op));
  if (position.is_none()) {
    with_effect("append", list, op.input(1));
  } else {
    with_effect("insert", list, integer_in(position), op.input(1));
  }
  list.facts = {op.input(1).facts.dtype};
  return list;
}

Term erase(Operation& op) {
  const Term position = op.optional_input(1);
  Term list = with_effect("list", sequence_input(op));
  with_effect("Delete", list, position.is_none() ? -1 : integer_in(position));
  list.facts = op.input(0).facts;
  return list;
}

Term split_to_sequence(Operation& op) {
  const Term x = op.input(0);
  const Term split = op.optional_input(1);
  const int64_t axis = op.integer("axis", 0);
  if (!op.flag("keepdims", true) && split.is_none())
    return with_effect("unbind", x, axis).knowing(x.dtype(), x.rank() - 1);
  const bool is_listed = !split.is_none() && split.rank() > 0;
  const Term parts = is_listed
                         ? with_effect("split_with_sizes", x, integers_in(split), axis)
                         : with_effect("split", x, split.is_none() ? 1 : integer_in(split), axis);
  return parts.knowing(x.facts.without_sizes());
}

}  // namespace

void add_sequences(Translations& table) {
  table.add("SequenceEmpty", [](Operation& op) {
    return sequence_of({}).knowing({dtype_of_code(op.integer("dtype", 1))});
  });
  table.add("SequenceConstruct", [](Operation& op) { return sequence_of(op.inputs()); });
  table.add("SequenceInsert", insert);
  table.add("SequenceErase", erase);
  table.add("SequenceAt", [](Operation& op) {
    Term item = aten("__getitem__", sequence_input(op), integer_in(op.input(1)));
    item.facts = op.input(0).facts;
    return item;
  });
  table.add("SequenceLength", [](Operation& op) {
    return tensor_of_sizes(DType::kInt64, {}, {aten("len", sequence_input(op))});
  });
  table.add("SplitToSequence", split_to_sequence);
  table.add("ConcatFromSequence", [](Operation& op) {
    return aten(op.flag("new_axis") ? "stack" : "cat", sequence_input(op), op.integer("axis"))
        .knowing({op.input(0).facts.dtype});
  });

  table.add("OptionalHasElement", [](Operation& op) {
    return tensor_of_sizes(DType::kBool, {}, {holds("__isnot__", op.optional_input(0), Term())});
  });
  table.add("OptionalGetElement", [](Operation& op) {
    Term x = op.input(0);
    if (!x.value || !x.value->type.is(Type::Kind::kOptional)) return x;
    Value* element = with_effect("_unwrap_optional", x).value;
    element->type = x.value->type.element().erased();
    return Term::of(element, x.facts);
  });
}

}  // namespace fuseline::onnx
