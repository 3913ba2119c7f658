#include "backend/cpu/ops/move_kernels.h"

#include <cstring>

#include "backend/cpu/highway_config.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/ops/move_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>

#include "backend/cpu/formats/convert-inl.h"
#include "backend/cpu/formats/fp8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kNarrow = 16;  // Bytes in the smallest store that can be streamed.

template <class Body>
HWY_INLINE void for_each_piece(const Grid& grid, const std::byte* from, std::byte* to,
                               const Body& body) {
  for (int64_t i = 0; i < grid.outer.count; ++i) {
    const std::byte* source = from + i * grid.outer.from;
    std::byte* target = to + i * grid.outer.to;
    for (int64_t j = 0; j < grid.inner.count; ++j) {
      body(source + j * grid.inner.from, target + j * grid.inner.to);
    }
  }
}

/// `kBytes` is the size of a piece where it is small enough for a call to matter, or else 0.
template <size_t kBytes>
void copy_pieces(Grid grid, const std::byte* from, std::byte* to, const float* /*scales*/) {
  const size_t bytes = kBytes != 0 ? kBytes : static_cast<size_t>(grid.piece);
  for_each_piece(grid, from, to, [&](const std::byte* source, std::byte* target) {
    std::memcpy(target, source, bytes);
  });
}

/// For short pieces with gaps between them in the destination, such as one token of an x-split
/// block. Each store would wait for its line, so the lines of the next row are asked for early.
template <size_t kBytes>
void scatter_pieces(Grid grid, const std::byte* from, std::byte* to, const float* /*scales*/) {
  for (int64_t i = 0; i < grid.outer.count; ++i) {
    const std::byte* source = from + i * grid.outer.from;
    std::byte* target = to + i * grid.outer.to;
    const int64_t ahead = i + 1 < grid.outer.count ? grid.outer.to : 0;
    for (int64_t j = 0; j < grid.inner.count; ++j) {
      __builtin_prefetch(target + j * grid.inner.to + ahead, 1);
      std::memcpy(target + j * grid.inner.to, source + j * grid.inner.from, kBytes);
    }
  }
}

template <class D>
HWY_INLINE void stream_vector(D d, const std::byte* from, std::byte* to) {
  hn::Stream(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from)), d,
             reinterpret_cast<uint8_t*>(to));
}

/// An ordinary store first reads its line from memory; a streamed one does not.
void stream_pieces(Grid grid, const std::byte* from, std::byte* to, const float* scales) {
  const hn::Full128<uint8_t> narrow;
  const hn::CappedTag<uint8_t, kCacheLine> wide;
  constexpr auto kWide = static_cast<int64_t>(hn::MaxLanes(wide));
  // A piece that grows with its rows may be too short to reach the next cache line.
  if (grid.piece < kCacheLine ||
      (reinterpret_cast<intptr_t>(to) | grid.outer.to | grid.inner.to | grid.piece) % kNarrow !=
          0) {
    copy_pieces<0>(grid, from, to, scales);
    return;
  }
  // Streaming part of a line is slow, unless the next piece completes it at once.
  const bool joined = grid.inner.to == grid.piece;
  const auto part_of_line = [&](const std::byte* source, std::byte* target) HWY_ATTR {
    if (joined) {
      stream_vector(narrow, source, target);
    } else {
      std::memcpy(target, source, kNarrow);
    }
  };
  for_each_piece(grid, from, to, [&](const std::byte* source, std::byte* target) HWY_ATTR {
    const int64_t head = -reinterpret_cast<intptr_t>(target) & (kCacheLine - 1);
    const int64_t tail = grid.piece - (grid.piece - head) % kCacheLine;
    if (!joined && head > 0) __builtin_prefetch(target, 1);
    if (!joined && tail < grid.piece) __builtin_prefetch(target + tail, 1);
    for (int64_t i = 0; joined && i < grid.piece; i += kCacheLine) {
      __builtin_prefetch(source + grid.outer.from + i);  // The source is read out of order.
    }
    for (int64_t i = 0; joined && i < head; i += kNarrow) part_of_line(source + i, target + i);
    for (int64_t i = head; i < tail; i += kWide) stream_vector(wide, source + i, target + i);
    for (int64_t i = 0; !joined && i < head; i += kNarrow) part_of_line(source + i, target + i);
    for (int64_t i = tail; i < grid.piece; i += kNarrow) part_of_line(source + i, target + i);
  });
}

