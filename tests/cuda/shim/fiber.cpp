#include "fiber.h"

#include <sys/mman.h>

#include "fault.h"
#include "sanitizers.h"

// Saves the registers that the x86-64 calling convention preserves, and swaps stacks.
extern "C" void pagedkv_swap_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .type pagedkv_swap_stacks, @function
pagedkv_swap_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .size pagedkv_swap_stacks, . - pagedkv_swap_stacks
  .popsection
)");

namespace pagedkv::emulator {
namespace {

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kGuardBytes = 64 << 10;
constexpr int kSavedRegisters = 6;
constexpr unsigned kWithoutOrdering = 1;  // __tsan_switch_to_fiber_no_sync

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber() : race_context_(finds_races() ? __tsan_get_current_fiber() : nullptr) {}

Fiber::Fiber(void (*entry)())
    : entry_(entry),
      stack_bytes_(kStackBytes),
      race_context_(finds_races() ? __tsan_create_fiber(0) : nullptr) {
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE) != 0) {
    fault("the host has no memory for a stack");
  }
  std::byte* stack = static_cast<std::byte*>(mapping) + kGuardBytes;
  stack_ = stack;

  // Otherwise the frames of all lanes would compete for the same sets of the CPU's cache.
  static size_t made = 0;
  const size_t stagger = made++ % 64 * 320;
  auto** top = reinterpret_cast<void**>(stack + kStackBytes - stagger);
  *--top = nullptr;
  *--top = reinterpret_cast<void*>(&begin);
  top_ = top - kSavedRegisters;
}

void Fiber::switch_to(Fiber& next) {
  void* saved = nullptr;
  leaving = this;
  entering = &next;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&saved, next.stack_, next.stack_bytes_);
  }
  if (finds_races()) __tsan_switch_to_fiber(next.race_context_, kWithoutOrdering);
  pagedkv_swap_stacks(&top_, next.top_);
  arrive(saved);
}

void Fiber::begin() {
  arrive(nullptr);
  entering->entry_();
}

void Fiber::arrive(void* saved) {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(saved, &leaving->stack_, &leaving->stack_bytes_);
  }
}

}  // namespace pagedkv::emulator
