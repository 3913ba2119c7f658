#include <numeric>

#include "backend/cuda/cache/pages.h"
#include "backend/cuda/codec.cuh"
#include "backend/cuda/launch.cuh"
#include "base/views.h"

namespace pagedkv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;

/// The row that this warp handles: the key or the value of one head of one token.
struct WarpRow {
  __device__ WarpRow(const TokenRows& rows, int planes) {
    const int64_t index = int64_t{blockIdx.x} * kWarps + warp_id();
    is_key = index % planes == 0;
    head = static_cast<int>(index / planes % rows.layer.kv_heads);
    token = index / planes / rows.layer.kv_heads;
  }

  int64_t token;
  int head;
  bool is_key;
};

Grid warp_for_each_row(const TokenRows& rows, int planes) {
  return {ceil_div(rows.tokens * rows.layer.kv_heads * planes, kWarps), kThreads,
          kWarps * rows.layer.row_floats() * static_cast<int>(sizeof(float))};
}

__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ TokenRows rows) {
  const LayerLayout& layer = rows.layer;
  const WarpRow mine(rows, layer.planes());
  if (mine.token >= rows.tokens) return;
  const PlaneLayout& plane = mine.is_key ? layer.keys : layer.values;
  float* row = shared_array<float>() + warp_id() * layer.row_floats();
  load_row(mine.is_key ? rows.keys : rows.values, mine.token, mine.head, plane.dim, row);
  if (mine.is_key) {
    rotate(layer.rope, rows.positions[mine.token], row);
    normalize(layer, mine.head, row);
  }
  encode_row(plane, rows.slots[mine.token], mine.head, row);
}

__global__ void __launch_bounds__(kThreads) decode_kernel(const __grid_constant__ TokenRows rows) {
  const LayerLayout& layer = rows.layer;
  const WarpRow mine(rows, 2);
  if (mine.token >= rows.tokens) return;
  const PlaneLayout& plane = mine.is_key ? layer.keys : layer.values;
  float* row = shared_array<float>() + warp_id() * layer.row_floats();
  decode_row(plane, rows.slots[mine.token], mine.head, row);
  if (mine.is_key || layer.latent) denormalize(layer, mine.head, plane.dim, 1, row);
  store_row(row, plane.dim, 1, mine.is_key ? rows.keys : rows.values, mine.token, mine.head);
}

template <bool kExport>
__global__ void __launch_bounds__(kThreads) stored_kernel(const __grid_constant__ TokenRows rows) {
  const LayerLayout& layer = rows.layer;
  const WarpRow mine(rows, layer.planes());
  if (mine.token >= rows.tokens) return;
  const PlaneLayout& plane = mine.is_key ? layer.keys : layer.values;
  const Slot slot = rows.slots[mine.token];
  std::byte* codes = plane.codes(slot.page, mine.head, slot.index);
  std::byte* dense = (mine.is_key ? rows.keys : rows.values).data +
                     (mine.token * layer.kv_heads + mine.head) * plane.row_bytes();
  for (int i = lane_id(); i < plane.row_bytes(); i += kWarp) {
    std::byte& paged =
        codes[i < plane.code_bytes ? i : plane.to_affine(slot.index) + i - plane.code_bytes];
    if constexpr (kExport) {
      dense[i] = paged;
    } else {
      paged = dense[i];
    }
  }
}

/// The whole block calls it. It touches no other slot, which another step may be writing.
__device__ void copy_slots(std::byte* memory, const Stripe& stripe, Slot from, Slot to,
                           int64_t slots) {
  const int64_t source = from.page + stripe.offset + from.index * stripe.slot_bytes;
  const int64_t target = to.page + stripe.offset + to.index * stripe.slot_bytes;
  const int64_t bytes = slots * stripe.slot_bytes;
  const auto copy = [&]<class Unit>(Unit) {
    const int64_t units = bytes / int64_t{sizeof(Unit)};
    for (int64_t i = threadIdx.x; i < units * stripe.heads; i += kThreads) {
      std::byte* head = memory + i / units * stripe.head_bytes;
      reinterpret_cast<Unit*>(head + target)[i % units] =
          reinterpret_cast<const Unit*>(head + source)[i % units];
    }
  };
  (source | target | bytes | stripe.head_bytes) % 16 == 0 ? copy(uint4()) : copy(std::byte());
}

template <class Item>
struct PageItems {
  Pages pages;
  const Item* items;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads) copy_pages_kernel(PageItems<PageCopy> work) {
  const Stripe stripe = work.pages.stripes[blockIdx.x / work.count];
  const PageCopy copy = work.items[blockIdx.x % work.count];
  if (copy.group != stripe.group) return;
  copy_slots(work.pages.memory, stripe, {copy.from, 0}, {copy.to, 0}, copy.slots);
}

