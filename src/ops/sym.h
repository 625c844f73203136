#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/tensor/layout.h"
#include "ops/primitive.h"

namespace fuseline {

class Tracer;

/// The memory behind a `Sym`: an input, a constant or a primitive's result. A `Sym` may see it as
/// another dtype, if both have the same `stored_dtype`.
struct Storage {
  Tracer* tracer;
  DType dtype;
  Layout layout;
  mutable std::optional<Scalar> literal;  ///< Every element's value, until it is written.

  // Each tracer fills in what it needs.
  Value* value = nullptr;
  Tensor tensor;
};

/// A tensor as an operator's body sees it. Views only change its layout. Everything else asks its
/// tracer for primitives, so one body serves the interpreter, type inference and the compiler.
class Sym {
 public:
  explicit Sym(Storage storage);

  Tracer& tracer() const { return *storage_->tracer; }
  const Storage& storage() const { return *storage_; }
  bool shares_storage(const Sym& other) const { return storage_ == other.storage_; }

  /// The whole of the storage.
  Sym base() const;

  /// The whole of the storage as a vector of this tensor's dtype, with any gaps.
  Sym memory() const;

  DType dtype() const { return dtype_; }
  const Layout& layout() const { return layout_; }
  const Shape& sizes() const { return layout_.sizes; }
  int64_t rank() const { return layout_.rank(); }
  const std::optional<Scalar>& literal() const;

  /// Whether its elements are the conjugates of the complex numbers in its memory.
  bool is_conjugate() const { return is_conjugate_; }

  /// `dim` counted from the front; a tensor without dimensions accepts 0 and -1.
  int64_t wrap(int64_t dim) const;
  IntExpr size(int64_t dim) const;

  /// As in `Float(2, 3)`.
  std::string str() const;

  // Views.
  Sym view(Layout layout) const;
  Sym expand(const Shape& sizes) const;
  Sym permute(const Dims& order) const;
  Sym transpose(int64_t a, int64_t b) const;
  Sym unsqueeze(int64_t dim) const;
  Sym narrow(int64_t dim, const IntExpr& start, const IntExpr& length) const;

  Sym conjugate() const;

  /// Its memory as the `stored_dtype`. The parts of a complex number make a further dimension.
  Sym stored() const;

  /// The inverse of `stored`: this memory as a tensor of `dtype`.
  Sym seen_as(DType dtype) const;

  /// Without `dims`, of each of which the first element is kept.
  Sym drop(const Dims& dims) const;

  // Each of these returns the tensor itself, or a view, if no copy is needed.
  Sym to(DType dtype) const;
  Sym widened() const { return to(computation_dtype(dtype())); }
  Sym contiguous() const;
  Sym reshape(const Shape& sizes) const;

  /// A new tensor, to whose sizes this one is broadcast.
  Sym copy(DType dtype, const Layout& layout) const;

  /// A number of this tensor's dtype.
  Sym like(const Scalar& value) const;

  /// The identity of the Python object (see `Provenance::object`). Each `Arg` that is made of a
  /// tensor is a new object.
  uint64_t object = 0;

 private:
  std::shared_ptr<const Storage> storage_;
  Layout layout_;
  DType dtype_;
  bool is_conjugate_;
};

/// The layout that `Sym::stored` gives a tensor.
Layout stored_layout(DType dtype, Layout layout);

/// Gives primitives their meaning: computes them, records them, or only keeps their types.
class Tracer {
 public:
  Tracer() = default;
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  virtual ~Tracer() = default;

  /// Checks the operands against the primitive's contract, and returns its result.
  Sym emit(const Primitive& primitive, const std::vector<Sym>& operands, DType dtype,
           const Layout& wanted);

  Sym literal(const Scalar& value);
  Sym size(const IntExpr& value);
  Sym iota(const IntExpr& count);

  virtual Sym constant(const Tensor& tensor) = 0;

  /// A row-major constant. A tracer that keeps only types does not call `fill`.
  virtual Sym table(DType dtype, const Dims& sizes, const std::function<void(const Tensor&)>& fill);

  /// The one element of `tensor`. Only a tracer that `has_data` has it.
  virtual Scalar read(const Sym& tensor);
  virtual bool has_data() const { return false; }

