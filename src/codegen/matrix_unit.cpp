#include "codegen/matrix_unit.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <array>

namespace fuseline::codegen {
namespace {

/// What `ldtilecfg` takes to make all eight registers 16 rows of 64 bytes.
std::array<uint8_t, 64> amx_configuration() {
  constexpr int kPalette = 0;
  constexpr int kRowBytes = 16;
  constexpr int kRows = 48;
  std::array<uint8_t, 64> bytes{};
  bytes[kPalette] = 1;
  for (int number = 0; number < 8; ++number) {
    bytes[kRowBytes + 2 * number] = 64;
    bytes[kRows + number] = 16;
  }
  return bytes;
}

}  // namespace

MatrixUnit::MatrixUnit(Builder& builder, const backend::DotProduct& dot)
    : builder_(builder),
      dot_(dot),
      is_amx_(dot.is_native && dot.kind != backend::DotProduct::Kind::kSmmla),
      sums_type_(builder.type_of(dot.sums, dot.block.rows * dot.block.columns)) {
  if (!is_amx_) return;
  const auto bytes = amx_configuration();
  llvm::Value* configuration =
      llvm::ConstantDataVector::get(builder.getContext(), llvm::ArrayRef<uint8_t>(bytes));
  llvm::Value* space = builder.allocate(configuration->getType());
  builder.CreateStore(configuration, space);
  builder.CreateIntrinsic(llvm::Intrinsic::x86_ldtilecfg, {}, {space});
}

// Registers that stay in use would be saved at each switch of threads.
void MatrixUnit::release() {
  if (is_amx_) builder_.CreateIntrinsic(llvm::Intrinsic::x86_tilerelease, {}, {});
}

/// The blocks of an instruction's operands have as many bytes as that of its sums.
llvm::Value* MatrixUnit::variable(int number) {
  llvm::Value*& space = variables_[number];
  if (!space) space = builder_.allocate(sums_type_);
  return space;
}

llvm::Value* MatrixUnit::row_address(const Block& block, int row) {
  return builder_.CreatePtrAdd(block.pointer,
                               builder_.CreateMul(block.stride_bytes, builder_.getInt64(row)));
}

llvm::Value* MatrixUnit::load_rows(const Block& block, int first, int count) {
  if (count == 1)
    return builder_.CreateAlignedLoad(block.row_type, row_address(block, first), llvm::Align(1));
  llvm::Value* low = load_rows(block, first, count / 2);
  return builder_.concatenate(low, load_rows(block, first + count / 2, count / 2));
}

void MatrixUnit::zero(int sums) {
  if (is_amx_) {
    builder_.CreateIntrinsic(llvm::Intrinsic::x86_tilezero, {}, {builder_.getInt8(sums)});
  } else {
    builder_.CreateStore(llvm::Constant::getNullValue(sums_type_), variable(sums));
  }
}

void MatrixUnit::load(int number, const Block& block) {
  if (is_amx_) {
    builder_.CreateIntrinsic(llvm::Intrinsic::x86_tileloadd64, {},
                             {builder_.getInt8(number), block.pointer, block.stride_bytes});
  } else {
    llvm::Value* rows = load_rows(block, 0, block.rows);
    builder_.CreateStore(builder_.CreateBitCast(rows, sums_type_), variable(number));
  }
}

void MatrixUnit::store(int sums, const Block& block) {
  if (is_amx_) {
    builder_.CreateIntrinsic(llvm::Intrinsic::x86_tilestored64, {},
                             {builder_.getInt8(sums), block.pointer, block.stride_bytes});
    return;
  }
  llvm::Value* all = builder_.CreateLoad(sums_type_, variable(sums));
  for (int row = 0; row < block.rows; ++row) {
    builder_.CreateAlignedStore(builder_.slice(all, row * dot_.block.columns, dot_.block.columns),
                                row_address(block, row), llvm::Align(1));
  }
}

void MatrixUnit::multiply(int sums, int left, int right) {
  using namespace llvm::Intrinsic;
  if (!dot_.is_native) return multiply_by_meaning(sums, left, right);
  if (is_amx_) {
    builder_.CreateIntrinsic(
        is_floating(dot_.sums) ? x86_tdpbf16ps : x86_tdpbusd, {},
        {builder_.getInt8(sums), builder_.getInt8(left), builder_.getInt8(right)});
    return;
  }
  const auto words = [&](int number) { return builder_.CreateLoad(sums_type_, variable(number)); };
  const auto bytes = [&](llvm::Value* value) {
    return builder_.CreateBitCast(value, builder_.type_of(DType::kInt8, 16));
  };
  // This instruction wants the eight steps of a column together, where a panel has four.
  llvm::Value* columns = bytes(builder_.CreateShuffleVector(words(right), {0, 2, 1, 3}));
  llvm::Value* rows = bytes(words(left));
  builder_.CreateStore(
      builder_.CreateIntrinsic(sums_type_, aarch64_neon_smmla, {words(sums), rows, columns}),
      variable(sums));
}

void MatrixUnit::multiply_by_meaning(int sums, int left, int right) {
  const auto address = [&](int number, DType dtype, const Vec& index) {
    return builder_.CreateGEP(builder_.type_of(dtype), variable(number), index.value);
  };
  const auto element = [&](int number, DType dtype, const Vec& index) {
    llvm::Value* loaded =
        builder_.CreateLoad(builder_.type_of(dtype), address(number, dtype, index));
    return convert(index.with(loaded), dtype, dot_.sums);
  };
  const auto loop = [&](int count, const auto& body) {
    builder_.loop(builder_.getInt64(0), builder_.getInt64(count),
                  [&](llvm::Value* index) { body(Vec{&builder_, index}); });
  };

  const int interleave = dot_.interleave();
  const int columns = dot_.block.columns;
  loop(dot_.block.rows, [&](const Vec& row) {
    loop(dot_.operand_vectors(), [&](const Vec& word) {
      loop(columns, [&](const Vec& column) {
        Vec sum = element(sums, dot_.sums, row * columns + column);
        for (int k = 0; k < interleave; ++k) {
          const Vec factor = element(left, dot_.left, row * dot_.k_step + word * interleave + k);
          sum = fma(factor, element(right, dot_.right, (word * columns + column) * interleave + k),
                    sum);
        }
        builder_.CreateStore(sum.value, address(sums, dot_.sums, row * columns + column));
      });
    });
  });
}

}  // namespace fuseline::codegen
