// Edits that change the data of a case, but not its sizes.

#include <cmath>

#include "fuseline/support/ranges.h"
#include "minify/edits.h"

namespace fuseline::minify {
namespace {

/// A tensor is zeroed in at most this many parts, each of which costs a test.
constexpr int64_t kMostParts = 32;

using Simplifier = std::function<std::optional<Datum>(const Datum& leaf, size_t index)>;

Candidate simplified(const Subject& base, const Simplifier& simplify) {
  std::vector<Datum> leaves;
  bool changed = false;
  for (const auto& [holder, leaf] : givens(base)) {
    const std::optional<Datum> simpler = simplify(leaf, leaves.size());
    changed |= simpler.has_value();
    leaves.push_back(simpler.value_or(leaf));
  }
  if (!changed) return nullptr;
  Case copy = base.clone();
  set_givens(copy, leaves);
  return validated(copy, base);
}

std::optional<Datum> made_plain(Host& host, const Datum& leaf, Plain plain) {
  if (leaf.is<Tensor>())
    return host.simplify(leaf.as<Tensor>(), plain, 0, leaf.as<Tensor>().numel());
  if (!leaf.is<double>() || plain == Plain::kRowMajor || leaf.identical(0.0)) return std::nullopt;
  const double simpler =
      plain == Plain::kWhole ? std::round(leaf.as<double>()) : double(plain == Plain::kOnes);
  return leaf.identical(simpler) ? std::nullopt : std::optional<Datum>(simpler);
}

/// Moves that simplify all the leaves that `applies` accepts, and then each alone.
void add_moves(Search::Moves& moves, const Subject& base, Plain plain,
               bool (*applies)(const Datum&)) {
  for (ptrdiff_t only = -1, count = std::ssize(givens(base)); only < count; ++only) {
    moves.emplace_back([=, &base] {
      return simplified(base, [&](const Datum& leaf, ptrdiff_t index) -> std::optional<Datum> {
        if ((only >= 0 && index != only) || !applies(leaf)) return std::nullopt;
        return made_plain(base.host, leaf, plain);
      });
    });
  }
}

Search::Moves partial_zeros(const Subject& base) {
  Search::Moves moves;
  const std::vector<Given> all = givens(base);
  for (size_t only = 0; only < all.size(); ++only) {
    const int64_t count = all[only].leaf.is<Tensor>() ? all[only].leaf.as<Tensor>().numel() : 0;
    for (int64_t parts = 2; parts <= kMostParts && parts < 2 * count; parts *= 2) {
      for (int64_t part = 0; part < parts; ++part) {
        moves.emplace_back([=, &base] {
          return simplified(base, [&](const Datum& leaf, size_t index) -> std::optional<Datum> {
            if (index != only) return std::nullopt;
            return base.host.simplify(leaf.as<Tensor>(), Plain::kZeros, count * part / parts,
                                      count * (part + 1) / parts);
          });
        });
      }
    }
  }
  return moves;
}

}  // namespace

void clear_indices(Search& search) {
  search.exhaust([](const Subject& base) {
    Search::Moves moves;
    add_moves(moves, base, Plain::kZeros, [](const Datum& leaf) {
      return leaf.is<Tensor>() && is_integer(leaf.as<Tensor>().dtype());
    });
    return moves;
  });
}

void simplify_values(Search& search) {
  search.exhaust([](const Subject& base) {
    Search::Moves moves;
    for (const Plain plain : {Plain::kRowMajor, Plain::kZeros, Plain::kOnes, Plain::kWhole})
      add_moves(moves, base, plain, [](const Datum&) { return true; });
    return moves;
  });
  search.exhaust(partial_zeros);
}

}  // namespace fuseline::minify
