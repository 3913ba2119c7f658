#include "pagedkv/step.h"

#include <algorithm>
#include <string>
#include <utility>

#include "backend/attend_arguments.h"
#include "base/check.h"
#include "base/views.h"
#include "cache/batch.h"
#include "cache/impl.h"
#include "pages/planner.h"

namespace pagedkv {
namespace {

using detail::StepImpl;

/// An open step, under its own lock.
class OpenStep {
 public:
  OpenStep(std::string_view call, const std::unique_ptr<StepImpl>& impl) : call_(call) {
    if (impl != nullptr) {
      impl->cache->check_process(call);
      require(!impl->reentered(), call,
              ": this thread has interrupted an attend of the same step; let that return first");
      lock_ = std::unique_lock(impl->mutex);
    }
    if (impl == nullptr || !impl->transaction) fail(call, ": the step has ended; start another");
    step = impl.get();
    transaction = &*impl->transaction;
  }

  [[nodiscard]] int64_t tokens() const { return std::ssize(step->writes.positions); }

  [[nodiscard]] const LayerSpec& stored_layer(int64_t index) const {
    static_cast<void>(step->cache->storage(call_));
    return step->cache->layer(call_, index);
  }

  void check_rows(std::string_view name, const TensorView& view, int64_t heads, int64_t dim,
                  std::string_view meaning) const {
    check_shape({call_, name}, view, {tokens(), heads, dim}, meaning);
    check_attention_dtype({call_, name}, view);
    check_device({call_, name}, view, step->cache->device);
  }

  void check_write(int64_t layer, const TensorView& k, const std::optional<TensorView>& v) const {
    const LayerSpec& spec = stored_layer(layer);
    require(std::cmp_equal(spec.owner, layer), call_, ": layer ", layer, " shares layer ",
            spec.owner, ", so it takes no k or v");
    require(v || spec.latent, call_, ": k is given without v; give both");
    require(!v || !spec.latent, call_, ": layer ", layer,
            " is latent, so its value is the front of k; give no v");
    check_rows("k", k, spec.kv_heads, spec.keys.dim, "[tokens, kv_heads, head_dim]");
    if (v) check_rows("v", *v, spec.kv_heads, spec.values.dim, "[tokens, kv_heads, value_dim]");
  }

  /// It also attends, if it is told what with.
  void write(int64_t layer, const TensorView& k, const std::optional<TensorView>& v,
             const AttentionPlan* plan = nullptr, const AttendArguments* with = nullptr) const {
    step->layers_written[layer] = false;  // It stays false if the call ends half-way.
    if (with != nullptr) {
      step->runner->write_and_attend(layer, k, v ? &*v : nullptr, *plan, *with);
    } else {
      step->runner->write(layer, k, v ? &*v : nullptr);
    }
    step->layers_written[layer] = true;
  }

  void check_state(int64_t index, std::string_view name, const TensorView& view,
                   bool per_token) const {
    const std::vector<StateSpec>& states = step->cache->model.states;
    require(index >= 0 && index < std::ssize(states), call_, ": the index is ", index,
            ", but the cache has ", states.size(), " states, counted from 0");
    const State& state = states[index].state;
    std::vector<int64_t> shape = {per_token ? tokens() : std::ssize(step->sequences)};
    shape.insert(shape.end(), state.shape.begin(), state.shape.end());
    check_shape({call_, name}, view, shape, per_token ? "[tokens, ...]" : "[sequences, ...]");
    check_dtype({call_, name}, view, state.dtype);
    check_device({call_, name}, view, step->cache->device);
  }

  StepImpl* step = nullptr;
  Transaction* transaction = nullptr;

 private:
  std::string_view call_;
  std::unique_lock<std::mutex> lock_;
};

/// Marks this thread as inside `attend`.
class Attending {
 public:
  explicit Attending(StepImpl& step) : step_(step) { step.attending = std::this_thread::get_id(); }
  Attending(const Attending&) = delete;
  Attending& operator=(const Attending&) = delete;
  ~Attending() {
    step_.attending = std::thread::id();
    if (step_.abort_wanted) step_.abort();
  }