__global__ void __launch_bounds__(kThreads) move_slots_kernel(PageItems<SlotMove> work) {
  const Stripe stripe = work.pages.stripes[blockIdx.x];
  for (int64_t i = 0; i < work.count; ++i) {
    const SlotMove move = work.items[i];
    if (move.group != stripe.group) continue;
    copy_slots(work.pages.memory, stripe, move.from, move.to, 1);
    __syncthreads();  // A later move may overwrite what this one read.
  }
}

/// A tensor of states, cut into the widest units that its strides allow.
struct StateUnits {
  StateRows states;
  std::byte* tensor = nullptr;
  int64_t shape[TensorView::kMaxRank] = {};
  int64_t strides[TensorView::kMaxRank] = {};  // In bytes.
  int64_t units = 1;
  int rank = 0;
  int unit_bytes = 0;
  bool reading = false;
};

__global__ void __launch_bounds__(kThreads) state_kernel(const __grid_constant__ StateUnits work) {
  int64_t rest = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (rest >= work.units) return;
  const int64_t dense = rest % (work.units / work.shape[0]) * work.unit_bytes;
  std::byte* given = work.tensor;
  for (int axis = work.rank - 1; axis > 0; --axis) {
    given += rest % work.shape[axis] * work.strides[axis];
    rest /= work.shape[axis];
  }
  given += rest * work.strides[0];
  const int64_t snapshot = work.states.snapshots[rest];
  const std::byte* from = given;
  std::byte* to = given;
  if (!work.reading) {
    to = work.states.stored + snapshot + dense;
  } else {
    from =
        (snapshot == kInitialStates ? work.states.initial : work.states.stored + snapshot) + dense;
  }
  // Pages of odd sizes can leave a snapshot aligned to less than its elements.
  if (work.unit_bytes == 16 &&
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 == 0) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else {
    for (int i = 0; i < work.unit_bytes; ++i) to[i] = from[i];
  }
}

void copy_states(const StateRows& states, const TensorView& view, bool reading,
                 cudaStream_t stream) {
  StateUnits work{.states = states, .tensor = Rows(view).data, .reading = reading};
  const int64_t element = size_of(view.dtype);
  size_t axes = view.rank;
  int64_t run = element;  // The bytes of the trailing dimensions that are dense.
  while (axes > 1 && (view.shape[axes - 1] == 1 || view.strides[axes - 1] * element == run)) {
    run *= view.shape[--axes];
  }
  const auto add_axis = [&](int64_t size, int64_t stride) {
    work.shape[work.rank] = size;
    work.strides[work.rank++] = stride;
    work.units *= size;
  };
  for (size_t i = 0; i < axes; ++i) {
    add_axis(view.shape[i], view.shape[i] > 1 ? view.strides[i] * element : 0);
  }
  work.unit_bytes = static_cast<int>(std::gcd(run, 16));
  if (run > work.unit_bytes) add_axis(run / work.unit_bytes, work.unit_bytes);
  launch(state_kernel, {ceil_div(work.units, kThreads), kThreads}, stream, work);
}

}  // namespace

void load_page_kernels() {
  for (const auto kernel :
       {append_kernel, decode_kernel, stored_kernel<true>, stored_kernel<false>}) {
    load_kernel(kernel);
  }
  load_kernel(copy_pages_kernel);
  load_kernel(move_slots_kernel);
  load_kernel(state_kernel);
}

void append_rows(const TokenRows& rows, cudaStream_t stream) {
  launch(append_kernel, warp_for_each_row(rows, rows.layer.planes()), stream, rows);
}

void decode_rows(const TokenRows& rows, cudaStream_t stream) {
  launch(decode_kernel, warp_for_each_row(rows, 2), stream, rows);
}

void export_rows(const TokenRows& rows, cudaStream_t stream) {
  launch(stored_kernel<true>, warp_for_each_row(rows, rows.layer.planes()), stream, rows);
}

void import_rows(const TokenRows& rows, cudaStream_t stream) {
  launch(stored_kernel<false>, warp_for_each_row(rows, rows.layer.planes()), stream, rows);
}

void copy_pages(const Pages& pages, const PageCopy* copies, int64_t count, cudaStream_t stream) {
  launch(copy_pages_kernel, {pages.stripe_count * count, kThreads}, stream, {pages, copies, count});
}

void move_slots(const Pages& pages, const SlotMove* moves, int64_t count, cudaStream_t stream) {
  launch(move_slots_kernel, {pages.stripe_count, kThreads}, stream, {pages, moves, count});
}

void read_states(const StateRows& states, const MutableTensorView& out, cudaStream_t stream) {
  copy_states(states, out, true, stream);
}

void write_states(const StateRows& states, const TensorView& values, cudaStream_t stream) {
  copy_states(states, values, false, stream);
}

}  // namespace pagedkv::cuda
