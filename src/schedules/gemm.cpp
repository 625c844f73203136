// Nests with a GEMM, or with a convolution that is taken as one:
//
//   for each block of rows and panel of columns, in parallel:
//     multiply them, into the sums
//     for each row: for each vector of the sums: compute the epilogue, and store
//
// With a short K, the epilogue's memory takes as long as the multiplication. Then each tile is
// finished at once, while that memory is fetched for the next.
//
// Where this makes too few items for the cores, K is split:
//
//   for each panel of columns, block of K and block of rows, in parallel: multiply, and store
//   for each tile, in parallel: add up its blocks of K, compute the epilogue, and store
//
// Both ways add the same blocks of K in the same order, so their results are equal.

#include <fmt/core.h>

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/panel_gemm.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

class GemmSchedule {
 public:
  explicit GemmSchedule(Emitter& emitter)
      : emitter_(emitter),
        builder_(emitter.builder),
        nest_(emitter.nest),
        name_(nest_.convolution ? "convolution" : "matmul"),
        batch_(nest_.axes.begin(), nest_.axes.end() - 2),
        row_(nest_.axes.end()[-2]),
        column_(nest_.axes.back()),
        k_(estimate(nest_.gemm.value().k.extent())),
        gemm_(emitter, nest_.gemm.value(), row_, column_,
              nest_.convolution ? &*nest_.convolution : nullptr),
        tile_(gemm_.tile()),
        panels_(ceil_div(column_.extent(), tile_.width())),
        vectors_(estimate(count_points(nest_.axes)) / tile_.lanes) {
    if (tile_.dot.k_step > 1)
      name_ = fmt::format("{} {}", tile_.has_nibbles() ? "int4" : name_of(tile_.dot.right), name_);
  }

  void emit() {
    const Target& target = emitter_.target;
    const bool packs = !nest_.gemm.value().weights;
    const int64_t row_elements =
        nest_.convolution ? estimate(nest_.convolution->channel.extent()) : k_;
    GemmWork work{.rows = emitter_.tile_rows ? emitter_.cut_length(row_).range().high
                                             : estimate(row_.extent()),
                  .panels = estimate(count_points(batch_) * panels_),
                  .k = k_,
                  .max_rows = max_block_rows(target, tile_, row_elements, packs),
                  .packs = packs};
    if (emitter_.tile_rows)
      return emit_whole(block_size(work.rows, work.max_rows, tile_.rows), false);
    const RowBlocks whole = choose_row_blocks(target, tile_, work);
    const bool by_panel =
        row_.extent().is_constant() && prefers_own_panels(target, tile_, work, whole.size);

    // The memory for a split grows with the result, so that must have a known size.
    const int64_t k_blocks = estimate(gemm_.count_k_blocks());
    if (k_blocks < 2 || !count_points(nest_.axes).is_constant())
      return emit_whole(whole.size, by_panel);
    work.panels *= k_blocks;
    work.k /= k_blocks;
    const RowBlocks split = choose_row_blocks(target, tile_, work);
    const int64_t bytes = work.rows * work.panels * tile_.width() * size_of(tile_.dtype());
    const bool is_faster = split.cycles + handover_cycles(target, bytes) < whole.cycles;
    is_faster ? emit_split(split.size) : emit_whole(whole.size, by_panel);
  }

 private:
  using Tilings = std::vector<Emitter::Tiling>;

  Tilings for_each_matrix(const Tilings& inner) const {
    Tilings tilings(batch_.begin(), batch_.end());
    append(tilings, inner);
    return tilings;
  }

  /// With few rows, it is reading the right matrix that takes the time.
  int64_t multiplication_cycles() const {
    const int64_t bytes =
        estimate(count_points(batch_) * column_.extent()) * k_ * size_of(tile_.dot.right);
    return std::max(vectors_ * k_ / tile_.dot.interleave(),
                    bytes / emitter_.target.memory_bytes_per_cycle);
  }

  Strip scratch_sums(int64_t rows) {
    return {builder_.scratch(tile_.dtype(), rows * tile_.width()), 0, tile_.width()};
  }

