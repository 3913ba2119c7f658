#include "backend/cpu/attention/row_tiles.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/highway_config.h"
#include "base/cache_line.h"
#include "base/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/row_tiles.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/formats/codecs-inl.h"
#include "backend/cpu/formats/q8_0-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {
namespace {

/// Loads the vectors of a row in one format.
template <Format kFormat>
struct Reader {
  using Element = typename Codec<kFormat>::Staged;
  using Tile =
      std::conditional_t<is_float8(kFormat), typename Codec<kFormat>::template ValueTile<false>,
                         FloatTile<Element>>;
  static constexpr int64_t kBytes = sizeof(typename Element::Bits);
  // The rest of a row, from any multiple of this many channels on, reads like a row.
  static constexpr int64_t kGroup = 1;
  static constexpr int64_t kGroupBytes = kBytes;
  // What a conversion needs for its constants.
  static constexpr int kSpareRegisters =
      kFormat == Format::kFloat32 || kFormat == Format::kFloat16 ? 0 : 1;

  static HWY_INLINE VF one(const std::byte* row, int64_t channel) {
    return Element::load(reinterpret_cast<const typename Element::Bits*>(row) + channel);
  }
  /// Vector `index` of `kCount` that lie side by side. Some formats convert two more cheaply.
  template <int kCount>
  static HWY_INLINE VF among(const std::byte* row, int64_t channel, int index) {
    if (index >= kCount / 2 * 2) return one(row, channel + index * kLanes);
    return Tile::load(row + (channel + index / 2 * kPanel) * kBytes, index % 2, 0);
  }
};

struct Q8Reader {
  static constexpr int64_t kBytes = 1;
  static constexpr int64_t kGroup = Q8Group::kChannels;
  static constexpr int64_t kGroupBytes = Q8Group::kBytes;
  static constexpr int kSpareRegisters = 0;

  static HWY_INLINE VF one(const std::byte* row, int64_t channel) {
    return load_q8_0(row, channel);
  }
  /// Two or four vectors start at a multiple of their width, so it is known which share a scale.
  template <int kCount>
  static HWY_INLINE VF among(const std::byte* row, int64_t channel, int index) {
    if constexpr (kCount % 2 != 0) return one(row, channel + index * kLanes);
    return load_q8_0(row, channel + index * kLanes / kGroup * kGroup, index * kLanes % kGroup);
  }
};

/// Rows are not padded, so a vector for the channels from `done` on may have to start before them.
/// Its lanes that were counted already are cleared.
struct LastVector {
  int64_t channel;
  hn::Mask<DF> counted;

  LastVector(int64_t done, int64_t dim)
      : channel(std::min(done, dim - kLanes)), counted(hn::FirstN(DF(), done - channel)) {}

  template <class R>
  HWY_INLINE VF load(const std::byte* row) const {
    return hn::IfThenZeroElse(counted, R::one(row, channel));
  }
};

/// Halves the partial sums of `a` and of `b`, and interleaves them in units of `Unit`.
template <class Unit>
HWY_INLINE VF fold(VF a, VF b) {
  const hn::Repartition<Unit, DF> d;
  return hn::Add(hn::BitCast(DF(), hn::InterleaveLower(d, hn::BitCast(d, a), hn::BitCast(d, b))),
                 hn::BitCast(DF(), hn::InterleaveUpper(d, hn::BitCast(d, a), hn::BitCast(d, b))));
}

/// Stores the sum of the blocks of four lanes.
template <class D>
HWY_INLINE void store_block_sum(D d, hn::Vec<D> v, float* to) {
  if constexpr (hn::MaxLanes(D()) == kKeysPerTile) {
    hn::StoreU(v, d, to);
  } else {
    const hn::Half<D> half;
    store_block_sum(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)), to);
  }
}

/// Tiles of one height, one below the other, within one head.
struct Tiles {
  int64_t head_offset;  // In bytes, from the rows of the first head.
  int64_t first_row;
  int64_t count;
};

