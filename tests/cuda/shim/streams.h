// Streams that do as little as CUDA allows: work runs only once the host waits for it, or for work
// that must follow it. A missing dependency then gives a wrong result every time.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace pagedkv::emulator {

struct Queue;

/// The first `count` tasks that `queue` was ever given.
struct StreamPosition {
  std::shared_ptr<Queue> queue;
  int64_t count = 0;

  [[nodiscard]] bool is_reached() const;
  /// Whether anything but events and waits is left before it.
  [[nodiscard]] bool follows_work() const;
  void reach() const;
};

struct Queue {
  struct Task {
    std::vector<StreamPosition> after;
    std::function<void()> run;
  };

  int device = 0;
  bool blocking = true;  ///< It and the legacy default stream wait for each other.
  bool capturing = false;
  int64_t finished = 0;
  std::deque<Task> tasks;
};

/// The streams of one GPU.
class Streams {
 public:
  explicit Streams(int device);

  [[nodiscard]] const std::shared_ptr<Queue>& legacy() const { return queues_.front(); }
  std::shared_ptr<Queue> create(bool blocking);

  /// Returns the mark just behind the task. `run` may be empty.
  StreamPosition enqueue(const std::shared_ptr<Queue>& queue, std::function<void()> run,
                         StreamPosition after = {});

  void finish();

  /// Whether using the legacy stream now would join a capture.
  [[nodiscard]] bool blocks_on_capture() const;

 private:
  // Also those that were destroyed with work left.
  std::vector<std::shared_ptr<Queue>> queues_;
};

}  // namespace pagedkv::emulator
