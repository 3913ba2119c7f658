// A plan at fixed addresses on the GPU, so that a CUDA graph can use one batch after another.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "backend/cuda/attention/launcher.h"
#include "backend/cuda/runtime/turns.h"
#include "backend/cuda/runtime/uploads.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

/// Each query of its plans sees one run of positions in each pass. Each `plan` below is the latest
/// one, and reads pages below `pages`. Its GPU must be the current one whenever it is made, used or
/// destroyed.
/// Threads: calls must not overlap.
class FixedPlan {
 public:
  /// Waits until `plan` is on the GPU.
  FixedPlan(UploadPool& pool, PlanCapacity capacity, const AttentionPlan& plan);
  FixedPlan(const FixedPlan&) = delete;
  FixedPlan& operator=(const FixedPlan&) = delete;
  ~FixedPlan() { turns_.wait(); }

  /// Enqueues the copies that put `plan` in the place of the last one.
  void refill(const AttentionPlan& plan, int64_t pages, cudaStream_t stream);

  /// `stream` may be under capture. The first call for a shape of layer allocates, and waits until
  /// its schedule is on the GPU.
  void attend(const Launcher& launcher, const AttentionPlan& plan, int64_t pages,
              const AttendArguments& with, const OperatorArguments& from_operator,
              cudaStream_t stream);

 private:
  template <class T>
  struct Array {
    explicit Array(int64_t count)
        : capacity(count), memory(allocate_device(count * int64_t{sizeof(T)})) {}

    [[nodiscard]] T* data() const { return reinterpret_cast<T*>(memory.get()); }
    /// What it takes of an upload at most, with its padding.
    [[nodiscard]] int64_t bytes() const { return capacity * int64_t{sizeof(T)} + kChunk; }
    void fill(const std::vector<T>& items, UploadList& arrays) const;

    int64_t capacity;
    DeviceMemory memory;
  };

  /// What layers of one shape share.
  struct ShapeArrays {
    ShapeArrays(const Launcher& launcher, PlanCapacity capacity);

    /// `schedule` must last until `arrays` are sent.
    void fill(const Schedule& schedule, UploadList& arrays) const;

    ScheduleCapacity most;
    Array<Round> round{1};
    Array<Job> jobs;
    Array<JobToken> entries;
    Array<Merge> merges;
    Array<int32_t> redo;
    DeviceMemory parts;
    Round on_host;
  };

  UploadPool& pool_;
  PlanCapacity capacity_;
  Turns turns_;  // It orders all work that is not captured.
  Array<Query> queries_;
  Array<Span> spans_;
  int64_t refill_bytes_ = queries_.bytes() + spans_.bytes();
  std::map<std::pair<JobShape, int64_t>, ShapeArrays> shapes_;  // Also by the bytes of a part.
};

}  // namespace pagedkv::cuda
