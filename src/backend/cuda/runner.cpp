#include "backend/cuda/runner.h"

#include <algorithm>
#include <map>
#include <numbers>
#include <utility>

#include "backend/cuda/attention.h"
#include "base/check.h"

namespace pagedkv::cuda {
namespace {

/// Tensor cores round queries and weights to 16 bits, so they serve only a caller who does too.
bool suits(const Variant& variant, const AttendArguments& with) {
  if (with.q.dtype == DType::kFloat32 || with.out.dtype == DType::kFloat32) return false;
  return variant.operands != Operands::kBFloat16 || with.q.dtype == DType::kBFloat16;
}

auto tensor_launcher(Operands operands) {
  if (operands == Operands::kFloat16) return attend_on_tensor_cores<Operands::kFloat16>;
  if (operands == Operands::kBFloat16) return attend_on_tensor_cores<Operands::kBFloat16>;
  return attend_on_tensor_cores<Operands::kCodes>;
}

class Runner final : public StepRunner {
 public:
  Runner(Gpu& gpu, const StepWork& work)
      : gpu_(gpu), stream_(work.stream), tokens_(std::ssize(work.writes.positions)) {
    Parcel parcel;
    positions_ = parcel.add(work.writes.positions);
    states_before_ = parcel.add(work.writes.states_before);
    states_after_ = parcel.add(work.writes.states_after);
    const auto copies = parcel.add(work.copies);
    for (size_t group = 0; group < gpu.model.groups.size(); ++group) {
      const AttentionPlan& plan = work.attention(group);
      groups_.push_back(
          {parcel.add(work.writes.slots[group]), parcel.add(plan.queries), parcel.add(plan.spans)});
    }
    int64_t blocks = 0;
    for (size_t layer = 0; layer < gpu.layers.size(); ++layer) {
      const auto [group, shape] = key_of(layer);
      const Schedule& schedule =
          schedules_.try_emplace({group, shape}, work.attention(group), shape, parcel)
              .first->second.schedule;
      const LayerLayout& layout = gpu.layers[layer];
      part_floats_ = std::max(part_floats_, schedule.part_count * layout.query_heads *
                                                AttentionCall::part_floats(layout));
      blocks = std::max(blocks, std::ssize(schedule.jobs) * shape.blocks_per_job());
    }
    upload_.emplace(gpu.uploads, parcel, stream_,
                    part_floats_ * sizeof(float) + blocks * sizeof(int32_t));
    visit_.emplace(gpu.timeline, stream_);
    copy_pages(gpu.pages, (*upload_)[copies], std::ssize(work.copies), stream_);
  }

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  ~Runner() override {
    const DeviceScope scope(gpu_.device, std::nothrow);
    visit_.reset();
    upload_.reset();
  }

  void write(size_t layer, const TensorView& k, const TensorView* v) override {
    const DeviceScope scope = enter("write");
    const Upload& upload = *upload_;
    append_rows({.layer = gpu_.layers[layer],
                 .slots = upload[groups_[gpu_.model.layers[layer].group].slots],
                 .positions = upload[positions_],
                 .tokens = tokens_,
                 .keys = Rows(k),
                 .values = v != nullptr ? Rows(*v) : Rows()},
                stream_);
  }

