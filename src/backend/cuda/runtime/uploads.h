// Gets plans to the GPU in one copy from pinned memory, without waiting for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <span>
#include <vector>

#include "backend/cuda/runtime/api.h"

namespace pagedkv::cuda {

/// Where an array lies in an `UploadList`.
template <class T>
struct UploadOffset {
  int64_t offset = 0;
};

/// The arrays of one upload. It refers to them until the `Upload` is made.
class UploadList {
 public:
  template <class Items>
  auto add(const Items& items) {
    const std::span span(items);
    const int64_t offset = bytes_;
    arrays_.push_back({offset, std::as_bytes(span)});
    bytes_ += (static_cast<int64_t>(span.size_bytes()) + kAlignment - 1) & -kAlignment;
    return UploadOffset<typename decltype(span)::value_type>{offset};
  }

 private:
  friend class Upload;
  static constexpr int64_t kAlignment = 16;

  struct Array {
    int64_t offset;
    std::span<const std::byte> bytes;
  };
  std::vector<Array> arrays_;
  int64_t bytes_ = 0;
};

/// The buffers of one GPU's uploads. Each is used again once the work that read it is done.
/// Threads: calls may overlap.
class UploadPool {
 public:
  /// Frees the buffers that no work uses.
  void trim();

 private:
  friend class Upload;

  struct Buffer {
    PinnedMemory host;
    DeviceMemory device;
    int64_t host_bytes = 0;
    int64_t device_bytes = 0;
    Event released;
  };

  /// Returns a list of one buffer, which can be spliced back without allocating.
  std::list<Buffer> take(int64_t host_bytes, int64_t device_bytes);

  std::mutex mutex_;
  std::list<Buffer> released_;  // The oldest first.
};

/// An `UploadList` on the GPU, with scratch memory, for the work that is enqueued on `stream` while
/// this lives. The pool's GPU must be the current one when it is made and destroyed.
class Upload {
 public:
  Upload(UploadPool& pool, const UploadList& arrays, cudaStream_t stream,
         int64_t scratch_bytes = 0);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload();

  template <class T>
  [[nodiscard]] const T* operator[](UploadOffset<T> place) const {
    return reinterpret_cast<const T*>(buffer_.front().device.get() + place.offset);
  }

  /// Aligned to 16 bytes, and not cleared.
  [[nodiscard]] std::byte* scratch() const { return buffer_.front().device.get() + sent_; }

 private:
  UploadPool& pool_;
  cudaStream_t stream_;
  int64_t sent_;
  std::list<UploadPool::Buffer> buffer_;
};

}  // namespace pagedkv::cuda
