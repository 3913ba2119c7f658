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

/// A float copy. Only it takes any stride of A.
struct Staged : FloatTile<Float32> {};

/// A float copy that is loaded so often for each time that it is read from memory that its few
/// prefetches can go before the inner loop.
struct Reused : Staged {};

/// The rows of B for one round, widened to float16 during the round before. Converting them to
/// float is then part of a load, where from a register it would compete with the multiply-adds.
template <class F, int kRows, int kVectors>
struct Float16Buffer {
  [[nodiscard]] const std::byte* row(int step) const {
    return reinterpret_cast<const std::byte*>(halves[step]);
  }
  HWY_INLINE void fill_row(int step, int64_t b_stride, int64_t next_panel) {
    for (int i = 0; i < kVectors / 2; ++i) {
      const auto bits = F::widen(source + step * b_stride + i * next_panel);
      hn::Store(bits, DWords(), halves[step] + i * kPanel);
    }
  }
  HWY_INLINE void fill(const std::byte* b, int64_t b_stride, int64_t next_panel) {
    source = b;
    for (int step = 0; step < kRows; ++step) fill_row(step, b_stride, next_panel);
  }
  /// The compiler would otherwise hold it in registers.
  HWY_INLINE void keep_in_memory() { asm volatile("" : "+m"(halves)); }

  const std::byte* source = nullptr;  // Its first row of B.
  HWY_ALIGN int16_t halves[kRows][kVectors * kLanes];
};

/// The sums of `kRows` x `kVectors` of C.
template <class F, int kRows, int kVectors>
class Tile {
 public:
  /// The steps of the inner loop. Small tiles take several to spread its overhead. Large ones
  /// would spill.
  static constexpr int kRound = kRows * kVectors <= 8 || F::kBuffered ? 4 : F::kStepsPerRow;

  HWY_INLINE explicit Tile(int64_t a_stride) : a_stride_(a_stride) {
    for (auto& bank : sums_) {
      for (auto& vectors : bank) {
        for (auto& sum : vectors) sum = F::zero();
      }
    }
  }

  /// Adds step `step` of a round, whose row of B `Loader` finds at `b`.
  template <class Loader = F>
  HWY_INLINE void add(const typename F::Factor* a, const std::byte* b, int64_t next_panel,
                      int step) {
    typename F::Vector loaded[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      loaded[v] = Loader::load(b + v / 2 * next_panel, v % 2, step % F::kStepsPerRow);
    }
    for (int r = 0; r < kRows; ++r) {
      const auto factor = F::broadcast(a + r * a_stride_ + step);
      auto& sums = sums_[step % kBanks][r];
      if constexpr (kRound == 1 && !F::kInteger) {
        // With a single step there is nothing to reorder, and assembly would cost two moves.
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = in_register(hn::MulAdd(factor, loaded[v], sums[v]));
        }
      } else {
        F::add_products(factor, loaded, sums);
      }
    }
  }

  HWY_INLINE void store(const Product& product, int64_t row, int64_t vector) const {
    const DF d;
    // Any index that is not a constant would keep all the sums in memory.
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      typename F::Sum sums[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = sums_[0][r][v];
        if constexpr (kBanks == 2) sums[v] = hn::Add(sums[v], sums_[1][r][v]);
      }
      RoundedRow rounded{};
      if (F::kInteger && product.accumulate) rounded = product.rounded[row + r];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        float* to = product.c + (row + r) * product.c_stride + (vector + v) * kLanes;
        VF sum = F::result(&sums[v & -2], v % 2);
        if (product.accumulate) {
          if constexpr (F::kInteger) {
            sum = hn::MulAdd(sum, hn::Set(d, rounded.unit), hn::Set(d, rounded.bias));
          }
          sum = hn::Add(sum, hn::LoadU(d, to));
        }
        hn::StoreU(sum, d, to);
      }
    }
  }

 private:
  // It takes eight sums to hide the latency of a float multiply-add. Fewer alternate in two banks.
  static constexpr int kBanks = !F::kInteger && !F::kBuffered && kRows * kVectors <= 6 ? 2 : 1;

  int64_t a_stride_;
  typename F::Sum sums_[kBanks][kRows][kVectors];
};

