#include "allocations.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "fault.h"
#include "sanitizers.h"

namespace pagedkv::emulator {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 256;
constexpr size_t kGuardBytes = 1 << 20;
constexpr size_t kGarbageBytes = 4 << 20;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// A file of garbage. Private mappings of it fill gigabytes, at no cost until they are written.
int garbage_file() {
  static const int file = [] {
    const int made = memfd_create("garbage", MFD_CLOEXEC);
    const std::vector bytes(kGarbageBytes, std::byte{kGarbage});
    if (write(made, bytes.data(), bytes.size()) != kGarbageBytes) fault("memfd_create failed");
    return made;
  }();
  return file;
}

std::span<std::byte> map_between_guards(size_t bytes) {
  void* reserved = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) fault("the host has no address space left");
  std::byte* start = static_cast<std::byte*>(reserved) + kGuardBytes;
  for (size_t done = 0; done < bytes; done += kGarbageBytes) {
    if (mmap(start + done, std::min(kGarbageBytes, bytes - done), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, garbage_file(), 0) == MAP_FAILED) {
      fault("the host has no mappings left");
    }
  }
  return {start, bytes};
}

std::span<std::byte> margin_before(const Allocation& allocation) {
  return {allocation.pages.data(), allocation.bytes.data()};
}

std::span<std::byte> margin_after(const Allocation& allocation) {
  return allocation.pages.subspan(margin_before(allocation).size() + allocation.bytes.size());
}

}  // namespace

void fence_off(std::span<std::byte> margin) {
  std::memset(margin.data(), kGarbage, margin.size());
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(margin.data(), margin.size());
  }
}

bool lift_fence(std::span<std::byte> margin) {
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(margin.data(), margin.size());
  }
  return std::ranges::all_of(margin, [](std::byte byte) { return byte == std::byte{kGarbage}; });
}

bool Allocation::holds(const void* start, size_t count) const {
  const size_t offset =
      reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(bytes.data());
  return offset < bytes.size() && count <= bytes.size() - offset;
}

void* Memory::allocate(size_t bytes, int device, bool pinned) {
  if (bytes > (pinned ? kBytesPerDevice : free_bytes(device))) return nullptr;
  const std::span pages = map_between_guards(round_up(kAlignment + bytes, kPageBytes));
  const Allocation allocation{pages.subspan(kAlignment, bytes), pages, device, pinned};
  fence_off(margin_before(allocation));
  fence_off(margin_after(allocation));
  set_open(allocations_[allocation.bytes.data()] = allocation, false);
  return allocation.bytes.data();
}

bool Memory::free(void* start, bool pinned) {
  const auto found = allocations_.find(start);
  if (found == allocations_.end() || found->second.pinned != pinned) return false;
  Allocation& allocation = found->second;
  set_open(allocation, true);
  if (!lift_fence(margin_before(allocation)) || !lift_fence(margin_after(allocation))) {
    fault("something wrote outside an allocation");
  }
  munmap(allocation.pages.data() - kGuardBytes, allocation.pages.size() + 2 * kGuardBytes);
  allocations_.erase(found);
  return true;
}

Allocation* Memory::find(const void* address) {
  auto found = allocations_.upper_bound(address);
  if (found == allocations_.begin()) return nullptr;
  --found;
  return found->second.holds(address, 1) ? &found->second : nullptr;
}

size_t Memory::free_bytes(int device) const {
  size_t left = kBytesPerDevice;
  for (const auto& [start, allocation] : allocations_) {
    if (!allocation.pinned && allocation.device == device) left -= allocation.bytes.size();
  }
  return left;
}

bool Memory::is_global(const void* start, size_t bytes) {
  const Allocation* allocation = find(start);
  return allocation != nullptr ? allocation->open && allocation->holds(start, bytes) : unified_;
}

void Memory::open(const void* address) {
  if (Allocation* allocation = find(address)) set_open(*allocation, true);
}

void Memory::open_only(int device) {
  for (auto& [start, allocation] : allocations_) set_open(allocation, allocation.device == device);
}

void Memory::close() {
  if (any_open_) open_only(-1);
  any_open_ = false;
}

void Memory::set_unified(bool unified) {
  unified_ = unified;
  open_only(-1);
}

void Memory::set_open(Allocation& allocation, bool open) {
  open = open || unified_ || allocation.pinned;
  if (allocation.open == open) return;
  if (mprotect(allocation.pages.data(), allocation.pages.size(),
               open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    fault("mprotect failed");
  }
  allocation.open = open;
  any_open_ = any_open_ || open;
}

Memory& memory() {
  static auto* const instance = new Memory;  // Destructors of other statics may still call CUDA.
  return *instance;
}

}  // namespace pagedkv::emulator