  /// With `by_panel`, the items of one panel follow each other, and else those of one block of
  /// rows.
  void emit_whole(int64_t block_rows, bool by_panel) {
    const bool is_by_tile = gemm_.count_k_blocks() == 1;
    const Strip sums = scratch_sums(is_by_tile ? tile_.rows : block_rows);
    Tilings tilings = for_each_matrix({{row_, block_rows}, {column_, tile_.width()}});
    if (by_panel) std::swap(tilings.end()[-2], tilings.back());
    emitter_.parallel(tilings, [&](Scope& scope, const std::vector<Span>& spans) {
      const Span& rows = spans.end()[by_panel ? -1 : -2];
      const Span& columns = spans.end()[by_panel ? -2 : -1];
      if (!is_by_tile) {
        gemm_.multiply(scope, rows, columns, sums);
        return emitter_.emit_epilogue(scope, sums, rows, columns, tile_.lanes);
      }
      const auto around = [&](const IntExpr& first, const IntExpr& count, const auto& compute) {
        const IntExpr start = rows.start + first;
        emitter_.prefetch_epilogue(scope, {row_, 0, start + tile_.rows, tile_.rows}, columns);
        compute();
        emitter_.emit_epilogue(scope, sums, {row_, 0, start, count}, columns, tile_.lanes);
      };
      gemm_.multiply(scope, rows, columns, sums, around);
    });
    emitter_.finish_kernel(name_, multiplication_cycles() + vectors_ * emitter_.cost());
  }

  void emit_split(int64_t block_rows) {
    const IntExpr k_block = IntExpr::variable("block", gemm_.count_k_blocks());
    Shape sizes = mapped(batch_, [](const IntExpr& axis) { return axis.extent(); });
    append(sizes, Shape{panels_, k_block.extent(), row_.extent(), tile_.width()});
    const Layout layout = Layout::row_major(sizes);
    const int buffer = emitter_.add_temporary(tile_.dtype(), layout.numel());
    const auto partial_sums = [&](const Scope& scope, const Span& rows, const Span& columns,
                                  const IntExpr& block) {
      Shape place = batch_;
      append(place, Shape{floor_div(columns.start, tile_.width()), block, rows.start, 0});
      return Strip{emitter_.memory_of(buffer), scope.resolve(layout.address(place)), tile_.width()};
    };

    // In this order, each thread reads a run of the packed weights that no other does.
    emitter_.parallel(for_each_matrix({{column_, tile_.width()}, {k_block}, {row_, block_rows}}),
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        const Span& columns = spans.end()[-3];
                        const IntExpr& block = spans.end()[-2].start;
                        gemm_.multiply_k_block(scope, spans.back(), columns, block,
                                               partial_sums(scope, spans.back(), columns, block));
                      });
    emitter_.finish_kernel(name_, multiplication_cycles());

    const Strip sums = scratch_sums(tile_.rows);
    emitter_.parallel(for_each_matrix({{column_, tile_.width()}, {row_, tile_.rows}}),
                      [&](Scope& scope, const std::vector<Span>& spans) {
                        const Span& columns = spans.end()[-2];
                        const Span& rows = spans.back();
                        fill_with_zeros(builder_, tile_, sums, rows.length);
                        builder_.loop(k_block.extent(), [&](const IntExpr& block) {
                          add(partial_sums(scope, rows, columns, block), sums, rows.length);
                        });
                        emitter_.emit_epilogue(scope, sums, rows, columns, tile_.lanes);
                      });
    const int64_t bytes = estimate(layout.numel()) * size_of(tile_.dtype());
    emitter_.finish_kernel(name_ + " output", bytes / emitter_.target.memory_bytes_per_cycle +
                                                  vectors_ * emitter_.cost());
  }

  void add(const Strip& partial, const Strip& sums, const IntExpr& rows) {
    fill(builder_, tile_, sums, rows, [&](const IntExpr& row, int column) {
      const Lanes lanes = Lanes::of(tile_.lanes, tile_.lanes);
      const IntExpr offset = row * tile_.width() + column + lanes.variable;
      const Register term = builder_.load(partial, offset, lanes);
      return builder_.apply(ScalarOp::kAdd, {term, builder_.load(sums, offset, lanes)});
    });
  }

  Emitter& emitter_;
  KernelBuilder& builder_;
  const Nest& nest_;
  std::string name_;
  Shape batch_;
  const IntExpr& row_;
  const IntExpr& column_;
  int64_t k_;
  PanelGemm gemm_;
  const Tile& tile_;
  IntExpr panels_;
  int64_t vectors_;  ///< About how many the result has.
};

}  // namespace

void schedule_gemm(Emitter& emitter) { GemmSchedule(emitter).emit(); }

}  // namespace fuseline::backend
