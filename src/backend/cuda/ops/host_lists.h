#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/cuda/ops/state.h"
#include "plan/ops/move.h"
#include "plan/ops/route.h"

namespace pagedkv::cuda {

/// Sends the lists and scales that lie on the host, and points them at their copies.
class HostLists {
 public:
  void add(IndexList& list) {
    if (list.on_gpu || list.data == nullptr) return;
    const auto [rows, columns] = list.shape;
    std::vector<int64_t>& entries = packed_.emplace_back();
    entries.reserve(static_cast<size_t>(rows * columns));
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) entries.push_back(list(i, j));
    }
    list = {.name = list.name, .shape = list.shape, .strides = {columns, 1}};
    if (!entries.empty()) indexes_.emplace_back(&list, arrays_.add(entries));
  }

  /// One scale travels as a kernel's parameter instead.
  void add(const std::vector<float>& scales, ScaleList& on_gpu) {
    if (scales.size() > 1) scales_.emplace_back(&on_gpu, arrays_.add(scales));
  }

  void send(std::string_view call, OperatorState& gpu, Stream stream) {
    if (indexes_.empty() && scales_.empty()) return;
    check_not_captured(call, stream, "pass indexes, lengths and scales as tensors on the GPU");
    const Upload& upload = upload_.emplace(gpu.uploads, arrays_, stream);
    for (const auto& [list, place] : indexes_) list->data = upload[place];
    for (const auto& [list, place] : scales_) *list = {.data = upload[place], .stride = 1};
  }

 private:
  std::list<std::vector<int64_t>> packed_;
  std::vector<std::pair<IndexList*, UploadOffset<int64_t>>> indexes_;
  std::vector<std::pair<ScaleList*, UploadOffset<float>>> scales_;
  UploadList arrays_;
  std::optional<Upload> upload_;
};

}  // namespace pagedkv::cuda
