// Einstein's summation. Each operand is viewed with a dimension for every label, those of the
// result first, and pairs of them are contracted by matmuls. The order of the pairs and of
// each matmul's dimensions is eager's, which gives the result its strides.

#include <cctype>
#include <map>

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

/// A letter, or for a dimension that an ellipsis covers, its place from the ellipsis's end: -1,
/// -2...
using Labels = std::vector<int>;

constexpr std::string_view kEllipsis = "...";

int64_t count_letters(std::string_view term) {
  const size_t dots = term.find(kEllipsis);
  int64_t count = 0;
  for (size_t place = 0; place < term.size(); ++place) {
    if (place >= dots && place < dots + kEllipsis.size()) continue;
    require(std::isalpha(static_cast<unsigned char>(term[place])),
            "the term '{}' may have only letters and one ellipsis", term);
    ++count;
  }
  return count;
}

Labels labels_of(std::string_view term, int64_t covered) {
  const size_t dots = term.find(kEllipsis);
  Labels labels;
  for (size_t place = 0; place < term.size(); ++place) {
    for (int64_t back = covered; place == dots && back > 0; --back)
      labels.push_back(static_cast<int>(-back));
    if (term[place] != '.') labels.push_back(term[place]);
  }
  return labels;
}

struct Equation {
  Equation(std::string text, const std::vector<Sym>& tensors) {
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string left = text.substr(0, arrow) + ",";
    require(std::ranges::count(left, ',') == std::ssize(tensors),
            "the equation needs a term for each of the {} tensors", tensors.size());

    std::map<int, int> uses;
    int64_t widest = 0;
    size_t start = 0;
    for (const Sym& tensor : tensors) {
      const std::string term = left.substr(start, left.find(',', start) - start);
      start += term.size() + 1;
      const int64_t covered = tensor.rank() - count_letters(term);
      require(covered == 0 || (covered > 0 && contains(term, '.')),
              "the term '{}' does not suit {}", term, tensor.str());
      widest = std::max(widest, covered);
      for (const int label : operands.emplace_back(labels_of(term, covered))) ++uses[label];
    }

    if (arrow != std::string::npos) {
      count_letters(text.substr(arrow + 2));
      order = labels_of(text.substr(arrow + 2), widest);
    }
    for (const auto& [label, count] : uses) {
      if (arrow == std::string::npos && (label < 0 || count == 1)) order.push_back(label);
    }
    for (const int label : order) {
      require(uses.erase(label) == 1,
              "the result's label '{}' must be in a term, and in the result only once",
              static_cast<char>(label));
    }
    kept = std::ssize(order);
    for (const auto& [label, count] : uses) order.push_back(label);
  }

  std::vector<Labels> operands;
  Labels order;      ///< Those of the result, and then those that are summed.
  int64_t kept = 0;  ///< The result's rank.
};

/// `x` with a dimension for each of `order`. A label that it has twice picks a diagonal.
Sym aligned(const Sym& x, const Labels& labels, const Labels& order) {
  Layout layout{Shape(order.size(), 1), Shape(order.size()), x.layout().offset};
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const auto place = std::ranges::find(order, labels[dim]) - order.begin();
    const auto first = std::ranges::find(labels, labels[dim]) - labels.begin();
    require(decide_equal(x.size(dim), x.size(first)),
            "a label that a term repeats must have one size");
    layout.sizes[place] = x.size(dim);
    layout.strides[place] += x.layout().strides[dim];
  }
  return x.view(layout);
}

bool has_dim(const Sym& x, int64_t dim) { return x.size(dim) != 1; }

Sym summed_keeping_dims(const Sym& x, const Dims& dims) {
  return dims.empty() ? x : aten("sum", x, dims, true);
}

Dims chained(Dims dims, const Dims& second, const Dims& third) {
  append(dims, second);
  append(dims, third);
  return dims;
}

