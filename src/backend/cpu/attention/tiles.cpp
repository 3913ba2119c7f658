#include "backend/cpu/attention/tiles.h"

#include <type_traits>
#include <utility>

#include "backend/cpu/highway_config.h"
#include "base/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/tiles.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/formats/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

/// A float copy that is loaded so often for each time that it is read from memory that its few
/// prefetches can go before the inner loop.
struct Reused : FloatTile<Float32> {};

template <class F, int kRows, int kVectors>
HWY_INLINE void multiply_row(const typename F::Factor* a, int64_t a_stride, const std::byte* b,
                             int64_t next_panel, int step,
                             typename F::Sum (&sums)[kRows][kVectors]) {
  typename F::Vector loaded[kVectors];
  for (int v = 0; v < kVectors; ++v) loaded[v] = F::load(b + v / 2 * next_panel, v % 2, step);
  for (int r = 0; r < kRows; ++r) {
    const typename F::Vector factor = F::broadcast(a + r * a_stride);
    for (int v = 0; v < kVectors; ++v) sums[r][v] = F::add_product(factor, loaded[v], sums[r][v]);
  }
}

template <class F, int kRows, int kVectors>
HWY_INLINE void store_tile(const Product& product, int64_t row, int64_t vector,
                           const typename F::Sum (&sums)[kRows][kVectors]) {
  const DF d;
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      float* to = product.c + (row + r) * product.c_stride + (vector + v) * kLanes;
      VF sum = F::result(&sums[r][v & -2], v % 2);
      if (product.accumulate) {
        if constexpr (F::kInteger) {
          const RoundedRow rounded = product.rounded[row + r];
          sum = hn::MulAdd(sum, hn::Set(d, rounded.unit), hn::Set(d, rounded.bias));
        }
        sum = hn::Add(sum, hn::LoadU(d, to));
      }
      hn::StoreU(sum, d, to);
    }
  }
}

/// Columns of C from `vector` on, in `tiles` tiles one below the other.
template <class F, int kRows, int kVectors>
HWY_INLINE void multiply_tiles(const Product& product, int64_t tiles, int64_t vector) {
  // Small tiles take two steps in a round, to halve the loop's overhead. Large ones would spill.
  constexpr int kUnroll = kRows * kVectors <= 8 ? 2 : F::kStepsPerRow;
  constexpr int64_t kRoundBytes = kUnroll * kVectors * F::kVectorBytes;
  constexpr int kPrefetches = ceil_div(kRoundBytes, kCacheLine);
  Lookahead& lookahead = *product.lookahead;
  const int64_t ahead_stride = lookahead.stride(kRoundBytes / kPrefetches);
  const auto panel_at = [&](int64_t i) {
    return product.panel_offsets != nullptr ? product.panel_offsets[i] : i * product.panel_stride;
  };
  const int64_t panel = kVectors == 3 ? vector * F::kVectorBytes : panel_at(vector / 2);
  const int64_t next_panel = kVectors == 4 ? panel_at(vector / 2 + 1) - panel : 2 * F::kVectorBytes;
  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b_stride;

  for (int64_t row = 0; row < tiles * kRows; row += kRows) {
    typename F::Sum sums[kRows][kVectors];
    for (auto& vectors : sums) {
      for (auto& sum : vectors) sum = F::zero();
    }

    for (const Segment& segment : product.segments) {
      const auto* a =
          static_cast<const typename F::Factor*>(product.a) + row * a_stride + segment.column;
      const std::byte* b = segment.b + panel;
      const auto* const last_round = a + (segment.depth & -kUnroll);
      const int64_t wanted = (last_round - a) / kUnroll * kPrefetches * ahead_stride;
      constexpr bool kBurst = std::is_same_v<F, Reused>;
      if constexpr (kBurst) lookahead.fetch(wanted);
      Lookahead::Cursor& cursor = lookahead.take(kBurst ? 0 : wanted);
      Lookahead::Cursor ahead = cursor;
      while (a != last_round) {
        for (int step = 0; step < kUnroll; ++step, ++a) {
          const std::byte* from = F::kStepsPerRow == 1 ? b + step * b_stride : b;
          multiply_row<F>(a, a_stride, from, next_panel, step, sums);
        }
        // A prefetch can stall on memory, so it goes after the loads that it would hold up.
        // The empty statement keeps GCC's scheduler from moving it back.
        if constexpr (!kBurst) {
          asm volatile("");
          for (int i = 0; i < kPrefetches; ++i) ahead.prefetch(ahead_stride);
        }
        b += kUnroll * b_stride;
      }
      cursor = ahead;
      if (segment.depth % kUnroll != 0) multiply_row<F>(a, a_stride, b, next_panel, 0, sums);
    }
    store_tile<F>(product, row, vector, sums);
  }
}

