#include "streams.h"

#include <algorithm>
#include <utility>

namespace pagedkv::emulator {
namespace {

StreamPosition end_of(const std::shared_ptr<Queue>& queue) {
  return {queue, queue->finished + std::ssize(queue->tasks)};
}

}  // namespace

bool StreamPosition::is_reached() const { return queue == nullptr || queue->finished >= count; }

bool StreamPosition::follows_work() const {
  if (is_reached()) return false;
  return std::any_of(queue->tasks.begin(), queue->tasks.begin() + (count - queue->finished),
                     [](const Queue::Task& task) {
                       return task.run ||
                              std::ranges::any_of(task.after, &StreamPosition::follows_work);
                     });
}

void StreamPosition::reach() const {
  while (!is_reached()) {
    const Queue::Task task = std::move(queue->tasks.front());
    queue->tasks.pop_front();
    for (const StreamPosition& earlier : task.after) earlier.reach();
    if (task.run) task.run();
    ++queue->finished;
  }
}

Streams::Streams(int device) : queues_{std::make_shared<Queue>()} { legacy()->device = device; }

std::shared_ptr<Queue> Streams::create(bool blocking) {
  std::erase_if(queues_, [&](const std::shared_ptr<Queue>& queue) {
    return queue != legacy() && queue.use_count() == 1 && queue->tasks.empty();
  });
  auto queue = std::make_shared<Queue>();
  queue->device = legacy()->device;
  queue->blocking = blocking;
  return queues_.emplace_back(std::move(queue));
}

StreamPosition Streams::enqueue(const std::shared_ptr<Queue>& queue, std::function<void()> run,
                                StreamPosition after) {
  Queue::Task task{.after = {std::move(after)}, .run = std::move(run)};
  for (const std::shared_ptr<Queue>& other : queues_) {
    const bool joined = queue == legacy() ? other->blocking : queue->blocking && other == legacy();
    if (joined && other != queue && !other->tasks.empty()) task.after.push_back(end_of(other));
  }
  queue->tasks.push_back(std::move(task));
  return end_of(queue);
}

void Streams::finish() {
  // The newest first, since code that lacks a wait mostly assumes the opposite.
  std::for_each(queues_.rbegin(), queues_.rend(), [](const auto& queue) { end_of(queue).reach(); });
}

bool Streams::blocks_on_capture() const {
  return std::ranges::any_of(queues_,
                             [](const auto& queue) { return queue->blocking && queue->capturing; });
}

}  // namespace pagedkv::emulator