/// Columns of C from `vector` on, in `tiles` tiles one below the other.
template <class F, int kRows, int kVectors, bool kAnyStride = std::is_base_of_v<Staged, F>>
HWY_INLINE void multiply_tiles(const Product& product, int64_t tiles, int64_t vector,
                               int64_t depth) {
  constexpr int kRound = Tile<F, kRows, kVectors>::kRound;
  constexpr int kSteps = F::kStepsPerRow;
  constexpr int64_t kRoundBytes = kRound * kVectors * F::kVectorBytes;
  constexpr bool kBurst = std::is_same_v<F, Reused>;
  const auto panel_at = [&](int64_t i) {
    return product.panel_offsets != nullptr ? product.panel_offsets[i] : i * product.panel_stride;
  };
  const int64_t panel = panel_at(vector / 2);
  const int64_t next_panel = kVectors == 4 ? panel_at(vector / 2 + 1) - panel : 0;
  // Strides that are constants cost no registers and no instructions.
  const int64_t a_stride = kAnyStride ? product.a_stride : kScoreStride;
  const int64_t b_stride = F::kDense ? 2 * F::kVectorBytes : product.b_stride;
  Lookahead& lookahead = *product.lookahead;
  const auto rounds = static_cast<int64_t>(static_cast<uint64_t>(depth) / kRound);

  if constexpr (kBurst) lookahead.keep_pace(tiles * rounds * kRoundBytes);
  for (int64_t row = 0; row < tiles * kRows; row += kRows) {
    Prefetcher<kBurst ? 0 : kRoundBytes> ahead(lookahead, rounds);
    Tile<F, kRows, kVectors> tile(a_stride);
    [[maybe_unused]] Float16Buffer<F, kRound, kVectors> buffer;
    const auto* const first_a = static_cast<const typename F::Factor*>(product.a) + row * a_stride;
    for (const Segment& segment : product.segments) {
      const auto* a = first_a + segment.column;
      const std::byte* b = segment.b + panel;
      const auto* const last_round = a + (segment.depth & -kRound);
      const auto* const end = a + segment.depth;
      [[maybe_unused]] const std::byte* after = b;
      if constexpr (F::kBuffered) {
        const Segment* next = &segment + 1;
        if (next != product.segments.data() + product.segments.size() && next->depth >= kRound) {
          after = next->b + panel;
        }
        if (a != last_round && buffer.source != b) buffer.fill(b, b_stride, next_panel);
      }
      for (; a != last_round; a += kRound, b += kRound * b_stride) {
        if constexpr (F::kBuffered) {
          buffer.source = a + kRound == last_round ? after : b + kRound * b_stride;
          buffer.keep_in_memory();
        }
#pragma GCC unroll 4
        for (int step = 0; step < kRound; ++step) {
          if constexpr (F::kBuffered) {
            tile.template add<FloatTile<Float16>>(a, buffer.row(step), 2 * kPanel, step);
            buffer.fill_row(step, b_stride, next_panel);
          } else {
            tile.add(a, b + (step & -kSteps) * b_stride, next_panel, step);
          }
        }
        ahead.end_round();
      }
      if constexpr (kRound > kSteps) {
#pragma GCC unroll 1
        for (; a != end; a += kSteps, b += kSteps * b_stride) {
          for (int step = 0; step < kSteps; ++step) tile.add(a, b, next_panel, step);
        }
      }
    }
    tile.store(product, row, vector);
  }
}

template <class F, int kRows>
void multiply_columns(const Product& given, int64_t tiles) {
  const Product product = given;  // A copy that stores to C cannot change stays in registers.
  int64_t depth = 0;
  for (const Segment& segment : product.segments) depth += segment.depth;
  int64_t vector = 0;
  // Two panels at once where the sums fit, since each broadcast then serves twice as many.
  if constexpr (kRows * 4 * F::kSumRegisters + 6 <= kRegisters) {
    for (; vector + 4 <= product.vectors; vector += 4) {
      multiply_tiles<F, kRows, 4>(product, tiles, vector, depth);
    }
  }
  for (; vector + 2 <= product.vectors; vector += 2) {
    multiply_tiles<F, kRows, 2>(product, tiles, vector, depth);
  }
  if constexpr (!std::is_void_v<typename F::HalfPanel>) {
    if (vector < product.vectors) {
      multiply_tiles<typename F::HalfPanel, kRows, 1, true>(product, tiles, vector, depth);
    }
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
  return {multiply<Staged>,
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
