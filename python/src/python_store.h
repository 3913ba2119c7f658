// A store written in Python, as a cache calls it.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "arguments.h"
#include "pagedkv/store.h"

namespace pagedkv::python {

nb::list to_list(std::span<const std::string> keys);
Store::Bytes bytes_view(const nb::bytes& bytes);

class PythonStore final : public Store {
 public:
  /// `store` is a pagedkv._store_calls._Checked, which returns lists of the right length and types.
  explicit PythonStore(nb::handle store) : store_(store.inc_ref()) {}
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;
  ~PythonStore() override;

  std::vector<Status> contains(std::span<const std::string> keys) override;
  std::vector<Status> get(std::span<const std::string> keys, const Buffers& buffers) override;
  std::vector<Status> put(std::span<const std::string> keys,
                          std::span<const Bytes> values) override;

  /// Null once it is disconnected. Needs the GIL.
  [[nodiscard]] nb::handle object() const { return store_; }
  /// Lets go of the Python object, after which every call fails. Needs the GIL.
  void disconnect();

  /// The calls that have returned so far.
  [[nodiscard]] int64_t answers() const { return answers_; }

 private:
  template <class Arguments, class Interpret>
  std::vector<Status> call(const char* method, const Arguments& arguments,
                           const Interpret& interpret);

  nb::handle store_;
  std::atomic<int64_t> answers_ = 0;
};

}  // namespace pagedkv::python
