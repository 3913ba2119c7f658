#include "platform/process.h"

#include <pthread.h>

#include <atomic>

namespace pagedkv {
namespace {

std::atomic<uint64_t> generation{0};

}  // namespace

uint64_t process_generation() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { generation.fetch_add(1); });
  return generation.load(std::memory_order_relaxed);
}

}  // namespace pagedkv