/// The dot products of `kRows` queries with `kKeys` keys, each pair of keys folded into one vector.
/// A round takes `kRound` vectors of each key.
template <class R, int kRows, int kKeys, int kRound>
HWY_INLINE void dot_tile(const RowProduct& product, const float* queries,
                         const std::byte* const* rows, int64_t head_offset, VF (*pairs)[kRows],
                         auto& ahead) {
  const int64_t dim = product.dim;
  const std::byte* keys[kKeys];
  VF sums[kKeys * kRows];
  for (VF& sum : sums) sum = hn::Zero(DF());
  for (int k = 0; k < kKeys; ++k) keys[k] = rows[k] + head_offset;
  const auto add = [&](int64_t channel, const auto& load_key) HWY_ATTR {
    const auto load_query = [&](int r) HWY_ATTR {
      // GCC would otherwise load it again for each key.
      return in_register(hn::LoadU(DF(), queries + r * product.channel_stride + channel));
    };
    // The side with fewer vectors stays in registers while the other passes by.
    if constexpr (kRows < kKeys) {
      VF held[kRows];
      for (int r = 0; r < kRows; ++r) held[r] = load_query(r);
      for (int k = 0; k < kKeys; ++k) {
        const VF key = load_key(k);
        for (int r = 0; r < kRows; ++r)
          sums[k * kRows + r] = add_product(held[r], key, sums[k * kRows + r]);
      }
    } else {
      VF held[kKeys];
      for (int k = 0; k < kKeys; ++k) held[k] = load_key(k);
      for (int r = 0; r < kRows; ++r) {
        const VF query = load_query(r);
        for (int k = 0; k < kKeys; ++k)
          sums[k * kRows + r] = add_product(query, held[k], sums[k * kRows + r]);
      }
    }
  };
  constexpr int64_t kRoundChannels = kRound * kLanes;
  int64_t done = 0;
  for (; done + kRoundChannels <= dim; done += kRoundChannels) {
#pragma GCC unroll 4
    for (int v = 0; v < kRound; ++v) {
      add(done + v * kLanes,
          [&](int k) HWY_ATTR { return R::template among<kRound>(keys[k], done, v); });
    }
    ahead.end_round();
  }
  if (done < dim) [[unlikely]] {
    for (; done < dim; done += kLanes) {
      const LastVector last(done, dim);
      add(last.channel, [&](int k) HWY_ATTR { return last.load<R>(keys[k]); });
    }
    ahead.end_round();
  }
  for (int k = 0; k < kKeys; k += 2) {
    for (int r = 0; r < kRows; ++r)
      pairs[k / 2][r] = fold<float>(sums[k * kRows + r], sums[(k + 1) * kRows + r]);
  }
}

template <class R, int kRows>
struct Scores {
  static void run(const RowProduct& given, const Tiles& tiles) {
    const RowProduct product = given;  // A copy that stores cannot change stays in registers.
    const int64_t head_offset = tiles.head_offset;
    constexpr int kKeys =
        kRows * (kKeysPerTile + 1) + R::kSpareRegisters < kRegisters ? kKeysPerTile : 2;
    constexpr int kRound = kKeys == 2 ? 4 : 2;
    const int64_t rounds =
        round_up(product.count, kKeysPerTile) / kKeys * ceil_div(product.dim, kRound * kLanes);
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const int64_t row = tiles.first_row + tile * kRows;
      const float* queries = product.channels + row * product.channel_stride;
      float* scores = product.scores + row * kScoreStride;
      RowPrefetcher<kKeys * kRound * kLanes * R::kBytes> ahead(*product.lookahead, rounds);
      for (int64_t first = 0; first < product.count; first += kKeysPerTile) {
        VF pairs[2][kRows];
#pragma GCC unroll 2
        for (int k = 0; k < kKeysPerTile; k += kKeys) {
          dot_tile<R, kRows, kKeys, kRound>(product, queries, product.rows + first + k, head_offset,
                                            pairs + k / 2, ahead);
        }
        for (int r = 0; r < kRows; ++r) {
          store_block_sum(DF(), fold<uint64_t>(pairs[0][r], pairs[1][r]),
                          scores + r * kScoreStride + first);
        }
      }
    }
  }
};

