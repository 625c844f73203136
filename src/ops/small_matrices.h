#pragma once

// Factorisations of many small matrices at once. Tensors here are `[rows, columns, batch]` with the
// batch innermost, so each lane of a vector has a matrix of its own, and no lane ever branches. A
// step is a loop's iteration over whole matrices, with masks for the part that it changes. So the
// time to compile does not depend on their size.

#include "ops/table.h"

namespace fuseline::ops::small {

/// A row-major copy, which a loop may write.
Sym writable(const Sym& x);

/// `[..., rows, columns]` as such a tensor, in memory of its own.
Sym batch_last(const Sym& x);

/// The inverse of `batch_last`, with LAPACK's strides: each matrix is column-major.
Sym batch_first(const Sym& x, const Shape& batch);

/// `[count, 1, batch]` as a row-major `[..., count]`.
Sym as_vectors(const Sym& x, const Shape& batch);

/// The numbers of the rows and of the columns, as int32 tensors that broadcast to `x`.
Sym row_numbers(const Sym& x);
Sym column_numbers(const Sym& x);

Sym identity(const Sym& like, const IntExpr& rows, const IntExpr& columns);
Sym diagonal_of(const Sym& x);

/// Row `i` of the result is row `sources[i]` of `x`.
Sym take_rows(const Sym& x, const Sym& sources);

/// The permutation that undoes `order`.
Sym inverse_order(const Sym& order);

/// 1 plus the number of the first row in which `is_bad` holds, or 0, as LAPACK's `info`.
Sym first_failure(const Sym& is_bad);

/// Gaussian elimination with partial pivoting.
struct Lu {
  Sym factors;  ///< `L` below the diagonal, and `U`.
  Sym pivots;   ///< For each step, the row that was swapped in, counted from 0.

  static Lu of(const Sym& a);

  /// The rows of the matrix in the order that the factors have them.
  Sym order() const;

  Sym solve(const Sym& b, bool is_transposed = false) const;
};

enum class Triangle : uint8_t { kLower, kUpper };

/// Reads only that triangle of `a`, and its diagonal unless that `is_unit`.
Sym solve_triangular(const Sym& a, const Sym& b, Triangle triangle, bool is_unit = false);

/// The lower factor, from the lower triangle. Where a matrix is not positive definite, the diagonal
/// gets a number that is not positive.
Sym cholesky(const Sym& a);

/// By Householder's reflections, with LAPACK's signs. `q` has as many columns as are asked for.
struct Qr {
  Sym q;
  Sym r;

  static Qr of(const Sym& a, const IntExpr& columns);
};

/// The results of Jacobi's method. `values` is a column, and `left` and `right` have a vector in
/// each of theirs.
struct Spectral {
  Sym values;
  Sym left;
  Sym right;
};

/// The eigenvalues of a symmetric matrix in ascending order. Both sets of vectors are the same.
Spectral eigenvectors(const Sym& a, bool has_vectors);

/// Of a matrix that is at least as tall as it is wide, in descending order. Without
/// `left_vectors` it finds only the values.
Spectral singular_vectors(const Sym& a, const IntExpr& left_vectors);

}  // namespace fuseline::ops::small