  void attend(size_t layer, const AttendArguments& with) override {
    const DeviceScope scope = enter("attend");
    const Schedule& schedule = schedules_.at(key_of(layer)).schedule;
    AttentionCall call = call_for(layer, with);
    const int64_t jobs = std::ssize(schedule.jobs);
    const std::optional<Variant>& variant = gpu_.variants[layer];
    const bool on_tensor_cores = variant && suits(*variant, with);
    if (on_tensor_cores) {
      if (schedule.hides_keys) call.tainted = reinterpret_cast<int32_t*>(call.parts + part_floats_);
      const auto run = tensor_launcher(variant->operands);
      run(call, variant->padded_dim, true, schedule.wide_jobs, stream_);
      AttentionCall narrow = call;
      narrow.jobs += schedule.wide_jobs;
      if (schedule.hides_keys) narrow.tainted += schedule.wide_jobs * call.shape.blocks_per_job();
      run(narrow, variant->padded_dim, false, jobs - schedule.wide_jobs, stream_);
    }
    if (!on_tensor_cores || schedule.hides_keys) {
      attend_plainly(call, jobs, schedule.most_rows, stream_);
    }
    merge_parts(call, std::ssize(schedule.merges), schedule.most_parts, stream_);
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
      Parcel parcel;
      const auto place = parcel.add(moves);
      const Upload upload(gpu_.uploads, parcel, stream_);
      move_slots(gpu_.pages, upload[place], std::ssize(moves), stream_);
    }
    visit_.reset();
  }

 private:
  struct GroupPlaces {
    Place<Slot> slots;
    Place<Query> queries;
    Place<Span> spans;
  };

  struct PlacedSchedule {
    PlacedSchedule(const AttentionPlan& plan, JobShape shape, Parcel& parcel)
        : schedule(plan, shape),
          jobs(parcel.add(schedule.jobs)),
          entries(parcel.add(schedule.entries)),
          merges(parcel.add(schedule.merges)) {}

    Schedule schedule;
    Place<Job> jobs;
    Place<Entry> entries;
    Place<Merge> merges;
  };

  using ScheduleKey = std::pair<size_t, JobShape>;  // With the group.

  /// A capture may have begun since the step did.
  [[nodiscard]] DeviceScope enter(std::string_view call) const {
    return {gpu_.device, call, stream_};
  }

  [[nodiscard]] ScheduleKey key_of(size_t layer) const {
    const LayerLayout& layout = gpu_.layers[layer];
    const std::optional<Variant>& variant = gpu_.variants[layer];
    return {gpu_.model.layers[layer].group,
            {layout.kv_heads, layout.query_heads / layout.kv_heads,
             variant ? variant->max_rows : kNarrowRows, layout.rope.by_rank}};
  }

  [[nodiscard]] AttentionCall call_for(size_t layer, const AttendArguments& with) const {
    const Upload& upload = *upload_;
    const ScheduleKey key = key_of(layer);
    const PlacedSchedule& placed = schedules_.at(key);
    return {.layer = gpu_.layers[layer],
            .shape = key.second,
            .queries = upload[groups_[key.first].queries],
            .spans = upload[groups_[key.first].spans],
            .jobs = upload[placed.jobs],
            .entries = upload[placed.entries],
            .merges = upload[placed.merges],
            .q = Rows(with.q),
            .out = Rows(with.out),
            .lse = with.lse ? Rows(*with.lse) : Rows(),
            .sink_logits = with.sink_logits ? Rows(*with.sink_logits) : Rows(),
            .scale = with.score.factor(),
            .cap = with.score.softcap * kLog2E,
            .parts = reinterpret_cast<float*>(upload.scratch())};
  }

  [[nodiscard]] StateRows state_rows(size_t state, Place<int64_t> snapshots) const {
    const int64_t offset = gpu_.model.states[state].offset;
    return {gpu_.memory.get() + offset, gpu_.initial_states + offset, (*upload_)[snapshots]};
  }

  Gpu& gpu_;
  cudaStream_t stream_;
  int64_t tokens_;
  int64_t part_floats_ = 0;  // The scratch holds these, then a flag for each block.
  Place<int64_t> positions_;
  Place<int64_t> states_before_;
  Place<int64_t> states_after_;
  std::vector<GroupPlaces> groups_;
  std::map<ScheduleKey, PlacedSchedule> schedules_;
  std::optional<Upload> upload_;
  std::optional<Timeline::Visit> visit_;
};

}  // namespace

std::unique_ptr<StepRunner> make_runner(Gpu& gpu, const StepWork& work) {
  const DeviceScope scope(gpu.device, "step", work.stream);
  return std::make_unique<Runner>(gpu, work);
}

}  // namespace pagedkv::cuda
