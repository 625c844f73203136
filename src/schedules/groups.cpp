#include "schedules/groups.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/tiling.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

constexpr int kMostMembers = 12;

/// A group that saves a smaller part of its time, or has less work, is not worth its longer code.
constexpr double kLeastSaving = 0.03;
constexpr double kLeastGroupCycles = 100'000;

/// Dynamic sizes are judged as if a GEMM had at least this many rows, since calls with few tiles go
/// without the group anyway. With this many tiles for each core, all cores end close together.
constexpr int64_t kNominalRows = 4096;
constexpr int64_t kPlentyOfTiles = 8;

/// A line that leaves the cache is fetched to be written, written back, and fetched to be read.
constexpr double kTransfersOfALine = 3;

/// The most cores that are taken to share one L3.
constexpr double kCoresOfL3 = 16;

/// Estimates the cycles until the last core has ended a run of nests.
class CostModel {
 public:
  CostModel(std::span<const Footprint> nests, const std::vector<Buffer>& buffers,
            const Target& target)
      : nests_(nests), buffers_(buffers), target_(target), cores_(target.cores) {
    for (const Footprint& nest : nests) {
      const IntExpr& rows = nest.axis.value().extent();
      if (nest.weight_bytes > 0 && !rows.is_constant())
        growth_ = std::max(growth_, 1.0 * kNominalRows / std::max(number(rows), 1.0));
    }
  }

  double count(const IntExpr& size) const {
    return number(size) * (size.is_constant() ? 1 : growth_);
  }

  double count_tiles(const Group& group) const {
    const Group::Member& last = group.members.back();
    return std::ceil(count(last.axis.extent()) / number(last.rows.step));
  }

  /// The cost of running the nests one by one, each up to a barrier, without the traffic between
  /// them.
  double apart() const {
    double cycles = 0;
    for (const Footprint& nest : nests_)
      cycles += count(nest.axis.value().extent()) * nest.row_cycles / cores_ + kLeastTaskCycles;
    return cycles;
  }

  /// This counts the traffic that the windows spare as a gain. It is infinite if the windows fit in
  /// no cache.
  double together(const Group& group) const {
    const double bytes = most_live_bytes(group);
    const bool is_in_l2 = bytes <= number(target_.caches.l2_bytes) * 5 / 8;
    if (!is_in_l2 && bytes * std::min(cores_, kCoresOfL3) > number(target_.caches.l3_bytes) / 2)
      return INFINITY;

    double spared = 0;
    for (const Group::Window& window : group.windows) {
      const double whole = count(buffers_[window.buffer].bytes());
      const double in_window = is_in_l2 ? 0 : moving(whole, target_.l3_bytes_per_cycle);
      spared += moving(whole, bytes_per_cycle(whole)) - in_window;
    }

    double work = 0;
    double weights = 0;
    for (size_t index = 0; index < nests_.size(); ++index) {
      const Footprint& nest = nests_[index];
      const int64_t rows = group.members[index].rows.length();
      work += number(ceil_div(rows, nest.tile_rows) * nest.tile_rows) * nest.row_cycles;
      weights += number(nest.weight_bytes);
    }

    // Each tile reads all weights. Most of that is hidden behind the arithmetic, if that is long.
    const bool stay = bytes + weights <= number(target_.caches.l2_bytes) * 3 / 4;
    const double fetching = stay ? 0 : weights / bytes_per_cycle(weights);
    const double tile = std::max(work, 2 * fetching) + fetching / 8;

    // Cores differ in speed, so they end apart even where the tiles divide evenly.
    const double turns = std::ceil(count_tiles(group) / cores_) + (cores_ > 1 ? 0.125 : 0);
    return turns * tile + kLeastTaskCycles - spared + uneven_reading(group);
  }

 private:
  static double number(const IntExpr& value) { return static_cast<double>(estimate(value)); }

  double bytes_per_cycle(double bytes) const {
    return bytes < number(target_.caches.l3_bytes) / 4 ? target_.l3_bytes_per_cycle
                                                       : target_.memory_bytes_per_cycle / 2.0;
  }

  double most_live_bytes(const Group& group) const {
    std::vector<int64_t> live(group.members.size());
    for (const auto& [buffer, elements, writer, last_reader] : group.windows) {
      for (int member = writer; member <= last_reader; ++member)
        live[member] += elements.length() * size_of(buffers_[buffer].dtype);
    }
    return number(std::ranges::max(live));
  }

  /// With few tiles, the busiest core fetches more than its share of the group's inputs.
  double uneven_reading(const Group& group) const {
    double bytes = 0;
    for (const Footprint& nest : nests_) {
      for (const Reach& read : nest.reads) {
        const auto holds_it = [&](const Group::Window& one) { return one.buffer == read.buffer; };
        if (read.stride > 0 && !any_of(group.windows, holds_it))
          bytes += count(buffers_[read.buffer].bytes());
      }
    }
    const double tiles = count_tiles(group);
    return (std::ceil(tiles / cores_) / tiles - 1 / cores_) * bytes / bytes_per_cycle(bytes);
  }

