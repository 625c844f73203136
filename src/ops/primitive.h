#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fuseline/ir/graph.h"

namespace fuseline {

/// The operations on single elements. Operands share one dtype, which is also the result's, except
/// for the condition of `kWhere`, the comparisons and the casts. Only those that move bits (the
/// casts and `kWhere`) see the 16-bit floats.
enum class ScalarOp : uint8_t {
  kCast,
  kBitCast,  ///< To another dtype of the same size, and not from or to bool.
  kWhere,
  kFma,
  kAdd,
  kSub,
  kMul,
  kDiv,      ///< Truncates integers, and fails on a zero integer divisor.
  kRem,      ///< The remainder of a truncating division.
  kMaximum,  ///< NaN if either operand is.
  kMinimum,
  kLarger,   ///< `a > b ? a : b`, which is one instruction.
  kSmaller,  ///< `a < b ? a : b`.
  kAnd,
  kOr,
  kXor,
  kShiftLeft,  ///< A count outside the width shifts every bit out.
  kShiftRight,
  kCopySign,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kNeg,
  kAbs,
  kFloor,
  kCeil,
  kTrunc,
  kRound,  ///< Halves go to the even neighbour.
  kSqrt,
  kExp,
  kExpm1,
  kDecay,  ///< `e^x` for `x <= 0`, but 0 below `least_decay`. Its error grows slowly with `-x`.
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kSigmoid,
  kTanh,
  kErf,
  kErfc,
  kSin,
  kCos,
  kTan,
  kLgamma,
  kLogAddExp,
  kAtan2,
  kPow,
};

struct ScalarOpInfo {
  std::string_view name;
  int arity;
  int cost;  ///< Roughly, in vector instructions.
};

const ScalarOpInfo& info(ScalarOp op);

/// Well above the denormals, on which some processors multiply 50 times slower.
constexpr double least_decay(DType dtype) { return dtype == DType::kFloat64 ? -700 : -80; }

constexpr bool is_comparison(ScalarOp op) {
  return op >= ScalarOp::kEqual && op <= ScalarOp::kLessEqual;
}

constexpr bool can_fail(ScalarOp op, DType dtype) {
  return (op == ScalarOp::kDiv || op == ScalarOp::kRem) && !is_floating(dtype);
}

/// Whether a primitive may apply `op` to operands of `dtype`.
bool is_defined(ScalarOp op, DType dtype);

/// What a reduction with `op` starts from.
Scalar identity_of(ScalarOp op, DType dtype);

/// A matmul's right operand may have weights of 4 bits. Each four bytes along K then hold eight
/// steps: the first four in their low halves, and the others in the high ones. A weight is its half
/// less `kNibbleZero`, times a scale that `kNibbleGroup` steps share.
inline constexpr int kNibbleZero = 8;
inline constexpr int kNibbleGroup = 32;

/// These have the values of the runtime's `FuselineSortMethod`.
enum class SortMethod : uint8_t { kStable, kUnstable, kTop, kUnorderedTop, kSelect };

/// One of the few operations that all operators decompose into, without its operands. The
/// interpreter and the back end know only these. Each makes a new tensor without gaps.
struct Primitive {
  enum class Kind : uint8_t {
    kMap,      ///< `op` on each element. An operand has the result's sizes, or no dimensions.
    kLiteral,  ///< `literal`, without dimensions.
    kSize,     ///< `size`, without dimensions.
    kIota,     ///< 0, 1, 2, ...
    kCat,      ///< The operands side by side along `dims[0]`.
    kGather,   ///< `source[c..., index0[c...], index1[c...], ...]`; every index is checked.
    kReduce,   ///< `op` over `dims`, which stay with size 1.

    /// Over equal batch dimensions. Either operand may be narrower than the result. A third has the
    /// int8 scales `[..., groups, columns]` of a right operand of 4 bits; see `kNibbleGroup`.
    kMatmul,

    kScan,  ///< `op` over each element and those before it along `dims[0]`.

    /// The positions along `dims[0]` of the least of some int32 or int64 keys, by `method`. The
    /// result's size there says how many.
    kSort,

