// What the operators keep for each GPU, until the process ends.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "backend/cuda/attention/part_memory.h"
#include "backend/cuda/ops/fault.h"
#include "backend/cuda/runtime/api.h"
#include "backend/cuda/runtime/graph_holds.h"
#include "backend/cuda/runtime/uploads.h"
#include "pagedkv/device.h"

namespace pagedkv::cuda {

class OperatorState {
 public:
  explicit OperatorState(int device);

  /// A copy of `values` that stays at its address for good, so a graph may hold it. The first call
  /// for these values allocates, and waits until they are on the GPU.
  const float* constants(std::span<const float> values);

  const int64_t processors;
  const PinnedMemory memory = allocate_pinned(sizeof(FaultRecord));
  FaultRecord* const record = new (memory.get()) FaultRecord;
  const OwnedStream releases = make_stream();  // It stands in for streams that may be gone.
  UploadPool uploads;
  UploadPool staging{UploadPool::Memory::kPinned};
  PartMemory parts;
  GraphHolds holds;

 private:
  std::mutex mutex_;
  std::map<std::string, DeviceMemory, std::less<>> constants_;  // By their bytes.
};

/// `device` is the current one.
OperatorState& state_for(std::string_view call, int device, Stream stream);

/// Errors: InvalidArgument for the fault that a kernel has left, which is then forgotten.
void report_fault(int device);

}  // namespace pagedkv::cuda
