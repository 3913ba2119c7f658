// Known answers for the instructions that the shim implements. On a GPU, the same tests check the
// shim's reading of the manual.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "backend/cuda/codec.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ptx.cuh"
#include "cuda/device_array.h"
#include "cuda/ops/float8.h"

namespace pagedkv::test {
namespace {

using cuda::kAllLanes;
namespace ptx = cuda::ptx;

template <class T>
struct Product {
  const T* a;  // [16, 16]
  const T* b;  // [16, 16], by column unless `b_by_row`.
  bool b_by_row;
  float* c;  // [16, 16]
};

template <class T>
__global__ void multiply(Product<T> p) {
  T* a = reinterpret_cast<T*>(ptx::shared_memory());
  T* b = a + 256;
  const int lane = threadIdx.x;
  ptx::copy_async<16>(a + lane * 8, p.a + lane * 8, true);
  ptx::copy_async<8>(b + lane * 4, p.b + lane * 4, true);
  ptx::copy_async<8>(b + 128 + lane * 4, p.b + 128 + lane * 4, true);
  ptx::wait_for_copies();
  __syncwarp();

  uint32_t left[4];
  uint32_t right[4];
  ptx::load_matrices(left, a + lane % 16 * 16 + lane / 16 * 8);
  if (p.b_by_row) {
    ptx::load_transposed(right, b + lane % 16 * 16 + lane / 16 * 8);
  } else {
    ptx::load_matrices(right, b + (lane / 16 * 8 + lane % 8) * 16 + lane / 8 % 2 * 8);
  }
  for (int side = 0; side < 2; ++side) {
    float sums[4] = {1000, 1000, 1000, 1000};
    ptx::multiply_add<T>(sums, left, right[2 * side], right[2 * side + 1]);
    for (int i = 0; i < 4; ++i) {
      p.c[(lane / 4 + i / 2 * 8) * 16 + side * 8 + lane % 4 * 2 + i % 2] = sums[i];
    }
  }
}

template <class T>
void check_product(bool b_by_row) {
  const auto a_at = [](int m, int k) { return static_cast<float>((m * 37 + k * k * 5) % 61 - 30); };
  const auto b_at = [](int k, int n) { return static_cast<float>((k * 11 + n * n * 3) % 53) / 4; };
  std::vector<T> a(256);
  std::vector<T> b(256);
  std::vector<float> expected(256, 1000);
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j) {
      a[i * 16 + j] = T(a_at(i, j));
      b[i * 16 + j] = T(b_by_row ? b_at(i, j) : b_at(j, i));
      for (int k = 0; k < 16; ++k) expected[i * 16 + j] += a_at(i, k) * b_at(k, j);
    }
  }
  const DeviceArray<T> left(a);
  const DeviceArray<T> right(b);
  const DeviceArray<float> c(256);
  cuda::launch(multiply<T>, {1, 32, 1024}, nullptr,
               Product<T>{left.data(), right.data(), b_by_row, c.data()});
  EXPECT_EQ(c.read(), expected);
}

TEST(Instructions, TensorCoresGiveThePlainProduct) {
  for (const bool b_by_row : {false, true}) {
    check_product<__half>(b_by_row);
    check_product<__nv_bfloat16>(b_by_row);
  }
}

/// Takes 1 and -1 further from zero, by three quarters of float32's spacing there.
__global__ void add_a_little(float* out) {
  const uint32_t one = threadIdx.x % 4 == 0 ? 0x3F80 : 0;  // In bfloat16, as is 3 x 2^-25.
  const uint32_t a[4] = {one, one | 0x8000, 0, 0};
  float sums[4] = {1, 1, -1, -1};
  ptx::multiply_add<__nv_bfloat16>(sums, a, 0x33C0, 0);
  if (threadIdx.x > 0) return;
  out[0] = sums[0];
  out[1] = sums[2];
}

TEST(Instructions, TensorCoresTruncateTheirSums) {
  const DeviceArray<float> out(2);
  cuda::launch(add_a_little, {1, 32, 0}, nullptr, out.data());
  EXPECT_EQ(out.read(), (std::vector{1.0F, -1.0F}));
}

/// Each lane takes four consecutive codes, and widens them in both ways where the chip has two.
__global__ void widen_codes(float* out) {
  using Codec = cuda::Codec<Format::kFloat8E4M3>;
  const uint32_t word = threadIdx.x * 0x04040404 + 0x03020100;
  for (int i = 0; i < 2; ++i) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
    const uint32_t pairs[2] = {Codec::widen(word, i), Codec::widen(word, i)};
#else
    const uint32_t pairs[2] = {Codec::widen(word, i), Codec::convert(word, i)};
#endif
    for (int way = 0; way < 2; ++way) {
      const auto pair = cuda::bits_as<__half2>(pairs[way]);
      out[256 * way + 4 * threadIdx.x + i] = __half2float(pair.x);
      out[256 * way + 4 * threadIdx.x + i + 2] = __half2float(pair.y);
    }
  }
}

TEST(Instructions, EveryE4M3CodeWidensToItsValue) {
  const DeviceArray<float> out(512);
  cuda::launch(widen_codes, {1, 64, 0}, nullptr, out.data());
  const std::vector<float> widened = out.read();
  const Float8 e4m3(true);
  for (int i = 0; i < 512; ++i) {
    const float actual = widened[i];
    const float expected = e4m3.value(static_cast<uint8_t>(i));
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(actual) : actual == expected)
        << i << " gives " << actual;
  }
}

__global__ void sum_block(int* out) {
  int* partial = reinterpret_cast<int*>(ptx::shared_memory());
  int sum = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = partial[0] + partial[1] + partial[2] + partial[3];
}

TEST(Instructions, BlocksReduceThroughShufflesAndABarrier) {
  const DeviceArray<int> out(5);
  cuda::launch(sum_block, {5, 128, 16}, nullptr, out.data());
  EXPECT_EQ(out.read(), (std::vector{8128, 24512, 40896, 57280, 73664}));
}

}  // namespace
}  // namespace pagedkv::test
