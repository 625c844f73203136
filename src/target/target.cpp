#include "target/target.h"

#include "fuseline/support/error.h"

namespace fuseline::backend {
namespace {

using enum DType;

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

/// Floats have a fused multiply-add. Integers multiply and then add, and only the add waits for the
/// sums.
constexpr DotProduct kMultiplyAdds[] = {
    {.operands = kFloat32, .sums = kFloat32, .k_step = 1, .per_cycle = 2, .latency = 4},
    {.operands = kFloat64, .sums = kFloat64, .k_step = 1, .per_cycle = 2, .latency = 4},
    {.operands = kInt64, .sums = kInt64, .k_step = 1, .per_cycle = 1, .latency = 1},
    {.operands = kInt32, .sums = kInt32, .k_step = 1, .per_cycle = 1, .latency = 1},
    {.operands = kInt16, .sums = kInt16, .k_step = 1, .per_cycle = 1, .latency = 1},
    {.operands = kInt8, .sums = kInt8, .k_step = 1, .per_cycle = 1, .latency = 1},
    {.operands = kUInt8, .sums = kUInt8, .k_step = 1, .per_cycle = 1, .latency = 1},
};

/// The caches and cores are those of a small server. They count where the machine is not known, as
/// in a built library.
constexpr Target kTargets[] = {
    {.name = "avx2",
     .vector_bytes = 32,
     .vector_registers = 16,
     .has_lane_masks = false,
     .has_vector_ldexp = false,
     .caches = {32 * kKiB, 512 * kKiB, 32 * kMiB},
     .l3_bytes_per_cycle = 16,
     .memory_bytes_per_cycle = 6,
     .cores = 8,
     .dot_products = kMultiplyAdds},
    {.name = "avx512",
     .vector_bytes = 64,
     .vector_registers = 32,
     .has_lane_masks = true,
     .has_vector_ldexp = true,
     .caches = {32 * kKiB, 1 * kMiB, 32 * kMiB},
     .l3_bytes_per_cycle = 32,
     .memory_bytes_per_cycle = 12,
     .cores = 8,
     .dot_products = kMultiplyAdds},
    {.name = "neon",
     .vector_bytes = 16,
     .vector_registers = 32,
     .has_lane_masks = false,
     .has_vector_ldexp = false,
     .caches = {64 * kKiB, 1 * kMiB, 32 * kMiB},
     .l3_bytes_per_cycle = 8,
     .memory_bytes_per_cycle = 3,
     .cores = 8,
     .dot_products = kMultiplyAdds},
};

}  // namespace

Target Target::named(std::string_view name) {
  for (const Target& target : kTargets) {
    if (target.name == name) return target;
  }
  fail("FUSELINE_ISA must be 'avx2', 'avx512', 'neon' or unset, not '{}'", name);
}

const DotProduct& Target::dot_product(DType operands) const {
  for (const DotProduct& row : dot_products) {
    if (row.operands == operands) return row;
  }
  fail<InternalError>("the target {} has no dot product of {}", name, name_of(operands));
}

int Target::multiply_adds_per_cycle(DType operands) const {
  const DotProduct& row = dot_product(operands);
  return lanes(row.sums) * row.k_step * row.per_cycle;
}

}  // namespace fuseline::backend
