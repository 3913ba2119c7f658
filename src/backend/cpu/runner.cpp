#include "backend/cpu/runner.h"

#include <utility>

#include "backend/cpu/attention/attend.h"
#include "backend/cpu/page_layout.h"
#include "backend/cpu/write.h"
#include "base/views.h"
#include "platform/thread_pool.h"

namespace pagedkv::cpu {
namespace {

class Runner final : public StepRunner {
 public:
  Runner(const CpuContext& context, const StepWork& work)
      : context_(context),
        writes_(work.writes),
        workspace_(context.kernels, *context.executor, writes_.positions) {
    for_each_layer(work.copies, [](const PageCopy& copy, const KvView& kv) {
      copy_slots(kv, {copy.from, 0}, {copy.to, 0}, copy.slots);
    });
  }

  void write(size_t layer, const TensorView& k, const TensorView* v) override {
    new_rows(layer, k, v).write_all(*context_.executor);
  }

  void attend(size_t layer, const AttentionPlan& plan, const AttendArguments& with) override {
    attend(layer, plan, with, nullptr);
  }

  void write_and_attend(size_t layer, const TensorView& k, const TensorView* v,
                        const AttentionPlan& plan, const AttendArguments& with) override {
    const NewRows rows = new_rows(layer, k, v);
    attend(layer, plan, with, &rows);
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
  NewRows new_rows(size_t layer, const TensorView& k, const TensorView* v) {
    const LayerSpec& spec = context_.model.layers[layer];
    KeyRotation rotate;
    if (const Angles* angles = workspace_.angles_for(&spec.rotation)) {
      rotate = [this, angles, &spec](int64_t token, float* key) {
        angles->rotate(spec.rotation, token, writes_.positions[token], key, 1, 0);
      };
    }
    return {context_.layers[layer], writes_.slots[spec.group], k, v,
            std::move(rotate),      context_.kernels};
  }

  void attend(size_t layer, const AttentionPlan& plan, const AttendArguments& with,
              const NewRows* rows) {
    const LayerSpec& spec = context_.model.layers[layer];
    cpu::attend(context_.layers[layer], &spec.rotation, plan, with, workspace_, rows);
  }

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
  Workspace workspace_;
};

}  // namespace

std::unique_ptr<StepRunner> make_runner(const CpuContext& context, const StepWork& work) {
  return std::make_unique<Runner>(context, work);
}

}  // namespace pagedkv::cpu
