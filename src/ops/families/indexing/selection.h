#pragma once

// Elements of a tensor that are picked by tensors of indices.

#include <vector>

#include "ops/table.h"

namespace fuseline::ops {

/// Elements of a tensor: those at `start`, moved along each of `dims` by the matching index.
class Selection {
 public:
  /// `indices` have the sizes of `start`. If `wraps`, a negative one counts from the end.
  Selection(const Sym& x, Layout start, const Dims& dims, std::vector<Sym> indices, bool wraps);

  const Shape& sizes() const { return start_.sizes; }

  /// What eager's advanced indexing gives: it treats the selection as an element-wise operand.
  Layout natural_layout() const;

  Sym read() const { return read(Layout::row_major(sizes())); }
  Sym read(const Layout& layout) const;

  /// Of several values for one element the last stays, unless `op` combines them with it.
  void write(const Sym& values, ScalarOp op = ScalarOp::kCast) const;

 private:
  Layout start_;
  Sym window_;
  std::vector<Sym> indices_;
  bool wraps_;
};

/// NumPy's advanced indexing: `dims` give way to the broadcast sizes of `indices`, in their place
/// if they are neighbours and else at the front.
Selection advanced(const Sym& x, const Dims& dims, std::vector<Sym> indices, bool wraps);

/// Whole slices along `dim`, as for `index_select`.
Selection slices(const Sym& x, int64_t dim, const Sym& index, bool wraps = false);

/// An element along `dim` for each of `index`, as for `gather`.
Selection elements(const Sym& x, int64_t dim, const Sym& index);

/// An int32 or int64 tensor as an int64 one.
Sym as_index(const Sym& index);

/// An int64 tensor of indices, for the operators that take no int32.
Sym as_long_index(const Sym& index);

inline Sym with_a_dimension(const Sym& x) { return x.rank() == 0 ? x.unsqueeze(0) : x; }
inline Sym flattened(const Sym& x) { return x.reshape({x.layout().numel()}); }

}  // namespace fuseline::ops