/// Adds `kVectors` of each value to the sums of `kRows` rows from `row` on.
template <class R, int kRows, int kVectors, class Load>
HWY_INLINE void add_tile(const RowProduct& product, int64_t row, int64_t channel,
                         const Load& load) {
  const float* weights = product.scores + row * kScoreStride;
  VF sums[kRows * kVectors];
  for (VF& sum : sums) sum = hn::Zero(DF());
  const auto add = [&](int64_t i) HWY_ATTR {
    VF values[kVectors];
    for (int v = 0; v < kVectors; ++v) values[v] = load(product.rows[i], v);
    for (int r = 0; r < kRows; ++r) {
      const VF weight = hn::Set(DF(), weights[r * kScoreStride + i]);
      for (int v = 0; v < kVectors; ++v)
        sums[r * kVectors + v] = add_product(weight, values[v], sums[r * kVectors + v]);
    }
  };
  // Small tiles take two values in a round, to halve the loop's overhead. Large ones would spill.
  constexpr int kRound = kVectors > 1 && kRows * kVectors <= 8 ? 2 : 1;
  const int64_t stop = product.count & -kRound;
  RowPrefetcher<kRound * kVectors * kLanes * R::kBytes> ahead(*product.lookahead, stop / kRound);
  for (int64_t i = 0; i < stop; i += kRound) {
    for (int step = 0; step < kRound; ++step) add(i + step);
    ahead.end_round();
  }
  if (stop < product.count) add(stop);
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      float* to = product.channels + (row + r) * product.channel_stride + channel + v * kLanes;
      hn::StoreU(hn::Add(sums[r * kVectors + v], hn::LoadU(DF(), to)), DF(), to);
    }
  }
}

template <class R, int kRows>
struct Sums {
  static void run(const RowProduct& given, const Tiles& tiles) {
    const RowProduct product = given;
    const int64_t head_offset = tiles.head_offset;
    const int64_t dim = product.dim;
    constexpr int kWidest = std::min(4, (kRegisters - 1 - R::kSpareRegisters) / (kRows + 1));
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const int64_t row = tiles.first_row + tile * kRows;
      int64_t done = 0;
      const auto add_up_to = [&]<int kVectors>(int64_t stop) HWY_ATTR {
        for (; done + kVectors * kLanes <= stop; done += kVectors * kLanes) {
          const int64_t offset = head_offset + done / R::kGroup * R::kGroupBytes;
          const int64_t channel = done % R::kGroup;
          add_tile<R, kRows, kVectors>(
              product, row, done, [&](const std::byte* value, int v) HWY_ATTR {
                return R::template among<kVectors>(value + offset, channel, v);
              });
        }
      };
      // Tiles of three vectors come in pairs, so that whole panels are left.
      if constexpr (kWidest > 2) {
        add_up_to.template operator()<kWidest>(kWidest == 3 ? dim - dim % (3 * kPanel) : dim);
      }
      add_up_to.template operator()<2>(dim);
      for (; done < dim; done += kLanes) {
        const LastVector last(done, dim);
        add_tile<R, kRows, 1>(product, row, last.channel,
                              [&](const std::byte* value, int /*v*/)
                                  HWY_ATTR { return last.load<R>(value + head_offset); });
      }
    }
  }
};

/// Channels in a round of `add_tokens`.
constexpr int64_t kTokenRound = 4 * kLanes;

/// Adds `kTokens` values from `first` on, for all heads, and so reads memory in order. The weights
/// stay in registers, and the sums pass by.
template <class R, int kRows, int kTokens>
HWY_NOINLINE void add_tokens(const RowProduct& given, int64_t first) {
  const RowProduct product = given;
  RowPrefetcher<kTokens * kTokenRound * R::kBytes> ahead(*product.lookahead,
                                                         product.heads * product.dim / kTokenRound);
  for (int64_t head = 0; head < product.heads; ++head) {
    const std::byte* rows[kTokens];
    VF weights[kRows * kTokens];
    for (int t = 0; t < kTokens; ++t) {
      rows[t] = product.rows[first + t] + head * product.head_stride;
      for (int r = 0; r < kRows; ++r) {
        weights[r * kTokens + t] =
            hn::Set(DF(), product.scores[(head * kRows + r) * kScoreStride + first + t]);
      }
    }
    float* sums = product.channels + head * kRows * product.channel_stride;
    for (int64_t done = 0; done < product.dim; done += kTokenRound) {
#pragma GCC unroll 4
      for (int64_t channel = done; channel < done + kTokenRound; channel += kLanes) {
        VF values[kTokens];
        for (int t = 0; t < kTokens; ++t) values[t] = R::one(rows[t], channel);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          float* to = sums + r * product.channel_stride + channel;
          VF sum = hn::LoadU(DF(), to);
          for (int t = 0; t < kTokens; ++t)
            sum = add_product(weights[r * kTokens + t], values[t], sum);
          hn::StoreU(sum, DF(), to);
        }
      }
      ahead.end_round();
    }
  }
}

