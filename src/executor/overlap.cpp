#include "executor/overlap.h"

#include <algorithm>
#include <map>

namespace fuseline {

std::vector<Placement> find_overlaps(const std::vector<const Tensor*>& tensors) {
  std::vector<Placement> placements;
  std::vector<std::pair<intptr_t, int>> starts;
  for (int index = 0; index < std::ssize(tensors); ++index) {
    placements.push_back({index, 0});
    if (tensors[index] && tensors[index]->numel() > 0)
      starts.emplace_back(reinterpret_cast<intptr_t>(tensors[index]->data()), index);
  }
  std::sort(starts.begin(), starts.end());

  std::pair<intptr_t, int> run;
  intptr_t end = 0;
  for (const auto& [start, index] : starts) {
    if (start >= end) run = {start, index};
    placements[index] = {run.second, start - run.first};
    end = std::max(end, start + tensors[index]->span() * size_of(tensors[index]->dtype()));
  }
  return placements;
}

std::vector<int> find_twins(const std::vector<const Tensor*>& tensors) {
  std::vector<int> twins;
  std::multimap<const void*, int> originals;
  for (const Tensor* tensor : tensors) {
    int& twin = twins.emplace_back(twins.size());
    if (!tensor) continue;
    const auto [first, end] = originals.equal_range(tensor->address());
    const auto found = std::find_if(first, end, [&](const auto& other) {
      return tensors[other.second]->is_same_object(*tensor);
    });
    twin = found != end ? found->second : originals.emplace(tensor->address(), twin)->second;
  }
  return twins;
}

}  // namespace fuseline
