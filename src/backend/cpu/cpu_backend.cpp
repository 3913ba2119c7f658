#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/cpu/attention.h"
#include "backend/cpu/rows.h"
#include "backend/cpu/runner.h"
#include "backend/cpu/scratch.h"
#include "base/views.h"
#include "platform/arena.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

/// Narrower vectors with transposed keys beat wider ones whose panel does not fit in a page.
Target target_for(int64_t page_size) {
  return page_size % 32 == 16 ? choose_target(8) : choose_target();
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Model& model, int64_t bytes, std::shared_ptr<Executor> executor,
             const MappedFile& spill)
      : arena_(bytes, spill),
        machine_{model, target_for(model.page_size), arena_.data(), {}, std::move(executor)} {
    for (const LayerSpec& layer : model.layers) {
      machine_.layers.emplace_back(layer, model.page_size,
                                   attention_kernels(machine_.target).panel);
    }
  }

  std::unique_ptr<StepRunner> start(StepWork work) override {
    return make_runner(machine_, std::move(work));
  }

  void read(size_t layer, std::span<const Span> spans, const MutableTensorView& keys,
            const MutableTensorView& values, Stream /*stream*/) override {
    const LayerLayout& layout = machine_.layers[layer];
    const RowKernels& rows = row_kernels(machine_.target);
    for_each_row(layout, spans, [&](int64_t token, int64_t head, std::byte* from, int64_t slot) {
      float* row = nullptr;
      float* stored = nullptr;
      const int64_t dim = std::max(layout.keys.dim, layout.values.dim);
      borrow_scratch({{&row, dim}, {&stored, stored_row_floats(dim)}});
      const auto decode = [&](const PlaneLayout& plane) {
        plane.get(from, slot, reinterpret_cast<std::byte*>(stored));
        rows.decode(plane, reinterpret_cast<std::byte*>(stored), row);
      };
      decode(layout.keys);
      rows.store(row, layout.keys.dim, keys.dtype, address(keys, token, head), keys.strides[2]);
      if (!layout.spec->latent) decode(layout.values);
      rows.store(row, layout.values.dim, values.dtype, address(values, token, head),
                 values.strides[2]);
    });
  }

  void export_rows(size_t layer, std::span<const Span> spans, std::byte* keys,
                   std::byte* values) override {
    for_each_plane(layer, spans, keys, values, &PlaneLayout::get_rows);
  }

  void import_rows(size_t layer, std::span<const Span> spans, const std::byte* keys,
                   const std::byte* values) override {
    for_each_plane(layer, spans, keys, values, &PlaneLayout::put_rows);
  }

  void export_state(size_t state, int64_t snapshot, std::byte* to) override {
    const StateSpec& spec = machine_.model.states[state];
    std::memcpy(to, machine_.memory + snapshot + spec.offset, spec.bytes);
  }

  void import_state(size_t state, int64_t snapshot, const std::byte* from) override {
    const StateSpec& spec = machine_.model.states[state];
    std::memcpy(machine_.memory + snapshot + spec.offset, from, spec.bytes);
  }

  void discard(Range addresses) override { arena_.discard(addresses); }

 private:
  /// Calls `move` for the keys and the values of each head of each span, with their dense rows.
  template <class Byte, class Move>
  void for_each_plane(size_t layer, std::span<const Span> spans, Byte* keys, Byte* values,
                      Move move) {
    const LayerLayout& layout = machine_.layers[layer];
    const int64_t heads = layout.spec->kv_heads;
    int64_t token = 0;
    for (const Span& span : spans) {
      for (int64_t head = 0; head < heads; ++head) {
        const auto on_plane = [&](const PlaneLayout& plane, Byte* rows) {
          (plane.*move)(machine_.memory + span.page + layout.head(head), span.first, span.count,
                        rows + (token * heads + head) * plane.row_bytes(),
                        heads * plane.row_bytes());
        };
        on_plane(layout.keys, keys);
        if (!layout.spec->latent) on_plane(layout.values, values);
      }
      token += span.count;
    }
  }

  /// Runs `action` on each head of each token of `spans`, which it numbers from 0.
  template <class Action>
  void for_each_row(const LayerLayout& layout, std::span<const Span> spans, const Action& action) {
    std::vector<int64_t> firsts = {0};
    for (const Span& span : spans) firsts.push_back(firsts.back() + span.count);
    const int64_t heads = layout.spec->kv_heads;
    const auto on_span = [&](int64_t index) {
      const Span& span = spans[index];
      for (int64_t head = 0; head < heads; ++head) {
        std::byte* start = machine_.memory + span.page + layout.head(head);
        for (int64_t i = 0; i < span.count; ++i) {
          action(firsts[index] + i, head, start, span.first + i);
        }
      }
    };
    run_tasks(*machine_.executor, std::ssize(spans), firsts.back() * heads * layout.keys.dim * 8,
              on_span);
  }

  Arena arena_;
  Machine machine_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Model& model, int64_t bytes,
                                      std::shared_ptr<Executor> executor, const MappedFile& spill) {
  return std::make_unique<CpuBackend>(model, bytes, std::move(executor), spill);
}

}  // namespace pagedkv::cpu
