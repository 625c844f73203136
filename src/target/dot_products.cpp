#include "target/dot_products.h"

namespace fuseline::backend {
namespace {

using enum DType;
using enum DotProduct::Kind;

constexpr DotProduct kVnni{kVpdpbusd, "vpdpbusd", kUInt8, kInt8, kInt32, 4};

/// Two `vpmaddubsw` are added in 16 bits, so that they share the `vpmaddwd` that widens them.
constexpr DotProduct kBytePairs{.kind = kVpmaddubsw,
                                .name = "vpmaddubsw",
                                .left = kUInt8,
                                .right = kInt8,
                                .sums = kInt32,
                                .k_step = kBoundedRun,
                                .per_cycle = 1,
                                .latency = 2,
                                .temporaries = 4,
                                .needs_bounded_weights = true};

/// It takes any weights, which are widened to 16 bits as they are loaded.
constexpr DotProduct kWordPairs{.kind = kVpmaddwd,
                                .name = "vpmaddwd",
                                .left = kInt16,
                                .right = kInt8,
                                .sums = kInt32,
                                .k_step = 2,
                                .latency = 1,
                                .temporaries = 2};

constexpr Extension kExtensions[] = {
    {"avx2", "vnni", "avxvnni", kVnni},
    {"avx2", "", "", kBytePairs},
    {"avx2", "", "", kWordPairs},
    {"avx512", "vnni", "avx512vnni", kVnni},
    {"avx512", "", "", kBytePairs},
    {"avx512", "", "", kWordPairs},
    {"avx512", "bf16", "avx512bf16", {kVdpbf16ps, "vdpbf16ps", kBFloat16, kBFloat16, kFloat32, 2}},
    {"neon", "dotprod", "dotprod", {kSdot, "sdot", kInt8, kInt8, kInt32, 4}},
    {"neon", "bf16", "bf16", {kBfdot, "bfdot", kBFloat16, kBFloat16, kFloat32, 2}},
};

}  // namespace

DotProduct DotProduct::multiply_add(DType dtype) {
  if (is_floating(dtype)) return {kMultiplyAdd, "fma", dtype, dtype, dtype};
  // Integers multiply and then add, and only the addition waits for the sums.
  return {kMultiplyAdd, "multiply-add", dtype, dtype, dtype, 1, 1, 1};
}

std::span<const Extension> extensions() { return kExtensions; }

}  // namespace fuseline::backend
