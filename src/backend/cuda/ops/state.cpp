#include "backend/cuda/ops/state.h"

#include <atomic>
#include <utility>

#include "base/check.h"

namespace pagedkv::cuda {
namespace {

struct OperatorStates {
  std::mutex mutex;
  std::map<int, OperatorState> by_index;
};

OperatorStates& operator_states() {
  static auto* const all = new OperatorStates;  // Never destroyed, since CUDA may shut down first.
  return *all;
}

}  // namespace

OperatorState::OperatorState(int device)
    : processors(attribute(cudaDevAttrMultiProcessorCount, device)) {}

const float* OperatorState::constants(std::span<const float> values) {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  const std::scoped_lock lock(mutex_);
  auto found = constants_.find(bytes);
  if (found == constants_.end()) {
    DeviceMemory copy = allocate_device(std::ssize(bytes));
    UploadList arrays;
    arrays.add(values, copy.get());
    upload_now(staging, arrays);
    found = constants_.emplace(bytes, std::move(copy)).first;
  }
  return reinterpret_cast<const float*>(found->second.get());
}

OperatorState& state_for(std::string_view call, int device, Stream stream) {
  const std::scoped_lock lock(operator_states().mutex);
  auto& states = operator_states().by_index;
  if (!states.contains(device)) {
    check_not_captured(call, stream, "call the operator once before capturing it");
  }
  return states.try_emplace(device, device).first->second;
}

void report_fault(int device) {
  const std::scoped_lock lock(operator_states().mutex);
  const auto found = operator_states().by_index.find(device);
  if (found == operator_states().by_index.end()) return;
  FaultRecord& record = *found->second.record;
  const std::atomic_ref state(record.state);
  if (state.load(std::memory_order_acquire) != FaultRecord::kFull) return;
  const std::string message = describe(record.call, record.fault);
  state.store(FaultRecord::kEmpty, std::memory_order_release);
  throw InvalidArgument(message);
}

}  // namespace pagedkv::cuda
