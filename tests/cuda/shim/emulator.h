// What tests can ask of the emulated CUDA runtime, beyond CUDA's own calls.
#pragma once

#include <cstdint>

namespace pagedkv::emulator {

enum class Gpu : uint8_t {
  kH100,      ///< Compute capability 9.0: 227 KiB of shared memory for a block.
  kA100,      ///< 8.0: 163 KiB.
  kConsumer,  ///< 8.9: 99 KiB.
  kTuring,    ///< 7.5: 64 KiB.
};

struct Settings {
  Gpu gpu = Gpu::kH100;  ///< The model of both emulated GPUs.
  int processors = 0;    ///< If it is not 0, they have this many multiprocessors.
  /// The host may touch the GPUs' memory, and any host address passes for the current GPU's.
  bool unified = false;
  /// Work runs as it is enqueued. Otherwise only when, and as far as, something waits for it.
  bool eager = false;
};

/// Finishes all work first, and unloads every kernel.
void configure(const Settings& settings);

/// Since the process began.
struct Counters {
  int64_t calls = 0;             ///< Those that `fail_call` counts.
  int64_t allocations = 0;       ///< Of memory, pinned memory, events and streams.
  int64_t live = 0;              ///< Allocations that have not been given back.
  int64_t synchronisations = 0;  ///< Calls that may make the host wait for a GPU.
  int64_t uploads = 0;           ///< Copies from the host to a GPU.
  int64_t launches = 0;
};

Counters counters();

/// Whether `device` has a context, which takes hundreds of MiB of a real GPU. Selecting a device
/// opens one, and so does any call that does more than describe the GPUs while it is current.
bool has_context(int device);

/// As if the process had never used `device`.
void forget_context(int device);

/// The mma instructions that have run.
int64_t tensor_products();

/// The `n`th call from now returns an error and does nothing, except that what it was to destroy is
/// still destroyed. 0 takes that back. Returns whether an earlier request was still waiting.
bool fail_call(int64_t n);

}  // namespace pagedkv::emulator
