#include "inspect/observe.h"

#include <fmt/core.h>

#include <cstring>

#include "executor/overlap.h"
#include "fuseline/interp/interpreter.h"
#include "fuseline/support/ranges.h"
#include "interp/compare.h"
#include "ops/seed.h"

namespace fuseline {
namespace {

/// The alignment of the widest element.
constexpr int64_t kAlignment = 8;

/// Copies of `tensors`, with one block of memory for those that overlap.
std::vector<Tensor> copy_memory(const std::vector<Tensor>& tensors) {
  const std::vector<Placement> places =
      find_overlaps(mapped(tensors, [](const Tensor& tensor) { return &tensor; }));
  std::vector<int64_t> bytes(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto [first, byte] = places[index];
    const Tensor& tensor = tensors[index];
    bytes[first] = std::max(bytes[first], byte + tensor.span() * size_of(tensor.dtype()));
  }

  std::vector<Tensor> blocks(tensors.size());
  std::vector<Tensor> copies;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const auto [first, byte] = places[index];
    Tensor& block = blocks[first];
    if (!block.owner()) {
      const int64_t skew = reinterpret_cast<uintptr_t>(tensors[first].data()) % kAlignment;
      block = Tensor::empty(DType::kUInt8, {skew + bytes[first] + 1}).view({}, {}, skew);
      if (bytes[first] > 0) std::memcpy(block.data(), tensors[first].data(), bytes[first]);
    }
    const Tensor& tensor = tensors[index];
    copies.emplace_back(tensor.dtype(), tensor.sizes(), tensor.strides(),
                        static_cast<char*>(block.data()) + byte, block.owner());
    copies.back().provenance.is_conjugate = tensor.provenance.is_conjugate;
  }
  return copies;
}

std::string first_difference(std::string_view what, const std::vector<Datum>& actual,
                             const std::vector<Datum>& expected) {
  if (actual.size() != expected.size())
    return fmt::format("there are {} {}s but should be {}", actual.size(), what, expected.size());
  for (size_t index = 0; index < actual.size(); ++index) {
    const std::string difference = compare(actual[index], expected[index]).mismatch;
    if (!difference.empty()) return fmt::format("in {} {}, {}", what, index, difference);
  }
  return "";
}

}  // namespace

std::vector<Datum> copy_arguments(const std::vector<Datum>& arguments) {
  std::vector<Tensor> tensors;
  collect_tensors(Tuple{arguments}, tensors);
  tensors = copy_memory(tensors);
  auto next = tensors.begin();
  const auto relocate = [&](const Datum& leaf) { return leaf.is<Tensor>() ? *next++ : leaf; };
  return *map_leaves(Tuple{arguments}, relocate).items();
}

Observation observe(const Runnable& run, const std::vector<Datum>& arguments, uint64_t seed) {
  const FixedSeed fixed(seed);
  Observation observation{.arguments = copy_arguments(arguments)};
  for_each_leaf(Tuple{run(observation.arguments)}, [&](const Datum& leaf, const std::string&) {
    observation.results.push_back(leaf);
  });
  return observation;
}

Observation observe(const Graph& graph, const std::vector<Datum>& arguments, uint64_t seed) {
  return observe([&](const auto& copies) { return interpret(graph, copies); }, arguments, seed);
}

std::string mismatch(const Observation& actual, const Observation& expected) {
  const std::string difference = first_difference("result", actual.results, expected.results);
  return difference.empty() ? first_difference("argument", actual.arguments, expected.arguments)
                            : difference;
}

}  // namespace fuseline
