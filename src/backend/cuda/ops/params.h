// What the operators' kernels are given. Strides count bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/layout.h"
#include "backend/cuda/ops/fault.h"
#include "pagedkv/device.h"
#include "plan/ops/move.h"
#include "plan/ops/route.h"

namespace pagedkv::cuda {

inline constexpr int kOperatorThreads = 256;
/// The elements that a thread converts at once, where the layouts allow more than one.
inline constexpr int kConvertedLanes = 8;
/// The slots that one CUDA block searches for repeats, with a bit of shared memory for each.
inline constexpr int64_t kSlotsPerSearch = int64_t{1} << 17;

template <class Byte>
struct UnitLayout {
  Byte* data = nullptr;
  int64_t block = 0;
  int64_t row = 0;
  int64_t head = 0;
  int64_t chunk = 0;
  int64_t unit = 0;
};

/// A `MovePart` cut up. A unit is what a thread moves at once, and a row is [heads, chunks, units]
/// of them: its columns. A CUDA block moves a tile of rows and columns at a time.
struct TiledPart {
  UnitLayout<const std::byte> from;
  UnitLayout<std::byte> to;
  int64_t chunks = 0;
  int64_t units = 0;
  int64_t columns = 0;
  int64_t tiles_across = 0;
  int64_t first_tile = 0;
  int tile_columns = 0;
  int tile_rows = 0;
  ScaleList scales;  ///< Without data, `scale` serves every head.
  float scale = 1;
  uint8_t unit_size = 0;  ///< Bytes of a copy, or elements of a conversion.
  Scaling scaling = Scaling::kNone;
  DType from_type{};
  DType to_type{};
};

/// The grid's first `searches` blocks look for slots that are written twice. The others share
/// the tiles.
struct MoveParams {
  static constexpr int kMaxParts = 16;

  Route route;
  const char* call = nullptr;
  FaultRecord* record = nullptr;
  int64_t rows = 0;
  int64_t tiles = 0;
  int64_t searches = 0;
  int part_count = 0;
  std::array<TiledPart, kMaxParts> parts{};
};
static_assert(sizeof(MoveParams) <= 4096, "the most that every driver passes to a kernel");

void launch_move(const MoveParams& params, int64_t tile_blocks, Stream stream);

/// Tokens to encode in a layer's formats. The grid's first `searches` blocks are as in a move.
struct WriteParams {
  LayerLayout layer;
  SlotRoute route;
  Rows keys;
  Rows values;
  const char* call = nullptr;
  FaultRecord* record = nullptr;
  int64_t searches = 0;
};

void launch_write(const WriteParams& params, Stream stream);

template <class Byte>
struct StateLayout {
  Byte* out = nullptr;
  Byte* lse = nullptr;
  std::array<int64_t, 3> out_strides{};
  std::array<int64_t, 2> lse_strides{};
  DType dtype{};
};

struct MergeParams {
  static constexpr int kMaxParts = 16;

  StateLayout<std::byte> result;
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t dim = 0;
  int64_t part_count = 0;
  int row_threads = 0;                                     ///< A power of two.
  const StateLayout<const std::byte>* uploaded = nullptr;  ///< The parts, if they are too many.
  std::array<StateLayout<const std::byte>, kMaxParts> parts{};
};

/// `lanes` is `kConvertedLanes` or 1.
void launch_merge(const MergeParams& params, int lanes, Stream stream);

}  // namespace pagedkv::cuda
