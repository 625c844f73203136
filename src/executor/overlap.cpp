#include "executor/overlap.h"

#include <algorithm>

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

}  // namespace fuseline
