// Runs an operator on the CPU and on a GPU, and compares every byte with what plain indexing gave.
#pragma once

#include <gtest/gtest.h>
#include <pagedkv/pagedkv.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "cuda/device_array.h"
#include "support/numbers.h"

namespace pagedkv::test {

using Ints = std::vector<int64_t>;
using Bytes = std::vector<std::byte>;

/// A tensor, in memory no larger than it needs, and what that memory should hold after the call.
struct Array {
  MutableTensorView layout;  ///< Without data.
  int64_t origin = 0;
  bool small = false;  ///< Indexes, lengths or scales.
  Bytes before;
  Bytes expected;

  MutableTensorView view;  ///< For the call that is being made.
  Bytes host;
  std::unique_ptr<DeviceArray<std::byte>> gpu;

  [[nodiscard]] int64_t size(size_t axis) const { return layout.shape[axis]; }
  [[nodiscard]] int64_t offset(const Ints& index) const;
  void set(const Ints& index, const void* element);
  void expect(const Ints& index, const Array& source, const Ints& source_index);
  void expect_zero(const Ints& index);
};

/// Where the small tensors of a call on a GPU lie.
enum class Small : uint8_t { kHost, kGpu, kEven, kOdd };

class OperatorTest : public testing::Test {
 protected:
  using Call = std::function<void(const ops::Options&)>;

  void SetUp() override;
  void TearDown() override;

  /// Random bytes, gaps included. The axes nest in memory as `order` lists them, outermost first;
  /// `padding` follows each step of the outermost, and `skew` precedes the first element.
  Array& data(DType dtype, const Ints& shape, int64_t padding = 0, int64_t skew = 0,
              Ints order = {});
  /// With gaps between the entries.
  Array& indexes(const Ints& values, DType dtype = DType::kInt64, Ints shape = {});
  Array& scales(const std::vector<float>& values);
  void clear() { arrays_.clear(); }

  /// The call must give what is expected: on the CPU, and on a GPU with each kind of `Small`.
  void check(const Call& call);
  /// With the small tensors on the host, it must be refused at once and write nothing. With them on
  /// the GPU, `synchronize` must report `message` once. Unless `racy`, it gives what is expected.
  void check_fault(const Call& call, const std::string& message, bool racy = false);

  /// Gives every array a fresh view.
  void place(Device device, Small small = Small::kGpu);
  testing::AssertionResult hold(Bytes Array::*wanted);
  Bytes read(const Array& array);
  /// The message of the InvalidArgument that `body` throws.
  static std::string refusal(const std::function<void()>& body);
  static testing::AssertionResult says(const std::string& message, const std::string& part);

  static constexpr Device kGpu = Device::cuda();
  cudaStream_t stream_ = nullptr;
  Random random_{1};

 private:
  std::list<Array> arrays_;
};

/// Calls `body` with each index of `shape`, in row-major order.
void for_each_index(const Ints& shape, const std::function<void(const Ints&)>& body);

/// `count` different numbers below `limit`.
Ints distinct(Random& random, int64_t count, int64_t limit);

}  // namespace pagedkv::test
