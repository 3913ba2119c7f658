#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace pagedkv {

using Digest = std::array<std::byte, 32>;

/// SHA-256 of the parts, one after another. It makes store keys, which must resist collisions.
Digest sha256(std::initializer_list<std::span<const std::byte>> parts);

std::string to_hex(std::span<const std::byte> bytes);

/// XXH3 with 64 bits. It detects accidental damage, not tampering.
uint64_t checksum(std::span<const std::byte> bytes);

template <class Container>
std::span<const std::byte> bytes_of(const Container& items) {
  return std::as_bytes(std::span(items));
}

}  // namespace pagedkv
