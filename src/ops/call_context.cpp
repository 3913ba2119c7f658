#include "ops/call_context.h"

#include <cmath>
#include <span>
#include <variant>

#include "backend/cpu/ops/move.h"
#include "backend/cuda/operators.h"
#include "base/check.h"
#include "platform/thread_pool.h"

namespace pagedkv::ops {

Executor& executor_of(const Options& options) {
  return options.executor != nullptr ? *options.executor : *default_executor();
}

CallContext::CallContext(std::string_view call, const Named& data, const Options& options)
    : call_(call), device_tensor_(data.name), device_(data.view.device), options_(options) {
  if (is_gpu({call, data.name}, device_)) cuda::begin_operator(call, device_.index);
}

void CallContext::add_index_or_scale(const char* name, const TensorView& view) {
  require(view.device == Device() || view.device == device_, call_, ": ", name, " is on ",
          view.device, ", but ", device_tensor_, " is on ", device_, "; move it there",
          is_cpu() ? "" : ", or to the host");
  indexes_and_scales_.push_back({name, view});
}

Indexes CallContext::indexes(const char* name, const TensorView& view, size_t rank,
                             std::string_view meaning) {
  add_index_or_scale(name, view);
  return {{call_, name}, view, rank, meaning};
}

void CallContext::read_scales(const char* name, const Scale& scale, MovePart& part) {
  const Argument argument{call_, name};
  std::vector<float>& scales = part.scales;
  if (const auto* view = std::get_if<TensorView>(&scale)) {
    add_index_or_scale(name, *view);
    check_view(argument, *view);
    check_dtype(argument, *view, DType::kFloat32);
    const int64_t heads = part.shape[0];
    const int64_t count = element_count(*view);
    require(count == 1 || (view->rank == 1 && count == heads), argument, " has shape ",
            shape_of(*view), "; pass one value", heads > 1 ? ", or one for each head" : "");
    const auto* values = static_cast<const float*>(view->data);
    if (view->device != Device()) {
      part.gpu_scales = {name, values, count > 1 ? view->strides[0] : 0};
      return;
    }
    for (int64_t i = 0; i < count; ++i) scales.push_back(values[i * view->strides[0]]);
  } else {
    scales.push_back(std::get<float>(scale));
  }
  for (size_t i = 0; i < scales.size(); ++i) {
    if (std::isfinite(scales[i]) && scales[i] > 0) continue;
    fail(argument, scales.size() > 1 ? concat("[", i, "]") : "", " is ", scales[i],
         "; pass a positive, finite scale");
  }
}

void CallContext::check_data(std::initializer_list<Named> outputs,
                             std::initializer_list<Named> inputs) const {
  for (const auto& tensors : {outputs, inputs}) {
    for (const Named& tensor : tensors) {
      require(tensor.view.device == device_, call_, ": ", tensor.name, " is on ",
              tensor.view.device, ", but ", device_tensor_, " is on ", device_,
              "; put both on one device");
    }
  }
  for (const Named& output : outputs) {
    const Argument argument{call_, output.name};
    check_writable(argument, output.view);
    for (const auto& others :
         {std::span(outputs.begin(), &output), std::span(inputs), std::span(indexes_and_scales_)}) {
      for (const Named& other : others) {
        require(!may_overlap(output.view, other.view), argument, " overlaps ", other.name,
                "; give each its own memory");
      }
    }
  }
}

void CallContext::run(Move move, const Route& route) const {
  if (is_cpu()) {
    if (move.runs.empty()) return;
    cpu::run_move(move, executor_of(options_));
  } else {
    cuda::run_move(call_, move.parts, route, device_.index, options_.stream);
  }
}

void synchronize(Device device, Stream stream) {
  if (is_gpu({"synchronize", "device"}, device)) cuda::synchronize_operators(device.index, stream);
}

}  // namespace pagedkv::ops
