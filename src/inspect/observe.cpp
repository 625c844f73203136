#include "inspect/observe.h"

#include <fmt/core.h>

#include <cstring>
#include <map>

#include "interp/compare.h"
#include "interp/interpreter.h"
#include "ops/seed.h"
#include "support/ranges.h"

namespace fuseline {
namespace {

/// A copy of the memory under some tensors, with one block for those that overlap.
class MemoryCopy {
 public:
  explicit MemoryCopy(std::vector<Tensor> tensors) {
    std::erase_if(tensors, [](const Tensor& tensor) { return tensor.numel() == 0; });
    std::sort(tensors.begin(), tensors.end(),
              [](const Tensor& a, const Tensor& b) { return begin_of(a) < begin_of(b); });
    for (size_t next = 0; next < tensors.size();) {
      const Tensor& first = tensors[next];
      uintptr_t end = end_of(first);
      while (++next < tensors.size() && begin_of(tensors[next]) < end)
        end = std::max(end, end_of(tensors[next]));

      const uintptr_t start = begin_of(first) / kAlignment * kAlignment;
      const auto block = blocks_[begin_of(first)] = std::shared_ptr<char[]>(new char[end - start]);
      std::memcpy(block.get() + (begin_of(first) - start), first.data(), end - begin_of(first));
    }
  }

  /// `datum` with its tensors moved to the copy.
  Datum relocate(const Datum& datum) const {
    if (datum.items()) {
      auto items = mapped(*datum.items(), [&](const Datum& item) { return relocate(item); });
      return datum.is<List>() ? Datum(List{std::move(items)}) : Datum(Tuple{std::move(items)});
    }
    if (!datum.is<Tensor>() || datum.as<Tensor>().numel() == 0) return datum;

    const auto& tensor = datum.as<Tensor>();
    const auto& [begin, block] = *std::prev(blocks_.upper_bound(begin_of(tensor)));
    char* data = block.get() + begin % kAlignment + (begin_of(tensor) - begin);
    return Tensor(tensor.dtype(), tensor.sizes(), tensor.strides(), data, block);
  }

 private:
  /// That of the widest element.
  static constexpr uintptr_t kAlignment = 8;

  static uintptr_t begin_of(const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data());
  }
  static uintptr_t end_of(const Tensor& tensor) {
    return begin_of(tensor) + tensor.span() * size_of(tensor.dtype());
  }

  std::map<uintptr_t, std::shared_ptr<char[]>> blocks_;
};

void collect_leaves(const std::vector<Datum>& values, std::vector<Datum>& leaves) {
  for (const Datum& value : values)
    value.items() ? collect_leaves(*value.items(), leaves) : leaves.push_back(value);
}

std::string mismatch(std::string_view what, const std::vector<Datum>& actual,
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

Observation observe(const Graph& graph, const std::vector<Datum>& arguments, uint64_t seed) {
  const FixedSeed fixed(seed);
  std::vector<Tensor> tensors;
  for (const Datum& argument : arguments) collect_tensors(argument, tensors);
  const MemoryCopy memory(std::move(tensors));

  Observation observation;
  for (const Datum& argument : arguments)
    observation.arguments.push_back(memory.relocate(argument));
  collect_leaves(interpret(graph, observation.arguments), observation.results);
  return observation;
}

std::string mismatch(const Observation& actual, const Observation& expected) {
  const std::string difference = mismatch("result", actual.results, expected.results);
  return difference.empty() ? mismatch("argument", actual.arguments, expected.arguments)
                            : difference;
}

}  // namespace fuseline