template <class R, int kRows>
void add_token_by_token(const RowProduct& product) {
  constexpr int kTokens = kRows <= 2 ? 4 : 3;
  int64_t done = 0;
  for (; done + kTokens <= product.count; done += kTokens)
    add_tokens<R, kRows, kTokens>(product, done);
  for (; done + 2 <= product.count; done += 2) add_tokens<R, kRows, 2>(product, done);
  if (done < product.count) add_tokens<R, kRows, 1>(product, done);
}

using ByHeight = std::array<void (*)(const RowProduct&, const Tiles&), kTileRows>;

/// Cuts the rows of each head into the fewest tiles, all about as tall.
HWY_NOINLINE void for_each_head(const RowProduct& product, const ByHeight& kernels) {
  const int64_t tiles = ceil_div(product.height, kTileRows);
  const int64_t height = product.height / tiles;
  const int64_t taller = product.height % tiles;
  for (int64_t head = 0; head < product.heads; ++head) {
    const int64_t offset = head * product.head_stride;
    const int64_t row = head * product.height;
    if (taller > 0) kernels[height](product, {offset, row, taller});
    kernels[height - 1](product, {offset, row + taller * (height + 1), tiles - taller});
  }
}

template <template <class, int> class Kernel, class R>
void multiply_rows(const RowProduct& product) {
  static constexpr ByHeight kKernels = []<int... kLess>(std::integer_sequence<int, kLess...>) {
    return ByHeight{Kernel<R, kLess + 1>::run...};
  }
  (std::make_integer_sequence<int, kTileRows>());
  for_each_head(product, kKernels);
}

/// If tokens lie a multiple of 1 KiB apart, the rows of one head fall into a few sets of L1. Tiles
/// that go down them would then load each line from L2 twice.
template <class R>
void add_rows(const RowProduct& product) {
  // Other formats and instruction sets are not known to gain.
  if constexpr (HWY_TARGET == HWY_AVX2 && R::kBytes == 2) {
    static constexpr MultiplyRows kByToken[] = {add_token_by_token<R, 1>, add_token_by_token<R, 2>,
                                                add_token_by_token<R, 3>, add_token_by_token<R, 4>};
    const bool collide =
        product.slot_stride % 1024 == 0 && product.slot_stride > product.head_stride;
    if (collide && product.height <= std::ssize(kByToken) && product.dim % kTokenRound == 0) {
      return kByToken[product.height - 1](product);
    }
  }
  multiply_rows<Sums, R>(product);
}

template <Format kFormat>
constexpr void enter_format(RowTileKernels& kernels) {
  if constexpr (!is_integer(kFormat)) {
    kernels.score[static_cast<size_t>(kFormat)] = multiply_rows<Scores, Reader<kFormat>>;
    kernels.add[static_cast<size_t>(kFormat)] = add_rows<Reader<kFormat>>;
  }
}

template <int... kLess>
constexpr RowTileKernels row_tiles_for(std::integer_sequence<int, kLess...> /*formats*/) {
  RowTileKernels kernels{{multiply_rows<Scores, Q8Reader>}, {multiply_rows<Sums, Q8Reader>}};
  (enter_format<Format{kLess + 1}>(kernels), ...);
  return kernels;
}

}  // namespace

extern constexpr RowTileKernels kRowTiles =
    row_tiles_for(std::make_integer_sequence<int, kFormatCount>());

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
