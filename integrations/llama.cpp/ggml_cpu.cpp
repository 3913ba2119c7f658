#include "ggml_cpu.h"

#include <stdexcept>
#include <string_view>

#include "ggml-backend.h"

namespace pagedkv::llama {

GgmlCpu::GgmlCpu()
    : backend_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)),
      context_(ggml_init(
          {ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false), nullptr, true})) {
  if (!backend_) throw std::runtime_error("ggml has no CPU back end");
  graph_ = ggml_new_graph_custom(context_.get(), 1, false);
  tasks_node_ = ggml_custom_4d(context_.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, take_tasks,
                               GGML_N_TASKS_MAX, this);
  tasks_node_->flags |= GGML_TENSOR_FLAG_COMPUTE;
}

void* GgmlCpu::function(const char* name) const {
  return ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(ggml_backend_get_device(backend_.get())), name);
}

void GgmlCpu::set_threads(int threads) {
  reinterpret_cast<ggml_backend_set_n_threads_t>(function("ggml_backend_set_n_threads"))(
      backend_.get(), threads);
}

bool GgmlCpu::shares_threads() const {
  const auto features =
      reinterpret_cast<ggml_backend_get_features_t>(function("ggml_backend_get_features"));
  const ggml_backend_feature* feature =
      features(ggml_backend_dev_backend_reg(ggml_backend_get_device(backend_.get())));
  while (feature->name != nullptr && std::string_view(feature->name) != "OPENMP") ++feature;
  return feature->name != nullptr;
}

void GgmlCpu::take_tasks(ggml_tensor* /*node*/, int /*thread*/, int /*threads*/, void* self) {
  auto& cpu = *static_cast<GgmlCpu*>(self);
  for (size_t i = cpu.next_++; i < cpu.count_; i = cpu.next_++) (*cpu.task_)(i);
}

void GgmlCpu::parallel_for(size_t count, const std::function<void(size_t)>& task) {
  task_ = &task;
  count_ = count;
  next_ = 0;
  if (compute(tasks_node_) != GGML_STATUS_SUCCESS || next_ < count) {
    throw std::runtime_error("ggml's threads did not run the tasks");
  }
}

ggml_status GgmlCpu::compute(ggml_tensor* node) {
  ggml_graph_clear(graph_);
  ggml_graph_add_node(graph_, node);
  return ggml_backend_graph_compute(backend_.get(), graph_);
}

}  // namespace pagedkv::llama
