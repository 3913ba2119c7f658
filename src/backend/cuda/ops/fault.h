// How a kernel tells the host of bad input.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

namespace pagedkv::cuda {

/// A name that the host has passed to a kernel, and will read back. It cannot be made of a literal,
/// since one in a kernel's code lies in the GPU's memory.
struct HostText {
  HostText() = default;
  template <std::same_as<const char*> Pointer>
  constexpr HostText(const Pointer& passed) : text(passed) {}

  const char* text = nullptr;
};
static_assert(!std::is_convertible_v<decltype("name"), HostText>);

struct Fault {
  enum class Kind : uint8_t {
    kSlot,
    kSource,
    kDestination,
    kNegative,
    kStart,
    kDecrease,
    kFewerThanCached,
    kLongest,
    kCachedRows,
    kNewRows,
    kColumn,
    kPrimaryBlock,
    kSecondaryBlock,
    kScale,
    kRepeatedSlot,
    kRepeatedDestination,
    kSourceWritten,
    kSharedSlot,
    kPlanTokens,
    kPlanBlocks,
  };

  Kind kind{};
  HostText argument;
  int64_t index = 0;
  int64_t value = 0;  ///< For a scale, its bits.
  int64_t limit = 0;
  int64_t column = 0;
};

/// Holds the first fault, in pinned memory. The GPU thread that changes `state` from `kEmpty` to
/// `kTaken` writes the rest and sets `kFull`. The host reads it and sets `kEmpty` again.
struct FaultRecord {
  static constexpr unsigned kEmpty = 0;
  static constexpr unsigned kTaken = 1;
  static constexpr unsigned kFull = 2;

  unsigned state = kEmpty;
  const char* call = nullptr;
  Fault fault;
};

std::string describe(const char* call, const Fault& fault);

}  // namespace pagedkv::cuda
