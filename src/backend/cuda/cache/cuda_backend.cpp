#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/cuda/cache/gpu_cache.h"
#include "backend/cuda/cache/runner.h"
#include "base/check.h"
#include "base/views.h"

namespace pagedkv::cuda {
namespace {

std::vector<Slot> slots_of(std::span<const Span> spans) {
  std::vector<Slot> slots;
  for (const Span& span : spans) {
    for (int64_t i = 0; i < span.count; ++i) slots.push_back({span.page, span.first + i});
  }
  return slots;
}

/// Copies between host memory and the GPU. The destructor waits for them, so none touches the
/// host's memory afterwards, even if a call fails half-way.
class Transfer {
 public:
  explicit Transfer(GpuCache& gpu)
      : stream(gpu.transfers.get()), scope_(gpu.device), access_(gpu.timeline, stream) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    if (pending_) clear_error(cudaStreamSynchronize(stream));
  }

  void copy(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
    pending_ = true;
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, stream), "copy pages");
  }

  void wait() {
    check(cudaStreamSynchronize(stream), "run earlier work");
    pending_ = false;
  }

  cudaStream_t stream;

 private:
  DeviceScope scope_;
  Timeline::Access access_;
  bool pending_ = false;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Model& model, int64_t bytes, int device)
      : gpu_(std::make_unique<GpuCache>(model, bytes, device)) {}
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    const DeviceScope scope(gpu_->device, std::nothrow);
    gpu_.reset();
  }

  std::unique_ptr<StepRunner> start(const StepWork& work) override {
    return make_runner(*gpu_, work);
  }

  void read(size_t layer, std::span<const Span> spans, const MutableTensorView& keys,
            const MutableTensorView& values, Stream stream) override {
    if (keys.device == Device{}) return read_to_host(layer, spans, keys, values);
    const DeviceScope scope(gpu_->device, "read", stream);
    const Timeline::Access access(gpu_->timeline, stream);
    for_each_piece(spans, 0, [&](int64_t first, std::span<const Slot> slots) {
      UploadList arrays;
      const auto place = arrays.add(slots);
      const Upload upload(gpu_->uploads, arrays, stream);
      TokenRows rows{gpu_->layers[layer], upload[place], nullptr,
                     std::ssize(slots),   Rows(keys),    Rows(values)};
      rows.keys.data = rows.keys.at(first, 0);
      rows.values.data = rows.values.at(first, 0);
      decode_rows(rows, stream);
    });
  }

  void export_rows(size_t layer, std::span<const Span> spans, std::byte* keys,
                   std::byte* values) override {
    const TokenBytes bytes = stored_bytes(layer);
    Transfer transfer(*gpu_);
    for_each_piece(spans, bytes.both(), [&](int64_t first, std::span<const Slot> slots) {
      const int64_t tokens = std::ssize(slots);
      UploadList arrays;
      const auto place = arrays.add(slots);
      const Upload upload(gpu_->uploads, arrays, transfer.stream, tokens * bytes.both());
      TokenRows rows{gpu_->layers[layer], upload[place], nullptr, tokens};
      rows.keys.data = upload.scratch();
      rows.values.data = upload.scratch() + tokens * bytes.keys;
      cuda::export_rows(rows, transfer.stream);
      transfer.copy(keys + first * bytes.keys, rows.keys.data, tokens * bytes.keys,
                    cudaMemcpyDeviceToHost);
      transfer.copy(values + first * bytes.values, rows.values.data, tokens * bytes.values,
                    cudaMemcpyDeviceToHost);
    });
    transfer.wait();
  }

  void import_rows(size_t layer, std::span<const Span> spans, const std::byte* keys,
                   const std::byte* values) override {
    const TokenBytes bytes = stored_bytes(layer);
    Transfer transfer(*gpu_);
    for_each_piece(spans, bytes.both(), [&](int64_t first, std::span<const Slot> slots) {
      const int64_t tokens = std::ssize(slots);
      UploadList arrays;
      const auto place = arrays.add(slots);
      const auto key_place = arrays.add(std::span(keys + first * bytes.keys, tokens * bytes.keys));
      const auto value_place =
          arrays.add(std::span(values + first * bytes.values, tokens * bytes.values));
      const Upload upload(gpu_->uploads, arrays, transfer.stream);
      TokenRows rows{gpu_->layers[layer], upload[place], nullptr, tokens};
      rows.keys.data = const_cast<std::byte*>(upload[key_place]);
      rows.values.data = const_cast<std::byte*>(upload[value_place]);
      cuda::import_rows(rows, transfer.stream);
    });
    transfer.wait();
  }

  void export_state(size_t state, int64_t snapshot, std::byte* to) override {
    const StateSpec& spec = gpu_->model.states[state];
    Transfer transfer(*gpu_);
    transfer.copy(to, gpu_->memory.get() + snapshot + spec.offset, spec.bytes,
                  cudaMemcpyDeviceToHost);
    transfer.wait();
  }

  void import_state(size_t state, int64_t snapshot, const std::byte* from) override {
    const StateSpec& spec = gpu_->model.states[state];
    Transfer transfer(*gpu_);
    transfer.copy(gpu_->memory.get() + snapshot + spec.offset, from, spec.bytes,
                  cudaMemcpyHostToDevice);
    transfer.wait();
  }

  void move_pages(std::span<const PageMove> moves) override {
    const DeviceScope scope(gpu_->device);
    cudaStream_t stream = gpu_->transfers.get();
    const Timeline::Access access(gpu_->timeline, stream);
    std::byte* memory = gpu_->memory.get();
    for (const PageMove& move : moves) {
      check(cudaMemcpyAsync(memory + move.to, memory + move.from, move.bytes,
                            cudaMemcpyDeviceToDevice, stream),
            "move pages");
    }
  }

  /// Pages stay reserved, but the buffers of past steps can go.
  void discard(Range /*addresses*/) override {
    const DeviceScope scope(gpu_->device);
    gpu_->uploads.trim();
  }

 private:
  struct TokenBytes {
    [[nodiscard]] int64_t both() const { return keys + values; }

    int64_t keys;
    int64_t values;
  };

  [[nodiscard]] TokenBytes stored_bytes(size_t layer) const {
    const LayerLayout& layout = gpu_->layers[layer];
    const int64_t heads = layout.kv_heads;
    return {heads * layout.keys.row_bytes(), layout.latent ? 0 : heads * layout.values.row_bytes()};
  }

  /// Calls `body(first, slots)` for runs of tokens that fit the memory reserved for uploads, if
  /// each takes `token_bytes` there beside its slot.
  template <class Body>
  void for_each_piece(std::span<const Span> spans, int64_t token_bytes, const Body& body) const {
    constexpr int64_t kPadding = 64;
    const std::vector<Slot> slots = slots_of(spans);
    const int64_t most = std::max<int64_t>(
        1, (gpu_->upload_bytes - kPadding) / (token_bytes + int64_t{sizeof(Slot)}));
    for (int64_t first = 0; first < std::ssize(slots); first += most) {
      body(first, std::span(slots).subspan(first, std::min(most, std::ssize(slots) - first)));
    }
  }

  void read_to_host(size_t layer, std::span<const Span> spans, MutableTensorView keys,
                    MutableTensorView values) {
    const LayerLayout& layout = gpu_->layers[layer];
    const int64_t token_floats = int64_t{layout.kv_heads} * (keys.shape[2] + values.shape[2]);
    std::vector<std::byte> staged;
    for_each_piece(
        spans, token_floats * int64_t{sizeof(float)},
        [&](int64_t first, std::span<const Slot> slots) {
          const int64_t tokens = std::ssize(slots);
          const auto dense = [&](const MutableTensorView& like, std::byte* data) {
            return MutableTensorView(data, like.dtype, {tokens, like.shape[1], like.shape[2]});
          };
          const auto bytes_of = [&](const MutableTensorView& like) {
            return round_up(tokens * like.shape[1] * like.shape[2] * size_of(like.dtype), 16);
          };
          const int64_t key_bytes = bytes_of(keys);
          staged.resize(key_bytes + bytes_of(values));
          Transfer transfer(*gpu_);
          UploadList arrays;
          const auto place = arrays.add(slots);
          const Upload upload(gpu_->uploads, arrays, transfer.stream, std::ssize(staged));
          decode_rows({layout, upload[place], nullptr, tokens, Rows(dense(keys, upload.scratch())),
                       Rows(dense(values, upload.scratch() + key_bytes))},
                      transfer.stream);
          transfer.copy(staged.data(), upload.scratch(), std::ssize(staged),
                        cudaMemcpyDeviceToHost);
          transfer.wait();
          const auto deliver = [&](std::byte* data, MutableTensorView to) {
            to.data = address(to, first);
            to.shape[0] = tokens;
            copy_elements(dense(to, data), to);
          };
          deliver(staged.data(), keys);
          deliver(staged.data() + key_bytes, values);
        });
  }

  std::unique_ptr<GpuCache> gpu_;
};

}  // namespace

bool is_built() { return true; }

std::unique_ptr<Backend> make_backend(const Model& model, int64_t bytes, int device) {
  check_usable("Cache", device);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const int64_t dim = std::max(model.layers[i].keys.dim, model.layers[i].values.dim);
    require(dim <= kMaxDim, "Cache: layer ", i, " has heads of ", dim, " channels; on CUDA, ",
            kMaxDim, " is the most");
  }
  const DeviceScope scope(device);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
  require(static_cast<size_t>(bytes) <= free, "Cache: memory is ", bytes,
          " bytes, but cuda:", device, " has only ", free, " of its ", total, " free; give less");
  try {
    return std::make_unique<CudaBackend>(model, bytes, device);
  } catch (const GpuFull&) {
    fail("Cache: memory is ", bytes, " bytes, which leaves too little of the ", free,
         " that are free on cuda:", device, " for plans and partial results; give less");
  }
}

}  // namespace pagedkv::cuda
