// Gets plans to the GPU in one copy from pinned memory, without waiting for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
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
  /// Given `to`, the array goes there on the GPU, in a copy of its own.
  template <class Items>
  auto add(const Items& items, void* to = nullptr) {
    const std::span span(items);
    const int64_t offset = bytes_;
    arrays_.push_back({offset, std::as_bytes(span), to});
    bytes_ += (static_cast<int64_t>(span.size_bytes()) + kAlignment - 1) & -kAlignment;
    return UploadOffset<typename decltype(span)::value_type>{offset};
  }

 private:
  friend class Upload;
  friend class UploadPool;
  static constexpr int64_t kAlignment = 16;

  struct Array {
    int64_t offset;
    std::span<const std::byte> bytes;
    void* to;
  };
  std::vector<Array> arrays_;
  int64_t bytes_ = 0;
};

/// The memory of one GPU's uploads: arenas, each with a twin in pinned memory, from which an upload
/// takes a region. That is used again once the work that read it is done.
/// Threads: calls may overlap.
class UploadPool {
 public:
  /// Arrays that each have a place of their own on the GPU need only the pinned memory.
  enum class Memory : uint8_t { kPinnedAndDevice, kPinned };

  explicit UploadPool(Memory memory = Memory::kPinnedAndDevice) : memory_(memory) {}

  /// Makes sure of an arena that lasts as long as the pool. An upload of at most `upload_bytes`
  /// then waits for room there rather than allocate, unless uploads that are still alive fill it.
  void reserve(int64_t upload_bytes);
  /// Frees the other arenas that no work uses.
  void trim();

 private:
  friend class Upload;

  struct Arena {
    Arena(int64_t size, Memory memory)
        : host(allocate_pinned(size)),
          device(memory == Memory::kPinned ? nullptr : allocate_device(size)),
          bytes(size) {}

    PinnedMemory host;
    DeviceMemory device;
    int64_t bytes;
    std::map<int64_t, int64_t> taken;  // The start and the end of each region.
    bool reserved = false;
  };

  struct Region {
    Arena* arena = nullptr;
    int64_t start = 0;
    Event released = make_event();
  };

  /// Returns a list of one region, which can be spliced back without allocating.
  std::list<Region> take(int64_t bytes);
  bool place(Region& region, int64_t bytes);
  void reclaim();

  Memory memory_;
  std::mutex mutex_;
  std::list<Arena> arenas_;
  std::list<Region> released_;  // Their work may not be done yet. The oldest is first.
  std::list<Region> spare_;     // They have only an event.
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
    return reinterpret_cast<const T*>(device() + place.offset);
  }

  /// Aligned to 16 bytes, and not cleared.
  [[nodiscard]] std::byte* scratch() const { return device() + sent_; }

  /// `stream` takes the place of the upload's own, whose work so far it must be waiting for.
  void move_to(cudaStream_t stream) { stream_ = stream; }

 private:
  Upload(UploadPool& pool, cudaStream_t stream, int64_t sent, int64_t bytes)
      : pool_(pool), stream_(stream), sent_(sent), region_(pool.take(bytes)) {}

  [[nodiscard]] std::byte* device() const {
    return region_.front().arena->device.get() + region_.front().start;
  }

  UploadPool& pool_;
  cudaStream_t stream_;
  int64_t sent_;
  std::list<UploadPool::Region> region_;
};

/// Sends arrays that each have a place of their own, and waits until they are there. It uses no
/// stream of the caller's, so those may be under capture.
void upload_now(UploadPool& pool, const UploadList& arrays);

}  // namespace pagedkv::cuda
