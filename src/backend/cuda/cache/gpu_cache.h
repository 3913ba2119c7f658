#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/cuda/attention/launcher.h"
#include "backend/cuda/attention/part_memory.h"
#include "backend/cuda/cache/pages.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/runtime/api.h"
#include "backend/cuda/runtime/timeline.h"
#include "backend/cuda/runtime/uploads.h"
#include "model/model.h"

namespace pagedkv::cuda {

/// What all steps of a cache share. It allocates all that they need at the start, since the host's
/// allocator may later hold the rest of the GPU. `device` must be the current GPU when it is made
/// and destroyed.
struct GpuCache {
  /// `described` outlives it.
  GpuCache(const Model& described, int64_t bytes, int index);

  const Model& model;
  const int device;
  const DeviceMemory memory;
  const OwnedStream transfers;  // For copies to and from the host.
  const int64_t upload_bytes;   // An upload of at most this size never allocates.
  UploadPool uploads;
  PartMemory parts;
  std::optional<Upload> tables;  // The layers' constants, the stripes and initial states.
  std::vector<LayerLayout> layers;
  std::vector<Launcher> launchers;  // [layer]
  Pages pages;
  const std::byte* initial_states = nullptr;  // Laid out like a snapshot.
  Timeline timeline;  // Last, so that all work ends before anything is freed.
};

}  // namespace pagedkv::cuda
