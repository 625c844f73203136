#include "schedules/tiling.h"

#include <numeric>

#include "fuseline/support/ranges.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

constexpr int64_t kLargestStep = 1 << 24;

int64_t rounded_down(int64_t value, int64_t unit) { return pin(floor_div(value, unit)) * unit; }
int64_t rounded_up(int64_t value, int64_t unit) { return -rounded_down(-value, unit); }

/// Walks the nests from the last to the first, and gives each the rows that later ones need.
class Tiler {
 public:
  Tiler(std::span<const Footprint> nests, int first, const std::vector<int>& last_readers)
      : nests_(nests), first_(first), last_readers_(last_readers) {}

  std::optional<Group> tile(int64_t step) {
    group_ = {first_, std::vector<Group::Member>(nests_.size())};
    group_.tiles = ceil_div(nests_.back().axis.value().extent(), step);
    step_ = step;
    missing_factor = 1;
    for (int index = std::ssize(nests_); index-- > 0;) {
      if (!place(index)) return std::nullopt;
    }
    return group_;
  }

  /// After a failure, a factor that the step lacks for every nest to have whole rows, or else 1.
  int64_t missing_factor = 1;

 private:
  bool divides(int64_t unit, int64_t count) {
    missing_factor = unit / std::gcd(unit, count);
    return missing_factor == 1;
  }

  bool is_private(int buffer) const { return last_readers_[buffer] < first_ + std::ssize(nests_); }

  /// Widens `rows` to those that write what `read` takes for the rows `reader`.
  bool cover(std::optional<TileRange>& rows, const Reach& write, const Reach& read,
             const TileRange& reader) {
    if (read.stride == 0 || !divides(read.unit, reader.step)) return false;
    const int64_t step = reader.step / read.unit * read.stride;
    if (!divides(write.stride, step)) return false;
    const int64_t first = rounded_down(reader.begin, read.unit) / read.unit;
    const int64_t last = rounded_up(reader.end, read.unit) / read.unit - 1;
    const TileRange needed{
        step / write.stride,
        rounded_down(first * read.stride + read.begin, write.stride) / write.stride,
        rounded_up(last * read.stride + read.end, write.stride) / write.stride};
    if (!rows) rows = needed;
    rows->begin = std::min(rows->begin, needed.begin);
    rows->end = std::max(rows->end, needed.end);
    return rows->step == needed.step;
  }

  /// The share of each tile in a nest's rows, if those are in proportion to the last nest's.
  std::optional<TileRange> own_share(const IntExpr& extent) {
    const IntExpr& last = nests_.back().axis.value().extent();
    const int64_t common = std::gcd(estimate(extent), estimate(last));
    if (common == 0) return std::nullopt;
    const int64_t more = estimate(extent) / common;
    const int64_t fewer = estimate(last) / common;
    if (extent * fewer != last * more || more > kLargestStep || !divides(fewer, step_))
      return std::nullopt;
    return TileRange{step_ / fewer * more, 0, step_ / fewer * more};
  }

  bool place(int index) {
    const Footprint& nest = nests_[index];
    const IntExpr& axis = nest.axis.value();
    const auto is_own = [&](const Reach& write) { return is_private(write.buffer); };
    const bool is_shared = !all_of(nest.writes, is_own) || index + 1 == std::ssize(nests_);
    std::optional<TileRange> rows = is_shared ? own_share(axis.extent()) : std::nullopt;
    if (is_shared && !rows) return false;

    for (const Reach& write : nest.writes) {
      for (int later = index + 1; later < std::ssize(nests_); ++later) {
        for (const Reach& read : nests_[later].reads) {
          if (read.buffer == write.buffer && !cover(rows, write, read, group_.members[later].rows))
            return false;
        }
      }
    }
    if (!rows || rows->step > kLargestStep || !divides(nest.unit, rows->step)) return false;
    rows->begin = rounded_down(rows->begin, nest.unit);
    rows->end = rounded_up(rows->end, nest.unit);

    // Two threads must not write the same rows of shared memory.
    if (is_shared && rows->overlaps()) return false;
    group_.members[index] = {axis, *rows};
    for (const Reach& write : nest.writes) {
      const int64_t size = write.stride;
      if (!is_private(write.buffer)) continue;
      const TileRange elements{rows->step * size, rows->begin * size, rows->end * size};
      const int last_reader = std::max(index, last_readers_[write.buffer] - first_);
      group_.windows.insert(group_.windows.begin(), {write.buffer, elements, index, last_reader});
    }
    return true;
  }

  std::span<const Footprint> nests_;
  int first_;
  const std::vector<int>& last_readers_;
  Group group_;
  int64_t step_ = 0;
};

}  // namespace

std::vector<int> last_readers(const Sequence& program, const std::vector<Footprint>& footprints) {
  const int never = static_cast<int>(footprints.size());
  std::vector<int> readers(program.buffers.size(), -1);
  std::vector<bool> is_written(program.buffers.size());
  for (int nest = 0; nest < never; ++nest) {
    for (const Reach& read : footprints[nest].reads)
      readers[read.buffer] = is_written[read.buffer] ? std::max(readers[read.buffer], nest) : never;
    for (const Reach& write : footprints[nest].writes) {
      if (is_written[write.buffer] ||
          program.buffers[write.buffer].kind != Buffer::Kind::kTemporary)
        readers[write.buffer] = never;
      is_written[write.buffer] = true;
    }
  }
  for (const Action& action : program.actions) {
    if (action.buffer >= 0) readers[action.buffer] = never;
  }
  return readers;
}

std::optional<Group> smallest_tiling(std::span<const Footprint> nests, int first,
                                     const std::vector<int>& last_readers) {
  Tiler tiler(nests, first, last_readers);
  for (int64_t step = 1; step <= kLargestStep; step *= tiler.missing_factor) {
    if (std::optional<Group> group = tiler.tile(step)) return group;
    if (tiler.missing_factor == 1) break;
  }
  return std::nullopt;
}

Group with_larger_tiles(Group group, int64_t factor) {
  const auto enlarge = [&](TileRange& range) {
    range.end += range.step * (factor - 1);
    range.step *= factor;
  };
  for (Group::Member& member : group.members) enlarge(member.rows);
  for (Group::Window& window : group.windows) enlarge(window.elements);
  group.tiles = ceil_div(group.members.back().axis.extent(), group.members.back().rows.step);
  return group;
}

}  // namespace fuseline::backend
