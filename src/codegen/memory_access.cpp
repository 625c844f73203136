#include "codegen/memory_access.h"

#include <bit>

namespace fuseline::codegen {
namespace {

/// Up to this stride, whole vectors and shuffles beat a gather.
constexpr int64_t kMaxShuffledStride = 4;

llvm::Align alignment(const Access& access) { return llvm::Align(size_of(access.dtype)); }

/// The number of active lanes, or -1 if that is not known until run time.
int known_active(const Access& access) {
  const auto* count = llvm::dyn_cast<llvm::ConstantInt>(access.active);
  return count ? static_cast<int>(count->getSExtValue()) : -1;
}

llvm::Value* mask(Builder& builder, const Access& access) {
  llvm::Value* count = builder.CreateTrunc(access.active, builder.getInt32Ty());
  return builder.CreateICmpSLT(ramp(builder, DType::kInt32, access.lanes),
                               builder.broadcast(count, access.lanes));
}

llvm::Value* element(Builder& builder, const Access& access, llvm::Value* offset) {
  return builder.CreateGEP(stored_type(builder, access.dtype), access.pointer, offset);
}

llvm::Value* pointers(Builder& builder, const Access& access) {
  if (access.stride == 0) return access.pointer;
  return element(builder, access, ramp(builder, DType::kInt64, access.lanes, access.stride));
}

llvm::Value* load_run(Builder& builder, const Access& access, int64_t first, int count) {
  llvm::Type* type = llvm::FixedVectorType::get(stored_type(builder, access.dtype), count);
  return builder.CreateAlignedLoad(type, element(builder, access, builder.getInt64(first)),
                                   alignment(access));
}

/// Calls `piece` on runs of powers of two that make up the active lanes. Masks are slow without
/// AVX-512, so a tail of known length is done in these.
void for_each_piece(int active, const std::function<void(int, int)>& piece) {
  for (int first = 0; first < active;) {
    const auto count = static_cast<int>(std::bit_floor(static_cast<unsigned>(active - first)));
    piece(first, count);
    first += count;
  }
}

/// `result`, with the lanes for which `source` gives a lane of `other` taken from that.
llvm::Value* blend(Builder& builder, llvm::Value* result, llvm::Value* other,
                   const std::function<int64_t(int)>& source) {
  const int lanes = lanes_of(result);
  std::vector<int> picks;
  for (int lane = 0; lane < lanes; ++lane) {
    const int64_t pick = source(lane);
    picks.push_back(pick >= 0 && pick < lanes_of(other) ? lanes + static_cast<int>(pick) : lane);
  }
  return builder.CreateShuffleVector(result, builder.slice(other, 0, lanes), picks);
}

llvm::Value* load_vector(Builder& builder, const Access& access) {
  llvm::Type* type = stored_type(builder, access.dtype, access.lanes);
  llvm::Value* result = llvm::Constant::getNullValue(type);
  const int active = known_active(access);
  const int64_t stride = access.stride;

  if (active == access.lanes && stride != 0 && std::abs(stride) <= kMaxShuffledStride) {
    // The last run steps back, so as not to pass the last element.
    const int64_t reach = stride * (access.lanes - 1);
    const int64_t last = std::max<int64_t>(reach, 0) - access.lanes + 1;
    for (int64_t run = 0; run < std::abs(stride); ++run) {
      const int64_t first = std::min(std::min<int64_t>(reach, 0) + run * access.lanes, last);
      llvm::Value* elements = load_run(builder, access, first, access.lanes);
      result = stride == 1 ? elements : blend(builder, result, elements, [&](int lane) {
        return lane * stride - first;
      });
    }
    return result;
  }
  if (stride != 1) {
    return builder.CreateMaskedGather(type, pointers(builder, access), alignment(access),
                                      mask(builder, access), result);
  }
  if (active < 0 || builder.target.has_lane_masks) {
    return builder.CreateMaskedLoad(type, access.pointer, alignment(access), mask(builder, access),
                                    result);
  }
  for_each_piece(active, [&](int first, int count) {
    result = blend(builder, result, load_run(builder, access, first, count),
                   [&](int lane) { return lane - first; });
  });
  return result;
}

}  // namespace

llvm::Type* stored_type(Builder& builder, DType dtype, int lanes) {
  return builder.type_of(dtype == DType::kBool ? DType::kUInt8 : dtype, lanes);
}

llvm::Value* ramp(Builder& builder, DType dtype, int lanes, int64_t step) {
  std::vector<llvm::Constant*> values;
  values.reserve(lanes);
  for (int lane = 0; lane < lanes; ++lane) {
    values.push_back(llvm::ConstantInt::getSigned(builder.type_of(dtype), lane * step));
  }
  return llvm::ConstantVector::get(values);
}

llvm::Value* load(Builder& builder, const Access& access) {
  llvm::Value* value = access.lanes == 1
                           ? builder.CreateAlignedLoad(stored_type(builder, access.dtype),
                                                       access.pointer, alignment(access))
                           : load_vector(builder, access);
  return access.dtype == DType::kBool ? builder.CreateIsNotNull(value) : value;
}

void store(Builder& builder, const Access& access, llvm::Value* value) {
  value = builder.CreateZExt(builder.broadcast(value, access.lanes),
                             stored_type(builder, access.dtype, access.lanes));
  const int active = known_active(access);
  if (access.lanes == 1 || (access.stride == 1 && active == access.lanes)) {
    builder.CreateAlignedStore(value, access.pointer, alignment(access));
  } else if (access.stride != 0 && access.stride != 1 && active >= 0) {
    for (int lane = 0; lane < active; ++lane) {
      builder.CreateStore(builder.CreateExtractElement(value, lane),
                          element(builder, access, builder.getInt64(lane * access.stride)));
    }
  } else if (access.stride != 1) {
    builder.CreateMaskedScatter(value, pointers(builder, access), alignment(access),
                                mask(builder, access));
  } else if (active < 0 || builder.target.has_lane_masks) {
    builder.CreateMaskedStore(value, access.pointer, alignment(access), mask(builder, access));
  } else {
    for_each_piece(active, [&](int first, int count) {
      builder.CreateAlignedStore(builder.slice(value, first, count),
                                 element(builder, access, builder.getInt64(first)),
                                 alignment(access));
    });
  }
}

}  // namespace fuseline::codegen
