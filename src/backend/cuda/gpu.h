#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/pages.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/tiling.h"
#include "backend/cuda/timeline.h"
#include "backend/cuda/uploads.h"
#include "model/model.h"

namespace pagedkv::cuda {

/// What all steps of a cache share. `device` must be the current GPU when it is made and destroyed.
struct Gpu {
  /// `described` outlives it.
  Gpu(const Model& described, int64_t bytes, int index);

  const Model& model;
  const int device;
  const DeviceMemory memory;
  const OwnedStream transfers;  // For copies to and from the host, which wait for it.
  UploadPool uploads;
  std::optional<Upload> tables;  // What the pointers below refer to.
  std::vector<LayerLayout> layers;
  std::vector<std::optional<Variant>> variants;  // [layer]
  Pages pages;
  const std::byte* initial_states = nullptr;  // As a snapshot.
  Timeline timeline;  // Last, so that all work ends before anything is freed.
};

}  // namespace pagedkv::cuda
