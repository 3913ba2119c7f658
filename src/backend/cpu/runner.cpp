#include "backend/cpu/runner.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "backend/cpu/attention.h"
#include "backend/cpu/rope.h"
#include "backend/cpu/rows.h"
#include "backend/cpu/schedule.h"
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
  Runner(const Machine& machine, StepWork work)
      : machine_(machine),
        writes_(work.writes),
        attention_(std::move(work.attention)),
        rows_(row_kernels(machine.target)) {
    for_each_head(work.copies,
                  [&](const PageCopy& copy, const LayerLayout& layout, std::byte* heads) {
                    layout.copy_slots(heads + copy.from, 0, heads + copy.to, 0, copy.slots);
                  });
  }

  void write(size_t layer, const TensorView& k, const TensorView* v) override {
    const LayerLayout& layout = machine_.layers[layer];
    const LayerSpec& spec = *layout.spec;
    const Angles* angles = angles_for(spec.rotation);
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
        const auto put = [&](const PlaneLayout& plane) {
          auto* bytes = reinterpret_cast<std::byte*>(encoded);
          rows_.encode(plane, row, bytes);
          plane.put(bytes, machine_.memory + slots[token].page + layout.head(head),
                    slots[token].index);
        };
        rows_.load(k.dtype, address(k, token, head), k.strides[2], spec.keys.dim, row);
        if (angles != nullptr) {
          angles->rotate(spec.rotation, token, writes_.positions[token], row, 1, 0);
        }
        put(layout.keys);
        if (v == nullptr) continue;
        rows_.load(v->dtype, address(*v, token, head), v->strides[2], spec.values.dim, row);
        put(layout.values);
      }
    };
    run_tasks(*machine_.executor, ceil_div(tokens, kWriteTokens) * spec.kv_heads,
              tokens * spec.kv_heads * spec.keys.dim * kWriteCost, std::ref(write_head));
  }

  void attend(size_t layer, const AttendArguments& with) override {
    const LayerLayout& layout = machine_.layers[layer];
    const LayerSpec& spec = *layout.spec;
    const AttentionPlan& plan = attention_(spec.group);
    const int64_t heads = spec.kv_heads;
    const Schedule& schedule =
        schedules_
            .try_emplace({spec.group, heads, spec.query_heads}, plan, heads, spec.heads_per_kv())
            .first->second;
    const int64_t part_floats =
        schedule.part_count * spec.query_heads * AttentionCall::part_floats(layout);
    if (part_floats > part_capacity_) {
      parts_ = std::make_unique_for_overwrite<float[]>(part_floats);
      part_capacity_ = part_floats;
    }
    std::vector<float> sink_logits;
    if (const auto& given = with.sink_logits) {
      sink_logits.resize(spec.query_heads);
      rows_.load(given->dtype, given->data, given->strides[0], spec.query_heads,
                 sink_logits.data());
    }
    const AttentionCall call{.target = machine_.target,
                             .rows = rows_,
                             .memory = machine_.memory,
                             .layout = layout,
                             .plan = plan,
                             .with = with,
                             .angles = angles_for(spec.rotation),
                             .sink_logits = with.sink_logits ? sink_logits.data() : nullptr,
                             .parts = parts_.get()};
    const AttentionKernels& kernels = attention_kernels(machine_.target);
    const auto run = [&](int64_t i) { kernels.run(call, schedule.jobs[i / heads], i % heads); };
    run_tasks(*machine_.executor, std::ssize(schedule.jobs) * heads,
              schedule.cost * (spec.keys.dim + spec.values.dim), std::ref(run));
    const auto merge = [&](int64_t i) {
      kernels.merge(call, schedule.merges[i / heads], i % heads);
    };
    run_tasks(*machine_.executor, std::ssize(schedule.merges) * heads,
              part_floats * static_cast<int64_t>(sizeof(float)), std::ref(merge));
  }

  void read_state(size_t state, const MutableTensorView& out) override {
    const StateSpec& spec = machine_.model.states[state];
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
      copy_elements(slice(values, row++), stored_state(machine_.model.states[state], snapshot));
    }
  }

  void finish(std::span<const SlotMove> moves) override {
    for_each_head(moves, [&](const SlotMove& move, const LayerLayout& layout, std::byte* heads) {
      layout.copy_slots(heads + move.from.page, move.from.index, heads + move.to.page,
                        move.to.index, 1);
    });
  }

 private:
  [[nodiscard]] MutableTensorView stored_state(const StateSpec& spec, int64_t snapshot) const {
    return {machine_.memory + snapshot + spec.offset, spec.state.dtype, spec.state.shape};
  }

  /// Runs `action` on each item, in order, for each head that the item's group stores.
  template <class Item, class Action>
  void for_each_head(std::span<const Item> items, const Action& action) {
    if (items.empty()) return;
    const auto on_layer = [&](int64_t layer) {
      const LayerLayout& layout = machine_.layers[layer];
      if (std::cmp_not_equal(layout.spec->owner, layer)) return;
      for (const Item& item : items) {
        if (item.group != layout.spec->group) continue;
        for (int64_t head = 0; head < layout.spec->kv_heads; ++head) {
          action(item, layout, machine_.memory + layout.head(head));
        }
      }
    };
    const int64_t bytes = std::ssize(items) * machine_.model.groups[items[0].group].page_bytes;
    run_tasks(*machine_.executor, std::ssize(machine_.layers), bytes / 2, on_layer);
  }

  const Angles* angles_for(const Rotation& rotation) {
    if (rotation.frequencies.empty()) return nullptr;
    for (const Angles& angles : angles_) {
      if (angles.serves(rotation)) return &angles;
    }
    return &angles_.emplace_back(rotation, writes_.positions);
  }

  const Machine& machine_;
  const WritePlan& writes_;
  const decltype(StepWork::attention) attention_;
  const RowKernels& rows_;
  std::vector<Angles> angles_;
  std::map<std::tuple<size_t, int64_t, int64_t>, Schedule> schedules_;  // By group and heads.
  std::unique_ptr<float[]> parts_;
  int64_t part_capacity_ = 0;
};

}  // namespace

std::unique_ptr<StepRunner> make_runner(const Machine& machine, StepWork work) {
  return std::make_unique<Runner>(machine, std::move(work));
}

}  // namespace pagedkv::cpu
