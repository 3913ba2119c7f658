// Keys and values as an engine lays them out, in any float format and shape, for the CPU kernels.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "backend/kv_view.h"
#include "support/numbers.h"

namespace pagedkv::test {

/// Bytes that are NaN in every float format. A read past their end faults.
class GuardedBytes {
 public:
  explicit GuardedBytes(int64_t count) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = (count + page - 1) / page * page;
    size_ = usable + 2 * page;
    mapping_ = mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::runtime_error("mmap failed");
    std::byte* first = static_cast<std::byte*>(mapping_) + page;
    if (mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
      throw std::runtime_error("mprotect failed");
    }
    std::fill_n(first, usable, std::byte{0xFF});
    data_ = first + usable - count;
  }
  GuardedBytes(const GuardedBytes&) = delete;
  GuardedBytes& operator=(const GuardedBytes&) = delete;
  ~GuardedBytes() { munmap(mapping_, size_); }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  void* mapping_ = nullptr;
  size_t size_ = 0;
  std::byte* data_ = nullptr;
};

enum class Order : uint8_t {
  kSlotsFirst,     // [page][slot][head][dim]
  kHeadsFirst,     // [page][head][slot][dim]
  kSplit,          // [page][head][dim / x][slot][x], where x elements are 16 bytes.
  kChannelsFirst,  // [page][head][dim][slot]
  kSpaced,         // As `kSlotsFirst`, in every second element.
  kBackwards,      // As `kSlotsFirst`, with pages, slots and heads from last to first.
};

struct PoolShape {
  int64_t pages;
  int64_t page_size;
  int64_t heads;
};

/// The keys or the values. The memory has no gap but those of `kSpaced`.
class EnginePlane {
 public:
  EnginePlane(Format format, int64_t dim, Order order, const PoolShape& pool)
      : element_(code_bytes(format, 1)),
        view_{{.format = format, .dim = dim, .scale = is_float8(format) ? 0.75F : 1}},
        bytes_(pool.pages * pool.page_size * pool.heads * row_bytes(order)) {
    const int64_t row = row_bytes(order);
    view_.data = bytes_.data();
    view_.page_stride = pool.page_size * pool.heads * row;
    view_.slot_stride = pool.heads * row;
    view_.head_stride = row;
    if (order == Order::kSpaced) {
      view_.unit_bytes = element_;
      view_.unit_stride = 2 * element_;
    } else if (order == Order::kBackwards) {
      view_.data += pool.pages * view_.page_stride - row;
      for (int64_t* stride : {&view_.page_stride, &view_.slot_stride, &view_.head_stride}) {
        *stride = -*stride;
      }
    } else if (order != Order::kSlotsFirst) {
      view_.head_stride = pool.page_size * row;
      view_.slot_stride = row;
      if (order == Order::kHeadsFirst) return;
      view_.slot_stride = view_.unit_bytes = order == Order::kSplit ? 16 : element_;
      view_.unit_stride = pool.page_size * view_.unit_bytes;
    }
  }

  [[nodiscard]] const PlaneView& view() const { return view_; }

  /// Stores random numbers below 2 in size, and returns what they are worth.
  Values fill(int64_t page, int64_t slot, int64_t head, Random& random) {
    Values row = random.values(view_.dim);
    for (int64_t i = 0; i < view_.dim; ++i) {
      std::byte* to = element(page, slot, head, i);
      if (is_float8(view_.format)) {
        row[i] = random_float8(random, *to) * view_.scale;
      } else {
        const DType dtype = format_info(view_.format).record_dtype;
        encode(dtype, row[i], to);
        row[i] = decode(dtype, to);
      }
    }
    return row;
  }

  /// Makes one element NaN.
  void poison(int64_t page, int64_t slot, int64_t head) {
    std::fill_n(element(page, slot, head, 0), element_, std::byte{0xFF});
  }

 private:
  [[nodiscard]] int64_t row_bytes(Order order) const {
    return view_.dim * element_ * (order == Order::kSpaced ? 2 : 1);
  }

  [[nodiscard]] std::byte* element(int64_t page, int64_t slot, int64_t head, int64_t i) const {
    const int64_t at = i * element_;
    const int64_t unit = view_.unit_bytes;
    return view_.data + page * view_.page_stride + head * view_.head_stride +
           slot * view_.slot_stride +
           (view_.unit_stride == 0 ? at : at / unit * view_.unit_stride + at % unit);
  }

  /// A normal number from 1/16 up.
  double random_float8(Random& random, std::byte& code) const {
    const bool e4m3 = view_.format == Format::kFloat8E4M3;
    const int bits = e4m3 ? 3 : 2;
    const int64_t sign = random.between(0, 1);
    const auto exponent = static_cast<int>(random.between(-4, 0));
    const int64_t fraction = random.between(0, (1 << bits) - 1);
    code = static_cast<std::byte>(sign << 7 | (exponent + (e4m3 ? 7 : 15)) << bits | fraction);
    const double size = std::ldexp(static_cast<double>((1 << bits) + fraction), exponent - bits);
    return sign == 0 ? size : -size;
  }

  int64_t element_;
  PlaneView view_;
  GuardedBytes bytes_;
};

}  // namespace pagedkv::test