  /// Whether a tensor's offset counts from the start of its storage in PyTorch. A type lacks it.
  virtual bool knows_offsets() const { return true; }

  /// The one element of an int64 `tensor`, for arithmetic. In a plan it is a runtime symbol.
  virtual IntExpr read_integer(const Sym& tensor);

  /// Reads a size that the body knows to lie from 0 to `most`. See `data_size`.
  virtual IntExpr read_bounded(const Sym& tensor, const IntExpr& most);

  /// Reads the size of a result. The operator needs the trait `kReadsData`, and must write
  /// nothing before. Unless the size has a bound and the tracer `bounds_sizes`, the operator runs
  /// in a plan for each call of this: see `kAnswers`.
  IntExpr read_size(const Sym& tensor, const std::optional<IntExpr>& most = std::nullopt);
  bool bounds_sizes = false;
  struct Question {
    Sym tensor;
  };
  std::optional<Shape> answers;  ///< The next comes last.

  /// Makes the run fail with `message` unless the bool `condition`, of no dimensions, holds.
  virtual void check(const Sym& condition, const std::string& message);

  /// Fails with `message` unless `a < b`: now, or if one is a size from the data, when the plan
  /// runs.
  void require_less(const IntExpr& a, const IntExpr& b, const std::string& message);

  /// Runs `iteration` for each number below `count`. It may be traced only once, so
  /// iterations pass values on by writing them, to tensors whose `literal` is not set. If there is
  /// such a bool `goes_on`, an iteration runs only while that holds.
  using LoopBody = std::function<void(const IntExpr&)>;
  virtual void loop(const IntExpr& count, const LoopBody& iteration,
                    const std::optional<Sym>& goes_on = {});

  /// An int64 that is new in each call, and the number of random draws so far.
  virtual Sym seed();
  int64_t draws = 0;

  /// Ties the result to the present values of the float inputs in the bit set `inputs`.
  virtual void pin_floats(uint64_t inputs);

  /// `torch.get_default_dtype()`, for the operator being traced.
  DType default_float = DType::kFloat32;

 protected:
  /// Fills in the tracer's own fields of `result`.
  virtual void perform(const Primitive& primitive, const std::vector<Sym>& operands,
                       Storage& result) = 0;
};

int64_t wrap_dim(int64_t dim, int64_t rank);
Shape broadcast_sizes(const Shape& a, const Shape& b);

/// The layout that a copy has under `torch.preserve_format`.
Layout preserved_layout(const Layout& layout);

/// A channels-last layout of `sizes` if all `sources` look so, else a row-major one.
Layout suggested_layout(const std::vector<Sym>& sources, const Shape& sizes);

/// `op` on operands of one dtype, which are broadcast. Nothing is promoted.
Sym apply(ScalarOp op, const std::vector<Sym>& operands);

/// `op` over `dims`, which stay with size 1.
Sym reduce(ScalarOp op, const Sym& x, const Dims& dims);

/// For each `i`, the sum of `x[bounds[i] : bounds[i + 1]]` along the first dimension.
Sym segment_sums(const Sym& x, const Sym& bounds);

/// `parts`, of one dtype, side by side along `dim`.
Sym concatenate(const std::vector<Sym>& parts, int64_t dim);

/// `x` with `before` and `after` more elements along `dim`, which are `fill`.
Sym padded(const Sym& x, int64_t dim, const IntExpr& before, const IntExpr& after, const Sym& fill);

/// `x` padded with `fill` as far as a convolution's `window` reaches, which then pads no more.
Sym take_padding(Sym x, Primitive::Window& window, double fill);

/// `x` with further dimensions of size 1 at its end, up to `rank`.
Sym extended(Sym x, int64_t rank);

/// The bits of `x` as another dtype of the same size.
Sym bit_cast(const Sym& x, DType dtype);

/// `x` in the sizes of both, unless the bool `is_bad` holds anywhere: then the call fails with
/// `complaint`.
Sym checked(const Sym& x, const Sym& is_bad, std::string complaint);

/// `dims` of `x` from the largest stride to the smallest. Those of equal strides keep their order.
Dims outermost_first(const Sym& x, Dims dims);

/// The position of each element along `dim`, as a tensor of `x`'s sizes.
Sym positions(const Sym& x, int64_t dim);

}  // namespace fuseline
