#include "store/digest.h"

#define XXH_INLINE_ALL
#include <sha2.h>
#include <xxhash.h>

namespace pagedkv {

Digest sha256(std::initializer_list<std::span<const std::byte>> parts) {
  SHA2_CTX context;
  SHA256Init(&context);
  for (const auto part : parts) {
    SHA256Update(&context, reinterpret_cast<const uint8_t*>(part.data()), part.size());
  }
  Digest digest;
  SHA256Final(reinterpret_cast<uint8_t*>(digest.data()), &context);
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
