#include "backend/cpu/runner.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/attention/attend.h"
#include "backend/cpu/formats/rows.h"
#include "backend/cpu/page_layout.h"
#include "backend/cpu/scratch.h"
#include "base/check.h"
#include "base/views.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

// Tokens of one head that a task writes: a few panels, so tasks seldom share a cache line.
constexpr int64_t kWriteTokens = 128;
// Scattering an element takes about as long as this many multiply-adds.
constexpr int64_t kWriteCost = 16;

class Runner final : public StepRunner {
 public:
  Runner(const CpuContext& context, StepWork work)
      : context_(context),
        writes_(work.writes),
        attention_(std::move(work.attention)),
        workspace_(context.kernels, *context.executor, writes_.positions) {
    for_each_layer(work.copies, [](const PageCopy& copy, const KvView& kv) {
      copy_slots(kv, {copy.from, 0}, {copy.to, 0}, copy.slots);
    });
  }

  void write(size_t layer, const TensorView& k, const TensorView* v) override {
    const KvView& kv = context_.layers[layer];
    const LayerSpec& spec = context_.model.layers[layer];
    const RowKernels& rows = context_.kernels.rows;
    const Angles* angles = workspace_.angles_for(&spec.rotation);
    const std::vector<Slot>& slots = writes_.slots[spec.group];
    const int64_t tokens = std::ssize(slots);
    const auto write_head = [&](int64_t task) {
      const int64_t head = task % spec.kv_heads;
      const int64_t first = task / spec.kv_heads * kWriteTokens;
      float* row = nullptr;
      float* encoded = nullptr;
      const int64_t dim = std::max(spec.keys.dim, spec.values.dim);
      borrow_scratch({{&row, dim}, {&encoded, stored_row_floats(dim)}});
      for (int64_t token = first; token < std::min(first + kWriteTokens, tokens); ++token) {
        const auto put = [&](const PlaneView& plane) {
          auto* bytes = reinterpret_cast<std::byte*>(encoded);
          rows.encode(plane, row, bytes);
          put_row(plane, bytes, plane.head(slots[token].page, head), slots[token].index);
        };
        rows.load(k.dtype, address(k, token, head), k.strides[2], spec.keys.dim, row);
        if (angles != nullptr) {
          angles->rotate(spec.rotation, token, writes_.positions[token], row, 1, 0);
        }
        put(kv.keys);
        if (v == nullptr) continue;
        rows.load(v->dtype, address(*v, token, head), v->strides[2], spec.values.dim, row);
        put(kv.values);
      }
    };
    run_tasks(*context_.executor, ceil_div(tokens, kWriteTokens) * spec.kv_heads,
              tokens * spec.kv_heads * spec.keys.dim * kWriteCost, std::ref(write_head));
  }

  void attend(size_t layer, const AttendArguments& with) override {
    const LayerSpec& spec = context_.model.layers[layer];
    cpu::attend(context_.layers[layer], &spec.rotation, attention_(spec.group), with, workspace_);
  }

  void read_state(size_t state, const MutableTensorView& out) override {
    const StateSpec& spec = context_.model.states[state];
    int64_t row = 0;
    for (const int64_t snapshot : writes_.states_before) {
      if (snapshot != kInitialStates) {
        copy_elements(stored_state(spec, snapshot), slice(out, row++));
        continue;
      }
      std::vector<std::byte> initial = spec.state.initial;
      initial.resize(spec.bytes);
      copy_elements({initial.data(), spec.state.dtype, spec.state.shape}, slice(out, row++));
    }
  }

  void write_state(size_t state, const TensorView& values) override {
    int64_t row = 0;
    for (const int64_t snapshot : writes_.states_after) {
      copy_elements(slice(values, row++), stored_state(context_.model.states[state], snapshot));
    }
  }

  void finish(std::span<const SlotMove> moves) override {
    for_each_layer(moves, [](const SlotMove& move, const KvView& kv) {
      copy_slots(kv, move.from, move.to, 1);
    });
  }

 private:
  [[nodiscard]] MutableTensorView stored_state(const StateSpec& spec, int64_t snapshot) const {
    return {context_.memory + snapshot + spec.offset, spec.state.dtype, spec.state.shape};
  }

  /// Runs `action` on each item, in order, for each layer that the item's group stores.
  template <class Item, class Action>
  void for_each_layer(std::span<const Item> items, const Action& action) {
    if (items.empty()) return;
    const auto on_layer = [&](int64_t layer) {
      const LayerSpec& spec = context_.model.layers[layer];
      if (std::cmp_not_equal(spec.owner, layer)) return;
      for (const Item& item : items) {
        if (item.group == spec.group) action(item, context_.layers[layer]);
      }
    };
    const int64_t bytes = std::ssize(items) * context_.model.groups[items[0].group].page_bytes;
    run_tasks(*context_.executor, std::ssize(context_.layers), bytes / 2, on_layer);
  }

  const CpuContext& context_;
  const WritePlan& writes_;
  const decltype(StepWork::attention) attention_;
  Workspace workspace_;
};

}  // namespace

std::unique_ptr<StepRunner> make_runner(const CpuContext& context, StepWork work) {
  return std::make_unique<Runner>(context, std::move(work));
}

}  // namespace pagedkv::cpu
