#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/cpu/formats/rows.h"
#include "backend/cpu/page_layout.h"
#include "backend/cpu/runner.h"
#include "backend/cpu/scratch.h"
#include "base/views.h"
#include "platform/arena.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Model& model, int64_t bytes, std::shared_ptr<Executor> executor,
             const MappedFile& spill)
      : arena_(bytes, spill),
        context_{
            model, kernels_for_pages(model.page_size), arena_.data(), {}, std::move(executor)} {
    for (const LayerSpec& layer : model.layers) {
      context_.layers.push_back(
          arrange_in_pages(layer, model.page_size, context_.kernels, arena_.data()));
    }
  }

  std::unique_ptr<StepRunner> start(const StepWork& work) override {
    return make_runner(context_, work);
  }

  void read(size_t layer, std::span<const Span> spans, const MutableTensorView& keys,
            const MutableTensorView& values, Stream /*stream*/) override {
    const KvView& kv = context_.layers[layer];
    const RowKernels& rows = context_.kernels.rows;
    for_each_row(kv, spans, [&](int64_t token, int64_t head, Slot slot) {
      float* row = nullptr;
      float* stored = nullptr;
      const int64_t dim = std::max(kv.keys.dim, kv.values.dim);
      borrow_scratch({{&row, dim}, {&stored, stored_row_floats(dim)}});
      const auto decode = [&](const PlaneView& plane) {
        get_row(plane, plane.head(slot.page, head), slot.index,
                reinterpret_cast<std::byte*>(stored));
        rows.decode(plane, reinterpret_cast<std::byte*>(stored), row);
      };
      decode(kv.keys);
      if (kv.normalization.is_set()) {
        rows.denormalize(kv.normalization.head(head, kv.keys.dim), kv.keys.dim, 1, row);
      }
      rows.store(row, kv.keys.dim, keys.dtype, address(keys, token, head), keys.strides[2]);
      if (!kv.latent) decode(kv.values);
      rows.store(row, kv.values.dim, values.dtype, address(values, token, head), values.strides[2]);
    });
  }

  void export_rows(size_t layer, std::span<const Span> spans, std::byte* keys,
                   std::byte* values) override {
    for_each_plane(layer, spans, keys, values, get_rows);
  }

  void import_rows(size_t layer, std::span<const Span> spans, const std::byte* keys,
                   const std::byte* values) override {
    for_each_plane(layer, spans, keys, values, put_rows);
  }

  void export_state(size_t state, int64_t snapshot, std::byte* to) override {
    const StateSpec& spec = context_.model.states[state];
    std::memcpy(to, context_.memory + snapshot + spec.offset, spec.bytes);
  }

  void import_state(size_t state, int64_t snapshot, const std::byte* from) override {
    const StateSpec& spec = context_.model.states[state];
    std::memcpy(context_.memory + snapshot + spec.offset, from, spec.bytes);
  }

  void move_pages(std::span<const PageMove> moves) override {
    for (const PageMove& move : moves) {
      std::memcpy(context_.memory + move.to, context_.memory + move.from, move.bytes);
    }
  }

  void discard(Range addresses) override { arena_.discard(addresses); }

 private:
  /// Calls `move` for the keys and the values of each head of each span, with their dense rows.
  template <class Byte, class Move>
  void for_each_plane(size_t layer, std::span<const Span> spans, Byte* keys, Byte* values,
                      Move move) {
    const KvView& kv = context_.layers[layer];
    const int64_t heads = kv.kv_heads;
    int64_t token = 0;
    for (const Span& span : spans) {
      for (int64_t head = 0; head < heads; ++head) {
        const auto on_plane = [&](const PlaneView& plane, Byte* rows) {
          const int64_t bytes = row_bytes(plane.format, plane.dim);
          move(plane, plane.head(span.page, head), span.first, span.count,
               rows + (token * heads + head) * bytes, heads * bytes);
        };
        on_plane(kv.keys, keys);
        if (!kv.latent) on_plane(kv.values, values);
      }
      token += span.count;
    }
  }

  /// Runs `action` on each head of each token of `spans`, which it numbers from 0.
  template <class Action>
  void for_each_row(const KvView& kv, std::span<const Span> spans, const Action& action) {
    std::vector<int64_t> firsts = {0};
    for (const Span& span : spans) firsts.push_back(firsts.back() + span.count);
    const int64_t heads = kv.kv_heads;
    const auto on_span = [&](int64_t index) {
      const Span& span = spans[index];
      for (int64_t head = 0; head < heads; ++head) {
        for (int64_t i = 0; i < span.count; ++i) {
          action(firsts[index] + i, head, Slot{span.page, span.first + i});
        }
      }
    };
    run_tasks(*context_.executor, std::ssize(spans), firsts.back() * heads * kv.keys.dim * 8,
              on_span);
  }

  Arena arena_;
  CpuContext context_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Model& model, int64_t bytes,
                                      std::shared_ptr<Executor> executor, const MappedFile& spill) {
  return std::make_unique<CpuBackend>(model, bytes, std::move(executor), spill);
}

}  // namespace pagedkv::cpu
