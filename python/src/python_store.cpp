#include "python_store.h"

#include <algorithm>
#include <utility>

#include "gil.h"
#include "pagedkv/error.h"

namespace pagedkv::python {
namespace {

/// The store may still be running when Python shuts down, and no destructor may run after that.
PyObject* call_or_wait_for_exit(nb::handle function, nb::handle arguments) noexcept {
  try {
    return PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  } catch (...) {
    wait_for_exit();
  }
}

std::string describe_error(const nb::python_error& error) {
  std::string text = nb::type_name(error.type()).c_str();
  const nb::object message = nb::steal(PyObject_Str(error.value().ptr()));
  const char* utf8 = message.is_valid() ? PyUnicode_AsUTF8AndSize(message.ptr(), nullptr) : nullptr;
  PyErr_Clear();
  return utf8 == nullptr || *utf8 == '\0' ? text : text + ": " + utf8;
}

}  // namespace

nb::list to_list(std::span<const std::string> keys) {
  nb::list list;
  for (const std::string& key : keys) list.append(nb::str(key.data(), key.size()));
  return list;
}

Store::Bytes bytes_view(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

PythonStore::~PythonStore() {
  if (store_.is_valid()) with_gil([this] { disconnect(); });
}

void PythonStore::disconnect() { std::exchange(store_, nb::handle()).dec_ref(); }

template <class Arguments, class Interpret>
std::vector<Store::Status> PythonStore::call(const char* method, const Arguments& arguments,
                                             const Interpret& interpret) {
  // The cache's own threads have no Python state between calls, and no caller to raise to.
  const bool has_caller = PyGILState_GetThisThreadState() != nullptr;
  std::vector<Status> statuses;
  const bool called = with_gil([&] {
    if (!store_.is_valid()) throw IoError("its cache has been dropped");
    try {
      const nb::object function = nb::getattr(store_, method);
      const nb::object results = nb::steal(call_or_wait_for_exit(function, arguments()));
      ++answers_;
      if (!results.is_valid()) throw nb::python_error();
      for (const nb::handle item : results) statuses.push_back(interpret(statuses.size(), item));
    } catch (nb::python_error& error) {  // It must be destroyed with the GIL held.
      if (!has_caller || error.matches(PyExc_Exception)) throw IoError(describe_error(error));
      // SystemExit, KeyboardInterrupt and their like are meant for the program.
      error.restore();
      throw Interrupted("a store raised");
    }
  });
  if (!called) throw IoError("Python is shutting down");
  return statuses;
}

std::vector<Store::Status> PythonStore::contains(std::span<const std::string> keys) {
  return call(
      "contains", [&] { return nb::make_tuple(to_list(keys)); },
      [](size_t, nb::handle found) {
        return nb::cast<bool>(found) ? Status::kOk : Status::kMissing;
      });
}

std::vector<Store::Status> PythonStore::get(std::span<const std::string> keys,
                                            const Buffers& buffers) {
  return call(
      "get", [&] { return nb::make_tuple(to_list(keys)); },
      [&](size_t index, nb::handle value) {
        if (value.is_none()) return Status::kMissing;
        const Bytes bytes = bytes_view(nb::cast<nb::bytes>(value));
        const std::span<std::byte> buffer = buffers(index, bytes.size());
        if (buffer.size() < bytes.size()) return Status::kFailed;
        std::ranges::copy(bytes, buffer.begin());
        return Status::kOk;
      });
}

std::vector<Store::Status> PythonStore::put(std::span<const std::string> keys,
                                            std::span<const Bytes> values) {
  const auto arguments = [&] {
    nb::list copies;  // The store may keep them.
    for (const Bytes value : values) copies.append(nb::bytes(value.data(), value.size()));
    return nb::make_tuple(to_list(keys), copies);
  };
  return call("put", arguments, [](size_t, nb::handle stored) {
    return nb::cast<bool>(stored) ? Status::kOk : Status::kFailed;
  });
}

}  // namespace pagedkv::python
