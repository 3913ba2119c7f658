// One call of an operator: finds its device, checks its tensors against that, and runs it there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "ops/arguments.h"
#include "plan/ops/route.h"

namespace pagedkv::ops {

Executor& executor_of(const Options& options);

class CallContext {
 public:
  /// `call` is the operator's name, a string literal. The call runs on the device of `data`.
  /// Errors: InvalidArgument for a GPU that cannot be used, or has a fault to report.
  CallContext(std::string_view call, const Named& data, const Options& options);

  [[nodiscard]] std::string_view call() const { return call_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool is_cpu() const { return device_ == Device(); }

  /// Takes indexes that lie on the host or on the call's device. `name` is a string literal, and
  /// `view` must outlive this object.
  Indexes indexes(const char* name, const TensorView& view, size_t rank, std::string_view meaning);

  /// Gives `part` one scale, or one for each of its heads. Scales on the host are checked here.
  void read_scales(const char* name, const Scale& scale, MovePart& part);

  /// Refuses data on another device, and outputs that overlap themselves, each other, an input, or
  /// the indexes and scales that were taken before this call.
  void check_data(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) const;

  /// Runs a move whose arguments have passed every check. The CPU follows `move.runs`, and a GPU
  /// follows `route`.
  void run(Move move, const Route& route) const;

 private:
  void add_index_or_scale(const char* name, const TensorView& view);

  std::string_view call_;
  std::string_view device_tensor_;  // The name of the tensor that decided the device.
  Device device_;
  Options options_;
  std::vector<Named> indexes_and_scales_;
};

}  // namespace pagedkv::ops
