// The matrix instructions. See `dot_product.h`.
//
// AMX's registers are vectors here too, which are cast as they meet an instruction. LLVM removes
// those casts, and configures and releases the registers around each kernel.

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include "codegen/dot_product.h"

namespace fuseline::codegen {
namespace {

using backend::DotProduct;
using namespace llvm::Intrinsic;

constexpr int kAmxRowBytes = 64;

bool is_on_amx(const DotProduct& dot) {
  return dot.is_native && dot.kind != DotProduct::Kind::kSmmla;
}

llvm::Value* as_amx_register(const Vec& x) {
  return x.builder->CreateIntrinsic(x86_cast_vector_to_tile, {x.value->getType()}, {x.value});
}

llvm::Value* from_amx_register(Builder& builder, llvm::Value* value, llvm::Type* type) {
  return builder.CreateIntrinsic(x86_cast_tile_to_vector, {type}, {value});
}

llvm::Value* row_address(Builder& builder, const Block& block, int row) {
  return builder.CreatePtrAdd(block.pointer,
                              builder.CreateMul(block.stride_bytes, builder.getInt64(row)));
}

llvm::Value* load_rows(Builder& builder, const Block& block, int first, int count) {
  if (count == 1)
    return builder.CreateAlignedLoad(block.row_type, row_address(builder, block, first), llvm::Align(1));
  llvm::Value* low = load_rows(builder, block, first, count / 2);
  return builder.concatenate(low, load_rows(builder, block, first + count / 2, count / 2));
}

/// The blocks are too large to unroll, so this walks over copies of them on the stack.
Vec product_by_meaning(const DotProduct& dot, const Vec& sums, const Vec& left, const Vec& right) {
  Builder& builder = *sums.builder;
  const auto on_stack = [&](const Vec& x) {
    llvm::Value* space = builder.allocate(x.value->getType());
    builder.CreateStore(x.value, space);
    return space;
  };
  llvm::Value* lefts = on_stack(left);
  llvm::Value* rights = on_stack(right);
  llvm::Value* totals = on_stack(sums);
  const auto at = [&](llvm::Value* space, DType dtype, const Vec& index) {
    return builder.CreateGEP(builder.type_of(dtype), space, index.value);
  };
  const auto element = [&](llvm::Value* space, DType dtype, const Vec& index) {
    llvm::Value* loaded = builder.CreateLoad(builder.type_of(dtype), at(space, dtype, index));
    return convert(sums.with(loaded), dtype, dot.sums);
  };
  const auto loop = [&](int count, const auto& body) {
    builder.loop(builder.getInt64(0), builder.getInt64(count),
                 [&](llvm::Value* index) { body(sums.with(index)); });
  };

  const int interleave = dot.interleave();
  loop(dot.block.rows, [&](const Vec& row) {
    loop(dot.block.columns, [&](const Vec& column) {
      const Vec place = row * dot.block.columns + column;
      loop(dot.k_step / interleave, [&](const Vec& word) {
        Vec sum = element(totals, dot.sums, place);
        for (int k = 0; k < interleave; ++k) {
          sum = fma(
              element(lefts, dot.left, row * dot.k_step + word * interleave + k),
              element(rights, dot.right, (word * dot.block.columns + column) * interleave + k), sum);
        }
        builder.CreateStore(sum.value, at(totals, dot.sums, place));
      });
    });
  });
  return sums.with(builder.CreateLoad(sums.value->getType(), totals));
}

}  // namespace

llvm::Value* load_block(Builder& builder, const DotProduct& dot, const Block& block) {
  if (!is_on_amx(dot)) return load_rows(builder, block, 0, block.rows);
  llvm::Value* loaded = builder.CreateIntrinsic(x86_tileloadd64_internal, {},
                                                {builder.getInt16(block.rows),
                                                 builder.getInt16(kAmxRowBytes), block.pointer,
                                                 block.stride_bytes});
  const auto* row = llvm::cast<llvm::FixedVectorType>(block.row_type);
  return from_amx_register(
      builder, loaded,
      llvm::FixedVectorType::get(row->getElementType(), block.rows * row->getNumElements()));
}

void store_block(const DotProduct& dot, const Block& block, const Vec& sums) {
  Builder& builder = *sums.builder;
  if (is_on_amx(dot)) {
    builder.CreateIntrinsic(x86_tilestored64_internal, {},
                            {builder.getInt16(block.rows), builder.getInt16(kAmxRowBytes),
                             block.pointer, block.stride_bytes, as_amx_register(sums)});
    return;
  }
  for (int row = 0; row < block.rows; ++row) {
    builder.CreateAlignedStore(
        builder.slice(sums.value, row * dot.block.columns, dot.block.columns),
        row_address(builder, block, row), llvm::Align(1));
  }
}

Vec matrix_product(const DotProduct& dot, const Vec& sums, const Vec& left, const Vec& right) {
  Builder& builder = *sums.builder;
  llvm::Type* type = sums.value->getType();
  if (!dot.is_native) return product_by_meaning(dot, sums, left, right);
  if (is_on_amx(dot)) {
    llvm::Value* bytes = builder.getInt16(kAmxRowBytes);
    llvm::Value* result = builder.CreateIntrinsic(
        is_floating(dot.sums) ? x86_tdpbf16ps_internal : x86_tdpbusd_internal, {},
        {builder.getInt16(dot.block.rows), bytes, bytes, as_amx_register(sums),
         as_amx_register(left), as_amx_register(right)});
    return sums.with(from_amx_register(builder, result, type));
  }

  // This instruction wants the eight steps of a column together, where a panel has four.
  llvm::Value* by_column =
      builder.CreateShuffleVector(builder.CreateBitCast(right.value, type), {0, 2, 1, 3});
  return sums.with(builder.CreateIntrinsic(
      type, aarch64_neon_smmla,
      {sums.value, left.value, builder.CreateBitCast(by_column, right.value->getType())}));
}

}  // namespace fuseline::codegen
