// The three objects that ggml's loader expects: a registry entry, its device, and a back end.
#include <cstdint>
#include <exception>
#include <string_view>

#include "flash_attention.h"
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "ggml_cpu.h"
#include "host_check.h"
#include "mask_plans.h"
#include "status_log.h"

namespace pagedkv::llama {
namespace {

constexpr const char* kName = "pagedkv";
constexpr const char* kDescription = "pagedkv's attention on the CPU";

ggml_backend_dev_t registered_device();

/// llama.cpp makes one for each context.
class Backend {
 public:
  Backend();
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  static Backend& of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }
  ggml_backend_t handle() { return &handle_; }

  bool takes(const FlashAttention& node) {
    // A micro-batch without outputs may leave the last layers no tokens, which is worth no line.
    if (phase_ == Phase::kTrials || ggml_is_empty(&node.out)) return false;
    const auto reason =
        shares_threads_ ? node.reason_to_decline() : "this ggml has no OpenMP threads to share";
    if (reason) log_.left_to_ggml(*reason);
    return !reason;
  }

  /// A softmax with a mask is attention that llama.cpp has built from plain operators.
  void note_softmax(const ggml_tensor& node) {
    if (phase_ == Phase::kTrials || node.src[1] == nullptr) return;
    log_.left_to_ggml("it does not use flash attention, as with -fa off");
  }

  static void set_threads(ggml_backend_t handle, int threads) {
    of(handle).cpu_.set_threads(threads);
  }

  /// The callback is left to the host's CPU back end, which runs between any two nodes of this one.
  static void set_abort_callback(ggml_backend_t handle, ggml_abort_callback /*callback*/,
                                 void* /*data*/) {
    if (of(handle).phase_ == Phase::kNew) of(handle).phase_ = Phase::kTrials;
  }

 private:
  void note_layers(ggml_cgraph* graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
      const ggml_tensor& node = *ggml_graph_node(graph, i);
      if (node.op == GGML_OP_FLASH_ATTN_EXT) log_.assigned(FlashAttention(node));
    }
  }

  ggml_status compute(ggml_cgraph* graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
      ggml_tensor* node = ggml_graph_node(graph, i);
      if (ggml_op_is_empty(node->op) || (node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
      if (node->op == GGML_OP_FLASH_ATTN_EXT && attend(FlashAttention(*node))) continue;
      if (const ggml_status status = cpu_.compute(node); status != GGML_STATUS_SUCCESS) {
        return status;
      }
    }
    return GGML_STATUS_SUCCESS;
  }

  /// A mask's values are known only now, so a node that was taken may yet be left to ggml.
  bool attend(const FlashAttention& node) {
    phase_ = Phase::kRunning;
    if (!takes(node)) return false;
    try {
      if (const ops::AttentionPlan* plan = plans_.find(node, cpu_)) {
        node.compute(*plan, cpu_);
        log_.computed();
        return true;
      }
      log_.left_to_ggml("its mask weighs some keys, and does not only hide them");
    } catch (const std::exception& error) {
      log_.left_to_ggml(std::string("of this error: ") + error.what());
    }
    return false;
  }

  ggml_backend handle_{};
  ggml_backend_device device_;  // A copy of its own, since ggml asks the device what it supports.
  // A new context of llama.cpp first splits trial graphs. It turns `-fa auto` and `kv_rows` off if
  // attention lands on another device than its layer, which it takes for a slow fallback. So no
  // node is taken during the trials. They follow its first setting of an abort callback, and come
  // before the scheduler first synchronizes.
  enum class Phase : uint8_t { kNew, kTrials, kRunning } phase_ = Phase::kNew;
  GgmlCpu cpu_;
  // A second pool would compete with ggml's, which spins, and decode ten times as slowly.
  const bool shares_threads_ = cpu_.shares_threads();
  MaskPlans plans_;
  StatusLog log_;
};

// Each member is set by its name, so that a ggml with more or fewer of them still compiles.
Backend::Backend() : device_(*registered_device()) {
  static ggml_guid guid = {0x70, 0x61, 0x67, 0x65, 0x64, 0x6b, 0x76, 0x9d,
                           0x31, 0xc4, 0x5e, 0x82, 0x0b, 0xf7, 0x46, 0xa9};
  device_.context = this;
  handle_.guid = &guid;
  handle_.device = &device_;
  handle_.context = this;
  ggml_backend_i& calls = handle_.iface;
  calls.get_name = [](ggml_backend_t) { return kName; };
  calls.free = [](ggml_backend_t handle) { delete &of(handle); };
  calls.synchronize = [](ggml_backend_t handle) { of(handle).phase_ = Phase::kRunning; };
  calls.graph_optimize = [](ggml_backend_t handle, ggml_cgraph* graph, auto...) {
    of(handle).note_layers(graph);
  };
  calls.graph_compute = [](ggml_backend_t handle, ggml_cgraph* graph) {
    return of(handle).compute(graph);
  };
}

ggml_backend_t make_backend(ggml_backend_dev_t /*device*/, const char* /*parameters*/) {
  try {
    return (new Backend())->handle();
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("pagedkv: %s\n", error.what());
    return nullptr;
  }
}

bool supports(ggml_backend_dev_t device, const ggml_tensor* node) {
  auto* backend = static_cast<Backend*>(device->context);
  if (node->op == GGML_OP_SOFT_MAX && backend != nullptr) backend->note_softmax(*node);
  if (node->op != GGML_OP_FLASH_ATTN_EXT) return ggml_op_is_empty(node->op);
  return backend != nullptr ? backend->takes(FlashAttention(*node))
                            : !FlashAttention(*node).reason_to_decline();
}

ggml_backend_reg_t registry_entry() {
  static ggml_backend_reg entry = [] {
    ggml_backend_reg made{};
    made.api_version = GGML_BACKEND_API_VERSION;
    made.iface.get_name = [](ggml_backend_reg_t) { return kName; };
    made.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
    made.iface.get_device = [](ggml_backend_reg_t, size_t) { return registered_device(); };
    made.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
      if (std::string_view(name) == "ggml_backend_set_n_threads") {
        return reinterpret_cast<void*>(Backend::set_threads);
      }
      if (std::string_view(name) == "ggml_backend_set_abort_callback") {
        return reinterpret_cast<void*>(Backend::set_abort_callback);
      }
      return nullptr;
    };
    warn_if_untested();
    return made;
  }();
  return &entry;
}

/// An accelerator on the CPU's own buffers: the scheduler gives it nodes and copies nothing.
ggml_backend_dev_t registered_device() {
  static ggml_backend_device device = [] {
    ggml_backend_device made{};
    made.reg = registry_entry();
    ggml_backend_device_i& calls = made.iface;
    calls.get_name = [](ggml_backend_dev_t) { return kName; };
    calls.get_description = [](ggml_backend_dev_t) { return kDescription; };
    calls.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
    calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    calls.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
      *properties = {};
      properties->name = kName;
      properties->description = kDescription;
      properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    };
    calls.init_backend = make_backend;
    calls.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
    calls.supports_op = supports;
    calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
      return ggml_backend_buft_is_host(type);
    };
    return made;
  }();
  return &device;
}

}  // namespace
}  // namespace pagedkv::llama

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  return pagedkv::llama::is_the_expected_host() ? pagedkv::llama::registry_entry() : nullptr;
}
