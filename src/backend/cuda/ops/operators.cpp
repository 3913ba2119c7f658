#include "backend/cuda/operators.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "backend/cuda/ops/params.h"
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

/// What the operators keep for one GPU.
struct OperatorState {
  int64_t processors = 0;
  PinnedMemory memory;
  FaultRecord* record = nullptr;
  UploadPool uploads;
};

struct OperatorStates {
  std::mutex mutex;
  std::map<int, OperatorState> by_index;
};

OperatorStates& operator_states() {
  static auto* const all = new OperatorStates;  // Never destroyed, since CUDA may shut down first.
  return *all;
}

void check_not_captured(std::string_view call, Stream stream, std::string_view remedy) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "examine the stream");
  require(capture == cudaStreamCaptureStatusNone, call,
          ": the stream is being captured into a CUDA graph; ", remedy);
}

/// `device` is the current one.
OperatorState& state_for(std::string_view call, int device, Stream stream) {
  const std::scoped_lock lock(operator_states().mutex);
  OperatorState& gpu = operator_states().by_index[device];
  if (gpu.record == nullptr) {
    check_not_captured(call, stream, "call the operator once before capturing it");
    gpu.processors = attribute(cudaDevAttrMultiProcessorCount, device);
    gpu.memory = allocate_pinned(sizeof(FaultRecord));
    gpu.record = new (gpu.memory.get()) FaultRecord;
  }
  return gpu;
}

void report_fault(int device) {
  const std::scoped_lock lock(operator_states().mutex);
  const auto found = operator_states().by_index.find(device);
  if (found == operator_states().by_index.end() || found->second.record == nullptr) return;
  FaultRecord& record = *found->second.record;
  const std::atomic_ref state(record.state);
  if (state.load(std::memory_order_acquire) != FaultRecord::kFull) return;
  const std::string message = describe(record.call, record.fault);
  state.store(FaultRecord::kEmpty, std::memory_order_release);
  throw InvalidArgument(message);
}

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

/// Sends the lists and scales that lie on the host, and points them at their copies.
class HostLists {
 public:
  void add(IndexList& list) {
    if (list.on_gpu || list.data == nullptr) return;
    const auto [rows, columns] = list.shape;
    std::vector<int64_t>& entries = packed_.emplace_back();
    entries.reserve(static_cast<size_t>(rows * columns));
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) entries.push_back(list(i, j));
    }
    list = {.name = list.name, .shape = list.shape, .strides = {columns, 1}};
    if (!entries.empty()) indexes_.emplace_back(&list, arrays_.add(entries));
  }

  void add(MovePart& part) {
    if (part.scales.size() > 1) scales_.emplace_back(&part.gpu_scales, arrays_.add(part.scales));
  }

  void send(std::string_view call, OperatorState& gpu, Stream stream) {
    if (indexes_.empty() && scales_.empty()) return;
    check_not_captured(call, stream, "pass indexes, lengths and scales as tensors on the GPU");
    const Upload& upload = upload_.emplace(gpu.uploads, arrays_, stream);
    for (const auto& [list, place] : indexes_) list->data = upload[place];
    for (const auto& [list, place] : scales_) *list = {.data = upload[place], .stride = 1};
  }

 private:
  std::list<std::vector<int64_t>> packed_;
  std::vector<std::pair<IndexList*, UploadOffset<int64_t>>> indexes_;
  std::vector<std::pair<ScaleList*, UploadOffset<float>>> scales_;
  UploadList arrays_;
  std::optional<Upload> upload_;
};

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
  state_for(kCall, device, stream);
  check(cudaStreamSynchronize(stream), "run the operators");
  report_fault(device);
}

void* pinned_address(const TensorView& view, int device) {
  const DeviceScope scope(device);
  const auto* data = static_cast<const std::byte*>(view.data);
  const int64_t size = size_of(view.dtype);
  int64_t low = 0;
  int64_t high = size - 1;
  for (size_t i = 0; i < view.rank; ++i) {
    const int64_t reach = (view.shape[i] - 1) * view.strides[i] * size;
    (reach < 0 ? low : high) += reach;
  }
  const auto mapped = [&](int64_t offset) -> std::byte* {
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, data + offset), "examine host memory");
    return found.type == cudaMemoryTypeHost ? static_cast<std::byte*>(found.devicePointer)
                                            : nullptr;
  };
  std::byte* first = mapped(low);
  return first != nullptr && mapped(high) == first + (high - low) ? first - low : nullptr;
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
  for (MovePart& part : parts) lists.add(part);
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
