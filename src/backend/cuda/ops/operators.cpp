#include "backend/cuda/operators.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cuda/ops/host_lists.h"
#include "backend/cuda/ops/params.h"
#include "backend/cuda/ops/state.h"
#include "backend/cuda/ops/tiling.h"
#include "backend/cuda/runtime/api.h"
#include "backend/cuda/runtime/uploads.h"
#include "base/check.h"
#include "base/views.h"

namespace pagedkv::cuda {
namespace {

// A move is cut finely enough to fill the GPU, and into no more CUDA blocks than balance it.
constexpr int64_t kLeastBlocksPerProcessor = 8;
constexpr int64_t kMostBlocksPerProcessor = 32;

/// What the host needs to know of a route.
struct RouteSummary {
  std::array<IndexList*, 3> lists{};
  int64_t rows = 0;
  int64_t written_slots = 0;  ///< The slots to search for repeats; 0 if none can occur.
};

int64_t moved_rows(const Requests& requests) {
  return requests.moves_new ? requests.new_rows : requests.cached_rows;
}

RouteSummary summarise(SlotRoute& route) {
  return {
      {&route.slots}, route.slots.shape[0], route.storing ? route.blocks * route.block_size : 0};
}
RouteSummary summarise(PairRoute& route) {
  return {{&route.pairs}, route.pairs.shape[0], route.destination_blocks};
}
RouteSummary summarise(TableRoute& route) {
  return {{&route.tables, &route.lengths, &route.offsets}, route.rows};
}
RouteSummary summarise(PoolRoute& route) {
  return {{&route.requests.cached, &route.requests.all, &route.table},
          moved_rows(route.requests),
          route.requests.moves_new ? route.blocks * route.block_size : 0};
}
RouteSummary summarise(PlaneRoute& route) {
  return {{&route.requests.cached, &route.requests.all}, moved_rows(route.requests)};
}

}  // namespace

void begin_operator(std::string_view call, int device) {
  check_usable(call, device);
  report_fault(device);
}

void synchronize_operators(int device, Stream stream) {
  constexpr std::string_view kCall = "synchronize";
  check_usable(kCall, device);
  const DeviceScope scope(device);
  check_not_captured(kCall, stream, "wait outside the graph");
  OperatorState& gpu = state_for(kCall, device, stream);
  check(cudaStreamSynchronize(stream), "run the operators");
  gpu.holds.collect();
  report_fault(device);
}

void* pinned_address(const TensorView& view, int device) {
  const DeviceScope scope(device);
  const auto* data = static_cast<const std::byte*>(view.data);
  const auto [low, high] = byte_range(view);
  const auto mapped = [&](int64_t offset) -> std::byte* {
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, data + offset), "examine host memory");
    return found.type == cudaMemoryTypeHost ? static_cast<std::byte*>(found.devicePointer)
                                            : nullptr;
  };
  std::byte* first = mapped(low);
  return first != nullptr && mapped(high - 1) == first + (high - 1 - low) ? first - low : nullptr;
}

TensorView download(std::string_view call, const TensorView& view, std::vector<std::byte>& bytes,
                    Stream stream) {
  TensorView copy = view.on(Device());
  if (element_count(view) == 0) return copy;
  const DeviceScope scope(view.device.index);
  check_not_captured(call, stream, "plan outside the graph");
  const auto [low, high] = byte_range(view);
  bytes.resize(high - low);
  check(cudaMemcpyAsync(bytes.data(), static_cast<const std::byte*>(view.data) + low, bytes.size(),
                        cudaMemcpyDeviceToHost, stream),
        "copy a tensor to the host");
  const cudaError_t waited = cudaStreamSynchronize(stream);
  if (waited != cudaSuccess) clear_error(cudaDeviceSynchronize());  // `bytes` are about to go.
  check(waited, "run earlier work");
  copy.data = bytes.data() - low;
  return copy;
}

void run_move(std::string_view call, std::span<MovePart> parts, const Route& route, int device,
              Stream stream) {
  const DeviceScope scope(device);
  OperatorState& gpu = state_for(call, device, stream);
  MoveParams params{.route = route, .call = call.data(), .record = gpu.record};
  const RouteSummary shape = std::visit([](auto& known) { return summarise(known); }, params.route);
  const bool unchecked = std::ranges::any_of(
      shape.lists, [](const IndexList* list) { return list != nullptr && list->on_gpu; });
  if (shape.rows == 0 && !unchecked) return;

  HostLists lists;
  for (IndexList* list : shape.lists) {
    if (list != nullptr) lists.add(*list);
  }
  for (MovePart& part : parts) lists.add(part.scales, part.gpu_scales);
  lists.send(call, gpu, stream);

  params.rows = shape.rows;
  if (unchecked && shape.rows > 1) params.searches = ceil_div(shape.written_slots, kSlotsPerSearch);
  do {
    const size_t count = std::min<size_t>(parts.size(), MoveParams::kMaxParts);
    tile_parts(parts.first(count), gpu.processors * kLeastBlocksPerProcessor, params);
    // Without tiles, one block still checks the lengths.
    launch_move(params,
                std::clamp<int64_t>(params.tiles, 1, gpu.processors * kMostBlocksPerProcessor),
                stream);
    params.searches = 0;
    parts = parts.subspan(count);
  } while (!parts.empty());
}

void run_transfer(std::string_view call, const Move& move, int device, Stream stream) {
  const DeviceScope scope(device);
  check_not_captured(call, stream, "copy to and from the host outside the graph");
  const auto& [from, to] = std::pair(move.parts[0].from, move.parts[0].to);
  for (const RowRun& run : move.runs) {
    check(cudaMemcpyAsync(
              static_cast<std::byte*>(to.data) + run.to.block * to.block_stride,
              static_cast<const std::byte*>(from.data) + run.from.block * from.block_stride,
              static_cast<size_t>(move.parts[0].shape[2]), cudaMemcpyDefault, stream),
          "copy a block");
  }
}

void run_merge(std::span<const TensorView> outs, std::span<const TensorView> lses,
               const MutableTensorView& out, const MutableTensorView& lse, Stream stream) {
  constexpr std::string_view kCall = "merge_states";
  constexpr int64_t kMostRowThreads = 32;
  const int device = out.device.index;
  check_usable(kCall, device);
  const DeviceScope scope(device);
  const int lanes =
      has_whole_units(out) && std::ranges::all_of(outs, has_whole_units) ? kConvertedLanes : 1;
  MergeParams params{.result = state_layout<std::byte>(out, lse),
                     .rows = element_count(lse),
                     .heads = out.shape[1],
                     .dim = out.shape[2],
                     .part_count = std::ssize(outs),
                     .row_threads = static_cast<int>(std::bit_ceil(
                         static_cast<uint64_t>(std::min(out.shape[2] / lanes, kMostRowThreads))))};
  std::vector<StateLayout<const std::byte>> parts(outs.size());
  std::ranges::transform(outs, lses, parts.begin(), state_layout<const std::byte, const void>);
  std::optional<Upload> upload;
  if (parts.size() <= params.parts.size()) {
    std::ranges::copy(parts, params.parts.begin());
  } else {
    check_not_captured(kCall, stream, concat("merge ", params.parts.size(), " parts at most"));
    UploadList arrays;
    const auto place = arrays.add(parts);
    params.uploaded =
        upload.emplace(state_for(kCall, device, stream).uploads, arrays, stream)[place];
  }
  launch_merge(params, lanes, stream);
}

}  // namespace pagedkv::cuda
