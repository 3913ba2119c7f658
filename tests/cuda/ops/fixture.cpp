#include "cuda/ops/fixture.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace pagedkv::test {
namespace {

int64_t element_bytes(DType dtype) {
  using enum DType;
  if (dtype == kInt64) return 8;
  if (dtype == kInt32 || dtype == kFloat32) return 4;
  return dtype == kFloat16 || dtype == kBFloat16 ? 2 : 1;
}

}  // namespace

int64_t Array::offset(const Ints& index) const {
  return origin + element_bytes(layout.dtype) * std::inner_product(index.begin(), index.end(),
                                                                   layout.strides.begin(),
                                                                   int64_t{0});
}

void Array::set(const Ints& index, const void* element) {
  for (Bytes* bytes : {&before, &expected}) {
    std::memcpy(&bytes->at(offset(index)), element, element_bytes(layout.dtype));
  }
}

void Array::expect(const Ints& index, const Array& source, const Ints& source_index) {
  std::memcpy(&expected.at(offset(index)), &source.before.at(source.offset(source_index)),
              element_bytes(layout.dtype));
}

void Array::expect_zero(const Ints& index) {
  std::memset(&expected.at(offset(index)), 0, element_bytes(layout.dtype));
}

void OperatorTest::SetUp() { must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }

void OperatorTest::TearDown() {
  EXPECT_NO_THROW(ops::synchronize(kGpu, stream_));
  must(cudaStreamDestroy(stream_));
}

Array& OperatorTest::data(DType dtype, const Ints& shape, int64_t padding, int64_t skew,
                          Ints order) {
  for (auto axis = std::ssize(order); axis < std::ssize(shape); ++axis) order.push_back(axis);
  Ints strides(shape.size());
  int64_t count = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = count + (i == 0 ? padding : 0);
    count = strides[order[i]] * shape[order[i]] - (i == 0 ? padding : 0);
  }
  Array& array = arrays_.emplace_back();
  array.layout = MutableTensorView(nullptr, dtype, shape, strides);
  array.origin = skew * element_bytes(dtype);
  array.before.resize(array.origin + std::max<int64_t>(count, 1) * element_bytes(dtype));
  for (size_t i = 0; i < array.before.size(); i += 8) {
    const uint64_t bits = random_.bits();
    std::memcpy(&array.before[i], &bits, std::min<size_t>(8, array.before.size() - i));
  }
  array.expected = array.before;
  return array;
}

Array& OperatorTest::indexes(const Ints& values, DType dtype, Ints shape) {
  if (shape.empty()) shape = {std::ssize(values)};
  Array& array = data(dtype, shape, 1);
  array.small = true;
  size_t next = 0;
  for_each_index(shape, [&](const Ints& index) {
    const int64_t wide = values.at(next++);
    const auto narrow = static_cast<int32_t>(wide);
    array.set(index, dtype == DType::kInt32 ? static_cast<const void*>(&narrow) : &wide);
  });
  return array;
}

Array& OperatorTest::scales(const std::vector<float>& values) {
  Array& array = data(DType::kFloat32, {std::ssize(values)}, 1);
  array.small = true;
  for (int64_t i = 0; const float value : values) array.set({i++}, &value);
  return array;
}

void OperatorTest::place(Device device, Small small) {
  for (int smalls = 0; Array & array : arrays_) {
    const Small by_turns = array.small && smalls++ % 2 == 0 ? Small::kEven : Small::kOdd;
    const bool on_gpu =
        device == kGpu && (!array.small || small == Small::kGpu || small == by_turns);
    array.host = array.before;
    array.gpu = on_gpu ? std::make_unique<DeviceArray<std::byte>>(array.before) : nullptr;
    array.view = array.layout.on(on_gpu ? kGpu : Device());
    array.view.data = (on_gpu ? array.gpu->data() : array.host.data()) + array.origin;
  }
}

Bytes OperatorTest::read(const Array& array) {
  return array.gpu ? array.gpu->read(stream_) : array.host;
}

testing::AssertionResult OperatorTest::hold(Bytes Array::*wanted) {
  for (int number = 0; const Array& array : arrays_) {
    const Bytes bytes = read(array);
    if (std::memcmp(bytes.data(), (array.*wanted).data(), bytes.size()) != 0) {
      const auto [got, want] = std::ranges::mismatch(bytes, array.*wanted);
      return testing::AssertionFailure()
             << "byte " << got - bytes.begin() << " of array " << number << " is "
             << std::to_integer<int>(*got) << ", not " << std::to_integer<int>(*want);
    }
    ++number;
  }
  return testing::AssertionSuccess();
}

void OperatorTest::check(const Call& call) {
  place(Device());
  call({});
  ASSERT_TRUE(hold(&Array::expected)) << "on the CPU";
  const bool several = std::ranges::count_if(arrays_, &Array::small) > 1;
  for (const Small small : {Small::kHost, Small::kGpu, Small::kEven, Small::kOdd}) {
    if (small == Small::kEven && !several) break;
    place(kGpu, small);
    call({.stream = stream_});
    ops::synchronize(kGpu, stream_);
    ASSERT_TRUE(hold(&Array::expected))
        << "with small tensors placed as " << static_cast<int>(small);
  }
}

void OperatorTest::check_fault(const Call& call, const std::string& message, bool racy) {
  SCOPED_TRACE(message);
  place(kGpu, Small::kHost);
  EXPECT_THROW(call({.stream = stream_}), InvalidArgument);
  EXPECT_TRUE(hold(&Array::before));
  place(kGpu, Small::kGpu);
  call({.stream = stream_});
  EXPECT_TRUE(says(refusal([&] { ops::synchronize(kGpu, stream_); }), message));
  EXPECT_NO_THROW(ops::synchronize(kGpu, stream_));
  if (!racy) {
    EXPECT_TRUE(hold(&Array::expected));
  }
}

std::string OperatorTest::refusal(const std::function<void()>& body) {
  try {
    body();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "(not refused)";
}

testing::AssertionResult OperatorTest::says(const std::string& message, const std::string& part) {
  return testing::AssertionResult(message.find(part) != std::string::npos) << message;
}

void for_each_index(const Ints& shape, const std::function<void(const Ints&)>& body) {
  if (std::ranges::count(shape, 0) > 0) return;
  Ints index(shape.size());
  size_t axis = 0;
  do {
    body(index);
    for (axis = shape.size(); axis > 0 && ++index[axis - 1] == shape[axis - 1]; --axis) {
      index[axis - 1] = 0;
    }
  } while (axis > 0);
}

Ints distinct(Random& random, int64_t count, int64_t limit) {
  Ints all(limit);
  std::iota(all.begin(), all.end(), 0);
  for (int64_t i = 0; i < count; ++i) std::swap(all[i], all[random.between(i, limit - 1)]);
  all.resize(count);
  return all;
}

}  // namespace pagedkv::test
