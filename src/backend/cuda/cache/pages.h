// The kernels that move tokens and states into, out of and between pages. Pointers are the GPU's.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "backend/cuda/layout.h"
#include "pagedkv/tensor.h"
#include "plan/plan.h"

namespace pagedkv::cuda {

void load_page_kernels();

/// Some tokens of one layer, and the tensors that they come from or go to.
struct TokenRows {
  LayerLayout layer;
  const Slot* slots = nullptr;
  const int64_t* positions = nullptr;  // For appending.
  int64_t tokens = 0;
  Rows keys{};
  Rows values{};
};

/// Rotates the keys, and stores them and the values in the layer's formats.
void append_rows(const TokenRows& rows, cudaStream_t stream);
void decode_rows(const TokenRows& rows, cudaStream_t stream);

/// These copy the stored bytes unchanged. They use only the tensors' `data`, as dense
/// [token][kv_head][`row_bytes`].
void export_rows(const TokenRows& rows, cudaStream_t stream);
void import_rows(const TokenRows& rows, cudaStream_t stream);

/// The codes, or the `Affine`s, of one plane of one layer.
struct Stripe {
  int64_t offset = 0;  // Bytes from the start of a page, in the first head.
  int64_t head_bytes = 0;
  int32_t heads = 0;
  int32_t slot_bytes = 0;
  size_t group = 0;
};

struct Pages {
  std::byte* memory = nullptr;
  const Stripe* stripes = nullptr;
  int64_t stripe_count = 0;
};

void copy_pages(const Pages& pages, const PageCopy* copies, int64_t count, cudaStream_t stream);
void move_slots(const Pages& pages, const SlotMove* moves, int64_t count, cudaStream_t stream);

/// Where one recurrent state lies in each of a list of snapshots.
struct StateRows {
  std::byte* stored = nullptr;         // In the snapshot at address 0.
  const std::byte* initial = nullptr;  // For `kInitialStates`.
  const int64_t* snapshots = nullptr;  // One for each row of the tensor.
};

void read_states(const StateRows& states, const MutableTensorView& out, cudaStream_t stream);
void write_states(const StateRows& states, const TensorView& values, cudaStream_t stream);

}  // namespace pagedkv::cuda
