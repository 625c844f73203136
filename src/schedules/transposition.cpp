#include "schedules/transposition.h"

namespace fuseline::backend {

void transpose_lines(KernelBuilder& builder, std::vector<Register>& lines) {
  const auto tile = static_cast<int>(lines.size());
  // Each round swaps the blocks off the diagonal of every square of twice `distance`.
  for (int distance = tile / 2; distance > 0; distance /= 2) {
    std::vector<int> upper;
    std::vector<int> lower;
    for (int lane = 0; lane < tile; ++lane) {
      upper.push_back(lane & distance ? tile + lane - distance : lane);
      lower.push_back(lane & distance ? tile + lane : lane + distance);
    }
    for (int line = 0; line < tile; ++line) {
      if (line & distance) continue;
      const Register a = lines[line];
      const Register b = lines[line + distance];
      lines[line] = builder.shuffle(a, b, upper);
      lines[line + distance] = builder.shuffle(a, b, lower);
    }
  }
}

void copy_transposed(KernelBuilder& builder, const Strip& from, const Strip& to,
                     const IntExpr& rows, const IntExpr& columns, int tile) {
  const Lanes read = Lanes::of(tile, columns);
  const Lanes written = Lanes::of(tile, tile);
  const auto copy_tile = [&](const IntExpr& first, const IntExpr& count) {
    std::vector<Register> lines;
    for (int line = 0; line < tile; ++line) {
      const IntExpr row = first + min(line, count - 1);
      lines.push_back(
          builder.load(from.memory, from.start + row * from.stride + read.variable, read));
    }

    transpose_lines(builder, lines);
    for (int line = 0; line < tile; ++line) {
      builder.store(to.memory, to.start + to.stride * line + first + written.variable, lines[line],
                    written);
    }
  };
  builder.loop(ceil_div(rows, tile), [&](const IntExpr& index) {
    copy_tile(index * tile, floor_mod(rows, tile) == 0 ? IntExpr(tile) : rows - index * tile);
  });
}

void store_interleaved(KernelBuilder& builder, int memory, const IntExpr& start,
                       const std::vector<Register>& parts, const Lanes& lanes) {
  const auto count = static_cast<int>(parts.size());
  for (int vector = 0; vector < count; ++vector) {
    Register mixed = parts[0];
    for (int part = 1; part < count; ++part) {
      std::vector<int> picks;
      for (int lane = 0; lane < lanes.count; ++lane) {
        const int element = vector * lanes.count + lane;
        const int kept = part == 1 ? element / count : lane;
        picks.push_back(element % count == part ? lanes.count + element / count : kept);
      }
      mixed = builder.shuffle(mixed, parts[part], std::move(picks));
    }
    builder.store(memory, start + vector * lanes.count + lanes.variable, mixed, lanes);
  }
}

}  // namespace fuseline::backend