/// For short pieces that follow each other along `inner` in the destination. Takes a few whole
/// lines of each row at a time, and meanwhile asks for the source of the next few.
template <int64_t kBytes>
void stream_short_pieces(Grid grid, const std::byte* from, std::byte* to, const float* scales) {
  constexpr int64_t kGroup = 4 * kCacheLine;
  const int64_t length = grid.inner.count * kBytes;
  const int64_t skew = reinterpret_cast<intptr_t>(to) % kCacheLine;
  if (skew % kNarrow != 0 || grid.outer.to % kCacheLine != 0 || length < kGroup) {
    copy_pieces<kBytes>(grid, from, to, scales);
    return;
  }
  // A group that is all of a row leaves no gap to the next row, wherever it starts.
  for (int64_t start = length == kGroup ? 0 : -skew; start < length; start += kGroup) {
    const int64_t end = HWY_MIN(start + kGroup, length);
    const int64_t next_end = HWY_MIN(end + kGroup, length);
    for (int64_t i = 0; i < grid.outer.count; ++i) {
      for (int64_t next = end / kBytes; next < next_end / kBytes; ++next) {
        __builtin_prefetch(from + i * grid.outer.from + next * grid.inner.from);
      }
      for (int64_t at = HWY_MAX(start, 0); at < end; at += kNarrow) {
        stream_vector(hn::Full128<uint8_t>(),
                      from + i * grid.outer.from + at / kBytes * grid.inner.from + at % kBytes,
                      to + i * grid.outer.to + at);
      }
    }
  }
}

/// Transposes a square of 16 bytes a side: each round interleaves the two halves of its rows.
template <class T>
HWY_INLINE void transpose_tile(const std::byte* from, int64_t from_stride, std::byte* to,
                               int64_t to_stride) {
  const hn::Full128<T> d;
  constexpr int64_t kSide = 16 / sizeof(T);
  hn::Vec<decltype(d)> rows[kSide];
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    rows[i] = hn::LoadU(d, reinterpret_cast<const T*>(from + i * from_stride));
  }
#pragma GCC unroll 4
  for (int64_t done = 1; done < kSide; done *= 2) {
    hn::Vec<decltype(d)> mixed[kSide];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, rows[i], rows[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    hn::StoreU(rows[i], d, reinterpret_cast<T*>(to + i * to_stride));
  }
}

/// For a grid whose source is contiguous along `outer`, and its destination along `inner`.
template <class T>
void transpose(Grid grid, const std::byte* from, std::byte* to, const float* scales) {
  constexpr int64_t kSide = 16 / sizeof(T);
  const Loop outer = grid.outer;
  const Loop inner = grid.inner;
  if (outer.count < kSide || inner.count < kSide) {
    copy_pieces<sizeof(T)>(grid, from, to, scales);
    return;
  }
  // The last tile of a side steps back to fit, and writes some elements a second time.
  for (int64_t next_i = 0; next_i < outer.count; next_i += kSide) {
    const int64_t i = HWY_MIN(next_i, outer.count - kSide);
    for (int64_t next_j = 0; next_j < inner.count; next_j += kSide) {
      const int64_t j = HWY_MIN(next_j, inner.count - kSide);
      transpose_tile<T>(from + i * outer.from + j * inner.from, inner.from,
                        to + i * outer.to + j * inner.to, outer.to);
    }
  }
}

