// Where a call runs, and the way from its checked arguments to that device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "ops/arguments.h"
#include "plan/ops/route.h"

namespace pagedkv::ops {

class Site {
 public:
  /// `call` is a literal, and `data` a tensor that decides the device.
  /// Errors: InvalidArgument for a GPU that cannot be used, or has a fault to report.
  Site(std::string_view call, const Named& data, const Options& options);

  [[nodiscard]] std::string_view call() const { return call_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool is_cpu() const { return device_ == Device(); }

  /// Indexes on the host or on this device. `name` is a literal, and `view` outlives the site.
  Indexes indexes(const char* name, const TensorView& view, size_t rank, std::string_view meaning);

  /// Gives `part` one scale, or one for each of its heads. Those on the host are checked.
  void read_scales(const char* name, const Scale& scale, MovePart& part);

  /// Refuses data on another device, and outputs that overlap themselves, each other, an input, or
  /// the indexes and scales so far.
  void check_data(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) const;

  /// Runs a move whose arguments have passed every check: by its runs on the CPU, else by `route`.
  void run(Move move, const Route& route) const;

 private:
  void add_small(const char* name, const TensorView& view);

  std::string_view call_;
  std::string_view decider_;
  Device device_;
  Options options_;
  std::vector<Named> small_;
};

}  // namespace pagedkv::ops
