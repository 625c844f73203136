// The operators that read or write at indices, or find them.

#include "formats/onnx/translations.h"

namespace fuseline::onnx {
namespace {

constexpr std::string_view kReductionNames[] = {"", "sum", "prod", "amax", "amin"};
constexpr int64_t kAddsUp = 1;

int64_t reduction_of(Operation& op) {
  return op.choice("reduction", {"none", "add", "mul", "max", "min"});
}

Term from_the_front(const Term& indices, const Term& length) {
  const Term wide = cast(indices, DType::kInt64);
  return aten("where", aten("lt", wide, 0), wide + length, wide);
}

Term gather(Operation& op) {
  const Term x = op.input(0);
  const Term indices = op.input(1);
  const int64_t axis = op.integer("axis", 0);
  const bool is_known = indices.tensor() || indices.kind == Term::Kind::kSizes;
  if (is_known && indices.rank() == 0) return select(x, axis, integer_in(indices));
  const Term result = take(x, axis, indices);
  if (!x.facts.sizes || !indices.facts.sizes) return result;
  return result.knowing(x.dtype(), x.rank() + indices.rank() - 1);
}

Term gather_elements(Operation& op) {
  const Term x = op.input(0);
  const int64_t axis = op.integer("axis", 0);
  return aten("gather", x, axis, from_the_front(op.input(1), size(x, axis)));
}

Term scatter_elements(Operation& op) {
  const Term x = op.input(0);
  const int64_t axis = op.integer("axis", 0);
  const Term indices = from_the_front(op.input(1), size(x, axis));
  const int64_t reduction = reduction_of(op);
  if (reduction == 0) return aten("scatter", x, axis, indices, op.input(2));
  return aten("scatter_reduce", x, axis, indices, op.input(2),
              std::string(kReductionNames[reduction]));
}

/// The last axis of `indices` holds `count` coordinates. This gives a tensor for each.
Terms coordinates_in(const Term& indices, int64_t count) {
  require(count >= 1 && count <= int64_t{kMaxRank}, "its indices have {} coordinates", count);
  check(aten("eq", size(indices, -1), count), "the indices have a wrong number of coordinates");
  return mapped(count_from(0, count), [&](int64_t axis) { return select(indices, -1, axis); });
}

Term gather_at_coordinates(Operation& op) {
  const Term x = op.input(0);
  const Term indices = op.input(1);
  const int64_t batch_axes = op.integer("batch_dims", 0);
  require(batch_axes >= 0 && batch_axes < indices.rank(), "it has {} batch_dims", batch_axes);
  std::optional<int64_t> count = size(indices, -1).integer();
  if (const std::optional<int64_t> rank = op.declared_rank(0); !count && rank)
    count = x.rank() + indices.rank() - 1 - batch_axes - *rank;
  if (!count) fail<Unsupported>("the last size of its indices does not follow from the model");

  const Term one = select(indices, -1, 0);
  Terms coordinates;
  for (int64_t axis = 0; axis < batch_axes; ++axis)
    coordinates.push_back(along(arange(0, size(x, axis)), one, axis));
  append(coordinates, coordinates_in(indices, *count));
  return aten("index", x, coordinates);
}

Term scatter_at_coordinates(Operation& op) {
  const Term x = op.input(0);
  const Term indices = op.input(1);
  const Term updates = op.input(2);
  const std::optional<int64_t> last = size(indices, -1).integer();
  const int64_t count = last ? *last : x.rank() + indices.rank() - 1 - updates.rank();
  const Terms coordinates = coordinates_in(indices, count);
  const int64_t reduction = reduction_of(op);
  if (reduction <= kAddsUp) return aten("index_put", x, coordinates, updates, reduction == kAddsUp);

  // ATen has the other reductions only along one axis, so the indexed ones become one.
  const Terms outer = sizes_of(x, 0, count);
  const Terms inner = sizes_of(x, count);
  const Term numbers = reshape(arange(0, product(outer)), outer);
  const Term rows = reshape(aten("index", numbers, coordinates), {-1});
  const Term result = aten("index_reduce", reshape(x, joined({product(outer)}, inner)), 0, rows,
                           reshape(updates, joined({size(rows, 0)}, inner)),
                           std::string(kReductionNames[reduction]));
  return reshape(result, sizes_of(x));
}

Term nonzero(Operation& op) {
  const Term x = op.input(0);
  const Term places = aten("nonzero", x.rank() == 0 ? reshape(x, {1}) : x);
  const Term rows = aten("t", x.rank() == 0 ? slice(places, 1, 0, 0) : places);
  return rows.knowing({DType::kInt64, Facts::Sizes{x.rank(), std::nullopt}});
}

Term compress(Operation& op) {
  const Term x = op.has("axis") ? op.input(0) : reshape(op.input(0), {-1});
  const Term places = select(aten("nonzero", op.input(1)).knowing(DType::kInt64, 2), 1, 0);
  return take(x, op.integer("axis", 0), places);
}

Term one_hot(Operation& op) {
  const Term depth = integer_in(op.input(1));
  const int64_t axis = op.integer("axis", -1);
  const Term places = aten("unsqueeze", from_the_front(op.input(0), depth), axis);
  const Term is_on = aten("eq", places, along(arange(0, depth), places, axis));
  return aten("where", is_on, select(op.input(2), 0, 1), select(op.input(2), 0, 0));
}

Term reverse_sequences(Operation& op) {
  const Term x = op.input(0);
  const int64_t time = op.integer("time_axis", 0);
  const Term lengths = along(op.input(1), x, op.integer("batch_axis", 1));
  const Term steps = along(arange(0, size(x, time)), x, time);
  const Term places = aten("where", aten("lt", steps, lengths), lengths - 1 - steps, steps);
  return aten("gather", x, time, aten("expand", places, sizes_of(x)));
}

Term unique(Operation& op) {
  const Term x = reshape(op.input(0), {-1});
  Terms found = aten("_unique2", x, true, true, true).items;
  const Term values = found[0].knowing(x.dtype(), 1);
  const Term numbers = found[1].knowing(DType::kInt64, 1);
  const Term counts = found[2].knowing(DType::kInt64, 1);
  const Term firsts =
      aten("scatter_reduce", counts, 0, numbers, arange(0, size(x, 0)), "amin", false);
  if (op.flag("sorted", true)) return Terms{values, firsts, numbers, counts};
  const Term order = aten("argsort", firsts);
  return Terms{take(values, 0, order), take(firsts, 0, order),
               take(aten("argsort", order), 0, numbers), take(counts, 0, order)};
}

/// Of equal elements the first must come first, which only a stable sort promises.
Term top_k(Operation& op) {
  const Term x = op.input(0);
  const int64_t axis = op.integer("axis", -1);
  const Term count = op.has("k") ? op.integer("k") : integer_in(op.input(1));
  op.ignore("sorted");
  check(aten("ge", count, 0), "k must not be negative");
  check(aten("le", count, size(x, axis)), "k must not be more than there are elements");
  const Terms sorted = aten("sort", x, true, axis, op.flag("largest", true)).items;
  return mapped(sorted, [&](const Term& all) { return slice(all, axis, 0, count); });
}

}  // namespace

void add_indexing(Translations& table) {
  table.add("Gather", gather);
  table.add("GatherElements", gather_elements, Translations::kKeepsType);
  table.add("GatherND", gather_at_coordinates);
  table.add("Scatter ScatterElements", scatter_elements, Translations::kKeepsType);
  table.add("ScatterND", scatter_at_coordinates, Translations::kKeepsType);
  table.add("NonZero", nonzero);
  table.add("Compress", compress);
  table.add("OneHot", one_hot);
  table.add("ReverseSequence", reverse_sequences, Translations::kKeepsType);
  table.add("Unique", unique);
  table.add("TopK", top_k);
}

}  // namespace fuseline::onnx
