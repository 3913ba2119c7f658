// Tells NumPy's arrays and torch's tensors from other objects, without importing either library.
#pragma once

#include <nanobind/nanobind.h>

namespace pagedkv::python {

/// A subclass does not count, since it may export itself in another way.
bool is_numpy_array(nanobind::handle object);

bool is_torch_tensor(nanobind::handle object);

}  // namespace pagedkv::python
