#include "target/dot_products.h"

#include <algorithm>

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

/// AMX has eight registers of 16 rows by 64 bytes. Four hold sums, and two each operand.
constexpr DotProduct amx(DotProduct::Kind kind, std::string_view name, DType left, DType right,
                         DType sums) {
  return {.kind = kind,
          .name = name,
          .left = left,
          .right = right,
          .sums = sums,
          .k_step = 64 / size_of(left),
          .per_cycle = 1,
          .latency = 1,
          .block = {16, 16},
          .tile = {32, 32}};
}

constexpr DotProduct kI8mm{.kind = kSmmla,
                           .name = "smmla",
                           .left = kInt8,
                           .right = kInt8,
                           .sums = kInt32,
                           .k_step = 8,
                           .block = {2, 2},
                           .tile = {6, 16}};

constexpr Extension kExtensions[] = {
    {"avx2", "vnni", "avxvnni", kVnni},
    {"avx2", "", "", kBytePairs},
    {"avx2", "", "", kWordPairs},
    {"avx512", "amx", "amx-int8", amx(kTdpbusd, "tdpbusd", kUInt8, kInt8, kInt32)},
    {"avx512", "amx", "amx-bf16", amx(kTdpbf16ps, "tdpbf16ps", kBFloat16, kBFloat16, kFloat32)},
    {"avx512", "vnni", "avx512vnni", kVnni},
    {"avx512", "", "", kBytePairs},
    {"avx512", "", "", kWordPairs},
    {"avx512", "bf16", "avx512bf16", {kVdpbf16ps, "vdpbf16ps", kBFloat16, kBFloat16, kFloat32, 2}},
    {"neon", "i8mm", "i8mm", kI8mm},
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

const DotProduct& row_of(DotProduct::Kind kind) {
  const auto kind_of = [](const Extension& extension) { return extension.dot.kind; };
  return std::ranges::find(kExtensions, kind, kind_of)->dot;
}

}  // namespace fuseline::backend
