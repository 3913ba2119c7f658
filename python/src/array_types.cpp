#include "array_types.h"

namespace pagedkv::python {
namespace {

/// Sets `type` to the class of that name, once its module has been imported. The GIL guards `type`,
/// and its reference is kept for ever.
PyTypeObject* find_type(PyTypeObject*& type, const char* module, const char* name) {
  if (type != nullptr) return type;
  if (PyObject* loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module)) {
    nanobind::object found = nanobind::getattr(loaded, name, nanobind::none());
    if (found.is_type()) type = reinterpret_cast<PyTypeObject*>(found.release().ptr());
  }
  return type;
}

}  // namespace

bool is_numpy_array(nanobind::handle object) {
  static PyTypeObject* type = nullptr;
  return Py_TYPE(object.ptr()) == find_type(type, "numpy", "ndarray");
}

bool is_torch_tensor(nanobind::handle object) {
  static PyTypeObject* type = nullptr;
  return !is_numpy_array(object) && find_type(type, "torch._C", "TensorBase") != nullptr &&
         PyObject_TypeCheck(object.ptr(), type) != 0;
}

}  // namespace pagedkv::python