template <class F, int kRows>
void multiply_columns(const Product& given, int64_t tiles) {
  const Product product = given;  // A copy that stores to C cannot change stays in registers.
  int64_t vector = 0;
  // Two panels at once where the sums fit: few rows cannot otherwise hide a multiply-add's latency.
  if constexpr (kRows * 4 * F::kSumRegisters + 6 <= kRegisters) {
    for (; vector + 4 <= product.vectors; vector += 4) {
      multiply_tiles<F, kRows, 4>(product, tiles, vector);
    }
  } else if constexpr (F::kTakesHalfPanels && kRows * 3 + 4 <= kRegisters) {
    // Or a panel and a half, twice over, if the panels of a row lie side by side.
    const bool dense =
        product.panel_offsets == nullptr && product.panel_stride == 2 * F::kVectorBytes;
    for (const int64_t stop = dense ? product.vectors / 6 * 6 : 0; vector < stop; vector += 3) {
      multiply_tiles<F, kRows, 3>(product, tiles, vector);
    }
  }
  for (; vector + 2 <= product.vectors; vector += 2) {
    multiply_tiles<F, kRows, 2>(product, tiles, vector);
  }
  if constexpr (F::kTakesHalfPanels) {
    if (vector < product.vectors) multiply_tiles<F, kRows, 1>(product, tiles, vector);
  }
}

template <class F>
constexpr auto kByHeight = []<int... kLess>(std::integer_sequence<int, kLess...>) {
  return std::array{multiply_columns<F, kLess + 1>...};
}
(std::make_integer_sequence<int, kTileRows>());

/// Cuts `rows` into the fewest tiles, all about as tall.
template <class F>
void multiply(const Product& product, int64_t rows) {
  if (rows <= kTileRows) return kByHeight<F>[rows - 1](product, 1);
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  if (taller > 0) kByHeight<F>[height](product, taller);
  const int64_t done = taller * (height + 1);
  Product rest = product;
  rest.a = static_cast<const typename F::Factor*>(product.a) + done * product.a_stride;
  rest.c += done * product.c_stride;
  if (rest.rounded != nullptr) rest.rounded += done;
  kByHeight<F>[height - 1](rest, tiles - taller);
}

template <bool kVnni, int... kLess>
constexpr TileKernels tiles_for(std::integer_sequence<int, kLess...> /*formats*/) {
  return {multiply<FloatTile<Float32>>,
          multiply<Reused>,
          {nullptr, multiply<typename Codec<Format{kLess + 1}>::template KeyTile<kVnni>>...},
          {nullptr, multiply<typename Codec<Format{kLess + 1}>::template ValueTile<kVnni>>...}};
}

constexpr auto kEveryFormat = std::make_integer_sequence<int, kFormatCount>();

}  // namespace

extern constexpr TileKernels kTiles = tiles_for<false>(kEveryFormat);
#if HWY_TARGET == HWY_AVX3
extern constexpr TileKernels kVnniTiles = tiles_for<true>(kEveryFormat);
#endif

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
