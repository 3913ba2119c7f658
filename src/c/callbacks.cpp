// A store and an executor that call the host's C functions, and do not take their word for granted.
#include <atomic>
#include <exception>
#include <string>
#include <utility>

#include "c/arguments.h"
#include "c/handles.h"
#include "pagedkv/executor.h"
#include "pagedkv/store.h"

using namespace pagedkv;
using namespace pagedkv::c;

namespace {

using Status = Store::Status;
using Keys = std::span<const std::string>;

/// Owns the host's context.
template <class Callbacks>
class Host {
 public:
  explicit Host(const Callbacks& callbacks) : callbacks_(callbacks) {}
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() {
    if (callbacks_.destroy != nullptr) callbacks_.destroy(callbacks_.context);
  }

  const Callbacks* operator->() const { return &callbacks_; }

 private:
  Callbacks callbacks_;
};

/// The arrays of one call to the host's store.
struct KeyBatch {
  explicit KeyBatch(Keys strings)
      : count(std::ssize(strings)), statuses(strings.size(), PAGEDKV_KEY_FAILED) {
    for (const std::string& key : strings) keys.push_back(key.c_str());
  }

  [[nodiscard]] std::vector<Status> results() const {
    std::vector<Status> all(count, Status::kFailed);
    for (int64_t i = 0; i < count; ++i) {
      if (statuses[i] == PAGEDKV_KEY_OK) all[i] = Status::kOk;
      if (statuses[i] == PAGEDKV_KEY_MISSING) all[i] = Status::kMissing;
    }
    return all;
  }

  int64_t count;
  std::vector<const char*> keys;
  std::vector<pagedkv_key_status> statuses;
};

/// Hands out the buffers of one `get`, and remembers which keys got one.
struct Placement {
  enum class Key : uint8_t { kUnasked, kPlaced, kRefused };

  static void* place(void* context, int64_t index, int64_t size) noexcept {
    auto& self = *static_cast<Placement*>(context);
    if (index < 0 || index >= std::ssize(self.keys)) return nullptr;
    if (std::exchange(self.keys[index], Key::kRefused) != Key::kUnasked || size < 0) return nullptr;
    try {
      const std::span<std::byte> buffer = self.buffers(index, size);
      if (std::ssize(buffer) < size) return nullptr;
      self.keys[index] = Key::kPlaced;
      return size > 0 ? buffer.data() : context;  // Null would decline an empty value.
    } catch (...) {
      return nullptr;  // Nothing may unwind through the host's frames.
    }
  }

  const Store::Buffers& buffers;
  std::vector<Key> keys;
};

class HostStore final : public Store {
 public:
  explicit HostStore(const pagedkv_store_callbacks& callbacks) : host_(callbacks) {}

  std::vector<Status> contains(Keys keys) override {
    KeyBatch batch(keys);
    host_->contains(host_->context, batch.keys.data(), batch.count, batch.statuses.data());
    return batch.results();
  }

  std::vector<Status> get(Keys keys, const Buffers& buffers) override {
    KeyBatch batch(keys);
    Placement placement{buffers, std::vector<Placement::Key>(keys.size())};
    host_->get(host_->context, batch.keys.data(), batch.count, Placement::place, &placement,
               batch.statuses.data());
    std::vector<Status> results = batch.results();
    for (size_t i = 0; i < keys.size(); ++i) {
      const bool placed = placement.keys[i] == Placement::Key::kPlaced;
      if (results[i] == Status::kOk && !placed) results[i] = Status::kFailed;
    }
    return results;
  }

  std::vector<Status> put(Keys keys, std::span<const Bytes> values) override {
    KeyBatch batch(keys);
    std::vector<const void*> starts;
    std::vector<int64_t> sizes;
    for (const Bytes value : values) {
      starts.push_back(value.data());
      sizes.push_back(std::ssize(value));
    }
    host_->put(host_->context, batch.keys.data(), starts.data(), sizes.data(), batch.count,
               batch.statuses.data());
    std::vector<Status> results = batch.results();
    for (Status& result : results) {
      if (result == Status::kMissing) result = Status::kFailed;  // So that the loss is counted.
    }
    return results;
  }

 private:
  Host<pagedkv_store_callbacks> host_;
};

/// The tasks of one `parallel_for`. One that the host drops would leave stale bytes in a result.
struct Tasks {
  static void run(void* context, int64_t index) noexcept {
    auto& self = *static_cast<Tasks*>(context);
    if (index < 0 || index >= std::ssize(self.started) || self.started[index].exchange(true)) {
      self.strayed = true;
      return;
    }
    self.task(index);
    ++self.done;
  }

  const std::function<void(size_t)>& task;
  std::vector<std::atomic<bool>> started;
  std::atomic<size_t> done = 0;
  std::atomic<bool> strayed = false;
};

class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(const pagedkv_executor_callbacks& callbacks) : host_(callbacks) {}

  void parallel_for(size_t count, const std::function<void(size_t)>& task) override {
    Tasks tasks{task, std::vector<std::atomic<bool>>(count)};
    host_->parallel_for(host_->context, static_cast<int64_t>(count), Tasks::run, &tasks);
    if (tasks.done == count && !tasks.strayed) return;
    throw Error("the executor's parallel_for ran " + std::to_string(tasks.done) + " of " +
                std::to_string(count) + " tasks" +
                (tasks.strayed ? " and a wrong or repeated one" : "") +
                "; run each once before returning");
  }

 private:
  Host<pagedkv_executor_callbacks> host_;
};

}  // namespace

pagedkv_status pagedkv_store_create(const pagedkv_store_callbacks* callbacks,
                                    pagedkv_store** store) {
  return create(__func__, store, [&] {
    const pagedkv_store_callbacks given = read(callbacks, "callbacks");
    if (given.contains == nullptr || given.get == nullptr || given.put == nullptr) {
      throw Misuse("callbacks is NULL or lacks a call; give contains, get and put");
    }
    return std::make_shared<HostStore>(given);
  });
}

pagedkv_status pagedkv_executor_create(const pagedkv_executor_callbacks* callbacks,
                                       pagedkv_executor** executor) {
  return create(__func__, executor, [&] {
    const pagedkv_executor_callbacks given = read(callbacks, "callbacks");
    if (given.parallel_for == nullptr)
      throw Misuse("callbacks is NULL or lacks a call; give parallel_for");
    return std::make_shared<HostExecutor>(given);
  });
}

void pagedkv_executor_destroy(pagedkv_executor* executor) { delete executor; }
