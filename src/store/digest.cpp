#include "store/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <boost/hash2/sha2.hpp>
#include <cstring>

static_assert(XXH_VERSION_NUMBER >= 800, "Records need xxHash 0.8 or later, which froze XXH3");

namespace pagedkv {

Digest sha256(std::initializer_list<std::span<const std::byte>> parts) {
  boost::hash2::sha2_256 hash;
  for (const auto part : parts) {
    // An empty part may be null, which Boost does not allow.
    if (!part.empty()) hash.update(part.data(), part.size());
  }
  Digest digest;
  std::memcpy(digest.data(), hash.result().data(), digest.size());
  return digest;
}

std::string to_hex(std::span<const std::byte> bytes) {
  constexpr const char* kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(2 * bytes.size());
  for (const std::byte byte : bytes) {
    text += kDigits[std::to_integer<int>(byte) / 16];
    text += kDigits[std::to_integer<int>(byte) % 16];
  }
  return text;
}

uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace pagedkv