    /// Of an input `[batch, channels, positions...]`, which is zero outside its bounds, with a
    /// weight `[outputs, channels of a group, taps...]`. Either may be narrower than the result.
    /// None is empty.
    kConvolution,

    /// The one primitive with an effect: it copies the second operand into the first. Further
    /// operands index the first as for a gather, and then `op` may be a reduction that combines the
    /// two. No other operand shares memory with the first. As a node, it returns the next version
    /// of all that memory.
    kWrite,

    /// Multiplies each block of `size` floats along the last dimension, which is the
    /// innermost, by Hadamard's matrix of ±1.
    kRotate,

    /// The sums of runs of slices along the first dimension. The second operand has an int64 bound
    /// before each run and one after the last. Bounds are clamped to the slices that there are.
    kSegmentSum,

    /// The Fourier transforms of the length `size` of `[outer, signals, numbers, parts]`, times
    /// `literal`; `dims[0]` is the sign of the exponent. Missing inputs are zeros. A side of one
    /// part is real. Then the length is even, and the other side is half a spectrum.
    kFourier,
  };

  /// Along each spatial dimension, output `i` meets tap `k` at `i * stride + k * dilation -
  /// before`.
  struct Window {
    Dims strides;
    Dims before;
    Dims after;  ///< How far the last tap may reach past the input; it may be negative.
    Dims dilations;

    /// The size of the result, given those of the input and the weight. It may be less than 1.
    Shape result_sizes(const Shape& input, const Shape& weight) const;
  };

  Kind kind;
  ScalarOp op = ScalarOp::kCast;
  Dims dims;
  Scalar literal;
  IntExpr size;
  bool wraps = false;  ///< A gather counts a negative index from the end.
  Window window;
  SortMethod method = SortMethod::kStable;
  std::string complaint;  ///< What a gather says of a bad index, if not that it is one.

  /// A matmul's or a convolution's int8 weights are bounded, as `target/dot_products.h` explains.
  /// That only lets it use faster instructions.
  bool has_bounded_weights = false;

  /// It runs for the error that it may raise, although nothing uses its result.
  bool is_check = false;

  /// Whether it can fail on its data, given the number of its operands and its result's dtype.
  bool may_fail(size_t operands, DType dtype) const {
    return kind == Kind::kGather || (kind == Kind::kWrite && operands > 2) || can_fail(op, dtype);
  }

  /// As a graph's node has it: `fl::exp`, `fl::reduce[op="add", dims=[1]]`.
  std::string node_kind() const;
  std::vector<Attribute> attributes() const;
  static Primitive of(const Node& node);

  /// The kinds of node that stand for primitives without an effect.
  static std::vector<std::string> node_kinds();
};

/// A strided window on a primitive's result, an input or a constant; never on another view. Its
/// sizes and strides are in its type, and its offset is an attribute.
inline constexpr std::string_view kView = "fl::view";

/// A view of `base`, which is not yet in a block.
Node* create_view(Graph& graph, Value* base, const Layout& layout);

/// The value that `value` views, or itself.
const Value* root_of(const Value* value);

/// The node that made what `value` is or views, if it applies `op`.
const Node* made_by(const Value* value, ScalarOp op);

inline bool is_kind(const Node& node, Primitive::Kind kind) {
  return node.kind == Primitive{kind}.node_kind();
}
inline bool is_write(const Node& node) { return is_kind(node, Primitive::Kind::kWrite); }

/// The attribute of a node whose primitive `is_check`.
inline constexpr std::string_view kCheckAttribute = "check";

/// Whether `node` multiplies a float32 or float64 tensor by a factor for each index of its first
/// dimension.
bool is_scaled_by_row(const Node& node);

/// The layout of a value in a graph of primitives, within the value that it views.
Layout layout_of(const Value& value);
DType dtype_of(const Value& value);

/// The message for an index that a gather refuses.
std::string index_error(int64_t index, int64_t size);
inline constexpr std::string_view kZeroDivisionError = "integer division by zero";

}  // namespace fuseline
