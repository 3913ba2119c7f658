// What a device does with pages and plans. Arguments are checked before they get here. Calls may
// overlap as long as none writes slots that another uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "backend/kv_view.h"
#include "pagedkv/sequence.h"
#include "pagedkv/tensor.h"
#include "plan/plan.h"

namespace pagedkv {

/// What a step asks for. All that it refers to outlives the step's runner.
struct StepWork {
  const WritePlan& writes;
  std::span<const PageCopy> copies;  // To make before anything else.
  /// The plan that most of a group's `attend` calls will get, for a back end that prepares them.
  /// It is made when it is first asked for.
  std::function<const AttentionPlan&(size_t group)> attention;
  Stream stream = nullptr;
};

/// Runs the layers of one step, and keeps what they have in common. Its pages may go to other
/// steps once it is finished or destroyed.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  /// `v` is null for a latent layer.
  virtual void write(size_t layer, const TensorView& k, const TensorView* v) = 0;
  /// `plan` outlives the runner.
  virtual void attend(size_t layer, const AttentionPlan& plan, const AttendArguments& with) = 0;
  virtual void write_and_attend(size_t layer, const TensorView& k, const TensorView* v,
                                const AttentionPlan& plan, const AttendArguments& with) {
    write(layer, k, v);
    attend(layer, plan, with);
  }

  /// One row for each of `WritePlan::states_before`, and of `states_after`.
  virtual void read_state(size_t state, const MutableTensorView& out) = 0;
  virtual void write_state(size_t state, const TensorView& values) = 0;

  /// The last call of a step that commits.
  virtual void finish(std::span<const SlotMove> moves) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<StepRunner> start(const StepWork& work) = 0;

  /// Decodes the tokens of `spans`, one after another. Both outputs are on the host, or both on
  /// the back end's device.
  virtual void read(size_t layer, std::span<const Span> spans, const MutableTensorView& keys,
                    const MutableTensorView& values, Stream stream) = 0;

  /// The same tokens as stored, dense [token][kv_head][`row_bytes`], alike on every back end. A
  /// latent layer has no `values`. These take host memory, and use no executor.
  virtual void export_rows(size_t layer, std::span<const Span> spans, std::byte* keys,
                           std::byte* values) = 0;
  virtual void import_rows(size_t layer, std::span<const Span> spans, const std::byte* keys,
                           const std::byte* values) = 0;

  /// One state of a snapshot, dense, in host memory.
  virtual void export_state(size_t state, int64_t snapshot, std::byte* to) = 0;
  virtual void import_state(size_t state, int64_t snapshot, const std::byte* from) = 0;

  /// Copies whole pages, which no other call is using. It is called with the cache's lock held, so
  /// it uses no executor and waits for no device.
  virtual void move_pages(std::span<const PageMove> moves) = 0;

  /// The bytes at these addresses are no longer needed. It is called without the cache's lock.
  virtual void discard(Range addresses) = 0;
};

}  // namespace pagedkv
