// The host's own CPU back end, which lends pagedkv its threads and computes what pagedkv cannot.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "ggml-cpp.h"
#include "pagedkv/executor.h"

namespace pagedkv::llama {

/// Tasks run inside a custom ggml operator, and so on whichever OpenMP runtime ggml was built with.
/// Threads: as with any ggml back end, calls must not overlap.
class GgmlCpu final : public Executor {
 public:
  /// Errors: std::runtime_error if ggml has no CPU back end.
  GgmlCpu();
  GgmlCpu(const GgmlCpu&) = delete;
  GgmlCpu& operator=(const GgmlCpu&) = delete;

  void set_threads(int threads);
  /// Without OpenMP, each CPU back end starts threads of its own.
  [[nodiscard]] bool shares_threads() const;

  void parallel_for(size_t count, const std::function<void(size_t)>& task) override;
  ggml_status compute(ggml_tensor* node);

 private:
  [[nodiscard]] void* function(const char* name) const;
  static void take_tasks(ggml_tensor* node, int thread, int threads, void* self);

  ggml_backend_ptr backend_;
  ggml_context_ptr context_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* tasks_node_ = nullptr;
  const std::function<void(size_t)>* task_ = nullptr;
  size_t count_ = 0;
  std::atomic<size_t> next_ = 0;
};

}  // namespace pagedkv::llama
