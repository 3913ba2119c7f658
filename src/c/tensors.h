// DLPack's tensors as views.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "c/arguments.h"
#include "pagedkv/pagedkv_c.h"
#include "pagedkv/tensor.h"

namespace pagedkv::c {

Device to_device(const DLDevice& device, const char* name);
DType to_dtype(DLDataType dtype, const char* name);
MutableTensorView to_view(const DLTensor* tensor, const char* name);

/// For a tensor that may be null.
std::optional<MutableTensorView> to_optional_view(const DLTensor* tensor, const char* name);

template <class View = TensorView>
std::vector<View> to_views(const DLTensor* tensors, int64_t count, const char* name) {
  std::vector<View> views;
  for (const DLTensor& tensor : array(tensors, count, name)) {
    views.emplace_back(to_view(&tensor, name));
  }
  return views;
}

}  // namespace pagedkv::c
