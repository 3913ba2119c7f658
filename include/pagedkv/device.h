#pragma once

#include <cstdint>

struct CUstream_st;

namespace pagedkv {

/// Says where a tensor's memory is. The default is the host's memory.
struct Device {
  /// The kinds of memory: the host's, or a CUDA GPU's.
  enum class Kind : uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;  ///< Whether the memory is the host's or a GPU's.
  int32_t index = 0;       ///< CUDA's number for the GPU.

  /// Returns the device of the GPU with this number.
  [[nodiscard]] static constexpr Device cuda(int32_t number = 0) { return {Kind::kCuda, number}; }

  bool operator==(const Device&) const = default;
};

/// A `cudaStream_t`, named without CUDA's headers. Null is the legacy default stream.
using Stream = CUstream_st*;

}  // namespace pagedkv
