#include "stores.h"

#include <string>
#include <vector>

#include "bindings.h"
#include "python_store.h"

namespace pagedkv::python {
namespace {

using Status = Store::Status;

/// One of the library's stores.
struct StoreHandle {
  std::shared_ptr<Store> store;
  std::string address;
};

std::vector<std::string> to_keys(nb::handle keys, const char* call) {
  const char* wanted = "a list of strings";
  if (nb::isinstance<nb::str>(keys)) refuse({call, "keys"}, keys, wanted);
  std::vector<std::string> list;
  for (const nb::handle key : to_items(keys, {call, "keys"}, wanted)) {
    list.push_back(to_text(key, {call, "a key"}));
  }
  return list;
}

nb::list successes(const std::vector<Status>& statuses) {
  nb::list list;
  for (const Status status : statuses) list.append(status == Status::kOk);
  return list;
}

nb::list contains(const StoreHandle& self, nb::handle keys) {
  const std::vector<std::string> list = to_keys(keys, "contains");
  return successes(without_gil([&] { return self.store->contains(list); }));
}

nb::list get(const StoreHandle& self, nb::handle keys) {
  const std::vector<std::string> list = to_keys(keys, "get");
  std::vector<std::vector<std::byte>> values(list.size());
  const std::vector<Status> statuses = without_gil([&] {
    return self.store->get(list, [&](size_t index, size_t size) {
      values[index].resize(size);
      return std::span(values[index]);
    });
  });
  nb::list results;
  for (size_t i = 0; i < list.size(); ++i) {
    const std::vector<std::byte> value = std::move(values[i]);
    results.append(statuses[i] == Status::kOk ? nb::object(nb::bytes(value.data(), value.size()))
                                              : nb::none());
  }
  return results;
}

nb::list put(const StoreHandle& self, nb::handle keys, const nb::tuple& values) {
  const std::vector<std::string> list = to_keys(keys, "put");
  std::vector<Store::Bytes> views;
  for (const nb::handle value : values) views.push_back(bytes_view(nb::cast<nb::bytes>(value)));
  return successes(without_gil([&] { return self.store->put(list, views); }));
}

StoreHandle directory_store(const nb::bytes& path, nb::handle size) {
  const std::string name(path.c_str(), path.size());
  const DirectoryOptions options{.size = to_int(size, {"DirectoryStore", "size"})};
  return {without_gil([&] { return std::make_shared<DirectoryStore>(name, options); }), ""};
}

StoreHandle valkey_store(const nb::bytes& url) {
  const auto store = std::make_shared<ValkeyStore>(std::string_view(url.c_str(), url.size()));
  return {store, store->address()};
}

}  // namespace

std::shared_ptr<Store> to_store(nb::handle store) {
  if (nb::isinstance<StoreHandle>(store)) return nb::cast<const StoreHandle&>(store).store;
  return std::make_shared<PythonStore>(store);
}

void bind_stores(nb::module_& module) {
  nb::class_<StoreHandle>(module, "Store")
      .def("contains", contains, any("keys"))
      .def("get", get, any("keys"))
      .def("put", put, any("keys"), any("values"))
      .def("address", [](const StoreHandle& self) { return nb::str(self.address.c_str()); });
  module.def("directory_store", directory_store, any("path"), any("size"));
  module.def("valkey_store", valkey_store);
}

}  // namespace pagedkv::python
