// Stores vectors as the columns of a matrix. Compiled once for each target.
#if defined(PAGEDKV_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PAGEDKV_TRANSPOSE_INL_H
#undef PAGEDKV_TRANSPOSE_INL_H
#else
#define PAGEDKV_TRANSPOSE_INL_H
#endif

#include <cstdint>

#include "backend/cpu/formats/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pagedkv::cpu::HWY_NAMESPACE {

/// Shuffles are cheap within blocks of this many lanes, so that many vectors turn at once.
inline constexpr int64_t kBlockLanes = 4;

/// Stores the blocks of `v`, `stride` floats apart.
template <class D>
HWY_INLINE void store_blocks(D d, hn::Vec<D> v, float* to, int64_t stride) {
  constexpr int64_t kBlocks = hn::MaxLanes(D()) / kBlockLanes;
  if constexpr (kBlocks == 1) {
    hn::StoreU(v, d, to);
  } else {
    const hn::Half<D> half;
    store_blocks(half, hn::LowerHalf(half, v), to, stride);
    store_blocks(half, hn::UpperHalf(half, v), to + kBlocks / 2 * stride, stride);
  }
}

/// Lane i of `column(j)` goes to `to[i * stride + j]`, for each j below `kBlockLanes`.
template <class Column>
HWY_INLINE void store_columns(const Column& column, float* to, int64_t stride) {
  const DF d;
  const VF columns[] = {column(0), column(1), column(2), column(3)};
  const auto store_two_rows = [&](VF even, VF odd, float* first) HWY_ATTR {
    store_blocks(d, hn::InterleaveLower(d, even, odd), first, kBlockLanes * stride);
    store_blocks(d, hn::InterleaveUpper(d, even, odd), first + stride, kBlockLanes * stride);
  };
  store_two_rows(hn::InterleaveLower(d, columns[0], columns[2]),
                 hn::InterleaveLower(d, columns[1], columns[3]), to);
  store_two_rows(hn::InterleaveUpper(d, columns[0], columns[2]),
                 hn::InterleaveUpper(d, columns[1], columns[3]), to + 2 * stride);
}

}  // namespace pagedkv::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
