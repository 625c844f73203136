// A tile in vector registers. The left matrix is read in place, a word at a time, so its strides do
// not matter.

#include "fuseline/support/ranges.h"
#include "schedules/blocking.h"
#include "schedules/tile_registers.h"
#include "tensor/guards.h"

namespace fuseline::backend {
namespace {

using enum ScalarOp;

/// A transposed left matrix, as in a weight's gradient, meets a new page every few steps.
constexpr int64_t kFarStride = 128;
constexpr int64_t kLeftStepsAhead = 16;

/// Up to this length, a row's sums have one order wherever in the matrix the row lies.
constexpr int64_t kShortK = 32;

class VectorRegisters : public TileRegisters {
 public:
  VectorRegisters(KernelBuilder& builder, const Tile& tile, const BlockGemm& block, TileRows rows)
      : builder_(builder),
        tile_(tile),
        dot_(tile.dot),
        block_(block),
        rows_(std::move(rows)),
        registers_(rows_.count * tile.vectors) {
    // A small tile, as for one row, takes several steps along K side by side. That changes the
    // order of its sums, so it is not done where a group may choose which rows make small tiles.
    while (!block.scales && estimate(block.all_rows) < kLeastGroupedRows &&
           chains_ * registers_ < dot_.busy_accumulators() &&
           product(block.k).range().high > kShortK &&
           floor_mod(block.k.back(), int64_t{2} * chains_ * tile.k_step()) == 0)
      chains_ *= 2;
    totals_ = zeros();
  }

  void add_run(const Shape& outer, const IntExpr& start,
               const KernelBuilder::LoopBody& fetch) override {
    std::vector<Strip> left;
    left.reserve(rows_.count);
    for (int row = 0; row < rows_.count; ++row)
      left.push_back(block_.left(rows_.first + row, outer));

    const auto add_steps = [&](const IntExpr& first, const IntExpr& count, const Register* sums) {
      builder_.loop(floor_div(count, chains_ * tile_.k_step()), [&](const IntExpr& index) {
        for (int chain = 0; chain < chains_; ++chain) {
          const IntExpr k = first + (index * chains_ + chain) * tile_.k_step();
          fetch(k);
          if (const Strip& last = left.back(); estimate(last.stride) >= kFarStride)
            builder_.prefetch(last.memory, last.start + (k + kLeftStepsAhead) * last.stride);
          for (int part = 0; part < tile_.k_step(); part += dot_.k_step)
            step(left, start, k, part, &sums[size_t{1} * chain * registers_]);
        }
      });
    };
    if (!block_.scales) return add_steps(0, block_.k.back(), totals_.data());
    builder_.loop(floor_div(block_.k.back(), kNibbleGroup), [&](const IntExpr& group) {
      const std::vector<Register> sums = zeros();
      add_steps(group * kNibbleGroup, kNibbleGroup, sums.data());
      add_scaled(sums, block_.scales.value(), group);
    });
  }

  void store() override {
    for (int index = 0; index < registers_; ++index) {
      Register sum = builder_.get(totals_[index]);
      for (int chain = 1; chain < chains_; ++chain)
        sum = builder_.apply(kAdd, {sum, builder_.get(totals_[chain * registers_ + index])});
      store_sums(builder_, block_, rows_.first_sum + index / tile_.vectors,
                 index % tile_.vectors * tile_.lanes, sum);
    }
  }

 private:
  int lanes_of(int index) const {
    return (index + 1) % tile_.vectors == 0 ? tile_.last_lanes : tile_.lanes;
  }

  std::vector<Register> zeros() {
    std::vector<Register> variables;
    variables.reserve(size_t{1} * chains_ * registers_);
    for (int index = 0; index < chains_ * registers_; ++index)
      variables.push_back(builder_.variable(Scalar(0).to(tile_.dtype()), lanes_of(index)));
    return variables;
  }

  void add_scaled(const std::vector<Register>& sums, const Strip& scales, const IntExpr& group) {
    for (int index = 0; index < registers_; ++index) {
      const IntExpr offset = group * scales.stride + index % tile_.vectors * tile_.lanes;
      const Register scale =
          builder_.cast(load_vector(builder_, scales, offset, tile_.lanes), tile_.dtype());
      builder_.set(totals_[index], builder_.apply(kFma, {builder_.get(sums[index]), scale,
                                                         builder_.get(totals_[index])}));
    }
  }

  /// One dot product for each register, at `part` after the place `k` of the run.
  void step(const std::vector<Strip>& left, const IntExpr& start, const IntExpr& k, int part,
            const Register* totals) {
    std::vector<std::vector<Register>> right;
    right.reserve(tile_.vectors);
    for (int vector = 0; vector < tile_.vectors; ++vector)
      right.push_back(right_operand(start + k, part, vector));
    for (const Strip& row : left) {
      const std::vector<Register> words = left_operand(row, k + part);
      for (const std::vector<Register>& columns : right) {
        builder_.set(*totals, builder_.dot(dot_, builder_.get(*totals), words, columns));
        ++totals;
      }
    }
  }

  std::vector<Register> left_operand(const Strip& row, const IntExpr& k) {
    std::vector<Register> words;
    for (int word = 0; word < dot_.k_step; word += dot_.interleave()) {
      const Register stored =
          load_vector(builder_, row, (k + word) * row.stride, dot_.interleave());
      words.push_back(builder_.cast(stored, dot_.left));
    }
    return words;
  }

  std::vector<Register> right_operand(const IntExpr& k, int part, int vector) {
    const int interleave = tile_.interleave();
    std::vector<Register> words;
    for (int word = part; word < part + dot_.k_step; word += dot_.interleave()) {
      const IntExpr offset = (k + word / interleave * interleave) * block_.right.stride +
                             vector * tile_.lanes * interleave;
      const int steps = tile_.steps_per_element();
      const Register stored = load_vector(builder_, block_.right, floor_div(offset, steps),
                                          lanes_of(vector) * interleave / steps);
      words.push_back(tile_.has_halves ? half_of(stored, word % interleave != 0)
                                       : builder_.cast(stored, dot_.right));
    }
    return words;
  }

  Register half_of(const Register& stored, bool is_high) {
    const auto apply = [&](ScalarOp op, const Register& x, int64_t number) {
      return builder_.apply(op, {x, builder_.literal(Scalar(number).to(x.dtype))});
    };
    const Register words = builder_.bit_cast(stored, DType::kInt32);
    if (tile_.has_nibbles()) {
      const Register low =
          is_high ? builder_.bit_cast(apply(kShiftRight, words, 4), DType::kInt8) : stored;
      return apply(kSub, apply(kAnd, low, 15), kNibbleZero);
    }
    // A bfloat16 is the high half of the float32 that it stands for.
    return builder_.bit_cast(is_high ? apply(kAnd, words, -0x10000) : apply(kShiftLeft, words, 16),
                             DType::kFloat32);
  }

  KernelBuilder& builder_;
  const Tile& tile_;
  const DotProduct& dot_;
  const BlockGemm& block_;
  TileRows rows_;
  int registers_;
  int chains_ = 1;
  std::vector<Register> totals_;
};

}  // namespace

std::unique_ptr<TileRegisters> vector_registers(KernelBuilder& builder, const Tile& tile,
                                                const BlockGemm& block, const TileRows& rows) {
  return std::make_unique<VectorRegisters>(builder, tile, block, rows);
}

}  // namespace fuseline::backend
