#pragma once

#include <cuda_runtime.h>

#include "backend/cuda/ops/fault.h"

namespace pagedkv::cuda {

/// Reports a fault. Many threads find the same one, so most of them get a null `record`.
struct Reporter {
  FaultRecord* record;
  const char* call;

  /// Gives false, for the caller to return.
  __device__ __forceinline__ bool operator()(const Fault& fault) const {
    if (record != nullptr && atomicCAS(&record->state, FaultRecord::kEmpty, FaultRecord::kTaken) ==
                                 FaultRecord::kEmpty) {
      record->call = call;
      record->fault = fault;
      __threadfence_system();
      atomicExch(&record->state, FaultRecord::kFull);
    }
    return false;
  }
};

}  // namespace pagedkv::cuda
