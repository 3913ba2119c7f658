#include <exception>

#include "arguments.h"
#include "bindings.h"
#include "pagedkv/build_info.h"
#include "pagedkv/error.h"

namespace pagedkv::python {
namespace {

void set_error(nb::handle type, const Error& error) {
  PyErr_SetObject(type.ptr(), to_message(error.what()).ptr());
}

void set_error(nb::handle type, const IoError& error) {
  const nb::object message = to_message(error.what());
  const nb::object raised = error.code() != 0 ? type(error.code(), message) : type(message);
  PyErr_SetObject(type.ptr(), raised.ptr());
}

/// Raises the class called `name` in pagedkv/_errors.py for each C++ `Exception`.
template <class Exception>
void translate(const char* name) {
  nb::object type = nb::module_::import_("pagedkv._errors").attr(name);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          set_error(static_cast<PyObject*>(python_type), error);
        }
      },
      type.release().ptr());
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // A cache may rightly live until exit.
  translate<Error>("Error");     // The last one registered is tried first.
  translate<BadRecord>("BadRecord");
  translate<IoError>("IoError");
  translate<CannotRewind>("CannotRewind");
  translate<OutOfPages>("OutOfPages");
  translate<InvalidArgument>("InvalidArgument");
  bind_options(module);
  bind_sequence(module);
  bind_step(module);
  bind_stores(module);
  bind_cache(module);
  bind_merge(module);
  bind_ops(module);
  module.attr("version") = PAGEDKV_VERSION;
  module.def("cpu_target", [] { return nb::str(build_info().cpu_target.c_str()); });
  module.def("available_cpus", [] { return build_info().available_cpus; });
  module.def("memory_limit", [] { return build_info().memory_limit; });
}

}  // namespace
}  // namespace pagedkv::python

NB_MODULE(_core, module) { pagedkv::python::bind(module); }  // NOLINT: the macro's own code.
