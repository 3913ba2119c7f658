// Cuts the operators' work into what threads and CUDA blocks do.
#pragma once

#include <cstdint>
#include <span>

#include "backend/cuda/ops/params.h"

namespace pagedkv::cuda {

/// Fills in the parts and tiles of `params`, given `params.rows`. Tiles are made small enough to
/// keep `blocks` CUDA blocks busy, if there is that much work.
void tile_parts(std::span<const MovePart> parts, int64_t blocks, MoveParams& params);

/// Whether a merge can take `kConvertedLanes` channels of this [tokens, heads, dim] at once.
bool has_whole_units(const TensorView& out);

template <class Byte, class Void>
StateLayout<Byte> state_layout(const BasicTensorView<Void>& out, const BasicTensorView<Void>& lse);

}  // namespace pagedkv::cuda