/// The product of two aligned tensors, summed over `contracted`, which both have.
Sym contract(Sym a, Sym b, const Dims& contracted) {
  if (contracted.empty()) return aten("mul", a, b);
  Dims batch;
  Dims rows;
  Dims columns;
  for (int64_t dim = 0; dim < a.rank(); ++dim) {
    if (!contains(contracted, dim))
      (has_dim(a, dim) ? (has_dim(b, dim) ? batch : rows) : columns).push_back(dim);
  }
  if (!rows.empty() && !columns.empty() && columns.back() < rows.front()) {
    std::swap(a, b);
    std::swap(rows, columns);
  }

  const auto sizes_of = [](const Sym& x, const Dims& dims) {
    return mapped(dims, [&](int64_t dim) { return x.size(dim); });
  };
  const auto matrices = [&](const Sym& x, const Dims& outer, const Dims& inner) {
    Shape sizes = sizes_of(x, batch);
    append(sizes, Shape{product(sizes_of(x, outer)), product(sizes_of(x, inner))});
    return x.permute(chained(batch, outer, inner)).reshape(sizes);
  };
  const Sym result =
      matmul(matrices(a, rows, contracted), matrices(b, contracted, columns)).to(a.dtype());
  Shape sizes = broadcast_sizes(a.sizes(), b.sizes());
  for (const int64_t dim : contracted) sizes[dim] = 1;
  return result.view(Layout::dense(sizes, chained(batch, rows, chained(contracted, columns, {}))));
}

/// Sums each label from `kept` on that no tensor among `others` still needs.
Sym contract_pair(const Sym& a, const Sym& b, const std::vector<Sym>& others, int64_t kept) {
  Dims shared;
  Dims only_a;
  Dims only_b;
  for (int64_t dim = kept; dim < a.rank(); ++dim) {
    if (any_of(others, [&](const Sym& other) { return has_dim(other, dim); })) continue;
    if (has_dim(a, dim)) {
      (has_dim(b, dim) ? shared : only_a).push_back(dim);
    } else if (has_dim(b, dim)) {
      only_b.push_back(dim);
    }
  }
  return contract(summed_keeping_dims(a, only_a), summed_keeping_dims(b, only_b), shared);
}

Sym einsum(const std::string& text, const std::vector<Sym>& tensors,
           const std::optional<Dims>& path) {
  require(!tensors.empty(), "it needs at least one tensor");
  require(!path || path->size() == std::max<size_t>(2 * (tensors.size() - 1), 1),
          "the path needs two numbers for each contraction");
  const Equation equation(text, tensors);
  std::vector<Sym> pending;
  Shape sizes;
  for (const Sym& tensor : tensors) {
    pending.push_back(aligned(tensor, equation.operands[pending.size()], equation.order));
    sizes = broadcast_sizes(sizes, pending.back().sizes());
  }
  // From here on, only a constant size is 1 and broadcast.
  for (Sym& x : pending) {
    Layout layout = x.layout();
    for (int64_t dim = 0; dim < x.rank(); ++dim)
      layout.sizes[dim] = has_dim(x, dim) && decide_equal(x.size(dim), sizes[dim]) ? sizes[dim] : 1;
    x = x.view(layout);
  }

  for (size_t step = 0; pending.size() > 1; step += 2) {
    const int64_t first = path ? std::min((*path)[step], (*path)[step + 1]) : 0;
    const int64_t second = path ? std::max((*path)[step], (*path)[step + 1]) : 1;
    require(first >= 0 && first < second && second < std::ssize(pending),
            "the path names no pair of tensors");
    const Sym a = pending[first];
    const Sym b = pending[second];
    pending.erase(pending.begin() + second);
    pending.erase(pending.begin() + first);
    const Sym result = contract_pair(a, b, pending, equation.kept);
    pending.insert(path ? pending.end() : pending.begin(), result);
  }

  Dims rest;
  for (int64_t dim = equation.kept; dim < std::ssize(sizes); ++dim) rest.push_back(dim);
  return (tensors.size() == 1 ? summed_keeping_dims(pending[0], rest) : pending[0]).drop(rest);
}

}  // namespace

void add_einsum(Table& table) {
  table.add("aten::einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor", einsum,
            kMayAlias);
}

}  // namespace fuseline::ops