template <class From, class To, Scaling kScaling>
HWY_INLINE void scale_piece(const typename From::Bits* from, typename To::Bits* to, int64_t count,
                            VF scale) {
  const auto apply = [&](VF v) HWY_ATTR {
    return kScaling == Scaling::kDivide ? hn::Div(v, scale) : hn::Mul(v, scale);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) To::store(apply(From::load(from + i)), to + i);
  if (i == count) return;
  typename From::Bits last_in[kLanes] = {};
  typename To::Bits last_out[kLanes];
  std::memcpy(last_in, from + i, static_cast<size_t>(count - i) * sizeof(*from));
  To::store(apply(From::load(last_in)), last_out);
  std::memcpy(to + i, last_out, static_cast<size_t>(count - i) * sizeof(*to));
}

template <class From, class To, Scaling kScaling>
void scale_pieces(Grid grid, const std::byte* from, std::byte* to, const float* scales) {
  const int64_t count = grid.piece / static_cast<int64_t>(sizeof(typename To::Bits));
  for (int64_t i = 0; i < grid.outer.count; ++i) {
    for (int64_t j = 0; j < grid.inner.count; ++j) {
      const std::byte* source = from + i * grid.outer.from + j * grid.inner.from;
      std::byte* target = to + i * grid.outer.to + j * grid.inner.to;
      scale_piece<From, To, kScaling>(
          reinterpret_cast<const typename From::Bits*>(source),
          reinterpret_cast<typename To::Bits*>(target), count,
          hn::Set(DF(), scales[i * grid.outer.scale + j * grid.inner.scale]));
    }
  }
}

template <class Float8>
GridKernel choose_scale_for(DType other, bool storing, Scaling scaling) {
  GridKernel kernel = nullptr;
  with_element(other, [&]<class Wide>(Wide) {
    if (!storing) {
      kernel = scale_pieces<Float8, Wide, Scaling::kMultiply>;
    } else if (scaling == Scaling::kDivide) {
      kernel = scale_pieces<Wide, Float8, Scaling::kDivide>;
    } else {
      kernel = scale_pieces<Wide, Float8, Scaling::kMultiply>;
    }
  });
  return kernel;
}

GridKernel choose_scale(DType from, DType to, Scaling scaling) {
  const bool storing = to == DType::kFloat8E4M3 || to == DType::kFloat8E5M2;
  const DType other = storing ? from : to;
  return (storing ? to : from) == DType::kFloat8E4M3
             ? choose_scale_for<Float8E4M3>(other, storing, scaling)
             : choose_scale_for<Float8E5M2>(other, storing, scaling);
}

template <size_t kBytes>
GridKernel choose_short(const Grid& grid, bool stream) {
  if (grid.inner.to != grid.piece) return scatter_pieces<kBytes>;
  if constexpr (kBytes <= 4) {
    if (grid.outer.from == grid.piece) return transpose<hwy::UnsignedFromSize<kBytes>>;
  } else if constexpr (kBytes >= 16) {
    if (stream) return stream_short_pieces<kBytes>;
  }
  return copy_pieces<kBytes>;
}

GridKernel choose_copy(const Grid& grid, bool stream) {
  if (grid.piece == 1) return choose_short<1>(grid, stream);
  if (grid.piece == 2) return choose_short<2>(grid, stream);
  if (grid.piece == 4) return choose_short<4>(grid, stream);
  if (grid.piece == 8) return choose_short<8>(grid, stream);
  if (grid.piece == 16) return choose_short<16>(grid, stream);
  if (grid.piece == 32) return choose_short<32>(grid, stream);
  return stream && grid.piece >= kLongPiece ? stream_pieces : copy_pieces<0>;
}

void zero_pieces(Grid grid, const std::byte* /*from*/, std::byte* to, const float* /*scales*/) {
  for (int64_t i = 0; i < grid.outer.count; ++i) {
    for (int64_t j = 0; j < grid.inner.count; ++j) {
      std::memset(to + i * grid.outer.to + j * grid.inner.to, 0, static_cast<size_t>(grid.piece));
    }
  }
}

void finish_streaming() { hwy::FlushStream(); }

}  // namespace

extern constexpr MoveKernels kMoves{choose_copy, choose_scale, zero_pieces, finish_streaming};

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
