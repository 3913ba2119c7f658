#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/cuda/cache/pages.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/runtime/api.h"
#include "backend/cuda/runtime/timeline.h"
#include "backend/cuda/runtime/uploads.h"
#include "model/model.h"

namespace pagedkv::cuda {

/// What all steps of a cache share. `device` must be the current GPU when it is made and destroyed.
struct GpuCache {
  /// `described` outlives it.
  GpuCache(const Model& described, int64_t bytes, int index);

  const Model& model;
  const int device;
  const DeviceMemory memory;
  const int64_t page_alignment;  // The address of every page is a multiple of this.
  const OwnedStream transfers;   // For copies to and from the host.
  UploadPool uploads;
  std::optional<Upload> tables;     // The layers' constants, the stripes and initial states.
  std::vector<KvView> views;        // [layer]
  std::vector<LayerLayout> layers;  // The same, with their rotations, for the kernels of pages.h.
  Pages pages;
  const std::byte* initial_states = nullptr;  // Laid out like a snapshot.
  Timeline timeline;  // Last, so that all work ends before anything is freed.
};

}  // namespace pagedkv::cuda
