// The operators that make complex tensors and take them apart, and the list of the others that take
// them. Those are written once for all dtypes: see `ops/stored_forms.h`.

#include "ops/compose.h"

namespace fuseline::ops {
namespace {

// Each entry is one text of many names.
// NOLINTBEGIN(bugprone-suspicious-missing-comma)
constexpr std::string_view kForAllDTypes[] = {
    // Questions about a tensor's type.
    "size sym_size dim numel sym_numel len stride sym_stride storage_offset sym_storage_offset "
    "is_contiguous sym_is_contiguous is_same_size is_floating_point is_complex is_conj is_neg "
    "is_signed element_size prim::itemsize prim::dtype prim::device prim::layout prim::is_cpu "
    "prim::is_cuda prim::is_sparse prim::requires_grad prim::isinstance __is__ __isnot__ "
    "prim::GetState prim::SetState prim::unchecked_cast",

    // Making, converting and copying.
    "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones "
    "ones_like new_ones full full_like new_full scalar_tensor eye zero_ fill_ fill fill_diagonal_ "
    "clone lift_fresh_copy _to_copy type_as copy_ copy complex polar conj_physical _conj_physical",

    // Moving elements.
    "cat concat concatenate stack hstack vstack dstack column_stack block_diag broadcast_tensors "
    "meshgrid atleast_1d atleast_2d atleast_3d repeat tile repeat_interleave flip fliplr flipud "
    "roll rot90 fft_fftshift fft_ifftshift pad constant_pad_nd reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle "
    "pixel_unshuffle tril triu diag diag_embed diagflat _unsafe_view unsafe_split unsafe_chunk "
    "index _unsafe_index index_select gather take take_along_dim embedding masked_select "
    "index_put _unsafe_index_put index_copy index_add index_fill scatter scatter_add masked_fill "
    "masked_scatter select_scatter slice_scatter diagonal_scatter select_backward slice_backward "
    "where nonzero nonzero_numpy argwhere count_nonzero",

    // Arithmetic.
    "add sub subtract rsub mul multiply div divide true_divide neg negative reciprocal square "
    "pow addcmul addcdiv abs absolute sgn angle sqrt rsqrt exp log log2 log10 sin cos tan sinh "
    "cosh tanh sigmoid eq ne isnan isinf isfinite isreal logical_and logical_or logical_xor "
    "logical_not",

    // Sums and products.
    "sum sum_to_size mean cumsum diff trace all any linalg_vector_norm linalg_norm norm matmul "
    "linalg_matmul mm bmm mv dot vdot linalg_vecdot inner outer ger kron addmm addmv baddbmm "
    "linear einsum tensordot",
    // NOLINTEND(bugprone-suspicious-missing-comma)
};

Sym from_parts(const Sym& real, const Sym& imag, const Invocation& call) {
  require<Unsupported>(!is_half(call.promoted), "Fuseline lacks complex32");
  return make_complex(real, imag);
}

/// Where nothing changes, the result is the very object `self`.
Arg conjugate_view(const Arg& self) {
  return is_complex(self.tensor().dtype()) ? Arg(self.tensor().conjugate()) : self;
}

Sym conjugate_copy(const Sym& x) {
  return (is_complex(x.dtype()) ? x.conjugate() : x).copy(x.dtype(), preserved_layout(x.layout()));
}

Arg resolve_conjugate(const Arg& self) {
  const Sym& x = self.tensor();
  return x.is_conjugate() ? Arg(x.copy(x.dtype(), preserved_layout(x.layout()))) : self;
}

Sym real_view(const Sym& x, int64_t part) {
  return x.stored().narrow(-1, part, 1).drop({x.rank()});
}

void add_parts(Table& table) {
  constexpr std::string_view kView = "aten::{0}(Tensor(a) self) -> Tensor(a)";
  table.add(for_each_name("view_as_real", kView), [](const Sym& x) {
    require(is_complex(x.dtype()) && !x.is_conjugate(), "it needs a resolved complex tensor");
    return x.stored();
  });
  table.add(for_each_name("view_as_complex", kView), [](const Sym& x) {
    require(is_floating(x.dtype()), "it is not defined for {}", name_of(x.dtype()));
    require<Unsupported>(!is_half(x.dtype()), "Fuseline lacks complex32");
    return x.seen_as(complex_dtype(x.dtype()));
  });
  table.add(for_each_name("real", kView), [](const Arg& x) {
    return is_complex(x.tensor().dtype()) ? Arg(real_view(x.tensor(), 0)) : x;
  });
  table.add(for_each_name("imag", kView), [](const Sym& x) {
    require(is_complex(x.dtype()), "it needs a complex tensor");
    require<Unsupported>(!x.is_conjugate(),
                         "Fuseline lacks negated views; call resolve_conj first");
    return real_view(x, 1);
  });

  table.add(for_each_name("conj _conj", kView), conjugate_view);
  table.add(for_each_name("resolve_conj", kView), resolve_conjugate);
  table.add(unary("_conj_physical"), conjugate_copy);
  table.add(
      unary("conj_physical"),
      [](const Arg& x) {
        return is_complex(x.tensor().dtype()) ? Arg(conjugate_copy(x.tensor())) : x;
      },
      kMayAlias);
  table.add_in_place("aten::conj_physical");
  table.add(for_each_name("mH adjoint", kView), [](const Arg& x) {
    return x.tensor().rank() == 0 ? conjugate_view(x) : x.tensor().transpose(-2, -1).conjugate();
  });

  table.pointwise("aten::complex(Tensor real, Tensor imag) -> Tensor", kOnlyFloat | kOneType,
                  from_parts);
  table.pointwise("aten::polar(Tensor abs, Tensor angle) -> Tensor", kOnlyFloat | kOneType,
                  [](const Sym& size, const Sym& angle, const Invocation& call) {
                    return from_parts(size * apply(ScalarOp::kCos, {angle}),
                                      size * apply(ScalarOp::kSin, {angle}), call);
                  });

  table.add("aten::is_complex(Tensor self) -> bool",
            [](const Sym& x) { return is_complex(x.dtype()); });
  table.add("aten::is_conj(Tensor self) -> bool", [](const Sym& x) {
    require<Undecided>(!is_complex(x.dtype()) || x.tracer().knows_offsets(),
                       "a type does not say whether a tensor is a conjugate");
    return x.is_conjugate();
  });
}

}  // namespace

void add_complex(Table& table) {
  add_parts(table);
  for (const std::string_view names : kForAllDTypes) table.give_traits(names, kTakesAllDTypes);
}

}  // namespace fuseline::ops
