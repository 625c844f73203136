#include "codegen/dot_product.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

namespace fuseline::codegen {
namespace {

using backend::DotProduct;

llvm::Value* as_vector_of(Builder& builder, llvm::Type* element, llvm::Value* value) {
  const auto bits = value->getType()->getPrimitiveSizeInBits().getFixedValue();
  return builder.CreateBitCast(
      value, llvm::FixedVectorType::get(element, bits / element->getScalarSizeInBits()));
}

/// The few elements of the left matrix, repeated for each lane of the sums.
llvm::Value* repeated_in_lanes(Builder& builder, llvm::Value* elements, int lanes) {
  llvm::Value* word = builder.CreateBitCast(elements, builder.getFloatTy());
  return as_vector_of(builder, elements->getType()->getScalarType(),
                      builder.broadcast(word, lanes));
}

Vec by_meaning(const DotProduct& dot, Vec sums, const std::vector<Vec>& operands) {
  Builder& builder = *sums.builder;
  const int lanes = lanes_of(sums.value);
  for (size_t index = 0; index < operands.size(); index += 2) {
    for (int k = 0; k < dot.interleave(); ++k) {
      std::vector<int> picks(lanes);
      for (int lane = 0; lane < lanes; ++lane) picks[lane] = lane * dot.interleave() + k;
      llvm::Value* left =
          builder.broadcast(builder.CreateExtractElement(operands[index].value, k), lanes);
      llvm::Value* right = builder.CreateShuffleVector(operands[index + 1].value, picks);
      sums = fma(convert(sums.with(left), dot.left, dot.sums),
                 convert(sums.with(right), dot.right, dot.sums), sums);
    }
  }
  return sums;
}

llvm::Value* by_instruction(const DotProduct& dot, const Vec& sums,
                            const std::vector<Vec>& operands) {
  using namespace llvm::Intrinsic;
  Builder& builder = *sums.builder;
  const int lanes = lanes_of(sums.value);
  const bool is_wide = lanes == 16;
  llvm::Type* type = sums.value->getType();
  const auto left = [&](int part) {
    return repeated_in_lanes(builder, operands[2 * part].value, lanes);
  };
  const auto right = [&](int part) { return operands[2 * part + 1].value; };
  const auto accumulate = [&](ID intrinsic, llvm::Type* element) {
    return builder.CreateIntrinsic(type, intrinsic,
                                   {sums.value, as_vector_of(builder, element, left(0)),
                                    as_vector_of(builder, element, right(0))});
  };

  const auto add_pairs = [&](llvm::Value* a, llvm::Value* b) {
    const ID intrinsic = is_wide ? x86_avx512_pmaddw_d_512 : x86_avx2_pmadd_wd;
    return builder.CreateAdd(sums.value, builder.CreateIntrinsic(intrinsic, {}, {a, b}));
  };

  using enum DotProduct::Kind;
  switch (dot.kind) {
    case kVpdpbusd:
      return accumulate(is_wide ? x86_avx512_vpdpbusd_512 : x86_avx512_vpdpbusd_256,
                        builder.getInt32Ty());
    case kVdpbf16ps: return accumulate(x86_avx512bf16_dpbf16ps_512, builder.getBFloatTy());
    case kSdot: return accumulate(aarch64_neon_sdot, builder.getInt8Ty());
    case kBfdot: return accumulate(aarch64_neon_bfdot, builder.getBFloatTy());
    case kVpmaddwd:
      return add_pairs(left(0), convert(operands[1], DType::kInt8, DType::kInt16).value);
    default: break;
  }
  const auto pairs = [&](int part) {
    return builder.CreateIntrinsic(is_wide ? x86_avx512_pmaddubs_w_512 : x86_avx2_pmadd_ub_sw, {},
                                   {left(part), right(part)});
  };
  llvm::Value* first = pairs(0);
  const Vec short_sums = sums.with(builder.CreateAdd(first, pairs(1)));
  return add_pairs(short_sums.value, short_sums.like(1).value);
}

}  // namespace

Vec dot_product(const DotProduct& dot, const Vec& sums, const std::vector<Vec>& operands) {
  return dot.is_native ? sums.with(by_instruction(dot, sums, operands))
                       : by_meaning(dot, sums, operands);
}

}  // namespace fuseline::codegen
