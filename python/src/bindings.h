// Each file's part of the module.
#pragma once

#include <nanobind/nanobind.h>

#include "gil.h"

namespace pagedkv::python {

void bind_attention(nanobind::module_& ops);
void bind_cache(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_options(nanobind::module_& module);
void bind_sequence(nanobind::module_& module);
void bind_step(nanobind::module_& module);
void bind_stores(nanobind::module_& module);

/// A parameter that accepts any object, even None, so that our conversion words the error.
inline auto any(const char* name) { return nanobind::arg(name).none(); }

}  // namespace pagedkv::python
