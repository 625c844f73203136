#pragma once

// What fusion hands to the schedules: which values a kernel computes at each point of its axes.
// It says nothing of loop order, vectors or threads.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fusion/sequence.h"
#include "ops/primitive.h"

namespace fuseline::backend {

/// One element's worth of computation. Operands are indices into `Nest::exprs`.
struct Expr {
  enum class Kind : uint8_t {
    kLiteral,
    kIndex,    ///< The value of `index`.
    kLoad,     ///< `buffer[index]`, moved by the operand if there is one.
    kApply,    ///< `op` on the operands.
    kReduce,   ///< `op` on the operand over all values of `axes`.
    kSegment,  ///< A sum along one axis, from the second operand to the third. `index` counts them.
    kScan,    ///< `op` on the operand up to the present value of `axes`, which are those of no row.
    kRotate,  ///< The operand's blocks of `index` along `axes`, those of no row, rotated.
    kChoice,  ///< The last operand whose cut is at most the axis `index`. Loops split at the cuts.
    kChecked,  ///< The operand as a position within the size `index`.
    kGemm,     ///< The element of the nest's GEMM.
    kScore,    ///< The element of the GEMM within its attention, of queries by keys.
  };

  Kind kind = Kind::kLiteral;
  DType dtype = DType::kFloat32;
  ScalarOp op = ScalarOp::kCast;
  std::vector<int> operands;
  Scalar literal;
  IntExpr index;
  int buffer = -1;
  Shape axes;
  Shape cuts;
  bool wraps = false;
  bool is_second_stage = false;  ///< It reduces the results of chunks, so it stands for a long sum.
  const Node* origin = nullptr;  ///< The node that an error names, if this can fail.
};

/// In a nest with rows, one whose address varies along those alone is made once for each.
struct Store {
  int buffer;
  IntExpr address;
  int value;
  std::vector<int> offset;  ///< An expression that moves the address, if there is one.
};

/// A matrix multiplication, which sums over the variable `k`. The last two of its nest's axes are
/// the row and the column, and the nest's expressions are its epilogue.
struct Gemm {
  struct Matrix {
    int buffer = -1;
    IntExpr address;
    DType dtype = DType::kFloat32;
  };

  IntExpr k;
  DType sums;  ///< Either matrix may be narrower.
  bool has_bounded_weights = false;
  Matrix left;
  Matrix right;

  /// If the right matrix is constant: that, as `[weight_axes..., k..., columns]`.
  std::optional<Weights> weights;
  Shape weight_axes;

  /// If the weights have 4 bits: their scales, with groups in place of K. See `kNibbleGroup`.
  std::optional<Weights> scales;
};

/// Makes a GEMM a convolution. Its rows are the images and then the outputs along each spatial
/// axis, and its K is the taps of each spatial axis and then the channels. The left address is in
/// terms of `image`, `channel` and the spatial positions. If it is depthwise, its groups are small
/// and have as many filters as channels; then the columns are all filters, and the address has the
/// column for `channel`.
struct Convolution {
  struct SpatialAxis {
    IntExpr position;  ///< A variable over the input.
    IntExpr outputs;
    int64_t taps;
    int64_t stride;
    int64_t dilation;
    int64_t padding;
    bool is_padded;  ///< Whether either end has padding.

    IntExpr place(const IntExpr& output, const IntExpr& tap) const {
      return output * stride + tap * dilation - padding;
    }
  };

  IntExpr image;
  IntExpr channel;
  std::vector<SpatialAxis> spatial;
  bool is_depthwise;

  /// How images and outputs make up the rows.
  Layout rows() const;
};

/// The rows for which a softmax gives zeros in place of NaN.
enum class ZeroRows : uint8_t { kNone, kOnlyNegativeInfinity, kAllUndefined };

/// Makes the left matrix of a GEMM the softmax, along K, of an expression.
struct Attention {
  int scores;
  ZeroRows zero_rows;
  std::optional<Gemm> gemm;  ///< It lies within the scores, and its column is the outer GEMM's K.
};

/// At each point of its nest's axes, the positions of the `count` least of `length` keys.
struct Sorting {
  struct Row {
    int buffer;
    IntExpr address;
    IntExpr stride;
  };

  SortMethod method;
  Row keys;
  Row positions;
  IntExpr length;
  IntExpr count;
};

/// At each point of its nest's axes, a Fourier transform from the nest's one load to its one store.
struct Fourier {
  /// The address of each has these two variables too.
  struct Side {
    IntExpr number;
    IntExpr part;
    int64_t count;
    int parts;  ///< 1 for real numbers.
  };

  int64_t length;
  int sign;
  double scale;
  Side input;
  Side output;

  /// The usual count for one transform, and an estimate for a vector of them.
  int64_t operations() const;
  int64_t cycles_per_vector() const { return operations() * 2 / 3; }
};

struct Nest {
  /// Loop variables, outermost in memory first. A reduction may bind one of them again, so that an
  /// expression that both it and a store need is one expression.
  Shape axes;

  /// The axes that the reductions' results vary along, which are the same for all of them.
  /// The other axes are walked in order, as a scan or an indexed store needs.
  std::optional<Shape> row_axes;

  std::optional<Gemm> gemm;
  std::optional<Convolution> convolution;
  std::optional<Attention> attention;
  std::optional<Sorting> sorting;  ///< Such a nest does nothing else.
  std::optional<Fourier> fourier;  ///< A nest with a transform does nothing else either.

  /// Runtime symbols that its addresses use, and the values that they get before it runs.
  using Assignments = std::vector<std::pair<IntExpr, IntExpr>>;
  Assignments assignments;

  std::vector<Expr> exprs;
  std::vector<Store> stores;
  std::vector<const Node*> nodes;  ///< The primitives that it computes.

  int add(Expr expr);

  /// Where the loops over `axis` must be split: from 0 to its extent, in order.
  Shape boundaries(const IntExpr& axis) const;
  bool has_cuts(const IntExpr& axis) const;

  /// Whether it has a reduction, a scan or a rotation.
  bool has_passes() const;

  /// Every address, and every index used as a value.
  std::vector<IntExpr*> indices();

  /// For each expression, the variables that its value changes along.
  std::vector<Shape> varying_axes() const;

  std::string str() const;
};

/// Splits axes to be rid of divisions, and merges those that every access walks as one.
void simplify_axes(Nest& nest);

IntExpr count_points(const Shape& axes);

}  // namespace fuseline::backend