 private:
  StepImpl& step_;
};

/// Names the first layer or state that the step has not written.
std::optional<std::string> first_unwritten(const StepImpl& step) {
  for (size_t i = 0; i < step.layers_written.size(); ++i) {
    if (!step.layers_written[step.cache->model.layers[i].owner]) return concat("layer ", i);
  }
  for (size_t i = 0; i < step.states_written.size(); ++i) {
    if (!step.states_written[i]) return concat("state ", i);
  }
  return std::nullopt;
}

}  // namespace

detail::StepImpl::~StepImpl() {
  abort();
  if (transaction) leak(transaction);  // Only in an inherited cache does `abort` leave it.
}

void detail::StepImpl::start(Stream stream) {
  if (!transaction) return;
  const Model& model = cache->model;
  writes = plan_writes(model, transaction->batch());
  if (cache->is_external()) return;
  plans.resize(model.groups.size());
  const auto is_causal = [](const PendingAppend& append) { return append.bidirectional.empty(); };
  if (!std::ranges::all_of(transaction->batch(), is_causal)) causal_plans.resize(plans.size());
  layers_written.resize(model.layers.size());
  states_written.resize(model.states.size());
  const auto attention = [this](size_t group) -> const AttentionPlan& {
    return plan(group, false);
  };
  runner = cache->backend->start({writes, transaction->copies(), attention, stream});
}

const AttentionPlan& detail::StepImpl::plan(size_t group, bool causal) {
  std::optional<AttentionPlan>& made =
      (causal && !causal_plans.empty() ? causal_plans : plans)[group];
  if (!made) made = plan_attention(cache->model, group, transaction->batch(), writes, causal);
  return *made;
}

void detail::StepImpl::abort() noexcept {
  if (!transaction || cache->inherited()) return;
  runner.reset();  // Its work must end before its pages can go to another step.
  {
    const std::scoped_lock lock(cache->mutex);
    transaction->abort();
  }
  end();
}

// Call it outside the cache's lock: dropping the last pointer to a sequence closes it, which locks.
void detail::StepImpl::end() noexcept {
  runner.reset();
  plans.clear();
  causal_plans.clear();
  transaction.reset();
  sequences.clear();
}

Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;
Step::~Step() = default;

std::vector<int64_t> Step::positions() const {
  return OpenStep("positions", impl_).step->writes.positions;
}

void Step::write(int64_t layer, const TensorView& k, const std::optional<TensorView>& v) {
  const OpenStep open("write", impl_);
  open.check_write(layer, k, v);
  open.write(layer, k, v);
}

void Step::attend(int64_t layer, const TensorView& q, const std::optional<TensorView>& k,
                  const std::optional<TensorView>& v, const MutableTensorView& out,
                  const AttendOptions& options) {
  const OpenStep open("attend", impl_);
  StepImpl& step = *open.step;
  const LayerSpec& spec = open.stored_layer(layer);
  require(k || !v, "attend: v is given without k; give both");
  if (k) open.check_write(layer, *k, v);
  require(k || step.layers_written[spec.owner], "attend: layer ", spec.owner,
          " has not been written in this step; give it k and v first");
  const AttendArguments arguments =
      check_attend({"attend", open.tokens(), spec.query_heads, spec.keys.dim, spec.values.dim,
                    open.step->cache->device},
                   q, out, options);
  const AttentionPlan& plan = step.plan(spec.group, options.ignore_bidirectional);
  const Attending attending(step);
  if (!k) return step.runner->attend(layer, plan, arguments);
  open.write(layer, *k, v, &plan, &arguments);
}

void Step::state(int64_t index, const MutableTensorView& out) const {
  const OpenStep open("state", impl_);
  open.check_state(index, "out", out, false);
  check_writable({"state", "out"}, out);
  impl_->runner->read_state(index, out);
}

void Step::set_state(int64_t index, const TensorView& values) {
  const OpenStep open("set_state", impl_);
  open.check_state(index, "values", values, impl_->per_token);
  impl_->runner->write_state(index, values);
  impl_->states_written[index] = true;
}

PageTable Step::page_table() const {
  const OpenStep open("page_table", impl_);
  require(impl_->cache->is_external(),
          R"(page_table: only device "external" hands out pages; here, call attend)");
  return plan_page_table(impl_->cache->model, *open.transaction, impl_->writes);
}

void Step::commit(std::span<const Accept> accept) {
  const OpenStep open("commit", impl_);
  StepImpl& step = *open.step;
  if (const auto unwritten = first_unwritten(step)) {
    step.abort();
    fail("commit: ", *unwritten, " was not written, so the step is aborted; write every one");
  }
  const std::vector<Accepted> accepted = resolve_accept(step, open.transaction->batch(), accept);
  const std::vector<SlotMove> moves = open.transaction->moves(accepted);
  try {
    if (step.runner != nullptr) step.runner->finish(moves);
  } catch (...) {
    step.abort();  // Some tokens may have moved.
    throw;
  }
  {
    const std::scoped_lock lock(step.cache->mutex);
    open.transaction->commit(accepted);
    StoreTier* stores = step.cache->stores.get();
    if (stores) stores->committed(open.transaction->batch(), accepted, step.per_token);
  }
  step.end();
}

void Step::abort() noexcept {
  if (impl_ == nullptr || impl_->cache->inherited()) return;
  if (impl_->reentered()) {
    impl_->abort_wanted = true;
    return;
  }
  const std::scoped_lock lock(impl_->mutex);
  impl_->abort();
}

bool Step::is_open() const {
  if (impl_ == nullptr || impl_->cache->inherited()) return false;
  if (impl_->reentered()) return !impl_->abort_wanted;
  const std::scoped_lock lock(impl_->mutex);
  return impl_->transaction.has_value();
}

}  // namespace pagedkv