  /// Writing a buffer of `bytes` and reading it take this long, beyond what they would in L2. A
  /// core's part of a small one is still there, unless the next nest is shared out in another way.
  double moving(double bytes, double rate) const {
    const double missing = bytes / cores_ < number(resident_bytes(target_)) ? 0.5 : 1;
    return kTransfersOfALine * missing * bytes / cores_ / rate;
  }

  std::span<const Footprint> nests_;
  const std::vector<Buffer>& buffers_;
  const Target& target_;
  double cores_;
  double growth_ = 1;
};

class Grouper {
 public:
  Grouper(const FusedProgram& program, const Target& target, bool exact)
      : program_(program), target_(target) {
    const auto has_images = [](const Nest& nest) {
      return nest.convolution && nest.convolution->image.extent() != 1;
    };
    for (const Grain grain : {Grain::kLines, Grain::kImages}) {
      if (grain == Grain::kImages && !any_of(program.nests, has_images)) break;
      footprints_.push_back(mapped(program.nests, [&](const Nest& nest) {
        return footprint_of(nest, grain, program.buffers, target, exact);
      }));
    }
    last_readers_ = last_readers(program, footprints_.front());
  }

  /// The groups that together save most, by dynamic programming over the ends of the nests.
  std::vector<Group> choose() const {
    const std::vector<int> starts = segment_starts();
    std::vector<Choice> best(program_.nests.size() + 1);
    for (int end = 1; end < std::ssize(best); ++end) {
      best[end].saving = best[end - 1].saving;
      const int earliest = std::max(starts[end - 1], end - kMostMembers);
      for (const std::span<const Footprint> all : footprints_) {
        for (int first = end - 1; first >= earliest && all[first].axis; --first) {
          Choice choice = best_tiling(all.subspan(first, end - first), first);
          choice.saving += best[first].saving;
          if (choice.group && choice.saving > best[end].saving) best[end] = std::move(choice);
        }
      }
    }

    std::vector<Group> groups;
    for (size_t end = program_.nests.size(); end > 0;) {
      const std::optional<Group>& group = best[end].group;
      if (group) groups.insert(groups.begin(), *group);
      end -= group ? group->members.size() : 1;
    }
    return groups;
  }

 private:
  struct Choice {
    std::optional<Group> group;
    double saving = 0;
  };

  /// For each nest, the first of those that run before it without control flow between them.
  std::vector<int> segment_starts() const {
    std::vector<int> starts;
    bool follows_nest = false;
    for (const Action& action : program_.actions) {
      const bool runs = action.kind == Action::Kind::kRun;
      if (runs) starts.push_back(follows_nest ? starts.back() : action.number);
      follows_nest = runs;
    }
    return starts;
  }

  Choice best_tiling(std::span<const Footprint> nests, int first) const {
    if (nests.size() < 2) return {};
    const CostModel model(nests, program_.buffers, target_);
    const double apart = model.apart();
    if (apart * target_.cores < kLeastGroupCycles) return {};
    const std::optional<Group> smallest = smallest_tiling(nests, first, last_readers_);
    if (!smallest || smallest->windows.empty()) return {};

    Choice best{.saving = apart * kLeastSaving};
    const auto most = static_cast<int64_t>(model.count_tiles(*smallest));
    for (int64_t factor = 1; factor <= most; factor = next_factor(factor)) {
      Group group = with_larger_tiles(*smallest, factor);
      const double cycles = model.together(group);
      if (std::isinf(cycles)) break;
      if (apart - cycles <= best.saving) continue;
      group.least_tiles =
          std::min(kPlentyOfTiles * target_.cores, static_cast<int64_t>(model.count_tiles(group)));
      best = {std::move(group), apart - cycles};
    }
    return best;
  }

  /// All small numbers, and then those that are rich in the factors of register tiles' rows.
  static int64_t next_factor(int64_t factor) {
    return factor < 24 ? factor + 1 : factor + 6 * std::bit_floor<uint64_t>(factor / 24);
  }

  const FusedProgram& program_;
  const Target& target_;

  /// For each grain, the footprints of all nests.
  std::vector<std::vector<Footprint>> footprints_;

  std::vector<int> last_readers_;
};

std::string tile_range_text(const TileRange& range) {
  return fmt::format("{}*tile + [{}, {})", range.step, range.begin, range.end);
}

}  // namespace

std::string GroupedProgram::str() const {
  std::string text = FusedProgram::str();
  for (const Group& group : groups) {
    text += fmt::format("\ngroup of {} tiles:\n", group.tiles.str());
    for (int nest = group.first_nest; const Group::Member& member : group.members)
      text += fmt::format("  nest{} for the rows {}\n", nest++, tile_range_text(member.rows));
    for (const Group::Window& window : group.windows)
      text += fmt::format("  {} only at {}\n", buffer_name(window.buffer),
                          tile_range_text(window.elements));
  }
  return text;
}

GroupedProgram group(FusedProgram fused, const Target& target, bool exact) {
  std::vector<Group> groups = Grouper(fused, target, exact).choose();
  return {std::move(fused), std::move(groups)};
}

}  // namespace fuseline::backend
