#include "backend/cuda/cache/runner.h"

#include <optional>
#include <vector>

#include "backend/cuda/attention/workspace.h"

namespace pagedkv::cuda {
namespace {

class Runner final : public StepRunner {
 public:
  Runner(GpuCache& gpu, const StepWork& work)
      : gpu_(gpu), stream_(work.stream), tokens_(std::ssize(work.writes.positions)) {
    Workspace& workspace = workspace_.emplace(gpu.uploads, gpu.parts, stream_);
    positions_ = workspace.add(work.writes.positions);
    states_before_ = workspace.add(work.writes.states_before);
    states_after_ = workspace.add(work.writes.states_after);
    const auto copies = workspace.add(work.copies);
    for (const std::vector<Slot>& slots : work.writes.slots) slots_.push_back(workspace.add(slots));
    for (size_t layer = 0; layer < gpu.layers.size(); ++layer) {
      workspace.prepare(gpu.launchers[layer], work.attention(gpu.model.layers[layer].group));
    }
    workspace.upload();
    access_.emplace(gpu.timeline, stream_);
    copy_pages(gpu.pages, workspace[copies], std::ssize(work.copies), stream_);
  }

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  ~Runner() override {
    const DeviceScope scope(gpu_.device, std::nothrow);
    access_.reset();
    workspace_.reset();
  }

  void write(size_t layer, const TensorView& k, const TensorView* v) override {
    const DeviceScope scope = enter("write");
    const Workspace& workspace = *workspace_;
    append_rows({.layer = gpu_.layers[layer],
                 .slots = workspace[slots_[gpu_.model.layers[layer].group]],
                 .positions = workspace[positions_],
                 .tokens = tokens_,
                 .keys = Rows(k),
                 .values = v != nullptr ? Rows(*v) : Rows()},
                stream_);
  }

  void attend(size_t layer, const AttentionPlan& plan, const AttendArguments& with) override {
    const DeviceScope scope = enter("attend");
    workspace_->attend(gpu_.launchers[layer], plan, with);
  }

  void read_state(size_t state, const MutableTensorView& out) override {
    const DeviceScope scope = enter("state");
    read_states(state_rows(state, states_before_), out, stream_);
  }

  void write_state(size_t state, const TensorView& values) override {
    const DeviceScope scope = enter("set_state");
    write_states(state_rows(state, states_after_), values, stream_);
  }

  void finish(std::span<const SlotMove> moves) override {
    const DeviceScope scope = enter("commit");
    if (!moves.empty()) {
      UploadList arrays;
      const auto place = arrays.add(moves);
      const Upload upload(gpu_.uploads, arrays, stream_);
      move_slots(gpu_.pages, upload[place], std::ssize(moves), stream_);
    }
    access_.reset();
  }

 private:
  /// Every call checks the stream again, since a graph capture may have begun during the step.
  [[nodiscard]] DeviceScope enter(std::string_view call) const {
    return {gpu_.device, call, stream_};
  }

  [[nodiscard]] StateRows state_rows(size_t state, Workspace::Array<int64_t> snapshots) const {
    const int64_t offset = gpu_.model.states[state].offset;
    return {gpu_.memory.get() + offset, gpu_.initial_states + offset, (*workspace_)[snapshots]};
  }

  GpuCache& gpu_;
  cudaStream_t stream_;
  int64_t tokens_;
  Workspace::Array<int64_t> positions_;
  Workspace::Array<int64_t> states_before_;
  Workspace::Array<int64_t> states_after_;
  std::vector<Workspace::Array<Slot>> slots_;  // [group]
  std::optional<Workspace> workspace_;
  std::optional<Timeline::Access> access_;
};

}  // namespace

std::unique_ptr<StepRunner> make_runner(GpuCache& gpu, const StepWork& work) {
  const DeviceScope scope(gpu.device, "step", work.stream);
  return std::make_unique<Runner>(gpu, work);
}

}  // namespace pagedkv::cuda
