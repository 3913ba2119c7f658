#include "stores.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "bindings.h"
#include "pagedkv/error.h"

namespace pagedkv::python {
namespace {

using Status = Store::Status;
using Keys = std::span<const std::string>;

// A thread that takes the GIL while Python shuts down is killed. So an exit handler sets `exiting`,
// which stops new calls into Python, and waits for those under way.
std::atomic<bool> exiting = false;
std::atomic<int> calls_under_way = 0;
thread_local int calls_on_this_thread = 0;

/// Runs `work` with the GIL, from any thread. Returns false, having done nothing, at exit.
template <class Work>
bool with_gil(const Work& work) {
  struct Count {
    Count() { ++calls_under_way, ++calls_on_this_thread; }
    ~Count() { --calls_under_way, --calls_on_this_thread; }
  } const count;
  if (exiting) return false;
  const nb::gil_scoped_acquire gil;
  work();
  return true;
}

void stop_calling_python() {
  exiting = true;
  without_gil([] {
    while (calls_under_way > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

Store::Bytes view(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

nb::list to_list(Keys keys) {
  nb::list list;
  for (const std::string& key : keys) list.append(nb::str(key.data(), key.size()));
  return list;
}

/// Calls a pagedkv._store_calls._Checked, which returns lists of the right length and types.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::handle store) : store_(store.inc_ref()) {}
  ~PythonStore() override {
    with_gil([&] { store_.dec_ref(); });
  }

  std::vector<Status> contains(Keys keys) override {
    return call([&] { return store_.attr("contains")(to_list(keys)); },
                [](size_t, nb::handle found) {
                  return nb::cast<bool>(found) ? Status::kOk : Status::kMissing;
                });
  }

  std::vector<Status> get(Keys keys, const Buffers& buffers) override {
    return call([&] { return store_.attr("get")(to_list(keys)); },
                [&](size_t index, nb::handle value) {
                  if (value.is_none()) return Status::kMissing;
                  const Bytes bytes = view(nb::cast<nb::bytes>(value));
                  const std::span<std::byte> buffer = buffers(index, bytes.size());
                  if (buffer.size() < bytes.size()) return Status::kFailed;
                  std::ranges::copy(bytes, buffer.begin());
                  return Status::kOk;
                });
  }

  std::vector<Status> put(Keys keys, std::span<const Bytes> values) override {
    const auto method = [&] {
      nb::list copies;  // The store may keep them.
      for (const Bytes value : values) copies.append(nb::bytes(value.data(), value.size()));
      return store_.attr("put")(to_list(keys), copies);
    };
    return call(method, [](size_t, nb::handle stored) {
      return nb::cast<bool>(stored) ? Status::kOk : Status::kFailed;
    });
  }

 private:
  template <class Method, class Interpret>
  static std::vector<Status> call(const Method& method, const Interpret& interpret) {
    std::vector<Status> statuses;
    const bool called = with_gil([&] {
      try {
        const nb::object results = method();
        for (const nb::handle item : results) statuses.push_back(interpret(statuses.size(), item));
      } catch (const nb::python_error& error) {  // It must be destroyed with the GIL held.
        // The cache takes any exception for a miss, but Ctrl-C is meant for the program.
        if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
        throw IoError(std::string("the store raised ") + nb::type_name(error.type()).c_str());
      }
    });
    if (!called) throw IoError("Python is shutting down");
    return statuses;
  }

  nb::handle store_;
};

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
  for (const nb::handle value : values) views.push_back(view(nb::cast<nb::bytes>(value)));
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
  module.def("stop_calling_python", stop_calling_python);
  module.def("forget_other_threads", [] { calls_under_way = calls_on_this_thread; });
}

}  // namespace pagedkv::python
