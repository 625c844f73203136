#include "packing/weight_store.h"

#include <gtest/gtest.h>

namespace fuseline::backend {
namespace {

const Tensor kMatrix = Tensor::from(DType::kInt32, {2, 3}, {1, 2, 3, 4, 5, 6});

TEST(WeightStore, PadsTheLastPanelWithZeros) {
  const Packing packing{{{kMatrix}}, 0, 2};
  const Tensor panels = WeightStore().find_or_pack(packing, 1).panels;
  const auto* data = static_cast<const int32_t*>(panels.data());
  EXPECT_EQ(panels.sizes(), packing.sizes());
  EXPECT_EQ(std::vector(data, data + panels.numel()), (std::vector{1, 2, 4, 5, 3, 0, 6, 0}));
}

TEST(WeightStore, SharesEqualRequestsOfItsOwn) {
  WeightStore store;
  const Tensor panels = store.find_or_pack({{{kMatrix}}, 0, 2}, 1).panels;
  EXPECT_EQ(store.find_or_pack({{{kMatrix}}, 0, 2}, 1).panels.data(), panels.data());
  EXPECT_NE(store.find_or_pack({{{kMatrix}}, 0, 4}, 1).panels.data(), panels.data());
  EXPECT_NE(WeightStore().find_or_pack({{{kMatrix}}, 0, 2}, 1).panels.data(), panels.data());
}

}  // namespace
}  // namespace fuseline::backend
