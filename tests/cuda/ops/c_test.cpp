// The operators' C functions on a GPU.
#include <pagedkv/ops_c.h>

#include <array>

#include "cuda/ops/fixture.h"

namespace pagedkv::test {
namespace {

using ThroughC = OperatorTest;

DLTensor int64_tensor(Array& array) {
  MutableTensorView& view = array.view;
  return {view.data,
          {view.device == Device() ? kDLCPU : kDLCUDA, 0},
          static_cast<int32_t>(view.rank),
          {kDLInt, 64, 1},
          view.shape.data(),
          view.strides.data(),
          0};
}

TEST_F(ThroughC, WorkGoesOnTheGivenStreamAndItsFaultIsReportedOnce) {
  Array& src = data(DType::kInt64, {3, 1});
  Array& dst = data(DType::kInt64, {2, 1});
  Array& mapping = indexes({2, 0, 3, 1});
  dst.expect({0, 0}, src, {2, 0});
  const pagedkv_ops_options options{sizeof options, nullptr, stream_};
  const auto swap = [&] {
    const std::array tensors{int64_tensor(src), int64_tensor(dst), int64_tensor(mapping)};
    return pagedkv_ops_swap_blocks(tensors.data(), &tensors[1], 8, &tensors[2], &options);
  };
  place(kGpu);
  ASSERT_EQ(swap(), PAGEDKV_OK) << pagedkv_last_error();
  EXPECT_EQ(pagedkv_ops_synchronize({kDLCUDA, 0}, stream_), PAGEDKV_INVALID_ARGUMENT);
  EXPECT_TRUE(says(pagedkv_last_error(), "swap_blocks: block_mapping[1] has source 3"));
  EXPECT_EQ(pagedkv_ops_synchronize({kDLCUDA, 0}, stream_), PAGEDKV_OK);
  EXPECT_TRUE(hold(&Array::expected));
}

}  // namespace
}  // namespace pagedkv::test
